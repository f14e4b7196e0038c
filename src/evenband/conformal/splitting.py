"""Holdout and fold splits that never separate the rows of a group.

`groups` has a group id for each row, or is None if the rows are independent.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.conformal.rank import get_min_calibration_size
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError

_TARGET_CALIBRATION_ROWS, _MAX_CALIBRATION_ROWS = 200, 50_000
MIN_TRAINING_ROWS = 5


def shuffle_indices(row_count: int, groups: Ints | None, generator: np.random.Generator) -> Ints:
    """Return a random permutation of the row indices, in which each group is contiguous."""
    order = generator.permutation(row_count)
    if groups is None:
        return order
    group_ranks = generator.permutation(groups.max() + 1)[groups[order]]
    return order[np.argsort(group_ranks, kind="stable")]


def split_holdout(order: Ints, size: int, groups: Ints | None) -> tuple[Ints, Ints]:
    """Return the training indices `order[size:]` and the holdout indices `order[:size]`.

    Training rows of a group that is also in the holdout are replaced by repeats of other training
    rows, because stacked replicas need equal row counts.
    """
    train_indices, holdout_indices = order[size:], order[:size]
    if groups is None:
        return train_indices, holdout_indices
    disjoint_indices = train_indices[~np.isin(groups[train_indices], groups[holdout_indices])]
    if not len(disjoint_indices):
        raise EvenbandError(
            f"The training rows are in too few groups ({len(np.unique(groups[order]))}) for a "
            "validation split. Add groups."
        )
    return np.resize(disjoint_indices, len(train_indices)), holdout_indices


def rotate_fold_orders(order: Ints, fold_count: int, size: int) -> Ints:
    """Return `fold_count` rotations of `order`, which `split_holdout` cuts at `size`."""
    return np.stack([np.roll(order, -fold * size) for fold in range(fold_count)])


def assign_folds(
    row_count: int, groups: Ints | None, fold_count: int, generator: np.random.Generator
) -> Ints:
    """Return each row's fold index, below `fold_count`. A group's rows share one fold."""
    folds = np.empty(row_count, int)
    folds[shuffle_indices(row_count, groups, generator)] = (
        np.arange(row_count) * fold_count // row_count
    )
    if groups is None:
        return folds
    group_folds = np.full(groups.max() + 1, fold_count)
    np.minimum.at(group_folds, groups, folds)
    return group_folds[groups]


def sample_one_per_group(groups: Ints, seed: int) -> Ints:
    """Return a random row index from each group. These are exchangeable if the groups are."""
    order = create_generator(seed, "representatives").permutation(len(groups))
    _, first_indices = np.unique(groups[order], return_index=True)
    return order[first_indices]


def sample_by_weight(weights: Floats, seed: int) -> Ints:
    """Return distinct row indices, each with the probability weight / (the maximum weight).

    This is systematic sampling in a random order, so the sample's size is fixed to within one.
    """
    generator = create_generator(seed, "weights")
    order = generator.permutation(len(weights))
    counts = np.floor((weights[order] / weights.max()).cumsum() + generator.random())
    return np.sort(order[np.diff(counts, prepend=0) > 0])


def choose_calibration_size(row_count: int, alpha: float) -> int:
    """Return about a fifth of the rows, at a size that minimises rank rounding: 9, 19, 29…

    A small table uses up to a quarter, to reduce the variance of its coverage.
    """
    target_size = min(
        max(row_count / 5, _TARGET_CALIBRATION_ROWS), row_count / 4, _MAX_CALIBRATION_ROWS
    )
    miss_count = max(round((target_size + 1) * alpha), 1)
    return max(ceil(round(miss_count / alpha, 6)) - 1, get_min_calibration_size(alpha))


def split_train_calibration(
    row_count: int, groups: Ints | None, strata: Sequence[Ints], alpha: float, seed: int
) -> tuple[Ints, Ints]:
    """Return the training indices and the calibration indices.

    `strata` has the row indices for each value of `coverage_by`. Each stratum is split separately,
    so that a small one has enough calibration rows.
    """
    candidates = np.arange(row_count) if groups is None else sample_one_per_group(groups, seed)
    _require_rows(len(candidates), alpha, "rows" if groups is None else "groups")
    is_candidate = np.isin(np.arange(row_count), candidates)
    generator = create_generator(seed, "calibration")
    is_selected = np.zeros(row_count, bool)
    calibrated_row_count = 0
    for stratum in strata or [candidates]:
        members = stratum[is_candidate[stratum]]
        size, order = choose_calibration_size(len(members), alpha), generator.permutation(members)
        if size <= len(members):
            is_selected[order[:size]] = True
            calibrated_row_count += len(stratum) if strata else row_count
    is_calibration = is_selected if groups is None else np.isin(groups, groups[is_selected])
    if (
        2 * calibrated_row_count < row_count
        or np.count_nonzero(~is_calibration) < MIN_TRAINING_ROWS
    ):
        raise EvenbandError(
            f"coverage_by needs more than {get_min_calibration_size(alpha)} rows for each value at "
            "alpha = "
            f"{alpha}, but {row_count} rows have {len(strata)} values. "
            "Choose a column with fewer values."
        )
    return np.flatnonzero(~is_calibration), np.flatnonzero(is_calibration)


def _require_rows(row_count: int, alpha: float, unit: str) -> None:
    if row_count < choose_calibration_size(row_count, alpha) + MIN_TRAINING_ROWS:
        qualifier = ", each from another group," if unit == "groups" else ""
        raise EvenbandError(
            f"alpha = {alpha} needs at least {get_min_calibration_size(alpha)} calibration "
            f"rows{qualifier} and "
            f"{MIN_TRAINING_ROWS} more {unit} to train on, but there are {row_count} {unit} "
            f"(n_samples = {row_count}). Add {unit} or increase alpha."
        )
