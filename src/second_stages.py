"""An example of a custom method: `auto`'s first stage, followed by a method that learns two bounds.

`conf/ablation` uses it to evaluate conformal training as the second stage.
"""

from dataclasses import dataclass, replace

import numpy as np

from evenband.arrays import Floats
from evenband.conformal.calibrator import Calibrator
from evenband.methods.auto.fitting.first_stage import fit_first_stage
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.predictor import FirstStage
from evenband.methods.auto.target import TargetScale
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Calibrated, Fit, Predictor, Setup
from evenband.training.replicas import Replicas
from evenband.training.settings import TrainingSettings

_TRAINING = TrainingSettings(max_epochs=200, patience=15, refit=False, learning_rate=3e-3)


@dataclass(frozen=True)
class BoundsOnTop:
    second: str = "q_ctr"

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        predictors: list[Predictor] = []
        for i, (y, seed) in enumerate(zip(data.y, data.seeds, strict=True)):
            scale, folds = TargetScale.fit(y), Folds.for_learners(np.arange(len(y)), seed)
            first = fit_first_stage(data.features(i), scale.latent(y), folds)
            errors = (scale.latent(y[folds.held.ravel()]) - first.blend) / first.stage.blend.error
            x = first.inputs[:, : first.n_plain]
            training, _ = Folds.cut(np.arange(len(x)), seed, 5).replicas(x, errors)
            fit = METHODS[self.second].fit(training, replace(setup, training=_TRAINING))
            ensemble = [predictor.calibrate(x, errors) for predictor in fit.predictors]
            predictors.append(_Bounds(scale, first.stage, ensemble, x.shape[1], setup.alpha))
        return Fit(predictors)


@dataclass(frozen=True)
class _Bounds:
    """The ensemble's mean bounds, calibrated additively on the latent scale."""

    scale: TargetScale
    first: FirstStage
    ensemble: list[Calibrated]
    width: int
    alpha: float
    calibrator: Calibrator | None = None

    def calibrate(self, x: Floats, y: Floats) -> "_Bounds":
        (lower, upper), z = self._predict_latent_bounds(x), self.scale.latent(y)
        return replace(self, calibrator=Calibrator.fit(np.maximum(lower - z, z - upper)))

    def interval(self, x: Floats, alpha: float) -> tuple[Floats, Floats]:
        assert self.calibrator is not None
        (lower, upper), r = self._predict_latent_bounds(x), self.calibrator.threshold(alpha)
        return self.scale.restore(lower - r) - 1e-12, self.scale.restore(upper + r) + 1e-12

    def _predict_latent_bounds(self, x: Floats) -> Floats:
        blend, inputs = self.first.predict(x)
        bounds = [
            predictor.interval(inputs[:, : self.width], self.alpha) for predictor in self.ensemble
        ]
        return blend + self.first.blend.error * np.mean(bounds, axis=0)
