"""Training objectives. Outputs have shape (..., rows, outputs), and y (..., rows)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import NoneType
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from evenband.arrays import Floats
from evenband.conformal.families import Additive, Family, LogScaled
from evenband.conformal.rank import compute_rank
from evenband.conformal.thresholds import (
    ALL_ROWS,
    LeaveOneOut,
    SplitBatch,
    ThresholdRule,
)
from evenband.errors import EvenbandError
from evenband.training.gradients import (
    BoundsLoss,
    compute_bounds_gradient,
    compute_quantile_grid_gradient,
    compute_squared_error_gradient,
)
from evenband.training.losses import (
    Loss,
    adaptive_interval_score,
    compute_beta_limit,
    compute_quantile_loss,
    pinball,
    width,
)

Array = TypeVar("Array", Tensor, Floats)
GradientKernel = Callable[[Floats, Floats], tuple[Floats, Floats]]
"""kernel(outputs, y) returns each replica's mean loss, and its gradient."""


class Objective(ABC):
    """A loss written in torch. Autograd makes it `Differentiable`, unless it has a kernel.

    A built-in objective's kernel does not apply to its subclasses, which may change the loss.
    `row_constants` has values for each row of `Replicas.x`, which are appended to its outputs.
    """

    row_constants: Floats | None = None

    @abstractmethod
    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the mean loss of each mini-batch, with shape (...)."""

    def min_rows(self) -> int:
        """Return the minimum mini-batch size."""
        return 1

    def get_kernel(self) -> GradientKernel | None:
        """Return a function that gives the same losses and gradient as autograd, or None."""
        return None

    def validate(self, outputs: Tensor, y: Tensor, batch_size: int) -> Tensor:
        """Return each replica's validation loss, on batches of `batch_size`.

        An objective that selects the epoch by another criterion returns the loss and that
        criterion, with shape (2, replicas).
        """
        return _average_over_batches(self, outputs, y, batch_size, self.min_rows())

    def compute_gradient(self, outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
        if kernel := self.get_kernel():
            return kernel(outputs, y)
        leaf = torch.from_numpy(outputs).requires_grad_()
        losses = self(leaf, torch.from_numpy(y))
        (gradient,) = torch.autograd.grad(losses.sum(), leaf)
        return losses.detach().numpy(), gradient.numpy()

    def compute_validation_loss(self, outputs: Floats, y: Floats, batch_size: int) -> Floats:
        if type(self).validate is Objective.validate and (kernel := self.get_kernel()):

            def compute_losses(outputs: Floats, y: Floats) -> Floats:
                return kernel(np.ascontiguousarray(outputs), np.ascontiguousarray(y))[0]

            return _average_over_batches(compute_losses, outputs, y, batch_size, self.min_rows())
        with torch.no_grad():
            return self.validate(torch.from_numpy(outputs), torch.from_numpy(y), batch_size).numpy()


def _average_over_batches(
    compute_losses: Callable[[Array, Array], Array],
    outputs: Array,
    y: Array,
    batch_size: int,
    min_rows: int,
) -> Array:
    """Return each replica's mean loss per row. A last batch of fewer than `min_rows` is dropped."""
    remainder = y.shape[1] % batch_size
    end = y.shape[1] - remainder
    if not end:
        return compute_losses(outputs, y)
    losses = compute_losses(
        outputs[:, :end].reshape(-1, batch_size, outputs.shape[2]),
        y[:, :end].reshape(-1, batch_size),
    )
    mean = losses.reshape(len(y), -1).mean(1)
    if remainder < min_rows:
        return mean
    return (mean * end + compute_losses(outputs[:, end:], y[:, end:]) * remainder) / y.shape[1]


