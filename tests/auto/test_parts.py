"""Each optimised component of `auto` against a reference implementation."""

import lightgbm
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from evenband.methods.auto.features import Encoding, Features
from evenband.methods.auto.fitting.boosting import extract_trees
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.fitting.forest import fit_forest
from evenband.methods.auto.fitting.kernel import compute_marginal_likelihood
from evenband.methods.auto.fitting.linear import _PENALTIES, _compute_ridge_path
from evenband.methods.auto.fitting.losses import OUTPUT_GAIN, CensoredLikelihood, Huber
from evenband.methods.auto.fitting.neighbours import _QUERY_COUNT, compute_soft_neighbours_gradient
from evenband.methods.auto.learners import Neighbours
from evenband.methods.auto.mixture import Mixture
from evenband.methods.auto.search import compute_bounding_boxes, find_nearest, order_by_kd_tree
from evenband.methods.auto.sets import MixtureSets
from evenband.methods.auto.target import TargetScale
from evenband.methods.auto.trees import TreeEnsemble

TARGETS = {
    "continuous": lambda rng, n: rng.lognormal(size=n),
    "counts": lambda rng, n: rng.poisson(1.5, n).astype(float),
    "zeros": lambda rng, n: rng.exponential(size=n) * (rng.random(n) < 0.3),
    "spike": lambda rng, n: rng.standard_t(2, n) * (rng.random(n) < 0.5),
    "capped": lambda rng, n: rng.normal(size=n).clip(-1, 0.5),
    "rounded": lambda rng, n: (20 * rng.normal(size=n)).round() / 10,
    "constant": lambda rng, n: np.zeros(n),
}


def make_mixture(rng, rows):
    weights = rng.dirichlet(np.ones(4), rows)
    return Mixture(weights, rng.normal(size=(rows, 4)), np.exp(rng.uniform(-5, 1, (rows, 4))))


def test_trees_predict_as_lightgbm_does(rng):
    x = rng.normal(size=(1100, 5)).round(1)
    booster = lightgbm.train(
        {"verbose": -1, "num_threads": 1}, lightgbm.Dataset(x, x[:, 0] * x[:, 3]), 20
    )
    trees = TreeEnsemble.join(extract_trees(booster, 15))
    np.testing.assert_allclose(
        trees.predict_sum(x), booster.predict(x, num_iteration=15), atol=1e-12
    )
    np.testing.assert_allclose(
        trees.predict_per_tree(x).sum(axis=0), trees.predict_sum(x), atol=1e-12
    )
    np.testing.assert_array_equal(trees.predict_sum(x[:9]), trees.predict_sum(x)[:9])
    with pytest.raises(ValueError, match="must be node indices"):
        TreeEnsemble(trees.roots + len(trees.values), trees.links, trees.values)


@pytest.mark.parametrize("ordered", [True, False])
def test_nearest_equals_sorting_every_distance(rng, ordered):
    # Integer coordinates produce ties, which must go to the lower index.
    points = (rng.normal(size=(8, 1500)) * np.c_[[9, 9, 1, 1, 1, 0, 0, 0]]).round().astype("f4")
    points = np.ascontiguousarray(points[:, order_by_kd_tree(points)]) if ordered else points
    groups, queries = np.arange(1500) // 3, points.T[::15].copy()
    squared_distances, actual = find_nearest(
        points, compute_bounding_boxes(points), groups, queries, groups[::15], 5
    )
    distances = cdist(queries, points.T, "sqeuclidean") + 1e9 * (groups[::15, None] == groups)
    np.testing.assert_array_equal(actual, distances.argsort(kind="stable")[:, :5])
    np.testing.assert_array_equal(squared_distances, np.sort(distances)[:, :5])


