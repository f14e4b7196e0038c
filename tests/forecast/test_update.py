"""`update`, in Python and as a command."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor, load
from evenband.commands.app import main
from evenband.commands.update import update_model
from evenband.errors import EvenbandError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_base_model")]

HISTORY_ROWS = 600


@pytest.fixture(scope="module")
def sales():
    """Three stores for 400 days. The first 200 days are the history."""
    rng, t = np.random.default_rng(0), np.arange(400).repeat(3)
    X = pd.DataFrame({"day": pd.Timestamp("2022-01-01") + pd.to_timedelta(t, "D")})
    X["store"], X["price"] = np.tile(["a", "b", "c"], 400), rng.normal(size=1200).round(3)
    y = np.tile([50, 70, 90], 400) + 0.02 * t - 2 * X["price"] + rng.normal(size=1200)
    return X, y.to_numpy().round(3)


@pytest.fixture(scope="module")
def sales_model(sales):
    return IntervalRegressor().fit(sales[0][:HISTORY_ROWS], sales[1][:HISTORY_ROWS])


def run_walk_forward(model, X, y, size=3, start=HISTORY_ROWS):
    """Return the bounds that each batch gets, before its actuals are given."""
    model, bounds = copy(model), []
    for offset in range(start, len(y), size):
        rows = slice(offset, offset + size)
        bounds.append(model.predict_interval(X[rows]).to_numpy())
        model.update(X[rows], y[rows])
    return np.concatenate(bounds)


def get_covered_mask(bounds, y):
    return (bounds[:, 0] <= y[-len(bounds) :]) & (y[-len(bounds) :] <= bounds[:, 1])


def test_actual_affects_only_later_intervals(sales_model, sales):
    X, y = sales[0][:660], sales[1][:660]
    changed = y + 40 * (np.arange(660) >= 630)
    before, after = run_walk_forward(sales_model, X, y), run_walk_forward(sales_model, X, changed)
    np.testing.assert_array_equal(after[:33], before[:33])
    assert (after[33:] != before[33:]).all()


@pytest.mark.parametrize("has_time", [True, False])
def test_long_run_miss_rate_is_bounded_against_an_adversary(has_time, rng):
    """An actual exceeds `upper` if it is within `distance`, and otherwise equals the point."""
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=400), "x": rng.normal(size=400)})
    y = 0.05 * np.arange(100) + rng.normal(size=100)
    model, misses = IntervalRegressor("full", time=None if has_time else False).fit(X[:100], y), 0
    for day in range(100, 400):
        row, distance = X[day : day + 1], (3, 30, 1, 10, 100)[day // 20 % 5]
        point, _, upper = model.answer(row).to_numpy()[0]
        actual = point + distance if upper < point + distance else point
        misses += actual > upper
        model.update(row, [actual])
    forecast = model.model_.forecast
    tails = forecast.quantile_tracker if has_time else forecast.drift_tracker.quantile_tracker
    assert misses == forecast.update_counts.above > 0.05 * 300
    assert misses / 300 - 0.05 == pytest.approx(tails.thresholds[1] / (tails.compute_step(1) * 300))
    assert misses / 300 < 0.13


def test_level_shift_and_zero_period_are_tracked(sales_model, sales):
    X, y = sales
    day = np.arange(1200) // 3
    y = np.where((day >= 300) & (day < 330), 0, y + 15 * (day >= 230))
    bounds = run_walk_forward(sales_model, X, y, size=6)
    assert 0.86 <= get_covered_mask(bounds, y).mean() <= 0.95
    assert np.abs(bounds.mean(axis=1) - y[HISTORY_ROWS:])[3 * 40 : 3 * 100].mean() < 1.5
    assert bounds[3 * 115 : 3 * 130, 1].max() < 25


def test_each_value_of_coverage_by_is_tracked(rng):
    X = pd.DataFrame({"day": pd.date_range("2022-01-01", periods=200).repeat(20)})
    X["kind"] = np.where(rng.random(4000) < 0.25, "rare", "usual")
    is_noisy = (X["kind"] == "rare").to_numpy()
    y = np.arange(4000) / 400 + rng.normal(size=4000) * np.where(is_noisy & (X.index >= 1000), 4, 1)
    model = IntervalRegressor(coverage_by="kind").fit(X[:1000], y[:1000])
    is_covered = get_covered_mask(run_walk_forward(model, X, y, 40, 1000), y)
    assert is_covered[is_noisy[1000:]].mean() == pytest.approx(0.9, abs=0.04)
    assert is_covered[~is_noisy[1000:]].mean() == pytest.approx(0.9, abs=0.02)


def test_unordered_partial_and_repeated_actuals_count_once(sales_model, sales, rng):
    X, y = sales
    once = copy(sales_model).update(X[600:630], y[600:630])
    rows = rng.permutation(np.r_[590:630, 610:620, 630:640])
    unordered = copy(sales_model).update(X.iloc[rows], np.where(rows < 630, y[rows], np.nan))
    unordered.update(X[600:630], y[600:630])
    np.testing.assert_allclose(unordered.predict_interval(X[630:]), once.predict_interval(X[630:]))
    assert (
        unordered.model_.forecast.update_counts.new,
        unordered.model_.forecast.update_counts.repeated,
    ) == (
        30,
        50,
    )


def test_late_actual_is_weighted_by_its_time(sales_model, sales):
    X, y = sales
    y = y + 3 * (X.index >= 600) * (X.index < 630)
    in_order = copy(sales_model).update(X[600:630], y[600:630]).update(X[630:660], y[630:660])
    late = copy(sales_model).update(X[630:660], y[630:660]).update(X[600:630], y[600:630])
    assert np.abs(late.predict(X[660:690]) - in_order.predict(X[660:690])).max() < 0.7


def test_correction_replaces_the_previous_actual(sales_model, sales):
    X, y = sales
    expected = copy(sales_model).update(X[600:660], y[600:660]).predict(X[660:663])
    model = copy(sales_model).update(X[600:660], y[600:660] + 2)
    assert (model.predict(X[660:663]) > expected + 1).all()
    model.update(X[600:660], y[600:660])
    np.testing.assert_allclose(model.predict(X[660:663]), expected, atol=0.6)
    assert (
        model.model_.forecast.update_counts.new,
        model.model_.forecast.update_counts.corrected,
    ) == (60, 60)


@pytest.mark.parametrize("outlier_slice", [slice(57, 58), slice(45, 60)], ids=["one", "five days"])
def test_corrected_outlier_no_longer_affects_the_level(outlier_slice, sales_model, sales):
    X, y = sales
    corrupted = y[600:660].copy()
    corrupted[outlier_slice] *= 1000
    model = copy(sales_model).update(X[600:660], corrupted).update(X[600:660], y[600:660])
    assert np.abs(model.predict(X[660:690]) - y[660:690]).mean() < 0.05 * y[660:690].mean()


def test_actuals_are_evaluated_against_issued_bounds(sales_model, sales):
    X, y = sales[0][600:630], sales[1][600:630]
    model = copy(sales_model).update(X.assign(lower=y - 2, upper=y - 1), y)
    assert model.model_.forecast.update_counts.above == 30


@pytest.mark.parametrize(
    "names", [("lower", "upper"), ("Lower", " UPPER"), ("evenband_lower", "evenband_upper")]
)
def test_issued_bounds_are_parsed_like_other_cells(names, sales_model, sales):
    X, y = sales[0][600:630], sales[1][600:630]
    lower, upper = ([f"{value:.2f}".replace(".", ",") for value in y - gap] for gap in (2, 1))
    lower[0], upper[1] = "-inf", ""
    model = copy(sales_model).update(X.assign(**dict(zip(names, (lower, upper), strict=True))), y)
    assert model.model_.forecast.update_counts.above == 29


@pytest.mark.parametrize(("cell", "message"), [("soon", "not a number"), ("900", "exceeds")])
def test_invalid_issued_bound_is_rejected(cell, message, sales_model, sales):
    X = sales[0][600:603].assign(lower=["1", cell, "3"], upper=100)
    with pytest.raises(EvenbandError, match=f"(?=.*row 601).*{message}"):
        copy(sales_model).update(X, sales[1][600:603])


def test_command_parses_issued_bounds_with_decimal_commas(run_command):
    table = pd.read_csv("week0.csv")
    table = table.assign(Lower=table["sold"] + 100.5, Upper=table["sold"] + 200.5)
    table.to_csv("local.csv", index=False, sep=";", decimal=",")
    assert "covered 0.0% of 21 actuals" in run_command("update model local.csv")


@pytest.fixture(scope="module", params=["no time", "time"])
def shifted(request):
    """A model of 1,000 rows, and 3,000 later rows that are six deviations higher."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.uniform(0, 1, 4000)})
    y = 100 + 20 * X["a"].to_numpy() + 5 * rng.normal(size=4000) + 30 * (X.index >= 1000)
    if request.param == "time":
        X["day"] = pd.date_range("2020-01-01", periods=800).repeat(5)
        X["store"] = np.tile(list("abcde"), 800)
        return IntervalRegressor("split", estimator=Ridge()).fit(X[:1000], y[:1000]), X, y
    return IntervalRegressor().fit(X[:1000], y[:1000]), X, y


