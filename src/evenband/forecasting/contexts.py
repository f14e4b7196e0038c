"""A batch of contexts, with the rows that are forecast from them."""

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.forecasting.decomposition import (
    INTERMITTENT_ZERO_SHARE,
    find_data_errors,
    find_outliers,
    get_zero_shares,
    mask_refittable_outliers,
)
from evenband.forecasting.history import SeriesHistory


class ContextBatch:
    """The periods up to some origins, each context divided by its mean absolute value.

    Attributes
    ----------
    indices, leads : each row's context, in increasing order, and its lead.
    values : shape (contexts, periods), without data errors. `cleaned` also lacks outliers.
    slots, target_slots : for each season, the slots of `values` and of the rows.
    phases, target_phases : the same for the primary season, or zeros without one.
    """

    def __init__(
        self, history: SeriesHistory, series: Ints, origins: Ints, indices: Ints, leads: Ints
    ) -> None:
        calendar = history.calendar
        self.history, self.indices, self.leads = history, indices, leads
        values = history.get_contexts(series, origins, history.context_length)
        values = values[:, min(np.isnan(values).all(axis=0).argmin(), values.shape[1] - 2) :]
        values[find_data_errors(values)] = np.nan
        self.length = values.shape[1]
        self.counts = np.count_nonzero(~np.isnan(values), axis=1)
        self.zero_shares = get_zero_shares(values)
        self.is_intermittent = self.zero_shares > INTERMITTENT_ZERO_SHARE
        magnitudes = average_recent(np.abs(values))
        self.magnitudes = np.where(magnitudes > 0, magnitudes, 1.0)
        self.values = values / self.magnitudes[:, None]

        periods = np.arange(origins.min() - self.length + 1, origins.max() + 1)
        columns = origins[:, None] - periods[0] + np.arange(1 - self.length, 1)
        targets = origins[indices] + leads
        self.seasons, self.season_length = calendar.seasons, calendar.season_length
        self.slots = [calendar.get_slots(season, periods)[columns] for season in self.seasons]
        self.target_slots = [calendar.get_slots(season, targets) for season in self.seasons]
        self.phases = periods[columns] % self.season_length
        self.target_phases = targets % self.season_length

        self.is_outlier, decomposition = find_outliers(self.values, self.seasons, self.slots)
        self.season_strengths = decomposition.strengths
        self.cleaned = mask_refittable_outliers(self.values, self.is_outlier, self.season_length)

    def get_lags(self, values: Floats, cycle_length: int | Ints, skipped_count: int = 0) -> Floats:
        """Return the latest of `values` at each row's phase in a cycle, or NaN if it is missing."""
        columns = self.length - 1 - (-self.leads) % cycle_length - skipped_count * cycle_length
        return np.where(columns < 0, np.nan, values[self.indices, columns.clip(0)])


def average_recent(values: Floats, half_life: float = np.inf) -> Floats:
    """Return each row's exponentially weighted mean, or 0 if all of its values are missing."""
    weights = 0.5 ** (np.arange(values.shape[1])[::-1] / half_life).clip(max=900)
    is_present = ~np.isnan(values)
    return np.where(is_present, values, 0) @ weights / (is_present @ weights + 1e-300)


def get_last_values(values: Floats) -> Floats:
    """Return each row's last value that is not missing, or 0 if there is none."""
    columns = values.shape[1] - 1 - np.isnan(values[:, ::-1]).argmin(axis=1)
    return np.nan_to_num(values[np.arange(len(values)), columns])


def fill_missing(values: Floats, defaults: Floats) -> Floats:
    return np.where(np.isnan(values), defaults, values)
