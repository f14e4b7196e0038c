"""Reshapes a wide table, with a column for each period or each series, into the long form."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evenband.errors import EvenbandError
from evenband.features import dates
from evenband.features.inference import infer_content_type
from evenband.features.labels import parse_labels
from evenband.io.cells import as_arrow, format_cell, is_text, normalize_cell
from evenband.io.names import find_column_indices, format_names, normalize_name
from evenband.io.structure import TOTAL_PATTERN, PlaceholderName

_MIN_PERIOD_COUNT = 6
_SUMMARY_NAME = re.compile(rf"(?:{TOTAL_PATTERN}|average|avg|mean|ytd)\b.*|.*\b{TOTAL_PATTERN}")
_TIME_NAME = re.compile(r"(?:iso[ _]?)?(?:year|quarter|month|week|day|hour|period|time|date|step)")
_MONTH_AND_YEAR = re.compile(
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W{1,2}\d\d"
)
_YEAR = re.compile(r"(?:19|20)\d\d")
_NUMBERED_NAME = re.compile(r"(\D*)(\d{1,8})")


@dataclass(frozen=True)
class LongTable:
    """Unparsed cells with one row for each series and period.

    `time` and `series` name the columns that the layout shows, and `description` is a summary line.
    """

    cells: pd.DataFrame
    target: str
    time: str | None = None
    series: tuple[str, ...] = ()
    description: str = ""


def reshape_to_long(
    cells: pd.DataFrame, target: str | None, time: str | None = None, series: Sequence[str] = ()
) -> LongTable:
    """Return the long form of a file's cells. A table that has the column `target` is long.

    Otherwise `target` names the values of a wide table. `time` and `series` are the user's options:
    they name columns of the table, or the column that its header becomes.
    """
    names = cells.columns.tolist()
    normalized = [normalize_name(name) for name in names]
    if target is not None and normalize_name(target) in normalized:
        return LongTable(cells, target)
    periods = _find_date_headers(names)
    time_indices = [] if periods else _find_time_columns(cells, time)
    if periods := periods or ({} if time_indices else _find_numbered_headers(names)):
        return _melt_periods(cells, periods, target, time, series)

    others = [i for i in range(len(names)) if i not in time_indices and not _is_index(cells, i)]
    numeric = [i for i in others if infer_content_type(cells.iloc[:, i]) == "number"]
    is_wide = bool(time_indices) and len(numeric) == len(others) > 1
    if is_wide:
        is_wide = cells.iloc[:, time_indices].duplicated().mean() < 0.01
    if target is not None and (
        not is_wide or difflib.get_close_matches(normalize_name(target), normalized, 1, 0.75)
    ):
        # This raises the error that lists the columns.
        find_column_indices([target], names)
    if is_wide:
        return _melt_series(cells, time_indices, numeric, target, series)
    if len(numeric) != 1:
        raise EvenbandError(
            f"Give --target: the column to forecast, among {format_names(names)}. It may be left "
            "out only for a wide table, with a column for each period or for each series."
        )
    return LongTable(cells, names[numeric[0]])


def _find_date_headers(names: Sequence[str]) -> dict[int, str]:
    """Return the time of each column whose name is a date, by index, if there are enough."""
    periods = {
        index: name
        for index, (name, text) in enumerate(zip(names, map(normalize_cell, names), strict=True))
        if dates.parse_any_order(text) or _MONTH_AND_YEAR.fullmatch(text)
    }
    return periods if len(periods) >= _MIN_PERIOD_COUNT else {}


def _find_numbered_headers(names: Sequence[str]) -> dict[int, str]:
    """Return the number of each column in a run of names such as 2012, 201201 or "Week 7"."""
    runs: dict[str, dict[int, str]] = {}
    for index, name in enumerate(names):
        match = _NUMBERED_NAME.fullmatch(normalize_cell(name))
        if match and not isinstance(name, PlaceholderName):
            runs.setdefault(match[1], {})[index] = str(int(match[2]))
    periods = max(runs.values(), key=len, default={})
    return periods if len(periods) >= _MIN_PERIOD_COUNT else {}


def _find_time_columns(cells: pd.DataFrame, time: str | None) -> list[int]:
    normalized = [normalize_name(name) for name in cells.columns]
    if time is not None and normalize_name(time) in normalized:
        return find_column_indices([time], cells.columns.tolist())
    return [
        index
        for index, (_, column) in enumerate(cells.items())
        if _TIME_NAME.fullmatch(normalized[index]) or infer_content_type(column) == "date"
    ]


def _is_index(cells: pd.DataFrame, index: int) -> bool:
    """Return whether a column is unnamed, and is empty or counts the rows."""
    name, column = cells.columns[index], cells.iloc[:, index]
    if not isinstance(name, PlaceholderName) and not name.startswith("__index_level_"):
        return False
    text = column.map(format_cell)
    return bool((text == "").all() or (text.str.isdigit().all() and text.is_unique))


def _melt_periods(
    cells: pd.DataFrame,
    periods: dict[int, str],
    target: str | None,
    time: str | None,
    series: Sequence[str],
) -> LongTable:
    names = cells.columns.tolist()
    if len(repeated := pd.Index(periods.values())[pd.Index(periods.values()).duplicated()]):
        raise EvenbandError(f"Several columns are for the period {repeated[0]!r}. Keep only one.")
    others = [i for i in range(len(names)) if i not in periods]
    # A number after the first period, such as a yearly total, was not known in that period.
    summaries = [
        i
        for i in others
        if _SUMMARY_NAME.fullmatch(normalize_name(names[i]))
        or (i > min(periods) and infer_content_type(cells.iloc[:, i]) == "number")
    ]
    others = [i for i in others if i not in summaries]
    labels = cells.iloc[:, [i for i in others if not _is_index(cells, i)] or others]
    series = tuple(series) or _find_key_columns(labels)
    are_years = all(map(_YEAR.fullmatch, periods.values()))
    time = _make_name(time or ("year" if are_years else "period"), labels)
    target = _make_name(target or "value", labels)
    long = _melt(labels, cells.iloc[:, list(periods)], list(periods.values()), time, target)
    description = f"The table has a column for each of {len(periods):,} periods."
    return LongTable(
        long, target, time, series, description + _describe_unused([names[i] for i in summaries])
    )


def _melt_series(
    cells: pd.DataFrame,
    time_indices: list[int],
    value_indices: list[int],
    target: str | None,
    series: Sequence[str],
) -> LongTable:
    names, times = cells.columns.tolist(), cells.iloc[:, time_indices]
    summaries = [i for i in value_indices if _SUMMARY_NAME.fullmatch(normalize_name(names[i]))]
    summaries = summaries if len(summaries) < len(value_indices) else []
    value_indices = [i for i in value_indices if i not in summaries]
    labels = [str(names[i]) for i in value_indices]
    # This raises if two series have one name.
    find_column_indices(list(map(normalize_name, labels)), list(map(normalize_name, labels)))
    name = _make_name(series[0] if series else "series", times)
    target = _make_name(target or "value", times)
    long = _melt(times, cells.iloc[:, value_indices], labels, name, target)
    description = f"The table has a column for each of {len(labels):,} series."
    return LongTable(
        long, target, None, (name,), description + _describe_unused([names[i] for i in summaries])
    )


def _melt(
    keys: pd.DataFrame, values: pd.DataFrame, headers: list[str], header_name: str, target: str
) -> pd.DataFrame:
    """Return one row for each filled cell of `values`. The index keeps the file's row numbers."""
    row_count, columns = len(values), [column for _, column in values.items()]
    if len(set(values.dtypes)) > 1:
        columns = [column.astype(object) for column in columns]
    long = keys.iloc[np.tile(np.arange(row_count), len(headers))].copy()
    long[header_name] = pd.array(headers, "str").repeat(row_count)
    long[target] = pd.concat(columns).array
    is_filled = long[target].notna().to_numpy()
    if is_text(long[target]):
        is_filled = is_filled & (np.asarray(as_arrow(long[target]).fill_null("")) != "")
    return long[is_filled]


def _find_key_columns(labels: pd.DataFrame) -> tuple[str, ...]:
    """Return the first column that identifies the rows, or else as few as together do."""
    if len(labels) == 1:
        return ()
    codes = pd.DataFrame({name: parse_labels(column).codes for name, column in labels.items()})
    if codes.empty or codes.duplicated().any():
        rows = labels.index if codes.empty else labels.index[codes.duplicated(keep=False)]
        raise EvenbandError(
            f"Rows {format_names(rows.tolist(), 5)} have no labels that tell them apart. Give each "
            "series one row, with its name in a column before the periods."
        )
    keys = codes.columns.tolist()
    for name in keys[::-1]:
        remaining = [key for key in keys if key != name]
        if remaining and not codes.duplicated(remaining).any():
            keys = remaining
    return tuple(keys)


def _make_name(name: str, table: pd.DataFrame) -> str:
    while normalize_name(name) in map(normalize_name, table.columns):
        name = f"evenband_{name}"
    return name


def _describe_unused(names: list[str]) -> str:
    return f" Not used (a summary): {format_names(names)}." if names else ""