def test_the_gaussian_process_likelihood_equals_its_formula(rng):
    x, y, parameters = rng.normal(size=(40, 3)), rng.normal(size=40), rng.normal(size=5)

    def evaluate_formula(parameters):
        *gains, roughness, noise = np.exp(parameters)
        r = cdist(x * gains, x * gains)
        matrix = (1 + r**2) ** -0.5 + roughness / (1 + r) + noise * np.eye(40)
        return 20 * np.log(y @ np.linalg.solve(matrix, y) / 40) + np.linalg.slogdet(matrix)[1] / 2

    value, gradient = compute_marginal_likelihood(parameters, x, y)
    assert value == pytest.approx(evaluate_formula(parameters))
    np.testing.assert_allclose(gradient, approx_fprime(parameters, evaluate_formula), atol=1e-4)


@pytest.mark.parametrize("shape", [(40, 6), (6, 40)])
def test_the_ridge_path_equals_scikit_learns(rng, shape):
    x, z = rng.normal(size=shape), rng.normal(size=shape[0])
    expected = [Ridge(penalty, fit_intercept=False).fit(x, z).coef_ for penalty in _PENALTIES]
    np.testing.assert_allclose(_compute_ridge_path(x, z).T, expected, atol=1e-7)


def assert_equals_autograd(loss, compute_reference, outputs, y):
    leaf = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)
    expected = compute_reference(leaf)
    expected.sum().backward()
    losses, gradient = loss.compute_gradient(outputs, y)
    np.testing.assert_allclose(losses, expected.detach(), rtol=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-4, atol=1e-7)


def test_the_likelihood_is_the_mixtures_mass_in_the_cell(rng):
    outputs, start = rng.normal(size=(2, 50, 9)).astype(np.float32), rng.normal(size=9) / 3
    low, weight = rng.normal(size=50), rng.random(50)
    high = low + rng.choice([1e-4, 1, 999], 50)

    def compute_reference(outputs):
        logits, centres, log_scales = (torch.tensor(start) + OUTPUT_GAIN * outputs).chunk(3, -1)
        a, b = (
            (torch.tensor(bound[:, None]) - centres) / log_scales.exp() for bound in (low, high)
        )
        mass = (logits.softmax(-1) * (b.sigmoid() - a.sigmoid())).sum(-1)
        return (-mass.log() * torch.tensor(weight)).mean(-1)

    cells, rows = np.column_stack([low, high, weight]), np.tile(np.arange(50.0, dtype="f4"), (2, 1))
    assert_equals_autograd(CensoredLikelihood(cells, start), compute_reference, outputs, rows)
    distant_losses, _ = CensoredLikelihood(cells + np.array([1e4, 1e4, 0]), start).compute_gradient(
        outputs, rows
    )
    assert ((distant_losses > 1e3) & (distant_losses < 1e5)).all()


def test_huber_equals_torchs(rng):
    outputs, y = rng.normal(size=(2, 50, 1)).astype("f4"), rng.normal(size=(2, 50)).astype("f4")
    loss = torch.nn.SmoothL1Loss(reduction="none", beta=0.4)
    target, weights = torch.tensor(y).double(), rng.random((2, 50))
    assert_equals_autograd(
        Huber(y.ravel(), weights.ravel(), 0.4),
        lambda out: (torch.tensor(weights) * loss(out[..., 0], target)).mean(-1),
        outputs,
        np.arange(100, dtype="f4").reshape(2, 50),
    )


def test_the_metric_gradient_equals_autograd(rng):
    points = torch.tensor(rng.normal(size=(300, 4)), requires_grad=True)
    z, groups = torch.tensor(rng.normal(size=300)), np.arange(300) // 2
    squared_distances = (points[:_QUERY_COUNT, None] - points).square().sum(-1)
    weights = torch.tensor(groups[:_QUERY_COUNT, None] != groups) / (squared_distances + 1e-3) ** 3
    torch.nn.SmoothL1Loss(beta=0.3)(weights @ z / weights.sum(1), z[:_QUERY_COUNT]).backward()
    actual = compute_soft_neighbours_gradient(points.detach().numpy(), z.numpy(), groups)
    np.testing.assert_allclose(actual, points.grad, atol=1e-9)


