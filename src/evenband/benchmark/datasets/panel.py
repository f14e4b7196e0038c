"""A panel: many series on one time grid, whose last periods are forecast at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError


@dataclass(frozen=True)
class PanelLayout:
    """The number of test periods, the seasonal period, and the columns that identify a row."""

    horizon: int
    season: int
    time: str = "time"
    series: str = "item"


@dataclass(frozen=True)
class Panel:
    """A panel's history, and the series and lead of each test row. It holds no test target.

    Attributes
    ----------
    layout : the horizon, the seasonal period and the key columns.
    history : targets of shape (series, periods), with NaN where a series has no row.
    train, test : row indices. A series whose scale is 0 or undefined has no test rows.
    test_series : each test row's index into `history`.
    test_leads : each test row's number of periods after the history, from 1.
    test_scales : the mean absolute seasonal difference in the history of each test row's series.
    """

    layout: PanelLayout
    history: Floats
    train: Ints
    test: Ints
    test_series: Ints
    test_leads: Ints
    test_scales: Floats

    @classmethod
    def from_rows(cls, frame: pd.DataFrame, y: Floats, layout: PanelLayout) -> Self:
        """Split the rows. Each distinct value of `layout.time` is one period."""
        keys = frame[[layout.series, layout.time]]
        if duplicate_count := keys.duplicated().sum():
            raise EvenbandError(
                f"{duplicate_count:,} rows repeat a pair of {layout.series!r} and {layout.time!r}. "
                "A panel needs at most one row for each series and period."
            )
        series, names = pd.factorize(frame[layout.series])
        periods, times = pd.factorize(frame[layout.time], sort=True)
        if (period_count := len(times) - layout.horizon) <= layout.season:
            raise EvenbandError(
                f"{layout.time!r} has {len(times)} periods, but horizon={layout.horizon} and "
                f"season={layout.season} need at least {layout.horizon + layout.season + 1}."
            )
        train = np.flatnonzero(periods < period_count)
        history = np.full((len(names), period_count), np.nan)
        history[series[train], periods[train]] = y[train]
        scales = pd.DataFrame(history.T).diff(layout.season).abs().mean().to_numpy()[series]
        test = np.flatnonzero((periods >= period_count) & (scales > 0))
        if not len(test):
            raise EvenbandError(
                f"No series with test rows changes over season={layout.season} periods in its "
                "history, so no score can be scaled."
            )
        leads = periods[test] - period_count + 1
        return cls(layout, history, train, test, series[test], leads, scales[test])
