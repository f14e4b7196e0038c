"""Draws the origins and leads inside a history that experts are trained and backtested on."""

import numpy as np

from evenband.arrays import Ints
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.request import ForecastRequest

# The shares of the observations that precede each backtest fold.
_CUTOFF_SHARES = (0.7, 0.85)
_LEADS_PER_ORIGIN = 12
# Leads have a density proportional to 1 / (lead + _LEAD_OFFSET).
_LEAD_OFFSET = 3.0
_MIN_ORIGIN_COUNT = 16


def choose_cutoffs(history: SeriesHistory) -> Ints:
    """Return the last period that each backtest fold's experts may be fitted on."""
    periods = history.list_observations()[1]
    cutoffs = np.quantile(periods, _CUTOFF_SHARES, method="lower")
    return np.unique(cutoffs.clip(max=periods.max() - 1))


def get_max_lead(history: SeriesHistory) -> int:
    """Return the longest lead that is worth learning: half of a typical series, within limits."""
    counts = np.count_nonzero(~np.isnan(history.values), axis=1)
    longest = max(history.calendar.context_length // 4, 2 * history.calendar.season_length)
    return int(np.clip(np.average(counts, weights=counts) / 2, 1, longest))


def sample_training_request(
    history: SeriesHistory, context_count: int, generator: np.random.Generator
) -> ForecastRequest:
    """Return rows from independent origins, each of which is an observation."""
    series, origins = history.list_observations()
    candidates = np.flatnonzero(origins < history.ends[series])
    chosen = generator.choice(candidates, min(context_count, len(candidates)), replace=False)
    series, origins = series[chosen], origins[chosen]
    leads = _sample_leads(len(chosen), get_max_lead(history), generator)
    return _keep_observed(history, series, origins, leads)


def sample_backtest_request(
    history: SeriesHistory, first_origin: int, context_count: int, generator: np.random.Generator
) -> ForecastRequest:
    """Return rows whose origins and leads are shared by series, to show their joint errors."""
    series, origins = history.list_observations()
    is_candidate = (origins >= first_origin) & (origins < history.ends[series])
    series, origins = series[is_candidate], origins[is_candidate]
    distinct_origins = np.unique(origins)
    origin_count = context_count * len(distinct_origins) // max(len(origins), 1)
    origin_count = max(origin_count, min(_MIN_ORIGIN_COUNT, context_count // 16))
    if origin_count < len(distinct_origins):
        # One origin from each stratum, so that they cannot lock onto a season.
        edges = np.arange(origin_count + 1) * len(distinct_origins) // origin_count
        distinct_origins = distinct_origins[generator.integers(edges[:-1], edges[1:])]
    candidates = np.flatnonzero(np.isin(origins, distinct_origins))
    chosen = generator.choice(candidates, min(context_count, len(candidates)), replace=False)
    series, origins = series[chosen], origins[chosen]
    leads = _sample_leads(len(distinct_origins), get_max_lead(history), generator)
    return _keep_observed(history, series, origins, leads[distinct_origins.searchsorted(origins)])


def _sample_leads(count: int, max_lead: int, generator: np.random.Generator) -> Ints:
    """Return increasing leads of shape (count, k), one from each stratum of their distribution."""
    size = min(_LEADS_PER_ORIGIN, max_lead)
    shares = (np.arange(size) + generator.random((count, size))) / size
    ratio = (max_lead + 1 + _LEAD_OFFSET) / (1 + _LEAD_OFFSET)
    leads = ((1 + _LEAD_OFFSET) * ratio**shares - _LEAD_OFFSET).astype(np.int64)
    # Equal leads move up by one.
    return np.maximum.accumulate(leads - np.arange(size), axis=1) + np.arange(size)


def _keep_observed(
    history: SeriesHistory, series: Ints, origins: Ints, leads: Ints
) -> ForecastRequest:
    rows, columns = np.nonzero(
        ~np.isnan(history.get_values(series[:, None], origins[:, None] + leads))
    )
    return ForecastRequest(history, series[rows], origins[rows], leads[rows, columns])
