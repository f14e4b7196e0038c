"""Validates row weights, and passes them to the user's estimator."""

from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import parse_numbers
from evenband.features.rows import Rows, as_vector
from evenband.io.cells import raise_cell_error


def parse_weights(values: Any, rows: Rows, name: str = "sample_weight") -> Floats:
    """Return a finite, non-negative weight for each row, with a maximum of 1."""
    weights = as_vector(values, rows, name)
    if negative_count := np.count_nonzero(weights < 0):
        raise EvenbandError(f"{name} is negative in {negative_count} of {len(weights)} rows.")
    if not weights.any():
        raise EvenbandError(f"{name} is zero in every row. At least one weight must be positive.")
    return weights / weights.max()


def parse_weight_cells(cells: pd.Series, options: ParseOptions) -> Floats:
    """Return the weights in a file's column."""
    weights = parse_numbers(cells, options)
    if (is_invalid := ~(weights >= 0)).any():
        message = "is no weight. Give a number that is 0 or more, or delete the row."
        raise_cell_error(cells.fillna(""), is_invalid, message)
    return weights


def make_weight_parameters(estimator: Any, weights: Floats | None) -> dict[str, Floats]:
    """Return the keyword arguments that give `weights`, with a mean of 1, to `estimator.fit`."""
    from sklearn import get_config
    from sklearn.frozen import FrozenEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if weights is None or isinstance(estimator, FrozenEstimator):
        return {}
    if isinstance(estimator, Pipeline):
        step_name, step = estimator.steps[-1]
        prefix = "" if get_config()["enable_metadata_routing"] else f"{step_name}__"
        return {prefix + key: value for key, value in make_weight_parameters(step, weights).items()}
    # A wrapper, such as GridSearchCV, forwards its keyword arguments.
    inner = getattr(estimator, "regressor", None), getattr(estimator, "estimator", None)
    if not has_fit_parameter(estimator, "sample_weight"):
        if (wrapped := next((each for each in inner if each is not None), None)) is not None:
            return make_weight_parameters(wrapped, weights)
        raise EvenbandError(
            f"{type(estimator).__name__}.fit takes no sample_weight. Use an estimator that does, "
            "such as Ridge or HistGradientBoostingRegressor, or leave out estimator=."
        )
    return {"sample_weight": weights / weights.mean()}
