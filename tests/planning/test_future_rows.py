"""`forecast` and `make_future_frame`."""

import copy
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor, load
from evenband.features.redaction import Redactor
from evenband.forecasting.future import _list_future_times, convert_times
from evenband.forecasting.series_table import SeriesTable

pytestmark = pytest.mark.filterwarnings("ignore:1 series had no actual")

STORED = Path(__file__).parents[1] / "estimator" / "stored" / "format_2_sales.zip"
WEEK = pd.date_range("2024-04-30", periods=7)


def fit_table(frame, series=()):
    return SeriesTable.fit(frame, np.ones(len(frame)), "time", series)


def fit_quickly(X, y, **parameters):
    return IntervalRegressor("split", estimator=Ridge(), **parameters).fit(X, y)


@pytest.mark.parametrize(
    "frequency", ["D", "B", "W-MON", "2W", "MS", "ME", "QS", "QE", "YS", "h", "15min", "bh"]
)
def test_future_times_continue_the_frequency(frequency):
    times = pd.date_range("1990-01-01", periods=230, freq=frequency, unit="us")
    table = fit_table(pd.DataFrame({"time": times[:200]}))
    assert list(convert_times(table, _list_future_times(table, 30, None))) == list(times[200:])


def test_future_times_skip_closed_days_and_a_missing_local_hour():
    days = pd.date_range("2024-01-01", periods=70, freq=pd.offsets.CDay(weekmask="1111110"))
    table = fit_table(pd.DataFrame({"time": days[:60]}))
    assert list(convert_times(table, _list_future_times(table, 10, None))) == list(days[60:])
    hours = pd.date_range("2024-03-28", periods=80, freq="h", tz="Europe/Paris").tz_localize(None)
    table = fit_table(pd.DataFrame({"time": hours[:70]}))
    times = _list_future_times(table, 10, "Europe/Paris")
    assert list(convert_times(table, times)) == list(hours[70:])


def test_late_and_intermittent_series_have_not_ended():
    times = {"full": range(100), "late": range(98), "sparse": range(0, 81, 20), "ended": range(90)}
    frame = pd.DataFrame(
        [(name, float(time)) for name in times for time in times[name]], columns=["item", "time"]
    )
    table = fit_table(frame, ["item"])
    assert table.constants["item"][table.find_ended()].tolist() == ["ended"]


