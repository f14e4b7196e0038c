"""Streaming table writers that preserve the value and format of each input cell."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from evenband.errors import EvenbandError
from evenband.io.atomic import replace_file
from evenband.io.cells import FORMULA_PATTERN, ErrorCell, as_arrow, format_cell, is_text
from evenband.io.readers import PARQUET_SUFFIXES
from evenband.io.structure import PlaceholderName, TableStream, TextFormat

_TEXT_SUFFIXES = (".csv", ".txt", ".tsv", ".tab")
_MAX_SHEET_COLUMNS = 2**14
_MAX_SHEET_ROWS, _MAX_CELL_LENGTH, _MAX_SHEET_DIGITS = 2**20 - 1, 2**15 - 1, 15
# Numeric text that a spreadsheet displays unchanged after conversion to a number.
_PLAIN_NUMBER = r"-?(?:0|[1-9][0-9]{0,8})(?:[MARK][0-9]{0,5}[1-9])?"
_INDEX_COLUMN = re.compile(r"__index_level_\d+__")


def require_format(path: Path) -> None:
    """Raise an error unless the suffix names a format that can be written."""
    if path.suffix.lower() not in (*_TEXT_SUFFIXES, *PARQUET_SUFFIXES, ".xlsx"):
        raise EvenbandError(
            f"Cannot write {path.name}. Use the suffix .csv, .tsv, .xlsx or .parquet."
        )


def write_table(
    chunks: Iterable[pd.DataFrame],
    path: Path,
    source: TableStream | None = None,
    decimal: str = ".",
) -> None:
    """Write a table atomically, in the format given by the suffix of `path`.

    `source` is the input file, whose formatting is preserved. `decimal` is its decimal mark.
    """
    require_format(path)
    suffix, source = path.suffix.lower(), source or TableStream([], iter([]))
    with replace_file(path) as draft, draft.open("wb") as file:
        if suffix in _TEXT_SUFFIXES:
            write_delimited(
                chunks, file, source, decimal, "\t" if suffix in (".tsv", ".tab") else ""
            )
        elif suffix in PARQUET_SUFFIXES:
            _write_parquet(iter(chunks), file, source)
        else:
            _write_workbook(chunks, file, source, decimal)


def write_delimited(
    chunks: Iterable[pd.DataFrame],
    file: IO[bytes],
    source: TableStream,
    decimal: str = ".",
    separator: str = "",
) -> None:
    """Write text with the source's encoding and line endings, and by default with its separator."""
    text_format = source.text_format or TextFormat(";" if decimal == "," else ",")
    separator = separator or text_format.separator
    encoder = codecs.getincrementalencoder(text_format.encoding)(errors="replace")
    formats = source.read_number_formats('formatCode="00+"')
    for i, chunk in enumerate(chunks):
        columns = [
            _format_column(column, decimal) for _, column in _pad_with_zeros(chunk, formats).items()
        ]
        rows: list[Any] = list(zip(*columns, strict=True))
        if i == 0:
            rows.insert(
                0, _format_column(pd.Series(_format_header(chunk, source), dtype="str"), decimal)
            )
        text = _format_lines(rows, separator, text_format.newline, csv.QUOTE_MINIMAL)
        # Python 3.11's writer does not quote a carriage return, a tab or an empty cell. In a
        # whitespace-delimited file, the last two would read as part of a separator.
        if ("\r" in text and text_format.newline == "\n") or (
            separator == " " and ("\t" in text or not all(map(all, rows)))
        ):
            text = _format_lines(rows, separator, text_format.newline, csv.QUOTE_ALL)
        file.write(encoder.encode(text))


def _format_lines(rows: list[Any], separator: str, newline: str, quoting: Any) -> str:
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting).writerows(rows)
    return text.getvalue()


def _format_header(chunk: pd.DataFrame, source: TableStream) -> list[str]:
    """Return the column names, with an empty string for each placeholder name."""
    placeholders = {
        name
        for name in source.names
        if isinstance(name, PlaceholderName) or _INDEX_COLUMN.fullmatch(name)
    }
    return ["" if name in placeholders else str(name) for name in chunk.columns]


def _pad_with_zeros(chunk: pd.DataFrame, formats: dict[int, tuple[str, ...]]) -> pd.DataFrame:
    """Return the chunk with the leading zeros that a number format such as 00000 shows."""
    if not formats:
        return chunk
    padded_indices = {
        i
        for row in set(formats.values())
        for i, code in enumerate(row)
        if re.fullmatch("00+", code)
    }
    chunk = chunk.copy()
    for i in sorted(padded_indices & set(range(chunk.shape[1]))):
        cells = chunk.iloc[:, i].tolist()
        for index, row_number in enumerate(chunk.index):
            code = "".join(formats.get(row_number, ())[i : i + 1])
            if not code.strip("0") and format_cell(cells[index]).isdigit():
                cells[index] = format_cell(cells[index]).zfill(len(code))
        chunk.isetitem(i, pd.array(cells, dtype=object))
    return chunk


