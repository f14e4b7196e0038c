"""Losses on calibrated bounds. Each gives one value per row, in the shape of y."""

from collections.abc import Callable

import torch
from torch import Tensor

from evenband.conformal.families import Bounds, Outputs

Loss = Callable[[Outputs, Bounds, Tensor, float], Tensor]
"""loss(outputs, (lower, upper), y, alpha)."""

_BETA_MARGIN = 1e-3


def width(outputs: Outputs, bounds: Bounds, y: Tensor, alpha: float) -> Tensor:
    """Thesis Definition 3.3.1, floored at 0: crossed bounds would make it unbounded below."""
    lower, upper = bounds
    return (upper - lower).relu()


def pinball(outputs: Outputs, bounds: Bounds, y: Tensor, alpha: float) -> Tensor:
    """The pinball losses of the bounds at α/2 and 1 − α/2, summed. Thesis Definition 3.4.1.

    The sum is α/2 times the interval score, which takes fewer operations.
    """
    lower, upper = bounds
    return torch.add((lower - y).relu() + (y - upper).relu(), upper - lower, alpha=alpha / 2)


def adaptive_interval_score(outputs: Outputs, bounds: Bounds, y: Tensor, alpha: float) -> Tensor:
    """Thesis Eq. 3.3. The third output sets β, which divides α between the two tails."""
    lower, upper = bounds
    beta = compute_beta_limit(alpha) * outputs[2].tanh()
    misses = (lower - y).relu() / (alpha - beta) + (y - upper).relu() / (alpha + beta)
    return torch.add(upper - lower, misses, alpha=2)


def compute_beta_limit(alpha: float) -> float:
    """Return the bound on |β|, which leaves each tail a positive share of α."""
    return max(alpha - _BETA_MARGIN, alpha / 2)


def compute_quantile_loss(prediction: Tensor, y: Tensor, level: Tensor) -> Tensor:
    """The pinball loss at any level. Thesis Eq. 2.6."""
    error = prediction - y
    # The loss is piecewise linear, so the slope can be detached.
    slope = error.detach().sign()
    return error * torch.add(0.5 - level, slope, alpha=0.5, out=slope)
