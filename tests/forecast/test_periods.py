"""Transactions, absent periods, excluded periods and holidays."""

import numpy as np
import pandas as pd
import pytest
from dateutil.easter import easter
from typer.testing import CliRunner

from evenband import IntervalRegressor, load
from evenband.commands.app import app
from evenband.errors import EvenbandError
from evenband.forecasting.exclusions import parse_ranges
from evenband.forecasting.model import get_forecast
from evenband.forecasting.periods.frequency import Frequency
from evenband.forecasting.periods.transactions import sum_transactions
from evenband.forecasting.periods.zeros import ZeroFiller
from evenband.forecasting.regression.schema import to_floats
from evenband.models.dataset import Dataset
from evenband.models.options import Options, parse_excluded_periods


def build_log(seed=0, day_count=280, rate=3.0):
    """Return sales from a Monday on, in order of date. Many of them are equal."""
    generator = np.random.default_rng(seed)
    days = pd.date_range("2023-01-02", periods=day_count, unit="us")
    dates = days.repeat(generator.poisson(3 * rate, day_count) + 1)
    return pd.DataFrame(
        {
            "date": dates,
            "item": generator.choice(["nut", "bolt", "gear"], len(dates), p=[0.55, 0.42, 0.03]),
            "payment": generator.choice(["cash", "card"], len(dates)),
            "price": generator.random(len(dates)),
            "y": generator.integers(1, 4, len(dates)),
        }
    )


def sum_weeks(log):
    return log.groupby([log["date"].dt.to_period("W").dt.start_time, "item"])["y"].sum()


def build_counts(seed=0, day_count=150, rates=(0.3, 0.6, 1.0, 1.5)):
    values = np.random.default_rng(seed).poisson(np.tile(rates, (day_count, 1)))
    dates = pd.date_range("2023-01-01", periods=day_count, unit="us").repeat(len(rates))
    items = [f"item{index}" for index in range(len(rates))] * day_count
    return pd.DataFrame({"date": dates, "item": items, "y": values.ravel()})


def fit_table(table, **options):
    return IntervalRegressor(**options).fit(table.drop(columns="y"), table["y"])


def update_table(model, table):
    return model.update(table.drop(columns="y"), table["y"])


def get_summary(model):
    return " ".join(get_forecast(model.model_).get_summary_lines())


def get_actuals(model):
    """Return the actuals that the model has, by date and item."""
    table = get_forecast(model.model_).series_table
    dates = pd.to_datetime(table.times, unit="D")
    return dict(
        zip(
            zip(dates, np.array(table.names)[table.series], strict=False),
            table.actuals,
            strict=True,
        )
    )


@pytest.mark.parametrize(
    ("freq", "times", "first", "last"),
    [
        ("W", pd.date_range("2023-01-02", "2023-04-02"), "2023-01-02", "2023-03-27"),
        ("weekly", pd.date_range("2023-01-03", "2023-04-01"), "2023-01-09", "2023-03-20"),
        ("W-SAT", pd.date_range("2023-01-01", "2023-04-01"), "2023-01-01", "2023-03-26"),
        ("W", pd.bdate_range("2023-01-02", "2023-03-31"), "2023-01-02", "2023-03-27"),
        ("MS", pd.bdate_range("2023-01-02", "2023-10-30"), "2023-01-01", "2023-09-01"),
        ("Q", pd.date_range("2020-01", "2022-12", freq="MS"), "2020-01-01", "2022-10-01"),
        (
            "D",
            pd.date_range("2023-01-02", "2023-03-01 12:00", freq="h"),
            "2023-01-02",
            "2023-02-28",
        ),
        (
            "D",
            pd.date_range("2023-01-02 09:00", periods=400, freq="bh"),
            "2023-01-02",
            "2023-03-10",
        ),
    ],
)
def test_incomplete_periods_at_either_end_are_found(freq, times, first, last):
    frequency = Frequency.parse(freq)
    starts = frequency.to_starts(
        np.array(frequency.find_complete_range(to_floats(times.to_series())))
    )
    assert pd.to_datetime(starts, unit="D").tolist() == [pd.Timestamp(first), pd.Timestamp(last)]