@pytest.mark.parametrize("has_bounds", [False, True])
def test_backlog_gives_the_result_of_small_batches(has_bounds, shifted):
    model, X, y = shifted
    backlog, future, y_future = X[1000:2000], X[2000:2200], y[2000:2200]
    issued = model.predict_interval(backlog)
    expected = copy(model)
    for start in range(1000, 2000, 20):
        expected.update(X[start : start + 20], y[start : start + 20])
    model = copy(model).update(backlog.join(issued) if has_bounds else backlog, y[1000:2000])

    bounds = model.predict_interval(future).to_numpy()
    expected_width = np.ptp(expected.predict_interval(future).to_numpy(), axis=1).mean()
    assert np.ptp(bounds, axis=1).mean() < 1.15 * expected_width
    np.testing.assert_allclose(model.predict_total(future), expected.predict_total(future), 0.01)
    assert model.model_.forecast.update_counts.above == np.sum(y[1000:2000] > issued["upper"])
    if "day" not in X:
        assert get_covered_mask(bounds, y_future).mean() >= 0.86
        assert model.predict_mean(future).mean() == pytest.approx(y_future.mean(), rel=0.01)
        _, lower, upper = model.predict_total(future).iloc[0]
        assert lower < y_future.sum() < upper


def test_regular_large_batches_are_tracked_against_their_issued_intervals(rng):
    """Each batch has its own level, which a replay would learn but no issued interval can."""
    X = pd.DataFrame({"x": rng.normal(size=15_400)})
    y = X["x"].to_numpy() + rng.normal(size=15_400)
    y[400:] += rng.normal(0, 2, 150).repeat(100)
    model = IntervalRegressor("split", estimator=Ridge()).fit(X[:400], y[:400])
    assert get_covered_mask(run_walk_forward(model, X, y, 100, 400), y).mean() == pytest.approx(
        0.9, abs=0.03
    )