def test_a_sparse_flag_is_not_constant_and_rare_labels_are_not_stored():
    frame = pd.DataFrame({"time": np.arange(40.0) // 2, "item": ["a", "b"] * 20})
    frame["owner"] = frame["item"].map({"a": "common", "b": "rare"})
    frame["offer"] = pd.Series("yes", frame.index).where(frame["time"] % 5 == 0)
    table = fit_table(frame, ["item"]).redact(Redactor({"common"}, (), ()))
    table = table.insert_rows(frame[:1].assign(time=20.0, item="c", owner="new"), np.ones(1))
    assert list(table.constants) == ["item", "owner"] and table.names == ["a", "b", "c"]
    assert [label[:6] for label in table.constants["owner"]] == ["common", "digest", "digest"]


def test_inserting_in_any_order_equals_fitting_at_once(rng):
    frame = pd.DataFrame({"time": np.arange(900.0) // 2, "item": ["a", "b"] * 450})
    y = rng.normal(size=len(frame))
    table = SeriesTable.fit(frame[:100], y[:100], "time", ["item"])
    for indices in np.array_split(rng.permutation(np.r_[50:900, 800:900]), 7):
        table = table.insert_rows(frame.iloc[indices], y[indices])
    expected = SeriesTable.fit(frame, y, "time", ["item"])
    for name in ("ends", "series", "times", "actuals"):
        np.testing.assert_array_equal(getattr(table, name), getattr(expected, name))


@pytest.mark.slow
class TestSales:
    def test_forecast_lists_the_ended_series_and_predicts_the_future_frame(self, model):
        with pytest.warns(UserWarning, match="after 2024-02-29, and is not forecast: 'closed'"):
            result = model.forecast(7, quantiles=[0.95])
        assert list(result) == ["store", "day", "prediction", "lower", "upper", "q0.95"]
        assert result.attrs["ended"] == ["closed"] and list(result["day"]) == list(WEEK) * 4
        rows = model.make_future_frame(7)
        assert list(rows) == ["day", "store", "region", "offer"] and rows["offer"].isna().all()
        assert list(rows["region"] == "coast") == list(rows["store"] == "north")
        pd.testing.assert_frame_equal(result[["lower", "upper"]], model.predict_interval(rows))
        north = result[result["store"] == "north"]
        expected = 200 * (1 + (WEEK.day_of_week >= 5) / 2)
        assert ((north["lower"] < expected) & (expected < north["upper"])).all()

    def test_covariates_are_joined_on_the_keys_that_they_have(self, model):
        offers = pd.DataFrame({"Day": WEEK.strftime("%d %b %Y"), "offer": WEEK[1] == WEEK})[::-1]
        rows = model.make_future_frame(7).assign(offer=np.tile(WEEK[1] == WEEK, 4))
        result = model.forecast(7, X_future=offers)
        np.testing.assert_array_equal(result["prediction"], model.predict(rows))
        pd.testing.assert_frame_equal(result, model.forecast(7, X_future=rows))
        north = result.loc[result["store"] == "north", "prediction"].to_numpy()
        assert north[1] > 1.5 * north[0]

    def test_partial_covariates_give_warnings(self, model):
        offers = pd.DataFrame({"day": WEEK[0], "store": ["north", "new"], "offer": True})
        with pytest.warns(UserWarning) as records:
            model.forecast(7, X_future=offers)
        text = " ".join(str(record.message) for record in records)
        assert "no value of 'offer' for 27 of 28 rows" in text and "not forecast: 'new'" in text

    @pytest.mark.parametrize(
        ("horizon", "X_future", "message"),
        [
            (0, None, "horizon is 0"),
            (2.5, None, "horizon is 2.5"),
            (10**9, None, "at most 10,000,000"),
            (7, {"offer": [True]}, "none of the columns 'store', 'day'"),
            (7, {"day": ["2023-01-01"], "offer": [True]}, "runs from 2024-04-30 to 2024-05-06"),
            (7, {"day": WEEK[[0, 0]], "offer": [True, False]}, "different rows for day=2024-04-30"),
        ],
    )
    def test_bad_arguments_name_their_cause(self, model, horizon, X_future, message):
        with pytest.raises(EvenbandError, match=message):
            model.forecast(horizon, X_future)

    def test_update_moves_the_origin_and_adds_a_series(self, model, tmp_path):
        updated, rows = copy.copy(model), model.make_future_frame(2).assign(offer=False)
        rows = pd.concat([rows, rows[:2].assign(store="new", region="coast")], ignore_index=True)
        updated.update(rows, np.full(len(rows), 100)).save(tmp_path / "model")
        future = load(tmp_path / "model").make_future_frame(1).set_index("store")
        assert (future["day"] == WEEK[2]).all() and future.loc["new", "region"] == "coast"
        assert len(future) == 5


@pytest.mark.slow
@pytest.mark.parametrize("form", ["index", "year and month", "number"])
def test_the_time_comes_back_in_its_own_form(form, rng):
    months = pd.date_range("2015-01-01", periods=63, freq="MS", unit="us")
    X = pd.DataFrame({"price": rng.random(63)})
    if form == "index":
        X.index = months
    else:
        columns = {"step": range(63)} if form == "number" else {"year": months.year}
        X = X.assign(**columns, **({} if form == "number" else {"month": months.month}))
    y = np.arange(60) + rng.normal(size=60)
    model = fit_quickly(X[:60], y, time="step" if form == "number" else None)
    rows = model.make_future_frame(3, X[60:])
    assert rows.to_dict("list") == X[60:].to_dict("list")
    assert form != "index" or list(rows.index) == list(months[60:])
    np.testing.assert_allclose(model.forecast(3, X[60:])["prediction"], model.predict(X[60:]))


@pytest.mark.slow
def test_a_stationary_history_is_forecast(rng):
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200)})
    result = fit_quickly(X, rng.normal(50, 1, 200)).forecast(3)
    assert list(result["day"]) == list(pd.date_range("2024-07-19", periods=3))
    np.testing.assert_allclose(result[["lower", "upper"]], [[48.36, 51.64]] * 3, atol=0.8)


@pytest.mark.slow
def test_the_horizon_starts_after_excluded_periods(rng):
    X, y = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=80)}), rng.normal(range(80))
    model = fit_quickly(X[:70], y[:70], exclude_periods=[("2024-03-05", "2024-03-31")])
    assert list(model.forecast(2)["day"]) == list(X["day"][70:72])
    assert list(model.update(X[70:75], y[70:75]).forecast(2)["day"]) == list(X["day"][75:77])


@pytest.mark.slow
def test_several_targets_are_stacked(rng):
    X, y = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=80)}), rng.normal(range(80))
    result = fit_quickly(X, pd.DataFrame({"up": y, "down": -y})).forecast(1)
    assert result["target"].tolist() == ["up", "down"]
    np.testing.assert_allclose(result["prediction"], [80, -80], atol=5)


def test_a_model_without_a_time_cannot_forecast(rng):
    with pytest.raises(EvenbandError, match="no time column"):
        fit_quickly(rng.random((50, 2)), rng.random(50)).forecast(3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:X_future has no value")
def test_a_format_2_model_forecasts_and_has_its_history(tmp_path):
    with zipfile.ZipFile(STORED) as files:
        files.extractall(tmp_path)
    model, actuals = load(tmp_path / "forecast"), pd.read_csv(tmp_path / "actuals.csv")
    # The model has had the first ten days of these actuals.
    known, later = actuals[:30], actuals[30:].sort_values(["store", "day"])
    result = model.forecast(5, X_future=later.drop(columns="sold"))
    assert result["day"].astype(str).tolist() == later["day"].tolist()
    np.testing.assert_allclose(result[["lower", "upper"]], model.predict_interval(later))
    history = model.plot_forecast(5, series="north").axes[0].lines[0].get_ydata()
    np.testing.assert_array_equal(history[-10:], known.loc[known["store"] == "north", "sold"])
    assert str(model.update(later, later["sold"]).forecast(1)["day"][0]) == "2024-04-25 00:00:00"