def _format_column(column: "pd.Series[Any]", decimal: str) -> list[str | None]:
    """Format the cells as text. Prefix formulas with an apostrophe, to prevent evaluation."""
    if column.dtype.kind in "iuf":
        numbers = pa.array(column, from_pandas=True)
        text = numbers.cast(pa.string())
        if not pc.any(pc.match_substring(text, "e+")).as_py():
            return pc.replace_substring(text, ".", decimal).to_pylist()
    if not is_text(column):
        cells = [
            format_cell(cell).replace(".", decimal)
            if isinstance(cell, float | Decimal)
            else format_cell(cell)
            for cell in _to_python_values(column)
        ]
        column = pd.Series(cells, dtype="str")
    text = as_arrow(column)
    is_formula = pc.match_substring_regex(text, f"^'*{FORMULA_PATTERN}")
    if pc.any(is_formula).as_py():
        text = pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
    return text.to_pylist()


def _to_python_values(column: "pd.Series[Any]") -> list[Any]:
    """Return the cells as Python objects."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column.tolist()
    cells = pa.array(column)
    if cells.type == pa.float32():
        # Cast through text, so that 0.1 does not become 0.10000000149.
        cells = cells.cast(pa.string()).cast(pa.float64())
    return cells.to_pylist()


def _write_parquet(chunks: Iterator[pd.DataFrame], file: IO[bytes], source: TableStream) -> None:
    def to_array(column: "pd.Series[Any]") -> Any:
        if column.dtype == object:
            try:
                return pa.array(column, from_pandas=True)
            except pa.ArrowException:
                # A Parquet column has one type, and a sheet's may have several.
                return pa.array([format_cell(cell) or None for cell in column], pa.large_string())
        return pa.array(column)

    if source.sheet is not None:
        # A sheet's types can be inferred only from all of its rows.
        chunks = iter([pd.concat(chunks)])
    tables = (
        pa.table([to_array(column) for _, column in chunk.items()], list(chunk)) for chunk in chunks
    )
    first_table = next(tables).replace_schema_metadata(source.metadata)
    with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table.cast(first_table.schema))


def _write_workbook(
    chunks: Iterable[pd.DataFrame], file: IO[bytes], source: TableStream, decimal: str
) -> None:
    import xlsxwriter

    formats = source.read_number_formats('numFmtId="[1-9]')
    # Only the cells of a text file are untyped.
    number_pattern = (
        re.compile(_PLAIN_NUMBER.replace("MARK", decimal)) if source.text_format else None
    )
    with xlsxwriter.Workbook(file, {"constant_memory": True}) as workbook:
        sheet, row = workbook.add_worksheet(source.sheet if formats else None), 0
        get_style = cache(lambda code: workbook.add_format({"num_format": code}))
        for chunk in chunks:
            if row + len(chunk) > _MAX_SHEET_ROWS:
                raise EvenbandError(
                    f"A sheet holds at most {_MAX_SHEET_ROWS:,} rows. Write .csv or .parquet."
                )
            if chunk.shape[1] > _MAX_SHEET_COLUMNS:
                raise EvenbandError(
                    f"An .xlsx sheet holds at most {_MAX_SHEET_COLUMNS:,} columns; the output has "
                    f"{chunk.shape[1]:,}. Write .csv or .parquet."
                )
            if row == 0:
                for i, name in enumerate(_format_header(chunk, source)):
                    _write_cell(sheet, 0, i, name, None)
            columns = [_to_python_values(column) for _, column in chunk.items()]
            for source_row, *cells in zip(chunk.index, *columns, strict=True):
                row += 1
                codes = formats.get(source_row, ())[: len(source.names)]
                for i, cell in enumerate(cells):
                    if number_pattern and isinstance(cell, str) and number_pattern.fullmatch(cell):
                        cell = float(cell.replace(",", "."))
                    value, code = _to_sheet_value(cell)
                    code = codes[i] if i < len(codes) else code
                    _write_cell(
                        sheet, row, i, value, None if code == "General" else get_style(code)
                    )


def _to_sheet_value(cell: Any) -> tuple[Any, str]:
    """Return a value that a sheet can store, and its number format. Any other cell becomes text."""
    if isinstance(cell, str | bool):
        return cell, "General"
    if isinstance(cell, float) and math.isfinite(cell):
        return cell, "0" if cell.is_integer() and 1e11 <= abs(cell) < 1e15 else "General"
    if (
        isinstance(cell, int | Decimal)
        and len(Decimal(cell).as_tuple().digits) <= _MAX_SHEET_DIGITS
    ):
        return _to_sheet_value(float(cell))
    if cell is pd.NaT or getattr(cell, "tzinfo", None) is not None:
        return format_cell(cell), "General"
    if isinstance(cell, datetime) and cell.year > 1900:
        return cell, "yyyy-mm-dd hh:mm:ss"
    if isinstance(cell, date) and cell.year > 1900:
        return cell, "yyyy-mm-dd"
    if isinstance(cell, time):
        return cell, "hh:mm:ss"
    if isinstance(cell, timedelta) and cell >= timedelta():
        return cell / timedelta(days=1), "[h]:mm:ss"
    return format_cell(cell), "General"


def _write_cell(sheet: Any, row: int, column: int, value: Any, style: Any) -> None:
    if isinstance(value, ErrorCell):
        sheet.write_formula(row, column, f"={value}", style, str(value))
    elif not isinstance(value, str):
        sheet.write(row, column, value, style)
    elif len(value) > _MAX_CELL_LENGTH:
        raise EvenbandError(
            f"Row {row + 1} has a cell of {len(value):,} characters; an .xlsx cell holds at most "
            f"{_MAX_CELL_LENGTH:,}. Write .csv or .parquet."
        )
    elif value:
        # `write` would convert some text to formulas and links.
        sheet.write_string(row, column, value, style)
