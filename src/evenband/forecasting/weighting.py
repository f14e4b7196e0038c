"""The experts' weights for each row, which minimise the pinball loss of their blend."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from evenband.arrays import Bools, Floats, Ints
from evenband.forecasting.distribution import LEVELS

# The precision of the prior on each kind of coefficient, in independent errors.
_INTERCEPT_PRECISION, _SLOPE_PRECISION, _EXPONENT_PRECISION = 0.25, 2.0, 4.0
_PRIOR_WIDTH_EXPONENT = 1.5
_MAX_ROW_COUNT, _MAX_SCALED_ERROR = 6000, 50
# The step of online gradient descent for one actual. A batch counts as at most this many.
_LEARNING_RATE, _MAX_BATCH_WEIGHT = 0.07, 4.0
# A bound on the intercepts' range, so that an expert can regain its weight.
_MAX_LOGIT_RANGE = 8.0
_LEVEL_WEIGHTS = (LEVELS * (1 - LEVELS)) ** -0.5
_LOWER, _UPPER = LEVELS.searchsorted([0.05, 0.95])


@dataclass(frozen=True)
class ExpertWeights:
    """A softmax of intercept + slope · log(lead) − `width_exponent` · log(the expert's width).

    The logarithm of the lead is centred, and is constant beyond `max_lead`. Every `quantiles`
    parameter has the shape (experts, rows, levels), with NaN where an expert declined a row.
    """

    names: list[str]
    intercepts: Floats
    slopes: Floats
    width_exponent: float
    max_lead: int

    @classmethod
    def fit(
        cls, names: list[str], quantiles: Floats, y: Floats, leads: Ints, error_count: float
    ) -> ExpertWeights:
        """Fit weights, shrunk towards equal. The rows hold `error_count` independent errors."""
        from scipy.optimize import minimize

        count, max_lead = len(names), int(leads.max(initial=1))
        prior = np.r_[np.zeros(2 * count), _PRIOR_WIDTH_EXPONENT]
        precisions = np.repeat(
            [_INTERCEPT_PRECISION, _SLOPE_PRECISION, _EXPONENT_PRECISION], [count, count, 1]
        )

        def build(parameters: Floats) -> ExpertWeights:
            intercepts, slopes = parameters[:-1].reshape(2, count)
            return cls(names, intercepts, slopes, float(parameters[-1]), max_lead)

        if not len(y):
            return build(prior)
        rows = slice(None, None, len(y) // _MAX_ROW_COUNT + 1)
        errors = _scale_errors(quantiles[:, rows], y[rows]).astype(np.float32)
        log_leads, log_widths = build(prior)._compute_features(quantiles[:, rows], leads[rows])

        def compute_loss(parameters: Floats) -> tuple[float, Floats]:
            weights = build(parameters)._apply_softmax(log_leads, log_widths)
            blended = np.einsum("er,erl->rl", weights.astype(np.float32), errors)
            by_expert = _attribute_losses(errors, blended > 0) * (error_count / len(blended) / 2)
            losses = (weights * by_expert).sum(axis=0)
            by_logit = weights * (by_expert - losses)
            gradient = np.r_[
                by_logit.sum(1), by_logit @ log_leads, -np.nansum(by_logit * log_widths)
            ]
            penalties = precisions * (parameters - prior)
            return losses.sum() + penalties @ (parameters - prior) / 2, gradient + penalties

        options = {"maxfun": 30, "ftol": 1e-6}
        return build(minimize(compute_loss, prior, jac=True, method="L-BFGS-B", options=options).x)

    def compute_weights(self, quantiles: Floats, leads: Ints) -> Floats:
        """Return the weights, shape (experts, rows)."""
        return self._apply_softmax(*self._compute_features(quantiles, leads))

    def blend(self, quantiles: Floats, leads: Ints, floor: float = -np.inf) -> Floats:
        """Return the quantiles' weighted mean, or `floor` where most of the weight is on it."""
        weights = self.compute_weights(quantiles, leads)
        means = np.einsum("er,erl->rl", weights, np.nan_to_num(quantiles))
        return np.where(np.einsum("er,erl->rl", weights, quantiles <= floor) > 0.5, floor, means)

    def update(self, quantiles: Floats, leads: Ints, y: Floats, is_above: Bools) -> Self:
        """Take a step of exponentiated gradient. `is_above` marks issued quantiles above `y`."""
        by_expert = _attribute_losses(_scale_errors(quantiles, y), is_above)
        by_expert -= (self.compute_weights(quantiles, leads) * by_expert).sum(axis=0)
        gradient = (by_expert.clip(-5, 5) * ~np.isnan(quantiles[:, :, 0])).mean(axis=1)
        step = _LEARNING_RATE * min(np.sqrt(len(y)), _MAX_BATCH_WEIGHT)
        intercepts = self.intercepts - step * gradient
        return replace(self, intercepts=(intercepts - intercepts.max()).clip(-_MAX_LOGIT_RANGE))

    def _compute_features(self, quantiles: Floats, leads: Ints) -> tuple[Floats, Floats]:
        log_leads = np.log(leads.clip(1, self.max_lead)) - np.log(self.max_lead) / 2
        widths = _compute_widths(quantiles)
        typical = _compute_typical_widths(widths)
        return log_leads, np.log(widths / np.where(typical > 0, typical, np.inf) + 0.1)

    def _apply_softmax(self, log_leads: Floats, log_widths: Floats) -> Floats:
        logits = self.intercepts[:, None] + np.outer(self.slopes, log_leads)
        return softmax(np.nan_to_num(logits - self.width_exponent * log_widths, nan=-1e3), axis=0)


def _compute_widths(quantiles: Floats) -> Floats:
    """Return the 90% width, plus some of the whole range for rows whose 90% interval is a point."""
    return quantiles[..., _UPPER] - quantiles[..., _LOWER] + 0.2 * np.ptp(quantiles, axis=-1)


def _compute_typical_widths(widths: Floats) -> Floats:
    """Return the median of the experts' widths, which no single expert controls."""
    ordered, counts = np.sort(widths, axis=0), np.count_nonzero(~np.isnan(widths), axis=0)
    return np.take_along_axis(ordered, np.array([(counts - 1) // 2, counts // 2]), 0).mean(axis=0)


def _scale_errors(quantiles: Floats, y: Floats) -> Floats:
    scales = _compute_typical_widths(_compute_widths(quantiles))
    errors = np.nan_to_num(quantiles - y[:, None]) / np.where(scales > 0, scales, np.inf)[:, None]
    return errors.clip(-_MAX_SCALED_ERROR, _MAX_SCALED_ERROR)


def _attribute_losses(errors: Floats, is_above: Bools) -> Floats:
    """Return the derivative of the blend's pinball loss by each expert's weight, for each row."""
    slopes = ((is_above - LEVELS) * _LEVEL_WEIGHTS).astype(errors.dtype)
    return np.einsum("rl,erl->er", slopes, errors).astype(float)
