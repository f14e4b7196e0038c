"""CV+: one prediction from several folds, each calibrated on the rows that it did not train on.

Barber, Candès, Ramdas and Tibshirani 2021, for nested sets (Gupta, Kuchibhotla and Ramdas 2022).
Each calibration row gives the bound at which its fold would just have covered it. The result is an
order statistic of all those bounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.conformal.rank import compute_rank, get_min_calibration_size, require_scores
from evenband.conformal.splitting import assign_folds
from evenband.core import progress
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.models.dataset import Dataset
from evenband.models.error_summary import ErrorSummary
from evenband.models.interface import IntervalModel, predict_points, replace_options
from evenband.models.novelty import NoveltyModel
from evenband.models.options import Options
from evenband.models.prediction import Prediction, clip_prediction
from evenband.models.split import SplitModel

# Ranks up to this are exact. Later ones are rounded outwards, by at most one part in this many.
_EXACT_RANK_COUNT = 20


@dataclass(frozen=True)
class CrossConformalModel(IntervalModel):
    """A split conformal model for each fold, and the moments of all the out-of-fold errors."""

    folds: tuple[NoveltyModel, ...]
    pooled_error_summary: ErrorSummary | None

    @classmethod
    def fit(
        cls,
        fit_fold: Callable[[Dataset, Dataset], NoveltyModel],
        dataset: Dataset,
        options: Options,
    ) -> Self:
        """Call `fit_fold` with the training and calibration rows of each of `options.cv` folds."""
        assert options.cv is not None
        row_count, fold_count, min_size = (
            len(dataset),
            options.cv,
            get_min_calibration_size(options.alpha),
        )
        fold_ids = assign_folds(
            row_count, dataset.group_ids, fold_count, create_generator(options.seed, "cv")
        )
        units = np.arange(row_count) if dataset.group_ids is None else dataset.group_ids
        if min(len(np.unique(units[fold_ids == fold])) for fold in range(fold_count)) < min_size:
            raise EvenbandError(
                f"cv={fold_count} requires at least {min_size} independent rows in each fold at "
                f"alpha={options.alpha}; got {len(np.unique(units))} in all. Use fewer folds."
            )
        folds, points = [], np.empty(row_count)
        for fold in range(fold_count):
            is_holdout = fold_ids == fold
            holdout = dataset.take(np.flatnonzero(is_holdout))
            with progress.map_to_range(fold / fold_count, (fold + 1) / fold_count):
                folds.append(model := fit_fold(dataset.take(np.flatnonzero(~is_holdout)), holdout))
            if model.has_distribution:
                points[is_holdout] = predict_points(model, holdout.frame)
        if not folds[0].has_distribution:
            return cls(tuple(folds), None)
        summary = ErrorSummary.fit(
            dataset.targets, points, dataset.group_ids, weights=dataset.weights
        )
        return cls(tuple(folds), summary)

    @property
    def split_models(self) -> Sequence[SplitModel]:
        return [fold.base for fold in self.folds]

    @property
    def error_summary(self) -> ErrorSummary | None:
        return self.pooled_error_summary

    def map_split_models(self, function: Callable[[SplitModel], SplitModel]) -> Self:
        return replace(self, folds=tuple(fold.map_split_models(function) for fold in self.folds))

    def predict(self, frame: pd.DataFrame, guaranteed: bool = False) -> Prediction:
        predictions = [fold.predict(frame) for fold in self.folds]
        sizes = [fold.calibration_sizes[None] for fold in self.folds]
        return clip_prediction(_CrossPrediction(predictions, sizes, guaranteed), self.options)

    def calibrate(self, dataset: Dataset) -> IntervalModel:
        """Return the first fold's model, calibrated. It has the exact guarantee."""
        return replace_options(self.folds[0], cv=None).calibrate(dataset)


@dataclass(frozen=True)
class _CrossPrediction:
    """Each fold's prediction for the same rows, and the `sizes` of the folds' calibration sets.

    With `guaranteed`, a quantile that too few rows support is infinite.
    """

    folds: Sequence[Prediction]
    sizes: Sequence[int]
    guaranteed: bool = False

    @cached_property
    def point(self) -> Floats:
        return np.mean([fold.point for fold in self.folds], axis=0)

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        n = sum(self.sizes)
        require_scores(n, alpha)
        miss_count = n + 1 - compute_rank(n, alpha)
        bounds, counts = [], []
        for fold, size in zip(self.folds, self.sizes, strict=True):
            ranks, repeats = _make_rank_grid(min(size, miss_count))
            bounds += [fold.interval((j + 0.5) / (size + 1)) for j in ranks.tolist()]
            counts.append(repeats)
        lowers, uppers = np.transpose(bounds, (1, 2, 0))
        weights, position = np.concatenate(counts), np.array([[miss_count]])
        lower = _select_order_statistics(lowers, weights, position)[:, 0]
        upper = -_select_order_statistics(-uppers, weights, position)[:, 0]
        # Folds that disagree widely can cross at a large α.
        return np.minimum(lower, upper), np.maximum(lower, upper)

    def quantiles(self, levels: Floats) -> Floats:
        n, levels = sum(self.sizes), np.atleast_2d(levels)
        tail = np.floor(np.minimum(levels, 1 - levels) * (n + 1) + 1e-9).astype(int)
        positions = np.where(levels >= 0.5, n + 1 - tail, tail).clip(1, n)
        values = _select_order_statistics(*self._all_quantiles, positions)
        if not self.guaranteed:
            return values
        return np.where(tail > 0, values, np.where(levels >= 0.5, np.inf, -np.inf))

    @cached_property
    def _all_quantiles(self) -> tuple[Floats, Ints]:
        """Each row's quantiles at the folds' ranks, and how many ranks each stands for."""
        values, counts = [], []
        for fold, size in zip(self.folds, self.sizes, strict=True):
            low, low_repeats = _make_rank_grid(size // 2)
            high, high_repeats = _make_rank_grid(size - size // 2)
            lower_levels = np.minimum((low + 0.5) / (size + 1), 0.5 - 1e-12)
            upper_levels = np.maximum(1 - (high + 0.5) / (size + 1), 0.5)
            values.append(fold.quantiles(np.r_[lower_levels, upper_levels[::-1]]))
            counts += [low_repeats, high_repeats[::-1]]
        return np.hstack(values), np.concatenate(counts)


def _make_rank_grid(max_rank: int) -> tuple[Ints, Ints]:
    """Return ranks from 1 to `max_rank`, in growing steps, and how many ranks each stands for."""
    ranks = [1]
    while (next_rank := ranks[-1] + max(ranks[-1] // _EXACT_RANK_COUNT, 1)) <= max_rank:
        ranks.append(next_rank)
    return np.array(ranks), np.diff(ranks, append=max_rank + 1)


def _select_order_statistics(values: Floats, counts: Ints, positions: Ints) -> Floats:
    """Return each row's k-th smallest values, where column j counts `counts[j]` times.

    `positions` holds each k, from 1, with the shape (1, m) or (rows, m).
    """
    order = values.argsort(axis=1)
    # One cumulative count over all rows allows a single binary search.
    offsets = np.arange(len(values))[:, None] * counts.sum()
    indices = counts[order].cumsum().searchsorted(offsets + positions)
    return np.take_along_axis(values, order, axis=1).ravel()[indices]
