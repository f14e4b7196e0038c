"""Cross-validation folds of the training rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from evenband.arrays import Floats, Ints
from evenband.conformal.splitting import rotate_fold_orders, shuffle_indices, split_holdout
from evenband.core.randomness import create_generator, derive_seed
from evenband.errors import EvenbandError
from evenband.training.replicas import Replicas
from evenband.training.scaling import Scaling

SMALL_TABLE_ROWS = 2000
"""Below this row count, the settings favour low variance over speed."""
_MIN_ROWS, _MIN_DUPLICATES = 5, 12
# Large tables use fewer and smaller folds, which still give the second stage enough rows.
_MAX_TOTAL_FIT_ROWS, _MAX_HOLDOUT_ROWS = 250_000, 60_000


@dataclass(frozen=True)
class Folds:
    """Fold i trains on the row indices `kept[i]`, and is evaluated on `held[i]`.

    `groups` has a group id for each row. Independent rows have distinct ids. `weights` has a
    positive weight for each row, with a mean of 1.
    """

    kept: Ints
    held: Ints
    groups: Ints
    seed: int
    weights: Floats

    @classmethod
    def cut(cls, groups: Ints, seed: int, parts: int, weights: Floats | None = None) -> Self:
        """Return up to `parts` folds of equal size, and fewer for a large table."""
        if (row_count := len(groups)) < _MIN_ROWS:
            raise EvenbandError(
                f"auto requires at least {_MIN_ROWS} training rows; got {row_count}."
            )
        fold_count = int(np.clip(_MAX_TOTAL_FIT_ROWS // row_count, 1, min(parts, row_count)))
        fold_size = int(np.clip(row_count // parts, 1, _MAX_HOLDOUT_ROWS // fold_count))
        order = shuffle_indices(row_count, groups, create_generator(seed, "folds"))
        pairs = [
            split_holdout(fold_order, fold_size, groups)
            for fold_order in rotate_fold_orders(order, fold_count, fold_size)
        ]
        train_indices, holdout_indices = map(np.stack, zip(*pairs, strict=True))
        weights = np.ones(row_count) if weights is None else weights / weights.mean()
        return cls(train_indices, holdout_indices, groups, seed, weights)

    @classmethod
    def for_learners(cls, groups: Ints, seed: int, weights: Floats | None = None) -> Self:
        """Return five folds, or ten below `SMALL_TABLE_ROWS` rows."""
        return cls.cut(groups, seed, 10 if len(groups) < SMALL_TABLE_ROWS else 5, weights)

    def cut_holdout(self, purpose: str, parts: int) -> Self:
        """Return new folds of the rows `held.ravel()`, for a model of out-of-fold predictions."""
        rows = self.held.ravel()
        return self.cut(
            self.groups[rows], derive_seed(self.seed, purpose), parts, self.weights[rows]
        )

    @property
    def is_weighted(self) -> bool:
        return bool((self.weights != 1).any())

    @property
    def holdout_weights(self) -> Floats:
        """The weights of the rows `held.ravel()`."""
        return self.weights[self.held.ravel()]

    def __len__(self) -> int:
        return len(self.held)

    def group_duplicates(self, x: Floats) -> Self:
        """Return the folds, with the duplicates of each frequent row as one group per fold.

        A leave-one-out mean over many duplicates would leak the omitted row's target.
        """
        row_hashes = np.einsum("ij,j", x, create_generator(0, "copies").random(x.shape[1]))
        _, duplicate_ids = np.unique(row_hashes, return_inverse=True)
        duplicate_rows = np.flatnonzero(
            np.bincount(duplicate_ids)[duplicate_ids] >= _MIN_DUPLICATES
        )
        if not len(duplicate_rows):
            return self
        n_groups = self.groups.max() + 1
        fold_of_group = np.full(n_groups, len(self))
        fold_of_group[self.groups[self.held]] = np.arange(len(self))[:, None]
        group_ids = self.groups[duplicate_rows]
        duplicate_and_fold = (
            duplicate_ids[duplicate_rows] * (len(self) + 1) + fold_of_group[group_ids]
        )
        _, cells = np.unique(duplicate_and_fold, return_inverse=True)
        # Merge the groups that share a (duplicate, fold) cell.
        node_count = n_groups + cells.max() + 1
        adjacency = coo_array(
            (np.ones(len(group_ids)), (group_ids, n_groups + cells)), shape=(node_count, node_count)
        )
        return replace(self, groups=connected_components(adjacency, directed=False)[1][self.groups])

    def replicas(self, x: Floats, y: Floats) -> tuple[Replicas, Replicas]:
        """Return the training and holdout replicas, for features that are already scaled."""
        scalings = [Scaling(np.zeros(x.shape[1]), np.ones(x.shape[1]), 0, 1, 1)] * len(self)
        seeds = [derive_seed(self.seed, f"fold {i}") for i in range(len(self))]
        training, holdout = (
            Replicas(x, rows, y[rows], scalings, seeds) for rows in (self.kept, self.held)
        )
        return training, holdout