@pytest.mark.parametrize("has_time", [False, True])
def test_new_group_has_consistent_intervals_quantiles_and_probabilities(has_time, rng):
    X = pd.DataFrame({"x": rng.normal(size=420), "kind": rng.choice(["a", "b"], 420)})
    days = np.sort(rng.uniform(0, 400, 420))
    y = X["x"].to_numpy() + rng.normal(size=420) + has_time * days / 10
    if has_time:
        X["time"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by="kind").fit(X[:400], y[:400])
    for index in (400, 410):
        row = X[index : index + 1].assign(kind="new")
        with warnings.catch_warnings(action="ignore"):
            bounds = model.predict_interval(row).to_numpy()
            quantiles = model.predict_quantiles(row, [0.05, 0.95]).to_numpy()
            probability = model.predict_exceedance(row, 1e6).item()
        np.testing.assert_allclose(quantiles, bounds)
        assert np.isinf(bounds).all() == (probability > 0.05) == (not has_time or index == 400)
        model.update(row, y[index : index + 1])


def test_new_series_is_learned_from_its_actuals(sales_model, sales):
    X, y = sales[0][600::3].assign(store="new"), sales[1][600::3] + 25
    model = copy(sales_model).update(X[:30], y[:30])
    bounds = model.predict_interval(X[30:60]).to_numpy()
    assert get_covered_mask(bounds, y[:60]).mean() >= 0.8 and np.ptp(bounds, axis=1).mean() < 8


@pytest.mark.parametrize("has_birth_date", [False, True])
def test_model_without_time_tracks_arrival_order(has_birth_date, rng):
    X = pd.DataFrame({"x": rng.normal(size=2400)})
    y = 3 * X["x"].to_numpy() + rng.normal(size=2400) + 8 * (X.index >= 1000)
    if has_birth_date:
        age = rng.integers(0, 9000, 2400)
        X["born"], y = pd.Timestamp("1990-01-01") - pd.to_timedelta(age, "D"), y + age / 1000
    model = IntervalRegressor("split", estimator=Ridge()).fit(X[:600], y[:600])
    bounds = run_walk_forward(model, X, y, size=30)
    assert get_covered_mask(bounds, y).mean() == pytest.approx(0.9, abs=0.025)
    assert np.ptp(bounds[:390], axis=1).mean() < 4 and np.ptp(bounds[-600:], axis=1).mean() < 4.5

    model.update(X[1000:1200], y[1000:1200])
    quantiles = model.predict_quantiles(X[1200:1300], [0.05, 0.5, 0.95]).to_numpy()
    assert (np.diff(quantiles) > 0).all() and np.mean(y[1200:1300] - quantiles[:, 1]) < 1
    assert model.update(X[1100:1200], y[1100:1200]).model_.forecast.update_counts.new == 200


