"""Computes the keys that identify actuals, and detects series columns that were constant in fit."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.errors import EvenbandError
from evenband.features import dates
from evenband.forecasting.regression.schema import format_series_names, to_floats
from evenband.forecasting.state import Forecast
from evenband.io.cells import normalize_cell
from evenband.io.names import format_names

MIN_DISTINCTIVE_ROWS = 10
"""A smaller batch can equal an earlier one, or lie deep in the history, by chance."""

# If a column has no time zone, a local time is ambiguous when it is in any of these zones.
_DAYLIGHT_SAVING_ZONES = (
    "America/New_York",
    "Europe/London",
    "Europe/Paris",
    "Europe/Athens",
    "Australia/Sydney",
)

_hash_array: Any = pd.util.hash_array


def compute_keys(forecast: Forecast, frame: pd.DataFrame, y: Floats) -> Ints:
    """Return a 64-bit key for each actual. An actual that is given again has the same key."""
    if forecast.key_kind != "time":
        return _hash_rows(forecast, frame, y)
    times = to_floats(frame[forecast.time_column])
    keys = _hash_array(times)
    series = forecast.forecaster.schema.series_columns if forecast.forecaster else []
    constants = forecast.constant_columns or {}
    if fitted_series := [name for name in series if name not in constants]:
        names = np.array(format_series_names(frame, fitted_series), object)
        keys = _hash_array(keys + _hash_array(names))
    # The history's own series keeps its keys when `update` adds a series column.
    for name in sorted(constants.keys() & series):
        labels = np.array(format_series_names(frame, [name]), object)
        salted = _hash_array(keys + _hash_array(name + labels))
        keys = np.where(labels == constants[name], keys, salted)
    keys = keys.view(np.int64)
    if (missing := np.isnan(times)).any():
        keys[missing] = _hash_rows(forecast, frame[missing], y[missing])
    return keys


def find_constant_columns(frame: pd.DataFrame) -> dict[str, str]:
    """Return the value of each constant column that could name a series."""
    return {
        str(name): format_series_names(frame[:1], [str(name)])[0]
        for name, column in frame.items()
        if column.dtype.kind != "M" and column.notna().all() and column.nunique() == 1
    }


def add_series_columns(forecast: Forecast, frame: pd.DataFrame, y: Floats) -> Forecast:
    """Return the forecast in which a constant column with a new value identifies series.

    A new label always starts a series. A new number or boolean does so only if its row has the
    time of another actual. Otherwise that column is a covariate from then on.
    """
    forecaster = forecast.forecaster or forecast.standby_forecaster
    if forecaster is None or not forecast.constant_columns:
        return forecast
    constants, schema = dict(forecast.constant_columns), forecaster.schema
    active = schema.series_columns if forecast.forecaster else []
    keys = compute_keys(forecast, frame, y)
    is_known = ~np.isnan(forecast.observation_log.look_up(keys)[0])
    added = {}
    for name in [name for name in constants if name not in active and name in frame]:
        labels = np.array(format_series_names(frame, [name]), object)
        if not (is_changed := (labels != constants[name]) & frame[name].notna().to_numpy()).any():
            continue
        collides = is_known | (pd.Series(labels).groupby(keys).transform("nunique") > 1).to_numpy()
        if name not in schema.numeric_columns or collides[is_changed].any():
            added[name] = constants[name]
        else:
            del constants[name]
    forecast = replace(forecast, constant_columns=constants)
    if not added:
        return forecast
    forecaster = forecaster.extend_schema(schema.add_series_columns(added))
    return replace(forecast, forecaster=forecaster, standby_forecaster=None, drift_tracker=None)


def separate_repeated_hour(
    forecast: Forecast, keys: Ints, y: Floats, times: pd.Series, cells: pd.Series, zone: str | None
) -> Ints:
    """Return `keys`, plus 1 in the second occurrence of the hour at which daylight saving ends.

    `times` are the local times of the unparsed `cells`. A cell's UTC offset decides its occurrence.
    A cell with no offset takes the occurrence that has its actual, or else the first one with none.
    """
    keys, assigned = keys.copy(), set[int]()
    for index, ambiguous_zone in _find_ambiguous_times(times, zone).items():
        cell = cells.iloc[index]
        time = cell if isinstance(cell, datetime) else dates.parse_any_order(normalize_cell(cell))
        if time is not None and time.tzinfo is not None:
            instant = datetime.fromtimestamp(time.timestamp(), UTC)
            keys[index] += instant.astimezone(dates.get_zone(ambiguous_zone)).fold
        elif candidates := [key for key in (keys[index], keys[index] + 1) if key not in assigned]:
            stored = forecast.observation_log.look_up(np.array(candidates))[0]
            keys[index] = candidates[np.argmax(2 * (stored == y[index]) + np.isnan(stored))]
        assigned.add(keys[index])
    return keys


def require_one_actual(forecast: Forecast, frame: pd.DataFrame, keys: Ints, y: Floats) -> None:
    """Raise an error that names the rows of `frame` that have the same key and different `y`."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if not (conflicts := y != y[first_indices][inverse]).any():
        return
    indices = np.flatnonzero(keys == keys[conflicts.argmax()])
    columns = [
        forecast.time_column,
        *(forecast.forecaster.schema.series_columns if forecast.forecaster else ()),
    ]
    values = " and ".join(f"{name}={frame[name].iloc[indices[0]]}" for name in columns)
    raise EvenbandError(
        f"Rows {format_names(frame.index[indices].tolist())} have {values}, but different targets: "
        f"{format_names(y[indices].tolist())}. Times with conflicting rows: "
        f"{len(np.unique(keys[conflicts]))}. Give one row for each time and series."
    )


def _find_ambiguous_times(times: pd.Series, zone: str | None) -> dict[int, str]:
    """Return the index of each local time that occurs twice, with a zone in which it does."""
    local_times = pd.DatetimeIndex(times)
    zones: dict[int, str] = {}
    if zone is None and not ((local_times.day_of_week == 6) & (local_times.hour > 0)).any():
        return zones
    for name in _DAYLIGHT_SAVING_ZONES if zone is None else [zone]:
        localized = local_times.tz_localize(name, ambiguous="NaT", nonexistent="shift_forward")
        is_ambiguous: Bools = np.asarray(localized.isna()) & np.asarray(local_times.notna())
        zones |= dict.fromkeys(np.flatnonzero(is_ambiguous).tolist(), name)
    return dict(sorted(zones.items()))


def _hash_rows(forecast: Forecast, frame: pd.DataFrame, y: Floats) -> Ints:
    keys = _hash_array(y + 0.0)
    for _, column in frame.items():
        if column.dtype.kind in "fiubM":
            hashes = _hash_array(np.nan_to_num(to_floats(column) + 0.0, nan=np.inf))
        else:
            hashes = pd.util.hash_pandas_object(column, index=False).to_numpy()
        keys = _hash_array(keys + hashes)
    if forecast.key_kind == "batch":
        salt = forecast.update_counts.new if len(y) < MIN_DISTINCTIVE_ROWS else 0
        keys = _hash_array(keys + _hash_array(keys.sum(keepdims=True) + np.uint64(salt)))
    # Equal rows of one batch are separate actuals.
    order = np.argsort(keys, kind="stable")
    keys[order] += (np.arange(len(y)) - keys[order].searchsorted(keys[order])).astype(np.uint64)
    return keys.view(np.int64)
