"""Closed-form metrics of intervals. Coverage is a fraction here."""

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.evaluation.binning import compute_bin_means

_MIN_SINGLE_VALUE_FRACTION = 0.9


def compute_hits(lower: Floats, upper: Floats, y: Floats) -> Bools:
    """Return whether each closed interval contains its target."""
    return (lower <= y) & (y <= upper)


def describe_single_value_intervals(lower: Floats, upper: Floats, y: Floats) -> str | None:
    """Return a notice if at least 90% of the intervals are a single value, such as [0, 0]."""
    distances = np.abs(y - np.median(y))
    if not distances.any():
        return None
    # Bounds are padded against rounding error, so a width need not be exactly zero.
    is_single_value = np.abs(upper - lower) <= 1e-9 * np.median(distances[distances > 0])
    if is_single_value.mean() < _MIN_SINGLE_VALUE_FRACTION:
        return None
    value = np.quantile(upper[is_single_value], 0.5, method="lower").round(9) + 0
    return (
        f"{is_single_value.mean():.0%} of the intervals are a single value, such as "
        f"[{value:g}, {value:g}], and say nothing of the rare other values. For those, use a high "
        "quantile or a total."
    )


def compute_interval_score(lower: Floats, upper: Floats, y: Floats, alpha: float) -> Floats:
    """Return the width, plus 2/α times the distance of a miss. Gneiting and Raftery 2007."""
    return upper - lower + 2 / alpha * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))


def compute_binned_coverage(labels: Ints, hits: Bools, target: float) -> tuple[float, float]:
    """Return the mean distance of the bins' coverage from the target, and the lowest coverage."""
    coverage = compute_bin_means(labels, hits.astype(float))
    return float(np.abs(coverage - target).mean()), float(coverage.min())


QUANTILE_LEVELS = tuple(round(0.05 * step, 2) for step in range(1, 20))
"""The levels at which the benchmark measures a distribution."""


def score_quantiles(quantiles: Floats, y: Floats) -> tuple[float, float]:
    """Return the mean pinball loss of quantiles at `QUANTILE_LEVELS`, and their calibration error.

    `quantiles` has shape (rows, levels). A level has no error if it lies between the fractions of
    targets below and not above its quantile, which differ where targets tie.
    """
    levels, errors = np.array(QUANTILE_LEVELS), y[:, None] - quantiles
    pinball = np.maximum(levels * errors, (levels - 1) * errors).mean()
    nearest_valid = np.clip(levels, (errors < 0).mean(axis=0), (errors <= 0).mean(axis=0))
    return float(pinball), float(np.abs(levels - nearest_valid).mean())
