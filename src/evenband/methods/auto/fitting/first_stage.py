"""Cross-fitting and blending of the learners."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from evenband.arrays import Floats
from evenband.core import progress
from evenband.core.parallel import map_in_threads
from evenband.methods.auto.features import Encoding, Features
from evenband.methods.auto.fitting.boosting import compute_round_fraction, fit_boosted
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.fitting.forest import fit_forest
from evenband.methods.auto.fitting.kernel import fit_kernel
from evenband.methods.auto.fitting.linear import fit_linear
from evenband.methods.auto.fitting.neighbours import fit_neighbours
from evenband.methods.auto.fitting.network import fit_network
from evenband.methods.auto.learners import (
    BasePrediction,
    BoostedTrees,
    ExternalEstimator,
    Learner,
)
from evenband.methods.auto.predictor import Blend, FirstStage

# The weight, in rows, of the prior that shrinks the blend towards equal weights.
_SHRINKAGE_ROWS = 8
# The Huber threshold of the blend's loss, in mean absolute errors.
_HUBER_DELTA = 3.0
# A learner is retained if it has this fraction of the maximum weight, or reduces the residual
# variance of the log errors by this fraction.
_MIN_RELATIVE_WEIGHT, _MIN_VARIANCE_REDUCTION = 0.02, 0.003
_ROWS_PER_FEATURE = 150

FittedLearner = tuple[Learner, BasePrediction]
"""A learner, and its predictions for the holdout rows."""
_LEARNER_ORDER = ("boosting", "forest", "linear", "kernel", "neighbours", "network", "estimator")


@dataclass(frozen=True)
class CrossFit:
    """The first stage, with its out-of-fold blend and second-stage inputs."""

    stage: FirstStage
    blend: Floats
    inputs: Floats

    @property
    def n_plain(self) -> int:
        """The number of input columns before the ramps."""
        return self.inputs.shape[1] - len(self.stage.encoding.ramps.features)


def fit_first_stage(
    x: Floats,
    z: Floats,
    folds: Folds,
    without: Collection[str] = (),
    estimator: ExternalEstimator | None = None,
) -> CrossFit:
    """Fit the learners that `without` does not name, and blend them with the user's `estimator`."""
    holdout_indices = folds.held.ravel()
    encoding, fitted = _fit_learners(x, z, folds, without)
    holdout_features = Features(encoding, x[holdout_indices])
    if estimator is not None:
        fitted["estimator"] = estimator, estimator.predict(holdout_features)

    blend = _fit_blend(fitted, z[holdout_indices], folds.holdout_weights)
    selected = _prune_learners(fitted, blend, z[holdout_indices], holdout_features.ranks)
    if len(selected) < len(fitted):
        fitted, blend = selected, _fit_blend(selected, z[holdout_indices], folds.holdout_weights)
    centre, meta_features = blend.summarise([prediction for _, prediction in fitted.values()])
    error_scale = None
    if "error_scale" not in without:
        log_errors = _compute_log_errors(z[holdout_indices] - centre, blend)
        inputs = np.column_stack([meta_features, centre, holdout_features.ranks])
        error_scale, predictions = _fit_error_scale(inputs, log_errors, folds)
        meta_features = np.column_stack([meta_features, predictions])
    stage = FirstStage(
        encoding=encoding,
        learners={name: learner for name, (learner, _) in fitted.items()},
        blend=blend,
        error_scale=error_scale,
        meta_centre=meta_features.mean(axis=0),
        meta_spread=meta_features.std(axis=0) + 1e-3,
        n_ranks=len(holdout_indices) // _ROWS_PER_FEATURE,
        feature_range=np.stack([x.min(axis=0), x.max(axis=0)]),
    )
    return CrossFit(stage, centre, stage.build_inputs(holdout_features, centre, meta_features))


