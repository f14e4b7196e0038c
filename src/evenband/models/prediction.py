"""A model's output for some rows, in the target's units: a point, intervals and quantiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats
from evenband.conformal.calibrator import Calibrator, Labels
from evenband.conformal.rank import get_min_calibration_size, require_scores
from evenband.conformal.sets import compute_bounds
from evenband.errors import EvenbandError
from evenband.models.options import Options
from evenband.models.predictor import Predictor

NO_DISTRIBUTION_MESSAGE = (
    "This method gives intervals, but no distribution. For quantiles, probabilities, samples, "
    "means and totals, fit one of these: auto, split, lacp, mondrian."
)
# Exceeds the errors of rounding and of solving, so that the row that sets a quantile is inside.
_MARGIN = 1e-11


class Prediction(Protocol):
    """The calibrated prediction for some rows."""

    @property
    def point(self) -> Floats:
        """Each row's point prediction."""

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds. Those of a smaller α contain those of a larger."""

    def quantiles(self, levels: Floats) -> Floats:
        """Return quantiles of shape (rows, k), for `levels` of shape (k,) or (rows, k)."""


class ConformalPrediction:
    """Split conformal prediction: the predictor's sets, at the calibrator's thresholds.

    A quantile that too few calibration rows support is that of the most extreme one. With
    `guaranteed`, it is infinite instead.
    """

    def __init__(
        self,
        predictor: Predictor,
        calibrator: Calibrator,
        x: Floats,
        labels: Labels | None,
        alpha: float,
        guaranteed: bool = False,
    ) -> None:
        self._predictor, self._calibrator, self._x = predictor, calibrator, x
        self._labels, self._alpha, self._guaranteed = labels, alpha, guaranteed
        self._sets = predictor.predict_sets(x)

    @cached_property
    def point(self) -> Floats:
        """The method's point prediction, or else the midpoint of the interval."""
        if self._predictor.fits_residuals or self._sets.point is not None:
            return self._predictor.get_points(self._x, self._sets)
        r = self._get_threshold(self._alpha)
        r = np.where(np.isinf(r), self._calibrator.threshold(self._alpha, bins=self._sets.bins), r)
        lower, upper = compute_bounds(self._sets, r)
        # CHR's last set is the whole line, which has no midpoint.
        with np.errstate(invalid="ignore"):
            return self._predictor.restore(self._x, np.nan_to_num((lower + upper) / 2))

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        r, floor = self._get_threshold(alpha), self._sets.least_threshold(alpha)
        lower, upper = compute_bounds(self._sets, np.maximum(r, floor) if np.any(floor > r) else r)
        _reject_nan(lower, upper)
        return self._predictor.restore(self._x, lower), self._predictor.restore(self._x, upper)

    def quantiles(self, levels: Floats) -> Floats:
        if not self._calibrator.signed:
            raise EvenbandError(NO_DISTRIBUTION_MESSAGE)
        levels = np.atleast_2d(levels)
        if self._labels is not None or self._sets.bins is not None:
            levels = np.broadcast_to(levels, (len(self._x), levels.shape[1]))
        scores, is_supported = self._calibrator.compute_quantiles(
            levels, labels=self._labels, bins=self._sets.bins
        )
        outwards = np.where(levels >= 0.5, 1.0, -1.0)
        scores = scores + outwards * _MARGIN * np.abs(scores)
        scores = np.broadcast_to(scores, (len(self._x), levels.shape[1]))
        values = self._predictor.restore(self._x, self._sets.quantile(scores.T)).T
        values = self._predictor.project_to_support(values)
        return np.where(is_supported, values, outwards * np.inf) if self._guaranteed else values

    def _get_threshold(self, alpha: float) -> Floats:
        return self._calibrator.threshold(alpha, labels=self._labels, bins=self._sets.bins)


@dataclass(frozen=True)
class CustomCalibration:
    """What a method that calibrates itself returned, for each label and under None for all rows."""

    calibrated: dict[str | None, Any]
    sizes: dict[str | None, int]


