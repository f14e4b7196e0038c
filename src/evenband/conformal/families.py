"""Families of nested intervals, indexed by a threshold r."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from evenband.arrays import Floats

Outputs = Sequence[Tensor] | Tensor
"""A model's outputs: `outputs[j]` is the j-th output, in the shape of y."""

Bounds = tuple[Tensor, Tensor]

# Exceeds the rounding error of computing a score and its bound.
_MARGIN = 16 * np.finfo(np.float64).eps


class Family(Protocol):
    """Nested intervals: score(outputs, y) ≤ r puts y in bounds(outputs, r), which grow with r."""

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        """Return the smallest threshold whose set contains y."""

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        """Return the lower and upper bounds. They cross where the set is empty."""


@dataclass(frozen=True)
class Additive:
    """[lo − r, hi + r], from outputs (lo, hi, ...). Romano et al. 2019; thesis Eq. 3.1."""

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        return torch.maximum(outputs[0] - y, y - outputs[1])

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        return outputs[0] - r, outputs[1] + r


@dataclass(frozen=True)
class Absolute:
    """f ± r, from outputs (f, ...). Thesis section 2.1.2."""

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        return (y - outputs[0]).abs()

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        return outputs[0] - r, outputs[0] + r


class _Normalised(ABC):
    """f ± r·σ(g), from outputs (f, g). Thesis Eq. 2.5."""

    @abstractmethod
    def scale(self, g: Tensor) -> Tensor:
        """Return σ, which is positive."""

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        return (y - outputs[0]).abs() / self.scale(outputs[1])

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        radius = r * self.scale(outputs[1])
        return outputs[0] - radius, outputs[0] + radius


@dataclass(frozen=True)
class Scaled(_Normalised):
    """σ = max(g, 0) + γ, where g estimates the absolute residual."""

    gamma: float = 0.1

    def scale(self, g: Tensor) -> Tensor:
        return g.relu() + self.gamma


@dataclass(frozen=True)
class LogScaled(_Normalised):
    """DOICR's σ = exp(g), with g limited to ±`limit` by tanh. Lei and Bellotti 2023.

    The width loss drives σ to zero on uncovered rows, which would overflow their scores.
    """

    limit: float = 5.0

    def scale(self, g: Tensor) -> Tensor:
        return (self.limit * (g / self.limit).tanh()).exp()


@dataclass(frozen=True)
class Centred:
    """A family of residuals, shifted by a frozen prediction. Outputs are (f, *inner outputs)."""

    inner: Family

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        return self.inner.score(outputs[1:], y - outputs[0])

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        lower, upper = self.inner.bounds(outputs[1:], r)
        return outputs[0] + lower, outputs[0] + upper


CENTRED = (Absolute, _Normalised, Centred)
"""The families whose first output is a point prediction."""


def compute_closed_interval(family: Family, outputs: Outputs, r: Floats) -> tuple[Floats, Floats]:
    """Return the family's sets at r, as closed intervals.

    They are rounded outwards, so that a row whose score equals r is inside. An empty set is
    reported as its midpoint, with zero width.
    """
    padded_r = torch.as_tensor(r * (1 + np.copysign(_MARGIN, r)))
    lower, upper = (bound.numpy() for bound in family.bounds(outputs, padded_r))
    width = np.nan_to_num(upper - lower, posinf=0).clip(0)
    lower, upper = lower - _MARGIN * (abs(lower) + width), upper + _MARGIN * (abs(upper) + width)
    if (is_empty := lower > upper).any():
        midpoints = (lower[is_empty] + upper[is_empty]) / 2
        # A midpoint's rounding varies with r, so empty sets would not nest. That at r = 0 is fixed.
        low, high = family.bounds(outputs, torch.zeros_like(padded_r))
        centres = ((low + high) / 2).numpy()[is_empty]
        lower[is_empty] = upper[is_empty] = np.where(
            np.isclose(midpoints, centres, rtol=1e-12, atol=1e-12), centres, midpoints
        )
    return lower, upper
