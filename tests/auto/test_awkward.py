"""`auto` on degenerate targets and table sizes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from evenband import IntervalRegressor, load
from evenband.evaluation.metrics import compute_hits, compute_interval_score
from evenband.methods.auto.method import Auto

pytestmark = pytest.mark.slow

TARGETS = {
    "mostly zeros": lambda s, rng: (
        rng.lognormal(s) * (rng.random(len(s)) < 0.25 / (1 + np.exp(-3 * s)))
    ),
    "small integers": lambda s, rng: rng.binomial(4, 1 / (1 + np.exp(-2 * s))) + 1.0,
    "capped": lambda s, rng: np.minimum(s + 0.3 * rng.normal(size=len(s)), 0.6),
    "negative, heavy tails": lambda s, rng: -50 + 6 * s + rng.standard_t(2, len(s)),
    "a spike between tails": lambda s, rng: (s + rng.normal(size=len(s))) * (np.abs(s) > 1),
    "large offset": lambda s, rng: 1e12 + s + 0.3 * rng.normal(size=len(s)),
}


def predict_bounds(model, x):
    return model.predict_interval(x).to_numpy().T


@pytest.mark.parametrize("kind", TARGETS)
def test_auto_covers_and_outscores_a_constant_interval(kind, rng):
    x = rng.normal(size=(4000, 3))
    y = TARGETS[kind](x[:, 0], rng)
    model = IntervalRegressor().fit(x[:500], y[:500], X_cal=x[500:2000], y_cal=y[500:2000])
    (lower, upper), y_new = predict_bounds(model, x[2000:]), y[2000:]
    assert np.isfinite([lower, upper]).all() and (lower <= upper).all()
    # Three standard errors, overall and in each half of the rows. Ties may raise coverage.
    is_covered = compute_hits(lower, upper, y_new)
    assert (
        is_covered.mean() > 0.87
        and min(is_covered[x[2000:, 0] > 0].mean(), is_covered[x[2000:, 0] < 0].mean()) > 0.83
    )
    baseline_score = compute_interval_score(*np.quantile(y, [0.05, 0.95]), y_new, 0.1)
    assert compute_interval_score(lower, upper, y_new, 0.1).mean() < 0.9 * baseline_score.mean()
    if kind in ("mostly zeros", "small integers"):
        assert lower.min() == y.min()

    with pytest.warns(UserWarning, match="far outside"):
        distant_bounds = predict_bounds(model, 1e8 * x[:50])
    assert np.ptp(distant_bounds) < 3 * np.ptp(y) and (distant_bounds[0] <= distant_bounds[1]).all()


@pytest.mark.parametrize("value", [0.0, 0.1, -7e8])
def test_a_constant_target_gives_that_constant(value, rng):
    x = rng.normal(size=(40, 2))
    model = IntervalRegressor().fit(x, np.full(40, value))
    assert (predict_bounds(model, 5 * x) == value).all() and (model.predict(x) == value).all()


@pytest.mark.parametrize(
    ("rows", "columns", "calibration_size"), [(100, 4, 29), (80, 300, 19), (14, 1, 9)]
)
def test_small_tables_have_nominal_coverage(rows, columns, calibration_size, rng):
    x = rng.normal(size=(rows + 1700, columns))
    y = 5 * x[:, 0] + rng.normal(size=len(x))
    model = IntervalRegressor().fit(x[:rows], y[:rows])
    lower, upper = predict_bounds(model, x[rows:])
    assert model.n_calibration_ == calibration_size and np.isfinite([lower, upper]).all()
    assert rows < 50 or np.mean(upper - lower) < 0.75 * np.ptp(np.quantile(y, [0.05, 0.95]))
    # Over calibration sets, coverage has a Beta law with mean 0.9. Allow three standard errors.
    coverages, repeats = [], 40 if columns < 10 else 6
    for start in range(rows, rows + repeats * calibration_size, calibration_size):
        model.calibrate(x[start : start + calibration_size], y[start : start + calibration_size])
        coverages.append(compute_hits(*predict_bounds(model, x[-500:]), y[-500:]).mean())
    error = np.sqrt(0.09 / (calibration_size + 2) / repeats + 0.09 / 500)
    assert np.mean(coverages) == pytest.approx(0.9, abs=3 * error)


def test_ridge_regression_improves_a_wide_table_of_small_effects(rng):
    x = rng.normal(size=(1200, 80))
    y = x.sum(axis=1) + rng.normal(size=len(x))
    models = [
        IntervalRegressor(Auto(without)).fit(x[:200], y[:200]) for without in ("", "linear+kernel")
    ]
    full_score, ablated_score = (
        compute_interval_score(*predict_bounds(m, x[200:]), y[200:], 0.1) for m in models
    )
    assert np.mean(full_score) < 0.7 * np.mean(ablated_score)


def test_target_outliers_do_not_widen_other_intervals(rng):
    x = rng.normal(size=(400, 2))
    y = np.r_[[1e9, 2e9], x[2:, 0] + 0.3 * rng.normal(size=398)]
    assert np.median(np.diff(predict_bounds(IntervalRegressor().fit(x, y), x), axis=0)) < 2.5


@pytest.mark.parametrize(
    ("method", "outlier"), [("auto", 1e20), ("auto", 9.97e36), ("q_ctr", 9.97e36), ("lacp", -1e20)]
)
def test_one_fill_value_does_not_change_widths(method, outlier, rng):
    x = rng.normal(size=(1200, 2))
    y = x[:, 0] + 0.3 * rng.normal(size=1200)
    training = None if method == "auto" else {"max_epochs": 40}
    widths = []
    for target in (y[:600], np.r_[outlier, y[1:600]]):
        model = IntervalRegressor(method, training=training)
        model.fit(x[:600], target, X_cal=x[600:], y_cal=y[600:])
        widths.append(np.diff(predict_bounds(model, x), axis=0).mean())
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_uninformative_features_give_marginal_quantiles(rng):
    x, y = np.column_stack([np.ones(200), np.full(200, np.nan)]), rng.normal(size=200)
    lower, upper = predict_bounds(IntervalRegressor().fit(x, y), x[:1])
    assert lower == pytest.approx(-1.64, abs=0.6) and upper == pytest.approx(1.64, abs=0.6)


def test_concurrent_fits_equal_a_serial_fit(rng):
    x = rng.normal(size=(80, 3))

    def fit(_):
        return predict_bounds(IntervalRegressor().fit(x, x[:, 0] ** 2), x)

    with ThreadPoolExecutor(3) as pool:
        concurrent = list(pool.map(fit, range(3)))
    np.testing.assert_array_equal(concurrent, [fit(0)] * 3)


def test_results_do_not_depend_on_the_thread_count(rng, monkeypatch):
    x, results = rng.normal(size=(1500, 3)), []
    for threads in "12":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(predict_bounds(IntervalRegressor().fit(x[:150], x[:150, 0] ** 2), x))
    np.testing.assert_allclose(*results, atol=1e-9)


@pytest.mark.parametrize(
    ("method", "outlier", "rows"), [("auto", 1e20, 1), ("cqr", 9.97e36, 2), ("split", -9999, 60)]
)
def test_a_fill_value_in_a_feature_does_not_hide_its_other_values(
    method, outlier, rows, rng, tmp_path
):
    x = rng.normal(size=(1400, 2))
    y = 5 * x[:, 0] + rng.normal(size=1400)
    x[:rows, 0] = outlier
    model = IntervalRegressor(method).fit(x[:600], y[:600], X_cal=x[600:1000], y_cal=y[600:1000])
    lower, upper = predict_bounds(model, x[1000:])
    # The noise alone needs 3.3, and a model without the feature needs 17.
    assert (upper - lower).mean() < 4.5
    model.save(tmp_path / "model")
    assert np.array_equal(
        predict_bounds(load(tmp_path / "model"), x[:99]), predict_bounds(model, x[:99])
    )
