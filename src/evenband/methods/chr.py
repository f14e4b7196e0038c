"""Conformal Histogram Regression. Sesia and Romano 2021; thesis section 2.1.5."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from evenband.arrays import Ints
from evenband.conformal.histogram import Histogram
from evenband.core.randomness import create_generator
from evenband.methods.interface import Fit, Predictor, Setup
from evenband.methods.network_predictor import NetworkPredictor
from evenband.training.networks import NetworkFactory
from evenband.training.objectives import QuantileGrid
from evenband.training.replicas import Replicas


@dataclass(frozen=True)
class HistogramRegression:
    """A network predicts `quantiles` quantiles, which become a histogram of `bins` bins."""

    quantiles: int = 99
    bins: int = 1000
    network: NetworkFactory | None = None

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        networks, history = setup.trainer(QuantileGrid(), self.quantiles, self.network).fit(data)
        predictors: list[Predictor] = []
        for network, y, seed in zip(networks, data.y, data.seeds, strict=True):
            family = Histogram(float(y.min()), float(y.max()), setup.alpha, self.bins)
            predictors.append(NetworkPredictor((network, RowUniform(seed)), family))
        return Fit(predictors, history)


class RowUniform(nn.Module):
    """A uniform variate hashed from the row and the seed, and so independent of the batch."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed

    def forward(self, x: Tensor) -> Tensor:
        salts = create_generator(self.seed, "row hash").integers(
            2**64, size=x.shape[1], dtype=np.uint64
        )
        # Adding zero turns −0.0 into 0.0.
        bits = (x.numpy() + 0.0).view(np.uint64)
        hashes = _hash_bits(_hash_bits(bits ^ salts).sum(axis=1, keepdims=True))
        return torch.from_numpy((hashes >> 11) / 2**53)


def _hash_bits(bits: Ints) -> Ints:
    """Scramble the bits, with the SplitMix64 finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
