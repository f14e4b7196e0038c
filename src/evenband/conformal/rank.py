"""The conformal rank, in exact arithmetic.

In floating point, (149 + 1) * (1 - 0.18) is 123.00000000000001, so α is parsed as a decimal.
"""

from fractions import Fraction
from functools import lru_cache
from math import ceil
from numbers import Real
from typing import Any, cast

from evenband.errors import EvenbandError


def require_alpha(alpha: Any) -> float:
    """Return alpha, or raise unless it is a number in (0, 1)."""
    if not isinstance(alpha, float | Real):
        raise EvenbandError(f"alpha is {alpha!r}; it must be one number, such as 0.1.")
    if not 0 < float(alpha) < 1:
        raise EvenbandError(f"alpha is {alpha}; it must lie between 0 and 1 (0.1 gives 90%).")
    return cast(float, alpha)


def _to_fraction(alpha: float) -> Fraction:
    return Fraction(str(require_alpha(alpha)))


@lru_cache(maxsize=1024)
def compute_rank(n: int, alpha: float) -> int:
    """Return k = ⌈(n + 1)(1 − α)⌉. The threshold is the k-th smallest of n scores, if k ≤ n."""
    return ceil((n + 1) * (1 - _to_fraction(alpha)))


@lru_cache(maxsize=64)
def get_min_calibration_size(alpha: float) -> int:
    """Return the minimum number of scores that gives a finite threshold."""
    return ceil(1 / _to_fraction(alpha)) - 1


def require_scores(n: int, alpha: float) -> None:
    """Raise if n calibration rows give no finite threshold at alpha."""
    if n < get_min_calibration_size(alpha):
        raise EvenbandError(
            f"alpha = {alpha} needs at least {get_min_calibration_size(alpha)} calibration rows, "
            "but there "
            f"are {n}. Add rows or increase alpha."
        )


def compute_coverage_range(n: int, alpha: float) -> tuple[float, float]:
    """Return the 5% and 95% quantiles of a model's coverage, given n calibration rows.

    Conditional on the calibration rows, coverage is distributed as Beta(k, n + 1 − k).
    """
    from scipy.special import betaincinv

    k = compute_rank(n, alpha)
    low, high = betaincinv(k, n + 1 - k, [0.05, 0.95])
    return float(low), float(high)
