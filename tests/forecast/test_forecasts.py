"""Forecasts for rows after the history, before any update.

Accuracy is tested with the default method. Other tests use `full`, which fits faster.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from evenband import IntervalRegressor, load
from evenband.errors import EvenbandError
from evenband.forecasting.regression.schema import EncodedRows, find_series, find_time
from evenband.forecasting.regression.smoothing import ExponentialSmoother

pytestmark = pytest.mark.usefixtures("small_base_model")

# The width of a 90% interval for standard normal noise.
ORACLE_WIDTH = 3.29


def make_dates(count, freq="D"):
    return pd.date_range("2020-01-01", periods=count, freq=freq)


def make_trend(rng, row_count=660):
    y = 10 + 0.1 * np.arange(row_count) + rng.normal(size=row_count)
    return pd.DataFrame({"day": make_dates(row_count)}), y


def make_panel(rng, store_count=20, month_count=60):
    """Return stores of very different sizes, with a common trend and seasonality."""
    stores = np.tile(range(store_count), month_count)
    X = pd.DataFrame({"month": make_dates(month_count, "MS").repeat(store_count), "store": stores})
    t = np.arange(month_count).repeat(store_count)
    logs = rng.normal(4, 1, store_count)[stores] + 0.01 * t + 0.3 * np.sin(t * np.pi / 6)
    return X.assign(store="s" + X["store"].astype(str)), np.exp(logs + rng.normal(0, 0.1, len(X)))


def evaluate_model(model, X, y):
    """Return the coverage and the mean width."""
    lower, upper = model.predict_interval(X).to_numpy().T
    return np.mean((lower <= y) & (y <= upper)), np.mean(upper - lower)


@pytest.mark.slow
def test_trend_is_covered_for_60_days():
    results = []
    for seed in range(5):
        X, y = make_trend(np.random.default_rng(seed))
        results.append(evaluate_model(IntervalRegressor().fit(X[:600], y[:600]), X[600:], y[600:]))
    coverage, width = np.mean(results, axis=0)
    assert coverage >= 0.87 and width < 1.25 * ORACLE_WIDTH


@pytest.mark.slow
def test_default_model_forecasts_text_dates_and_is_saved(rng, tmp_path):
    X, y = make_trend(rng, 330)
    X["day"] = X["day"].dt.strftime("%Y-%m-%d")
    model = IntervalRegressor().fit(X[:300], y[:300])
    assert model.predict(X[-1:])[0] > y[:300].max()
    assert evaluate_model(model, X[300:], y[300:])[0] >= 0.8
    assert list(model.backtest_) == ["period", "rows", "coverage", "width"]
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").predict_interval(X).equals(model.predict_interval(X))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "split", "estimator": DecisionTreeRegressor(max_depth=6)},
        {"method": "split", "estimator": Ridge()},
        pytest.param({"method": "cqr", "training": {"max_epochs": 10}}, marks=pytest.mark.slow),
    ],
    ids=["tree", "ridge", "network"],
)
def test_base_model_forecast_follows_trend_and_covariate(options, rng):
    X, y = make_trend(rng)
    X["price"] = rng.normal(size=len(X))
    y = y + 3 * X["price"].to_numpy()
    model = IntervalRegressor(**options).fit(X[:600], y[:600])
    coverage, width = evaluate_model(model, X[600:], y[600:])
    assert coverage >= 0.82 and width < 1.5 * ORACLE_WIDTH


@pytest.mark.slow
def test_base_model_supplies_interactions(rng):
    X = pd.DataFrame({"day": make_dates(1500), "a": rng.random(1500), "b": rng.random(1500)})
    y = 20.0 * ((X["a"] > 0.3) & (X["b"] > 0.6)) + rng.normal(size=1500) + np.arange(1500) / 300
    model = IntervalRegressor("split", estimator=DecisionTreeRegressor(max_depth=3))
    coverage, width = evaluate_model(model.fit(X[:1400], y[:1400]), X[1400:], y[1400:])
    assert coverage >= 0.8 and width < 2 * ORACLE_WIDTH


@pytest.mark.slow
def test_random_walk_widens_with_lead(rng):
    X, y = pd.DataFrame({"day": make_dates(700)}), rng.normal(size=700).cumsum()
    bounds = IntervalRegressor().fit(X[:600], y[:600]).predict_interval(X[600:])
    widths = np.ptp(bounds.to_numpy(), axis=1)
    assert widths[0] < 1.5 * ORACLE_WIDTH and widths[0] < widths[9] / 1.5 < widths[99] / 2.5


@pytest.mark.slow
def test_seasonality_is_detected_in_numeric_time(rng):
    week = np.arange(260.0)
    X, y = pd.DataFrame({"week": week}), 10 * np.sin(2 * np.pi * week / 52) + rng.normal(size=260)
    model = IntervalRegressor(time="week").fit(X[:208], y[:208])
    coverage, width = evaluate_model(model, X[208:], y[208:])
    assert coverage >= 0.8 and width < 1.7 * ORACLE_WIDTH


@pytest.mark.slow
def test_small_large_and_new_series_are_covered(rng):
    X, y = make_panel(rng, store_count=60)
    is_past, is_new = (X["month"] < "2024").to_numpy(), np.arange(len(X)) % 3 == 0
    model = IntervalRegressor().fit(X[is_past & ~is_new], y[is_past & ~is_new])
    is_large = pd.Series(y).groupby(X["store"]).transform("mean").to_numpy() > np.median(y)
    for mask in (~is_past & ~is_new & is_large, ~is_past & ~is_new & ~is_large):
        coverage, width = evaluate_model(model, X[mask], y[mask])
        assert 0.83 <= coverage <= 0.97 and width < 0.5 * y[mask].mean()
    assert evaluate_model(model, X[~is_past & is_new], y[~is_past & is_new])[0] >= 0.8


@pytest.mark.slow
def test_groups_keep_their_levels_in_a_later_year(rng):
    X = pd.DataFrame({"year": np.repeat(range(7), 150), "person": np.tile(range(150), 7)})
    y = rng.normal(0, 5, 150)[X["person"]] + 0.5 * X["year"].to_numpy() + rng.normal(size=1050)
    model = IntervalRegressor(time="year").fit(X[:900], y[:900], groups=X["person"][:900])
    coverage, width = evaluate_model(model, X[900:], y[900:])
    assert coverage >= 0.85 and width < 1.5 * ORACLE_WIDTH


@pytest.mark.slow
def test_irregular_transactions_are_covered_with_a_missing_covariate_too(rng):
    t = np.sort(rng.uniform(0, 300, 2200))
    times = make_dates(1)[0] + pd.to_timedelta(t, "D")
    X = pd.DataFrame({"sold": times, "size": rng.normal(size=2200)})
    y = 0.05 * t + 4 * X["size"].to_numpy() + rng.normal(size=2200)
    model = IntervalRegressor().fit(X[:1900], y[:1900])
    coverage, width = evaluate_model(model, X[1900:], y[1900:])
    assert coverage >= 0.85 and width < 1.2 * ORACLE_WIDTH
    coverage, width = evaluate_model(model, X[1900:].assign(size=np.nan), y[1900:])
    assert coverage >= 0.85 and width < 1.3 * ORACLE_WIDTH * np.sqrt(17)


@pytest.mark.slow
def test_count_bounds_are_nonnegative_and_cover_zeros(rng):
    X, means = make_panel(rng)
    y = rng.poisson(means / 100).astype(float)
    model = IntervalRegressor().fit(X[:1000], y[:1000])
    lower, upper = model.predict_interval(X[1000:]).to_numpy().T
    assert lower.min() == 0 and np.mean(lower[y[1000:] == 0] == 0) > 0.9
    assert np.mean(y[1000:] <= upper) >= 0.9


@pytest.mark.parametrize("method", ["full", pytest.param("auto", marks=pytest.mark.slow)])
def test_forecast_is_equivariant_to_target_scale(method, rng):
    X, y = make_trend(rng, 200)
    expected, *results = (
        IntervalRegressor(method).fit(X[:180], y[:180] * scale).predict_interval(X[180:]) / scale
        for scale in (1, 1e-12, 1e12)
    )
    np.testing.assert_allclose(results, [expected] * 2, rtol=1e-3)


@pytest.mark.parametrize("method", ["full", pytest.param("auto", marks=pytest.mark.slow)])
def test_forecast_is_robust_to_outliers_in_history(method, rng):
    X, y = make_trend(rng)
    corrupted = np.where(np.arange(600) % 190 == 9, 1e7, y[:600])
    model = IntervalRegressor(method).fit(X[:600], corrupted)
    coverage, width = evaluate_model(model, X[600:], y[600:])
    assert coverage >= 0.75 and width < 2 * ORACLE_WIDTH


@pytest.mark.slow
def test_placeholder_date_is_treated_as_missing(rng):
    X, y = make_trend(rng, 200)
    tables = [X.mask(make_dates(9)[8] == X, cell) for cell in (pd.Timestamp("1900"), pd.NaT)]
    models = [IntervalRegressor().fit(table[:180], y[:180]) for table in tables]
    np.testing.assert_allclose(*(model.predict_interval(X[190:]) for model in models))


@pytest.mark.parametrize("method", ["full", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("y", [np.zeros(60), np.full(60, 5.0), np.arange(60.0)])
def test_noiseless_target_is_forecast_exactly(y, method):
    X = pd.DataFrame({"day": make_dates(60)})
    predictions = IntervalRegressor(method).fit(X[:50], y[:50]).predict(X[50:])
    np.testing.assert_allclose(predictions, y[50:], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_forecast_is_independent_of_history_order_and_batch(rng):
    X, y = make_panel(rng, store_count=3)
    order = rng.permutation(150)
    model = IntervalRegressor().fit(X[:150], y[:150])
    shuffled = IntervalRegressor().fit(X.iloc[order], y[order])
    expected = model.predict_interval(X[150:])
    np.testing.assert_allclose(shuffled.predict_interval(X[150:]), expected)
    np.testing.assert_allclose(model.predict_interval(X.iloc[[170, 170]]), expected.loc[[170, 170]])


@pytest.mark.slow
def test_quantiles_are_monotone_and_agree_with_interval_and_probabilities(rng):
    X, y = make_panel(rng, store_count=12)
    model, future = IntervalRegressor().fit(X[:600], y[:600]), X[600:]
    quantiles = model.predict_quantiles(future, [0.01, 0.05, 0.5, 0.95, 0.99])
    assert np.isfinite(quantiles).all(axis=None) and (np.diff(quantiles) >= 0).all()
    np.testing.assert_allclose(quantiles[[0.05, 0.95]], model.predict_interval(future))
    np.testing.assert_allclose(quantiles[0.5], model.predict(future))
    np.testing.assert_allclose(model.predict_exceedance(future, quantiles[0.95]), 0.05, atol=1e-4)
    assert np.isfinite(model.sample(future, 1000, random_state=0)).all()


def test_rows_inside_history_keep_their_conformal_intervals(rng):
    X, y = make_trend(rng)
    timed, plain = (IntervalRegressor("full", time=t).fit(X[::2], y[::2]) for t in (None, False))
    assert timed.predict_interval(X[1:-1:2]).equals(plain.predict_interval(X[1:-1:2]))


@pytest.mark.slow
@pytest.mark.parametrize("effect", [0.0, 10.0])
def test_exchangeable_row_just_after_history_contains_its_conformal_interval(effect, rng):
    days = rng.uniform(0, 9000, 400)
    birth_dates = make_dates(1)[0] + pd.to_timedelta(days, "D")
    X = pd.DataFrame({"born": birth_dates, "x": rng.normal(size=400)})
    y = X["x"] + effect * days / 9000 + rng.normal(size=400)
    later = X[:50].assign(born=X["born"].max() + pd.Timedelta(days=20))
    timed, exact = (
        IntervalRegressor(time=time).fit(X, y).predict_interval(later) for time in (None, False)
    )
    assert (timed["lower"] <= exact["lower"]).all() and (timed["upper"] >= exact["upper"]).all()
    assert effect or timed.equals(exact)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 30])
def test_summary_reports_backtest_and_warns_of_low_coverage(shift, rng):
    X, y = make_trend(rng, 600)
    model = IntervalRegressor().fit(X, y + shift * (np.arange(600) >= 555))
    backtest, summary = model.backtest_, " ".join(model.model_.forecast.get_summary_lines())
    coverage = np.average(backtest["coverage"], weights=backtest["rows"])
    assert (
        f"covered {coverage:.1%} of {backtest['rows'].sum()} forecasts" in summary
        and "no guarantee" in summary
    )
    assert ("too low" in summary) == (coverage < 0.85) == bool(shift)


def test_time_and_series_columns_are_detected(rng):
    X = pd.DataFrame({"opened": make_dates(1)[0], "day": make_dates(30).repeat(6), "due": pd.NaT})
    X["store"], X["item"] = np.tile(list("aaabbb"), 30), np.tile([1.0, 2, 3], 60)
    X["sky"] = rng.choice(["sun", "rain"], 180)
    X = X.assign(**{f"code {i}": rng.choice(list("vwxyz"), 180) for i in range(15)})
    assert find_time(X) == "day" and find_series(X, "day", None) == ["store", "item"]
    assert find_series(X[["day", "sky"]], "day", None) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "store"}, "must hold dates or numbers"),
        ({"time": "half"}, "too short to backtest"),
        ({"time": "month", "series": "month"}, "cannot name a series"),
        ({"time": "weak"}, "weak"),
    ],
)
def test_invalid_time_column_is_rejected(options, message, rng):
    X, y = make_panel(rng, store_count=3)
    X["half"] = np.arange(180) // 90 + 2020
    with pytest.raises(EvenbandError, match=message):
        IntervalRegressor("full", **options).fit(X, y)


def test_exponential_means_match_their_formula_in_any_order(rng):
    time, cells, values = rng.uniform(0, 50, 80), rng.integers(0, 3, (80, 1)), rng.normal(size=80)
    table, half_lives = (
        EncodedRows(time, cells[:, 0], np.empty((80, 0)), cells),
        np.array([1.0, 5, 40]),
    )
    smoother = ExponentialSmoother.create_empty(half_lives, np.array([-1]), 3, 1)
    for batch in np.array_split(np.arange(80), 5):
        rows = batch[np.argsort(time[batch])]
        smoother.add(table.take(rows), values[rows, None], np.full(16, np.inf))
    state = smoother.get_state(table)
    for row in range(3):
        mask = cells[:, 0] == cells[row, 0]
        expected = [np.average(values[mask], weights=2 ** (time[mask] / h)) for h in half_lives]
        np.testing.assert_allclose(state.sums[row, 0, :, 0] / state.weights[row, 0], expected)
