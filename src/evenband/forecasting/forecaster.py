"""The ensemble as a forecaster of encoded rows, with the regression expert as a member."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats
from evenband.forecasting.backtest import Backtest
from evenband.forecasting.distribution import (
    LEVELS,
    MEDIAN_INDEX,
    integrate_quantiles,
    interpolate_quantiles,
)
from evenband.forecasting.ensemble import Ensemble, EnsemblePrediction, round_quantiles
from evenband.forecasting.history import NO_END
from evenband.forecasting.paths import JointForecast
from evenband.forecasting.regression.forecaster import ForecastBatch, Forecaster
from evenband.forecasting.regression.schema import EncodedRows, TimeSeriesSchema

REGRESSION_EXPERT = "regression"

# The regression expert declines a row if its missing covariates add this share of its error scale.
_MAX_MISSING_ERROR_SHARE = 0.5
# A new series is forecast from this many latest periods of all others.
_NEW_SERIES_PERIOD_COUNT = 7
# Those quantiles are stretched by sqrt(1 + this / series count), since few series show little.
_NEW_SERIES_INFLATION = 16


@dataclass(frozen=True)
class EnsembleBatch:
    """The forecast of some rows, with the regression expert's own, and that of the known series."""

    table: EncodedRows
    forecast: JointForecast
    regression: ForecastBatch | None
    is_known: Bools
    known: EnsemblePrediction | None


@dataclass(frozen=True)
class EnsembleForecaster:
    """Has the methods of the regression `Forecaster`, which alone serves irregular times.

    A series has the same index in `schema` and in the ensemble's history. Index 0 is a new series.
    `past_only_backtest` is the backtest without the covariates, if there are any.
    """

    schema: TimeSeriesSchema
    ensemble: Ensemble
    regression: Forecaster | None
    backtest: Backtest
    past_only_backtest: Backtest | None

    @property
    def floor(self) -> float:
        return self.ensemble.history.lower_limit

    @property
    def latest_time(self) -> float:
        """The time of the latest actual."""
        history = self.ensemble.history
        return float(history.calendar.to_times(history.ends.max(keepdims=True))[0])

    def predict(self, table: EncodedRows, base_predictions: Floats | None = None) -> EnsembleBatch:
        """Forecast rows. `base_predictions` are those of the user's model, if there is one."""
        history, regression, supplied = self.ensemble.history, None, {}
        periods = history.calendar.to_periods(table.time)
        series = np.where(table.series < history.series_count, table.series, 0)
        is_known = history.ends[series] > NO_END
        if self.regression is not None:
            regression = self.regression.predict(table, base_predictions)
            quantiles = self.regression.compute_quantiles(regression, LEVELS)
            is_usable = (
                self.regression.get_missing_error_shares(regression) < _MAX_MISSING_ERROR_SHARE
            )
            supplied = {
                REGRESSION_EXPERT: np.where(is_usable[:, None], quantiles, np.nan)[is_known]
            }
        else:
            quantiles = np.empty((len(table), len(LEVELS)))
            if not is_known.all():
                quantiles[:] = self._compute_pooled_quantiles()

        means, leads = np.empty(len(table)), (periods - history.ends.max()).clip(1)
        means[~is_known] = integrate_quantiles(quantiles[~is_known]).clip(self.floor)
        known = None
        if is_known.any():
            request = self.ensemble.request_rows(series[is_known], periods[is_known])
            known = self.ensemble.predict(request, supplied)
            quantiles[is_known], means[is_known] = known.quantiles, known.means
            leads[is_known] = known.leads
        forecast = JointForecast(
            quantiles,
            means,
            series,
            periods,
            leads,
            self.floor,
            history.is_integer,
            self.ensemble.dependence,
        )
        return EnsembleBatch(table, forecast, regression, is_known, known)

    def compute_quantiles(
        self, batch: EnsembleBatch, levels: Floats, multipliers: Floats | float = 1.0
    ) -> Floats:
        """Return quantiles, with each tail's distances from the median times `multipliers`."""
        quantiles = stretch_tails(batch.forecast.quantiles, multipliers)
        return round_quantiles(interpolate_quantiles(quantiles, levels), self.ensemble.history)

    def update(
        self, batch: EnsembleBatch, y: Floats, multipliers: Floats | float = 1.0
    ) -> tuple[Self, Floats]:
        """Return the updated forecaster, and `y` as the regression expert has counted it."""
        regression, counted = self.regression, y
        if regression is not None and batch.regression is not None:
            regression, counted = regression.update(batch.regression, y)
        updated = self._insert_actuals(batch.table, y, regression)
        if batch.known is not None:
            issued = stretch_tails(batch.forecast.quantiles, multipliers)[batch.is_known]
            ensemble = updated.ensemble.update_weights(batch.known, y[batch.is_known], issued)
            updated = replace(updated, ensemble=ensemble)
        return updated, counted

    def correct_actuals(self, table: EncodedRows, old: Floats, new: Floats) -> Self:
        """Return the forecaster that has the `new` actuals in place of the `old`."""
        regression = self.regression and self.regression.correct_actuals(table, old, new)
        return self._insert_actuals(table, new, regression)

    def extend_schema(self, schema: TimeSeriesSchema) -> Self:
        """Return the forecaster with a schema that has the same series, and maybe more."""
        regression = self.regression and self.regression.extend_schema(schema)
        return replace(self, schema=schema, regression=regression)

    def _insert_actuals(self, table: EncodedRows, y: Floats, regression: Forecaster | None) -> Self:
        periods, rows = self.ensemble.history.calendar.to_periods(table.time), table.series > 0
        ensemble = self.ensemble.insert_rows(table.series[rows], periods[rows], y[rows])
        return replace(self, ensemble=ensemble, regression=regression)

    def _compute_pooled_quantiles(self) -> Floats:
        """Return the quantiles of all series' latest values."""
        history = self.ensemble.history
        values = history.values[:, -max(_NEW_SERIES_PERIOD_COUNT, history.calendar.season_length) :]
        factor = np.sqrt(1 + _NEW_SERIES_INFLATION / history.series_count)
        return stretch_tails(np.nanquantile(values, LEVELS)[None], factor)[0].clip(self.floor)


def stretch_tails(quantiles: Floats, multipliers: Floats | float) -> Floats:
    """Multiply the distances from the median by the two `multipliers` of each row."""
    factors = np.broadcast_to(multipliers, (len(quantiles), 2))[:, (LEVELS > 0.5).astype(int)]
    medians = quantiles[:, MEDIAN_INDEX, None]
    return medians + (quantiles - medians) * factors
