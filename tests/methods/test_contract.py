"""One contract for every method. A new one is covered by being listed in `METHODS`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_table
from evenband.benchmark.recipes import DESCRIPTIONS
from evenband.conformal.rank import compute_rank
from evenband.errors import EvenbandError
from evenband.evaluation.metrics import compute_hits
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Setup
from evenband.persistence.codec import TreeEncoder
from evenband.training.settings import TrainingSettings

pytestmark = pytest.mark.slow

SETUP = Setup(training=TrainingSettings(max_epochs=50, learning_rate=0.02, hidden=(16, 16)))


@pytest.fixture(scope="module", params=METHODS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def predictor(name, table, splits):
    fit = METHODS[name].fit(build_replicas(table, splits[:2]), SETUP)
    assert len(fit.predictors) == 2
    return fit.predictors[0]


@pytest.fixture(scope="module")
def rows(table, splits):
    """The first seed's calibration rows, then its test rows."""
    holdout_indices, scaling = np.r_[splits[0].calibration, splits[0].test], splits[0].scaling
    return scaling.transform_features(table.x[holdout_indices]), scaling.transform_target(
        table.y[holdout_indices]
    )


@pytest.fixture(scope="module")
def model(predictor, rows):
    return predictor.calibrate(rows[0][:440], rows[1][:440])


def test_the_method_has_a_description(name):
    assert DESCRIPTIONS[name].endswith(".")


def test_holding_out_each_row_in_turn_covers_exactly_the_rank(name, predictor, rows):
    x, y = rows[0][:64], rows[1][:64]
    covered_count = 0
    for i in range(len(y)):
        model = predictor.calibrate(np.delete(x, i, axis=0), np.delete(y, i))
        covered_count += compute_hits(*model.interval(x[i : i + 1], 0.1), y[i]).item()
    sizes = np.bincount(predictor.sets(x).bins) if name == "mondrian" else [len(y)]
    expected = sum(compute_rank(int(size) - 1, 0.1) for size in sizes)
    # CHR's scores are integer levels, which can tie.
    assert expected <= covered_count <= expected + 2 * (name == "chr")


def test_intervals_are_finite_useful_and_nested(model, rows):
    x, y = rows[0][440:], rows[1][440:]
    lower, upper = np.stack([model.interval(x, alpha) for alpha in (0.5, 0.2, 0.1, 0.05)], axis=1)
    assert (
        lower.dtype == np.float64 and np.isfinite([lower, upper]).all() and (lower <= upper).all()
    )
    assert (np.diff(lower, axis=0) <= 1e-12).all() and (np.diff(upper, axis=0) >= -1e-12).all()
    # Four standard errors of 440 calibration and 220 test rows.
    assert compute_hits(lower[2], upper[2], y).mean() == pytest.approx(0.9, abs=0.1)
    assert np.median(upper[2] - lower[2]) < 0.8 * np.ptp(np.quantile(y, [0.05, 0.95]))


def test_a_rows_interval_does_not_depend_on_its_batch(model, rows, rng):
    x, order = rows[0][440:], rng.permutation(220)
    batched = np.array(model.interval(x, 0.1))
    np.testing.assert_allclose(model.interval(x[order], 0.1), batched[:, order], atol=1e-9)
    individual = np.hstack([model.interval(x[i : i + 1], 0.1) for i in range(20)])
    np.testing.assert_allclose(individual, batched[:, :20], atol=1e-9)


def test_repeated_rows_with_a_discrete_target_are_covered(predictor, rows):
    x, y = np.tile(rows[0][:4], (25, 1)), np.tile(rows[1][:4].round(1), 25)
    model = predictor.calibrate(x, y)
    assert all(compute_hits(*model.interval(x[i : i + 1], 0.1), y[i]) for i in range(4))


def test_held_out_rows_do_not_change_what_is_fitted(name, predictor, table, splits, rows):
    x, y = table.x.copy(), table.y.copy()
    holdout_indices = np.r_[splits[0].calibration, splits[0].test]
    x[holdout_indices], y[holdout_indices] = x[holdout_indices] * 3 + 1, -50 * y[holdout_indices]
    changed = replace(table, x=x, y=y)
    split = split_table(changed, 0, SplitSettings())
    refitted = METHODS[name].fit(build_replicas(changed, [split, splits[1]]), SETUP).predictors[0]
    packers = [TreeEncoder(), TreeEncoder()]
    assert packers[0].encode(predictor) == packers[1].encode(refitted)
    np.testing.assert_equal(packers[0].arrays, packers[1].arrays)
    np.testing.assert_array_equal(
        *(p.calibrate(*rows).interval(rows[0], 0.1) for p in (predictor, refitted))
    )


def test_too_few_calibration_rows_is_an_error(predictor, rows):
    with pytest.raises(EvenbandError, match="at least 9"):
        predictor.calibrate(rows[0][:8], rows[1][:8]).interval(rows[0], 0.1)


def test_pickling_preserves_intervals(model, rows):
    stored = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(stored.interval(rows[0], 0.1), model.interval(rows[0], 0.1))
