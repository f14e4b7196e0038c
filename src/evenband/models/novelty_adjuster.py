"""Wider intervals for unfamiliar rows. They only ever widen, so the exact guarantee still holds.

A row with a missing value or a new label is calibrated on reference rows with the same cells
masked, as in CP-MDA (Zaffran et al. 2023). Outside the training range, the trend is extrapolated.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.scores import Scores
from evenband.core.parallel import split_into_blocks
from evenband.models.prediction import Prediction
from evenband.models.predictor import Predictor
from evenband.models.training_statistics import (
    MAX_EXTRAPOLATION,
    MaskedErrors,
    NovelCell,
    NoveltyCache,
    ReferenceSample,
    TrainingStatistics,
    group_rows_by_pattern,
)

_MAX_MASKED_ROWS, _RANKING_ROW_COUNT = 1000, 100
# Masking cells is ignored if it reduces the reference rows' coverage by less than this.
_COVERAGE_TOLERANCE = 0.01
# The slope at the edge of the training range is measured over this share of the range, at least.
_MIN_SLOPE_SPAN = 0.25
# Trees flatten near the edge, and so understate the slope.
_SLOPE_FACTOR = 1.5
# A row's pattern is exact in this many leading kinds of cell. It counts the others in steps.
_EXACT_CELL_COUNT, _CELL_COUNT_STEPS = 5, (2, 8)


class NoveltyAdjuster:
    """Widens one model's predictions. It calibrates each pattern of cells when it first meets it.

    `predict` gives the model's plain prediction for typed rows.
    """

    def __init__(
        self,
        predict: Callable[[pd.DataFrame], Prediction],
        predictor: Predictor,
        profile: TrainingStatistics,
        reference: ReferenceSample,
        alpha: float,
    ) -> None:
        self._predict, self._profile, self._alpha = predict, profile, alpha
        self._predictor = predictor
        self._reference = reference.subsample(_MAX_MASKED_ROWS)
        self._errors: dict[tuple[NovelCell, ...], MaskedErrors | None] = {}
        self._ranking: list[NovelCell] | None = None
        if (cache := reference.novelty_cache) is not None and cache.alpha == alpha:
            self._ranking = _restore_cells(cache.cells_by_impact)
            self._errors = {(*_restore_cells(key),): value for key, value in cache.errors.items()}

    def build_cache(self, row_budget: int) -> NoveltyCache | None:
        """Calibrate the likeliest patterns, predicting about `row_budget` rows. None if too few."""
        frame, cells = self._reference.frame, self._list_cells()
        row_budget -= len(cells) * min(len(frame), _RANKING_ROW_COUNT)
        if row_budget < 0:
            return None
        ranking = self._cells_by_impact
        leading, others = ranking[:_EXACT_CELL_COUNT], ranking[_EXACT_CELL_COUNT:]
        observed = self._group_rows(self._profile.find_novel_cells(frame))
        patterns = sorted(observed, key=lambda pattern: -len(observed[pattern]))
        patterns += [(cell,) for cell in ranking if cell.kind == "new"]
        patterns += [
            tuple(sorted([*first, *others[:count]]))
            for first in [[], *([cell] for cell in leading)]
            for count in _CELL_COUNT_STEPS[: 1 if first else None]
        ]
        patterns += [(cell,) for cell in ranking]
        patterns += [tuple(sorted(pair)) for pair in combinations(leading, 2)]
        selected = [*dict.fromkeys(filter(None, patterns))][: row_budget // len(frame)]
        errors: Any = {pattern: self.get_masked_errors(pattern) for pattern in selected}
        return NoveltyCache(self._alpha, [*ranking], errors)

    def widen(
        self,
        prediction: Prediction,
        frame: pd.DataFrame,
        cells: dict[NovelCell, Bools],
        excess: dict[str, Floats],
    ) -> Prediction:
        """Return the prediction of these typed rows, widened for their `cells` and `excess`."""
        groups = [
            (rows, errors)
            for pattern, rows in self._group_rows(cells).items()
            if (errors := self.get_masked_errors(pattern))
        ]
        if not groups and not excess:
            return prediction
        trend = self._extrapolate_trend(frame, excess) if excess else np.zeros(len(frame))
        floor = 0.0 if (self._reference.y >= 0).all() else -np.inf
        return _AdjustedPrediction(prediction, self._alpha, groups, trend, floor, self._predictor)

    def get_masked_errors(self, pattern: tuple[NovelCell, ...]) -> MaskedErrors | None:
        """Return the reference rows' errors with these cells masked, or None if coverage holds."""
        if pattern not in self._errors:
            self._errors[pattern] = self._calibrate(pattern)
        return self._errors[pattern]

    def depends_on(self, column: str) -> bool:
        """Return whether the column changes any prediction. The user's pipeline may ignore it."""
        frame = self._reference.subsample(_RANKING_ROW_COUNT).frame
        swapped = frame.copy()
        swapped[column] = frame[column].array[::-1]
        before, after = (self._predict(rows).interval(self._alpha) for rows in (frame, swapped))
        return not np.array_equal(before, after) or frame[column].nunique() < 2

    def _group_rows(self, cells: dict[NovelCell, Bools]) -> dict[tuple[NovelCell, ...], Ints]:
        """Return the row indices of each coarsened pattern of `cells`."""
        if not cells:
            return {}
        kinds = list(cells)
        parts: dict[tuple[NovelCell, ...], list[Ints]] = {}
        for flags, rows in group_rows_by_pattern(np.column_stack(list(cells.values()))):
            pattern = self._coarsen_pattern([kinds[i] for i in np.flatnonzero(flags)])
            parts.setdefault(pattern, []).append(rows)
        return {pattern: np.concatenate(rows) for pattern, rows in parts.items()}

    def _calibrate(self, pattern: tuple[NovelCell, ...]) -> MaskedErrors | None:
        y, weights = self._reference.y, self._reference.weights
        if (masked := self._predict_masked(self._reference.frame, pattern)) is None:
            return None
        lower, upper = masked.interval(self._alpha)
        plain_lower, plain_upper = self._base_interval
        baseline_coverage = min(
            float(np.mean((plain_lower <= y) & (y <= plain_upper))), 1 - self._alpha
        )
        bounded = np.isfinite(upper - lower)
        if (
            np.mean((lower <= y) & (y <= upper)) >= baseline_coverage - _COVERAGE_TOLERANCE
            or not bounded.any()
        ):
            return None
        rms_shift = np.sqrt(np.mean((masked.point - self._base_prediction.point) ** 2))
        added_scale = float(rms_shift + 0.05 * np.mean((upper - lower)[bounded])) or 1.0
        errors = y - masked.point
        scores = errors / (np.abs(np.where(errors < 0, lower, upper) - masked.point) + added_scale)
        weights = None if weights is None else weights[bounded]
        return MaskedErrors(Scores(scores[bounded], weights), added_scale)

    def _predict_masked(
        self, frame: pd.DataFrame, pattern: tuple[NovelCell, ...]
    ) -> Prediction | None:
        try:
            return self._predict(self._profile.mask_cells(frame, pattern))
        except ValueError:
            # The user's own pipeline refuses such cells, so it cannot have passed one silently.
            return None

    @cached_property
    def _base_prediction(self) -> Prediction:
        return self._predict(self._reference.frame)

    @cached_property
    def _base_interval(self) -> tuple[Floats, Floats]:
        return self._base_prediction.interval(self._alpha)

    def _coarsen_pattern(self, cells: list[NovelCell]) -> tuple[NovelCell, ...]:
        """Return a pattern that is at least as harmful, from a short list of patterns.

        Missing values in many columns would otherwise give every row its own pattern.
        """
        if len(cells) == 1:
            return tuple(cells)
        leading, others = (
            self._cells_by_impact[:_EXACT_CELL_COUNT],
            self._cells_by_impact[_EXACT_CELL_COUNT:],
        )
        retained = [cell for cell in cells if cell in leading]
        if count := len(cells) - len(retained):
            retained += others[: next((step for step in _CELL_COUNT_STEPS if count <= step), None)]
        return tuple(sorted(retained))

    def _list_cells(self) -> list[NovelCell]:
        cells = [NovelCell(name, "gap") for name in self._profile.complete_columns]
        names = (*self._profile.labels, *self._profile.codes)
        return cells + [NovelCell(name, "new") for name in names]

    @cached_property
    def _cells_by_impact(self) -> list[NovelCell]:
        """Every kind of unfamiliar cell, from the one that moves predictions most."""
        if self._ranking is not None:
            return self._ranking
        frame = self._reference.subsample(_RANKING_ROW_COUNT).frame
        point, shifts = self._predict(frame).point, {}
        for cell in self._list_cells():
            masked = self._predict_masked(frame, (cell,))
            # Masking the column of `coverage_by` leaves no bounded interval to learn from.
            if masked is not None and np.isfinite(masked.interval(self._alpha)).any():
                shifts[cell] = np.abs(masked.point - point).mean()
        return sorted(shifts, key=shifts.__getitem__, reverse=True)

    def _extrapolate_trend(self, frame: pd.DataFrame, excess: dict[str, Floats]) -> Floats:
        """Return how far each prediction would move if the slope at the range's edge went on."""
        steps = np.column_stack(list(excess.values())).clip(-MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
        rows = np.flatnonzero(steps.any(axis=1))
        steps = steps[rows]
        distance = np.abs(steps).max(axis=1)
        baseline = np.maximum(distance, _MIN_SLOPE_SPAN)

        # Each row is predicted at three points up to the range's edge, and at the clipped excess.
        multiples = np.r_[
            (-np.arange(3)[:, None] * baseline / distance).ravel(), np.ones(len(rows))
        ]
        sources, points = np.tile(np.arange(len(rows)), 4), np.empty(4 * len(rows))
        for block in split_into_blocks(len(sources), max(len(rows), _MAX_MASKED_ROWS)):
            shifted = frame.take(rows[sources[block]])
            for name, step in zip(excess, steps[sources[block]].T, strict=True):
                low, high = self._profile.ranges[name]
                values = np.where(step > 0, high, low) + multiples[block] * step * (high - low)
                shifted[name] = np.where(step == 0, shifted[name], values)
            points[block] = self._predict(shifted).point

        edge, inner, innermost, outer = points.reshape(4, -1)
        linear_change = (edge - inner) / baseline * distance
        shortfall = edge + linear_change - outer
        curvature = (edge - 2 * inner + innermost) / baseline * distance
        # The margin is for a slope that may be wrong. It vanishes where the model is linear near
        # the boundary and continues that line outside it.
        ratio = self._profile.max_trend_margin
        max_margin = np.inf if ratio is None else ratio * (np.abs(shortfall) + np.abs(curvature))
        trend = np.zeros(len(frame))
        trend[rows] = shortfall + ((_SLOPE_FACTOR - 1) * linear_change).clip(
            -max_margin, max_margin
        )
        return trend


def _restore_cells(pairs: Iterable[tuple[str, str]]) -> list[NovelCell]:
    """Return the cells that were saved as plain tuples."""
    return [NovelCell._make(pair) for pair in pairs]


@dataclass(frozen=True)
class _AdjustedPrediction:
    """`groups` pairs some rows with their masked errors. Those widen no lower than `floor`."""

    plain: Prediction
    alpha: float
    groups: list[tuple[Ints, MaskedErrors]]
    trend: Floats
    floor: float
    predictor: Predictor

    @property
    def point(self) -> Floats:
        return self.plain.point

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        plain = np.column_stack(self.plain.interval(alpha))
        lower, upper = self._widen_quantiles(plain, np.array([alpha / 2, 1 - alpha / 2])).T
        return lower, upper

    def quantiles(self, levels: Floats) -> Floats:
        values = self._widen_quantiles(self.plain.quantiles(levels), levels)
        return np.where(np.isinf(values), values, self.predictor.project_to_support(values))

    @cached_property
    def _half_widths(self) -> Floats:
        """Each row's distances to its plain lower and upper bound, with the shape (rows, 2)."""
        return np.abs(np.column_stack(self.plain.interval(self.alpha)) - self.point[:, None])

    def _widen_quantiles(self, plain: Floats, levels: Floats) -> Floats:
        levels, values = np.broadcast_to(levels, plain.shape), plain.copy()
        for rows, errors in self.groups:
            scores = errors.scores.compute_quantile(levels[rows])
            side = np.where(scores < 0, self._half_widths[rows, :1], self._half_widths[rows, 1:])
            with np.errstate(invalid="ignore"):
                distance = scores * (side + errors.added_scale)
            values[rows] = np.maximum(self.point[rows, None] + distance, self.floor)
        trend = self.trend[:, None]
        minimum, maximum = self.predictor.support
        lower = np.maximum(
            np.fmin(values, plain) + np.minimum(trend, 0), np.minimum(plain, minimum)
        )
        upper = np.minimum(
            np.fmax(values, plain) + np.maximum(trend, 0), np.maximum(plain, maximum)
        )
        return np.where(levels >= 0.5, upper, lower)
