from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from torch import nn

from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_table
from evenband.benchmark.datasets.table import Table
from evenband.methods.builtin import METHODS
from evenband.methods.chr import RowUniform
from evenband.methods.interface import Setup
from evenband.methods.residuals import fit_first_stage
from evenband.training.networks import predict
from evenband.training.settings import TrainingSettings

pytestmark = pytest.mark.slow

SETUP = Setup(training=TrainingSettings(max_epochs=80, learning_rate=0.01))


class Constant(nn.Linear):
    def forward(self, x):
        return self.bias + 0 * x[:, :1]


@pytest.fixture(scope="module")
def rows(table, splits):
    holdout_indices, scaling = splits[0].calibration, splits[0].scaling
    return scaling.transform_features(table.x[holdout_indices]), scaling.transform_target(
        table.y[holdout_indices]
    )


@pytest.fixture(scope="module")
def fitted(table, splits):
    return lambda method: method.fit(build_replicas(table, splits[:1]), SETUP).predictors[0]


@pytest.fixture(scope="module")
def bounds(fitted, rows):
    return lambda method: fitted(method).calibrate(*rows).interval(rows[0], 0.1)


def test_q_ctr_without_its_rule_and_penalty_is_cqr(bounds):
    plain = replace(METHODS["q_ctr"], rule=None, crossing_penalty=0)
    np.testing.assert_array_equal(bounds(plain), bounds(METHODS["cqr"]))
    assert not np.allclose(bounds(METHODS["q_ctr"]), bounds(METHODS["cqr"]), atol=0.01)


@pytest.mark.parametrize("name", ["lacp", "mondrian"])
def test_a_constant_scale_gives_split(bounds, name):
    constant = replace(METHODS[name], network=Constant)
    np.testing.assert_allclose(bounds(constant), bounds(METHODS["split"]), atol=1e-12)


@pytest.mark.parametrize("name", ["colombo_log", "colombo_sigmoid"])
def test_colombos_links_give_the_same_intervals(bounds, name):
    np.testing.assert_allclose(bounds(METHODS[name]), bounds(METHODS["colombo"]), atol=1e-9)


def test_each_mondrian_bin_equals_a_separate_split_calibration(fitted, rows):
    (x, y), mondrian = rows, fitted(METHODS["mondrian"])
    groups = mondrian.sets(x).bins
    joint = np.array(mondrian.calibrate(x, y).interval(x, 0.1))
    assert len(np.unique(groups)) == 2 and np.bincount(groups).min() > 150
    for group in (groups == 0, groups == 1):
        separate = replace(mondrian, bin_edges=None).calibrate(x[group], y[group])
        np.testing.assert_allclose(joint[:, group], separate.interval(x[group], 0.1), atol=1e-12)


@pytest.mark.parametrize("name", ["lacp", "colombo", "colombo_quadratic", "doicr", "q_ctr", "chr"])
def test_widths_follow_the_noise(bounds, rows, name):
    lower, upper = bounds(METHODS[name])
    noisy, quiet = rows[0][:, 0] > 1, rows[0][:, 0] < -1
    assert np.mean((upper - lower)[noisy]) > 1.3 * np.mean((upper - lower)[quiet])


def test_second_stages_train_on_out_of_fold_residuals(rng):
    noise = Table("noise", rng.normal(size=(500, 30)), rng.normal(size=500))
    data = build_replicas(noise, [split_table(noise, s, SplitSettings()) for s in range(2)])
    overfit = TrainingSettings(max_epochs=150, learning_rate=0.01, validation_share=0)
    first = fit_first_stage(data, Setup(training=overfit), None)
    in_sample_residuals = data.y[1] - predict(first.predictors[1], data.features(1))[0].numpy()
    assert in_sample_residuals.std() < 0.3 < 1 < first.residuals.y[1].std()
    assert sorted(first.residuals.rows[1]) == sorted(data.rows[1])


def test_chrs_uniform_comes_from_the_row_and_the_seed():
    grid = torch.cartesian_prod(*[torch.arange(-20.0, 20, dtype=torch.float64)] * 2)
    first, second = (RowUniform(seed)(grid).ravel().numpy() for seed in (0, 1))
    assert kstest(first, "uniform").pvalue > 0.001
    assert len(set(first)) == len(grid) and abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize("name", ["q_ctr", "chr", "mondrian", "colombo", "doicr", "full"])
def test_a_constant_target_is_covered_by_finite_intervals(name, table):
    constant_table = replace(table, y=np.full(len(table.y), 7.0))
    split = split_table(constant_table, 0, SplitSettings())
    (predictor,) = METHODS[name].fit(build_replicas(constant_table, [split]), SETUP).predictors
    x, y = split.scaling.transform_features(constant_table.x[split.calibration]), np.zeros(440)
    lower, upper = map(
        split.scaling.inverse_transform_target, predictor.calibrate(x, y).interval(x, 0.1)
    )
    assert np.mean((lower <= 7) & (upper >= 7)) >= 0.9 and np.mean(upper - lower) < 1