def test_update_keeps_conformal_intervals_inside_a_stationary_history(rng):
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=500), "x": rng.normal(size=500)})
    y = X["x"].to_numpy() + rng.normal(size=500) + 5 * (X.index >= 400)
    model = IntervalRegressor().fit(X[:400], y[:400])
    assert model.model_.forecast.forecaster is None
    before = model.predict_interval(X[:400])
    model.update(X[400:450], y[400:450])
    assert model.predict_interval(X[:400]).equals(before)
    assert np.abs(model.predict(X[450:]) - y[450:]).mean() < 1.2


def test_duplicate_rows_all_count_if_training_had_duplicates(rng):
    X, y = rng.integers(0, 3, (500, 1)), rng.integers(0, 3, 500)
    model = IntervalRegressor("full").fit(X[:300], y[:300])
    for rows in (slice(300, 400), slice(400, 500), slice(400, 500)):
        model.update(X[rows], y[rows])
    assert model.model_.forecast.update_counts.new == 200


def test_calibrate_on_later_rows_updates_the_forecast(sales_model, sales):
    X, y = sales
    model = copy(sales_model).calibrate(X[600:750], y[600:750] + 20)
    assert np.abs(model.predict(X[750:780]) - y[750:780] - 20).mean() < 4


def test_rejected_update_changes_nothing(sales):
    X, y = sales
    model = IntervalRegressor("full", bounds=(0, 200)).fit(X[:150], y[:150])
    before = model.predict_interval(X[160:170])
    for actuals, message in (([1, 2, np.inf], "infinite"), ([1, 2, -3], "outside"), ([1], "rows")):
        with pytest.raises(EvenbandError, match=message):
            model.update(X[150:153], actuals)
    with pytest.raises(EvenbandError, match="2202-02-20"):
        model.update(X[150:153].assign(day=pd.Timestamp("2202-02-20")), y[150:153])
    assert model.predict_interval(X[160:170]).equals(before)


@pytest.fixture
def run_command(sales, tmp_path, monkeypatch, capfd):
    """Runs a command in a directory with a model, and files of the ten weeks after its history."""
    monkeypatch.chdir(tmp_path)
    table = sales[0].assign(sold=sales[1])
    table[:HISTORY_ROWS].to_csv("history.csv", index=False)
    for week in range(10):
        table[HISTORY_ROWS + 21 * week :][:21].to_csv(f"week{week}.csv", index=False)

    def run(command, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        output = "".join(capfd.readouterr())
        assert exit_info.value.code == status, output
        return output

    output = run("fit history.csv --target sold --method full --out model")
    assert "Rows with day after 2022-07-19 get a forecast for each store" in output
    return run


def test_command_matches_python_update(run_command, sales):
    X, y = sales
    expected = load("model").update(X[600:621], y[600:621]).predict_interval(X[621:])
    assert "Took in 21 new actuals" in run_command("update model week0.csv")
    assert "Left out 21" in run_command("update model week0.csv")
    np.testing.assert_allclose(load("model").predict_interval(X[621:]), expected)
    assert "Calibrated on 21 rows" in run_command("calibrate model week1.csv")
    assert "no model" in run_command("update elsewhere/model week0.csv", status=1)
    assert not Path("elsewhere").exists()


def test_concurrent_commands_keep_every_actual(run_command):
    def update_week(week):
        update_model(Path("model"), [], {"path": Path(f"week{week}.csv")}, None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_week, range(4)))
    assert load("model").model_.forecast.update_counts.new == 84


def test_update_can_be_registered_as_a_new_version(run_command):
    assert "version 1 of sales" in run_command("update model week0.csv --register sales")
    assert "version 2 of sales" in run_command("update model week1.csv --register sales")


def test_documented_commands_print_the_documented_output(tmp_path, monkeypatch, capfd):
    page = (Path(__file__).parents[2] / "docs" / "forecasts.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    for command, expected_output in re.findall(
        r"^\$ evenband (.*)\n((?:[^$`].*\n)*)", page, re.MULTILINE
    ):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        assert exit_info.value.code == 0
        # The figures may differ in their last digits from one processor to another.
        output = re.sub(r"[\d.]+", "", capfd.readouterr().out)
        assert all(line in output for line in re.sub(r"[\d.]+", "", expected_output).splitlines())
    assert load("model").model_.forecast.update_counts.new == 21
