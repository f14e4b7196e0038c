"""Methods that learn how a frozen predictor's errors vary with x."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from evenband.arrays import Floats
from evenband.conformal.families import Centred, Scaled
from evenband.conformal.monotone import Monotone, Multiplicative, Phi, require_valid
from evenband.conformal.thresholds import AllPairs, MeanOfOthers
from evenband.methods.interface import Abilities, Fit, Predictor, Setup
from evenband.methods.network_predictor import NetworkPredictor
from evenband.methods.residuals import fit_first_stage
from evenband.training.losses import width
from evenband.training.networks import NetworkFactory, predict
from evenband.training.objectives import Conformal, SquaredError
from evenband.training.replicas import Replicas

_MISSES_PER_BIN = 20


@dataclass(frozen=True)
class LocallyAdaptive:
    """Residuals over a scale g + γ, with g ≈ E|residual|. Thesis sections 2.1.3 and 2.2.

    g and `gamma` are in units of the mean absolute residual. With `max_bins` above 1 this is
    Mondrian: g is split into equal-count bins on the training rows, each with a separate threshold.
    """

    gamma: float = 0.1
    max_bins: int = 1
    predictor: NetworkFactory | None = None
    network: NetworkFactory | None = None

    abilities = Abilities(estimator="errors")

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        first_stage = fit_first_stage(data, setup, self.predictor)
        absolute_residuals = np.abs(first_stage.residuals.y)
        absolute_residuals /= absolute_residuals.mean(axis=1, keepdims=True).clip(
            np.finfo(float).tiny
        )
        scales, history = first_stage.fit_second_stage(
            setup.trainer(SquaredError(), 1, self.network),
            replace(first_stage.residuals, y=absolute_residuals),
        )
        bin_count = min(int(data.n_rows * setup.alpha / _MISSES_PER_BIN), self.max_bins)
        predictors: list[Predictor] = []
        for i, (centre, scale) in enumerate(zip(first_stage.predictors, scales, strict=True)):
            edges = None
            if bin_count > 1:
                edges = self._compute_bin_edges(
                    predict(scale, data.features(i))[0].numpy(), bin_count
                )
            predictors.append(NetworkPredictor((centre, scale), Scaled(self.gamma), edges))
        return Fit(predictors, history)

    @staticmethod
    def _compute_bin_edges(scales: Floats, bin_count: int) -> Floats:
        """Return bin edges between distinct scales, so that ties leave no bin undersized."""
        values, counts = np.unique(scales.round(9), return_counts=True)
        cumulative_counts, bin_size = counts.cumsum(), len(scales) // bin_count
        edges, assigned_count = [], 0
        last = np.searchsorted(cumulative_counts, len(scales) - bin_size / 2)
        while (i := np.searchsorted(cumulative_counts, assigned_count + bin_size)) < last:
            edges.append((values[i] + values[i + 1]) / 2)
            assigned_count = cumulative_counts[i]
        return np.array(edges)


@dataclass(frozen=True)
class Colombo:
    """A score φ(A, g(x)) trained to minimise the mean width over all levels. Colombo 2023.

    `network` gives the `n_outputs` values g. `learning_rate` overrides the shared rate for it.
    """

    phi: Phi = field(default_factory=Multiplicative)
    n_outputs: int = 1
    learning_rate: float | None = None
    predictor: NetworkFactory | None = None
    network: NetworkFactory | None = None

    abilities = Abilities(estimator="errors")

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        test_outputs = torch.randn(self.n_outputs, 64, generator=torch.Generator().manual_seed(0))
        require_valid(self.phi, test_outputs.double())
        first_stage = fit_first_stage(data, setup, self.predictor)
        if self.learning_rate is not None:
            training = setup.training.model_copy(update={"learning_rate": self.learning_rate})
            setup = replace(setup, training=training)
        networks, history = first_stage.fit_second_stage(
            setup.trainer(self.build_objective(setup.alpha), self.n_outputs, self.network),
            first_stage.residuals,
        )
        family = Centred(Monotone(self.phi))
        pairs = zip(first_stage.predictors, networks, strict=True)
        return Fit([NetworkPredictor(pair, family) for pair in pairs], history)

    def build_objective(self, alpha: float) -> Conformal:
        """Return the mean width over all levels, as an objective for the trainer."""
        if isinstance(self.phi, Multiplicative):
            # The link cancels in φ⁻¹(φ(A)), which leaves a width that is linear in the threshold.
            return Conformal(Monotone(Multiplicative()), MeanOfOthers(), width, alpha)
        return Conformal(Monotone(self.phi), AllPairs(), width, alpha)