def test_invert_survival_inverts_the_survival_function(rng):
    distribution, tails = make_mixture(rng, 2000), 1 / (1 + np.exp(rng.uniform(-8, 14, 2000)))
    np.testing.assert_allclose(
        distribution.compute_survival(distribution.invert_survival(tails)), tails, rtol=1e-10
    )


@example("spike", 7351, 2.46484375)
@given(st.sampled_from(sorted(TARGETS)), st.integers(0, 10**6), st.floats(0, 9))
@pytest.mark.slow
def test_a_target_is_covered_iff_its_score_is_at_most_the_threshold(kind, seed, r):
    rng = np.random.default_rng(seed)
    scale = TargetScale.fit(TARGETS[kind](rng, 200))
    y = np.r_[TARGETS[kind](rng, 80), 3 * rng.normal(size=20)]
    sets = MixtureSets(scale, make_mixture(rng, 100), 0.1)
    scores = sets.score(y)
    assert np.isfinite(scores).all()
    for threshold in (r, scores[0], scores[-1]):
        (lower, upper), wider = sets.bounds(threshold), sets.bounds(threshold + 0.1)
        is_covered = (lower <= y) & (y <= upper)
        assert (
            is_covered[scores <= threshold].all()
            and not is_covered[scores > threshold + 1e-6].any()
        )
        assert (wider[0] <= lower + 1e-9).all() and (upper <= wider[1] + 1e-9).all()
        assert (lower <= sets.point).all() and (sets.point <= upper).all()


@pytest.mark.parametrize("kind", TARGETS)
def test_the_latent_scale_round_trips_each_target(kind, rng):
    y = TARGETS[kind](rng, 500)
    scale = TargetScale.fit(y)
    z, (low, high) = scale.latent(y), scale.compute_censoring_intervals(y, 0.1)
    np.testing.assert_allclose(scale.restore(z), y, atol=1e-9)
    np.testing.assert_allclose(scale.reflect().latent(-y), -z, atol=1e-9)
    assert (low < z).all() and (z < high).all()


def test_the_forests_statistics_exclude_in_bag_trees(rng):
    x = rng.normal(size=(60, 3))
    features = Features(Encoding.fit(x, np.ones(3), 0), x)
    forest, _ = fit_forest(features, x[:, 0], Folds.for_learners(np.arange(60), 0))
    values = forest.trees.predict_per_tree(features.ranks)
    in_bag = rng.random(values.shape) < 0.5
    actual = forest.predict(features, in_bag)
    values[in_bag] = np.nan
    np.testing.assert_allclose(actual.point, np.nanmean(values, axis=0))
    np.testing.assert_allclose(actual.dispersions[0], np.nanstd(values, axis=0), atol=1e-12)
    medians = np.nanquantile(values, 0.5, axis=0, method="higher")
    np.testing.assert_array_equal(actual.quantiles[1], medians)


@pytest.mark.parametrize("point_count", [5, 100])
def test_the_neighbours_statistics_equal_their_formulas(rng, point_count):
    x = rng.normal(size=(30, 4))
    features = Features(Encoding.fit(x, np.ones(4), 0), x)
    points, targets = rng.normal(size=(4, point_count)).astype("f4"), rng.normal(size=point_count)
    point_weights = rng.random(point_count)
    actual = Neighbours(np.eye(4), points, targets, 0.1, point_weights).predict(features)
    distances = cdist(features.top_features, points.T) + 0.1
    indices = distances.argsort()[:, : min(32, point_count // 2)]
    distances, z = np.take_along_axis(distances, indices, 1), targets[indices]
    weights = point_weights[indices] / distances**4
    mean = np.average(z, 1, weights)
    deviation = np.sqrt(np.average((z - mean[:, None]) ** 2, 1, weights))
    extremes = [reduce(z[:, :n], axis=1) for n in (4, 16) for reduce in (np.min, np.max)]
    np.testing.assert_allclose(
        [actual.point, *actual.quantiles, *actual.dispersions],
        [mean, z[:, 0], *extremes, deviation, *distances[:, [0, min(3, z.shape[1] - 1), -1]].T],
        atol=1e-5,
    )
