"""Sample paths of forecasts, and the totals that they add up to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from evenband.arrays import Floats, Ints
from evenband.forecasting.dependence import ErrorDependence
from evenband.forecasting.distribution import interpolate_quantiles

# Each row's quantile function is tabulated at these normal scores.
_SCORE_LIMIT, _SCORE_COUNT = 4.0, 161
_EDGES = np.linspace(-_SCORE_LIMIT, _SCORE_LIMIT, _SCORE_COUNT + 1)
_TABLE_LEVELS = ndtr((_EDGES[1:] + _EDGES[:-1]) / 2)
_TABLE_WEIGHTS = np.diff(np.r_[0, ndtr(_EDGES[1:-1]), 1])


@dataclass(frozen=True)
class JointForecast:
    """The rows' quantiles at `LEVELS` and their means, with the dependence of their errors."""

    quantiles: Floats
    means: Floats
    series: Ints
    periods: Ints
    leads: Ints
    lower_limit: float
    is_integer: bool
    dependence: ErrorDependence

    def take(self, rows: Ints) -> Self:
        names = "quantiles", "means", "series", "periods", "leads"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def sample_paths(
        self, count: int, generator: np.random.Generator
    ) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches of row indices with `count` joint draws each, whose mean is the row's."""
        batches = self.dependence.sample_scores(
            self.series, self.periods, self.leads, count, generator
        )
        for rows, scores in batches:
            table = self._tabulate(rows)
            columns = (scores + _SCORE_LIMIT) * (_SCORE_COUNT / (2 * _SCORE_LIMIT))
            columns = columns.astype(np.intp).clip(0, _SCORE_COUNT - 1)
            yield rows, table.take(columns + _SCORE_COUNT * np.arange(len(rows))[:, None])

    def _tabulate(self, rows: Ints) -> Floats:
        """Return the rows' values at `_TABLE_LEVELS`, scaled or shifted to have their means."""
        table = interpolate_quantiles(self.quantiles[rows], _TABLE_LEVELS).clip(self.lower_limit)
        table = table.round() if self.is_integer else table
        means, table_means = self.means[rows], table @ _TABLE_WEIGHTS
        is_scaled = (table_means > 0) & (self.lower_limit == 0)
        factors = np.where(is_scaled, means / np.where(is_scaled, table_means, 1), 1)
        return table * factors[:, None] + np.where(is_scaled, 0, means - table_means)[:, None]
