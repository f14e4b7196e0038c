"""Standardisation, learned from training rows alone."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from evenband.arrays import Floats
from evenband.core.outliers import replace_outliers


@dataclass(frozen=True)
class Scaling:
    """x ↦ (x − x_centre) / x_spread and y ↦ (y − y_centre) / y_spread.

    `mean_absolute_target` is the training mean of |y|, in which the benchmark reports widths.
    """

    x_centre: Floats
    x_scale: Floats
    y_centre: float
    y_scale: float
    mean_absolute_target: float

    @classmethod
    def fit(cls, x: Floats, y: Floats, centre_target: bool = True) -> Self:
        """Fit on training rows. `centre_target` makes results invariant to an offset in y."""
        is_varying = np.fmax.reduce(x) > np.fmin.reduce(x)
        # NumPy warns of a feature that is missing in every row, which is centred on 0.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            x_centre = np.nan_to_num(np.nanmean(x, axis=0))
            x_scale = np.where(is_varying, np.nanstd(x, axis=0), 1.0)
        y = replace_outliers(y)
        unit = float(np.abs(y).mean()) or 1.0
        y_centre = float(y.mean()) if centre_target else 0.0
        # The floor gives a constant target intervals of almost zero width.
        y_scale = max(float(np.abs(y - y_centre).mean()), 1e-12 * unit)
        return cls(x_centre, x_scale, y_centre, y_scale, unit)

    def transform_features(self, x: Floats) -> Floats:
        """Return the standardised features, with the training mean for missing values."""
        scaled = x - self.x_centre
        scaled /= self.x_scale
        scaled[np.isnan(scaled)] = 0
        return scaled

    def transform_target(self, y: Floats) -> Floats:
        return (y - self.y_centre) / self.y_scale

    def inverse_transform_target(self, y: Floats) -> Floats:
        """Return standardised targets in the original units."""
        return y * self.y_scale + self.y_centre
