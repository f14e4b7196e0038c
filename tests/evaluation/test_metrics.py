from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.splits import SplitSettings, split_table
from evenband.benchmark.records import Intervals, TrainingRecord
from evenband.benchmark.scoring import score_method
from evenband.evaluation.binning import assign_width_bins, cluster_rows
from evenband.evaluation.evenness import (
    compute_excess_risk,
    compute_floors,
    compute_mad_floor,
    compute_worst_bin_floor,
)
from evenband.evaluation.metrics import (
    compute_binned_coverage,
    compute_hits,
    compute_interval_score,
)
from evenband.evaluation.slabs import compute_worst_slab, find_worst_window


def test_intervals_are_closed_and_misses_cost_two_over_alpha():
    y = np.array([-1, 0, 1, 2, 2.5])
    assert compute_hits(0, 2, y).tolist() == [False, True, True, True, False]
    assert compute_interval_score(0, 2, y, 0.1).tolist() == [22, 2, 2, 2, 12]
    assert compute_interval_score(-np.inf, np.inf, y, 0.1).tolist() == [np.inf] * 5


def test_bins_count_equally_and_empty_bins_are_ignored():
    labels, hits = np.array([0, 0, 0, 0, 3, 3]), np.array([1, 1, 1, 1, 1, 0], bool)
    assert compute_binned_coverage(labels, hits, 0.9) == pytest.approx((0.25, 0.5))


@given(st.lists(st.integers(1, 10), min_size=1, max_size=3), st.sampled_from([0.5, 0.8, 0.9]))
def test_floors_equal_a_sum_over_every_outcome(sizes, target):
    counts = np.array(list(product(*(range(size + 1) for size in sizes))))
    probabilities, coverage = binom.pmf(counts, sizes, target).prod(axis=1), counts / sizes
    assert compute_mad_floor(np.array(sizes), target) == pytest.approx(
        probabilities @ abs(coverage - target).mean(1)
    )
    assert compute_worst_bin_floor(np.array(sizes), target) == pytest.approx(
        probabilities @ coverage.min(axis=1)
    )


@pytest.mark.parametrize(("rows", "ks"), [(999, range(2, 11)), (1000, range(5, 151, 5))])
def test_the_numbers_of_clusters_follow_the_test_size(rows, ks, rng):
    component = rng.integers(5, size=rows)
    clusters = cluster_rows(100 * component[:, None] + rng.normal(size=(rows, 2)), 0)
    assert list(clusters.ks) == list(ks) == [len(set(labels)) for labels in clusters.labels]
    assert len(set(zip(clusters.labels[list(ks).index(5)], component, strict=True))) == 5


@pytest.mark.parametrize(("rows", "bins"), [(206, 5), (3157, 20), (10479, 50), (16262, 80)])
def test_width_bins_are_ordered_equal_and_as_many_as_the_thesis_has(rows, bins, rng):
    widths = rng.random(rows)
    labels = assign_width_bins(widths)
    assert labels.max() + 1 == bins and np.ptp(np.bincount(labels)) <= 1
    assert (np.diff(labels[np.argsort(widths)]) >= 0).all()


@given(st.integers(0, 2**32))
@pytest.mark.slow
def test_the_slab_search_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    projections, hits = rng.integers(12, size=(4, 30)).astype(float), rng.random(30) < 0.7
    slabs = [
        (a <= projected) & (projected <= b)
        for projected in projections
        for a in projected
        for b in projected
    ]
    best, low, high = find_worst_window(projections, projections.argsort(), hits, 6)
    is_inside = (low <= projections[best]) & (projections[best] <= high)
    assert is_inside.sum() >= 6
    assert hits[is_inside].mean() == pytest.approx(
        min(hits[s].mean() for s in slabs if s.sum() >= 6)
    )


def test_worst_slab_finds_a_planted_slab_and_not_noise(rng):
    x, uniform = rng.normal(size=(8000, 2)), rng.random(8000)
    assert compute_worst_slab(x, uniform < np.where(abs(x.sum(1)) < 0.4, 0.5, 0.98), 0) < 0.56
    assert compute_worst_slab(x, uniform < 0.9, 0) == pytest.approx(0.9, abs=0.04)


def test_ert_is_a_tenth_for_groups_covered_at_80_and_100_and_zero_for_an_oracle(rng):
    x, uniform = rng.normal(size=(20_000, 3)), rng.random(20_000)
    uneven = uniform < np.where(x[:, 0] > 0, 0.8, 1)
    # The standard error is 0.002.
    assert compute_excess_risk(x, uneven, 0.9, 0) == pytest.approx((0.1, 0.05), abs=0.007)
    assert compute_excess_risk(x, uniform < 0.9, 0.9, 0) == pytest.approx((0, 0), abs=0.007)


def test_oracle_intervals_score_their_floors():
    table = DATASETS["synthetic"].load_table()
    split = split_table(table, 0, SplitSettings())
    z = table.distribution.extract_latent(table.x[split.test])[None]
    effort = TrainingRecord(
        pd.DataFrame({"fit_seconds": [0], "train_steps": 0, "epochs": 0, "calibrate_seconds": 0}),
        pd.DataFrame(),
    )
    oracle = Intervals(
        "oracle", table.distribution.quantile(z, 0.05), table.distribution.quantile(z, 0.95), effort
    )
    bins = compute_floors(
        cluster_rows(split.scaling.transform_features(table.x[split.test]), 0), 0.1
    )
    row = score_method(table, [split], [bins], oracle, 0.1).metrics.iloc[0]
    assert row["true_mad"] == pytest.approx(0, abs=1e-9)
    assert row["coverage"] == pytest.approx(90, abs=3)
    assert row["mad"] == pytest.approx(row["mad_floor"], abs=1.5)
    assert row["width"] * np.abs(table.y[split.train]).mean() == pytest.approx(4.976, rel=0.1)
