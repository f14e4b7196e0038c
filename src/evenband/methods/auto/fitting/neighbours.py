"""Nearest neighbours, in a metric learned for predicting the target."""

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import fast_kernel
from evenband.core.randomness import create_generator
from evenband.methods.auto.features import Features, compute_whitening_matrix
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.learners import BasePrediction, Neighbours
from evenband.methods.auto.search import order_by_kd_tree, project
from evenband.training.kernels import apply_adam_step

_MAX_FEATURES, _MAX_POINTS, _MIN_METRIC_ROWS = 24, 25_000, 2500
_QUERY_COUNT, _MAX_CANDIDATES, _ROWS_PER_STEP, _MAX_STEPS = 192, 4096, 25, 120
_LEARNING_RATE = 0.12


def fit_neighbours(
    features: Features,
    z: Floats,
    importance: Floats,
    folds: Folds,
    learn_metric: bool,
) -> tuple[Neighbours, BasePrediction]:
    """Return the learner, and its holdout predictions, each of which excludes the row's group."""
    rows = create_generator(folds.seed, "neighbours").permutation(len(z))[:_MAX_POINTS]
    x = features.take(rows).top_features[:, :_MAX_FEATURES]
    weights = importance[:_MAX_FEATURES] ** 0.25
    metric = compute_whitening_matrix(x, 1e-3) * (weights / np.linalg.norm(weights))
    # On a small table, a learned metric would overfit.
    if learn_metric and len(z) >= _MIN_METRIC_ROWS:
        metric = metric @ _fit_metric_transform(x @ metric, z[rows], folds.groups[rows], folds.seed)
    metric = np.pad(metric, [(0, 0), (0, -len(metric) % 4)])
    points = project(x, metric).T
    order = order_by_kd_tree(points)
    points, rows = np.ascontiguousarray(points[:, order]), rows[order]
    distance_offset = 0.02 * float(np.sqrt(points.var(axis=1).sum())) + 1e-6
    point_weights = folds.weights[rows] if folds.is_weighted else None
    learner = Neighbours(metric, points, z[rows], distance_offset, point_weights)
    holdout_indices = folds.held.ravel()
    return learner, learner.predict(
        features.take(holdout_indices), (folds.groups[rows], folds.groups[holdout_indices])
    )


def _fit_metric_transform(x: Floats, z: Floats, groups: Ints, seed: int) -> Floats:
    """Return a linear map that reduces the soft-neighbour error, as in NCA."""
    generator, feature_count = create_generator(seed, "metric"), x.shape[1]
    x, z = x.astype(np.float32), z.astype(np.float32)
    # The first column has the features' log scales, and the rest is their mixing matrix.
    parameters = np.zeros((feature_count, feature_count + 1), np.float32)
    moments = np.zeros((2, parameters.size), np.float32)
    matrix = np.eye(feature_count, dtype=np.float32)
    learning_rates = np.linspace(
        _LEARNING_RATE, 0, min(len(z) // _ROWS_PER_STEP, _MAX_STEPS), endpoint=False
    )
    for step, learning_rate in enumerate(learning_rates, start=1):
        rows = generator.choice(len(z), min(_MAX_CANDIDATES, len(z)), replace=False)
        matrix_gradient = x[rows].T @ compute_soft_neighbours_gradient(
            x[rows] @ matrix, z[rows], groups[rows]
        )
        scale_gradient = (matrix_gradient * matrix).sum(axis=1)
        mixing_gradient = matrix_gradient * np.exp(parameters[:, :1]) / feature_count**0.5
        gradient = np.column_stack([scale_gradient, mixing_gradient])
        apply_adam_step(parameters.reshape(-1), gradient.ravel(), moments, step, learning_rate, 0.0)
        matrix = np.exp(parameters[:, :1]) * (
            np.eye(feature_count, dtype=x.dtype) + parameters[:, 1:] / feature_count**0.5
        )
    return matrix.astype(float)


def compute_soft_neighbours_gradient(points: Floats, z: Floats, groups: Ints) -> Floats:
    """Return the gradient, per point, of the Huber loss on the first `_QUERY_COUNT` points.

    A prediction is the mean target of other groups' points, weighted by (distance² + 0.001)⁻³.
    """
    queries, norms = points[:_QUERY_COUNT], (points**2).sum(axis=1)
    distance_gradient = queries @ points.T
    _convert_to_distance_gradients(distance_gradient, norms, z, groups)
    gradient = distance_gradient.sum(axis=0)[:, None] * points - distance_gradient.T @ queries
    gradient[:_QUERY_COUNT] += (
        distance_gradient.sum(axis=1)[:, None] * queries - distance_gradient @ points
    )
    return 2 * gradient


@fast_kernel
def _convert_to_distance_gradients(
    products: Floats, norms: Floats, z: Floats, groups: Ints
) -> None:
    """Overwrite `products` with the gradient of the loss with respect to each squared distance."""
    zero, floor = np.float32(0), np.float32(1e-3)
    for i in range(len(products)):
        row, total_weight, weighted_sum = products[i], zero, zero
        for j in range(len(row)):
            squared_distance = max(norms[i] + norms[j] - row[j] - row[j], zero)
            similarity = np.float32(groups[i] != groups[j]) / (squared_distance + floor)
            weight = similarity * similarity * similarity
            total_weight += weight
            weighted_sum += weight * z[j]
            row[j] = weight * similarity
        total_weight += np.float32(1e-12)
        prediction = weighted_sum / total_weight
        prediction_gradient = min(max((prediction - z[i]) / 0.3, -1.0), 1.0) / len(products)
        factor = np.float32(-3 * prediction_gradient / total_weight)
        for j in range(len(row)):
            row[j] *= factor * (z[j] - prediction)
