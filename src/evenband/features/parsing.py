"""Parses a column as its kind. A cell's value depends on that cell and the `ColumnParser` alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evenband.arrays import Bools, Floats
from evenband.errors import EvenbandError
from evenband.features import dates, numbers
from evenband.features.digests import digest_label, is_digest
from evenband.features.frames import ColumnArray
from evenband.features.labels import BOOLEAN_WORDS, LabelVocabulary, normalise_label
from evenband.features.numbers import BARE
from evenband.features.parse_options import ParseOptions, detect_decimal_mark
from evenband.features.words import parse_text
from evenband.io.cells import (
    as_arrow,
    factorize_cells,
    format_cell,
    is_missing,
    is_text,
    normalize_cell,
    raise_cell_error,
)

Kind = Literal["number", "boolean", "date", "category", "text"]
ContentType = Literal["number", "duration", "boolean", "date", "category", "text"]
Series = Any
"""A pandas Series of any type."""
Remainders = Any
"""A Categorical of the text around each value, or None."""

_MIN_VECTORISED_ROWS = 300


class _CellParseError(Exception):
    """A cell cannot be parsed. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class ColumnParser:
    """The parser for the cells of one column.

    A text cell is a value and a remainder: 74 bhp is 74 and "[n] bhp", and tbc has no value.

    Attributes
    ----------
    content_type : what the values are. A duration or a time of day is a number of seconds.
    remainder : the remainder that every cell had. If it is None they varied, and are labels.
    decimal : the mark that `fit` found. A later table that shows its own mark comes first.
    has_locale_decimal : whether that mark came from a locale, and is not just the default point.
    order : whether a date has the day or the month first.
    zone : the time zone that a time with a zone is converted to.
    last_year : the latest year that two digits can stand for.
    minutes_first : whether 59:30 is minutes and seconds.
    has_multipliers : whether suffixes such as K and M scale the value.
    requires_naive : whether the times of `fit` had no zone, so that one with a zone is ambiguous.
    daylight_zones : if `zone` is one offset, the zones with daylight saving that it may stand for.
    labels : a category's labels.
    example : how a cell was read, where that is not plain.
    """

    content_type: ContentType
    remainder: str | None = BARE
    decimal: numbers.Decimal | None = None
    has_locale_decimal: bool = False
    order: dates.Order | None = None
    zone: str | None = None
    last_year: int = dates.LAST_YEAR
    minutes_first: bool = False
    labels: LabelVocabulary = field(default_factory=LabelVocabulary)
    example: str = ""
    has_multipliers: bool = False
    requires_naive: bool = False
    daylight_zones: list[str] = field(default_factory=list)

    @property
    def kind(self) -> Kind:
        """What the typed column holds."""
        return "number" if self.content_type == "duration" else self.content_type

    def read(self, cells: Series, parse_options: ParseOptions) -> tuple[Any, Remainders]:
        """Return the values, and the remainders if those are labels.

        The values are floats, nullable booleans, times without a zone, a Categorical, or text.
        """
        if self.content_type == "category":
            return self.labels.read(cells), None
        if self.content_type == "text":
            return parse_text(cells), None
        values, remainders = self.parse(cells, parse_options)
        if self.remainder is None and remainders is None:
            codes = -pd.isna(values).astype(np.int8)
            remainders = pd.Categorical.from_codes(codes, pd.Index([BARE]))
        return values, remainders

    def read_array(self, array: ColumnArray) -> Any:
        """Return the values of `read` if the array's dtype allows a fast path, or else None."""
        if self.content_type == "category":
            return self.labels.read_array(array)
        if self.remainder is None:
            return None
        is_numpy = isinstance(array, np.ndarray)
        if self.content_type == "number" and is_numpy and array.dtype.kind in "fiub":
            is_valid = array.dtype.kind != "f" or not np.count_nonzero(np.isinf(array))
            return array.astype(np.float64, copy=False) if is_valid else None
        if self.content_type == "boolean" and is_numpy and array.dtype == bool:
            return pd.arrays.BooleanArray(array.copy(), np.zeros(len(array), bool))
        if self.content_type == "boolean" and isinstance(array, pd.arrays.BooleanArray):
            return array
        if self.content_type == "date" and array.dtype == "datetime64[us]":
            return np.array(array)
        return None

    def parse(self, cells: Series, parse_options: ParseOptions) -> tuple[Any, Remainders]:
        """Return the values of a column that is no category, and any remainders that it accepts."""
        values, pending = self._parse_vectorised(cells, parse_options)
        remainders = None
        if pending.any():
            rest = cells if pending.all() else cells[pending]
            values[pending], codes, names = self._parse_distinct(rest, parse_options, values.dtype)
            if self.remainder is None and len(names) > 1:
                every = np.where(np.isnan(values), -1, 0)
                every[pending] = codes
                remainders = pd.Categorical.from_codes(every, pd.Index(names))
                remainders = remainders.remove_unused_categories()
                remainders = remainders.reorder_categories(sorted(remainders.categories))
        if self.content_type == "boolean":
            return pd.arrays.BooleanArray(values == 1, np.isnan(values)), remainders
        return values, remainders

    def _parse_vectorised(self, cells: Series, parse_options: ParseOptions) -> tuple[Any, Bools]:
        """Return the values that can be read in one step, and a mask of the other cells."""
        dtype_kind, none_pending = cells.dtype.kind, np.zeros(len(cells), bool)
        if dtype_kind == "c":
            raise EvenbandError(f"Complex data not supported, as in column {cells.name!r}.")
        if self.content_type == "date":
            return self._parse_times_vectorised(cells, parse_options)
        if dtype_kind == "m" and self.kind == "number":
            return cells.dt.total_seconds().to_numpy(np.float64), none_pending
        if dtype_kind == "b" or (dtype_kind in "fiu" and self.content_type == "number"):
            return cells.to_numpy(np.float64), none_pending
        if (
            dtype_kind in "fiu"
            and self.content_type == "duration"
            and parse_options.source_format == "python"
        ):
            return cells.to_numpy(np.float64), none_pending
        if self.content_type == "number" and cells.dtype.name.startswith("decimal"):
            return numbers.parse_vectorised(pa.array(cells).cast(pa.string()), ".")
        if self.content_type == "number" and len(cells) > 1 and is_text(cells):
            return numbers.parse_vectorised(
                as_arrow(cells), self._select_decimal_mark(parse_options)
            )
        return np.full(len(cells), np.nan), ~none_pending

    def _parse_times_vectorised(
        self, cells: Series, parse_options: ParseOptions
    ) -> tuple[Any, Bools]:
        times = dates.parse_vectorised(cells, self.zone, self.requires_naive, self.daylight_zones)
        if times is not None:
            return times, np.zeros(len(cells), bool)
        times = np.full(len(cells), "NaT", "datetime64[us]")
        if len(cells) < _MIN_VECTORISED_ROWS or not is_text(cells):
            return times, np.ones(len(cells), bool)
        # Cells such as 31/01/2024 9:30 all differ, but their days repeat.
        days, seconds, has_clock = dates.split_clocks(as_arrow(cells))
        if has_clock.any():
            days = pd.Series(days, cells.index[has_clock], "str", cells.name)
            midnights, _, _ = self._parse_distinct(days, parse_options, times.dtype)
            times[has_clock] = midnights + seconds.astype("timedelta64[s]")
        return times, ~has_clock

    def _parse_distinct(
        self, cells: Series, parse_options: ParseOptions, dtype: Any
    ) -> tuple[Any, NDArray[np.intp], dict[str, int]]:
        """Read each distinct cell. Return the values, the remainders' codes, and their names."""
        readers: dict[str, Callable[[Any, str, ParseOptions], tuple[Any, str]]] = {
            "number": self._parse_number,
            "duration": self._parse_duration,
            "boolean": self._parse_boolean,
            "date": self._parse_date,
        }
        indices, unique = factorize_cells(cells)
        values, codes = np.full(len(unique), None, dtype), np.full(len(unique), -1)
        names = {BARE: 0}
        for i, cell in enumerate(unique):
            if is_missing(text := normalize_cell(cell)):
                continue
            try:
                values[i], remainder = readers[self.content_type](cell, text, parse_options)
                if self.has_multipliers:
                    values[i], remainder = numbers.apply_multiplier(values[i], remainder)
                if remainder != BARE and self.remainder not in (
                    None,
                    remainder,
                    digest_label(remainder),
                ):
                    raise _CellParseError(self._describe_mismatch(parse_options))
            except _CellParseError as error:
                raise_cell_error(cells, indices == i, str(error))
            codes[i] = names.setdefault(remainder, len(names))
        return values[indices], codes[indices], names

    def _describe_mismatch(self, parse_options: ParseOptions) -> str:
        if is_digest(self.remainder):
            return "has another unit than the training rows. Convert it to their unit."
        if self.remainder not in (None, BARE):
            return f"is not like {self.remainder.replace(BARE, '12')!r}. Convert it to that unit."
        if self.content_type == "boolean":
            return f"is neither true nor false. {parse_options.get_remedy('category')}"
        return f"is not a {self.content_type}. {parse_options.get_remedy('category')}"

    def _select_decimal_mark(self, parse_options: ParseOptions) -> numbers.Decimal | None:
        """Return the decimal mark that disambiguates a cell such as 1,234."""
        if parse_options.source_format == "local csv":
            # Such a file may use either mark, so the default decimal point does not apply.
            return parse_options.decimal or (self.decimal if self.has_locale_decimal else None)
        return parse_options.decimal or self.decimal or "."

    def _parse_number(self, cell: Any, text: str, parse_options: ParseOptions) -> tuple[float, str]:
        if isinstance(cell, Real | Decimal):
            return float(cell), BARE
        if isinstance(cell, date | time | timedelta):
            return np.nan, text
        values, remainder = numbers.parse_number(text)
        if not values:
            return np.nan, remainder
        if (mark := self._select_decimal_mark(parse_options)) in values:
            return values[mark], remainder
        if parse_options.decimal is not None:
            message = (
                f"is not a number with the decimal mark {parse_options.decimal!r}. Correct it."
            )
            raise _CellParseError(message)
        if len(set(values.values())) > 1:
            message = (
                f"may have a decimal or a thousands mark. {parse_options.get_remedy('decimal')}"
            )
            raise _CellParseError(message)
        return next(iter(values.values())), remainder

    def _parse_duration(
        self, cell: Any, text: str, parse_options: ParseOptions
    ) -> tuple[float, str]:
        if isinstance(cell, Real) and parse_options.source_format in ("python", "workbook"):
            # A sheet counts in days.
            return round(
                float(cell) * (86_400 if parse_options.source_format == "workbook" else 1), 6
            ), BARE
        if isinstance(cell, timedelta):
            return cell.total_seconds(), BARE
        if self.minutes_first and text.count(":") == 1:
            text = f"0:{text}"
        if (seconds := dates.parse_duration(text)) is not None:
            return seconds, BARE
        if re.search(r"\d", text):
            raise _CellParseError("is not a time or a duration. Write it like 09:30 or 2h 50m.")
        return np.nan, text

    def _parse_boolean(
        self, cell: Any, text: str, parse_options: ParseOptions
    ) -> tuple[float, str]:
        return (
            (BOOLEAN_WORDS[normalise_label(cell)], BARE)
            if normalise_label(cell) in BOOLEAN_WORDS
            else (np.nan, text)
        )

    def _parse_date(
        self, cell: Any, text: str, parse_options: ParseOptions
    ) -> tuple[datetime | None, str]:
        if not re.search(r"\d", text):
            return None, text
        if re.fullmatch(r"-?\d+(?:[.,]\d+)?", text):
            timestamp = dates.convert_number(float(text.replace(",", ".")))
        else:
            order = parse_options.date_order or self.order
            possible = dates.find_possible_orders(text)
            if order is None and len(possible) > 1:
                message = (
                    f"may have the day or the month first. {parse_options.get_remedy('dates')}"
                )
                raise _CellParseError(message)
            timestamp = dates.parse_datetime(
                text, order or min(possible, default="dmy"), self.last_year
            )
            if self.requires_naive and timestamp is not None and timestamp.tzinfo is not None:
                raise _CellParseError(
                    "has a time zone, but the training rows had none. Convert it to their local "
                    "time and remove the zone, or fit on times with a zone."
                )
            if timestamp is None and order is not None and possible and order not in possible:
                first = "day" if order == "dmy" else "month"
                raise _CellParseError(f"is not a date with the {first} first. Write YYYY-MM-DD.")
        if timestamp is None:
            raise _CellParseError(self._describe_mismatch(parse_options))
        return dates.convert_to_local(timestamp, self.zone, self.daylight_zones), BARE


