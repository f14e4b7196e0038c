"""A model's forecast state: row routing and predictions."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.forecasting.forecaster import EnsembleForecaster
from evenband.forecasting.periods.preparation import Preparation
from evenband.forecasting.regression.forecaster import Forecaster
from evenband.forecasting.regression.schema import format_series_names, take_or_first, to_floats
from evenband.forecasting.series_table import SeriesTable
from evenband.forecasting.tracking import DriftTracker, ObservationLog, QuantileTracker
from evenband.models.interface import IntervalModel
from evenband.models.prediction import Prediction, route_rows


@dataclass(frozen=True)
class UpdateCounts:
    """Counts of new, repeated and corrected actuals, and of the misses among those evaluated."""

    new: int = 0
    repeated: int = 0
    corrected: int = 0
    evaluated: int = 0
    below: int = 0
    above: int = 0


@dataclass(frozen=True)
class Forecast:
    """A model's time series state, and the actuals that it has received.

    Attributes
    ----------
    time_column : the time column, or None if rows are taken in their order of arrival.
    recent_start, history_end : the start and the end of the last fifth of the history.
    is_unordered : whether actuals have shown that the time is not their order, as with a birth
        date.
    exchangeable_end : the latest time that is plausible for a row exchangeable with the history.
    forecaster : predicts rows after `history_end`. It is None if the history is stationary.
    uses_base_model : whether the forecaster builds on the predictions of the user's base model.
    quantile_tracker : the thresholds of the forecaster's tails.
    drift_tracker : the level and tails of all other rows, once they have had actuals.
    key_kind : what an actual's key is computed from: its "time" and series, its whole "row", or,
        if the training rows have duplicates, its "batch".
    backtest : the period, rows, coverage and width of the latest history's forecasts.
    backtest_errors : the origin, period, series and scaled error of forecasts made with no actuals,
        and the scale of their noise in the target's units.
    summary_lines : the lines that `evenband fit` prints.
    constant_columns : the value of each column that was constant in the history, and that becomes
        a series column if a second series arrives. None means that `fit` did not record them.
    standby_forecaster : the forecaster for that second series, if `forecaster` is None.
    batch_sizes : the number of new actuals in each of the latest updates.
    series_ends : the last time of each series in the history, if those differ.
    series_margin : how long after such an end a row may still be exchangeable with the history.
    series_table : each series' constant columns, end and latest actuals.
    preparation : how rows become actuals: sums of transactions, zeros and exclusions.
    """

    time_column: str | None = None
    recent_start: float = 0.0
    history_end: float = 0.0
    is_unordered: bool = False
    exchangeable_end: float = 0.0
    forecaster: EnsembleForecaster | Forecaster | None = None
    uses_base_model: bool = False
    quantile_tracker: QuantileTracker = field(default_factory=QuantileTracker)
    drift_tracker: DriftTracker | None = None
    key_kind: str = "row"
    observation_log: ObservationLog = field(default_factory=ObservationLog)
    update_counts: UpdateCounts = field(default_factory=UpdateCounts)
    backtest: pd.DataFrame | None = None
    backtest_errors: pd.DataFrame | None = None
    summary_lines: list[str] = field(default_factory=list)
    constant_columns: dict[str, str] | None = None
    standby_forecaster: Forecaster | None = None
    batch_sizes: list[int] = field(default_factory=list)
    series_ends: Floats | None = None
    series_margin: float = 0.0
    series_table: SeriesTable | None = None
    preparation: Preparation | None = None

    def get_series_indices(self, frame: pd.DataFrame) -> Ints:
        """Return the index of each typed row's series, or 0 for a new one."""
        if self.forecaster is None:
            return np.ones(len(frame), int)
        schema = self.forecaster.schema
        names = format_series_names(frame, schema.series_columns)
        return np.array([schema.series_indices.get(name, 0) for name in names], int)

    def get_history_ends(self, frame: pd.DataFrame) -> Floats:
        """Return the time at which the history of each typed row's series ends."""
        ends = np.full(len(frame), self.history_end)
        if self.series_ends is not None:
            rows = np.flatnonzero(to_floats(frame[self.time_column]) <= self.history_end)
            if len(rows):
                series = self.get_series_indices(frame.iloc[rows])
                ends[rows] = take_or_first(self.series_ends, series)
        return ends

    def get_adjusted_mask(self, frame: pd.DataFrame) -> Bools:
        """Return a mask of the typed rows that `predict` serves. Others are not adjusted."""
        if self.drift_tracker is None:
            return self.get_forecast_mask(frame)
        if self.is_unordered or self.time_column is None:
            return np.ones(len(frame), bool)
        return to_floats(frame[self.time_column]) > self.history_end

    def get_forecast_mask(self, frame: pd.DataFrame) -> Bools:
        """Return a mask of the typed rows that the forecaster predicts."""
        if self.forecaster is None or self.time_column is None:
            return np.zeros(len(frame), bool)
        return to_floats(frame[self.time_column]) > self.get_history_ends(frame)

    def predict(
        self, model: IntervalModel, frame: pd.DataFrame, guaranteed: bool = False
    ) -> Prediction:
        """Return the prediction for typed rows that are all `later`."""
        return route_rows(
            frame,
            self.get_forecast_mask(frame),
            partial(self.predict_with_forecaster, model, guaranteed=guaranteed),
            partial(self.predict_with_drift, model, guaranteed=guaranteed),
        )

    def predict_with_forecaster(
        self, model: IntervalModel, frame: pd.DataFrame, guaranteed: bool = False
    ) -> ForecastPrediction:
        assert self.forecaster is not None
        table = self.forecaster.schema.encode(frame)
        base_predictions = model.predict(frame).point if self.uses_base_model else None
        # After an update, new rows are no longer treated as exchangeable with the history.
        ends = self.get_history_ends(frame)
        ends = np.where(ends < self.history_end, ends + self.series_margin, self.exchangeable_end)
        boundary_indices = np.flatnonzero(
            (table.time <= ends) & (self.update_counts.evaluated == 0)
        )
        return ForecastPrediction(
            forecaster=self.forecaster,
            batch=self.forecaster.predict(table, base_predictions),
            multipliers=self.quantile_tracker.get_multipliers(
                len(frame), model.split_models[0].group_rows(frame), table.series
            ),
            boundary_indices=boundary_indices,
            conformal=model.predict(frame.iloc[boundary_indices], guaranteed)
            if len(boundary_indices)
            else None,
            conformal_has_quantiles=model.has_distribution,
        )

    def predict_with_drift(
        self, model: IntervalModel, frame: pd.DataFrame, guaranteed: bool = False
    ) -> DriftAdjustedPrediction:
        drift = self.drift_tracker or DriftTracker(half_width=0.0)
        multipliers = drift.quantile_tracker.get_multipliers(
            len(frame), model.split_models[0].group_rows(frame)
        )
        return DriftAdjustedPrediction(model.predict(frame, guaranteed), drift, multipliers)

    def get_leads_and_series(self, frame: pd.DataFrame) -> tuple[Ints, Ints]:
        """Return each row's number of periods after the latest actual, and its series."""
        if self.forecaster is None:
            return np.ones(len(frame), int), np.zeros(len(frame), int)
        schema = self.forecaster.schema.add_series(frame)
        table = schema.encode(frame)
        latest = max(self.forecaster.latest_time, self.history_end)
        return schema.count_periods(np.nan_to_num(table.time - latest)), table.series

    def get_summary_lines(self) -> list[str]:
        """Return the summary lines that report the backtest."""
        return self.summary_lines


