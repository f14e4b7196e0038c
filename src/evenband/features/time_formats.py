"""Formats of periods such as 201201, Jan-12 and 2023-W05, and of single fields such as a month."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from string import Formatter
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats
from evenband.features.dates import MONTH_NAMES, MONTH_NUMBERS
from evenband.io.cells import factorize_cells, format_cell, is_missing, normalize_cell

Fields = dict[str, Any]
"""An array of floats for each field, such as "year". The field "time" holds whole times."""

FIELD_RANGES = {
    "year": (1000, 2999),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (0, 53),
    "day_of_year": (1, 366),
    "day": (1, 31),
    "hour": (0, 24),
    "minute": (0, 59),
}
"""The valid values of each field, from the coarsest field to the finest."""

# Each placeholder of a template, with its field and the text that it matches.
_PLACEHOLDERS = {
    **{name: (name, r"\d{1,3}") for name in FIELD_RANGES},
    "year": ("year", r"\d{4}"),
    "short_year": ("year", r"\d\d"),
    "month_name": ("month", r"[a-z]{3,9}"),
    "month_abbreviation": ("month", r"[a-z]{3,9}"),
}
_YEARS_AHEAD = 10
# Weeks 0 to 53 that are not ISO weeks are spread over days 0 to 364, so that none leaves its year.
_DAYS_PER_NUMBERED_WEEK = 364 / 53


@dataclass(frozen=True)
class TimeFormat:
    """How one column writes a period, or one field of a time.

    Attributes
    ----------
    template : a format string such as "{year}-W{week:02}". It is empty for pandas periods.
    dtype : the column's dtype: "int64", "str", or one such as "period[M]".
    """

    template: str
    dtype: str = "str"

    @cached_property
    def placeholders(self) -> list[str]:
        """The names in `template`."""
        return [name for _, name, _, _ in Formatter().parse(self.template) if name]

    @property
    def fields(self) -> list[str]:
        """The fields that a cell holds."""
        return [_PLACEHOLDERS[name][0] for name in self.placeholders] or ["time"]

    @property
    def unit(self) -> str:
        """The finest field, or "period" for pandas periods."""
        return max(self.fields, key=[*FIELD_RANGES].index) if self.template else "period"

    def parse(self, cells: "pd.Series[Any]") -> tuple[Fields, Bools]:
        """Return the fields of each cell, and a mask of the filled cells that do not match."""
        if not self.template and isinstance(cells.dtype, pd.PeriodDtype):
            times = np.array(cells.dt.start_time, "datetime64[us]")
            return {"time": times}, np.zeros(len(cells), bool)
        codes, distinct = factorize_cells(cells)
        texts = [normalize_cell(cell) for cell in distinct]
        parsed = [None if is_missing(text) else self.parse_text(text) for text in texts]
        pairs = zip(texts, parsed, strict=True)
        is_mismatch = np.array([not (row or is_missing(text)) for text, row in pairs], bool)
        dtype = "float64" if self.template else "datetime64[us]"
        return {
            name: np.array([row and row[index] for row in parsed], dtype)[codes]
            for index, name in enumerate(self.fields)
        }, is_mismatch[codes]

    def parse_text(self, text: str) -> list[Any] | None:
        """Return the value of each of `fields` in normalised text, or None."""
        if not self.template:
            try:
                return [pd.Period(text.upper(), self.dtype[len("period[") : -1]).start_time]
            except ValueError:
                return None
        if not (match := self._pattern.fullmatch(text.removesuffix(".0"))):
            return None
        values = []
        for name, group in zip(self.placeholders, match.groups(), strict=True):
            value = int(group) if group.isdecimal() else MONTH_NUMBERS.get(group, -1)
            if name == "short_year":
                last_year = date.today().year + _YEARS_AHEAD
                value = last_year - (last_year - value) % 100
            low, high = FIELD_RANGES[_PLACEHOLDERS[name][0]]
            if not low <= value <= high:
                return None
            values.append(value)
        return values

    def format(self, fields: Fields) -> Any:
        """Return the cells for the times that `split_times` gave these fields of."""
        if not self.template:
            return pd.PeriodIndex(fields["time"], dtype=self.dtype).array
        rows = np.column_stack([fields[name] for name in self.fields]).astype(np.int64)
        distinct, codes = np.unique(rows, axis=0, return_inverse=True)
        texts = [
            self.template.format(
                **{n: _format_field(n, v) for n, v in zip(self.placeholders, row, strict=True)}
            )
            for row in distinct.tolist()
        ]
        dtype: Any = self.dtype
        return pd.Series(texts, dtype="str").astype(dtype).array[codes.ravel()]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """The regular expression of `template`. A lone field may have any label, or none."""
        if self.placeholders == ["year"]:
            return re.compile(r"[a-z]* ?(\d{4})")
        if len(self.placeholders) == 1:
            return re.compile(r"(?:[a-z]+\W*(?=\d))?(\d{1,3}|[a-z]{3,9})(?:\.|:00)?")
        return re.compile(
            "".join(
                re.escape(literal.lower()) + (f"({_PLACEHOLDERS[name][1]})" if name else "")
                for literal, name, _, _ in Formatter().parse(self.template)
            )
        )


def build_format(cells: "pd.Series[Any]", pattern: str, examples: list[Any]) -> TimeFormat | None:
    """Return the format of `examples`, if they match a pattern whose groups are placeholders."""
    texts = [format_cell(cell).strip() for cell in examples]
    matches = [match for text in texts if (match := re.fullmatch(pattern, text, re.IGNORECASE))]
    if len(matches) < len(texts):
        return None
    first, template, end = matches[0], "", 0
    for name in sorted(first.groupdict(), key=first.start):
        groups = [match[name] for match in matches]
        placeholder = name
        if name == "month_name" and max(map(len, groups)) <= len("sept"):
            placeholder = "month_abbreviation"
        elif name == "short_year" or (name in ("month", "week") and _is_padded(groups, first)):
            placeholder += ":02"
        template += f"{first.string[end : first.start(name)]}{{{placeholder}}}"
        end = first.end(name)
    return TimeFormat(template + first.string[end:], "int64" if _is_numeric(cells) else "str")


def assemble_times(fields: Mapping[str, Any], has_iso_weeks: bool) -> tuple[np.ndarray, Bools]:
    """Return the start of the period that each row's fields give, and a mask of invalid dates."""
    if "time" in fields:
        return fields["time"], np.zeros(len(fields["time"]), bool)
    is_incomplete = np.isnan(list(fields.values())).any(axis=0)
    values = {name: np.where(is_incomplete, 1, each).astype(int) for name, each in fields.items()}
    years = (values["year"] - 1970).astype("datetime64[Y]")
    days = years.astype("datetime64[D]")
    is_invalid = np.zeros(len(days), bool)
    if "day_of_year" in values and "day" not in values:
        days = days + values["day_of_year"] - 1
        is_invalid = days.astype(years.dtype) != years
    elif "week" in values and "day" not in values and has_iso_weeks:
        days = np.busday_offset(days + 3, 0, "backward", "Mon") + 7 * (values["week"] - 1)
        is_invalid = (days + 3).astype(years.dtype) != years
    elif "week" in values and "day" not in values:
        days = days + np.rint(values["week"] * _DAYS_PER_NUMBERED_WEEK).astype(int)
    elif "month" in values or "quarter" in values:
        offsets = values["month"] - 1 if "month" in values else 3 * values["quarter"] - 3
        months = years.astype("datetime64[M]") + offsets
        days = months.astype("datetime64[D]") + values.get("day", 1) - 1
        is_invalid = days.astype(months.dtype) != months
    minutes = np.asarray(60 * values.get("hour", 0) + values.get("minute", 0), "timedelta64[m]")
    times = days.astype("datetime64[us]") + minutes
    times[is_incomplete] = np.datetime64("NaT")
    return times, is_invalid & ~is_incomplete


