"""Intervals and quantiles of any number of rows, and the validation of their levels."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.conformal.rank import get_min_calibration_size, require_alpha, require_scores
from evenband.decisions.diagnostics import list_warnings
from evenband.decisions.reference import require_distribution
from evenband.errors import EvenbandError
from evenband.forecasting.totals import is_ensemble_forecast
from evenband.models.interface import IntervalModel, iter_predictions


def predict_columns(
    model: IntervalModel,
    frame: pd.DataFrame,
    alphas: Sequence[float] = (),
    levels: Sequence[float] = (),
    with_point: bool = False,
) -> Floats:
    """Return the point, both bounds at each of `alphas`, then the quantiles at `levels`.

    The shape is (rows, values).
    """
    check_request(model, frame, alphas, levels, stacklevel=4)
    result = np.empty((with_point + 2 * len(alphas) + len(levels), len(frame)))
    for batch, prediction in iter_predictions(model, frame, guaranteed=True):
        columns = [prediction.point] if with_point else []
        columns += [bound for alpha in alphas for bound in prediction.interval(alpha)]
        if levels:
            columns += list(prediction.quantiles(np.array(levels)).T)
        for destination, values in zip(result, columns, strict=True):
            destination[batch] = values
    return result.T


def parse_levels(model: IntervalModel, levels: Any) -> list[float]:
    """Return the distinct quantile levels, in the order given."""
    require_distribution(model)
    array = np.ravel(levels)
    if array.dtype.kind != "f" or not len(array) or not ((array > 0) & (array < 1)).all():
        raise EvenbandError(f"The quantiles are {levels!r}; give levels such as 0.5 and 0.95.")
    return pd.unique(array.astype(str).astype(float)).tolist()


def check_request(
    model: IntervalModel,
    frame: pd.DataFrame,
    alphas: Sequence[float],
    levels: Sequence[float] = (),
    stacklevel: int = 3,
) -> None:
    """Reject a level that needs more calibration rows, and warn of rows with no useful interval."""
    size, tails = model.calibration_sizes[None], list(alphas)
    if len(frame) and is_ensemble_forecast(model, frame).all():
        # Forecasts do not depend on the calibration rows.
        size = sys.maxsize
    for alpha in alphas:
        require_scores(size, require_alpha(alpha))
        warn_of_large_alpha(alpha, stacklevel + 1)
    for level in levels:
        tails.append(round(min(level, 1 - level), 12))
        if size < (min_size := get_min_calibration_size(tails[-1])):
            raise EvenbandError(
                f"The quantile at {level} requires at least {min_size} calibration rows; got "
                f"{size}."
            )
    if not tails:
        raise EvenbandError("alpha is an empty list. Give at least one level, such as 0.1.")
    for message in list_warnings(model, frame, min(tails)):
        warnings.warn(message, stacklevel=stacklevel)


def warn_of_large_alpha(alpha: float, stacklevel: int = 3) -> None:
    """Warn if `alpha` looks like a coverage level."""
    if alpha > 0.5:
        warnings.warn(
            f"alpha = {alpha} asks for intervals that miss {alpha:.0%} of rows. Did you mean "
            f"alpha = {1 - alpha:.6g}, which covers {alpha:.0%}?",
            stacklevel=stacklevel,
        )
