"""Infers each column's type, and whether to exclude it, once in `fit`."""

import re
from collections import Counter
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from evenband.arrays import Floats
from evenband.errors import EvenbandError
from evenband.features import dates, numbers
from evenband.features.labels import LabelVocabulary, parse_labels
from evenband.features.numbers import BARE
from evenband.features.parse_options import ParseOptions, detect_decimal_mark
from evenband.features.parsing import ColumnParser, ContentType, Remainders, Series
from evenband.features.words import is_text_column
from evenband.io.cells import (
    NESTED_TYPES,
    NULL_STRINGS,
    factorize_cells,
    format_cell,
    is_category,
    is_missing,
    is_text,
    normalize_cell,
)

_SAMPLE_SIZE, _MAX_UNIT_COUNT, _MAX_CODE_LABELS = 300, 10, 20
_NUMBER_PREFIX = re.compile(r"[<>≤≥~≈=±]*|usd|eur|gbp|inr|chf|jpy|cad|aud|rs\.?|kr\.?|r|us")
_DATE_NAME = re.compile(r"\bdate|(?<!candi)date$|datum|fecha|timestamp|\b(?:dob|day|when)\b| at$")
# These may also name amounts, so their numbers must be whole, and those of recent days.
_EVENT_NAME = re.compile(
    r"^(?:sold|born|\w+ed)$|\b(?:start|end|due|expiry|time|week|month|period)$"
)
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
# The serial numbers that a spreadsheet gives to the years 1930 to 2060, and 2000 to 2039.
_SERIAL_DAYS, _RECENT_SERIAL_DAYS = (10_959, 58_806), (36_526, 51_136)
_YEARS_AHEAD = 10

_MIN_IDENTIFIER_ROWS = 20
# With more missing values, whether a cell is filled is a feature worth retaining.
_MIN_FILLED_SHARE = 0.8
_ID_NAME = re.compile(r"unnamed \d+|index|row ?(name|number)?s?|(.* )?id|id .*")
# These also name quantities, so they mark an identifier only if it counts the rows.
_COUNTER_NAME = re.compile(
    r"(.* )?(no|nr|nº|n°|num|number|index|idx|key|seq|serial|row|record|#)|.*id|n|s/n|sno|level 0"
)
_TIME_NAME = re.compile(r"\b(time|step|period|hour|day|week|month|quarter|year)\b")


def infer_content_type(cells: Series) -> ContentType:
    """Return what a column holds. Text holds whatever at least half of its filled cells are."""
    if is_category(cells):
        return "category"
    by_type: dict[str, ContentType] = {"b": "boolean", "m": "duration", "M": "date"}
    if cells.dtype.kind in "bmMfiuc":
        return by_type.get(cells.dtype.kind, "number")
    sample = _sample_text(cells)
    if not sample:
        return "category" if len(parse_labels(cells).categories) > 1 else "number"
    if set(sample) <= {"true", "false"}:
        return "boolean"

    def is_majority(count: int) -> bool:
        return 2 * count >= len(sample)

    parsed_sample = [numbers.parse_number(text) for text in sample]
    remainders = Counter(
        remainder
        for values, remainder in parsed_sample
        if values and _NUMBER_PREFIX.fullmatch(remainder.partition(BARE)[0])
    )
    if is_majority(remainders[BARE] - sample.count("true") - sample.count("false")):
        return "number"
    parsed = [(max(values.values()), remainder) for values, remainder in parsed_sample if values]
    if is_majority(remainders.total()) and numbers.has_multipliers(*zip(*parsed, strict=True)):
        return "number"
    if is_majority(sum(dates.parse_any_order(text) is not None for text in sample)):
        return "date"
    one_unit = len(remainders) == 1 and ":" not in sample[0]
    if not one_unit and is_majority(sum(dates.parse_duration(text) is not None for text in sample)):
        return "duration"
    # A few codes, such as 1A and 2B, say more as labels.
    varied = (one_unit and BARE not in remainders) or len(set(sample)) > _MAX_CODE_LABELS
    if varied and is_majority(sum(count for _, count in remainders.most_common(_MAX_UNIT_COUNT))):
        return "number"
    return "text" if is_text_column(cells) else "category"


def detect_date_order(cells: Series) -> dates.Order | None:
    """Return the order of day and month that a column's text shows."""
    if cells.dtype.kind not in "OU" or not any(
        map(dates.find_possible_orders, _sample_text(cells))
    ):
        return None
    return dates.infer_order(map(normalize_cell, factorize_cells(cells)[1]))


