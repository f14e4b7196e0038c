"""Adds a country's holidays to the seasons of a calendar and of the regression expert.

The dates are looked up once, in `fit`, so a saved model does not need the `holidays` package.
"""

import re
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.errors import EvenbandError
from evenband.forecasting.calendar import DAYS_PER_YEAR, Calendar, Season
from evenband.forecasting.events import EventTable
from evenband.forecasting.regression.schema import Seasonality, TimeSeriesSchema

_FUTURE_YEAR_COUNT = 20
# Some countries list every Sunday, which the weekday's effect already covers.
_MAX_DAYS_PER_NAME = 20
# Holidays are pooled over blocks of this many days, so one year of history shows their effect.
_POOLED_CYCLE_LENGTH = 91
_DAILY_TREND_WINDOW, _WEEKLY_TREND_WINDOW = 28, 9
# Holidays whose date varies by over a week do not recur in one week or month of the year.
_MAX_FIXED_DAY_RANGE = 8


@dataclass(frozen=True)
class Holidays:
    """The days since 1970 of some holidays, their names' indices, and which are public."""

    days: Ints
    name_indices: Ints
    is_public: Bools

    @classmethod
    def look_up(cls, region: str, times: Floats) -> Self:
        """Return the holidays of "US" or "US-CA", from the first of `times` until long after."""
        import holidays

        first, last = (pd.Timestamp(time, unit="D").year for time in (times.min(), times.max()))
        country, _, subdivision = region.strip().partition("-")
        country = country.upper() if len(country) <= len("USA") else country.title()
        settings: dict[str, Any] = {"subdiv": subdivision.upper() or None}
        settings["years"] = range(first - 1, last + _FUTURE_YEAR_COUNT + 1)
        try:
            with warnings.catch_warnings(action="ignore"):
                public = holidays.country_holidays(country, language="en_US", **settings)
                # Days such as Easter Sunday in the US are not public, but do affect sales.
                categories = {"public", "unofficial"} & set(public.supported_categories)
                every = holidays.country_holidays(
                    country, language="en_US", categories=categories, **settings
                )
        except NotImplementedError as error:
            raise EvenbandError(
                f"holidays={region!r} is not known to the holidays package ({error}). Give a "
                'country code, or one with a subdivision, such as "US" or "DE-BY".'
            ) from None
        # An observed or an estimated date has its holiday's effect.
        names = {
            day: re.sub(r" \(.*", "", (public.get_list(day) or every.get_list(day))[0])
            for day in sorted(every)
        }
        counts = Counter((day.year, name) for day, name in names.items())
        frequent = {name for (_, name), count in counts.items() if count > _MAX_DAYS_PER_NAME}
        names = {day: name for day, name in names.items() if name not in frequent}
        if not names:
            raise EvenbandError(f"holidays={region!r} has no holiday from {first} to {last}.")
        return cls(
            np.array(list(names), "datetime64[D]").astype(np.int64),
            np.unique(list(names.values()), return_inverse=True)[1],
            np.array([day in public for day in names]),
        )

    def add_to_calendar(self, calendar: Calendar) -> Calendar:
        """Return the calendar with seasons for these holidays, after its primary season."""
        length = calendar.period_length
        if length < 1 or not calendar.seasons:
            return calendar
        year_length = round(DAYS_PER_YEAR / length)
        if round(length) > 1:
            window = _WEEKLY_TREND_WINDOW if length < 28 else year_length
            tables = [("holiday", year_length, window, self._tabulate_periods(calendar))]
        else:
            tables = [
                ("public holiday", _POOLED_CYCLE_LENGTH, _DAILY_TREND_WINDOW, self._pool_days()),
                ("holiday", year_length, _DAILY_TREND_WINDOW, self._tabulate_days()),
            ]
        seasons = [
            Season(name, cycle_length, events.slot_count, window, events=events)
            for name, cycle_length, window, events in tables
            if events.slot_count
        ]
        return replace(calendar, seasons=[calendar.seasons[0], *seasons, *calendar.seasons[1:]])

    def add_to_schema(
        self, schema: TimeSeriesSchema, calendar: Calendar | None
    ) -> TimeSeriesSchema:
        """Return the regression expert's schema with seasonalities for these holidays."""
        if calendar is not None and round(calendar.period_length) > 1:
            tables = {"holiday": self._tabulate_periods(calendar)}
        else:
            tables = {"public holiday": self._pool_days(), "holiday": self._tabulate_days()}
        if schema.step < 0.75:
            tables["holiday hour"] = self._tabulate_hours()
        added = [
            Seasonality(name, DAYS_PER_YEAR, events.slot_count + 1, events=events)
            for name, events in tables.items()
            if events.slot_count
        ]
        return replace(schema, seasonalities=[*schema.seasonalities, *added])

    def _pool_days(self) -> EventTable:
        """Return one slot for the public holidays on weekdays, and one for those at weekends."""
        days = self.days[self.is_public]
        is_weekday = np.is_busday(days.astype("datetime64[D]"))
        return EventTable.from_keys(days, days + 1, is_weekday.astype(np.int64))

    def _tabulate_days(self) -> EventTable:
        """Return a slot for each holiday, one for its eve, and one for the day after it."""
        offsets = np.array([0, -1, 1])[:, None]
        days, keys = (self.days + offsets).ravel(), (3 * self.name_indices + offsets).ravel()
        return EventTable.from_keys(days, days + 1, keys)

    def _tabulate_hours(self) -> EventTable:
        """Return a slot for each hour of the public holidays on weekdays."""
        days = self.days[self.is_public & np.is_busday(self.days.astype("datetime64[D]"))]
        starts = (days[:, None] + np.arange(24) / 24).ravel()
        return EventTable.from_keys(starts, starts + 1 / 24, np.tile(np.arange(24), len(days)))

    def _tabulate_periods(self, calendar: Calendar) -> EventTable:
        """Return a slot for the weeks or months that have each holiday."""
        if calendar.unit == "month":
            return self._tabulate_months(calendar)
        # A week that is dated from Friday to Sunday usually ends on that day.
        is_end = not calendar.is_summed and pd.Timestamp(calendar.origin, unit="D").weekday() >= 4
        positions = (self.days - np.floor(calendar.origin)) / calendar.step
        periods = (np.ceil(positions) if is_end else np.floor(positions)).astype(np.int64)
        offsets = np.array([0, 1, -1])[:, None]
        starts = calendar.to_times((periods + offsets).ravel())
        keys = (3 * self.name_indices + offsets).ravel()
        return EventTable.from_keys(starts, starts + calendar.step, keys)

    def _tabulate_months(self, calendar: Calendar) -> EventTable:
        """Return a slot for each month of the year and set of moving feasts that it can have.

        The annual season has already taken a month's mean effect, so a month that lacks its usual
        feast needs a slot as much as one that has it.
        """
        dates = pd.DatetimeIndex(self.days.astype("datetime64[D]"))
        by_name = pd.Series(dates.day_of_year).groupby(self.name_indices)
        is_moving = (by_name.transform("max") - by_name.transform("min")) > _MAX_FIXED_DAY_RANGE
        # A day that is observed in the previous year does not make its holiday a moving one.
        is_moving &= pd.Series(dates.month).groupby(self.name_indices).transform("nunique") > 1
        is_moving &= by_name.transform("median").between(_MAX_FIXED_DAY_RANGE, 358)
        periods = replace(calendar, is_summed=True).to_periods(self.days.astype(float))
        every = np.arange(periods.min(), periods.max() + 1)
        moving = is_moving.to_numpy()
        counts = np.bincount(periods[moving] - every[0], minlength=len(every))
        phases = every % calendar.season_length
        baselines = pd.Series(counts).groupby(phases)
        has_more = counts > baselines.transform("mean").to_numpy()
        varies = baselines.transform("nunique").to_numpy() > 1
        starts = calendar.to_times(every[varies])
        return EventTable.from_keys(starts, starts + 1, (2 * phases + has_more)[varies])
