"""Bayesian model averaging over a grid of structural time series models (Harvey 1989).

Each model is y = level + autoregression + season + noise, where the level has a damped slope. The
Kalman gains do not depend on the data, so they are computed once and all models run in lockstep.
The residual season is smoothed as in Holt-Winters. A model's weight is its tempered, discounted
Laplace likelihood. At long leads it also depends on the errors one season ahead, which correct the
model's variance too. The forecast variance includes the disagreement between the models.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import fast_kernel

# The variances of the level's step, the noise and the autoregression's step, and its coefficient.
_LEVEL_MODELS = (
    *((gain**2, 1 - gain, 0.0, 0.0) for gain in (0.0, 0.08, 0.25, 0.55, 1.0)),
    (0.01, 0.1, 0.8, 0.55),
    (0.01, 0.05, 0.9, 0.88),
)
# The variances of the initial slope and of its step, and its damping factor.
_SLOPE_MODELS = (
    (0.0, 0.0, 1.0),
    (0.1, 0.0, 1.0),
    (1.0, 0.004, 0.97),
    (2.0, 0.15, 0.9),
    (400.0, 0.0, 1.0),
)
_SEASON_GAINS = (0.0, 0.35, 0.95)
MAX_FILTER_LENGTH = 400
# Beyond this lead the mean stays constant, and the variance grows linearly.
_MAX_TABULATED_LEAD = 1024
# In observations: the memory of the likelihood, and that of the recent error size.
_LIKELIHOOD_HALF_LIFE, _RECENT_HALF_LIFE = 120.0, 8.0
# Errors are neither independent nor identically distributed, so the likelihood overstates evidence.
LIKELIHOOD_TEMPERATURE = 0.6
# At long leads, the weights of the one-step and the multi-step errors in the log likelihood.
_SHORT_LOSS_WEIGHT, _LONG_LOSS_WEIGHT = 0.3, 0.15
# One level shift must not set the scale, so a loss is clipped at this multiple of the mean loss,
# plus a small amount that lets a constant series start to vary, once this many have been seen.
_MAX_LOSS_RATIO, _MIN_LOSS_LIMIT, _MIN_CLIPPING_WEIGHT = 8.0, 0.05, 12.0
_MIN_LOG_WEIGHT = -5.0
_DIFFUSE_VARIANCE = 1e6


@dataclass(frozen=True)
class FilterOutput:
    """The averaged forecast for each row, and the fit of each context.

    Attributes
    ----------
    means, trends, variances : for each row. `trends` is the slope's share of the mean.
    variance_ratios : for each row, its variance in units of the one-step variance.
    log_evidence, log_jacobians : for each context, the tempered log likelihood, and the discounted
        sum of the Jacobians that make it comparable between transforms.
    scales, recent_scales : for each context, the standard deviation of one-step errors.
    """

    means: Floats
    trends: Floats
    variances: Floats
    variance_ratios: Floats
    log_evidence: Floats
    log_jacobians: Floats
    scales: Floats
    recent_scales: Floats


def run_filters(
    adjusted: Floats,
    log_jacobians: Floats,
    slots: Ints,
    season_length: int,
    context_indices: Ints,
    leads: Ints,
    target_slots: Ints,
) -> FilterOutput:
    """Forecast rows, sorted by `context_indices`, from contexts of about unit scale.

    `slots` and `target_slots` belong to the primary season. `log_jacobians` has the logarithm of
    the derivative of the transform that gave each value of `adjusted`.
    """
    by_row, by_context = np.zeros((4, len(leads))), np.zeros((4, len(adjusted)))
    _run_filters(
        np.ascontiguousarray(adjusted[:, -MAX_FILTER_LENGTH:], np.float32),
        np.ascontiguousarray(log_jacobians[:, -MAX_FILTER_LENGTH:], np.float32),
        np.ascontiguousarray(slots[:, -MAX_FILTER_LENGTH:]),
        season_length,
        context_indices.searchsorted(np.arange(len(adjusted) + 1)),
        leads,
        target_slots,
        *_tabulate_models(season_length > 1),
        by_row,
        by_context,
    )
    return FilterOutput(*by_row, *by_context)


@cache
def _tabulate_models(is_seasonal: bool) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the tables of all models, which are along the last axis.

    They are the parameters; the gains and the state covariance after each number of observations;
    and the state's loadings and the accumulated variance at each lead.
    """
    models = product(_SEASON_GAINS if is_seasonal else (0.0,), _LEVEL_MODELS, _SLOPE_MODELS)
    season_gain, level_step, noise, ar_step, ar, initial_slope, slope_step, damping = np.array(
        [(gain, *level, *slope) for gain, level, slope in models]
    ).T
    transition, step, covariance = np.zeros((3, len(ar), 3, 3))
    transition[:, 0, 0], transition[:, 2, 2] = 1, ar
    transition[:, 0, 1] = transition[:, 1, 1] = damping
    diagonal, observation = np.arange(3), np.array([1.0, 0, 1])
    step[:, diagonal, diagonal] = np.column_stack([level_step, slope_step, ar_step])
    covariance[:, diagonal, diagonal] = np.column_stack(
        [np.full(len(ar), _DIFFUSE_VARIANCE), initial_slope, ar_step / (1 - ar**2)]
    )
    gains, covariances = [], []
    for _ in range(MAX_FILTER_LENGTH):
        covariance = transition @ covariance @ transition.mT + step
        cross = covariance @ observation
        variance = cross @ observation + noise
        gain = cross / variance[:, None]
        covariance = covariance - gain[:, :, None] * cross[:, None, :]
        gains.append([*gain.T, variance**-0.5, np.log(variance) / 2])
        covariances.append(covariance.transpose(1, 2, 0))

    leads = np.arange(_MAX_TABULATED_LEAD + 1)[:, None]
    slope_loadings, ar_loadings = np.cumsum(damping**leads, axis=0) - 1, ar**leads
    steps = level_step + slope_step * slope_loadings**2 + ar_step * ar_loadings**2
    accumulated = noise + np.cumsum(steps, axis=0) - steps
    return (
        np.array([damping, ar, season_gain, level_step], np.float32),
        np.array(gains, np.float32),
        np.array(covariances),
        np.stack([slope_loadings, ar_loadings, accumulated], axis=1),
    )


