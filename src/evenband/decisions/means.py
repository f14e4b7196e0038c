"""Each row's mean, calibrated so that the means add up to what held-out targets did.

A mean is a weighted sum of the row's quantiles. On a heavy tail it rests on the few most extreme
of them, and can be several times too high. So the weights are tilted, by the same rule for every
row, until the distributions' errors have the mean and the mean square that were observed. A tilt
keeps each mean within its row's range, and a row that is certain of one value keeps that value.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.core.outliers import SENTINEL_RATIO, is_sentinel
from evenband.core.parallel import split_into_blocks
from evenband.decisions.reference import cache_on_model, get_reference, require_distribution
from evenband.forecasting.model import get_exchangeable_model, is_forecast
from evenband.forecasting.totals import is_ensemble_forecast, predict_forecast_means
from evenband.models.interface import IntervalModel, iter_predictions
from evenband.models.prediction import Prediction

# 64 levels from 0.00005 to 0.99995, close together in the middle and in proportion in the tails.
_LOG_ODDS = np.sinh(np.linspace(-3, 3, 64))
_LEVELS = 1 / (1 + np.exp(-_LOG_ODDS))
_WEIGHTS = np.diff(np.r_[0, 1 / (1 + np.exp(-(_LOG_ODDS[1:] + _LOG_ODDS[:-1]) / 2)), 1])
_QUANTILE_BATCH_SIZE = 2**18


@dataclass(frozen=True)
class Distributions:
    """Each row's distribution, as `values` (rows, levels) with `weights` of the same shape."""

    values: Floats
    weights: Floats

    @cached_property
    def means(self) -> Floats:
        # Measured from the middle value, the mean of a row that has only one is exact.
        middle = self.values[:, len(_LEVELS) // 2]
        return middle + np.vecdot(self.values - middle[:, None], self.weights)

    @cached_property
    def scales(self) -> Floats:
        """The standard deviations."""
        return np.sqrt(np.vecdot((self.values - self.means[:, None]) ** 2, self.weights))


@dataclass(frozen=True)
class Tilt:
    """The `strengths` of the two tilts, and the `unit` of their errors.

    The reference rows' tilted distributions have standard deviations `scales`, and their means
    have `residuals`.
    """

    strengths: Floats
    unit: float
    scales: Floats
    residuals: Floats


def predict_means(model: IntervalModel, frame: pd.DataFrame) -> Floats:
    """Return each parsed row's calibrated mean."""
    require_distribution(model)
    means, mask = np.empty(len(frame)), is_ensemble_forecast(model, frame)
    if mask.any():
        means[mask] = predict_forecast_means(model, frame[mask])
    indices, others = np.flatnonzero(~mask), frame[~mask]
    for batch, prediction in iter_predictions(model, others):
        means[indices[batch]] = make_distributions(model, others.iloc[batch], prediction).means
    return means


def make_distributions(
    model: IntervalModel, frame: pd.DataFrame, prediction: Prediction
) -> Distributions:
    """Return the distributions of the `prediction` for `frame`, with the calibrated weights.

    The tilt is fitted on the calibration rows, so it does not apply to a forecast.
    """
    values = _compute_quantiles(model, prediction)
    weights = np.tile(_WEIGHTS, (len(frame), 1))
    if (mask := ~is_forecast(model, frame)).any():
        tilt = fit_tilt(get_exchangeable_model(model))
        errors = (values[mask] - prediction.point[mask, None]) / tilt.unit
        weights[mask] = _tilt_weights(tilt.strengths, _compute_tilt_basis(errors))
    return Distributions(values, weights)


@cache_on_model
def fit_tilt(model: IntervalModel) -> Tilt:
    """Find the weakest tilt that gives the reference rows' distributions the observed errors."""
    from scipy.optimize import least_squares

    reference, observed = get_reference(model), model.error_summary
    assert observed is not None
    prediction = model.predict(reference.frame)
    values = _compute_quantiles(model, prediction)
    unit = observed.root_mean_square or 1.0
    errors = (values - prediction.point[:, None]) / unit
    basis = _compute_tilt_basis(errors)

    def compute_residuals(strengths: Floats) -> Floats:
        weights = _tilt_weights(strengths, basis)
        mean, square = np.vecdot(weights, errors).mean(), np.vecdot(weights, errors**2).mean()
        # Tolerances: a tenth of a standard error for the mean, and one for the mean square.
        mean_residual = 10 * (mean * unit - observed.mean) / observed.standard_error
        square_residual = np.log(square + 1e-12) / max(observed.relative_error, 0.01)
        return np.r_[mean_residual, square_residual, strengths]

    strengths = np.zeros(2)
    if observed.standard_error > 0:
        strengths = least_squares(compute_residuals, strengths, xtol=1e-4, ftol=1e-6).x
    tilted = Distributions(values, _tilt_weights(strengths, basis))
    residuals = np.where(is_sentinel(reference.y), 0, reference.y - tilted.means)
    if len(model.split_models) > 1:
        # Only the first fold has not trained on these rows.
        residuals += prediction.point - model.split_models[0].predict(reference.frame).point
    return Tilt(strengths, unit, tilted.scales, residuals)


def _compute_tilt_basis(errors: Floats) -> Floats:
    """Return the two ways to change the log weights: towards one side, and towards the far tails.

    Both grow as a logarithm, so a row with a far wider distribution is not overwhelmed.
    """
    return np.array([np.arcsinh(errors / 3), np.log1p((errors / 10) ** 2)])


def _tilt_weights(strengths: Floats, basis: Floats) -> Floats:
    logs = strengths[0] * basis[0] + strengths[1] * basis[1]
    weights = _WEIGHTS * np.exp(logs - logs.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _compute_quantiles(model: IntervalModel, prediction: Prediction) -> Floats:
    """Return the rows' quantiles at `_LEVELS`, clipped where a sentinel target sets them."""
    point = prediction.point[:, None]
    parts = split_into_blocks(len(_LEVELS), _QUANTILE_BATCH_SIZE // max(len(point), 1) + 1)
    # One memory order gives one order of summation, whichever model made the prediction.
    values = np.asfortranarray(np.hstack([prediction.quantiles(_LEVELS[part]) for part in parts]))
    if model.error_summary and (max_error := model.error_summary.max_error):
        is_valid = np.abs(values - point) < np.sqrt(SENTINEL_RATIO) * max_error
        values = np.where(is_valid, values, values.clip(point - max_error, point + max_error))
    return values
