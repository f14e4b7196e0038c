"""The request handler of a registered model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from evenband.decisions import forecasts
from evenband.decisions.multi_target import flatten_targets
from evenband.errors import EvenbandError
from evenband.estimator import IntervalRegressor, load
from evenband.features.parse_options import ParseOptions
from evenband.io.names import find_column_indices
from evenband.tracking.signature import PARAM_TYPES


def open_model(
    directory: str, trusted: Sequence[str]
) -> Callable[[pd.DataFrame, Mapping[str, Any]], pd.DataFrame]:
    """Load a saved model, and return the handler for a request's rows and `params`."""
    model = load(directory, trusted)

    def handle_request(rows: pd.DataFrame, params: Mapping[str, Any]) -> pd.DataFrame:
        try:
            return _replace_non_finite(_predict(model, rows, _parse_params(params)))
        except EvenbandError as error:
            # The server hides the message of any other exception type.
            raise MlflowException.invalid_parameter_value(str(error)) from error

    return handle_request


def _parse_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the request set. A signature's defaults are None, "" or False."""
    options = {k: v for k, v in params.items() if v is not False and v not in (None, "")}
    if unknown := sorted(options.keys() - PARAM_TYPES):
        raise EvenbandError(
            f"Unknown key {unknown[0]!r} in params. Valid keys: {', '.join(PARAM_TYPES)}."
        )
    if "over_column" in options:
        if "over" in options:
            raise EvenbandError("params has both over and over_column. Give only one.")
        options["over"] = options.pop("over_column")
    return options


def _predict(model: IntervalRegressor, rows: pd.DataFrame, options: dict[str, Any]) -> pd.DataFrame:
    parse_options, alpha = ParseOptions(source_format="server"), options.pop("alpha", None)
    total, by = options.pop("total", False), options.pop("by", None)
    if "horizon" in options:
        return _forecast(model, parse_options.attach(rows.copy()), alpha, total, by, options)
    if not (total or by):
        return model.answer(rows, parse_options, alpha, **options)
    if options:
        raise EvenbandError(f"params cannot combine total or by with {', '.join(options)}.")
    labels = rows.iloc[:, find_column_indices([by], rows.columns.tolist())] if by else None
    totals = model.predict_total(
        model.model_.pipeline.parse_frame(rows, parse_options), labels, alpha
    )
    return flatten_targets(totals).reset_index(drop=not by, allow_duplicates=True)


def _forecast(
    model: IntervalRegressor,
    rows: pd.DataFrame,
    alpha: float | None,
    total: bool,
    by: str | None,
    options: dict[str, Any],
) -> pd.DataFrame:
    """Return the forecast table, or each series' total. Any `rows` hold future covariates."""
    horizon, quantiles = options.pop("horizon"), options.pop("quantiles", "")
    if unused := [*options, *(["by"] if by else [])]:
        raise EvenbandError(f"params cannot combine horizon with {', '.join(unused)}.")
    future = forecasts.prepare_future_rows(model.model_, horizon, rows if rows.size else None)
    compute = forecasts.compute_horizon_totals if total else forecasts.compute_forecast
    return compute(model.model_, future, model.alpha if alpha is None else alpha, quantiles)


def _replace_non_finite(response: pd.DataFrame) -> pd.DataFrame:
    """Replace each infinite or missing value, which JSON cannot represent, with None."""
    non_finite = response.isna() | response.isin([math.inf, -math.inf])
    return response.astype(object).mask(non_finite, None) if non_finite.any(axis=None) else response
