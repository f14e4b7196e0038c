"""What each series' own context says about a row: a forecast, its scale, and scaled features.

Every result is a function of the periods up to the row's origin, so no backtest can see its future.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.core.parallel import map_in_threads
from evenband.forecasting.contexts import ContextBatch, average_recent
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.lag_features import compute_features
from evenband.forecasting.local_models import SeasonalNaiveForecast, SmoothedForecast

_BATCH_CELL_COUNT = 2**17
_DEMAND_HALF_LIVES = 3, 12, np.inf


@dataclass(frozen=True)
class LocalForecast:
    """Arrays with one entry for each row.

    Attributes
    ----------
    means, scales : the state space forecast and its standard deviation.
    naive_means, naive_scales : the same for the seasonal naive forecast.
    peak_shares : the share of the variance that is due to the height of an isolated peak.
    demand_rates : shape (rows, 4): the forecast without its trend, and three running means.
    units : the context's mean absolute seasonal difference, which scales reported scores.
    observation_counts, zero_shares : of the context.
    offsets : shape (rows, k): other forecasts' differences from `means`, over `scales`.
    features : shape (rows, j), free of the target's units.
    """

    means: Floats
    scales: Floats
    naive_means: Floats
    naive_scales: Floats
    peak_shares: Floats
    demand_rates: Floats
    units: Floats
    observation_counts: Floats
    zero_shares: Floats
    offsets: Floats
    features: Floats

    def take(self, rows: Ints | Bools) -> Self:
        return type(self)(*(getattr(self, each.name)[rows] for each in fields(self)))


def compute_local_forecast(
    history: SeriesHistory, series: Ints, origins: Ints, leads: Ints
) -> LocalForecast:
    """Forecast period `origins + leads` of each of `series`, which must have been observed."""
    order = np.lexsort((series, origins))
    series, origins, leads = series[order], origins[order], leads[order]
    is_first = np.r_[True, (np.diff(series) != 0) | (np.diff(origins) != 0)]
    batch_size = _BATCH_CELL_COUNT // history.context_length + 1
    starts = np.flatnonzero(is_first)[::batch_size]

    def forecast_batch(rows: slice) -> LocalForecast:
        first = is_first[rows]
        batch = ContextBatch(
            history, series[rows][first], origins[rows][first], first.cumsum() - 1, leads[rows]
        )
        return _forecast_contexts(batch)

    parts = map_in_threads(forecast_batch, list(map(slice, starts, [*starts[1:], None])))
    arrays = (np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(LocalForecast))
    return LocalForecast(*arrays).take(np.argsort(order))


def _forecast_contexts(batch: ContextBatch) -> LocalForecast:
    smoothed, naive, indices = SmoothedForecast(batch), SeasonalNaiveForecast(batch), batch.indices
    offsets, features = compute_features(batch, smoothed, naive)
    running_means = [average_recent(batch.values, each)[indices] for each in _DEMAND_HALF_LIVES]
    magnitudes = batch.magnitudes[indices]
    return LocalForecast(
        means=smoothed.means * magnitudes,
        scales=smoothed.scales * magnitudes,
        naive_means=naive.means * magnitudes,
        naive_scales=naive.scales * magnitudes,
        peak_shares=smoothed.mix_values(smoothed.linear.peak_shares, smoothed.log.peak_shares),
        demand_rates=np.column_stack([smoothed.levels, *running_means]).clip(0)
        * magnitudes[:, None],
        units=naive.units[indices] * magnitudes,
        observation_counts=batch.counts[indices].astype(float),
        zero_shares=batch.zero_shares[indices],
        offsets=offsets,
        features=features,
    )
