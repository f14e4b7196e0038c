"""Maps times to integer periods, and periods to the slots of each season."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.forecasting.events import EventTable

DAYS_PER_YEAR, EPOCH = 365.2425, np.datetime64("1970-01-01")
_DAYS_PER_MONTH = DAYS_PER_YEAR / 12
_UNITS_PER_DAY = {"second": 86_400, "minute": 1440, "hour": 24, "day": 1, "week": 1 / 7}
_ADVERBS = {"day": "daily"} | {u: f"{u}ly" for u in ("hour", "week", "month", "quarter", "year")}
_MIN_CONTEXT_LENGTH, _MAX_CONTEXT_LENGTH = 128, 1200
# The longest cycle fits into a context this many times, up to `_MAX_CONTEXT_LENGTH`.
_CONTEXT_CYCLE_COUNT = 4
# An effect that lasts one period is measured against the mean of this many periods.
_EVENT_TREND_WINDOW = 28
# Times are on a grid if this share of them is within `_GRID_TOLERANCE` steps of a grid point.
_MIN_GRID_SHARE, _GRID_TOLERANCE = 0.98, 0.15


@dataclass(frozen=True)
class Season:
    """A partition of the periods into slots, each of which has an effect on the target.

    Attributes
    ----------
    name : the name in the summary. It also selects the rule in `Calendar.get_slots`.
    cycle_length : the number of periods after which a slot recurs, approximately.
    slot_count : the number of slots.
    trend_window : the length of the moving average that effects are measured against.
    min_peak_count : the number of cycles in which an isolated peak must occur to be forecast.
    events : the times that have a slot, if the season is made of holidays.
    """

    name: str
    cycle_length: int
    slot_count: int
    trend_window: int
    min_peak_count: int = 1
    events: EventTable | None = None

    @classmethod
    def from_cycle(cls, name: str, cycle_length: int) -> Self:
        """Return the season that has one slot for each period of its cycle."""
        return cls(name, cycle_length, cycle_length, cycle_length)


@dataclass(frozen=True)
class Calendar:
    """A regular grid of periods. Times are in days since 1970, or in a numeric column's units.

    Attributes
    ----------
    unit : "month", "business day", "day" or "number".
    origin, step : the start of period 0 and the length of a period, both in `unit`.
    seasons : in the order of estimation. The first is the primary season.
    day_offset : the days from the start of a month or a business day to its time. If negative,
        they count back from the start of the next month: -1 is a month's last day.
    is_summed : whether a period sums all times until the next. If not, it stands for the nearest.
    """

    unit: str
    origin: float
    step: float
    seasons: list[Season] = field(default_factory=list)
    day_offset: float = 0.0
    is_summed: bool = False

    @classmethod
    def infer(cls, times: Floats, step: float, is_date: bool) -> Self | None:
        """Return the grid whose period is about `step`, or None if `times` are on no such grid."""
        times = np.unique(times)
        unit, month_count = "day" if is_date else "number", round(step / _DAYS_PER_MONTH)
        if is_date and month_count and abs(step / month_count / _DAYS_PER_MONTH - 1) < 0.085:
            # Periods of four weeks have a constant length, and months do not.
            if step != 28 or (np.diff(times) % 28).any():
                unit, step = "month", month_count
        elif is_date and step == 1 and len(times) >= 10 and np.is_busday(_to_days(times)).all():
            unit = "business day"
        positions = _to_units(times, unit)
        if unit in ("day", "number"):
            # The median difference has a rounding error, which would accumulate over the periods.
            differences = np.diff(positions)
            single_steps = differences[np.abs(differences / step - 1) < _GRID_TOLERANCE]
            step = float(single_steps.mean()) if len(single_steps) else step
        offsets = (positions - positions[-1]) / step
        if np.mean(np.abs(offsets - offsets.round()) <= _GRID_TOLERANCE) < _MIN_GRID_SHARE:
            return None
        day_offset = _find_day_offset(times) if unit == "month" else 0.0
        day_offset = float(times[-1] % 1) if unit == "business day" else day_offset
        return cls(unit, float(positions[-1]), float(step), _list_seasons(unit, step), day_offset)

    @property
    def name(self) -> str:
        """The frequency, such as "monthly" or "every 15 minutes"."""
        if self.unit == "number":
            return f"in steps of {self.step:.6g}"
        if self.unit == "business day":
            return "every business day"
        counts = {"month": self.step, "quarter": self.step / 3, "year": self.step / 12}
        if self.unit == "day":
            counts = {name: self.step * count for name, count in _UNITS_PER_DAY.items()}
        whole = [name for name, count in counts.items() if abs(round(count) / count - 1) < 0.01]
        unit = whole[-1] if whole else "second"
        if round(counts[unit]) == 1:
            return _ADVERBS.get(unit, f"every {unit}")
        return f"every {counts[unit]:.3g} {unit}s"

    @property
    def period_length(self) -> float:
        """The length of a period, in days or in a numeric column's units."""
        return self.step * _DAYS_PER_MONTH if self.unit == "month" else self.step

    @property
    def season_length(self) -> int:
        """The cycle length of the primary season, or 1 without one."""
        return self.seasons[0].cycle_length if self.seasons else 1

    @property
    def context_length(self) -> int:
        """The number of periods that a forecast reads."""
        longest_cycle = max((season.cycle_length for season in self.seasons), default=1)
        length = np.clip(
            _CONTEXT_CYCLE_COUNT * longest_cycle, _MIN_CONTEXT_LENGTH, _MAX_CONTEXT_LENGTH
        )
        return max(int(length), 3 * self.season_length)

    def to_periods(self, times: Floats) -> Ints:
        """Return the period of each time."""
        offsets = (_to_units(times, self.unit) - self.origin) / self.step
        return (np.floor(offsets + 1e-4) if self.is_summed else np.rint(offsets)).astype(np.int64)

    def to_times(self, periods: Ints) -> Floats:
        """Return the time of each period, on the day of the month that the history had."""
        positions = self.origin + self.step * periods
        if self.unit == "month":
            months = positions.astype(np.int64).astype("datetime64[M]")
            starts, stops = _to_days(months).astype(float), _to_days(months + 1).astype(float)
            if self.day_offset < 0:
                return stops + self.day_offset
            return np.minimum(starts + self.day_offset, stops - 1 + self.day_offset % 1)
        if self.unit == "business day":
            days = np.busday_offset(EPOCH, positions.astype(np.int64))
            return days.astype(float) + self.day_offset
        return positions

    def get_slots(self, season: Season, periods: Ints) -> Ints:
        """Return each period's slot in `season`, or -1 if the season has no effect on it."""
        if season.events is not None:
            return season.events.get_slots(self.to_times(periods))
        if season.name not in ("month end", "day of month", "day of year"):
            return periods % season.cycle_length * season.slot_count // season.cycle_length
        days = _to_days(self.to_times(periods))
        months = days.astype("datetime64[M]")
        if season.name == "month end":
            last_days = _to_days(months + 1) - 1
            last_business_days = np.busday_offset(last_days, 0, roll="backward")
            if self.unit == "business day":
                last_days = last_business_days
            return (days == last_days) + 2 * (days == last_business_days) - 1
        day_indices = (days - months).astype(np.int64)
        if season.name == "day of month":
            return day_indices
        return 31 * (months.astype(np.int64) % 12) + day_indices


