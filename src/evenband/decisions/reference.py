"""What means, totals and attributions share: the reference rows, and results cached from them."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from evenband.arrays import Ints
from evenband.errors import EvenbandError
from evenband.features.frames import ColumnArray, find_missing
from evenband.models.interface import IntervalModel
from evenband.models.prediction import NO_DISTRIBUTION_MESSAGE
from evenband.models.training_statistics import ReferenceSample

Result = TypeVar("Result")

_BIN_COUNT = 8


def require_distribution(model: IntervalModel) -> None:
    """Reject a model whose predictions have no quantiles, and name the remedy."""
    if model.has_distribution:
        return
    predictor = model.split_models[0].predictor
    if predictor.is_scored and predictor.fitted.has_distribution:
        raise EvenbandError(
            "This model has only its intervals calibrated. For quantiles, probabilities, samples, "
            "means and totals, calibrate it again."
        )
    raise EvenbandError(NO_DISTRIBUTION_MESSAGE)


def get_reference(model: IntervalModel) -> ReferenceSample:
    """Return the model's sample of its calibration rows."""
    if model.reference is None:
        raise EvenbandError(
            "This model has no sample of its calibration rows. For means, totals and attributions, "
            "calibrate it again."
        )
    return model.reference


def cache_on_model(compute: Callable[[IntervalModel], Result]) -> Callable[[IntervalModel], Result]:
    """Cache a function's result on the model, as `cached_property` would. It is never saved."""

    @wraps(compute)
    def get_cached(model: IntervalModel) -> Result:
        if compute.__name__ not in vars(model):
            vars(model)[compute.__name__] = compute(model)
        return vars(model)[compute.__name__]

    return get_cached


def concatenate_columns(first: pd.Series, second: pd.Series) -> pd.Series:
    """Return one column after the other. Two categorical columns give a categorical one."""
    columns = [first, second]
    if first.dtype != second.dtype and all(column.dtype == "category" for column in columns):
        if first.cat.categories.dtype == second.cat.categories.dtype:
            return pd.Series(union_categoricals(columns, ignore_order=True))
        return pd.concat(columns, ignore_index=True).astype("category")
    return pd.concat(columns, ignore_index=True)


def bin_column(column: ColumnArray, reference_count: int) -> Ints:
    """Return a code for each cell: its label's, or its bin's among the first `reference_count`.

    Numbers and dates fall into eight ordered quantile bins. A missing value has the code 0.
    """
    if column.dtype.kind not in "fiumM":
        return pd.factorize(column)[0] + 1
    column = column.array if isinstance(column, pd.Series) else column
    is_present = ~find_missing(column)
    values = column[:reference_count][is_present[:reference_count]]
    ranks = np.arange(1, _BIN_COUNT) * len(values) // _BIN_COUNT
    edges = values[values.argsort()[ranks]] if len(values) else values
    codes = np.zeros(len(column), np.intp)
    codes[is_present] = edges.searchsorted(column[is_present], side="right") + 1
    return codes
