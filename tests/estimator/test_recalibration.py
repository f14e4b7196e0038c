"""Guarantees after `calibrate`, with small groups, and under concurrent updates."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from evenband import EvenbandError, IntervalRegressor

TRAINING_TARGETS = {
    "capped": lambda y: y.clip(max=6),
    "floored": lambda y: y.clip(min=4),
    "integer": lambda y: (y / 4).round() * 4,
}


@pytest.mark.parametrize("method", ["split", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", TRAINING_TARGETS)
def test_quantiles_hold_after_calibrating_outside_the_training_support(method, kind, rng):
    x = rng.uniform(-2, 2, (6400, 1))
    y = 5 + x[:, 0] + 2 * rng.normal(size=len(x))
    model = IntervalRegressor(method, estimator=Ridge() if method == "split" else None)
    model.fit(x[:400], TRAINING_TARGETS[kind](y[:400])).calibrate(x[400:3400], y[400:3400])
    lower, upper = model.predict_quantiles(x[3400:], [0.05, 0.95]).to_numpy().T
    # Three standard errors.
    assert np.mean(y[3400:] >= lower) > 0.933 and np.mean(y[3400:] <= upper) > 0.933


def test_probabilities_follow_fractional_targets_after_integer_ones(rng):
    x = rng.uniform(size=(3000, 1))
    model = IntervalRegressor("split", estimator=Ridge()).fit(x[:500], rng.random(500) < 0.1)
    model.calibrate(x[500:], rng.uniform(0, 0.45, 2500))
    assert model.predict_exceedance(x, 0.3).mean() == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.filterwarnings("ignore:.*calibration rows")
def test_probabilities_agree_with_the_infinite_quantiles_of_small_and_new_groups(rng):
    x = pd.DataFrame({"g": np.repeat(["large", "small"], [2000, 40]), "a": rng.random(2040)})
    model = IntervalRegressor("split", estimator=Ridge(), coverage_by="g")
    model.fit(x, rng.normal(size=2040))
    rows = pd.DataFrame({"g": ["large", "small", "new"], "a": 0.5})
    probabilities = model.predict_exceedance(rows, 100.0)
    assert probabilities.tolist() == pytest.approx([0, 0.1, 0.5], abs=1e-4)
    for level, quantiles in model.predict_quantiles(rows, [0.6, 0.8, 0.95]).items():
        assert (quantiles <= 100).equals(probabilities <= 1 - level)


@pytest.mark.parametrize("noise", [0, 1])
def test_calibration_rows_may_equal_training_rows_by_chance(noise, rng):
    x = pd.DataFrame({name: rng.integers(0, 9, 900) for name in "abc"})
    y = x @ [100, 10, 1] + noise * (rng.random(900) < 0.2)
    model = IntervalRegressor("split", estimator=Ridge())
    model.fit(x[:700], y[:700], X_cal=x[700:], y_cal=y[700:])
    assert model.n_calibration_ > 150
    with pytest.raises(EvenbandError, match="100% of the calibration rows"):
        model.calibrate(x[:200], y[:200])


def test_concurrent_updates_keep_every_actual(rng):
    x = rng.normal(size=(620, 2))
    y = x.sum(axis=1) + rng.normal(size=620)
    model = IntervalRegressor("split", estimator=Ridge()).fit(x[:500], y[:500])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: model.update(x[i : i + 3], y[i : i + 3]), range(500, 620, 3)))
    assert model.model_.forecast.update_counts.new == 120
