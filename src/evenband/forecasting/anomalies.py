"""Finds the observations of a history that experts and calibration should not learn from."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.forecasting.decomposition import (
    Decomposition,
    find_data_errors,
    find_outliers,
    get_zero_shares,
)
from evenband.forecasting.history import NO_END, SeriesHistory
from evenband.forecasting.request import ForecastRequest

# A break is a jump of this many typical changes, in this share of the series at once.
_BREAK_JUMP_RATIO, _MIN_BREAK_SERIES_SHARE = 12.0, 0.3
# More breaks than this are a property of the series, which intervals should allow for.
_MAX_BREAK_COUNT = 3


@dataclass(frozen=True)
class CleanHistory:
    """A history up to some period, without its anomalies, and the periods of its level shifts.

    An anomaly is a data error, a shock of several periods that has ended, or an outlier in the last
    period. Other lone outliers will recur, so intervals should allow for them.
    """

    history: SeriesHistory
    break_periods: Ints

    @classmethod
    def from_history(cls, history: SeriesHistory, last_period: int) -> Self:
        series, ends = np.arange(history.series_count), np.minimum(history.ends, last_period)
        values = history.get_contexts(series, ends, history.values.shape[1])
        history = replace(history, values=values, ends=ends)
        is_error, is_outlier, decomposition = _inspect_contexts(history)
        has_outlier_neighbour = np.zeros_like(is_outlier)
        has_outlier_neighbour[:, 1:] = is_outlier[:, :-1]
        has_outlier_neighbour[:, :-1] |= is_outlier[:, 1:]
        has_outlier_neighbour[:, -1] = True
        contexts = values[:, -is_error.shape[1] :]
        adjusted = np.where(is_outlier, np.nan, decomposition.adjusted)
        is_continuous = get_zero_shares(contexts) < 0.5
        contexts[is_error | (is_outlier & has_outlier_neighbour)] = np.nan
        return cls(history, _find_breaks(adjusted[is_continuous], ends[is_continuous]))

    def find_rows(self, request: ForecastRequest) -> Bools:
        """Return the rows whose origin and target are observations with no break between them."""
        periods = np.array([request.origins, request.periods])
        is_observed = ~np.isnan(self.history.get_values(request.series, periods).sum(axis=0))
        return is_observed & np.equal(*self.break_periods.searchsorted(periods, "right"))


def _find_breaks(adjusted: Floats, ends: Ints) -> Ints:
    """Return the first period after each rare jump that many of these contexts share."""
    jumps = np.abs(np.diff(adjusted, axis=1))
    counts = np.count_nonzero(~np.isnan(jumps), axis=1)[:, None]
    typical = np.take_along_axis(np.sort(jumps, axis=1), counts * 2 // 3, axis=1)
    rows, columns = np.nonzero((jumps > _BREAK_JUMP_RATIO * typical) & (typical > 1e-9 * jumps))
    periods, sizes = np.unique(ends[rows] + columns + 1 - jumps.shape[1], return_counts=True)
    periods = periods[sizes >= _MIN_BREAK_SERIES_SHARE * np.count_nonzero(counts)]
    return periods if len(periods) <= _MAX_BREAK_COUNT else periods[:0]


def find_incomplete_series(history: SeriesHistory) -> Ints:
    """Return the series whose last value is a low outlier, as a partial sum is."""
    is_low = history.values[:, -1] < history.values[:, -2]
    return np.flatnonzero(_inspect_contexts(history)[1][:, -1] & is_low)


def measure_season_strengths(history: SeriesHistory) -> Floats:
    """Return the share of detrended variance that recurs, shape (observed series, seasons)."""
    is_observed = history.ends > NO_END
    clean = CleanHistory.from_history(history, int(history.ends.max())).history
    return _inspect_contexts(clean)[2].strengths[is_observed]


def _inspect_contexts(history: SeriesHistory) -> tuple[Bools, Bools, Decomposition]:
    """Return the data errors, outliers and decomposition of each series' latest context."""
    calendar = history.calendar
    contexts = history.values[:, -calendar.context_length :]
    is_error = find_data_errors(contexts)
    ends = np.where(history.ends > NO_END, history.ends, history.ends.max())
    distinct_ends, indices = np.unique(ends, return_inverse=True)
    periods = distinct_ends[:, None] + np.arange(1 - contexts.shape[1], 1)
    slots = [calendar.get_slots(season, periods)[indices] for season in calendar.seasons]
    return is_error, *find_outliers(np.where(is_error, np.nan, contexts), calendar.seasons, slots)
