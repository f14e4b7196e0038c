"""The global expert's inputs: lags and error sizes of a context, over its local scale.

The constants only bring each feature to about unit size, or give running means different memories.
"""

import numpy as np

from evenband.arrays import Floats
from evenband.forecasting.contexts import (
    ContextBatch,
    average_recent,
    fill_missing,
    get_last_values,
)
from evenband.forecasting.local_models import SeasonalNaiveForecast, SmoothedForecast

_MAX_OFFSET, _MAX_FEATURE = 12.0, 5.0
_CHANGE_SAMPLE_COUNT = 16
# The offsets whose absolute value is a feature too, because they show disagreement.
_DISAGREEMENT_COLUMNS = [0, 2, 8, 9, 10, 11]


def compute_features(
    batch: ContextBatch, smoothed: SmoothedForecast, naive: SeasonalNaiveForecast
) -> tuple[Floats, Floats]:
    """Return each row's offsets and features, in single precision."""
    linear, log, scales = smoothed.linear, smoothed.log, smoothed.scales[:, None]
    adjusted = np.where(smoothed.log_shares[:, None] > 0.5, log.adjusted, linear.adjusted)
    adjusted = np.where(np.isnan(adjusted) & batch.is_outlier, batch.values, adjusted)
    offsets = _compute_offsets(batch, smoothed, naive, adjusted)
    offsets = (offsets * (1 - smoothed.cycle_shares[:, None]) / scales).clip(
        -_MAX_OFFSET, _MAX_OFFSET
    )
    ratios = smoothed.mix_values(linear.output.variance_ratios, log.output.variance_ratios)
    features = np.column_stack(
        [
            np.arcsinh(offsets),
            np.log1p(np.abs(offsets[:, _DISAGREEMENT_COLUMNS])),
            np.log((_compute_sizes(batch, smoothed, naive, adjusted) / scales).clip(0.02, 200))
            / 1.5,
            _describe_contexts(batch, smoothed, adjusted)[batch.indices],
            np.log(ratios.clip(1)) / 2,
            np.log(smoothed.mix_values(linear.dispersions, log.dispersions)) * 2,
            smoothed.min_scales / smoothed.scales * 3,
            smoothed.cycle_shares * 2,
            np.log(batch.leads) - 1.5,
        ]
    )
    return offsets.astype(np.float32), features.clip(-_MAX_FEATURE, _MAX_FEATURE).astype(np.float32)


def _compute_offsets(
    batch: ContextBatch, smoothed: SmoothedForecast, naive: SeasonalNaiveForecast, adjusted: Floats
) -> Floats:
    """Return the differences of other forecasts from the smoothed one, and parts of that."""
    indices, period, means = batch.indices, batch.season_length, smoothed.means
    linear, log, is_log = smoothed.linear, smoothed.log, smoothed.log_shares[indices] > 0.5
    factors = np.where(is_log, log.means / np.maximum(log.means - log.effects, 1e-9), 1)
    half_lives = 2, max(period, 6), 8 * max(period, 6)
    levels = get_last_values(adjusted), *(average_recent(adjusted, each) for each in half_lives)
    changes, damped_leads = np.diff(adjusted, axis=1), 20 * -np.expm1(-batch.leads / 20)
    effects, has_cycle = smoothed.mix_values(linear.effects, log.effects), naive.has_cycle[indices]
    growth = average_recent(naive.changes, max(period / 4, 1.5))[indices] * naive.cycle_counts
    lengths = [season.cycle_length for season in batch.seasons if not season.cycle_length % period]
    long_lags = means
    if max(lengths, default=1) > period:
        long_lags = fill_missing(batch.get_lags(batch.cleaned, max(lengths)), means)
    return np.column_stack(
        [
            smoothed.disagreements,
            smoothed.trends,
            *(level[indices] * factors + ~is_log * linear.effects - means for level in levels),
            average_recent(changes, 40)[indices] * damped_leads,
            average_recent(changes, 4)[indices] * damped_leads**0.5,
            np.tanh(effects / smoothed.scales / 2) * smoothed.scales * 2,
            has_cycle * (naive.means - means),
            has_cycle * (naive.means + growth - means),
            (naive.means - naive.previous_means) * np.sqrt(naive.cycle_counts),
            long_lags - means,
        ]
    )


def _compute_sizes(
    batch: ContextBatch, smoothed: SmoothedForecast, naive: SeasonalNaiveForecast, adjusted: Floats
) -> Floats:
    """Return other measures of how large a row's error may be."""
    period, changes = batch.season_length, np.abs(np.diff(adjusted, axis=1))
    recent_units = average_recent(np.abs(naive.changes), max(period / 2, 3))
    accelerations = average_recent(np.abs(np.diff(naive.changes, axis=1)), 2 * period + 4)
    by_context = np.column_stack(
        [
            naive.units,
            np.where(naive.has_cycle, recent_units, naive.units),
            np.where(batch.counts > period + 2, accelerations, naive.units),
            average_recent(changes, 3),
            average_recent(changes, 24),
            np.sqrt(average_recent(changes**2)),
        ]
    )
    recent = batch.values[:, -max(2 * period, 24) :]
    extremes = np.fmax.reduce(recent, 1, initial=-np.inf), np.fmin.reduce(recent, 1, initial=np.inf)
    return np.column_stack(
        [
            by_context[batch.indices],
            fill_missing(_average_lead_changes(batch, adjusted), smoothed.scales),
            np.abs(smoothed.means),
            *(np.abs(extreme[batch.indices] - smoothed.means) for extreme in extremes),
        ]
    )


def _describe_contexts(batch: ContextBatch, smoothed: SmoothedForecast, adjusted: Floats) -> Floats:
    """Return each context's length, intermittency, volatility, seasonality and direction."""
    is_zero = np.where(np.isnan(batch.values), np.nan, batch.values == 0)
    output = smoothed.linear.output
    return np.column_stack(
        [
            20 / (batch.counts + 5) - 0.5,
            2 * smoothed.log_shares - 1,
            2 * batch.zero_shares,
            2 * average_recent(is_zero, 2),
            2 * average_recent(is_zero, 8),
            np.log1p(np.argmax((np.nan_to_num(batch.values) != 0)[:, ::-1], axis=1)) / 2,
            np.log((output.recent_scales + 1e-7) / (output.scales + 1e-7)),
            np.log1p(batch.is_outlier.sum(axis=1)),
            batch.is_outlier[:, -1],
            2 * batch.season_strengths[:, :1].sum(axis=1),
            2 * batch.season_strengths[:, 1:].max(axis=1, initial=0),
            2 * average_recent(np.sign(np.diff(adjusted, axis=1)), 12),
        ]
    )


def _average_lead_changes(batch: ContextBatch, adjusted: Floats) -> Floats:
    """Return the context's mean absolute change over each row's lead, or NaN without any."""
    counts = batch.counts[batch.indices]
    lags = np.minimum(batch.leads, counts // 2).clip(1)
    spans = np.minimum(counts - lags, 4 * lags + 2 * _CHANGE_SAMPLE_COUNT).clip(1)
    ages = spans[:, None] * np.arange(_CHANGE_SAMPLE_COUNT) // _CHANGE_SAMPLE_COUNT
    cells = (batch.indices[:, None] + 1) * batch.length - 1 - ages
    changes = np.abs(adjusted.take(cells) - adjusted.take(cells - lags[:, None]))
    return np.where(counts > 1, average_recent(changes) * np.sqrt(batch.leads / lags), np.nan)
