"""`auto`: six cross-fitted learners, a distribution around their blend, and one calibration."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from evenband.core import progress
from evenband.core.outliers import replace_outliers
from evenband.errors import EvenbandError
from evenband.methods.auto.fitting.first_stage import fit_first_stage
from evenband.methods.auto.fitting.folds import SMALL_TABLE_ROWS, Folds
from evenband.methods.auto.fitting.second_stage import fit_second_stage
from evenband.methods.auto.learners import ExternalEstimator
from evenband.methods.auto.predictor import AutoPredictor
from evenband.methods.auto.target import TargetLimits, TargetScale
from evenband.methods.interface import Abilities, Fit, Predictor, Setup
from evenband.training.history import History
from evenband.training.replicas import Replicas
from evenband.training.runtime import limit_to_one_thread

_OPTIONAL_LEARNERS = ("forest", "linear", "kernel", "network", "neighbours")
COMPONENTS = ("warp", "atoms", *_OPTIONAL_LEARNERS, "metric", "error_scale", "mixture")


@dataclass(frozen=True)
class Auto:
    """Predicts each row's distribution. It has no hyperparameters, and does not import torch.

    `without` lists components to omit in an ablation, such as "forest+linear".
    """

    abilities: ClassVar = Abilities(estimator="feature", training=False, device=False, weights=True)

    without: str = ""

    def __post_init__(self) -> None:
        if unknown := set(self.without.split("+")) - {"", *COMPONENTS}:
            raise EvenbandError(
                f"without names the unknown component {min(unknown)!r}; "
                f"expected any of {', '.join(COMPONENTS)}."
            )

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        predictors: list[Predictor] = []
        histories = []
        for i in range(len(data)):
            # The matrices are too small to benefit from BLAS threads.
            with progress.map_to_range(i / len(data), (i + 1) / len(data)), limit_to_one_thread():
                predictor, history = self._fit_replica(data, i, setup)
            predictors.append(predictor)
            histories.append(history)
        return Fit(predictors, History.from_ensembles(histories))

    def _fit_replica(
        self, data: Replicas, replica: int, setup: Setup
    ) -> tuple[AutoPredictor, History]:
        x = data.features(replica)
        y = replace_outliers(data.y[replica])
        scaling = data.scalings[replica]
        group_ids, seed = data.groups_of(replica), data.seeds[replica]
        groups = np.arange(len(y)) if group_ids is None else group_ids
        without = self.without.split("+")
        folds = Folds.for_learners(groups, seed, data.get_weights(replica))
        scale = TargetScale.fit(y, x, warp="warp" not in without, atoms="atoms" not in without)
        estimator = None
        if setup.last_feature_predicts:
            # Invert the feature's standardisation, and apply the target's.
            slope = scaling.x_scale[-1] / scaling.y_scale
            intercept = (scaling.x_centre[-1] - scaling.y_centre) / scaling.y_scale
            estimator = ExternalEstimator(slope, intercept, scale)
        with progress.map_to_range(0, 0.8):
            first_stage = fit_first_stage(x, scale.latent(y), folds, without, estimator)
        holdout_indices = folds.held.ravel()
        component_count = 1 if "mixture" in without else 3
        with progress.map_to_range(0.8, 1):
            networks, history = fit_second_stage(
                first_stage,
                scale,
                y[holdout_indices],
                folds.cut_holdout("second stage", 5),
                component_count,
            )
        limits = TargetLimits.fit(y, scale.restore(first_stage.blend))
        # On a small table, the networks' disagreement is mostly estimation noise.
        is_small = len(y) < SMALL_TABLE_ROWS
        predictor = AutoPredictor(scale, first_stage.stage, networks, setup.alpha, limits, is_small)
        return predictor, history
