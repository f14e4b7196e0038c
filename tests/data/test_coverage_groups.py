"""The groups that a dataset declares: their calibration, their peer and their metric."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from evenband.benchmark.coverage_groups import build_indicators, measure_worst_group
from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.recipes import Recipe
from evenband.errors import EvenbandError
from evenband.evaluation.evenness import compute_worst_bin_floor
from evenband.evaluation.metrics import compute_hits
from evenband.pipelines.calibration import calibrate
from evenband.pipelines.frame_peers import run_frame_peer
from evenband.pipelines.ingestion import read_table
from evenband.pipelines.training import train
from evenband.training.settings import TrainingSettings


@pytest.fixture(scope="module")
def source():
    """A table whose noise is ten times as large in the fifth of the rows that are at night."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"night": rng.random(2000) < 0.2, "age": rng.random(2000)})
    frame["y"] = rng.normal(size=2000) * np.where(frame["night"], 10, 1)
    return SimpleNamespace(load_table=lambda: Table.from_frame("wards", frame))


@pytest.fixture(scope="module")
def table(source):
    return read_table(source, ["night", "age"])


@pytest.fixture(scope="module")
def split(table):
    return split_table(table, 0, SplitSettings())


def compute_worst_group(table, split, intervals):
    is_covered = compute_hits(intervals.lower[0], intervals.upper[0], table.y[split.test])
    indicators = build_indicators(table, split, 0.1, split.test)
    return measure_worst_group(indicators, is_covered, 0.1, seed=0)["worst_group"]


def test_a_numeric_column_is_cut_at_the_quartiles_of_the_training_rows(table, split):
    sizes = build_indicators(table, split, 0.1, split.train).sum()
    assert len(sizes) == 6 and sizes.filter(like="age=").tolist() == [200] * 4


def test_an_unknown_column_is_an_error_that_names_the_parameter(source):
    with pytest.raises(EvenbandError, match=r"coverage_by\.wards: .*'day'"):
        read_table(source, ["day"])


def test_the_worst_group_skips_small_groups_and_its_floor_is_the_binomial_one():
    indicators = pd.get_dummies(np.repeat([0, 1, 2], [100, 50, 5]))
    is_covered = np.arange(155) < 140
    metrics = measure_worst_group(indicators, is_covered, 0.1, seed=0)
    expected_floor = 100 * compute_worst_bin_floor(np.array([100, 50]), 0.9)
    assert metrics["worst_group"] == pytest.approx(80)
    assert metrics["worst_group_floor"] == pytest.approx(expected_floor, abs=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(("cover_groups", "low", "high"), [(True, 80, 95), (False, 0, 65)])
def test_a_method_covers_the_groups_unless_its_recipe_opts_out(
    table, split, cover_groups, low, high
):
    recipe = Recipe(name="mine", base="split", cover_groups=cover_groups)
    trained = train(table, [split], recipe, 0.1, TrainingSettings(max_epochs=2), "cpu")
    intervals, package = calibrate(table, [split], trained, 0.1)
    assert package.files and low < compute_worst_group(table, split, intervals) < high


@pytest.mark.slow
def test_the_conditional_peer_covers_the_groups(table, split):
    pytest.importorskip("cvxpy")
    intervals, _ = run_frame_peer(table, [split], Recipe(name="p", base="mapie_conditional"), 0.1)
    assert 80 < compute_worst_group(table, split, intervals) < 95