def fit_column(
    cells: Series, holds: ContentType, parse_options: ParseOptions
) -> tuple[ColumnParser, Any, Remainders]:
    """Return the parser of a column of this content type, with its values and remainders."""
    if holds in ("category", "text"):
        labels = LabelVocabulary.fit(cells) if holds == "category" else LabelVocabulary()
        column = ColumnParser(holds, labels=labels)
        return column, *column.read(cells, parse_options)
    column = ColumnParser(holds, remainder=None)
    if holds == "number":
        mark = parse_options.decimal or detect_decimal_mark(cells)
        column = replace(
            column,
            decimal=mark,
            has_locale_decimal=mark == "," or parse_options.source_format == "local csv",
        )
    elif holds == "date":
        column = _fit_date_options(column, cells, parse_options)
        column = replace(column, requires_naive=column.zone is None)
    elif holds == "duration":
        column = replace(column, minutes_first=_has_minutes_first(cells))

    try:
        values, remainders = column.parse(cells, parse_options)
    except EvenbandError:
        if not column.requires_naive:
            raise
        # A few times outside the sample may have a zone. They retain their written hour.
        column = replace(column, requires_naive=False)
        values, remainders = column.parse(cells, parse_options)
    if holds == "number" and remainders is not None and numbers.has_multipliers(values, remainders):
        column = replace(column, has_multipliers=True)
        values, remainders = column.parse(cells, parse_options)
    units = [BARE] if remainders is None else remainders.categories.tolist()
    if holds == "number" and units == [BARE] and _are_dates(cells.name, values):
        return fit_column(cells, "date", parse_options)
    if len(units) == 1 and BARE in units[0]:
        column, remainders = replace(column, remainder=units[0]), None
    return (
        replace(column, example=_describe_parsing(column, cells, values, remainders)),
        values,
        remainders,
    )


def get_skip_reason(name: str, cells: "pd.Series[Any]", holds: str) -> str | None:
    """Return the reason to skip a column without parsing it, or None."""
    if name.startswith("__index_level_") and holds != "date":
        return "the index"
    if cells.dtype.kind not in "OUSV" or is_category(cells):
        return None
    if any(isinstance(cell, NESTED_TYPES) for cell in cells.dropna().iloc[:100].tolist()):
        return "lists or records"
    if holds == "category" and len(cells) >= _MIN_IDENTIFIER_ROWS:
        text = cells if is_text(cells) else cells.map(repr)
        if _is_nearly_unique(text.iloc[:1000]) and _is_nearly_unique(text):
            return "different in every row"
    return None


def _is_nearly_unique(text: "pd.Series[Any]") -> bool:
    """Return whether most cells are filled, and those are distinct but for a stray duplicate."""
    filled = text[text.notna() & ~text.str.strip().str.lower().isin(["", *NULL_STRINGS])]
    return len(filled) >= _MIN_FILLED_SHARE * len(text) and filled.nunique() > 0.98 * len(filled)


def get_exclusion_reason(name: str, column: ColumnParser, values: Any) -> str | None:
    """Return the reason to exclude a parsed column, or None. A row number leaks file order."""
    if column.remainder is not None and pd.isna(values).all():
        return "empty"
    normalised_name = _split_name(name)
    is_id = bool(_ID_NAME.fullmatch(normalised_name))
    may_count = bool(_COUNTER_NAME.fullmatch(normalised_name)) and not _TIME_NAME.search(
        normalised_name
    )
    if column.content_type != "number" or not (is_id or may_count):
        return None
    filled = values[~np.isnan(values)]
    if 2 * len(filled) <= len(values) or np.isinf(filled).any() or (filled % 1).any():
        return None
    # As floats, long identifiers lose the digits that tell them apart.
    if len(np.unique(filled)) < len(filled) and filled.min() < 2**53:
        return None
    is_ordered = (np.diff(filled) > 0).all()
    return "an identifier" if is_id or is_ordered or np.ptp(filled) < 4 * len(filled) else None


def _fit_date_options(
    column: ColumnParser, cells: Series, parse_options: ParseOptions
) -> ColumnParser:
    """Return the column with the order, the zone and the century that its cells show."""
    this_year = date.today().year
    column = replace(column, order=parse_options.date_order, last_year=this_year + _YEARS_AHEAD)
    if cells.dtype.kind == "M":
        return replace(column, zone=getattr(pa.array(cells.iloc[:1]).type, "tz", None))
    order = parse_options.date_order or detect_date_order(cells)
    parsed = (
        dates.parse_datetime(text, order or "dmy", column.last_year) for text in _sample_text(cells)
    )
    times = [time for time in parsed if time is not None]
    # Records that reach back 80 years, such as dates of birth, do not also run ahead.
    if any(time.year <= column.last_year + _YEARS_AHEAD - 100 for time in times):
        column = replace(column, last_year=this_year)
    zone = dates.infer_zone(times)
    daylight_zones = dates.find_daylight_zones(times) if zone and zone[0] in "+-" else []
    return replace(column, order=order, zone=zone, daylight_zones=daylight_zones)


