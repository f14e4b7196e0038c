"""Infers a table's `TimeSource`: an index of dates, a column of periods, or a column per field."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, Literal

import numpy as np
import pandas as pd

from evenband.errors import EvenbandError
from evenband.features.inference import fit_column, infer_content_type
from evenband.features.parse_options import ParseOptions
from evenband.features.rows import Rows
from evenband.features.time_formats import FIELD_RANGES, TimeFormat, build_format, split_times
from evenband.features.time_source import TimeSource
from evenband.io.cells import NESTED_TYPES, factorize_cells, is_missing, normalize_cell
from evenband.io.names import normalize_name

_YEAR, _SHORT_YEAR = r"(?P<year>(?:1[789]|20)\d\d)", r"'?(?P<short_year>\d\d)"
_NAME, _QUARTER = r"(?P<month_name>[a-z]{3,9})\.?", r"(?P<quarter>[1-4])"
_SEPARATOR, _WEEK_LABEL = r"[-/_. ]{0,3}", r"(?:w|wk|week|cw|kw) ?"
# In order of precedence: 202301 is a month, unless another cell or the column's name shows weeks.
_PERIOD_PATTERNS = (
    rf"{_YEAR}(?:[-/_ ]?m?)(?P<month>\d\d)",
    rf"{_YEAR}(?:[-/_ ]|[-_ ]?m)(?P<month>\d\d?)",
    rf"(?P<month>\d\d?)[-/]{_YEAR}",
    rf"(?P<month>\d\d)\.{_YEAR}",
    rf"{_YEAR}[-/_ ]?(?P<week>\d\d)",
    rf"{_YEAR}{_SEPARATOR}{_WEEK_LABEL}(?P<week>\d\d?)",
    *(rf"{_WEEK_LABEL}(?P<week>\d\d?)[-/_., ]{{1,3}}{year}" for year in (_YEAR, _SHORT_YEAR)),
    *(
        pattern
        for year in (_YEAR, _SHORT_YEAR)
        for pattern in (
            rf"{_NAME}{_SEPARATOR}{year}",
            rf"{year}{_SEPARATOR}{_NAME}",
            rf"(?:fy)?{year}{_SEPARATOR}q{_QUARTER}",
            rf"q{_QUARTER}{_SEPARATOR}(?:fy)?{year}",
            rf"{_QUARTER}q{_SEPARATOR}{year}",
        )
    ),
    rf"{_YEAR}\.?{_QUARTER}",
)
_ANY_PERIOD = re.compile("|".join(re.sub(r"\?P<\w+>", "?:", each) for each in _PERIOD_PATTERNS))
_FIELD_WORDS = {
    "day_of_year": r"day ?of ?(?:the )?year|doy|yday",
    "day": r"day ?of ?(?:the )?month|day|dd|tag|d[ií]a|jour|giorno",
    "week": r"week ?of ?(?:the )?year|week(?:num)?|wk|kw|woche|semana|semaine",
    "month": r"month ?of ?(?:the )?year|month|mo|mon|mnth|mth|mm|monat|mes|mês|mois|mese|maand",
    "quarter": r"quarter|qtr|q|quartal|trimestre",
    "year": r"year|yr|yyyy|jahr|año|ano|anno|ann[ée]e|jaar|fy",
    "hour": r"hour ?of ?(?:the )?day|hour|hr|hh|stunde|hora|heure",
    "minute": r"minute",
}
_FIELD_NAME = re.compile(
    r"\b(?:" + "|".join(f"(?P<{name}>{words})" for name, words in _FIELD_WORDS.items()) + r")\b"
)
_FILLER_WORDS = re.compile(r"\b(?:of|the|iso|calendar|fiscal|number|num|no|nr|name|id)\b")
# Such a date is a property of the row's subject, and not the time of the observation.
_ATTRIBUTE_NAME = re.compile(
    r"birth|born|built|build|construct|model|manufactur|vintage|found|remod|renovat|regist|expir"
)
_DATE_NAME = re.compile(r"date|datum|ds|period|season")
_PERIOD_COUNTS = {"year": 1, "quarter": 4, "month": 12, "week": 52.18}
_MIN_PERIOD_COUNT, _MIN_STRIDE_SHARE = 8, 0.6
_MIN_FILLED_SHARE, _MAX_KEY_COLUMN_COUNT, _SAMPLE_SIZE = 0.9, 8, 2000


def infer_time_source(
    rows: Rows,
    time: str | int | Literal[False] | None = None,
    keep: Sequence[str | int] = (),
    parse_options: ParseOptions | None = None,
    keeps_table: bool = False,
) -> TimeSource | None:
    """Return the source of the table's time, or None if it has none or a plain column of dates.

    Parameters
    ----------
    time : the user's option. A source must include the column or the index level that it names.
    keep : the columns that group the rows. They are neither replaced nor moved.
    keeps_table : whether every column must stay as it is, for the user's own estimator.
    """
    if time is False or not isinstance(rows, pd.DataFrame) or not len(rows):
        return None
    if isinstance(attached := rows.attrs.get(TimeSource.__name__), TimeSource):
        return attached if attached.name in rows else None
    labels: list[Any] = rows.columns.tolist()
    if not rows.columns.is_unique or not all(isinstance(label, str | int) for label in labels):
        return None
    keeps_table = keeps_table or any(not isinstance(column, str) for column in keep)
    if time is not None and not isinstance(time, str):
        time = str(labels[time] if time not in labels and 0 <= time < len(labels) else time)
    base = TimeSource("", labels, index_levels=_name_index_levels(rows), is_appended=keeps_table)
    frame = base.expose_index(rows)
    options = ParseOptions.from_frame(rows, parse_options)
    kept_names = {normalize_name(column) for column in keep if column != time}

    best, best_median = None, None
    for name, formats in _list_candidates(frame, base, time is not None):
        columns = list(formats) or [name]
        if time is not None and normalize_name(time) not in map(normalize_name, [name, *columns]):
            continue
        retained = [
            column for column in formats if keeps_table or normalize_name(column) in kept_names
        ]
        while name in retained or (name in frame and name not in columns):
            name = f"{name} (time)"
        uses_index = {*columns} & {*base.index_levels}
        source = replace(
            base,
            name=name,
            formats=formats,
            index_levels=base.index_levels if uses_index else {},
            retained_columns=retained,
        )
        if (checked := _check_source(source, frame, options, time is not None)) is not None:
            source, times = checked
            median = pd.Series(times).median()
            if best_median is None or median > best_median:
                best, best_median = source, median
    if best is None or time is not None:
        return best
    # Of several dates, the time is the latest. A plain column wins a tie.
    others = rows.drop(columns=list(best.formats), errors="ignore")
    sample = np.arange(0, len(rows), len(rows) // _SAMPLE_SIZE + 1)
    best_times = _read_dates(best.derive(rows.iloc[sample])[best.name], options)
    for _, cells in others.iloc[sample].items():
        times = _read_dates(cells, options)
        if times is not None and (best_times is None or times.median() >= best_times.median()):
            return None
    return best


def _name_index_levels(rows: pd.DataFrame) -> dict[str, str | None]:
    """Return the column name and the own name of each level, or nothing for row numbers."""
    index, taken = rows.index, set(map(normalize_name, rows.columns))
    if index.nlevels == 1 and index.name is None and index.dtype.kind in "iuf":
        return {}
    levels: dict[str, str | None] = {}
    for position, name in enumerate(index.names):
        if name is not None and normalize_name(name) in taken:
            continue
        is_time = _may_hold_time(index.get_level_values(position)[:20].to_series())
        column = name if isinstance(name, str) else "time" if is_time else f"level_{position}"
        while normalize_name(column) in taken:
            column = f"{column} (index)"
        taken.add(normalize_name(column))
        levels[column] = name if isinstance(name, str) else None
    return levels if len(levels) == index.nlevels or None not in levels.values() else {}


def _may_hold_time(cells: "pd.Series[Any]") -> bool:
    return bool(_find_period_dtype(cells)) or infer_content_type(cells) == "date"


def _list_candidates(
    frame: pd.DataFrame, base: TimeSource, is_named: bool
) -> Iterator[tuple[str, dict[str, TimeFormat]]]:
    """Yield the derived name and the formats of each possible source."""
    fields: dict[str, dict[str, str]] = defaultdict(dict)
    for name, first_cell in zip(frame.columns, frame.iloc[0].tolist(), strict=True):
        if not isinstance(name, str):
            continue
        words = _split_words(name)
        if len(matches := list(_FIELD_NAME.finditer(words))) == 1:
            subject = " ".join(_FILLER_WORDS.sub("", _FIELD_NAME.sub("", words)).split())
            fields[subject].setdefault(str(matches[0].lastgroup), name)
        if _ATTRIBUTE_NAME.search(words) and not is_named:
            continue
        # The first cell excludes nearly every numeric column.
        is_number = isinstance(first_cell, int | float) and name not in base.index_levels
        if is_number and (first_cell < 1700 or len(f"{first_cell:.12g}") > len("202301")):
            continue
        if formats := _infer_period_format(frame[name], words):
            yield name, {name: formats}
        elif name in base.index_levels and frame[name].dtype.kind != "b":
            yield name, {}
    for subject, columns in fields.items():
        is_possible = "year" in columns and (is_named or not _ATTRIBUTE_NAME.search(subject))
        if is_possible and (field_formats := _infer_field_formats(frame, columns)):
            yield "-".join(field_formats), field_formats


def _find_period_dtype(cells: "pd.Series[Any]") -> str | None:
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dtype.name
    first = next(iter(cells.iloc[:20].dropna()), None)
    return pd.PeriodDtype(first.freqstr).name if isinstance(first, pd.Period) else None


def _list_examples(cells: "pd.Series[Any]", max_count: int | None = None) -> list[Any]:
    """Return the distinct filled cells in order of appearance."""
    cells = cells.iloc[:max_count]
    if any(isinstance(cell, NESTED_TYPES) for cell in cells.iloc[:20]):
        return []
    distinct = {normalize_cell(cell): cell for cell in factorize_cells(cells)[1]}
    return [cell for text, cell in distinct.items() if not is_missing(text)]


def _infer_period_format(cells: "pd.Series[Any]", words: str) -> TimeFormat | None:
    """Return the format of a column in which each cell names a period."""
    if dtype := _find_period_dtype(cells):
        return TimeFormat("", dtype)
    first_cells = [normalize_cell(cell) for cell in _list_examples(cells, 20)]
    if first_cells and _DATE_NAME.fullmatch(words) and re.fullmatch(_YEAR, first_cells[0]):
        return build_format(cells, _YEAR, _list_examples(cells))
    if not first_cells or not all(map(_ANY_PERIOD.fullmatch, first_cells)):
        return None
    examples = _list_examples(cells)
    texts = [normalize_cell(cell) for cell in examples]
    formats = [
        time_format
        for pattern in _PERIOD_PATTERNS
        if re.fullmatch(pattern, texts[0])
        and (time_format := build_format(cells, pattern, examples))
        and all(map(time_format.parse_text, texts))
    ]
    is_weekly = re.search(rf"{_FIELD_WORDS['week']}|ww", words)
    formats.sort(key=lambda each: bool(is_weekly) and each.unit != "week")
    if not formats or _has_days_without_year(formats[0], texts):
        return None
    return formats[0]


def _has_days_without_year(time_format: TimeFormat, texts: list[str]) -> bool:
    """Return whether cells such as Jan-12 are days: their number changes faster than the month."""
    if "short_year" not in time_format.placeholders or time_format.unit != "month":
        return False
    changes = (np.diff([time_format.parse_text(text) for text in texts], axis=0) != 0).sum(axis=0)
    counts = dict(zip(time_format.fields, changes, strict=True))
    return bool(counts["year"] > 2 * counts["month"])


def _infer_field_formats(frame: pd.DataFrame, columns: dict[str, str]) -> dict[str, TimeFormat]:
    """Return the format of each column that holds a field, given a candidate for each field."""
    formats = {}
    for field in FIELD_RANGES:
        if field not in columns:
            continue
        cells = frame[columns[field]]
        if not (examples := _list_examples(cells)):
            continue
        number = rf"(?:fy ?)?{_YEAR}" if field == "year" else rf"[a-z]* ?(?P<{field}>\d+)(?::00)?"
        time_format = build_format(cells, number, examples)
        if time_format is None and field == "month":
            time_format = build_format(cells, _NAME, examples)
        if time_format is None:
            continue
        values = [time_format.parse_text(normalize_cell(cell)) for cell in examples]
        # A "day" that never exceeds 7 is a weekday.
        if all(values) and (field != "day" or max(each[0] for each in values if each) > 7):
            formats[field] = time_format
    for field, required in (
        ("day", ["month"]),
        ("hour", ["day", "day_of_year"]),
        ("minute", ["hour"]),
    ):
        if not formats.keys() & required:
            formats.pop(field, None)
    return {columns[field]: each for field, each in formats.items()} if "year" in formats else {}


def _check_source(
    source: TimeSource, frame: pd.DataFrame, options: ParseOptions, is_named: bool
) -> tuple[TimeSource, Any] | None:
    """Return the source with its rule for weeks, and its times, or None if they are no time."""
    if not source.formats:
        times = _read_dates(frame[source.name], options)
        return None if times is None else (source, times)
    columns = [frame[name] for name in source.formats]
    for has_iso_weeks in (True, False):
        source = replace(source, has_iso_weeks=has_iso_weeks)
        try:
            times = pd.Series(source.compute_times(columns))
            break
        except EvenbandError:
            continue
    else:
        return None
    source = _retain_independent_columns(source, frame, times)
    if is_named:
        return source, times
    if times.notna().mean() < _MIN_FILLED_SHARE:
        return None
    if len(source.formats) == 1 and source.unit in _PERIOD_COUNTS:
        # Codes and amounts can resemble periods, but they are not evenly spaced.
        day_counts = times.drop_duplicates().sort_values().diff().dt.days.dropna()
        strides = (day_counts * _PERIOD_COUNTS[source.unit] / 365.25).round()
        stride_shares = strides.value_counts(normalize=True)
        if len(strides) + 1 < _MIN_PERIOD_COUNT or stride_shares.max() < _MIN_STRIDE_SHARE:
            return None
    if source.unit == "year":
        filled = times.dropna()
        is_sorted = filled.is_monotonic_increasing or filled.is_monotonic_decreasing
        if not (is_sorted or _is_panel(frame.drop(columns=list(source.formats)), times)):
            return None
    return source, times


def _retain_independent_columns(
    source: TimeSource, frame: pd.DataFrame, times: "pd.Series[Any]"
) -> TimeSource:
    """Return the source without the fields that its times do not determine, as a fiscal quarter."""
    if len(source.formats) < 3:
        return source
    fields = split_times(times, source.has_iso_weeks, source.unit == "week")
    formats = {
        name: each
        for name, each in source.formats.items()
        if each.unit not in ("quarter", "month", "week")
        or not (np.abs(each.parse(frame[name])[0][each.unit] - fields[each.unit]) > 0).any()
    }
    retained = [name for name in source.retained_columns if name in formats]
    return replace(source, formats=formats, retained_columns=retained)


def _is_panel(frame: pd.DataFrame, times: "pd.Series[Any]") -> bool:
    """Return whether up to three columns give one row for each time, and fill half of that grid."""
    time_codes, distinct = pd.factorize(times, use_na_sentinel=False)
    max_key_count = 2 * len(frame) / len(distinct)
    columns = []
    for _, cells in frame.items():
        if not isinstance(cells.iloc[0], NESTED_TYPES):
            codes = pd.factorize(cells.astype(str) if cells.dtype == object else cells)[0] + 1
            columns += [codes] if 1 < codes.max() <= max_key_count else []
        if len(columns) == _MAX_KEY_COLUMN_COUNT:
            break
    for keys in (each for size in range(4) for each in combinations(columns, size)):
        joined = np.zeros(len(frame), np.int64)
        for codes in keys:
            joined = pd.factorize(joined * (codes.max() + 1) + codes)[0]
        fills_grid = 0.98 <= (joined.max() + 1) * len(distinct) / len(frame) <= 2
        if fills_grid and len(pd.unique(joined * len(distinct) + time_codes)) >= 0.98 * len(frame):
            return True
    return False


def _read_dates(cells: "pd.Series[Any]", options: ParseOptions) -> "pd.Series[Any] | None":
    """Return a column's dates as the schema would read them, or None if it has too few."""
    content_type = infer_content_type(cells)
    if content_type not in ("date", "number"):
        return None
    try:
        parser, values, _ = fit_column(cells, content_type, options)
    except EvenbandError:
        return None
    is_filled = parser.kind == "date" and pd.notna(values).mean() >= _MIN_FILLED_SHARE
    return pd.Series(values) if is_filled else None


def _split_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).lower().strip()
