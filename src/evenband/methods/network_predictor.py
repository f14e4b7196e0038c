"""The predictor of every network method: trained networks, and a family of intervals."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from evenband.arrays import Floats
from evenband.conformal.families import CENTRED, Absolute, Family, Scaled, compute_closed_interval
from evenband.conformal.sets import ScoredPredictor, Sets
from evenband.training.networks import predict


@dataclass(frozen=True)
class NetworkPredictor(ScoredPredictor):
    """Passes the networks' concatenated outputs to `family`.

    With `bin_edges`, each bin of the last output is calibrated separately.
    """

    networks: tuple[nn.Module, ...]
    family: Family
    bin_edges: Floats | None = None

    @property
    def has_distribution(self) -> bool:
        """Whether the family has a location and a scale, which with residuals give a CDF."""
        return isinstance(self.family, Absolute | Scaled)

    def sets(self, x: Floats) -> Sets:
        outputs = torch.cat([predict(network, x) for network in self.networks])
        return _FamilySets(self.family, outputs, self.bin_edges)


class _FamilySets(Sets):
    def __init__(self, family: Family, outputs: Tensor, edges: Floats | None) -> None:
        self._family, self._outputs = family, outputs
        if isinstance(family, CENTRED):
            self.point = outputs[0].numpy()
        if edges is not None:
            self.bins = np.searchsorted(edges, outputs[-1].numpy())

    def score(self, y: Floats) -> Floats:
        return self._family.score(self._outputs, torch.tensor(y)).numpy()

    def bounds(self, r: Floats) -> tuple[Floats, Floats]:
        return compute_closed_interval(self._family, self._outputs, r)