def split_times(times: "pd.Series[Any]", has_iso_weeks: bool, by_week: bool = False) -> Fields:
    """Return every field of these times. With `by_week`, the year is that of the ISO week."""
    index = pd.DatetimeIndex(times)
    fields: Fields = {
        name: getattr(index, name).to_numpy(float) for name in FIELD_RANGES if name != "week"
    }
    weeks: Floats = np.rint((fields["day_of_year"] - 1) / _DAYS_PER_NUMBERED_WEEK)
    if has_iso_weeks:
        calendar = index.isocalendar().astype(float)
        weeks = calendar["week"].to_numpy()
        fields["year"] = calendar["year"].to_numpy() if by_week else fields["year"]
    return fields | {"week": weeks, "time": index}


def _format_field(placeholder: str, value: int) -> int | str:
    if placeholder == "short_year":
        return value % 100
    if placeholder.startswith("month_"):
        return MONTH_NAMES[value - 1].title()[: None if placeholder == "month_name" else 3]
    return value


def _is_padded(groups: list[str], match: re.Match[str]) -> bool:
    """Return whether numbers have leading zeros. Beside another field, that is the default."""
    if len(match.groupdict()) > 1:
        return all(len(group) > 1 for group in groups)
    return any(group.startswith("0") and group != "0" for group in groups)


def _is_numeric(cells: "pd.Series[Any]") -> bool:
    return cells.dtype.kind in "iuf" or pd.api.types.infer_dtype(cells[:100]) == "integer"
