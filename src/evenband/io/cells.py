"""Cell-level operations: formatting, normalisation, missing values and parse errors."""

import json
import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from evenband.errors import EvenbandError

# Includes the quote character, which CSV readers keep when a space precedes it.
PADDING_CHARACTERS = ' \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"'
NESTED_TYPES = (list, tuple, set, dict, np.ndarray)
# The strings that pandas's readers parse as NaN.
NULL_STRINGS = frozenset(["na", "n/a", "nan", "null", "none", "#n/a", "#na", "<na>"])
_MISSING_PATTERN = re.compile(r"[\W_]*|n\.?[ad]\.?|nat|missing|\\n|0000-00-00(?: 00:00:00)?")

# Text that a spreadsheet evaluates as a formula. -3, +44 20 and @name do not match.
FORMULA_PATTERN = (
    r"(?s:[\t\r\n ]*(?:=.|[-+@].*(?:[A-Za-z][A-Za-z0-9.]*\(|[|!].)"
    r"|[-+] *(?:\$?[A-Z]{1,3}\$?[0-9]+(?:$|[-+*/^&:])|[(0-9.) -]+[+*^&=])))"
)


class ErrorCell(str):
    """The text of a workbook's error cell, such as #DIV/0!."""


def format_cell(cell: Any) -> str:
    """Format a cell of any type as text, at full precision. A null cell gives the empty string."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, NESTED_TYPES):
        return json.dumps(cell, ensure_ascii=False, default=_to_json_value, skipkeys=True)
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e21:
        return str(int(Decimal(repr(float(cell)))))
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if isinstance(cell, datetime) and cell.tzinfo is None and cell.time() == time():
        return cell.date().isoformat()
    if isinstance(cell, timedelta):
        whole_hours, remainder = divmod(abs(cell), timedelta(hours=1))
        sign = "-" if cell < timedelta() else ""
        minutes = str(timedelta(seconds=remainder.total_seconds())).removeprefix("0:")
        return f"{sign}{whole_hours}:{minutes}"
    return str(cell)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return sorted(value, key=str) if isinstance(value, set) else format_cell(value)


def normalize_cell(cell: Any) -> str:
    """Return a cell's text, stripped, in lower case and with whitespace collapsed."""
    return " ".join(format_cell(cell).strip(PADDING_CHARACTERS).lower().split())


def is_missing(text: str) -> bool:
    """Return whether normalised text is a missing value: empty, only punctuation, or like NA."""
    return text in NULL_STRINGS or bool(_MISSING_PATTERN.fullmatch(text))


def is_text(column: "pd.Series[Any]") -> bool:
    """Return whether every cell of a column is text or null."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) == "string"
    return bool(pd.api.types.is_string_dtype(column.dtype))


def is_category(column: "pd.Series[Any]") -> bool:
    """Return whether a column has a categorical dtype, in pandas or in Arrow."""
    if isinstance(column.dtype, pd.ArrowDtype):
        return bool(pa.types.is_dictionary(column.dtype.pyarrow_dtype))
    return isinstance(column.dtype, pd.CategoricalDtype)


def as_arrow(column: "pd.Series[Any]") -> pa.Array | pa.ChunkedArray:
    """Convert a text column to Arrow strings, without a copy where possible."""
    return pa.array(column, pa.large_string(), from_pandas=True)


def factorize_cells(column: "pd.Series[Any]") -> tuple[NDArray[np.intp], list[Any]]:
    """Return (codes, cells), where cells[codes[i]] is row i. Mixed types are not deduplicated."""
    if len(column) > 1 and (
        column.dtype.kind in "biufmM" or is_category(column) or is_text(column)
    ):
        codes, cells = pd.factorize(column)
        if codes.min() >= 0:
            return codes, cells.tolist()
        return np.where(codes < 0, len(cells), codes), [*cells.tolist(), np.nan]
    # Cells of mixed types can compare equal, like True and 1, but parse differently.
    return np.arange(len(column)), column.tolist()


def raise_cell_error(column: "pd.Series[Any]", mask: Any, message: str) -> NoReturn:
    """Raise an error that names the first cell in `mask`, with its index as the row number."""
    index = int(np.argmax(np.asarray(mask)))
    value = format_cell(column.iloc[index])[:60]
    raise EvenbandError(f"Column {column.name!r}, row {column.index[index]}: {value!r} {message}")
