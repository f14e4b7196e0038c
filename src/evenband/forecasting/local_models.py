"""The forecasts that a context gives alone: by state space models, and seasonal naive.

All values are in the normalised units of a `ContextBatch`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from evenband.arrays import Floats
from evenband.forecasting.contexts import (
    ContextBatch,
    average_recent,
    fill_missing,
    get_last_values,
)
from evenband.forecasting.cycles import find_cycles
from evenband.forecasting.decomposition import (
    decompose,
    mask_refittable_outliers,
    take_logarithms,
)
from evenband.forecasting.state_space import LIKELIHOOD_TEMPERATURE, FilterOutput, run_filters

# The lowest scale of an integer target, so that a series of zeros can still have a sale.
_MIN_INTEGER_SCALE = 0.1
# The relative one-step error of a context of one observation, and its variance's decay with more.
_PRIOR_RELATIVE_SCALE, _PRIOR_DECAY = 0.3, 0.02


@dataclass(frozen=True)
class TransformedForecast:
    """A forecast that was made on the linear or the logarithmic scale, and transformed back.

    Attributes
    ----------
    means, variances : for each row.
    trends, effects : the parts of `means` that are due to the slope and to the seasons.
    peak_shares : the share of the variance that is due to the height of an isolated peak.
    dispersions : the relative noise variance of the row's slot.
    log_evidence, adjusted : for each context, its likelihood and its seasonally adjusted values.
    """

    means: Floats
    variances: Floats
    trends: Floats
    effects: Floats
    peak_shares: Floats
    dispersions: Floats
    log_evidence: Floats
    adjusted: Floats
    output: FilterOutput

    @classmethod
    def compute(cls, batch: ContextBatch, is_log: bool) -> Self:
        indices, values = batch.indices, take_logarithms(batch.values) if is_log else batch.values
        masked = mask_refittable_outliers(values, batch.is_outlier, batch.season_length)
        decomposition = decompose(masked, batch.is_intermittent, batch.seasons, batch.slots)
        by_season = [
            table[:, indices, slots]
            for table, slots in zip(decomposition.tables, batch.target_slots, strict=True)
        ]
        effects, effect_variances, _, peak_variances = sum(by_season, np.zeros((4, len(indices))))
        # A slot of many periods shares the error of its effect with a nearby origin.
        for season, values_by_row in zip(batch.seasons, by_season, strict=True):
            if season.trend_window == season.cycle_length > 2 * season.slot_count:
                effect_variances -= values_by_row[1] * (
                    1 - 4 * batch.leads / season.cycle_length
                ).clip(0)
        dispersions = by_season[0][2] if by_season else np.ones(len(indices))

        adjusted = np.where(batch.is_outlier, np.nan, decomposition.adjusted)
        centres = get_last_values(adjusted)
        output = run_filters(
            adjusted - centres[:, None],
            -values if is_log else np.zeros_like(values),
            batch.phases,
            batch.season_length,
            indices,
            batch.leads,
            batch.target_phases,
        )
        means, trends = output.means + centres[indices] + effects, output.trends
        noise_variances = np.minimum(output.scales[indices] ** 2, output.variances)
        variances = output.variances + (dispersions - 1) * noise_variances
        # Residuals understate the noise by the variance of the effects, and the row has it again.
        variances += 2 * effect_variances + peak_variances
        peak_shares = peak_variances / (variances + 1e-300)
        if is_log:
            # Growth continues linearly, and the error is linearised, so that neither can explode.
            growth = trends.clip(0)
            means = np.exp((means - growth).clip(-30, 30)) * (1 + growth)
            trends = means * np.where(trends > 0, growth / (1 + growth), trends.clip(-3))
            effects, variances = -means * np.expm1(-effects), means**2 * variances.clip(max=2)
        return cls(
            means=means,
            variances=variances,
            trends=trends,
            effects=effects,
            peak_shares=peak_shares,
            dispersions=dispersions,
            log_evidence=output.log_evidence + LIKELIHOOD_TEMPERATURE * output.log_jacobians,
            adjusted=np.exp(decomposition.adjusted) if is_log else decomposition.adjusted,
            output=output,
        )


class SmoothedForecast:
    """The mixture of the `linear` and the `log` forecast, and of a cycle that the calendar lacks.

    `log_shares` has each context's posterior probability of the logarithmic scale. The other arrays
    have one entry for each row.
    """

    def __init__(self, batch: ContextBatch) -> None:
        indices, leads = batch.indices, batch.leads
        linear, log = (TransformedForecast.compute(batch, is_log) for is_log in (False, True))
        is_positive = np.count_nonzero(batch.values <= 0, axis=1) == 0
        self.linear, self.log = linear, log
        self.log_shares = np.where(is_positive, expit(log.log_evidence - linear.log_evidence), 0)
        self._row_shares = shares = self.log_shares[indices]
        self.disagreements = np.where(is_positive[indices], log.means - linear.means, 0)
        self.trends = self.mix_values(linear.trends, log.trends)

        means = self.mix_values(linear.means, log.means)
        variances = self.mix_values(linear.variances, log.variances)
        variances += shares * (1 - shares) * self.disagreements**2
        variances += (
            _PRIOR_RELATIVE_SCALE**2 * _PRIOR_DECAY ** (batch.counts[indices] - 1.0) * leads
        )

        lags, lag_errors, confidences = find_cycles(batch.values, batch.season_length)
        cycle_means = batch.get_lags(batch.values, lags[indices])
        cycle_variances = 2 * lag_errors[indices] ** 2 * -(-leads // lags[indices])
        is_better = (cycle_variances < variances) & ~np.isnan(cycle_means)
        self.cycle_shares = (confidences * ~batch.is_intermittent)[indices] * is_better
        means += self.cycle_shares * np.nan_to_num(cycle_means - means)
        variances += self.cycle_shares * (cycle_variances - variances)

        self.min_scales = (
            1e-7 + batch.history.is_integer * _MIN_INTEGER_SCALE / batch.magnitudes[indices]
        )
        self.scales = np.sqrt(variances + self.min_scales**2)
        self.means, self.levels = means.clip(batch.history.lower_limit), means - self.trends

    def mix_values(self, linear_values: Floats, log_values: Floats) -> Floats:
        return linear_values + self._row_shares * (log_values - linear_values)


class SeasonalNaiveForecast:
    """The latest value in each row's slot, or the last value until a cycle has been seen.

    Attributes
    ----------
    means, scales, cycle_counts : for each row. The last is the number of cycles in its lead.
    previous_means : the value one cycle before `means`.
    changes, units : for each context, its seasonal differences and their mean absolute value.
    """

    def __init__(self, batch: ContextBatch) -> None:
        values, period, indices = batch.cleaned, batch.season_length, batch.indices
        self.has_cycle = batch.counts > period
        self.changes, steps = values[:, period:] - values[:, :-period], np.diff(values, axis=1)
        self.units, variances = (
            np.where(
                self.has_cycle, average_recent(size(self.changes)), average_recent(size(steps))
            )
            for size in (np.abs, np.square)
        )
        self.cycle_counts = np.where(
            self.has_cycle[indices], -(-batch.leads // period), batch.leads
        )
        self.scales = np.sqrt(variances[indices] * self.cycle_counts)
        previous = batch.get_lags(values, period, 1)
        latest = fill_missing(batch.get_lags(values, period), previous)
        self.means = fill_missing(latest, get_last_values(values)[indices])
        self.previous_means = fill_missing(previous, self.means)
