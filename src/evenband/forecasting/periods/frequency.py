"""Assigns times to the periods of a pandas frequency."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.forecasting.calendar import EPOCH, Calendar

_ALIASES = {
    **dict.fromkeys(["T", "MIN", "MINUTE"], "min"),
    **dict.fromkeys(["H", "HOUR", "HOURLY"], "h"),
    **dict.fromkeys(["D", "DAY", "DAILY"], "D"),
    **dict.fromkeys(["W", "WEEK", "WEEKLY"], "W"),
    **dict.fromkeys(["M", "MS", "ME", "MONTH", "MONTHLY"], "M"),
    **dict.fromkeys(["Q", "QS", "QE", "QUARTER", "QUARTERLY"], "Q"),
    **dict.fromkeys(["Y", "YS", "YE", "A", "YEAR", "YEARLY"], "Y"),
    "B": "B",
}
# A period is complete if less than this share of its transactions is expected to be absent.
_MAX_ABSENT_SHARE = 0.01
# Between timestamps, a wait this many times the mean one may still be chance.
_MAX_CHANCE_WAIT = 3
# In days.
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Frequency:
    """Periods of `multiple` times the pandas period `unit`. Times are in days since 1970."""

    unit: str
    multiple: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the frequency for text such as "W", "W-SAT", "15min" or "monthly"."""
        match = re.fullmatch(r"([1-9]\d*)? ?([A-Z]+)(-[A-Z]{3})?", str(text).strip().upper())
        # QS-APR names the month in which a quarter starts, and a pandas period that of its end.
        if match and match[2] in _ALIASES and not (match[3] and match[2] in ("QS", "YS", "B")):
            frequency = cls(_ALIASES[match[2]] + (match[3] or ""), int(match[1] or 1))
            with suppress(ValueError):
                frequency.to_starts(frequency.to_periods(np.zeros(1)))
                return frequency
        raise EvenbandError(
            f'freq is {text!r}; it must be a pandas frequency such as "h", "D", "B", "W", "W-SAT", '
            '"M", "Q" or "Y".'
        )

    def to_periods(self, times: Floats) -> Ints:
        """Return the period of each time. A weekend belongs to the business day before it."""
        dates = convert_to_dates(times)
        if self.unit == "B":
            days = np.busday_offset(dates.astype("datetime64[D]"), 0, "backward")
            return np.busday_count(EPOCH, days) // self.multiple
        periods: Any = pd.DatetimeIndex(dates).to_period(self.unit)
        return np.asarray(periods.asi8 // self.multiple)

    def to_starts(self, periods: Ints) -> Floats:
        """Return the time at which each period starts."""
        ordinals = periods * self.multiple
        if self.unit == "B":
            return np.busday_offset(EPOCH, ordinals).astype(float)
        starts = pd.PeriodIndex.from_ordinals(ordinals, freq=self.unit).start_time
        return (starts.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")

    def find_complete_range(self, times: Floats) -> tuple[int, int]:
        """Return the first and the last period that a log with these times covers fully."""
        first, last = times.min(), times.max()
        periods = self.to_periods(np.array([first, last]))
        start, stop = self.to_starts(periods + np.array([0, 1]))
        count_per_period = len(times) / (np.ptp(periods) + 1)
        before, after, max_count = start, first, _MAX_CHANCE_WAIT
        if (grid := infer_grid(times, is_date=True)) is not None:
            neighbours = grid.to_periods(np.array([first, last])) + np.array([-1, 1])
            before, after = grid.to_times(neighbours)
            max_count = 0 if grid.period_length >= 1 else max_count

        def is_idle(low: float, high: float) -> bool:
            """Return whether few transactions fall between these times of the week, exclusive."""
            is_between = (times - low - _TOLERANCE) % 7 < high - low - 2 * _TOLERANCE
            count = is_between.sum() / max((last - first) / 7, 1)
            return high - low < 7 and count < max(_MAX_ABSENT_SHARE * count_per_period, max_count)

        has_start = before < start - _TOLERANCE or is_idle(start - 2 * _TOLERANCE, first)
        has_end = after > stop - _TOLERANCE or is_idle(last, stop)
        return int(periods[0]) + (not has_start), int(periods[1]) - (not has_end)


def infer_grid(times: Floats, is_date: bool) -> Calendar | None:
    """Return the calendar that these times lie on, however many of its periods are absent."""
    distinct = np.unique(times)
    if len(distinct) < 3:
        return None
    step = np.quantile(np.diff(distinct), 0.05, method="lower")
    return Calendar.infer(distinct, float(step), is_date)


def convert_to_dates(times: Floats) -> np.ndarray:
    """Return days since 1970 as dates, rounded to the millisecond, which a float resolves."""
    return np.rint(times * 86_400e3).astype("datetime64[ms]").astype("datetime64[us]")
