"""The model that routes rows after the history to a forecast, and all others to its base."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools
from evenband.features.rows import Rows
from evenband.forecasting.forecaster import EnsembleForecaster
from evenband.forecasting.state import Forecast
from evenband.forecasting.updating import update_after_calibration, update_forecast
from evenband.io.names import format_names, normalize_name
from evenband.models.dataset import Dataset
from evenband.models.error_summary import ErrorSummary
from evenband.models.interface import IntervalModel
from evenband.models.prediction import Prediction, clip_prediction, route_rows
from evenband.models.split import SplitModel


@dataclass(frozen=True)
class ForecastModel(IntervalModel):
    """A `base` model for exchangeable rows, and the `forecast` for later ones."""

    base: IntervalModel
    forecast: Forecast

    @property
    def split_models(self) -> Sequence[SplitModel]:
        return self.base.split_models

    @property
    def error_summary(self) -> ErrorSummary | None:
        return self.base.error_summary

    def map_split_models(self, function: Callable[[SplitModel], SplitModel]) -> Self:
        return replace(self, base=self.base.map_split_models(function))

    def predict(self, frame: pd.DataFrame, guaranteed: bool = False) -> Prediction:
        predict_later = partial(self.forecast.predict, self.base, guaranteed=guaranteed)
        predict_base = partial(self.base.predict, guaranteed=guaranteed)
        prediction = route_rows(
            frame, self.forecast.get_adjusted_mask(frame), predict_later, predict_base
        )
        return clip_prediction(prediction, self.options)

    def calibrate(self, dataset: Dataset) -> Self:
        base = self.base.calibrate(dataset)
        return type(self)(base, update_after_calibration(base, self.forecast, dataset))


def update_model(model: IntervalModel, rows: Rows, actuals: Any) -> IntervalModel:
    """Return the model, updated with the `actuals` of these unparsed rows."""
    base, forecast = get_exchangeable_model(model), get_forecast(model)
    if forecast is not None and forecast.preparation is not None:
        preparation, rows, actuals = forecast.preparation.prepare_batch(
            base.pipeline, forecast.series_table, rows, actuals
        )
        forecast = replace(forecast, preparation=preparation)
    forecast = update_forecast(base, forecast, rows, actuals)
    return base if forecast is None else ForecastModel(base, forecast)


def parse_rows(model: IntervalModel, rows: Rows) -> pd.DataFrame:
    """Return the parsed rows. Covariates may be absent if the ensemble forecasts every row."""
    forecast = get_forecast(model)
    forecaster = forecast and forecast.forecaster
    if isinstance(forecaster, EnsembleForecaster) and isinstance(rows, pd.DataFrame):
        schema, present = forecaster.schema, {normalize_name(name) for name in rows.columns}
        covariates = [
            name
            for name in (*schema.numeric_columns, *schema.label_indices)
            if name in model.pipeline.names and name not in schema.series_columns
        ]
        if absent := [name for name in covariates if normalize_name(name) not in present]:
            frame = model.pipeline.parse_frame(rows.assign(**dict.fromkeys(absent, np.nan)))
            if is_forecast(model, frame).all():
                message = f"X lacks {format_names(absent)}, so the forecast is made without it."
                warnings.warn(message, stacklevel=4)
                return frame
    return model.pipeline.parse_frame(rows)


def get_exchangeable_model(model: IntervalModel) -> IntervalModel:
    """Return the model without its forecast."""
    return model.base if isinstance(model, ForecastModel) else model


def get_forecast(model: IntervalModel) -> Forecast | None:
    """Return the model's forecast, if it has a time column or has been updated."""
    return model.forecast if isinstance(model, ForecastModel) else None


def is_forecast(model: IntervalModel, frame: pd.DataFrame) -> Bools:
    """Return a mask of the parsed rows that the model's forecaster predicts."""
    forecast = get_forecast(model)
    return np.zeros(len(frame), bool) if forecast is None else forecast.get_forecast_mask(frame)


def list_libraries(model: IntervalModel) -> list[str]:
    """Return the distributions that the model's experts need, besides evenband's own."""
    return (
        ["chronos-forecasting", "torch"] if model.options.pretrained and get_forecast(model) else []
    )


def get_index_columns(model: IntervalModel) -> list[str]:
    """Return the time and series columns, whose training range does not limit a forecast."""
    if (forecast := get_forecast(model)) is None or forecast.time_column is None:
        return []
    return [
        forecast.time_column,
        *(forecast.forecaster.schema.series_columns if forecast.forecaster else ()),
    ]