def _fit_learners(
    x: Floats, z: Floats, folds: Folds, without: Collection[str]
) -> tuple[Encoding, dict[str, FittedLearner]]:
    """Fit boosting, which ranks the features, and then the other learners in parallel."""
    row_count, holdout_indices = len(z), folds.held.ravel()
    leaf_count = int(np.clip(np.sqrt(row_count) / 3, 6, 127))
    min_leaf_rows = int(np.clip(row_count // 100, 3, 10))
    boosted, boosting_predictions, importance = fit_boosted(x, z, folds, leaf_count, min_leaf_rows)
    progress.report(0.3)
    encoding = Encoding.fit(x, importance, folds.seed)
    boosting_error = float(np.abs(boosting_predictions - z[holdout_indices]).mean())
    features, importance = Features(encoding, x), importance[encoding.top_indices]
    grouped_folds, learn_metric = folds.group_duplicates(x), "metric" not in without
    fit_functions: dict[str, Callable[[], FittedLearner]] = {
        "network": lambda: fit_network(
            features, z, folds, compute_round_fraction(boosted, row_count)
        ),
        "kernel": lambda: fit_kernel(features, z, importance, folds, boosting_error),
        "neighbours": lambda: fit_neighbours(features, z, importance, grouped_folds, learn_metric),
        "forest": lambda: fit_forest(features, z, grouped_folds),
        "linear": lambda: fit_linear(features, z, folds),
    }
    names = [name for name in fit_functions if name not in without]
    with progress.map_to_range(0.3, 0.8):
        fitted = dict(
            zip(names, map_in_threads(lambda name: fit_functions[name](), names), strict=True)
        )
    progress.report(0.9)
    fitted["boosting"] = boosted, BasePrediction(boosting_predictions)
    return encoding, {name: fitted[name] for name in _LEARNER_ORDER if name in fitted}


def _prune_learners(
    fitted: dict[str, FittedLearner], blend: Blend, z: Floats, ranks: Floats
) -> dict[str, FittedLearner]:
    """Return the learners that have weight, or whose dispersions help to predict the error."""
    centre, _ = blend.summarise([prediction for _, prediction in fitted.values()])
    log_errors = _compute_log_errors(z - centre, blend)

    def compute_residual_variance(names: Collection[str]) -> float:
        """Return the residual variance of a linear fit of the log errors to these learners."""
        partial_blend = replace(blend, weights=blend.weights[[name in names for name in fitted]])
        _, meta_features = partial_blend.summarise(
            [fitted[name][1] for name in fitted if name in names]
        )
        x = np.column_stack([meta_features, centre, ranks, np.ones(len(z))])
        residuals = log_errors - x @ np.linalg.lstsq(x.T @ x, x.T @ log_errors)[0]
        return float(residuals @ residuals / max(len(z) - x.shape[1], 1))

    selected = list(fitted)
    for name, weight in zip(fitted, blend.weights, strict=True):
        if weight < _MIN_RELATIVE_WEIGHT * blend.weights.max():
            remaining = [other for other in selected if other != name]
            if not fitted[name][1].dispersions or (
                compute_residual_variance(remaining)
                < (1 + _MIN_VARIANCE_REDUCTION) * compute_residual_variance(selected)
            ):
                selected = remaining
    return {name: fitted[name] for name in selected}


def _compute_log_errors(errors: Floats, blend: Blend) -> Floats:
    return np.log(np.abs(errors) / blend.error + 0.3)


def _fit_error_scale(
    x: Floats, log_errors: Floats, learner_folds: Folds
) -> tuple[BoostedTrees, Floats]:
    """Fit trees to the log errors, to capture small regions that a network would smooth over."""
    folds = learner_folds.cut_holdout("error scale", 4)
    error_scale, predictions, _ = fit_boosted(x, log_errors, folds, leaf_count=12, min_leaf_rows=30)
    all_predictions = np.full(len(log_errors), predictions.mean())
    all_predictions[folds.held.ravel()] = predictions
    return error_scale, all_predictions


def _fit_blend(fitted: Mapping[str, FittedLearner], z: Floats, row_weights: Floats) -> Blend:
    """Return the non-negative weights that minimise the Huber loss, by reweighted least squares."""
    points = np.column_stack([prediction.point for _, prediction in fitted.values()])
    errors, learner_count = np.abs(points - z[:, None]), len(fitted)
    residuals = errors[:, errors.mean(axis=0).argmin()]
    for _ in range(3):
        delta = _HUBER_DELTA * residuals.mean() + 1e-12
        root_weights = np.sqrt(row_weights * delta / residuals.clip(delta))
        shrinkage = np.sqrt(_SHRINKAGE_ROWS * np.mean((root_weights * residuals) ** 2))
        design = np.vstack([root_weights[:, None] * points, shrinkage * np.eye(learner_count)])
        weights, _ = nnls(
            design, np.r_[root_weights * z, np.full(learner_count, shrinkage / learner_count)]
        )
        residuals = np.abs(z - points @ weights)
    return Blend(weights, max(float(residuals.mean()), 1e-7))
