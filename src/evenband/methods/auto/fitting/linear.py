"""Ridge regression."""

import numpy as np

from evenband.arrays import Floats
from evenband.methods.auto.features import Features
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.learners import BasePrediction, Linear

_PENALTIES, _MAX_CELLS = np.logspace(-6, 4, 21), 2_000_000


def fit_linear(features: Features, z: Floats, folds: Folds) -> tuple[Linear, BasePrediction]:
    """Return the ridge regression, on asinh or clipped features, with the lower holdout error."""
    fits = [_fit_ridge(features, z, folds, use_asinh) for use_asinh in (True, False)]
    targets, weights = z[folds.held.ravel()], folds.holdout_weights
    return min(fits, key=lambda fit: weights @ np.square(fit[1].point - targets))


def _fit_ridge(
    features: Features, z: Floats, folds: Folds, use_asinh: bool
) -> tuple[Linear, BasePrediction]:
    """Return the mean of the folds' fits, at the penalty with the lowest holdout error."""
    paths, intercepts, predictions = [], [], []
    max_rows = max(_MAX_CELLS // features.raw.shape[1], 5000)
    for train_indices, holdout_indices in zip(folds.kept[:, :max_rows], folds.held, strict=True):
        x, x_holdout = (
            subset.asinh_scaled if use_asinh else subset.clipped
            for subset in map(features.take, (train_indices, holdout_indices))
        )
        y, weights = z[train_indices], folds.weights[train_indices]
        centre, mean = weights @ x / weights.sum(), weights @ y / weights.sum()
        root_weights, design = np.sqrt(weights), x - centre
        design *= root_weights[:, None]
        paths.append(_compute_ridge_path(design, root_weights * (y - mean)))
        intercepts.append(mean - centre @ paths[-1])
        predictions.append(x_holdout @ paths[-1] + intercepts[-1])
    path_predictions = np.vstack(predictions)
    squared_errors = (path_predictions - z[folds.held.ravel(), None]) ** 2
    best_index = (folds.holdout_weights @ squared_errors).argmin()
    intercept = float(np.mean(intercepts, axis=0)[best_index])
    learner = Linear(np.mean(paths, axis=0)[:, best_index], intercept, use_asinh)
    return learner, BasePrediction(path_predictions[:, best_index])


def _compute_ridge_path(x: Floats, z: Floats) -> Floats:
    """Return the coefficients (features, penalties), using the smaller Gram matrix."""
    is_wide = x.shape[1] > len(x)
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    projections = eigenvectors.T @ (z if is_wide else x.T @ z)
    solutions = eigenvectors @ (projections[:, None] / (eigenvalues.clip(0)[:, None] + _PENALTIES))
    return x.T @ solutions if is_wide else solutions