def _to_days(times: np.ndarray) -> np.ndarray:
    return (np.floor(times + 1e-6) if times.dtype.kind == "f" else times).astype("datetime64[D]")


def _find_day_offset(times: Floats) -> float:
    """Return the commonest offset of the times from the start of their month, or of the next."""
    months = _to_days(times).astype("datetime64[M]")
    offsets = np.concatenate([times - _to_days(months + k).astype(float) for k in (0, 1)])
    values, counts = np.unique(offsets.round(9), return_counts=True)
    return float(values[::-1][counts[::-1].argmax()])


def _to_units(times: Floats, unit: str) -> Floats:
    if unit == "month":
        return _to_days(times).astype("datetime64[M]").astype(float)
    if unit == "business day":
        return np.busday_count(EPOCH, _to_days(times)).astype(float)
    return times


def _list_seasons(unit: str, step: float) -> list[Season]:
    """Return the seasons that periods of this length can show."""
    if unit == "number":
        return []
    if unit == "month":
        return [Season.from_cycle("time of year", round(12 / step))] if step <= 6 else []
    if step < 0.75:
        day_length = round(1 / step)
        if 3 * day_length > 4 * _MAX_CONTEXT_LENGTH:
            return []
        seasons = [Season.from_cycle("time of day", day_length)]
        if 3 * 7 * day_length <= _MAX_CONTEXT_LENGTH:
            seasons.append(Season.from_cycle("time of week", 7 * day_length))
        return seasons
    if round(step) > 1:
        return [Season.from_cycle("time of year", round(364 / step))] if step < 200 else []
    week_length = 5 if unit == "business day" else 7
    month_length, year_length = (round(week_length / 7 * d) for d in (_DAYS_PER_MONTH, 365))
    return [
        Season.from_cycle("weekday", week_length),
        Season("month end", month_length, 3, _EVENT_TREND_WINDOW),
        Season("day of month", month_length, 31, month_length, min_peak_count=3),
        Season("time of year", 52 * week_length, 52, 52 * week_length),
        Season("day of year", year_length, 12 * 31, _EVENT_TREND_WINDOW, min_peak_count=2),
    ]
