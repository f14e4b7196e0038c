"""Means, samples and totals of the rows that the ensemble forecasts."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.core.randomness import create_generator
from evenband.forecasting.forecaster import EnsembleForecaster, stretch_tails
from evenband.forecasting.model import get_exchangeable_model, get_forecast, is_forecast
from evenband.forecasting.paths import JointForecast
from evenband.models.interface import IntervalModel

_MIN_PATH_COUNT, _MAX_PATH_COUNT, _MAX_DRAW_COUNT = 400, 8000, 2**24
_GROUP_BATCH_SIZE = 2**14


def is_ensemble_forecast(model: IntervalModel, frame: pd.DataFrame) -> Bools:
    """Return a mask of the parsed rows that the functions of this module serve."""
    forecast = get_forecast(model)
    if forecast is None or not isinstance(forecast.forecaster, EnsembleForecaster):
        return np.zeros(len(frame), bool)
    return is_forecast(model, frame)


def predict_forecast_means(model: IntervalModel, frame: pd.DataFrame) -> Floats:
    """Return each row's mean."""
    return model.options.clip(_predict_jointly(model, frame).means)


def draw_forecast_samples(
    model: IntervalModel, frame: pd.DataFrame, count: int, generator: np.random.Generator
) -> Floats:
    """Return `count` joint sample paths, shape (rows, count). Those of counts are whole numbers."""
    forecast, samples = _predict_jointly(model, frame), np.empty((len(frame), count))
    for rows, draws in forecast.sample_paths(count, generator):
        # Rounding at random keeps the mean.
        samples[rows] = (
            np.floor(draws + generator.random(draws.shape)) if forecast.is_integer else draws
        )
    return model.options.clip(samples)


def predict_forecast_totals(
    model: IntervalModel, frame: pd.DataFrame, codes: Ints, levels: Floats
) -> Floats:
    """Return each group's mean and its quantiles at `levels`, shape (groups, 1 + levels).

    `codes` number the rows' groups from 0. A group without rows has the total 0.
    """
    forecast, sizes = _predict_jointly(model, frame), np.bincount(codes)
    means = np.bincount(codes, model.options.clip(forecast.means))
    quantiles = np.zeros((len(sizes), len(levels)))
    count = int(np.clip(_MAX_DRAW_COUNT // len(frame), _MIN_PATH_COUNT, _MAX_PATH_COUNT))
    for start in range(0, len(sizes), _GROUP_BATCH_SIZE):
        groups = slice(start, start + _GROUP_BATCH_SIZE)
        members = np.flatnonzero((codes >= start) & (codes < groups.stop) & (sizes[codes] > 1))
        if not len(members):
            continue
        sums, generator = np.zeros((len(sizes[groups]), count)), create_generator(0, "totals")
        for rows, draws in forecast.take(members).sample_paths(count, generator):
            indices = codes[members[rows]] - start
            order = np.argsort(indices, kind="stable")
            present, starts = np.unique(indices[order], return_index=True)
            sums[present] += np.add.reduceat(model.options.clip(draws)[order], starts)
        quantiles[groups] = np.quantile(sums, levels, axis=1).T
    # The total of one row has that row's own quantiles.
    if len(single := np.flatnonzero(sizes[codes] == 1)):
        quantiles[codes[single]] = model.predict(frame.iloc[single]).quantiles(levels)
    return np.column_stack([means, quantiles.round() + 0.0 if forecast.is_integer else quantiles])


def _predict_jointly(model: IntervalModel, frame: pd.DataFrame) -> JointForecast:
    forecast = get_forecast(model)
    assert forecast is not None
    prediction = forecast.predict_with_forecaster(get_exchangeable_model(model), frame)
    joint = prediction.batch.forecast
    return replace(joint, quantiles=stretch_tails(joint.quantiles, prediction.multipliers))
