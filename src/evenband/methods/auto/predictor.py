"""A fitted `auto`: base predictions, then a distribution for each row, then calibrated sets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenband.arrays import Floats
from evenband.conformal.sets import ScoredPredictor
from evenband.methods.auto.features import Encoding, Features
from evenband.methods.auto.learners import (
    BasePrediction,
    BoostedTrees,
    DenseEnsemble,
    Learner,
)
from evenband.methods.auto.mixture import Mixture
from evenband.methods.auto.sets import MixtureSets
from evenband.methods.auto.target import TargetLimits, TargetScale

LOG_SCALE_RANGE = (-7.0, 4.0)
# The other learners are constant, or nearly so, outside the training range.
_EXTRAPOLATING_LEARNERS = ("linear", "kernel", "estimator")
# Trees have all their thresholds inside the training range.
_CONSTANT_LEARNERS = ("boosting", "forest")


@dataclass(frozen=True)
class Blend:
    """The learners' weights, and the out-of-fold mean absolute `error` of their weighted mean."""

    weights: Floats
    error: float

    def summarise(self, predictions: Sequence[BasePrediction]) -> tuple[Floats, Floats]:
        """Return the blend, and meta-features: the base predictions' offsets and dispersions."""
        points = np.column_stack([prediction.point for prediction in predictions])
        blend = points @ self.weights
        quantiles = [quantile for prediction in predictions for quantile in prediction.quantiles]
        dispersions = [
            dispersion for prediction in predictions for dispersion in prediction.dispersions
        ]
        offsets = (np.column_stack([points, *quantiles]) - blend[:, None]) / self.error
        scales = np.column_stack([points.std(axis=1), *dispersions]) + 0.1 * self.error
        return blend, np.column_stack([np.arcsinh(offsets), np.log(scales)])


@dataclass(frozen=True)
class FirstStage:
    """The learners, their blend, and `error_scale`, which predicts the log size of its error.

    The second stage reads the meta-features and the error scale, standardised by `meta_centre` and
    `meta_spread`, then the blend, the ranks of `n_ranks` features, and the ramps.
    `feature_range` (2, features) is the training minimum and maximum. A model that was calibrated
    without the trend correction has None.
    """

    encoding: Encoding
    learners: dict[str, Learner]
    blend: Blend
    error_scale: BoostedTrees | None
    meta_centre: Floats
    meta_spread: Floats
    n_ranks: int
    feature_range: Floats | None = None

    def predict(self, x: Floats) -> tuple[Floats, Floats]:
        """Return the blend, and the second stage's inputs."""
        features = Features(self.encoding, x)
        predictions = [learner.predict(features) for learner in self.learners.values()]
        blend, meta_features = self.blend.summarise(predictions)
        if self.error_scale is not None:
            error_scale = self.error_scale.predict_mean(
                np.column_stack([meta_features, blend, features.ranks])
            )
            meta_features = np.column_stack([meta_features, error_scale])
        inputs = self.build_inputs(features, blend, meta_features)
        return blend + self._compute_trend_correction(x, predictions), inputs

    def _compute_trend_correction(self, x: Floats, predictions: Sequence[BasePrediction]) -> Floats:
        """Return Σ wᵢ(δᵢ − Σ wⱼδⱼ), with i over the extrapolating learners and j over all.

        δ is a learner's change from the nearest point of `feature_range` to x, so it is 0 inside.
        Outside, constant learners would cut the blend's slope by their share s of the weight. The
        correction reduces that loss to s², so a trend with little weight is barely amplified.
        """
        correction = np.zeros(len(x))
        if self.feature_range is None:
            return correction
        clipped = x.clip(*self.feature_range)
        if len(rows := np.flatnonzero((clipped != x).any(axis=1))):
            boundary = Features(self.encoding, clipped[rows])
            weights, changes = self.blend.weights, np.zeros((len(predictions), len(rows)))
            for i, (name, learner) in enumerate(self.learners.items()):
                if weights[i] and name not in _CONSTANT_LEARNERS:
                    changes[i] = predictions[i].point[rows] - learner.predict(boundary).point
            extrapolates = [name in _EXTRAPOLATING_LEARNERS for name in self.learners]
            correction[rows] = (weights * extrapolates) @ (changes - weights @ changes)
        return correction

    def build_inputs(self, features: Features, blend: Floats, meta_features: Floats) -> Floats:
        """Return the second stage's inputs."""
        standardised = (meta_features - self.meta_centre) / self.meta_spread
        columns = [standardised, blend, features.ranks[:, : self.n_ranks], features.ramps / 2]
        return np.column_stack(columns).clip(-5, 5)


@dataclass(frozen=True)
class AutoPredictor(ScoredPredictor):
    """A fitted `auto`, before calibration.

    Each of `networks` gives a mixture's logits, centres and log scales, in units of the blend's
    error. With `averages_parameters`, their means form one mixture. Otherwise all the networks'
    components do, so their disagreement widens it.
    """

    target_scale: TargetScale
    first_stage: FirstStage
    networks: DenseEnsemble
    alpha: float
    limits: TargetLimits | None = None
    averages_parameters: bool = False

    rows_at_once = 1024

    @property
    def has_distribution(self) -> bool:
        return True

    def sets(self, x: Floats) -> MixtureSets:
        blend, inputs = self.first_stage.predict(x)
        outputs = self.networks.predict(inputs)
        if self.averages_parameters:
            outputs = outputs.mean(axis=0, keepdims=True)
        logits, centres, log_scales = np.split(outputs, 3, axis=-1)
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True) * len(weights)
        error = self.first_stage.blend.error
        parameters = (
            weights,
            blend[:, None] + error * centres,
            error * np.exp(log_scales.clip(*LOG_SCALE_RANGE)),
        )
        mixture = Mixture(*(np.concatenate(parameter, axis=1) for parameter in parameters))
        scale = self.target_scale
        if self.limits is not None:
            scale = self.limits.apply(scale, scale.restore(blend))
        return MixtureSets(scale, mixture, self.alpha)
