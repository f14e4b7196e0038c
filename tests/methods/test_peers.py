import numpy as np
import pytest
from lightgbm import LGBMRegressor
from mapie.regression import ConformalizedQuantileRegressor

from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_table
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.packaging import build_calibrated_model
from evenband.benchmark.peers import PEERS
from evenband.evaluation.metrics import compute_hits
from evenband.methods.interface import Setup

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def counts(table):
    return Table("counts", table.x, np.random.default_rng(0).poisson(np.exp(table.x[:, 0])) * 1.0)


def predict_bounds(name, table):
    split = split_table(table, 0, SplitSettings())
    (predictor,) = PEERS[name].fit(build_replicas(table, [split]), Setup()).predictors
    model = build_calibrated_model(table, split, predictor, name, 0.1)
    return split, model.predict(table.x[split.test]).interval(0.1)


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_covers_and_preserves_the_global_random_state(name, counts):
    pytest.importorskip(PEERS[name].libraries[0])
    initial_state = np.random.get_state()[1].copy()  # noqa: NPY002
    split, (lower, upper) = predict_bounds(name, counts)
    assert compute_hits(lower, upper, counts.y[split.test]).mean() == pytest.approx(0.92, abs=0.07)
    assert name != "crepes_mondrian" or lower.min() == 0
    np.testing.assert_array_equal(np.random.get_state()[1], initial_state)  # noqa: NPY002


def test_mapie_matches_a_direct_call(counts):
    split, actual = predict_bounds("mapie_cqr", counts)
    x, y = split.scaling.transform_features(counts.x), counts.y
    model = LGBMRegressor(objective="quantile", alpha=0.5, n_jobs=1, verbose=-1)
    direct = ConformalizedQuantileRegressor(model, 0.9).fit(x[split.train], y[split.train])
    direct.conformalize(x[split.calibration], y[split.calibration])
    expected = direct.predict_interval(x[split.test], symmetric_correction=True)[1][:, :, 0]
    np.testing.assert_allclose(actual, expected.T, atol=1e-9)
