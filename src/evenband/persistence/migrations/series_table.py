"""Rebuilds the `SeriesTable` that formats 1 and 2 did not store."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from evenband.forecasting.future import convert_times, list_grid_times
from evenband.forecasting.identity import compute_keys
from evenband.forecasting.model import ForecastModel
from evenband.forecasting.regression.forecaster import Forecaster
from evenband.forecasting.regression.schema import format_series_names
from evenband.forecasting.series_table import SeriesTable
from evenband.models.interface import IntervalModel

_MAX_LOOKUP_COUNT, _MAX_PERIOD_COUNT = 2**17, 400
_MAX_KEY_COLUMNS = 3


def add_series_table(model: IntervalModel) -> IntervalModel:
    """Return the model with a table from its reference rows, its forecaster and its log."""
    if not isinstance(model, ForecastModel) or (reference := model.reference) is None:
        return model
    forecast = model.forecast
    if (time := forecast.time_column) is None or reference.frame[time].isna().all():
        return model
    frame, y = reference.frame, reference.y
    if not isinstance(forecast.forecaster, Forecaster):
        series = [model.pipeline.get_column_name(name) for name in model.options.series_columns]
        table = SeriesTable.fit(frame, y, time, series or _find_key_columns(frame, time))
        # The reference rows are a sample, so the period is the shortest gap between their times.
        step = np.diff(np.unique(np.r_[table.times, forecast.history_end])).min(initial=table.step)
        table = replace(table, step=float(step), ends=np.full(len(table), forecast.history_end))
    else:
        schema = forecast.forecaster.schema
        table = SeriesTable.fit(frame, y, time, schema.series_columns)
        names = list(schema.series_indices)
        constants = table.constants.set_axis(table.names).reindex(names).reset_index(drop=True)
        for index, column in enumerate(schema.series_columns):
            cells = [name.split("\x1f")[index] for name in names]
            constants[column] = _parse_keys(cells, frame[column])
        rows = frame.iloc[np.zeros(len(names), int)].reset_index(drop=True)
        rows[schema.series_columns] = constants[schema.series_columns]
        ends = forecast.forecaster.experts.levels.last_times[schema.encode(rows).cells[:, 0]]
        indices = pd.Index(names).get_indexer(pd.Index(table.names))[table.series]
        table = replace(
            table,
            step=schema.step,
            constants=constants,
            ends=np.where(np.isfinite(ends), ends, forecast.history_end),
            series=indices,
        )
    if forecast.key_kind == "time":
        table = _insert_logged_actuals(model, table)
    return replace(model, forecast=replace(forecast, series_table=table))


def _parse_keys(cells: list[str], like: "pd.Series[Any]") -> "pd.Series[Any]":
    """Invert `format_series_names` for one column."""
    keys = pd.Series(cells, dtype="str").replace(["nan", "<NA>", "None", "NaT"], None)
    if like.dtype.kind == "b":
        return keys.map({"True": True, "False": False}).astype("boolean")
    if like.dtype.kind in "fiuM":
        return keys.astype(like.dtype)
    labels = dict(zip(format_series_names(like.to_frame("key"), ["key"]), like, strict=True))
    return keys.map(lambda key: labels.get(key, key))


def _find_key_columns(frame: pd.DataFrame, time: str) -> list[str]:
    """Return label columns that leave one row for each time, or none if there are no such."""
    candidates = [
        str(name)
        for name, column in frame.drop(columns=time).items()
        if 1 < column.nunique() <= len(frame) / 2
        and (column.dtype.kind not in "fM" or (column.dtype.kind == "f" and not (column % 1).any()))
    ]
    keys: list[str] = []
    while frame.duplicated([time, *keys]).any():
        if len(keys) == _MAX_KEY_COLUMNS or len(keys) == len(candidates):
            return []
        keys.append(
            min(
                (name for name in candidates if name not in keys),
                key=lambda name: frame.duplicated([time, *keys, name]).sum(),
            )
        )
    return keys


def _insert_logged_actuals(model: ForecastModel, table: SeriesTable) -> SeriesTable:
    """Return the table with the actuals that the log has for the periods around its end."""
    forecast = model.forecast
    if forecast.forecaster is None and len(table) > 1:
        # Such a log's keys do not include the series.
        return table
    count = min(_MAX_PERIOD_COUNT, _MAX_LOOKUP_COUNT // len(table) + 1)
    # A model with no forecaster did not record the time of its latest update.
    later_count = 0 if forecast.forecaster else 2 * forecast.update_counts.new
    times = list_grid_times(table, np.arange(1 - count, 1 + later_count))
    series = np.arange(len(table)).repeat(len(times))
    times = np.tile(times, len(table))
    rows = table.constants.iloc[series].assign(**{table.time_column: convert_times(table, times)})
    y = forecast.observation_log.look_up(compute_keys(forecast, rows, np.zeros(len(rows))))[0]
    is_logged = ~np.isnan(y)
    if not is_logged.any():
        return table
    return table.insert_actuals(series[is_logged], times[is_logged], y[is_logged])
