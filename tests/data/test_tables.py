import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest
from sklearn.model_selection import train_test_split

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.datasets.table import Table
from evenband.errors import EvenbandError
from evenband.evaluation.metrics import QUANTILE_LEVELS, score_quantiles
from evenband.training.scaling import Scaling


@pytest.mark.parametrize("name", ["synthetic", "skewed"])
def test_synthetic_data_follows_its_stated_distribution(name):
    table = DATASETS[name].load_table()
    z = table.distribution.extract_latent(table.x)
    assert table.x.shape == (6000, 4)
    assert kstest(z, "uniform").pvalue > 0.001
    assert kstest(table.distribution.cdf(z, table.y), "uniform").pvalue > 0.001
    np.testing.assert_allclose(
        table.distribution.cdf(z, table.distribution.quantile(z, 0.95)), 0.95
    )


def test_randhie_is_the_count_of_visits():
    table = DATASETS["randhie"].load_table()
    assert table.x.shape == (20190, 9) and round(np.mean(table.y == 0), 2) == 0.31


@given(st.integers(50, 3000), st.integers(0, 10**6))
def test_a_split_is_a_seeded_partition_of_40_40_20(n, seed):
    table = Table("toy", np.zeros((n, 1)), np.arange(float(n)))
    split, repeated, other = (
        split_table(table, s, SplitSettings()) for s in (seed, seed, seed + 1)
    )
    parts = [split.train, split.calibration, split.test]
    assert sorted(np.concatenate(parts)) == list(range(n))
    assert [len(part) for part in parts] == pytest.approx([0.4 * n, 0.4 * n, 0.2 * n], abs=1)
    assert list(split.test) == list(repeated.test) != list(other.test)


def test_clears_test_rows_are_those_of_its_published_runs():
    table = Table("toy", np.zeros((103, 1)), np.arange(103.0))
    split = split_table(table, 2, SplitSettings(rule="clear", train=0.6, calibration=0.2))
    fit_indices, test = train_test_split(table.y, test_size=0.2, random_state=779)
    assert list(split.test) == list(test) and [*split.train, *split.calibration] == list(
        fit_indices
    )


@given(st.integers(0, 10**6))
def test_no_group_is_in_two_splits(seed):
    rng = np.random.default_rng(seed)
    frame, groups = pd.DataFrame({"x": rng.random(300)}), rng.integers(60, size=300)
    table = Table.from_columns("toy", frame, rng.random(300), groups=groups)
    split = split_table(table, seed, SplitSettings())
    parts = [set(groups[rows]) for rows in (split.train, split.calibration, split.test)]
    assert sum(map(len, parts)) == len(set(groups)) and len(split.train) == 120


def test_a_distribution_is_scored_by_its_pinball_loss_and_its_levels():
    y, levels = np.arange(0.5, 1000) / 1000, np.array(QUANTILE_LEVELS)
    exact = np.tile(levels, (1000, 1))
    assert score_quantiles(exact, y) == pytest.approx([np.mean(levels * (1 - levels)) / 2, 0])
    assert score_quantiles(exact + 0.04, y)[1] == pytest.approx(0.04)
    # Where every target is 0, so is every true quantile.
    assert score_quantiles(0 * exact, 0 * y) == (0, 0)


def test_too_small_a_table_is_an_error():
    with pytest.raises(EvenbandError, match="6 test rows"):
        split_table(Table("toy", np.zeros((30, 1)), np.zeros(30)), 0, SplitSettings())


def test_features_are_standardised_and_missing_values_take_the_training_mean():
    x = np.array([[1, 0.1], [3, 0.1], [np.nan, 0.1]])
    scaled = Scaling.fit(x, np.ones(3)).transform_features(np.vstack([x, [5, 1.1]]))
    np.testing.assert_allclose(scaled, [[-1, 0], [1, 0], [0, 0], [3, 1]], atol=1e-12)


def test_the_thesis_divides_the_target_by_its_mean_absolute_value():
    y = np.array([-3.0, 1, 2])
    assert list(Scaling.fit(np.ones((3, 1)), y + 0, centre_target=False).transform_target(y)) == [
        -1.5,
        0.5,
        1,
    ]


@given(st.floats(1e-6, 1e6), st.floats(-1e4, 1e4))
def test_a_centred_target_is_invariant_to_scale_and_offset(scale, offset):
    y = np.array([-3.0, 1, 2, 8])
    transformed = scale * (y + offset)
    scaling = Scaling.fit(np.ones((4, 1)), transformed)
    np.testing.assert_allclose(scaling.transform_target(transformed), (y - 2) / 3, atol=1e-9)
    np.testing.assert_allclose(
        scaling.inverse_transform_target(scaling.transform_target(transformed)),
        transformed,
        atol=1e-9 * scale,
    )
