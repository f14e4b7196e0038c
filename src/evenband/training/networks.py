"""Networks: features (rows, features) to outputs (rows, outputs)."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import pairwise

import torch
from torch import Tensor, nn

from evenband.arrays import Floats
from evenband.errors import EvenbandError

NetworkFactory = Callable[[int, int], nn.Module]
"""Builds a network from the number of features and the number of outputs."""


def build_mlp(
    n_features: int, n_outputs: int, hidden: Sequence[int], dropout: float
) -> nn.Sequential:
    """The thesis's network: ReLU and dropout, from orthogonal weights and zero biases."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([n_features, *hidden, n_outputs]):
        linear = nn.Linear(fan_in, fan_out)
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers[:-2])


class TwoParameter(nn.Module):
    """Colombo's example φ = A·σ(θ₁(1 − θ₂x²)), as g = log σ(…). x² is averaged over features."""

    def __init__(self, n_features: int, n_outputs: int) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.tensor([1.0, 0.0]))

    def forward(self, x: Tensor) -> Tensor:
        square = x.square().mean(-1, keepdim=True)
        return -nn.functional.softplus(-self.theta[0] * (1 - self.theta[1] * square))


class Zero(nn.Module):
    """The constant 0: the point prediction of another model's error."""

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 1)


def require_shape(network: nn.Module, n_features: int, n_outputs: int) -> None:
    """Raise unless the network returns `n_outputs` values for each row."""
    with torch.no_grad():
        shape = tuple(deepcopy(network).eval()(torch.zeros(5, n_features)).shape)
    if shape != (5, n_outputs):
        raise EvenbandError(
            f"The method needs {n_outputs} outputs for each row, but on 5 rows the network gave "
            f"the shape {shape}. Give its last layer n_outputs units."
        )


def predict(network: nn.Module, x: Floats) -> Tensor:
    """Return a trained network's outputs in float64, with shape (outputs, rows)."""
    with torch.no_grad():
        return network(torch.from_numpy(x)).T
