"""Builds the rows of the periods that follow a history."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import FeaturePipeline
from evenband.features.rows import as_frame, as_rows
from evenband.forecasting.calendar import Calendar
from evenband.forecasting.model import get_forecast
from evenband.forecasting.regression.schema import format_series_names
from evenband.forecasting.series_table import SeriesTable
from evenband.io.cells import format_cell
from evenband.io.limits import FORECAST_LIMIT
from evenband.io.names import find_column_indices, format_names, normalize_name
from evenband.models.interface import IntervalModel
from evenband.models.multi_target import get_target_models

_MICROSECONDS_PER_DAY, _MINUTES_PER_WEEK = 86_400e6, 7 * 24 * 60
# Opening hours are inferred if the history has this share of the periods within them.
_MIN_OPEN_SHARE = 0.8


@dataclass(frozen=True)
class FutureRows:
    """One row for each of `series` and each of `times`, ordered by series.

    Attributes
    ----------
    series : the indices in `table` of the series that have not ended.
    rows : the columns that the model reads, with plain dtypes.
    past_only_columns : the covariates that are missing in every row.
    warnings : messages on ended series, and on rows that `X_future` does not match.
    """

    table: SeriesTable
    series: Ints
    times: Floats
    rows: pd.DataFrame
    past_only_columns: list[str]
    warnings: list[str]

    @property
    def ended_series(self) -> Ints:
        """The indices in `table` of the series that are not forecast."""
        return np.setdiff1d(np.arange(len(self.table)), self.series)


def build_future_rows(model: IntervalModel, horizon: int, X_future: Any = None) -> FutureRows:
    """Return the rows of the `horizon` periods after the model's latest actual.

    Columns that are constant in a series are carried forward. Others come from `X_future`.
    """
    if isinstance(horizon, bool) or not isinstance(horizon, Integral) or horizon < 1:
        raise EvenbandError(f"horizon is {horizon!r}; it must be a number of periods, at least 1.")
    # Every target has the same rows.
    forecast, pipeline = get_forecast(next(iter(get_target_models(model).values()))), model.pipeline
    if forecast is None or (table := forecast.series_table) is None:
        raise EvenbandError(
            "The model has no time column, so it cannot forecast. Fit it on a longer history with "
            "a column of dates, or name that column with time= or --time."
        )
    is_ended = table.find_ended()
    series = np.flatnonzero(~is_ended)
    if (row_count := len(series) * int(horizon)) > FORECAST_LIMIT.rows:
        raise EvenbandError(
            f"horizon={horizon} gives {row_count:,} rows for {len(series):,} series; a forecast "
            f"has at most {FORECAST_LIMIT.rows:,}. Use a shorter horizon."
        )
    # The history may end with periods that `exclude_periods` left out of the table.
    origin = table.end
    if forecast.preparation is not None:
        origin = max(origin, forecast.preparation.last_excluded_time)
    skipped_count = int(np.ceil(1.1 * (origin - table.end) / table.step))
    times = _list_future_times(table, int(horizon) + skipped_count, _get_zone(pipeline, table))
    times = times[times > origin + table.step / 100][:horizon]
    rows = table.constants.iloc[series.repeat(horizon)].reset_index(drop=True)
    rows[table.time_column] = convert_times(table, np.tile(times, len(series)))
    # The text around a number, as in 10+, is a parsed column of its own.
    extra = [] if pipeline.has_custom_parser else rows.columns.difference(pipeline.names).tolist()
    rows = rows.reindex(columns=[*pipeline.names, *extra])
    if (source := pipeline.time_source) is not None and source.name == table.time_column:
        # Columns such as year and month may have been kept beside the time that they give.
        for name in source.retained_columns:
            rows[name] = source.restore(rows[[source.name]], with_index=False)[name]

    messages = [describe_ended(table, np.flatnonzero(is_ended))] if is_ended.any() else []
    if forecast.key_kind != "time":
        messages.append(
            f"The history does not have one row for each series and {table.time_column!r} on a "
            "regular grid, so each forecast is for one row, not for a period's total. To sum rows "
            "into periods, fit with freq= or --freq."
        )
    if X_future is not None:
        rows, join_messages = _join_covariates(pipeline, table, rows, X_future)
        messages += join_messages
    past_only = [
        name
        for name in pipeline.names
        if name not in (*table.constants, *(pipeline.unused_columns or ()))
        and rows[name].isna().all()
    ]
    return FutureRows(table, series, times, _simplify_dtypes(rows, table), past_only, messages)


def convert_times(table: SeriesTable, times: Floats) -> np.ndarray:
    """Return times as the time column holds them: dates, or numbers."""
    if not table.is_date:
        return times
    # A float number of days is accurate to about a microsecond, so round to milliseconds.
    return (times * _MICROSECONDS_PER_DAY).round(-3).astype(np.int64).astype("datetime64[us]")


def format_time(table: SeriesTable, time: float) -> str:
    """Return one time as text."""
    return format_cell(pd.Series(convert_times(table, np.array([time]))).tolist()[0])


def format_range(future: FutureRows) -> str:
    """Return the first and the last time of the horizon as text."""
    times = np.unique(future.times[[0, -1]])
    return " to ".join(format_time(future.table, time) for time in times)


def format_labels(table: SeriesTable, series: Ints) -> list[str]:
    """Return the label of each series: its values of the series columns."""
    keys = table.constants[table.series_columns].iloc[series]
    return [" / ".join(map(format_cell, cells)) for cells in keys.to_numpy(object)]


def describe_ended(table: SeriesTable, series: Ints) -> str:
    """Return the message that lists series which have ended."""
    return (
        f"{len(series):,} series had no actual after {format_time(table, table.ends[series].max())}"
        f", and {'is' if len(series) == 1 else 'are'} not forecast: "
        f"{format_names(format_labels(table, series))}."
    )


def _get_zone(pipeline: FeaturePipeline, table: SeriesTable) -> str | None:
    return getattr(pipeline.schema and pipeline.schema.columns.get(table.time_column), "zone", None)


def list_grid_times(table: SeriesTable, offsets: Ints) -> Floats:
    """Return the times that lie `offsets` periods after the table's end."""
    calendar = Calendar.infer(np.r_[table.times, table.end], table.step, table.is_date)
    if calendar is None:
        return table.end + table.step * offsets
    return calendar.to_times(calendar.to_periods(np.array([table.end])) + offsets)


