"""The moments of the calibration errors, to which means and totals are calibrated."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.outliers import is_sentinel


@dataclass(frozen=True)
class ErrorSummary:
    """Moments of the targets less their point predictions, over all calibration rows.

    Attributes
    ----------
    mean, root_mean_square : the first two moments.
    standard_error : the standard error of `mean`.
    relative_error : the relative standard error of the mean square.
    correlation : the correlation of two errors in one group.
    group_size : the mean size of the group that a row is in.
    max_error : the largest absolute error of the other rows, if sentinel targets were excluded.
    """

    mean: float
    standard_error: float
    root_mean_square: float
    relative_error: float
    correlation: float
    group_size: float
    max_error: float | None = None

    @classmethod
    def fit(
        cls,
        y: Floats,
        points: Floats,
        group_ids: Ints | None = None,
        training_targets: Floats | None = None,
        weights: Floats | None = None,
    ) -> Self:
        """Summarise the errors of `points`.

        Where the features say little about the target, as with insurance claims, the more numerous
        `training_targets` are nearly as informative about the mean, so they are pooled in. They are
        not pooled with rows that have `weights`, whose moments are weighted.
        """
        max_error = None
        if not (is_valid := ~is_sentinel(y)).all():
            y, points = y[is_valid], points[is_valid]
            group_ids = None if group_ids is None else group_ids[is_valid]
            weights = None if weights is None else weights[is_valid]
            max_error = float(np.abs(y - points).max())
        errors = y - points
        mean = np.average(errors, weights=weights)
        variance = np.average((errors - mean) ** 2, weights=weights)
        correlation, group_size = 0.0, 1.0
        if group_ids is not None and variance > 0:
            _, codes, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
            sums = np.bincount(codes, errors - errors.mean())
            products = (sums**2).sum() / errors.var() - len(y)
            correlation = np.clip(products / max(sizes @ (sizes - 1), 1), 0, 1)
            group_size = float(sizes @ sizes / len(y))
        design_effect = 1 + correlation * (group_size - 1)
        fractions = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
        mean_variance = design_effect * np.square(fractions * (errors - mean)).sum()
        mean_square = variance + mean**2
        deviations = (errors**2 - mean_square) / (mean_square or 1)
        relative_error = np.sqrt(design_effect * np.square(fractions * deviations).sum())
        training_targets = training_targets if weights is None else None

        # An outlier that only the training targets have disqualifies them.
        if training_targets is not None and 0 < training_targets.var() < 100 * y.var() and variance:
            # Both estimates use the pooled variance, or the lower mean would seem more precise.
            pooled = np.r_[y, training_targets].var()
            factor = 1 + min(variance / y.var(), 1) * (pooled / y.var() - 1)
            calibration_variance = mean_variance * factor
            training_variance = group_size * (
                pooled / len(training_targets) + points.var() / len(y)
            )
            difference = training_targets.mean() - y.mean()
            # Calibration rows that the user chose may differ from the training rows on purpose.
            if difference**2 < 9 * (calibration_variance + training_variance):
                weight = calibration_variance / (calibration_variance + training_variance)
                mean += weight * difference
                mean_variance = weight * training_variance
                mean_square *= factor
                relative_error *= np.sqrt(1 - weight)
        return cls(
            mean=float(mean),
            standard_error=float(np.sqrt(mean_variance)),
            root_mean_square=float(np.sqrt(mean_square)),
            relative_error=float(relative_error),
            correlation=float(correlation),
            group_size=group_size,
            max_error=max_error,
        )