def parse_numbers(cells: Series, parse_options: ParseOptions, infinite: bool = False) -> Floats:
    """Return a target or a bound. Its cells may share a unit, but may hold no other text."""
    mark = None if parse_options.decimal else detect_decimal_mark(cells)
    column = ColumnParser("number", remainder=None, decimal=mark, has_locale_decimal=True)
    values, remainders = column.parse(cells, parse_options)
    if remainders is not None and _is_scaled_target(cells, values, remainders):
        values, remainders = replace(column, has_multipliers=True).parse(cells, parse_options)
    if remainders is not None:
        expected_unit = remainders.value_counts().idxmax()
        is_invalid = pd.notna(remainders) & ((remainders != expected_unit) | np.isnan(values))
        if is_invalid.any():
            raise_cell_error(
                cells, is_invalid, "is not a number like the others. Correct it, or empty the cell."
            )
    if not infinite:
        require_finite(cells, values)
    return values


def _is_scaled_target(cells: Series, values: Floats, remainders: Remainders) -> bool:
    """Return whether every suffix is an attached K, M or B, and any mix of them is plausible.

    Later batches of targets are parsed with no state from `fit`, so 492K must mean the same alone
    as beside 1.38M. A lower-case m may be metres, and is therefore never scaled in a target.
    """
    suffixed = cells[pd.notna(remainders) & (remainders != BARE)].map(format_cell)
    if not suffixed.str.contains(r"\d(?:[kKMB]|bn)\b").all():
        return False
    return len(remainders.categories) == 1 or numbers.has_multipliers(values, remainders)


def require_finite(cells: Series, values: Floats) -> None:
    """Raise the error that names the first infinite cell."""
    if np.isinf(values).any():
        raise_cell_error(
            cells, np.isinf(values), "is infinite. Correct it, or leave the cell empty."
        )