@fast_kernel
def _run_filters(
    contexts: Floats,
    log_jacobians: Floats,
    slots: Ints,
    season_length: int,
    row_starts: Ints,
    leads: Ints,
    target_slots: Ints,
    parameters: Floats,
    gains: Floats,
    covariances: Floats,
    loadings: Floats,
    by_row: Floats,
    by_context: Floats,
) -> None:
    model_count, length = parameters.shape[1], contexts.shape[1]
    state = np.empty((8, model_count), np.float32)
    level, slope, autoregression, errors = state[0], state[1], state[2], state[3]
    losses, recent_losses, long_losses, log_variances = state[4], state[5], state[6], state[7]
    seasons = np.empty((season_length, model_count), np.float32)
    pending = np.empty((max(season_length, 3), model_count), np.float32)
    long_loadings, weights = np.empty((2, model_count), np.float32), np.empty((2, model_count))
    deviations = np.zeros(len(leads))
    damping, ar, season_gain = parameters[0], parameters[1], parameters[2]
    decay: Any = np.float32(0.5 ** (1 / _LIKELIHOOD_HALF_LIFE))
    recent_decay: Any = np.float32(0.5 ** (1 / _RECENT_HALF_LIFE))
    for context in range(len(contexts)):
        values, first = contexts[context], 0
        while first < length and np.isnan(values[first]):
            first += 1
        if first == length:
            continue
        long_lead = max(min(season_length, (length - first) // 6), 3)
        for m in range(model_count):
            long_loadings[0, m] = loadings[long_lead, 0, m]
            long_loadings[1, m] = loadings[long_lead, 1, m]
        state[:], seasons[:] = 0, 0
        count, last, log_jacobian = 0, first, 0.0
        weight, recent_weight, long_weight = 0.0, 0.0, 0.0
        for t in range(first, length):
            value, forecasts = values[t], pending[t % long_lead]
            for m in range(model_count):
                slope[m] *= damping[m]
                level[m] += slope[m]
                autoregression[m] *= ar[m]
            if not np.isnan(value):
                season, gain = seasons[slots[context, t]], gains[count]
                for m in range(model_count):
                    errors[m] = value - level[m] - autoregression[m] - season[m]
                if t - last > 1:
                    # The level has drifted over the missing periods, and takes that share at once.
                    for m in range(model_count):
                        drift = (t - last - 1) * parameters[3, m] * gain[3, m] ** 2
                        level[m] += errors[m] * drift / (1 + drift)
                        errors[m] /= 1 + drift
                for m in range(model_count):
                    level[m] += gain[0, m] * errors[m]
                    slope[m] += gain[1, m] * errors[m]
                    autoregression[m] += gain[2, m] * errors[m]
                if count:
                    for m in range(model_count):
                        season[m] += season_gain[m] * (value - level[m] - season[m])
                    ratio, offset = _get_loss_limits(weight)
                    for m in range(model_count):
                        loss = min(abs(errors[m]) * gain[3, m], ratio * losses[m] + offset)
                        losses[m] = decay * losses[m] + loss
                        recent_losses[m] = recent_decay * recent_losses[m] + loss
                        log_variances[m] = decay * log_variances[m] + gain[4, m]
                    weight, recent_weight = decay * weight + 1, recent_decay * recent_weight + 1
                    log_jacobian = decay * log_jacobian + log_jacobians[context, t]
                if t - first >= 2 * long_lead:
                    ratio, offset = _get_loss_limits(long_weight)
                    for m in range(model_count):
                        loss = min(abs(value - forecasts[m]), ratio * long_losses[m] + offset)
                        long_losses[m] = decay * long_losses[m] + loss
                    long_weight = decay * long_weight + 1
                count, last = count + 1, t
            season = seasons[(slots[context, t] + long_lead) % season_length]
            for m in range(model_count):
                forecasts[m] = level[m] + long_loadings[0, m] * slope[m] + season[m]
                forecasts[m] += long_loadings[1, m] * autoregression[m]

        for m in range(model_count):
            # The standard deviation of a Gaussian is 1.25 times its mean absolute value.
            losses[m] = 1.25 * losses[m] / max(weight, 1) + 1e-7
            recent_losses[m] = 1.25 * recent_losses[m] / max(recent_weight, 1) + 1e-7
            long_losses[m] = 1.25 * long_losses[m] / max(long_weight, 1) + 1e-7
            log_likelihood = -weight * np.log(losses[m]) - log_variances[m]
            weights[0, m] = LIKELIHOOD_TEMPERATURE * log_likelihood
            weights[1, m] = _SHORT_LOSS_WEIGHT * log_likelihood
            weights[1, m] -= _LONG_LOSS_WEIGHT * long_weight * np.log(long_losses[m])
        by_context[0, context] = _normalise_weights(weights[0])
        _normalise_weights(weights[1])
        by_context[1, context] = log_jacobian

        covariance = covariances[count - 1]
        trust = long_weight / (long_weight + long_lead)
        for m in range(model_count):
            if not weights[0, m] and not weights[1, m]:
                continue
            one_step = 1 / gains[count - 1, 3, m] if count > 1 else 1.0
            by_context[2, context] += weights[0, m] * losses[m] * one_step
            by_context[3, context] += weights[0, m] * recent_losses[m] * one_step
            noise_variance = (3 * losses[m] ** 2 + 2 * recent_losses[m] ** 2) / 5
            expected = _get_variance(loadings, covariance, long_lead, m) * losses[m] ** 2
            correction = (long_losses[m] ** 2 / expected) ** trust
            for row in range(row_starts[context], row_starts[context + 1]):
                lead = min(leads[row], _MAX_TABULATED_LEAD)
                trend = loadings[lead, 0, m] * slope[m]
                mean = level[m] + trend + loadings[lead, 1, m] * autoregression[m]
                mean += seasons[target_slots[row], m]
                # The state has already been advanced over the missing periods at the end.
                elapsed = leads[row] + length - 1 - last
                lead = min(elapsed, _MAX_TABULATED_LEAD)
                variance = _get_variance(loadings, covariance, lead, m) * elapsed / lead
                variance += season_gain[m] ** 2 * ((lead - 1) // season_length)
                long_share = min(np.sqrt((elapsed - 1) / (long_lead - 1)), 1.0)
                variance /= 1 + long_share * (1 / correction - 1)
                share = weights[0, m] + long_share * (weights[1, m] - weights[0, m])
                by_row[0, row] += share * mean
                by_row[1, row] += share * trend
                by_row[2, row] += share * mean**2
                deviations[row] += share * np.sqrt(variance * noise_variance)
                by_row[3, row] += share * variance / one_step**2
        for row in range(row_starts[context], row_starts[context + 1]):
            by_row[2, row] = max(by_row[2, row] - by_row[0, row] ** 2, 0.0) + deviations[row] ** 2


@fast_kernel
def _get_loss_limits(weight: float) -> tuple[Any, Any]:
    """Return a and b such that a loss is clipped at a · (the sum of earlier losses) + b."""
    offset = np.inf if weight < _MIN_CLIPPING_WEIGHT else _MIN_LOSS_LIMIT
    return np.float32(_MAX_LOSS_RATIO / max(weight, 1.0)), np.float32(offset)


@fast_kernel
def _get_variance(loadings: Floats, covariance: Floats, lead: int, m: int) -> float:
    """Return model `m`'s forecast variance at `lead`, in units of its noise variance."""
    a, b = loadings[lead, 0, m], loadings[lead, 1, m]
    variance = loadings[lead, 2, m] + covariance[0, 0, m] + 2 * a * b * covariance[1, 2, m]
    variance += a * (a * covariance[1, 1, m] + 2 * covariance[0, 1, m])
    return variance + b * (b * covariance[2, 2, m] + 2 * covariance[0, 2, m])


@fast_kernel
def _normalise_weights(weights: Floats) -> float:
    """Apply the softmax in place, without negligible weights, and return the log of its sum."""
    best, total = -np.inf, 0.0
    for m in range(len(weights)):
        best = max(best, weights[m])
    for m in range(len(weights)):
        weights[m] = np.exp(weights[m] - best) if weights[m] - best > _MIN_LOG_WEIGHT else 0.0
        total += weights[m]
    for m in range(len(weights)):
        weights[m] /= total
    return best + np.log(total)