@pytest.mark.parametrize("seed", range(6))
def test_no_transaction_is_lost_or_counted_twice(seed):
    """Batches are cut anywhere, and some are given twice, overlap, or arrive late."""
    log, generator = build_log(seed), np.random.default_rng(seed)
    cuts = np.sort(generator.choice(np.arange(1500, len(log), 25), 6, replace=False)) + seed
    late = log[1400:1403] if seed % 2 else log[:0]
    history = log[: cuts[0]].drop(late.index)
    _, rows, y, state = sum_transactions(Options(freq="W"), history.drop(columns="y"), history["y"])
    totals = dict(zip(zip(rows["date"], rows["item"], strict=True), y, strict=True))
    batches = [log[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]
    overlap = log[: cuts[3]][log["date"][: cuts[3]] >= log["date"][cuts[2]] - pd.Timedelta(days=5)]
    for batch in [*batches[:2], batches[1], late, overlap, *batches[3:]]:
        if len(batch):
            state, rows, y = state.insert(batch[["date", "item"]], batch["y"].to_numpy(float))
            totals |= zip(zip(rows["date"], rows["item"], strict=True), y, strict=True)
    assert totals == sum_weeks(log).to_dict()


@pytest.mark.slow
def test_commands_sum_transactions(tmp_path):
    log, model = build_log(), tmp_path / "model"
    cut = log["date"].searchsorted(pd.Timestamp("2023-09-06")) + 2
    log[:cut].to_csv(tmp_path / "history.csv", index=False)
    log[cut:].to_csv(tmp_path / "new.csv", index=False)
    options = ["--target", "y", "--out", str(model), "--freq", "W", "--holidays", "us"]
    arguments = [
        "fit",
        str(tmp_path / "history.csv"),
        *options,
        "--exclude-periods=2023-W06:2023-W07",
    ]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "Set aside the incomplete last period, from 2023-09-04" in output
    assert "Frequency: weekly" in output and "Excluded 6 rows" in output
    CliRunner().invoke(
        app, ["update", str(model), str(tmp_path / "new.csv")], catch_exceptions=False
    )

    # A repeated batch, and one that completes no period, change no actual.
    regressor = update_table(load(model), log[cut:])
    update_table(regressor, log[-1:].assign(date=pd.Timestamp("2023-10-10")))
    expected = sum_weeks(log).drop(pd.to_datetime(["2023-02-06", "2023-02-13"]))
    assert {key: y for key, y in get_actuals(regressor).items() if y} == expected.to_dict()
    # Any day of a week stands for that week.
    week = pd.DataFrame({"date": pd.date_range("2023-10-09", periods=7), "item": "nut"})
    assert len(regressor.predict_interval(week).drop_duplicates()) == 1
    with pytest.raises(EvenbandError, match="later than the last transaction"):
        update_table(regressor, log[-1:].assign(date=pd.Timestamp("2051-01-01")))


@pytest.mark.slow
def test_absent_counts_are_zeros_in_fit_and_update():
    table = build_counts()
    history, later = table[:480], table[480:]
    model = fit_table(history[history["y"] > 0])
    assert "assumed to be zero" in get_summary(model)
    total, expected = (
        each.predict_total(later.drop(columns="y"))["prediction"].item()
        for each in (model, fit_table(history))
    )
    assert total == pytest.approx(expected, rel=0.05)

    update_table(model, later[later["y"] > 0])
    actuals = get_actuals(model)
    assert [actuals[key] for key in zip(later["date"], later["item"], strict=False)] == later[
        "y"
    ].tolist()


@pytest.mark.parametrize(
    ("rates", "options", "is_zero"),
    [
        ((0.02, 0.03, 0.05, 0.5), {}, True),
        ((0.5,), {}, True),
        ((500, 800), {}, False),
        ((500, 800), {"absent_periods": "zero"}, True),
        ((0.5, 1.0), {"absent_periods": "missing"}, False),
    ],
)
def test_zeros_are_inferred_only_for_small_counts(rates, options, is_zero):
    table = build_counts(day_count=300, rates=rates).drop([50, 71, 120])
    table = table[table["y"] > 0]
    history = Dataset(table.drop(columns="y"), table["y"].to_numpy(float))
    fitted = ZeroFiller.fit(Options(**options), history, "date")
    assert (fitted is not None and len(fitted[1]) > len(history)) == is_zero


def test_ended_series_gets_no_zeros():
    table = build_counts(rates=(2, 2))
    table = table[(table["y"] > 0) & ((table["item"] == "item0") | (table["date"] < "2023-03-01"))]
    history = Dataset(table.drop(columns="y"), table["y"].to_numpy(float))
    filled = ZeroFiller.fit(Options(), history, "date")[1].frame
    assert filled.groupby("item")["date"].max().equals(table.groupby("item")["date"].max())


@pytest.mark.parametrize(
    ("ranges", "start", "stop"),
    [
        ([("2020-03", "2020-06")], "2020-03-01", "2020-07-01"),
        ("2020Q2:2020", "2020-04-01", "2021-01-01"),
        ([(pd.Timestamp("2020-03-05"), "2020-W11")], "2020-03-05", "2020-03-16"),
        (["2020-03-05 06:00:2020-03-05 11:59"], "2020-03-05 06:00", "2020-03-05 12:00"),
    ],
)
def test_excluded_range_covers_the_periods_of_its_bounds(ranges, start, stop):
    expected = to_floats(pd.Series([pd.Timestamp(start), pd.Timestamp(stop)]))
    np.testing.assert_allclose(
        parse_ranges(parse_excluded_periods(ranges), True)[0], expected, 1e-12
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freq": "fortnight"}, "freq is 'fortnight'"),
        ({"holidays": "XX"}, "holidays='XX' is not known"),
        ({"holidays": "US", "time": False}, "holidays needs a time column"),
        ({"absent_periods": "nan"}, "absent_periods is 'nan'"),
        ({"exclude_periods": ["2023-02"]}, "each range must be a pair"),
        ({"exclude_periods": [("2023-03", "2023-02")]}, "ends before it starts"),
        ({"exclude_periods": [("March", "April")]}, "has the bound 'MARCH'"),
        ({"exclude_periods": [(2020, 2030)]}, "leaves 0 of"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(EvenbandError, match=message):
        fit_table(build_counts(), **options)


@pytest.mark.slow
def test_excluded_values_change_nothing():
    table, options = build_counts(rates=(50, 80)), {"exclude_periods": [("2023-02", "2023-02")]}
    shocked = table.assign(y=table["y"].mask(table["date"].dt.month == 2, 3))
    X = table[280:].drop(columns="y")
    first, second = (fit_table(t[:280], **options).predict_interval(X) for t in (table, shocked))
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.slow
def test_holidays_cover_a_moving_feast():
    dates = pd.date_range("2019-01-01", "2023-12-31")
    offsets = (dates - pd.DatetimeIndex([easter(year) for year in dates.year])).days
    is_feast = np.isin(offsets, (-2, 1, 39, 50))
    noise = np.random.default_rng(0).normal(0, 4, (len(dates), 4))
    values = (100 + 20 * (dates.day_of_week >= 5) - 60 * is_feast)[:, None] + noise
    table = pd.DataFrame(
        {"date": dates.repeat(4), "shop": [*"abcd"] * len(dates), "y": values.ravel()}
    )
    is_later = table["date"].dt.year == 2023
    model = fit_table(table[~is_later], holidays="DE")
    feasts = table[is_later & is_feast.repeat(4)]
    bounds = model.predict_interval(feasts.drop(columns="y"))
    assert feasts["y"].between(bounds["lower"], bounds["upper"]).mean() >= 0.85
    assert (bounds["upper"] - bounds["lower"]).mean() < 45