@dataclass(frozen=True)
class CustomPrediction:
    """The prediction of a method that calibrates itself, such as `full`."""

    predictor: Predictor
    calibration: CustomCalibration
    x: Floats
    labels: Labels | None
    alpha: float

    @property
    def point(self) -> Floats:
        return self.x[:, -1] if self.predictor.fits_residuals else self._default_estimate[0]

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        _, lower, upper = self._default_estimate if alpha == self.alpha else self._estimate(alpha)
        return lower, upper

    def quantiles(self, levels: Floats) -> Floats:
        raise EvenbandError(NO_DISTRIBUTION_MESSAGE)

    @cached_property
    def _default_estimate(self) -> Floats:
        return self._estimate(self.alpha)

    def _estimate(self, alpha: float) -> Floats:
        """Return the points and the two bounds, with the shape (3, rows)."""
        sizes = self.calibration.sizes
        require_scores(sizes[None], alpha)
        features, values = self.predictor.scale_features(self.x), np.empty((3, len(self.x)))
        values[1:] = [[np.inf], [-np.inf]]
        groups: Any = {None: slice(None)} if self.labels is None else self.labels
        for label, rows in groups.items():
            is_supported = sizes.get(label, 0) >= get_min_calibration_size(alpha)
            calibrated = self.calibration.calibrated[label if is_supported else None]
            if hasattr(calibrated, "estimate"):
                values[0, rows], lower, upper = calibrated.estimate(features[rows], alpha)
            else:
                lower, upper = calibrated.interval(features[rows], alpha)
                values[0, rows] = (lower + upper) / 2
            # A row in several groups gets the hull of their intervals, which holds for each.
            values[1, rows] = np.minimum(values[1, rows], lower if is_supported else -np.inf)
            values[2, rows] = np.maximum(values[2, rows], upper if is_supported else np.inf)
        _reject_nan(values[1], values[2])
        return self.predictor.restore(self.x, values)


@dataclass(frozen=True)
class _ClippedPrediction:
    base: Prediction
    options: Options

    @cached_property
    def point(self) -> Floats:
        return self.options.clip(self.base.point)

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        lower, upper = map(self.options.clip, self.base.interval(alpha))
        return lower, upper

    def quantiles(self, levels: Floats) -> Floats:
        return self.options.clip(self.base.quantiles(levels))


@dataclass(frozen=True)
class _JoinedPrediction:
    """The prediction `selected` for the rows in `mask`, and `other` for the rest."""

    mask: Bools
    selected: Prediction
    other: Prediction

    @cached_property
    def point(self) -> Floats:
        return self._join(lambda prediction, _: prediction.point)

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        lower, upper = self._join(lambda part, _: np.column_stack(part.interval(alpha))).T
        return lower, upper

    def quantiles(self, levels: Floats) -> Floats:
        return self._join(
            lambda part, mask: part.quantiles(levels[mask] if levels.ndim == 2 else levels)
        )

    def _join(self, evaluate: Callable[[Prediction, Bools], Floats]) -> Floats:
        selected = evaluate(self.selected, self.mask)
        result = np.empty((len(self.mask), *selected.shape[1:]))
        result[self.mask], result[~self.mask] = selected, evaluate(self.other, ~self.mask)
        return result


def clip_prediction(prediction: Prediction, options: Options) -> Prediction:
    """Return the prediction, clipped to `options.bounds`."""
    return prediction if options.bounds is None else _ClippedPrediction(prediction, options)


def route_rows(
    frame: pd.DataFrame,
    mask: Bools,
    predict_selected: Callable[[pd.DataFrame], Prediction],
    predict_other: Callable[[pd.DataFrame], Prediction],
) -> Prediction:
    """Predict the rows in `mask` with `predict_selected`, and the rest with `predict_other`."""
    if mask.all():
        return predict_selected(frame)
    if not mask.any():
        return predict_other(frame)
    return _JoinedPrediction(mask, predict_selected(frame[mask]), predict_other(frame[~mask]))


def _reject_nan(lower: Floats, upper: Floats) -> None:
    if missing_count := np.count_nonzero(np.isnan(lower) | np.isnan(upper)):
        raise EvenbandError(f"The method gave NaN bounds for {missing_count} of {len(lower)} rows.")
