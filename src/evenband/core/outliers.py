"""Detection of extreme outliers, such as a fill value of 1e20, which would dominate the moments."""

import numpy as np

from evenband.arrays import Bools, Floats

SENTINEL_RATIO = 1e8
"""A value this many median deviations from the median is a code, not a measurement."""

# A value is an outlier if its distance from the median is this multiple of the next largest.
_OUTLIER_RATIO, _EXTREME_OUTLIER_RATIO = 30.0, 1e6


def replace_outliers(y: Floats) -> Floats:
    """Return y with its outliers replaced by the median, or y itself if it has none.

    At `_OUTLIER_RATIO`, up to 1% of the rows (from one to three) can be outliers. At
    `_EXTREME_OUTLIER_RATIO`, up to 5% can.
    """
    median = np.median(y)
    distances = np.abs(y - median)
    largest_distances = np.sort(distances[distances > 0])[::-1]
    largest_distances = largest_distances[: min(len(y) // 20 + 2, len(largest_distances) // 4 + 1)]
    ratios = np.full(max(len(largest_distances) - 1, 0), _EXTREME_OUTLIER_RATIO)
    ratios[: np.clip(len(y) // 100, 1, 3)] = _OUTLIER_RATIO
    jumps = np.flatnonzero(largest_distances[:-1] / ratios > largest_distances[1:])
    return np.where(distances >= largest_distances[jumps[-1]], median, y) if len(jumps) else y


def compute_feature_limits(values: Floats) -> tuple[float, float] | None:
    """Return the limits to clip a feature to, or None if it has no outlier.

    Any number of rows may share a fill value. The limits are one range beyond the inliers, so that
    a model can still distinguish those rows.
    """
    distinct = np.unique(values[~np.isnan(values)])
    if not len(distinct) or (inliers := replace_outliers(distinct)) is distinct:
        return None
    low, high = float(inliers.min()), float(inliers.max())
    return 2 * low - high, 2 * high - low


def is_sentinel(y: Floats) -> Bools:
    """Return a mask of the values that are codes, such as 1e20 for a missing value.

    Unlike `replace_outliers`, it never selects the tail of a heavy-tailed distribution.
    """
    distances = np.abs(y - np.median(y))
    return distances > SENTINEL_RATIO * (
        np.median(distances[distances > 0]) if distances.any() else 0
    )
