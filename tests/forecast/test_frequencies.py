"""A calendar has its history's frequency, and continues its times."""

import numpy as np
import pandas as pd
import pytest

from evenband.forecasting.calendar import Calendar
from evenband.forecasting.regression.schema import to_floats


@pytest.mark.parametrize(
    ("freq", "name"),
    [
        ("15min", "every 15 minutes"),
        ("h", "hourly"),
        ("3h", "every 3 hours"),
        ("D", "daily"),
        ("B", "every business day"),
        ("W-MON", "weekly"),
        ("4W", "every 4 weeks"),
        ("MS", "monthly"),
        ("ME", "monthly"),
        (pd.DateOffset(months=1), "monthly"),
        ("QS", "quarterly"),
        ("QE", "quarterly"),
        ("6MS", "every 2 quarters"),
        ("YE", "yearly"),
    ],
)
def test_calendar_names_and_continues_a_frequency(freq, name):
    times = to_floats(pd.Series(pd.date_range("1990-01-15 09:00", periods=60, freq=freq)))
    calendar = Calendar.infer(times[:30], np.median(np.diff(times)), is_date=True)
    assert calendar.name == name
    assert calendar.to_periods(times).tolist() == [*range(-29, 31)]
    np.testing.assert_allclose(calendar.to_times(np.arange(-29, 31)), times, rtol=0, atol=1e-7)


def test_hours_stay_on_their_grid_across_daylight_saving():
    hours = pd.date_range("2023-03-01", "2023-11-30", freq="h", tz="Europe/Berlin")
    times = to_floats(pd.Series(hours.tz_localize(None)))
    calendar = Calendar.infer(times, 1 / 24, is_date=True)
    slots = calendar.get_slots(calendar.seasons[0], calendar.to_periods(times))
    assert calendar.name == "hourly"
    assert ((slots + hours.hour[-1]) % 24).tolist() == hours.hour.tolist()
