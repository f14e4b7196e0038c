"""The losses of `auto`'s networks, with analytic gradients."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from evenband.arrays import Floats
from evenband.core.compiling import fast_kernel
from evenband.methods.auto.predictor import LOG_SCALE_RANGE

OUTPUT_GAIN = 0.3
"""The mixture's parameters are `start` + this × the outputs, so training starts near `start`."""


class _RowLoss(ABC):
    """A mean over rows, so that the validation loss does not depend on the batch size."""

    @abstractmethod
    def compute_gradient(self, outputs: Floats, y: Floats) -> tuple[Floats, Floats]: ...

    def compute_validation_loss(self, outputs: Floats, y: Floats, batch_size: int) -> Floats:
        return self.compute_gradient(outputs, y)[0]


@dataclass(frozen=True)
class Huber(_RowLoss):
    """The Huber loss of a single output: quadratic up to `delta`, and linear beyond.

    Each y is a row index into `targets` and `weights`.
    """

    targets: Floats
    weights: Floats
    delta: float

    def compute_gradient(self, outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
        return _compute_huber_gradient(outputs, y, self.targets, self.weights, self.delta)


@fast_kernel
def _compute_huber_gradient(
    outputs: Floats, y: Floats, targets: Floats, weights: Floats, delta: float
) -> tuple[Floats, Floats]:
    losses, gradient, row_count = np.zeros(len(y)), np.empty_like(outputs), y.shape[1]
    for replica in range(len(y)):
        for i in range(row_count):
            row = int(y[replica, i])
            error = outputs[replica, i, 0] - targets[row]
            slope = min(max(error / delta, -1.0), 1.0)
            losses[replica] += weights[row] * slope * (error - 0.5 * delta * slope) / row_count
            gradient[replica, i, 0] = weights[row] * slope / row_count
    return losses, gradient


@dataclass(frozen=True)
class CensoredLikelihood(_RowLoss):
    """−log P(low < Z < high) under a mixture of logistics. Each y is a row index into `cells`.

    `cells` has the columns low, high and weight, so that one likelihood serves continuous targets,
    counts and atoms. The parameters are the components' logits, then centres, then log scales.
    """

    cells: Floats
    start: Floats

    def compute_gradient(self, outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
        return _compute_censored_gradient(outputs, y, self.cells, self.start)


@fast_kernel
def _compute_censored_gradient(
    outputs: Floats, y: Floats, cells: Floats, start: Floats
) -> tuple[Floats, Floats]:
    """Return each replica's loss, and the gradient with respect to the outputs.

    A component's mass is σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)), which is accurate for a narrow
    cell. It is stored as factor × exp(exponent), to avoid underflow for a distant target.
    """
    row_count, component_count = y.shape[1], len(start) // 3
    losses, gradient = np.zeros(len(y)), np.empty_like(outputs)
    prior = np.empty(component_count)
    factor = np.empty(component_count)
    exponent = np.empty(component_count)
    centre_gradient, log_scale_gradient = np.empty(component_count), np.empty(component_count)
    for replica in range(len(y)):
        for i in range(row_count):
            row, output = int(y[replica, i]), outputs[replica, i]
            low, high, weight = cells[row, 0], cells[row, 1], cells[row, 2] / row_count
            max_logit = max_exponent = -np.inf
            for k in range(component_count):
                prior[k] = start[k] + OUTPUT_GAIN * output[k]
                centre = start[component_count + k] + OUTPUT_GAIN * output[component_count + k]
                log_scale = (
                    start[2 * component_count + k] + OUTPUT_GAIN * output[2 * component_count + k]
                )
                clipped = min(max(log_scale, LOG_SCALE_RANGE[0]), LOG_SCALE_RANGE[1])
                inverse_scale = math.exp(-clipped)
                a, b = (low - centre) * inverse_scale, (high - centre) * inverse_scale
                length = max(high - low, 1e-6) * inverse_scale
                width_factor = -math.expm1(-length)
                tail_a, tail_b = math.exp(-abs(a)), math.exp(-abs(b))
                below = (1 if a > 0 else tail_a) / (1 + tail_a)
                above = (1 if b < 0 else tail_b) / (1 + tail_b)
                factor[k] = width_factor / ((1 + tail_a) * (1 + tail_b))
                exponent[k] = prior[k] + min(b, 0.0) - max(a, 0.0)
                centre_gradient[k] = inverse_scale * (above - below)
                log_scale_gradient[k] = (
                    b * above - a * below + length * (1 - width_factor) / width_factor
                )
                if clipped != log_scale:
                    log_scale_gradient[k] = 0
                max_logit, max_exponent = max(max_logit, prior[k]), max(max_exponent, exponent[k])
            total_prior = total = 0.0
            for k in range(component_count):
                prior[k] = math.exp(prior[k] - max_logit)
                factor[k] *= math.exp(exponent[k] - max_exponent)
                total_prior += prior[k]
                total += factor[k]
            losses[replica] += weight * (max_logit - max_exponent + math.log(total_prior / total))
            gradient_scale = weight * OUTPUT_GAIN
            for k in range(component_count):
                # The floor keeps the gradients from being denormal in float32, which is slow.
                posterior = factor[k] / total + 1e-12
                gradient[replica, i, k] = gradient_scale * (prior[k] / total_prior - posterior)
                gradient[replica, i, component_count + k] = (
                    gradient_scale * posterior * centre_gradient[k]
                )
                gradient[replica, i, 2 * component_count + k] = (
                    gradient_scale * posterior * log_scale_gradient[k]
                )
    return losses, gradient
