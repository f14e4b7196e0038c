"""The forecast table: the next periods of each series, or their total."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from evenband.decisions.answers import compute_answers, split_levels
from evenband.decisions.intervals import check_request, parse_levels
from evenband.decisions.totals import predict_totals
from evenband.forecasting.future import FutureRows, build_future_rows, format_labels
from evenband.models.interface import IntervalModel
from evenband.models.multi_target import MultiTargetModel


def prepare_future_rows(model: IntervalModel, horizon: int, X_future: Any) -> FutureRows:
    """Return `build_future_rows`, and give its warnings to the caller of the public method."""
    future = build_future_rows(model, horizon, X_future)
    for message in future.warnings:
        warnings.warn(message, stacklevel=3)
    return future


def restore_rows(model: IntervalModel, future: FutureRows) -> pd.DataFrame:
    """Return the rows with their time in the form that `fit` was given, such as an index."""
    source = model.pipeline.time_source
    return future.rows if source is None else source.restore(future.rows)


def compute_forecast(
    model: IntervalModel, future: FutureRows, alpha: float, quantiles: Sequence[float] | str = ()
) -> pd.DataFrame:
    """Return the series columns, the time, the prediction, its bounds and each quantile."""
    if isinstance(model, MultiTargetModel):
        return _stack_targets(model, lambda each: compute_forecast(each, future, alpha, quantiles))
    table = future.table
    answers = compute_answers(model, future.rows, None, alpha, quantiles, None, False, False, False)
    keys, source = (
        future.rows[[*table.series_columns, table.time_column]],
        model.pipeline.time_source,
    )
    if source is not None and source.name == table.time_column:
        keys = source.restore(keys, with_index=False)
    result = _join_keys(keys, answers)
    result.attrs["ended"] = format_labels(table, future.ended_series)
    return result


def compute_horizon_totals(
    model: IntervalModel, future: FutureRows, alpha: float, quantiles: Sequence[float] | str = ()
) -> pd.DataFrame:
    """Return the series columns, and the sum of each series over the horizon with its quantiles."""
    if isinstance(model, MultiTargetModel):
        return _stack_targets(
            model, lambda each: compute_horizon_totals(each, future, alpha, quantiles)
        )
    quantiles, horizon = split_levels(quantiles), len(future.times)
    levels = parse_levels(model, quantiles) if len(quantiles) else []
    frame = model.pipeline.parse_frame(future.rows)
    check_request(model, frame, [alpha], levels)
    totals = predict_totals(model, frame, frame, np.arange(len(frame)) // horizon, alpha, levels)
    return _join_keys(future.rows[future.table.series_columns].iloc[::horizon], totals)


def _stack_targets(
    model: MultiTargetModel, compute: Callable[[IntervalModel], pd.DataFrame]
) -> pd.DataFrame:
    """Return each target's own table, one below the other, with its name in a first column."""
    tables = [compute(each) for each in model.models]
    result = pd.concat(tables, ignore_index=True)
    names = pd.Index(model.names).repeat(len(tables[0]))
    result.insert(0, "evenband_target" if "target" in result else "target", names)
    return result


def _join_keys(keys: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """Return both side by side. An answer whose name a key has gets the prefix `evenband_`."""
    answers = answers.rename(columns=lambda name: f"evenband_{name}" if name in keys else name)
    return pd.concat([keys.reset_index(drop=True), answers.reset_index(drop=True)], axis=1)
