"""The observations of many series on one grid of periods."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.forecasting.calendar import Calendar

NO_END = np.iinfo(np.int64).min // 2
"""The end of a series that has no observation."""

_MAX_CELL_COUNT = 2**24


@dataclass(frozen=True)
class SeriesHistory:
    """Each series' latest observations, aligned on that series' own end.

    Attributes
    ----------
    values : shape (series, periods), with NaN for a missing period. The last column holds each
        series' latest observation.
    ends : the period of each series' latest observation.
    is_nonnegative, is_integer : whether every observation so far has been so.
    """

    calendar: Calendar
    values: Floats
    ends: Ints
    is_nonnegative: bool = True
    is_integer: bool = True

    @classmethod
    def from_rows(cls, calendar: Calendar, series: Ints, periods: Ints, y: Floats) -> Self:
        """Return the history of these rows, whose `series` are numbered from 0."""
        max_length = max(_MAX_CELL_COUNT // (int(series.max()) + 1), calendar.context_length)
        length = min(int(np.ptp(periods)) + 2, max_length)
        empty = cls(calendar, np.empty((0, length)), np.empty(0, np.int64))
        return empty.insert_rows(series, periods, y)

    @property
    def series_count(self) -> int:
        return len(self.ends)

    @property
    def context_length(self) -> int:
        """The number of stored periods that a forecast reads."""
        return min(self.calendar.context_length, self.values.shape[1])

    @property
    def lower_limit(self) -> float:
        """The lowest value that a forecast may take."""
        return 0.0 if self.is_nonnegative else -np.inf

    def get_values(self, series: Ints, periods: Ints) -> Floats:
        """Return the observations at broadcast `series` and `periods`, or NaN where missing."""
        length = self.values.shape[1]
        columns = periods - self.ends[series] + length - 1
        is_stored = (columns >= 0) & (columns < length)
        return np.where(is_stored, self.values[series, columns.clip(0, length - 1)], np.nan)

    def get_contexts(self, series: Ints, origins: Ints, length: int) -> Floats:
        """Return the `length` periods up to and including each origin, shape (contexts, length)."""
        return self.get_values(series[:, None], origins[:, None] + np.arange(1 - length, 1))

    def list_observations(self) -> tuple[Ints, Ints]:
        """Return the series and the period of every observation."""
        series, columns = np.nonzero(~np.isnan(self.values))
        return series, self.ends[series] + columns - self.values.shape[1] + 1

    def insert_rows(self, series: Ints, periods: Ints, y: Floats) -> Self:
        """Return the history with these observations, which replace any of the same period."""
        series_count = max(self.series_count, int(series.max(initial=-1)) + 1)
        ends = np.r_[self.ends, np.full(series_count - self.series_count, NO_END)]
        np.maximum.at(ends, series, periods)
        # The stored periods grow until they fill a context.
        old_series, length = np.flatnonzero(self.ends > NO_END), self.values.shape[1]
        required = np.r_[
            length + (ends[old_series] - self.ends[old_series]), ends[series] - periods + 1
        ]
        length = max(length, min(int(required.max(initial=0)), self.calendar.context_length))
        values = np.full((series_count, length), np.nan)
        values[old_series] = self.get_contexts(old_series, ends[old_series], length)
        columns = periods - ends[series] + length - 1
        values[series[columns >= 0], columns[columns >= 0]] = y[columns >= 0]
        return replace(
            self,
            values=values,
            ends=ends,
            is_nonnegative=self.is_nonnegative and bool((y >= 0).all()),
            is_integer=self.is_integer and bool((y % 1 == 0).all()),
        )

    def trim_to_context(self) -> Self:
        """Return the history that stores only the periods that a forecast reads."""
        return replace(self, values=self.values[:, -self.context_length :].copy())