@dataclass(frozen=True)
class Conformal(Objective):
    """Conformal training: the loss of bounds calibrated on the batch. Thesis Algorithm 2.

    Without a rule, the loss falls on the bounds at r = 0, as in ordinary training.
    """

    family: Family
    rule: ThresholdRule | None
    loss: Loss
    alpha: float
    crossing_penalty: float = 0.0

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        raw = columns = outputs.unbind(-1)
        r = y.new_zeros(())
        if self.rule is not None:
            r, rows = self.rule(self.family.score(columns, y), self.alpha)
            if rows != ALL_ROWS:
                columns, y = outputs[..., rows, :].unbind(-1), y[..., rows]
        bounds = self.family.bounds(columns, r)
        losses = self.loss(columns, bounds, y, self.alpha)
        if losses.shape[-y.ndim :] != y.shape:
            raise EvenbandError(
                f"The loss has shape {tuple(losses.shape)}, but y has {tuple(y.shape)}. Return "
                "one value for each row, without averaging."
            )
        loss = losses.mean(-1) if losses.ndim == y.ndim else losses.mean((0, -1))
        if self.crossing_penalty:
            crossing = (raw[0] - raw[1]).relu().sum(-1)
            loss = loss.add(crossing, alpha=self.crossing_penalty / outputs.shape[-2])
        return loss

    def min_rows(self) -> int:
        return 1 if self.rule is None else self.rule.min_rows(self.alpha)

    def get_kernel(self) -> GradientKernel | None:
        has_kernel = (
            type(self) is Conformal
            and type(self.family) in (Additive, LogScaled)
            and type(self.rule) in (NoneType, LeaveOneOut, SplitBatch)
            and self.loss in (pinball, width, adaptive_interval_score)
        )
        return self._compute_bounds_gradient if has_kernel else None

    def _compute_bounds_gradient(self, outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
        return compute_bounds_gradient(outputs, y, _describe_bounds_loss(self, y.shape[1]))


@lru_cache(maxsize=64)
def _describe_bounds_loss(objective: Conformal, row_count: int) -> BoundsLoss:
    """Return the kernel's parameters for a batch of `row_count` rows."""
    alpha, family, rule = float(objective.alpha), objective.family, objective.rule
    parameters: dict[Loss, tuple[float, float, float]] = {
        width: (1.0, 0.0, 0.0),
        pinball: (alpha / 2, alpha, 0.0),
        adaptive_interval_score: (1.0, 2.0, compute_beta_limit(alpha)),
    }
    width_weight, miss_weight, beta_limit = parameters[objective.loss]
    calibration_count = row_count // 2 if isinstance(rule, SplitBatch) else 0
    return BoundsLoss(
        alpha,
        width_weight,
        miss_weight,
        beta_limit,
        float(family.limit) if isinstance(family, LogScaled) else 0.0,
        0 if rule is None else compute_rank(calibration_count or row_count - 1, objective.alpha),
        calibration_count,
        float(objective.crossing_penalty),
    )


@dataclass(frozen=True)
class SquaredError(Objective):
    """The mean squared error of the first output."""

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.squeeze(-1) - y).square().mean(-1)

    def get_kernel(self) -> GradientKernel | None:
        return compute_squared_error_gradient if type(self) is SquaredError else None


@dataclass(frozen=True)
class QuantileGrid(Objective):
    """The mean pinball loss of n outputs at the levels 1/(n + 1), ..., n/(n + 1)."""

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        rows, n = outputs.shape[-2:]
        levels = torch.arange(1, n + 1, dtype=y.dtype, device=y.device) / (n + 1)
        return compute_quantile_loss(outputs, y.unsqueeze(-1), levels).sum((-2, -1)) / (rows * n)

    def get_kernel(self) -> GradientKernel | None:
        return compute_quantile_grid_gradient if type(self) is QuantileGrid else None


@dataclass(frozen=True)
class NarrowestCovering(Objective):
    """CQR as its authors' code trains it, on the quantiles at α and 1 − α.

    It picks the epoch with the narrowest validation interval among those that cover 1 − 2α.
    """

    alpha: float

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self._build_objective()(outputs, y)

    def get_kernel(self) -> GradientKernel | None:
        return self._build_objective().get_kernel() if type(self) is NarrowestCovering else None

    def validate(self, outputs: Tensor, y: Tensor, batch_size: int) -> Tensor:
        lower, upper = outputs.unbind(-1)
        coverage = ((lower <= y) & (y <= upper)).double().mean(-1)
        covers = coverage >= 1 - 2 * self.alpha - 1e-12
        criterion = (upper - lower).abs().mean(-1).masked_fill(~covers, torch.inf)
        return torch.stack([super().validate(outputs, y, batch_size), criterion])

    def _build_objective(self) -> Conformal:
        return Conformal(Additive(), None, pinball, min(2 * self.alpha, 1))
