"""Every ordinary form of time gives the same column of dates, and is written back unchanged."""

import numpy as np
import pandas as pd
import pytest

from evenband.errors import EvenbandError
from evenband.features.schema import Schema
from evenband.features.time_inference import infer_time_source

MONTHS = pd.date_range("1998-01-01", periods=40, freq="MS", unit="us")
WEEKS = pd.date_range("2019-11-04", periods=120, freq="W-MON", unit="us")
QUARTERS = pd.date_range("2015-01-01", periods=20, freq="QS", unit="us")
YEARS = pd.date_range("1990-01-01", periods=20, freq="YS", unit="us")
DAYS = pd.date_range("2023-12-01", periods=100, unit="us")
HOURS = pd.date_range("2023-12-30", periods=100, freq="h", unit="us")


def format_times(pattern):
    return lambda times: {"period": times.strftime(pattern)}


FORMS = {
    **{
        f"month {pattern}": (MONTHS, format_times(pattern))
        for pattern in ("%Y%m", "%b-%y", "%y-%b", "%B %Y", "%Y-%m", "%m/%Y", "%YM%m", "%b%y")
    },
    **{
        f"week {pattern}": (WEEKS, format_times(pattern))
        for pattern in ("%G%V", "%G-W%V", "%GW%V", "%G-%V", "KW %V/%G")
    },
    "integer month": (MONTHS, lambda t: {"t": 100 * t.year.astype(int) + t.month}),
    "integer week": (WEEKS, lambda t: {"t": t.strftime("%G%V").astype(int)}),
    "integer year": (YEARS, lambda t: {"Year": t.year.astype(int)}),
    "year as a date": (YEARS, lambda t: {"date": t.year.astype(int)}),
    "quarter as a month": (QUARTERS, format_times("%Y%m")),
    "2015Q1": (QUARTERS, lambda t: {"t": t.to_period("Q").astype(str)}),
    "Q1-15": (QUARTERS, lambda t: {"t": t.to_period("Q").strftime("Q%q-%y")}),
    "monthly periods": (MONTHS, lambda t: {"t": t.to_period("M")}),
    "weekly periods": (WEEKS, lambda t: {"t": t.to_period("W")}),
    "annual periods": (YEARS, lambda t: {"t": t.to_period("Y")}),
    "year and month": (MONTHS, lambda t: {"year": t.year, "month": t.month}),
    "year and month name": (MONTHS, lambda t: {"YrSold": t.year, "MoSold": t.month_name()}),
    "redundant quarter": (MONTHS, lambda t: {"year": t.year, "qtr": t.quarter, "month": t.month}),
    "year and quarter": (
        QUARTERS,
        lambda t: {"year": t.year, "quarter": "Q" + t.quarter.astype(str)},
    ),
    "year and week": (WEEKS, lambda t: dict(t.isocalendar()[["year", "week"]].astype(int))),
    "year and day of year": (DAYS, lambda t: {"year": t.year, "day_of_year": t.day_of_year}),
    "fields to the hour": (
        HOURS,
        lambda t: {"year": t.year, "month": t.month, "day": t.day, "hour": t.hour},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_index", [False, True])
def test_form_is_derived_and_restored(form, in_index):
    times, build_columns = FORMS[form]
    columns = build_columns(times)
    table = pd.DataFrame(columns).reset_index(drop=True).assign(price=1.5)
    table = table.set_index(list(columns)) if in_index else table

    source = infer_time_source(table)
    derived = source.derive(table)

    assert list(derived) == [source.name, "price"]
    assert derived[source.name].tolist() == times.tolist()
    assert derived.index.equals(table.index)
    assert source.derive(derived).equals(derived)
    restored = source.restore(derived.reset_index(drop=True))
    pd.testing.assert_frame_equal(restored, table, check_dtype=False, check_index_type=False)
    # A file or a request has every cell as text, and no index.
    text = (table.reset_index() if in_index else table).astype(str)
    assert source.derive(text)[source.name].tolist() == times.tolist()


@pytest.mark.parametrize(
    "index",
    [DAYS, DAYS.rename("day"), DAYS.astype(str), pd.Index(DAYS.date), DAYS.tz_localize("CET")],
)
def test_index_of_dates_becomes_a_column(index):
    table = pd.DataFrame(index=index)
    source = infer_time_source(table)
    _, parsed = Schema.fit(source.derive(table))
    assert parsed[source.name].tolist() == DAYS.tolist()
    assert list(source.derive(table[:0])) == [source.name]
    with pytest.raises(EvenbandError, match="no such index level or column"):
        source.derive(table.reset_index(drop=True))


def test_other_index_levels_become_columns():
    table = pd.DataFrame(index=pd.MultiIndex.from_product([["a", "b"], DAYS], names=["shop", None]))
    source = infer_time_source(table)
    derived = source.derive(table)
    assert list(derived) == ["shop", "time"]
    assert source.restore(derived.reset_index(drop=True)).index.equals(table.index)


def test_numbered_weeks_stay_in_order():
    days = pd.date_range("2021-01-01", "2023-12-31")
    table = pd.DataFrame({"week": days.strftime("%Y%U").unique().astype(int)})
    source = infer_time_source(table)
    derived = source.derive(table)
    assert (derived["week"].diff().dropna() > pd.Timedelta(0)).all()
    assert source.restore(derived).equals(table)


def test_shuffled_panel_of_years_has_a_time():
    index = pd.MultiIndex.from_product([range(2000, 2020), list("abcdef")], names=["year", "state"])
    assert (
        infer_time_source(index.to_frame(index=False).sample(frac=1, random_state=0)).name == "year"
    )


def build_timeless_tables():
    generator = np.random.default_rng(0)
    years, months = generator.integers(1990, 2020, 500), generator.integers(1, 13, 500)
    return {
        "shuffled year": {"year": years, "make": generator.choice(list("abcdefgh"), 500)},
        "sorted model year": {"model_year": np.sort(years)},
        "date of birth": {"birth_year": years, "birth_month": months},
        "postal code": {"code": generator.choice([190104, 200301, 201012, 208011], 500)},
        "amount": {"price": generator.integers(190_000, 209_999, 500)},
        "day with no year": {"day": pd.date_range("2023-01-01", periods=365).strftime("%b-%d")},
        "fields beside a date": {"date": DAYS, "year": DAYS.year, "month": DAYS.month},
        "month with no year": {"month": months},
    }


@pytest.mark.parametrize("name", build_timeless_tables())
def test_lookalike_is_no_time_source(name):
    assert infer_time_source(pd.DataFrame(build_timeless_tables()[name])) is None


def test_index_that_repeats_a_column_is_not_required():
    assert infer_time_source(pd.DataFrame({"date": DAYS}, DAYS)) is None


def test_invalid_field_names_its_cell():
    source = infer_time_source(pd.DataFrame({"year": MONTHS.year, "month": MONTHS.month}))
    with pytest.raises(EvenbandError, match="Column 'month', row 1: '13' is not a valid month"):
        source.derive(pd.DataFrame({"year": [2020, 2020], "month": [12, 13]}))
    missing = source.derive(pd.DataFrame({"year": [2020, 2020], "month": [12, None]}))
    assert missing[source.name].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("zone", "start", "later"),
    [
        ("Europe/Berlin", "2023-09-01", "2023-11-05"),
        ("Europe/London", "2023-01-01", "2023-04-05"),
        ("America/Denver", "2023-01-01", "2023-04-05"),
        ("Africa/Lagos", "2023-01-01", "2023-04-05"),
    ],
)
def test_offsets_retain_the_written_hour_across_daylight_saving(zone, start, later):
    def build_table(first_day, zone):
        times = pd.date_range(first_day, periods=48, freq="h", tz=zone)
        return pd.DataFrame({"time": times.astype(str)})

    schema, _ = Schema.fit(build_table(start, zone))
    assert schema.parse_frame(build_table(later, zone))["time"].dt.hour.tolist() == 2 * [*range(24)]
    # A time from another zone is still converted.
    tokyo = build_table(start, "Asia/Tokyo")
    expected = pd.to_datetime(tokyo["time"]).dt.tz_convert(zone).dt.tz_localize(None)
    assert schema.parse_frame(tokyo)["time"].tolist() == expected.tolist()
