"""Exceedance probabilities and samples. Both invert the quantiles, so all three agree."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.core.parallel import split_into_blocks
from evenband.decisions.reference import require_distribution
from evenband.errors import EvenbandError
from evenband.forecasting.totals import draw_forecast_samples, is_ensemble_forecast
from evenband.models.interface import IntervalModel, find_small_groups, iter_predictions
from evenband.models.prediction import Prediction

# Probabilities are resolved to five decimal places.
_LEVEL_COUNT = 100_000
_SAMPLE_BATCH_SIZE = 2**18


def predict_exceedance(model: IntervalModel, frame: pd.DataFrame, thresholds: Floats) -> Floats:
    """Return the probability that each parsed row's target exceeds its threshold."""
    require_distribution(model)
    # A small group's outer quantiles are infinite, which bounds its probabilities away from 0.
    is_small = np.zeros(len(frame), bool)
    for indices in find_small_groups(model, frame, model.options.alpha / 2).values():
        is_small[indices] = True
    probabilities = np.empty(len(frame))
    for guaranteed in (False, True):
        indices = np.flatnonzero(is_small == guaranteed)
        for batch, prediction in iter_predictions(model, frame.iloc[indices], guaranteed):
            probabilities[indices[batch]] = _invert_quantiles(
                prediction, thresholds[indices[batch]]
            )
    return probabilities


def draw_samples(
    model: IntervalModel, frame: pd.DataFrame, sample_count: int, random_state: Any = None
) -> Floats:
    """Return draws from each row's distribution, of shape (rows, sample_count)."""
    require_distribution(model)
    if not isinstance(sample_count, Integral) or sample_count < 1:
        raise EvenbandError(f"n_samples is {sample_count!r}; it must be 1 or more.")
    # Inverse transform sampling, in place.
    generator, mask = np.random.default_rng(random_state), is_ensemble_forecast(model, frame)
    values, indices = generator.uniform(1e-12, 1, (len(frame), sample_count)), np.flatnonzero(~mask)
    for batch, prediction in iter_predictions(model, frame[~mask]):
        rows = indices[batch]
        for columns in split_into_blocks(sample_count, _SAMPLE_BATCH_SIZE // len(rows) + 1):
            values[rows, columns] = prediction.quantiles(values[rows, columns])
    if mask.any():
        values[mask] = draw_forecast_samples(model, frame[mask], sample_count, generator)
    return values


def _invert_quantiles(prediction: Prediction, thresholds: Floats) -> Floats:
    """Return one minus the highest level whose quantile is at most each row's threshold.

    So a probability is at most 1 − q exactly when the quantile at q suffices. NaN gives NaN.
    """
    # Bisection: the quantile at `low` is at most the threshold, and the one at `high` is above it.
    low, high = np.zeros(len(thresholds), int), np.full(len(thresholds), _LEVEL_COUNT)
    while (high - low > 1).any():
        middle = ((low + high) // 2).clip(1)
        is_below = prediction.quantiles(middle[:, None] / _LEVEL_COUNT)[:, 0] <= thresholds
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    probabilities = np.where(high == _LEVEL_COUNT, 0, (_LEVEL_COUNT - low) / _LEVEL_COUNT)
    return np.where(np.isnan(thresholds), np.nan, probabilities)
