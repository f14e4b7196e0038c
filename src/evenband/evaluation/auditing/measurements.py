"""The figures that an audit computes, from which its finding, text and plots are derived."""

import math
from dataclasses import dataclass, field, replace

import pandas as pd

from evenband.evaluation.auditing.counts import MissCounts, RowSubset
from evenband.evaluation.auditing.remedies import Source
from evenband.evaluation.auditing.shortfalls import Failure, Ranking, Segment

MIN_EVENNESS_ROWS = 200


@dataclass(frozen=True)
class Measurements(RowSubset):
    """The figures of an audit. Coverage is in percent.

    Attributes
    ----------
    rows, coverage, coverage_range
        The number of rows, the percentage covered, and its 95% confidence interval.
    count : MissCounts
        The misses `above` and `below` the intervals.
    unbounded : int
        Rows with no finite bound. They cannot miss, so the verdict leaves them out.
    crossed : int
        Rows whose lower bound is above the upper one. They count as missed.
    target : float
        The target coverage.
    one_sided : {"upper", "lower", None}
        The audited bound, if there is only one.
    metrics : dict
        The benchmark's metrics, with widths in the target's units.
    by_label : dict
        For each small label column, the `MissCounts` of each label.
    by_series : dict
        With `time`, the `MissCounts` of each series, the failing ones first.
    series_failures : dict
        The `Failure` of each series that fails in time, alone or together with all rows.
    by_period : DataFrame or None
        With `time`, the coverage and the misses on each side in each period.
    plot_samples : dict
        The rows to draw for each series or, under the key None, for the whole table.
    """

    unbounded: int
    crossed: int
    target: float
    one_sided: str | None
    metrics: dict[str, float]
    ranking: Ranking
    single_value_notice: str | None
    source: Source
    by_label: dict[str, dict[str, MissCounts]] = field(repr=False)
    by_series: dict[str, MissCounts] = field(repr=False)
    series_failures: dict[str, Failure] = field(repr=False)
    by_period: pd.DataFrame | None = field(repr=False)
    by_width: pd.DataFrame = field(repr=False)
    plot_samples: dict[str | None, pd.DataFrame] = field(repr=False)

    @property
    def bounded(self) -> MissCounts:
        """The counts of the rows that could miss, on which the verdict rests."""
        return replace(self.count, rows=self.rows - self.unbounded)

    @property
    def segments(self) -> list[Segment]:
        """The under-covered labels and segments."""
        return [each for each in self.ranking.shortfalls if isinstance(each, Segment)]

    @property
    def failures(self) -> list[Failure]:
        """The periods of under-coverage: one for all rows, or one for each failing series."""
        return [each for each in self.ranking.shortfalls if isinstance(each, Failure)]

    @property
    def failure(self) -> Failure | None:
        """The first of `failures`."""
        return next(iter(self.failures), None)

    @property
    def bounds_name(self) -> str:
        return f"{self.one_sided} bounds" if self.one_sided else "intervals"

    @property
    def evenness_margin(self) -> float:
        """Three standard errors of the coverage of the rows that evenness was measured on."""
        rows = min(self.metrics["evenness_rows"], self.bounded.rows / self.count.dispersion)
        return 3 * math.sqrt(self.target * (100 - self.target) / rows)