def _has_minutes_first(cells: Series) -> bool:
    """Return whether a column is like a race's times, in which 59:30 comes before 1:02:03."""
    sample = _sample_text(cells)
    has_hours = any(re.fullmatch(r"\d:\d\d:\d\d\S*", text) for text in sample)
    return has_hours and any(re.fullmatch(r"(?:2[5-9]|[3-5]\d):\d\d", text) for text in sample)


def _describe_parsing(
    column: ColumnParser, cells: Series, values: Any, remainders: Remainders
) -> str:
    """Describe how one cell was parsed: one with a remainder, or else a formatted one."""
    if column.content_type == "number" and cells.dtype.kind in "fiu":
        return _describe_serial_dates(values)
    if remainders is not None:
        i = int(np.argmax(pd.notna(remainders) & (remainders != BARE)))
        text, label = format_cell(cells.iloc[i])[:40], remainders[i][:40]
        value = "no value" if pd.isna(values[i]) else _format_value(values[i])
        return f"{text!r} is {value}, with the label {label!r}"
    for i in np.flatnonzero(pd.notna(values[:_SAMPLE_SIZE]))[:20]:
        text, value = format_cell(cells.iloc[i]).strip(), _format_value(values[i])
        if column.content_type == "duration":
            return f"{text!r} is {value} seconds"
        if column.zone is not None:
            return f"{text!r} is {value} in the zone {column.zone}"
        if column.content_type != "boolean" and not _is_plain(text, values[i]):
            return f"{text!r} is {value}"
    return _describe_serial_dates(values) if column.content_type == "number" else ""


def _sample_text(cells: Series) -> list[str]:
    """Return the tidy text of some filled cells, from all over the column."""
    sample = [
        normalize_cell(cell) for cell in cells.iloc[:: len(cells) // _SAMPLE_SIZE + 1].tolist()
    ]
    sample = [text for text in sample if not is_missing(text)]
    if len(sample) < _SAMPLE_SIZE // 10 and len(cells) >= _SAMPLE_SIZE:
        codes, unique = factorize_cells(cells)
        filled = np.array([not is_missing(normalize_cell(cell)) for cell in unique])[codes]
        if not filled.all() and filled.any():
            rows = cells[filled]
            return [
                normalize_cell(cell)
                for cell in rows.iloc[:: len(rows) // _SAMPLE_SIZE + 1].tolist()
            ]
    return sample


def _format_value(value: Any) -> str:
    return format_cell(pd.Timestamp(value)) if isinstance(value, np.datetime64) else f"{value:.15g}"


def _is_plain(text: str, value: Any) -> bool:
    """Return whether a cell is written as a program would write its value."""
    if isinstance(value, np.datetime64):
        return text[:10] == str(value)[:10]
    return bool(_PLAIN_NUMBER.fullmatch(text)) and float(text) == value


def _are_dates(name: Any, values: Floats) -> bool:
    """Return whether numbers are dates: all like 20240131, or serial days under a date's name."""
    if _are_all_between(values, *_SERIAL_DAYS):
        normalised_name = _split_name(name)
        if _EVENT_NAME.search(normalised_name) and _describe_serial_dates(values):
            return True
        return bool(_DATE_NAME.search(normalised_name))
    if _are_all_between(values, 1.9e7, 2.1e7) or _are_all_between(values, 1.9e13, 2.1e13):
        return all(dates.convert_number(number) for number in np.unique(values[~np.isnan(values)]))
    return False


def _describe_serial_dates(values: Floats) -> str:
    """Return a remark on whole numbers that could all be a spreadsheet's recent dates."""
    if not _are_all_between(values, *_RECENT_SERIAL_DAYS) or np.nansum(values % 1):
        return ""
    number = float(np.nanmin(values))
    day = format_cell(dates.convert_number(number))
    return f"{number:.0f} is a number, not the serial date {day}. If it is a date, write it as one"


def _are_all_between(values: Floats, low: float, high: float) -> bool:
    # The first five values exclude nearly every column.
    if (values[:5] < low).any():
        return False
    filled = values[~np.isnan(values)]
    return len(filled) > 0 and low <= filled.min() and filled.max() < high


def _split_name(name: Any) -> str:
    """Return a column's name as lower-case words: customerId is "customer id"."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\s_.:-]+", " ", str(name))
    return spaced.lower().strip()
