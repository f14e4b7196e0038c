"""Analytic gradients of the built-in objectives, which spare each step the cost of autograd.

Each function takes float32 outputs (replicas, rows, outputs) and y (replicas, rows). It returns
each replica's mean loss, and its gradient in the shape of the outputs.
"""

from typing import NamedTuple

import numpy as np

from evenband.arrays import Floats
from evenband.core.compiling import fast_kernel
from evenband.errors import EvenbandError


class BoundsLoss(NamedTuple):
    """A loss on the bounds [a − r·σ, b + r·σ], and the rule that gives the threshold r.

    A row's loss is `width_weight` × width + `miss_weight` × (below / (α − β) + above / (α + β)),
    where below and above are the distances by which y misses the bounds.

    Attributes
    ----------
    miss_weight : if 0, the width is floored at 0.
    beta_limit : β is this × tanh(third output). If 0, there need be no third output.
    log_scale_limit : if 0, (a, b) are the first two outputs and σ = 1, as in `Additive`.
        Otherwise a = b is the first output, and the second gives σ, as in `LogScaled`.
    rank : r is the score of this rank, counted from 1. If 0, r = 0.
    calibration_count : this many leading rows give r, and the others the loss. If 0, each row is
        calibrated on all the others.
    """

    alpha: float
    width_weight: float
    miss_weight: float
    beta_limit: float = 0.0
    log_scale_limit: float = 0.0
    rank: int = 0
    calibration_count: int = 0
    crossing_penalty: float = 0.0


def compute_bounds_gradient(outputs: Floats, y: Floats, loss: BoundsLoss) -> tuple[Floats, Floats]:
    """Return the losses and their gradient, which flows through the threshold too."""
    # The kernel checks no bounds.
    if outputs.shape[2] < (output_count := 3 if loss.beta_limit else 2):
        raise EvenbandError(
            f"This loss and family need n_outputs >= {output_count}; got {outputs.shape[2]}."
        )
    # NumPy's vectorised tanh, exp and sort are several times as fast as numba's.
    # `y` stands in for each array that the kernel will not read.
    beta_tanh = np.tanh(outputs[..., 2]) if loss.beta_limit else y
    scale_tanh = scale = scores = sorted_scores = y
    if loss.log_scale_limit:
        scale_tanh = np.tanh(outputs[..., 1] / loss.log_scale_limit)
        scale = np.exp(loss.log_scale_limit * scale_tanh)
        scores = np.abs(y - outputs[..., 0]) / scale
    elif loss.rank:
        scores = np.maximum(outputs[..., 0] - y, y - outputs[..., 1])
    if loss.rank:
        sorted_scores = scores[:, : loss.calibration_count or None].copy()
        sorted_scores.sort()
    losses, gradient = np.empty(len(y)), np.zeros(outputs.shape, outputs.dtype)
    _backpropagate_bounds(
        outputs, y, beta_tanh, scale_tanh, scale, scores, sorted_scores, losses, gradient, *loss
    )
    return losses, gradient


