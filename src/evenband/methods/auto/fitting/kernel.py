"""Kernel ridge regression, with a Gaussian process's length scale for each feature."""

from functools import partial, reduce

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, lapack, solve_triangular
from scipy.optimize import minimize

from evenband.arrays import Bools, Floats
from evenband.core.compiling import fast_kernel
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator
from evenband.methods.auto.features import Features
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.learners import (
    BasePrediction,
    KernelRidge,
    compute_covariance,
    encode_kernel_inputs,
)

_solve_lower = partial(solve_triangular, lower=True, overwrite_b=True, check_finite=False)

_MAX_FEATURES, _MAX_ROWS, _ROW_BATCH_SIZE = 32, 10_000, 8192
# Thresholds for `_select_rank_features`. The interquartile range is in standard deviations.
_MIN_INTERQUARTILE_RANGE, _MIN_RANK_CORRELATION = 0.6, 0.9
_INITIAL_CENTRES, _MAX_CENTRES = 384, 1280
_TUNING_ROWS, _TUNING_STEPS = 400, 20


def fit_kernel(
    features: Features, z: Floats, importance: Floats, folds: Folds, baseline_error: float
) -> tuple[KernelRidge, BasePrediction]:
    """Fit ridge regression on Nyström features, at the penalty with the lowest holdout error.

    It is refitted with `_MAX_CENTRES` centres if its mean absolute error is below `baseline_error`.
    """
    rows = create_generator(folds.seed, "kernel").permutation(len(z))[:_MAX_ROWS]
    feature_count = min(len(importance), _MAX_FEATURES)
    sample = features.take(rows)
    is_ranked = _select_rank_features(sample, feature_count)
    x = encode_kernel_inputs(sample, is_ranked)
    mean = float(np.average(z[rows], weights=folds.weights[rows]))
    y = z[rows] - mean
    inverse_scales, roughness, noise = _tune_hyperparameters(
        x[:_TUNING_ROWS], y[:_TUNING_ROWS], importance[:feature_count]
    )
    points, holdout_targets = x * inverse_scales, z[folds.held.ravel(), None] - mean
    holdout_points = [
        encode_kernel_inputs(features.take(indices), is_ranked) * inverse_scales
        for indices in folds.held
    ]
    root_weights = np.sqrt(folds.weights[rows])
    weighted_y = root_weights * y
    # Rows that train the same folds form a block, whose Gram matrix is computed once.
    memberships = np.array([np.isin(rows, train_indices) for train_indices in folds.kept])
    _, first_rows, block_ids = np.unique(
        2 ** np.arange(len(folds)) @ memberships, return_index=True, return_inverse=True
    )
    blocks = [np.flatnonzero(block_ids == i) for i in range(len(first_rows))]

    def fit_ridge(max_centres: int, penalties: Floats) -> tuple[KernelRidge, Floats, float]:
        centres, factor = _select_centres(
            points[: max_centres * 3 // 2], max_centres, roughness, noise
        )
        grams, moments, fold_predictions = [], [], []
        for indices in blocks:
            design = _solve_lower(factor, compute_covariance(points[indices], centres, roughness).T)
            design *= root_weights[indices]
            grams.append(design @ design.T)
            moments.append(design @ weighted_y[indices])
        gram, moment = reduce(np.add, grams), np.sum(moments, axis=0)
        for is_member, fold_points in zip(memberships[:, first_rows], holdout_points, strict=True):
            fold_gram, fold_moment = gram, moment
            for i in np.flatnonzero(~is_member):
                fold_gram, fold_moment = fold_gram - grams[i], fold_moment - moments[i]
            path = _solve_weights(fold_gram, fold_moment, factor, penalties)
            for block in split_into_blocks(len(fold_points), _ROW_BATCH_SIZE):
                fold_predictions.append(
                    compute_covariance(fold_points[block], centres, roughness) @ path
                )
        path_predictions = np.vstack(fold_predictions)
        best_index = (folds.holdout_weights @ np.abs(path_predictions - holdout_targets)).argmin()
        weights = _solve_weights(gram, moment, factor, penalties[[best_index]])[:, 0]
        return (
            KernelRidge(is_ranked, inverse_scales, roughness, centres, weights, mean),
            path_predictions[:, best_index],
            penalties[best_index],
        )

    learner, predictions, penalty = fit_ridge(_INITIAL_CENTRES, noise * np.array([0.1, 1, 5]))
    if (
        len(learner.centres) == _INITIAL_CENTRES
        and np.abs(predictions - holdout_targets[:, 0]).mean() < baseline_error
    ):
        learner, predictions, _ = fit_ridge(_MAX_CENTRES, np.array([penalty]))
    return learner, BasePrediction(predictions + mean)


def _select_rank_features(features: Features, feature_count: int) -> Bools:
    """Return a mask of the top features to encode by rank.

    These have a narrow interquartile range, or correlate poorly with their ranks.
    """
    quartiles = np.quantile(
        features.raw[:, features.encoding.top_indices[:feature_count]], [0.25, 0.75], axis=0
    )
    asinh_values, ranks = (
        encode_kernel_inputs(features, np.full(feature_count, use_rank))
        for use_rank in (False, True)
    )
    cross_moment = ((asinh_values - asinh_values.mean(axis=0)) * ranks).mean(axis=0)
    is_skewed = cross_moment < _MIN_RANK_CORRELATION * asinh_values.std(axis=0) * ranks.std(axis=0)
    return is_skewed | (quartiles[1] - quartiles[0] < _MIN_INTERQUARTILE_RANGE)


def _select_centres(
    points: Floats, max_centres: int, roughness: float, noise: float
) -> tuple[Floats, Floats]:
    """Return the pivots of a pivoted Cholesky decomposition of the covariance, and its factor."""
    matrix = compute_covariance(points, points, roughness)
    factor, order, rank, _ = lapack.dpstrf(matrix.T, tol=max(0.01 * noise, 1e-11), lower=True)
    rank = min(max(rank, 1), max_centres)
    return points[order[:rank] - 1], np.asfortranarray(factor[:rank, :rank])


def _solve_weights(gram: Floats, moments: Floats, factor: Floats, penalties: Floats) -> Floats:
    """Return the centres' weights, with shape (centres, penalties)."""
    solutions = []
    for penalty in penalties:
        system = gram.copy()
        # The trace term exceeds the rounding errors, which could make the system indefinite.
        system.flat[:: len(gram) + 1] += penalty + 1e-14 * gram.trace()
        factors = cho_factor(system.T, lower=True, overwrite_a=True, check_finite=False)
        solutions.append(cho_solve(factors, moments, check_finite=False))
    return _solve_lower(factor, np.column_stack(solutions), trans="T")


def _tune_hyperparameters(x: Floats, y: Floats, importance: Floats) -> tuple[Floats, float, float]:
    """Return the MAP estimates of the inverse length scales, roughness and noise variance."""
    fractions = np.sqrt(importance) / np.sqrt(importance).sum()
    start = np.r_[np.log(0.5 * np.sqrt(fractions) + 1e-3), -4.0, -4.0]
    # Fewer rows get a tighter prior on the length scales, which are tuned on holdout rows too and
    # would bias the holdout error downwards.
    precision = np.r_[np.full(len(fractions), min(180 / len(y), 2)), 0.02, 0.02]

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        value, gradient = compute_marginal_likelihood(parameters, x, y)
        prior_gradient = precision * (parameters - start)
        value += prior_gradient @ (parameters - start) / 2
        return value / len(y), (gradient + prior_gradient) / len(y)

    limits = [(-9, 3)] * len(fractions) + [(-25, 3), (-23, 3)]
    options = {"maxfun": _TUNING_STEPS, "ftol": 1e-4}
    optimum = np.exp(minimize(compute_loss, start, jac=True, bounds=limits, options=options).x)
    return optimum[:-2], float(optimum[-2]), float(optimum[-1])


def compute_marginal_likelihood(parameters: Floats, x: Floats, y: Floats) -> tuple[float, Floats]:
    """Return a Gaussian process's negative log likelihood and its gradient.

    The amplitude is profiled out. `parameters` are the logs of each feature's inverse length scale,
    of the roughness and of the noise variance.
    """
    points, (roughness, noise), n = x * np.exp(parameters[:-2]), np.exp(parameters[-2:]), len(y)
    matrix = compute_covariance(points, points, roughness)
    matrix.flat[:: n + 1] += noise
    factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    solved = cho_solve((factor, True), y, check_finite=False)
    amplitude = y @ solved / n + 1e-30
    value = n / 2 * np.log(amplitude) + np.log(factor.diagonal()).sum()
    inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
    gradient = _compute_likelihood_gradient(
        inverse, solved / np.sqrt(amplitude), points.T.copy(), roughness, noise
    )
    return value, gradient


@fast_kernel
def _compute_likelihood_gradient(
    inverse: Floats, solved: Floats, points: Floats, roughness: float, noise: float
) -> Floats:
    """Return ½ tr((K⁻¹ − aaᵀ) ∂K), from the upper triangle of K⁻¹. `points` is transposed."""
    gradient, n = np.zeros(len(points) + 2), len(solved)
    for i in range(n):
        diagonal = (inverse[i, i] - solved[i] ** 2) / 2
        slopes, later_solved, entries = np.zeros(n - i - 1), solved[i + 1 :], inverse[i, i + 1 :]
        for j in range(len(points)):
            coordinates, value = points[j, i + 1 :], points[j, i]
            for k in range(len(slopes)):
                slopes[k] += (coordinates[k] - value) ** 2
        roughness_gradient = diagonal
        for k in range(len(slopes)):
            weight, distance = entries[k] - solved[i] * later_solved[k], np.sqrt(slopes[k])
            smooth_term, rough_term = 1 / np.sqrt(1 + slopes[k]), 1 / (1 + distance)
            roughness_gradient += weight * rough_term
            slopes[k] = -weight * (smooth_term**3 + roughness * rough_term**2 / (distance + 1e-12))
        for j in range(len(points)):
            coordinates, value, total = points[j, i + 1 :], points[j, i], 0.0
            for k in range(len(slopes)):
                total += slopes[k] * (coordinates[k] - value) ** 2
            gradient[j] += total
        gradient[-2] += roughness * roughness_gradient
        gradient[-1] += noise * diagonal
    return gradient
