"""Means of forecasts, corrected so that their sums agree with the backtests' actuals."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.forecasting.distribution import integrate_quantiles
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.request import ForecastRequest

# A bias is corrected in so far as it exceeds this many standard errors.
_BIAS_Z_SCORE = 2.0
# From this share of zeros on, a series' mean is its demand rate alone.
_FULL_INTERMITTENCY_ZERO_SHARE = 0.5
_TIME_BLOCK_COUNT = 4
_EM_ITERATION_COUNT = 30


@dataclass(frozen=True)
class MeanModel:
    """The integral of a row's quantiles, or its demand rate as far as its series is intermittent.

    An intermittent series' integral rests on its extreme quantiles, which are imprecise.

    Attributes
    ----------
    rate_weights : the weights of a row's demand rates and of a constant, at
        lead 1 and at `max_lead`.
    bias : the remaining mean error, in units of the local scale.
    """

    rate_weights: Floats = field(default_factory=lambda: np.zeros(0))
    max_lead: int = 1
    bias: float = 0.0

    @classmethod
    def fit(
        cls,
        history: SeriesHistory,
        training: ForecastRequest,
        backtest: ForecastRequest,
        quantiles: Floats,
    ) -> Self:
        """Fit to the actuals in `history`. `quantiles` are those of the `backtest` rows."""
        # Demand rates have no fitted parameter, so the training rows are out of sample for them.
        y, max_lead = history.get_values(training.series, training.periods), training.leads.max()
        shares = _get_intermittency(training)
        rows = np.flatnonzero((shares > 0) & ~np.isnan(y))
        design = _build_design(training, int(max_lead))[rows]
        weights = _fit_poisson_weights(design, y[rows], shares[rows])

        periods = backtest.periods
        means = cls(weights, int(max_lead)).predict(quantiles, backtest)
        errors = history.get_values(backtest.series, periods) - means
        blocks = _TIME_BLOCK_COUNT * (periods - periods.min()) // (np.ptp(periods) + 1)
        bias = _estimate_ratio(errors, backtest.local.scales, [backtest.series, blocks])
        return cls(weights, int(max_lead), bias)

    def predict(self, quantiles: Floats, request: ForecastRequest) -> Floats:
        rates = _build_design(request, self.max_lead) @ self.rate_weights
        shares = _get_intermittency(request)
        means = (1 - shares) * integrate_quantiles(quantiles) + shares * rates
        return (means + self.bias * request.local.scales).clip(request.history.lower_limit)


def _get_intermittency(request: ForecastRequest) -> Floats:
    shares = np.minimum(request.local.zero_shares / _FULL_INTERMITTENCY_ZERO_SHARE, 1)
    return shares * request.history.is_nonnegative


def _build_design(request: ForecastRequest, max_lead: int) -> Floats:
    rates = np.column_stack([request.local.demand_rates, np.ones(len(request))])
    fractions = np.minimum(request.leads / max_lead, 1)[:, None]
    return np.hstack([rates * (1 - fractions), rates * fractions])


def _fit_poisson_weights(design: Floats, y: Floats, row_weights: Floats) -> Floats:
    """Maximise the Poisson likelihood by EM, at which the fitted sum equals the actual one."""
    is_rate = np.arange(design.shape[1]) % (design.shape[1] // 2) < design.shape[1] // 2 - 1
    if not y.any():
        # Without any demand to learn from, the state space forecast is used alone.
        return (np.arange(design.shape[1]) % (design.shape[1] // 2) == 0).astype(float)
    totals = row_weights @ design
    weights = np.where(is_rate, 2 / is_rate.sum(), 0.01 * y.mean())
    for _ in range(_EM_ITERATION_COUNT):
        expected = (row_weights * y / (design @ weights + 1e-300)) @ design
        weights = weights * np.divide(expected, totals, out=np.ones(len(totals)), where=totals > 0)
    return weights


def _estimate_ratio(errors: Floats, sizes: Floats, clusterings: list[Ints]) -> float:
    """Return the significant part of the total error over the total size, without missing errors.

    Its standard error is the largest cluster-robust one. One cluster gives no evidence.
    """
    sizes, errors = np.where(np.isnan(errors), 0, sizes), np.nan_to_num(errors)
    if sizes.sum() <= 0 or not errors.sum():
        return 0.0
    ratio, variance = errors.sum() / sizes.sum(), 0.0
    for clusters in clusterings:
        shares = np.bincount(clusters, sizes / sizes.sum())
        residuals = np.bincount(clusters, (errors - ratio * sizes) / sizes.sum())
        if (concentration := shares @ shares) < 0.99:
            variance = max(variance, residuals @ residuals / (1 - concentration) ** 2)
    return float(ratio * max(1 - _BIAS_Z_SCORE**2 * variance / ratio**2, 0)) if variance else 0.0
