"""Paired comparisons of methods over seeds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import t as student_t

from evenband.arrays import Floats

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Difference:
    """A mean paired difference, the half-width of its 95% interval, and its two-sided p-value."""

    mean: float
    margin: float
    p_value: float


def compute_paired_difference(differences: Floats, test_share: float) -> Difference:
    """Test paired differences by a t-test with Nadeau and Bengio's (2003) correction.

    Seeds reshuffle the same rows, so the variance of the mean is taken as s²(1/n + test rows /
    other rows), not s²/n. One seed, or an infinite difference, gives no margin and no evidence.
    """
    seed_count = len(differences)
    with np.errstate(invalid="ignore"):
        mean = float(np.mean(differences))
    if seed_count < 2 or not np.isfinite(mean):
        return Difference(mean, np.nan, 1.0)
    standard_error = np.std(differences, ddof=1) * np.sqrt(
        1 / seed_count + test_share / (1 - test_share)
    )
    p_value = (
        2 * student_t.sf(abs(mean) / standard_error, seed_count - 1)
        if standard_error
        else float(mean == 0)
    )
    return Difference(
        mean,
        float(student_t.isf(SIGNIFICANCE_LEVEL / 2, seed_count - 1) * standard_error),
        float(p_value),
    )


def adjust_holm(p_values: Floats) -> Floats:
    """Adjust p-values for multiple comparisons, by Holm's (1979) step-down rule."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def compare_differences(differences: Mapping[str, pd.Series], test_share: float) -> pd.DataFrame:
    """Return a row for each series of per-seed differences.

    The columns are `mean`, `margin` and `clear`: significance at 5% after Holm's adjustment.
    """
    results = [
        compute_paired_difference(item.to_numpy(), test_share) for item in differences.values()
    ]
    return pd.DataFrame(
        {
            "mean": [item.mean for item in results],
            "margin": [item.margin for item in results],
            "clear": adjust_holm(np.array([item.p_value for item in results])) < SIGNIFICANCE_LEVEL,
        },
        index=list(differences),
    )


def compare_to_reference(by_seed: pd.DataFrame, reference: str, test_share: float) -> pd.DataFrame:
    """Compare each other column of `by_seed` (seeds, methods) with the reference's."""
    others = by_seed.columns.drop(reference)
    return compare_differences(
        {name: by_seed[name] - by_seed[reference] for name in others}, test_share
    )