@fast_kernel
def _backpropagate_bounds(
    outputs: Floats,
    y: Floats,
    beta_tanh: Floats,
    scale_tanh: Floats,
    scale: Floats,
    scores: Floats,
    sorted_scores: Floats,
    losses: Floats,
    gradient: Floats,
    alpha: float,
    width_weight: float,
    miss_weight: float,
    beta_limit: float,
    log_scale_limit: float,
    rank: int,
    calibration_count: int,
    crossing_penalty: float,
) -> None:
    """Fill `losses`, and add to `gradient`. The scalars are the fields of `BoundsLoss`."""
    row_count, upper_column = y.shape[1], 0 if log_scale_limit else 1
    row_weight = 1 / (row_count - calibration_count)
    width_weight, miss_weight = width_weight * row_weight, miss_weight * row_weight
    crossing_weight = crossing_penalty / row_count
    for replica in range(len(y)):
        # In leave-one-out calibration, rows up to `rank` get the next score as their threshold.
        r = next_r = total = r_gradient = next_r_gradient = 0.0
        if rank:
            r = sorted_scores[replica, rank - 1]
            next_r = r if calibration_count else sorted_scores[replica, rank]
        for i in range(calibration_count, row_count):
            uses_next = scores[replica, i] <= r
            sigma = scale[replica, i] if log_scale_limit else 1.0
            radius = (next_r if uses_next else r) * sigma
            below = outputs[replica, i, 0] - y[replica, i] - radius
            above = y[replica, i] - outputs[replica, i, upper_column] - radius
            slope = width_weight if miss_weight or below + above < 0 else 0.0
            below_gradient = above_gradient = -slope
            if below > 0 or above > 0:
                beta = beta_limit * beta_tanh[replica, i] if beta_limit else 0.0
                below_weight = miss_weight / (alpha - beta) if below > 0 else 0.0
                above_weight = miss_weight / (alpha + beta) if above > 0 else 0.0
                below_gradient += below_weight
                above_gradient += above_weight
                if beta_limit:
                    gradient[replica, i, 2] = (beta_limit - beta * beta_tanh[replica, i]) * (
                        below_weight * below / (alpha - beta)
                        - above_weight * above / (alpha + beta)
                    )
            # Given β, the loss is piecewise linear, so it equals its slopes times the distances.
            total += below_gradient * below + above_gradient * above
            gradient[replica, i, 0] += below_gradient
            gradient[replica, i, upper_column] -= above_gradient
            radius_gradient = -below_gradient - above_gradient
            if log_scale_limit:
                tanh = scale_tanh[replica, i]
                gradient[replica, i, 1] += radius_gradient * radius * (1 - tanh * tanh)
            next_r_gradient += radius_gradient * sigma * uses_next
            r_gradient += radius_gradient * sigma * (not uses_next)

        # Each threshold's gradient goes to the first row that has it as its score.
        for i in range((calibration_count or row_count) if rank else 0):
            score, score_gradient = scores[replica, i], 0.0
            if score != r and score != next_r:
                continue
            if score == r:
                score_gradient, r_gradient = r_gradient, 0.0
            if score == next_r:
                score_gradient, next_r_gradient = score_gradient + next_r_gradient, 0.0
            sigma, target = scale[replica, i] if log_scale_limit else 1.0, y[replica, i]
            if outputs[replica, i, 0] - target > target - outputs[replica, i, upper_column]:
                gradient[replica, i, 0] += score_gradient / sigma
            else:
                gradient[replica, i, upper_column] -= score_gradient / sigma
            if log_scale_limit:
                tanh = scale_tanh[replica, i]
                gradient[replica, i, 1] -= score_gradient * score * (1 - tanh * tanh)

        for i in range(row_count if crossing_weight else 0):
            crossing = outputs[replica, i, 0] - outputs[replica, i, 1]
            if crossing > 0:
                total += crossing_weight * crossing
                gradient[replica, i, 0] += crossing_weight
                gradient[replica, i, 1] -= crossing_weight
        losses[replica] = total


def compute_squared_error_gradient(outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the mean squared errors of the only output, and their gradient."""
    errors, row_count = outputs.squeeze(-1) - y, y.shape[1]
    return np.einsum("ij,ij->i", errors, errors) / row_count, errors[..., None] * (2 / row_count)


def compute_quantile_grid_gradient(outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Return the pinball losses of n outputs at the levels 1/(n + 1), ..., n/(n + 1)."""
    level_count = outputs.shape[2]
    levels = np.arange(1, level_count + 1, dtype=np.float32) / (level_count + 1)
    losses, gradient = np.empty(len(y)), np.empty(outputs.shape, outputs.dtype)
    _backpropagate_quantiles(outputs, y, levels, losses, gradient)
    return losses, gradient


@fast_kernel
def _backpropagate_quantiles(
    outputs: Floats, y: Floats, levels: Floats, losses: Floats, gradient: Floats
) -> None:
    weight, half = np.float32(1 / (y.shape[1] * len(levels))), np.float32(0.5)
    for replica in range(len(y)):
        total = 0.0
        for i in range(y.shape[1]):
            target, row_total = y[replica, i], np.float32(0)
            for j in range(len(levels)):
                error = outputs[replica, i, j] - target
                half_sign = half if error > 0 else -half if error < 0 else np.float32(0)
                slope = (half + half_sign - levels[j]) * weight
                gradient[replica, i, j] = slope
                row_total += slope * error
            total += float(row_total)
        losses[replica] = total