@dataclass(frozen=True)
class ForecastPrediction:
    """The forecaster's prediction, joined with the conformal one for `boundary_indices`.

    Those rows are so close to the end of the history that they may be exchangeable with it.
    """

    forecaster: EnsembleForecaster | Forecaster
    batch: Any
    multipliers: Floats
    boundary_indices: Ints
    conformal: Prediction | None
    conformal_has_quantiles: bool

    @cached_property
    def point(self) -> Floats:
        return self.forecaster.compute_quantiles(self.batch, np.array([0.5]), self.multipliers)[
            :, 0
        ]

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        levels = np.array([alpha / 2, 1 - alpha / 2])
        lower, upper = self.forecaster.compute_quantiles(self.batch, levels, self.multipliers).T
        if self.conformal is not None:
            conformal_lower, conformal_upper = self.conformal.interval(alpha)
            lower[self.boundary_indices] = np.minimum(lower[self.boundary_indices], conformal_lower)
            upper[self.boundary_indices] = np.maximum(upper[self.boundary_indices], conformal_upper)
        return lower, upper

    def quantiles(self, levels: Floats) -> Floats:
        quantiles = self.forecaster.compute_quantiles(self.batch, levels, self.multipliers)
        if self.conformal is not None and self.conformal_has_quantiles:
            levels = levels[self.boundary_indices] if levels.ndim == 2 else levels
            candidates = quantiles[self.boundary_indices], self.conformal.quantiles(levels)
            quantiles[self.boundary_indices] = np.where(
                levels < 0.5, np.minimum(*candidates), np.maximum(*candidates)
            )
        return quantiles


@dataclass(frozen=True)
class DriftAdjustedPrediction:
    """A base prediction, shifted by the error level, with a multiplier for each tail."""

    base: Prediction
    drift: DriftTracker
    multipliers: Floats

    @cached_property
    def point(self) -> Floats:
        return self.base.point + self.drift.level

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        lower, upper = self.base.interval(alpha)
        return self._adjust_bounds(lower[:, None], 0)[:, 0], self._adjust_bounds(upper[:, None], 1)[
            :, 0
        ]

    def quantiles(self, levels: Floats) -> Floats:
        quantiles = self.base.quantiles(levels)
        centre = self.base.point[:, None]
        lower, upper = self._adjust_bounds(quantiles, 0), self._adjust_bounds(quantiles, 1)
        is_lower = (quantiles < centre) | ((quantiles == centre) & (levels < 0.5))
        return np.where(is_lower, lower, upper)

    def _adjust_bounds(self, bounds: Floats, tail: int) -> Floats:
        sign, multipliers = 2 * tail - 1, self.multipliers[:, tail, None]
        distance = (sign * (bounds - self.base.point[:, None])).clip(0)
        # The additive term moves a bound whose distance from the point is zero.
        offset = (multipliers - 1).clip(0) * self.drift.half_width / 10
        offset = offset + (multipliers - 1) * np.where(np.isinf(distance), 0, distance)
        return bounds + self.drift.level + sign * offset
