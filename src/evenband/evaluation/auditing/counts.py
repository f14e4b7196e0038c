"""Counts of misses, and the margins by which their coverage is judged."""

from dataclasses import dataclass
from typing import Self

from scipy.stats import beta, binom

from evenband.arrays import Bools, Floats, Ints

MIN_ROWS = 20


@dataclass(frozen=True)
class MissCounts:
    """The number of rows, and of targets `above` and `below` their intervals.

    `dispersion` is the variance inflation of correlated misses: rows / dispersion is the effective
    sample size. With weights, `above` and `below` are the weighted fractions of `rows`, rounded,
    and `dispersion` includes Kish's design effect.
    """

    rows: int
    above: int
    below: int
    dispersion: float = 1.0

    @classmethod
    def from_sides(
        cls, sides: Ints, dispersion: float = 1.0, weights: Floats | None = None
    ) -> Self:
        """Count `sides`, which is 1 for a miss above, −1 for one below and 0 for a hit."""
        if weights is None or not len(sides):
            return cls(len(sides), int((sides > 0).sum()), int((sides < 0).sum()), dispersion)
        weights = weights / weights.mean()
        above = round(weights[sides > 0].sum())
        below = round(weights[sides != 0].sum()) - above
        return cls(len(sides), above, below, dispersion * float((weights**2).mean()))

    @classmethod
    def from_rows(
        cls, sides: Ints, rows: Ints | Bools, dispersion: float, weights: Floats | None
    ) -> Self:
        """Count the `sides` at the index `rows`."""
        return cls.from_sides(sides[rows], dispersion, None if weights is None else weights[rows])

    def compute_p_value(self, coverage: float) -> float:
        """Return the binomial probability of so few hits at the rate `coverage`, a fraction."""
        hits, rows = round(self.hits / self.dispersion), round(self.rows / self.dispersion)
        return float(binom.cdf(hits, rows, coverage))

    @property
    def hits(self) -> int:
        return self.rows - self.above - self.below

    @property
    def coverage(self) -> float:
        """The percentage of rows covered."""
        return 100 * self.hits / self.rows

    @property
    def coverage_range(self) -> tuple[float, float]:
        """The Clopper–Pearson 95% interval for the coverage, in percent."""
        hits, misses = self.hits / self.dispersion, (self.rows - self.hits) / self.dispersion
        low = beta.ppf(0.025, hits, misses + 1) if hits else 0.0
        high = beta.ppf(0.975, hits + 1, misses) if misses else 1.0
        return 100 * float(low), 100 * float(high)

    @property
    def side(self) -> str:
        """The side with at least three quarters of the misses: "above", "below" or "both"."""
        if self.above >= 3 * self.below:
            return "above"
        return "below" if self.below >= 3 * self.above else "both"

    def is_below_target(self, target: float) -> bool:
        """Return whether the shortfall is significant, and beyond a calibration set's variance."""
        margin = compute_tolerance(target) / 5
        return self.rows > 0 and self.coverage_range[1] < target and self.coverage < target - margin


@dataclass(frozen=True)
class RowSubset:
    """A set of rows, with the `count` of its misses."""

    count: MissCounts

    @property
    def rows(self) -> int:
        return self.count.rows

    @property
    def coverage(self) -> float:
        return self.count.coverage

    @property
    def coverage_range(self) -> tuple[float, float]:
        return self.count.coverage_range


def compute_tolerance(target: float) -> float:
    """Return the largest acceptable shortfall in points: 5 at a `target` of 90 or less."""
    return min(5, (100 - target) / 2)
