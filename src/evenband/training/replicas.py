"""The training rows of several independent models, over one shared feature table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.conformal.splitting import shuffle_indices, split_holdout
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator, derive_seed
from evenband.training.scaling import Scaling

_ROW_BATCH_SIZE = 8192


@dataclass(frozen=True)
class Replicas:
    """Replica i trains on `x[rows[i]]`, scaled by `scalings[i]`, and on `y[i]`.

    `rows` and `y` have shape (replicas, n). Only training targets are here, already scaled, so a
    method cannot see any other. `groups` has a group id per row of `x`. No split divides a group.
    `weights` has a positive weight per row of `x`, for a method with `Abilities.weights`.
    `coverage_codes` has the group of each row of `x` in each column of `coverage_by`.
    """

    x: Floats
    rows: Ints
    y: Floats
    scalings: Sequence[Scaling]
    seeds: Sequence[int]
    groups: Ints | None = None
    weights: Floats | None = None
    coverage_codes: Ints | None = None

    def __len__(self) -> int:
        return len(self.seeds)

    @property
    def n_rows(self) -> int:
        return self.rows.shape[1]

    def features(self, replica: int) -> Floats:
        """Return one replica's standardised features."""
        rows, scaling = self.rows[replica], self.scalings[replica]
        result = np.empty((len(rows), self.x.shape[1]))
        # Blocks avoid a temporary copy of the whole table.
        for block in split_into_blocks(len(rows), _ROW_BATCH_SIZE):
            result[block] = scaling.transform_features(self.x[rows[block]])
        return result

    def take(self, positions: Ints) -> Self:
        """Return the rows at `positions`, of shape (replicas, m), or (m,) for all replicas."""
        index = np.arange(len(self))[:, None], positions
        return replace(self, rows=self.rows[index], y=self.y[index])

    def groups_of(self, replica: int) -> Ints | None:
        return None if self.groups is None else self.groups[self.rows[replica]]

    def get_weights(self, replica: int) -> Floats | None:
        """Return the weights of one replica's rows with a mean of 1, or None if they are equal."""
        if self.weights is None:
            return None
        weights = self.weights[self.rows[replica]]
        weights = weights / weights.max()
        return None if weights.min() == 1 else weights / weights.mean()

    def orders(self, purpose: str) -> Ints:
        """Return a random permutation of each replica's row indices, for `split_holdout`."""
        generators = enumerate(create_generator(seed, purpose) for seed in self.seeds)
        return np.stack(
            [
                shuffle_indices(self.n_rows, self.groups_of(i), generator)
                for i, generator in generators
            ]
        )

    def hold_out(self, orders: Ints, size: int) -> tuple[Self, Self]:
        """Return the training rows, and the holdout: the first `size` of each order."""
        pairs = [split_holdout(order, size, self.groups_of(i)) for i, order in enumerate(orders)]
        train_indices, holdout_indices = map(np.stack, zip(*pairs, strict=True))
        return self.take(train_indices), self.take(holdout_indices)

    def repeat(self, times: int, purpose: str) -> Self:
        """Return each replica repeated `times` times consecutively, with derived seeds."""
        return replace(
            self,
            rows=self.rows.repeat(times, axis=0),
            y=self.y.repeat(times, axis=0),
            scalings=[scaling for scaling in self.scalings for _ in range(times)],
            seeds=[derive_seed(s, f"{purpose} {i}") for s in self.seeds for i in range(times)],
        )

    def to_training_arrays(self) -> tuple[Floats, Floats, Floats]:
        """Return the feature table, and each replica's centres and inverse scales.

        They are float32, which halves the memory traffic, unless a column's offset is at least 1e4
        times its scale.
        """
        centre = np.stack([scaling.x_centre for scaling in self.scalings])
        scale = np.stack([scaling.x_scale for scaling in self.scalings])
        dtype = np.float32 if (np.abs(centre) < 1e4 * scale).all() else np.float64
        return np.ascontiguousarray(self.x, dtype), centre.astype(dtype), (1 / scale).astype(dtype)
