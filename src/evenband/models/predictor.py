"""A fitted method, with the maps between the table's units and its standardised ones."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from evenband.arrays import Floats
from evenband.conformal.sets import BlockedSets, ScoredPredictor, Sets
from evenband.training.runtime import limit_to_one_thread
from evenband.training.scaling import Scaling

# Restored bounds carry rounding errors below this fraction of the target's scale.
_RELATIVE_TOLERANCE = 1e-11


@dataclass(frozen=True)
class Predictor:
    """A fitted method, with the scaling of its features and its target.

    Attributes
    ----------
    fitted : the method's predictor. Most are a `ScoredPredictor`.
    scaling : how its features and targets were standardised, or None if they were not.
    fits_residuals : whether it learned the errors of the user's estimator, which is the last
        feature.
    frequent_targets : the sorted training targets to which a bound within rounding error snaps.
    support : the minimum and maximum, where many training targets equal them.
    is_integer_valued : whether every training target was an integer.
    """

    fitted: Any
    scaling: Scaling | None = None
    fits_residuals: bool = False
    frequent_targets: Floats = field(default_factory=lambda: np.empty(0))
    support: tuple[float, float] = (-np.inf, np.inf)
    is_integer_valued: bool = False

    @classmethod
    def create(
        cls, fitted: Any, scaling: Scaling | None, y: Floats, errors: Floats | None = None
    ) -> Self:
        """Return the predictor of a method that was fitted to y, or to an estimator's `errors`."""
        frequent: Floats = np.empty(0)
        if scaling is not None:
            frequent = _find_frequent_targets(
                y if errors is None else errors, _RELATIVE_TOLERANCE * scaling.y_scale
            )
        min_count = max(0.01 * len(y), 3)
        low, high = float(y.min()), float(y.max())
        return cls(
            fitted=fitted,
            scaling=scaling,
            fits_residuals=errors is not None,
            frequent_targets=frequent,
            support=(
                low if np.count_nonzero(y == low) >= min_count else -np.inf,
                high if np.count_nonzero(y == high) >= min_count else np.inf,
            ),
            is_integer_valued=y[0].is_integer() and bool((y == y.round()).all()),
        )

    def extend_support(self, y: Floats) -> Self:
        """Return the predictor without the limits and rounding that the targets `y` contradict."""
        low, high = self.support
        support = (low if y.min() >= low else -np.inf, high if y.max() <= high else np.inf)
        is_integer_valued = self.is_integer_valued and bool((y == y.round()).all())
        if (support, is_integer_valued) == (self.support, self.is_integer_valued):
            return self
        return replace(self, support=support, is_integer_valued=is_integer_valued)

    @property
    def is_scored(self) -> bool:
        """Whether the `Calibrator` calibrates it. Other methods calibrate themselves."""
        return isinstance(self.fitted, ScoredPredictor)

    def predict_sets(self, x: Floats) -> Sets:
        """Return the rows' nested intervals, on the standardised scale."""
        x = self.scale_features(x)
        if len(x) <= self.fitted.rows_at_once:
            return self.fitted.sets(x)
        # One thread for each block is faster than BLAS's threads.
        with limit_to_one_thread():
            return BlockedSets(self.fitted, x)

    def scale_features(self, x: Floats) -> Floats:
        """Return the features as the method reads them."""
        return x if self.scaling is None else self.scaling.transform_features(x)

    def scale_target(self, x: Floats, y: Floats) -> Floats:
        """Return the targets as the method reads them."""
        y = y - x[:, -1] if self.fits_residuals else y
        return y if self.scaling is None else self.scaling.transform_target(y)

    def restore(self, x: Floats, values: Floats) -> Floats:
        """Return the method's values, of shape (..., rows), in the target's units."""
        if self.scaling is None:
            return values
        values = self.scaling.inverse_transform_target(values)
        # Rounding outwards would otherwise show a bound of 0 as -2e-14.
        tolerance = _RELATIVE_TOLERANCE * self.scaling.y_scale
        candidates = np.append(self.frequent_targets, np.nan)
        nearest = candidates[self.frequent_targets.searchsorted(values - tolerance)]
        values = np.where(nearest <= values + tolerance, nearest, values)
        return x[:, -1] + values if self.fits_residuals else values

    def get_points(self, x: Floats, sets: Sets) -> Floats:
        """Return the rows' point predictions in the target's units. The sets must have them."""
        assert self.fits_residuals or sets.point is not None
        return (
            x[:, -1] if sets.point is None or self.fits_residuals else self.restore(x, sets.point)
        )

    def project_to_support(self, quantiles: Floats) -> Floats:
        """Return the nearest values that the target can take, so zeros and counts stay exact."""
        quantiles = quantiles.round() + 0.0 if self.is_integer_valued else quantiles
        return quantiles.clip(*self.support)


def _find_frequent_targets(y: Floats, tolerance: float) -> Floats:
    values, counts = np.unique(y, return_counts=True)
    is_frequent = counts > max(len(y) // 1000, 1)
    is_frequent[[0, -1]] = True
    # Moving a bound onto 0.3 must not leave out 0.30000000000000004.
    is_isolated = np.diff(values, prepend=-np.inf, append=np.inf) > 10 * tolerance
    return values[is_frequent & is_isolated[1:] & is_isolated[:-1]]


@dataclass(frozen=True)
class Band(ScoredPredictor):
    """`split` around the user's estimator, whose prediction is the last feature."""

    @property
    def has_distribution(self) -> bool:
        return True

    def sets(self, x: Floats) -> Sets:
        return _BandSets(x[:, -1])


class _BandSets(Sets):
    point: Floats

    def __init__(self, point: Floats) -> None:
        self.point = point

    def score(self, y: Floats) -> Floats:
        errors = y - self.point
        # Raise a rounded error by one ulp, so that its interval still contains the target.
        is_rounded = self.point + errors != y
        sizes = np.abs(errors)
        return sizes * (1 + np.finfo(float).eps * is_rounded)

    def bounds(self, r: Floats) -> tuple[Floats, Floats]:
        return self.point - r, self.point + r

    def signed_score(self, y: Floats, uniforms: Floats) -> Floats:
        return y - self.point
