"""Tables whose optimal interval is known, which `auto` must approximate."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.frozen import FrozenEstimator

from evenband import IntervalRegressor
from evenband.evaluation.metrics import compute_hits, compute_interval_score

pytestmark = pytest.mark.slow

NORMAL_WIDTH = 2 * 1.645


def measure(x, y, train_size, **options):
    """Return the coverage, mean width and interval score, with a large calibration set."""
    x_cal, x_new, y_cal, y_new = (
        *np.array_split(x[train_size:], 2),
        *np.array_split(y[train_size:], 2),
    )
    model = IntervalRegressor(**options).fit(
        x[:train_size], y[:train_size], X_cal=x_cal, y_cal=y_cal
    )
    lower, upper = model.predict_interval(x_new).to_numpy().T
    score = compute_interval_score(lower, upper, y_new, 0.1).mean()
    return compute_hits(lower, upper, y_new).mean(), np.mean(upper - lower), score


def test_a_nearly_exact_line(rng):
    x = rng.normal(size=(3300, 4))
    y = x @ [1, 2, -1, 0.5] + 1e-3 * rng.normal(size=len(x))
    assert measure(x, y, 300)[1] < 1.2 * 1e-3 * NORMAL_WIDTH


def test_a_smooth_nearly_exact_function(rng):
    x = rng.uniform(-1, 1, (3500, 3))
    y = np.sin(2 * x[:, 0]) * np.exp(x[:, 1]) + 0.005 * rng.normal(size=len(x))
    assert measure(x, y, 500)[1] < 1.4 * 0.005 * NORMAL_WIDTH


def test_a_small_table_that_is_linear_in_skewed_features(rng):
    x = rng.lognormal(0, 0.7, (3120, 5))
    y = x @ [3, 2, -1, 0.5, 1] + rng.normal(size=len(x))
    assert measure(x, y, 120)[1] < 1.25 * NORMAL_WIDTH


def test_a_rare_event_probability_is_learned_from_duplicate_rows(rng):
    x = np.column_stack([rng.integers(10, size=4000), rng.integers(8, size=4000)])
    risk = np.where(x[:, 0] < 3, 0.15, 0.03)
    y = (rng.random(4000) < risk) * rng.lognormal(8, 1, 4000)
    probabilities = IntervalRegressor().fit(x, y).predict_exceedance(x, 0)
    assert np.abs(probabilities - risk).mean() < 0.02


def compute_signal(x):
    return 3 * np.sin(4 * x[:, 0] * x[:, 1]) + 2 * np.sign(x[:, 2] - x[:, 3])


def compute_noise(x):
    return 50 * np.sin(1e4 * x.sum(axis=1))


class FunctionRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, function):
        self.function = function

    def fit(self, x, y):
        self.fitted_ = True
        return self

    def predict(self, x):
        return self.function(np.asarray(x))


def test_an_oracle_estimator_helps_and_an_uninformative_one_is_ignored(rng):
    x = rng.normal(size=(6500, 4))
    y = 100 + compute_signal(x) + 0.3 * rng.normal(size=len(x))
    oracle, uninformative = (
        FrozenEstimator(FunctionRegressor(function).fit(x, y))
        for function in (lambda x: 100 + compute_signal(x), compute_noise)
    )
    coverage, width, _ = measure(x, y, 500, estimator=oracle)
    assert coverage > 0.875 and width < 1.1 * 0.3 * NORMAL_WIDTH
    assert measure(x, y, 500, estimator=uninformative)[2] < 1.03 * measure(x, y, 500)[2]


@pytest.mark.filterwarnings("ignore:.*outside its training range")
@pytest.mark.parametrize("end", [-1, 11])
def test_a_trend_is_followed_past_the_training_targets(end, rng):
    x = np.column_stack([rng.uniform(0, 10, 400), rng.normal(size=400)])
    model = IntervalRegressor().fit(x, 3 * x[:, 0] + 0.3 * rng.normal(size=400))
    assert model.predict([[end, 0]])[0] == pytest.approx(3 * end, abs=0.3)


def test_coverage_is_even_where_the_noise_varies_a_thousandfold(rng):
    x = rng.uniform(size=(14_000, 3))
    y = np.exp(-7 * x[:, 0]) * rng.normal(size=len(x))
    model = IntervalRegressor().fit(x[:4000], y[:4000], X_cal=x[4000:6000], y_cal=y[4000:6000])
    is_covered = compute_hits(*model.predict_interval(x[6000:]).to_numpy().T, y[6000:])
    quintile = (5 * x[6000:, 0]).astype(int)
    np.testing.assert_allclose(
        np.bincount(quintile, is_covered) / np.bincount(quintile), 0.9, atol=0.045
    )


def test_fitting_and_predicting_import_no_torch():
    program = (
        "import sys, numpy as np; from evenband import IntervalRegressor;"
        "x = np.random.default_rng(0).normal(size=(60, 2));"
        "IntervalRegressor().fit(x, x[:, 0]).predict_interval(x);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
