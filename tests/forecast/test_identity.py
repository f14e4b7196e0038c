"""Which actuals `update` treats as new, repeated, corrected or conflicting."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from evenband import IntervalRegressor, load
from evenband.errors import EvenbandError

# The two 02:00 hours of 29 October 2023 have the indices 410 and 411.
HOURS = pd.date_range("2023-10-12", periods=430, freq="h", tz="Europe/Paris")
TIME_FORMATS = {
    "zone": HOURS,
    "offset": [time.isoformat() for time in HOURS],
    "local": HOURS.tz_localize(None),
}


def get_counts(model):
    counts = model.model_.forecast.update_counts
    return counts.new, counts.repeated, counts.corrected


def make_store(rng, store, slope=0.3):
    X = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=240), "store": store})
    return X, 100 + slope * np.arange(240) + rng.normal(size=240)


@pytest.mark.parametrize("slope", [0.3, 0.0], ids=["trend", "stationary"])
@pytest.mark.parametrize(
    ("stores", "series", "order", "method"),
    [
        pytest.param(("north", "south"), None, "together", "auto", marks=pytest.mark.slow),
        (("north", "south"), None, "new first", "full"),
        (("north", "south"), None, "new last", "full"),
        ((1, 2), None, "together", "full"),
        ((1, 2), None, "new last", "full"),
        ((1, 2), "store", "new first", "full"),
    ],
)
def test_second_store_is_a_new_series(stores, series, order, method, slope, rng, tmp_path):
    X, y = make_store(rng, stores[0], slope)
    X_new, y_new = X.assign(store=stores[1]), y - 80
    model = IntervalRegressor(method, series=series).fit(X[:200], y[:200])
    tables = [X.assign(y=y)[200:230], X_new.assign(y=y_new)[200:230]]
    batches = {"together": [pd.concat(tables)], "new first": tables[::-1], "new last": tables}
    for batch in batches[order]:
        model.save(tmp_path / "model")
        model = load(tmp_path / "model").update(batch, batch["y"])
    assert np.abs(model.predict(X[230:]) - y[230:]).mean() < 2
    assert np.abs(model.predict(X_new[230:]) - y_new[230:]).mean() < 2
    model.update(X[:230], y[:230]).update(X_new[200:230], y_new[200:230])
    assert get_counts(model) == (60, 260, 0)


@pytest.mark.parametrize("is_recorded", [True, False], ids=["pipeline ignores it", "format 2"])
def test_second_store_is_a_new_series_in_a_saved_model(is_recorded, rng, tmp_path):
    X, y = make_store(rng, "north")
    X["price"] = rng.normal(size=len(X))
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["price"])), Ridge())
    estimator = pipeline if is_recorded else Ridge()
    model = IntervalRegressor("split", estimator=estimator).fit(X[:200], y[:200])
    if not is_recorded:
        forecast = replace(model.model_.forecast, constant_columns=None)
        model.model_ = replace(model.model_, forecast=forecast)
    model.save(tmp_path / "model")
    model = load(tmp_path / "model").update(X[200:230], y[200:230])
    model.update(X[200:230].assign(store="south"), y[200:230] - 80).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert np.abs(model.predict(X[230:]) - y[230:]).mean() < 2
    assert np.abs(model.predict(X[230:].assign(store="south")) - y[230:] + 80).mean() < 2


def test_constant_number_that_changes_over_time_is_not_a_series(rng):
    X, y = make_store(rng, "north")
    X["offer"] = (X.index >= 210).astype(int)
    model = IntervalRegressor("full").fit(X[:200], y[:200]).update(X[200:220], y[200:220])
    assert get_counts(model.update(X[215:220], y[215:220] + 1)) == (20, 0, 5)


def test_conflicting_actuals_are_rejected_with_their_rows(rng):
    X, y = make_store(rng, "north")
    model = IntervalRegressor("full").fit(X[:200], y[:200])
    batch = X.iloc[[200, 201, 202, 201]].set_axis([7, 8, 9, 10])
    with pytest.raises(EvenbandError, match=r"Rows 8, 10 have day=2023-07-21.*: 2\.0, 4\.0"):
        model.update(batch, [np.nan, 2, 3, 4])
    assert get_counts(model.update(batch, [1, 2, 3, 2])) == (3, 1, 0)


def test_rows_with_missing_time_are_separate_actuals(rng):
    X, y = make_store(rng, "north")
    model = IntervalRegressor("full").fit(X[:200], y[:200])
    assert get_counts(model.update(X[200:203].assign(day=pd.NaT), y[200:203])) == (3, 0, 0)


@pytest.mark.parametrize("split", [411, 430], ids=["two batches", "one batch"])
@pytest.mark.parametrize("time_format", TIME_FORMATS)
@pytest.mark.slow
def test_both_hours_at_end_of_daylight_saving_are_kept(time_format, split, rng):
    X, y = pd.DataFrame({"time": TIME_FORMATS[time_format]}), rng.normal(size=430).cumsum()
    if time_format != "local":
        y[411] = y[410]
    model = IntervalRegressor("full").fit(X[:400], y[:400])
    model.update(X[400:split], y[400:split]).update(X[split:], y[split:])
    assert get_counts(model) == (30, 0, 0)
    assert get_counts(model.update(X[400:][::-1], y[400:][::-1])) == (30, 30, 0)


@pytest.mark.parametrize("time_format", TIME_FORMATS)
def test_history_with_repeated_hour_is_recognised(time_format, rng):
    X, y = pd.DataFrame({"time": TIME_FORMATS[time_format]}), rng.normal(size=430).cumsum()
    model = IntervalRegressor("full").fit(X[:420], y[:420])
    assert get_counts(model.update(X, y)) == (10, 420, 0)


@pytest.mark.parametrize("name", ["forecast", "forecast_around_estimator", "drift"])
def test_format_2_model_recognises_its_actuals(name, tmp_path):
    archive = Path(__file__).parents[1] / "estimator" / "stored" / "format_2_sales.zip"
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path)
    model, table = load(tmp_path / name), pd.read_csv(tmp_path / "actuals.csv")
    model.update(table, table[model.model_.options.target])
    assert get_counts(model) == (len(table), 30, 0)
