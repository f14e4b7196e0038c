"""Thresholds for overlapping groups, against a linear program and against MAPIE."""

import numpy as np
import pytest
from scipy.optimize import linprog

from evenband.conformal.calibrator import Calibrator
from evenband.conformal.overlapping import OverlappingCalibrator


def make_labels(codes):
    return {
        f"{column}={value}": np.flatnonzero(values == value)
        for column, values in enumerate(codes.T)
        for value in np.unique(values)
    }


def make_indicators(codes):
    return (codes[:, :, None] == np.arange(5)).reshape(len(codes), -1).astype(float)


def make_rows(rng, row_count, value_counts=(2, 3, 4)):
    codes = np.column_stack([rng.integers(count, size=row_count) for count in value_counts])
    return codes, rng.exponential(1 + codes[:, 0] * codes[:, -1])


def solve_slowly(scores, codes, pattern, alpha, weights):
    """Return the smallest fitted value of a test row with an infinite score."""
    design, test_row, n = make_indicators(codes), make_indicators(pattern[None])[0], len(scores)
    test_weight = min(
        weights[column == value].max() for column, value in zip(codes.T, pattern, strict=True)
    )
    # The variables are the coefficients, and the residuals' positive and negative parts.
    fitted = np.r_[test_row, np.zeros(2 * n)]
    loss = np.r_[-(1 - alpha) * test_weight * test_row, (1 - alpha) * weights, alpha * weights]
    constraints = {
        "A_eq": np.hstack([design, np.eye(n), -np.eye(n)]),
        "b_eq": scores,
        "bounds": [(None, None)] * len(test_row) + [(0, None)] * (2 * n),
    }
    if (best := linprog(loss, **constraints)).status != 0:
        return np.inf
    return max(linprog(fitted, [loss], [best.fun + 1e-9], **constraints).fun, scores.min())


@pytest.mark.parametrize("alpha", [0.1, 0.25, 0.137])
@pytest.mark.parametrize("kind", ["continuous", "tied", "weighted", "nested"])
def test_thresholds_equal_a_linear_programs(rng, kind, alpha):
    codes, scores = make_rows(rng, 119)
    scores = scores.round() if kind == "tied" else scores
    weights = rng.uniform(0.3, 1, len(scores)) if kind == "weighted" else np.ones(len(scores))
    patterns, _ = make_rows(rng, 8)
    if kind == "nested":
        codes[:, 0] = codes[:, 2] // 2
    calibrator = Calibrator.fit(
        scores, labels=make_labels(codes), sample_weights=weights, alpha=alpha
    )
    expected = [solve_slowly(scores, codes, pattern, alpha, weights) for pattern in patterns]
    actual = calibrator.threshold(alpha, labels=make_labels(patterns))
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.1, 0.2, 0.5])
@pytest.mark.parametrize("is_dependent", [False, True])
def test_one_column_gives_the_mondrian_thresholds(rng, alpha, is_dependent):
    codes = np.repeat(np.arange(5), [8, 9, 19, 99, 200])[:, None]
    scores, labels = rng.normal(size=len(codes)), make_labels(codes)
    related = np.arange(len(codes)) // (1 + is_dependent) + 1000 * codes[:, 0]
    expected = Calibrator.fit(scores, labels=labels, related=related)
    actual = OverlappingCalibrator.fit(scores, labels, related=related)
    # The row-weighted quantile of dependent rows uses the mean group size of all the labels.
    indices = slice(36, None) if is_dependent else slice(None)
    np.testing.assert_allclose(
        actual.compute_thresholds(alpha, labels)[indices],
        expected.threshold(alpha, labels=labels)[indices],
        rtol=1e-12,
    )


def test_thresholds_agree_with_mapie(rng):
    pytest.importorskip("cvxpy")
    from mapie.conditional_conformal_prediction import ConditionalSplitConformalRegressor
    from sklearn.dummy import DummyRegressor

    (codes, scores), (patterns, _) = make_rows(rng, 503), make_rows(rng, 30)
    zero = DummyRegressor(strategy="constant", constant=0).fit(codes, scores)
    # Where (n + 1)α is an integer for a union of groups, MAPIE may return another optimum.
    peer = ConditionalSplitConformalRegressor(make_indicators, zero, confidence_level=0.8863)
    expected = peer.conformalize(codes, scores).predict_interval(patterns)[1][:, 1, 0]
    calibrator = Calibrator.fit(scores, labels=make_labels(codes), alpha=0.1137)
    np.testing.assert_allclose(calibrator.threshold(0.1137, labels=make_labels(patterns)), expected)


@pytest.mark.parametrize("is_tied", [False, True])
def test_each_group_is_covered_when_every_row_is_left_out_in_turn(rng, is_tied):
    codes, scores = make_rows(rng, 120)
    scores, is_covered = scores.round() / 10 if is_tied else scores, np.empty(120, bool)
    for row in range(120):
        others = np.arange(120) != row
        calibrator = Calibrator.fit(scores[others], labels=make_labels(codes[others]))
        is_covered[row] = (
            scores[row] <= calibrator.threshold(0.1, labels=make_labels(codes[[row]]))[0]
        )
    assert min(is_covered[rows].mean() for rows in make_labels(codes).values()) >= 0.9


@pytest.mark.parametrize("row_count", [30, 200])
def test_thresholds_and_quantiles_are_monotone_in_any_order_of_requests(rng, row_count):
    codes, scores = make_rows(rng, row_count)
    labels, alphas = make_labels(make_rows(rng, 50, (2, 3, 5))[0]), rng.uniform(0.04, 0.99, 60)
    calibrator = Calibrator.fit(
        scores, labels=make_labels(codes), signed=scores - 1, certain=scores < 0.2
    )
    thresholds = np.array([calibrator.threshold(alpha, labels=labels) for alpha in alphas])
    thresholds = thresholds[alphas.argsort()]
    assert (thresholds[:-1] >= thresholds[1:]).all()
    levels = np.r_[1e-7, 0.4999, 0.5, 1 - 1e-7, rng.random(60)]
    results = [calibrator.compute_quantiles(np.full((50, 1), q), labels=labels) for q in levels]
    quantiles = np.hstack([values for values, _ in results])[:, levels.argsort()]
    assert np.isfinite(quantiles).all() and (np.diff(quantiles) >= 0).all()
    assert not results[0][1].any() and results[2][1].any()


def test_infinite_and_huge_scores_leave_the_other_thresholds_unchanged(rng):
    codes, scores = make_rows(rng, 600)
    labels, extremes = make_labels(codes), scores.argsort()[[0, 1, -2, -1]]
    scores[extremes] = -1e3, -1e3, 1e3, 1e3
    expected = Calibrator.fit(scores, labels=labels).threshold(0.1, labels=labels)
    scores[extremes] = -np.inf, -1e30, 1e30, np.inf
    actual = Calibrator.fit(scores * 1e150, labels=labels).threshold(0.1, labels=labels)
    np.testing.assert_allclose(actual / 1e150, expected)
