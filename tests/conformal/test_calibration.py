import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evenband.conformal.calibrator import Calibrator
from evenband.conformal.families import (
    Absolute,
    Additive,
    Centred,
    LogScaled,
    Scaled,
    compute_closed_interval,
)
from evenband.conformal.monotone import Monotone, Multiplicative, quadratic
from evenband.conformal.rank import compute_rank, get_min_calibration_size
from evenband.errors import EvenbandError
from evenband.training.scaling import Scaling

FAMILIES = [
    Additive(),
    Absolute(),
    Scaled(),
    LogScaled(),
    Centred(Monotone(quadratic)),
    *(Centred(Monotone(Multiplicative(link))) for link in ("identity", "log", "sigmoid")),
]


def make_scores(n):
    return np.arange(1.0, n + 1)


@given(st.integers(0, 10**6), st.integers(1, 999))
def test_rank_equals_integer_arithmetic(n, thousandths):
    assert compute_rank(n, thousandths / 1000) == -(-(n + 1) * (1000 - thousandths) // 1000)


@given(st.integers(1, 999))
def test_min_scores_is_where_the_rank_first_fits(thousandths):
    alpha = thousandths / 1000
    n = get_min_calibration_size(alpha)
    assert compute_rank(n, alpha) <= n and compute_rank(n - 1, alpha) > n - 1


@pytest.mark.parametrize(
    ("n", "alpha", "expected"),
    [(19, 0.1, 18), (19, 0.2, 16), (9, 0.1, 9), (6, 0.2, 6), (149, 0.18, 123), (19, 0.15, 17)],
)
def test_threshold_is_the_exact_order_statistic(n, alpha, expected, rng):
    assert Calibrator.fit(rng.permutation(make_scores(n))).threshold(alpha) == expected


def test_too_few_rows_is_an_error():
    with pytest.raises(EvenbandError, match="at least 9 calibration rows, but there are 8"):
        Calibrator.fit(make_scores(8)).threshold(0.1)


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 90, float("nan")])
def test_alpha_must_be_between_zero_and_one(alpha):
    with pytest.raises(EvenbandError, match="between 0 and 1"):
        compute_rank(10, alpha)


def test_missing_scores_are_counted():
    with pytest.raises(EvenbandError, match="2 of 3"):
        Calibrator.fit(np.array([1, np.nan, np.nan]))


def test_thresholds_are_per_group_and_infinite_for_an_unseen_group():
    labels = {"a": np.arange(9), "b": np.arange(9, 18)}
    calibrator = Calibrator.fit(np.r_[make_scores(9), 10 * make_scores(9)], labels=labels)
    query_labels = {name: np.array([i]) for i, name in enumerate("bac")}
    assert list(calibrator.threshold(0.1, labels=query_labels)) == [90, 9, np.inf]


def test_rows_that_one_atom_covers_do_not_lower_the_threshold_of_the_others():
    scores, certain = np.r_[np.zeros(900), make_scores(99)], np.arange(999) < 900
    assert Calibrator.fit(scores).threshold(0.1) == 0
    assert Calibrator.fit(scores, certain=certain).threshold(0.1) == 90
    # Too few uncertain rows do not set a separate threshold.
    assert Calibrator.fit(scores[:917], certain=certain[:917]).threshold(0.1) == 0


@given(st.lists(st.integers(1, 30), min_size=9, max_size=40), st.integers(0, 2**32))
def test_grouped_rows_are_covered_per_group_and_per_row(sizes, seed):
    group_ids = np.repeat(np.arange(len(sizes)), sizes)
    scores = np.random.default_rng(seed).exponential(np.repeat(sizes, sizes))
    is_covered = scores <= Calibrator.fit(scores, related=group_ids).threshold(0.1)
    by_group = np.bincount(group_ids, is_covered) / sizes
    assert by_group.sum() / (len(sizes) + 1) >= 0.9 - 1e-9 and is_covered.mean() >= 0.9


@given(st.integers(9, 300), st.integers(1, 999))
def test_each_quantile_is_the_exact_order_statistic_of_its_side(n, thousandths):
    calibrator = Calibrator.fit(make_scores(n), signed=make_scores(n))
    ((actual,),), ((guaranteed,),) = calibrator.compute_quantiles(np.array([[thousandths / 1000]]))
    k = compute_rank(n, min(thousandths, 1000 - thousandths) / 1000)
    assert guaranteed == (k <= n)
    assert actual == (min(k, n) if thousandths >= 500 else n + 1 - min(k, n))


def test_crossed_bounds_become_their_midpoint():
    outputs = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    lower, upper = compute_closed_interval(Additive(), outputs, np.array(-2.0))
    assert lower == upper == pytest.approx(0.5)


def test_a_non_positive_scale_gives_finite_ordered_bounds():
    outputs = torch.tensor([[0, 0, 0], [-0.1, 0, 1]], dtype=torch.float64)
    lower, upper = compute_closed_interval(Scaled(), outputs, np.array(2.0))
    assert np.isfinite([lower, upper]).all() and (lower < upper).all()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: type(family).__name__)
@given(seed=st.integers(0, 2**32), offset=st.sampled_from([0, 1, 1e9]))
@pytest.mark.slow
def test_a_row_whose_score_equals_the_threshold_is_inside(family, seed, offset):
    rng = np.random.default_rng(seed)
    y = offset + rng.poisson(2.0, 200)
    scaling = Scaling.fit(np.ones((200, 1)), y)
    outputs = torch.from_numpy(rng.normal(size=(3, 200)) * 10.0 ** rng.integers(-4, 3))
    r = family.score(outputs, torch.from_numpy(scaling.transform_target(y))).numpy()
    lower, upper = map(
        scaling.inverse_transform_target, compute_closed_interval(family, outputs, r)
    )
    assert ((lower <= y) & (y <= upper)).all()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: type(family).__name__)
def test_bounds_contain_exactly_the_targets_that_score_below_the_threshold(family, rng):
    outputs = torch.from_numpy(rng.normal(size=(3, 500)))
    y = 2 * rng.normal(size=500)
    scores = family.score(outputs, torch.from_numpy(y)).numpy()
    previous = None
    for r in np.quantile(scores, [0.05, 0.3, 0.6, 0.95]):
        lower, upper = compute_closed_interval(family, outputs, np.array(r))
        np.testing.assert_array_equal((lower <= y) & (y <= upper), scores <= r)
        if previous:
            assert (lower <= previous[0] + 1e-12).all() and (upper >= previous[1] - 1e-12).all()
        previous = lower, upper