def _list_future_times(table: SeriesTable, horizon: int, zone: str | None) -> Floats:
    """Return the next `horizon` times. Closed hours, and hours that a zone skips, are left out."""
    week_length = round(7 / table.step)
    is_weekly_grid = np.isclose(week_length * table.step, 7) and week_length <= _MINUTES_PER_WEEK
    if not table.is_date or week_length < 2 or not is_weekly_grid:
        return list_grid_times(table, np.arange(1, horizon + 1))

    def get_slots(times: Floats) -> Ints:
        return np.rint(times * _MINUTES_PER_WEEK / 7).astype(np.int64) % _MINUTES_PER_WEEK

    observed = np.unique(table.times)
    open_slots, week_count = np.unique(get_slots(observed)), np.ptp(observed) / 7
    # Each open slot has recurred, and has seldom been absent.
    has_opening_hours = (
        len(observed) >= max(_MIN_OPEN_SHARE * float(week_count), 2.0) * len(open_slots)
        and np.isin(open_slots, get_slots(list_grid_times(table, np.arange(week_length)))).all()
    )
    slot_count = len(open_slots) if has_opening_hours else week_length
    times = list_grid_times(table, np.arange(1, (horizon // slot_count + 2) * week_length))
    if has_opening_hours:
        times = times[np.isin(get_slots(times), open_slots)]
    if zone is not None and table.step < 1:
        local_times = pd.DatetimeIndex(convert_times(table, times))
        is_first = np.ones(len(times), bool)
        times = times[local_times.tz_localize(zone, ambiguous=is_first, nonexistent="NaT").notna()]
    return times[:horizon]


def _join_covariates(
    pipeline: FeaturePipeline, table: SeriesTable, rows: pd.DataFrame, X_future: Any
) -> tuple[pd.DataFrame, list[str]]:
    """Return `rows` with the values of `X_future`, joined on the time and series columns it has."""
    given, names = _parse_covariates(pipeline, X_future)
    key_columns = [*table.series_columns, table.time_column]
    keys = [name for name in key_columns if name in names]
    covariates = [name for name in names if name not in keys]
    if not keys:
        raise EvenbandError(
            f"X_future has none of the columns {format_names(key_columns)}, so its rows cannot be "
            "matched to the forecast's. Fill in the result of make_future_frame."
        )
    given_keys, row_keys = (
        pd.Index(format_series_names(frame, keys)) for frame in (given, pipeline.parse_frame(rows))
    )
    is_used = given_keys.isin(row_keys)
    is_used[is_used] = ~given.loc[is_used, names].duplicated().to_numpy()
    if (is_conflict := given_keys[is_used].duplicated()).any():
        row = given[is_used].iloc[is_conflict.argmax()]
        key = " and ".join(f"{name}={format_cell(row[name])}" for name in keys)
        raise EvenbandError(
            f"X_future has different rows for {key}. Give one row for each value of "
            f"{format_names(key_columns)}."
        )
    if len(given) and not is_used.any():
        first, last = map(format_cell, rows[table.time_column].iloc[[0, -1]].tolist())
        raise EvenbandError(
            f"No row of X_future matches the forecast's {format_names(keys)}. The forecast runs "
            f"from {first} to {last}."
        )
    matched = given[is_used].set_axis(given_keys[is_used]).reindex(row_keys).set_axis(rows.index)
    rows, messages = rows.copy(), []
    for name in covariates:
        values = matched[name]
        if name in table.constants:
            values = values.astype(object).where(values.notna(), rows[name].astype(object))
        rows[name] = values.infer_objects()
        if 0 < (missing_count := int(rows[name].isna().sum())) < len(rows):
            messages.append(
                f"X_future has no value of {name!r} for {missing_count:,} of {len(rows):,} rows. "
                "It is treated as unknown there, not as zero or false."
            )
    if set(table.series_columns) <= set(keys):
        unknown = given.loc[table.get_indices(given) < 0, table.series_columns].drop_duplicates()
        if table.series_columns and len(unknown):
            labels = [" / ".join(map(format_cell, cells)) for cells in unknown.to_numpy(object)]
            messages.append(
                f"X_future has series with no history, which are not forecast: "
                f"{format_names(labels)}. Pass their rows to predict_interval or evenband predict."
            )
    return rows, messages


def _parse_covariates(pipeline: FeaturePipeline, X_future: Any) -> tuple[pd.DataFrame, list[str]]:
    """Return the parsed rows of a table that may lack columns, and the names of those it has."""
    rows = as_rows(X_future, "X_future")
    if not isinstance(rows, pd.DataFrame):
        rows = as_frame(pipeline.select_columns(rows)).set_axis(pipeline.names, axis=1)
    options = ParseOptions.from_frame(rows)
    if index_names := [name for name in rows.index.names if name and name not in rows.columns]:
        rows = rows.reset_index(index_names)
    if (source := pipeline.time_source) is not None:
        has_time_index = source.index_levels and not isinstance(rows.index, pd.RangeIndex)
        time_names = map(normalize_name, source.list_input_names([source.name]))
        if has_time_index or set(time_names) <= set(map(normalize_name, rows.columns)):
            rows = replace(
                source, index_levels=source.index_levels if has_time_index else {}
            ).derive(rows)
    present = set(map(normalize_name, rows.columns[rows.notna().any().to_numpy()]))
    names = [name for name in pipeline.names if normalize_name(name) in present]
    rows = rows.iloc[:, find_column_indices(names, rows.columns.tolist())].set_axis(names, axis=1)
    rows = rows.reindex(columns=pipeline.names)
    if source is not None and source.name not in names:
        rows[source.name] = pd.NaT
    return pipeline.parse_frame(rows, options), names


def _simplify_dtypes(rows: pd.DataFrame, table: SeriesTable) -> pd.DataFrame:
    """Return labels as text, which accepts any assignment, and whole-number keys as integers."""
    for name, column in rows.items():
        if column.dtype == "category":
            rows[name] = column.astype(object).infer_objects()
        elif (
            name in (table.time_column, *table.series_columns)
            and column.dtype.kind == "f"
            and (column.abs() < 2**53).all()
            and np.allclose(column, column.round(), rtol=0, atol=1e-9)
        ):
            rows[name] = column.round().astype(np.int64)
    return rows
