"""The values that a forecast's figures show: each series' history and fan, and their total."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.decisions.intervals import predict_columns
from evenband.decisions.totals import predict_totals
from evenband.errors import EvenbandError
from evenband.forecasting.future import FutureRows, convert_times, format_labels
from evenband.models.interface import IntervalModel
from evenband.models.multi_target import MultiTargetModel

_INNER_ALPHAS = (0.2, 0.5)
# The history that is drawn is this many horizons long, and at least a season and a few periods.
_HISTORY_RATIO, _MIN_HISTORY_LENGTH = 3, 42
# The total of one of the last periods is drawn if about as many series as usual have an actual.
_MIN_REPORTED_SHARE = 0.9


@dataclass(frozen=True)
class Fan:
    """A history and its forecast. `bands` maps each coverage to bounds of shape (periods, 2)."""

    label: str
    history_times: np.ndarray
    history: Floats
    times: np.ndarray
    point: Floats
    bands: dict[float, Floats]


@dataclass(frozen=True)
class ForecastData:
    """Computes fans and totals on demand. A `position` is an index into `future.series`."""

    model: IntervalModel
    future: FutureRows
    alpha: float

    def __post_init__(self) -> None:
        if isinstance(self.model, MultiTargetModel):
            raise EvenbandError(
                f"A plot or a report shows one target, and this model has {len(self.model.names)}. "
                "Use one of its estimators_, or fit one target."
            )

    @property
    def has_total(self) -> bool:
        """Whether there are several series, and the model can sum them."""
        return len(self.future.series) > 1 and self.model.has_distribution

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The parsed future rows."""
        return self.model.pipeline.parse_frame(self.future.rows)

    @cached_property
    def positions_by_size(self) -> Ints:
        """The series from the largest to the smallest, by their recent actuals."""
        return np.argsort(-self._sizes[self.future.series], kind="stable")

    def format_labels(self, positions: Ints) -> list[str]:
        """Return the label of each of these series."""
        return format_labels(self.future.table, self.future.series[positions])

    def compute_fans(self, positions: Ints) -> list[Fan]:
        """Return the fan of each of these series."""
        table, alphas = self.future.table, self._alphas
        values = predict_columns(self.model, self._select_rows(positions), alphas, with_point=True)
        values = values.reshape(len(positions), len(self.future.times), 1 + 2 * len(alphas))
        fans = []
        labels = self.format_labels(positions)
        for label, series, rows in zip(labels, self.future.series[positions], values, strict=True):
            mask = self._is_recent & (table.series == series)
            bands = {1 - alpha: rows[:, 2 * i + 1 : 2 * i + 3] for i, alpha in enumerate(alphas)}
            fans.append(
                self._make_fan(label, table.times[mask], table.actuals[mask], rows[:, 0], bands)
            )
        return fans

    def compute_total_fan(self) -> Fan:
        """Return the fan of the sum over the series that are forecast, period by period."""
        table, frame, alphas = self.future.table, self.frame, self._alphas
        mask = self._is_recent & np.isin(table.series, self.future.series)
        times, codes = np.unique(table.times[mask], return_inverse=True)
        reported = np.bincount(codes, self._sizes[table.series[mask]])
        is_complete = (times <= table.ends[self.future.series].min()) | (
            reported >= _MIN_REPORTED_SHARE * np.median(reported)
        )
        sums = np.bincount(codes, table.actuals[mask])

        periods = np.arange(len(frame)) % len(self.future.times)
        levels = [level for alpha in alphas[1:] for level in (alpha / 2, 1 - alpha / 2)]
        rows = predict_totals(self.model, frame, frame, periods, self.alpha, levels).to_numpy()
        bands = {1 - alpha: rows[:, 2 * i + 1 : 2 * i + 3] for i, alpha in enumerate(alphas)}
        label = f"Total of {len(self.future.series):,} series"
        return self._make_fan(label, times[is_complete], sums[is_complete], rows[:, 0], bands)

    def compute_totals(self, positions: Ints | None = None) -> Floats:
        """Return the horizon's sum and its bounds: for each of these series, or over all."""
        frame = self.frame if positions is None else self._select_rows(positions)
        by = None if positions is None else np.arange(len(frame)) // len(self.future.times)
        return predict_totals(self.model, frame, frame, by, self.alpha).to_numpy()

    @cached_property
    def _alphas(self) -> list[float]:
        return [self.alpha, *(alpha for alpha in _INNER_ALPHAS if alpha > 1.5 * self.alpha)]

    @cached_property
    def _is_recent(self) -> np.ndarray:
        table = self.future.table
        season_length = next((days for days in (7, 365) if days >= 7 * table.step), 0)
        # Daily data shows several weeks, and weekly data shows the same season of last year.
        span = max(_MIN_HISTORY_LENGTH, _HISTORY_RATIO * len(self.future.times)) * table.step
        return table.times >= table.end - max(span, 1.25 * season_length * table.is_date)

    @cached_property
    def _sizes(self) -> Floats:
        table, mask = self.future.table, self._is_recent
        sizes = np.bincount(table.series[mask], np.abs(table.actuals[mask]), len(table))
        return sizes.astype(float)

    def _select_rows(self, positions: Ints) -> pd.DataFrame:
        horizon = len(self.future.times)
        return self.frame.iloc[(positions[:, None] * horizon + np.arange(horizon)).ravel()]

    def _make_fan(
        self, label: str, times: Floats, history: Floats, point: Floats, bands: dict[float, Floats]
    ) -> Fan:
        table = self.future.table
        future_times = convert_times(table, self.future.times)
        return Fan(label, convert_times(table, times), history, future_times, point, bands)
