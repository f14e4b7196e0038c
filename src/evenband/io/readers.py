"""Opens a table file of any supported format as chunks of unparsed cells."""

import bz2
import csv
import gzip
import lzma
import re
import shutil
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from evenband.errors import EvenbandError
from evenband.io.cells import ErrorCell
from evenband.io.delimited import open_delimited
from evenband.io.names import format_names, normalize_name
from evenband.io.structure import (
    MAX_HEADER_ROWS,
    HeaderCandidate,
    NonDataRow,
    TableStream,
    filter_data_rows,
    find_header,
    is_numeric_like,
    make_column_names,
)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# The exceptions that the libraries raise for a corrupt file.
_READ_ERRORS = (
    *(pa.ArrowException, CalamineError, csv.Error, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, LookupError, RuntimeError, SyntaxError, ValueError),
)
_CHUNK_ROWS = 2**14


def open_table(
    path: Path, expected_names: Sequence[str], encoding: str | None = None, sheet: str | None = None
) -> TableStream:
    """Open a table file. `expected_names` identify its header. The path `-` is standard input."""
    if str(path) != "-" and (path.is_dir() or not path.exists()):
        raise EvenbandError(f"{path} {'is a directory' if path.is_dir() else 'does not exist'}.")
    name = "The input" if str(path) == "-" else path.name
    with _translate_errors(name):
        file, suffix = _open_binary(path)
        if suffix in WORKBOOK_SUFFIXES:
            return _open_workbook(file, name, expected_names, sheet)
        if sheet is not None:
            raise EvenbandError(f"{name} is not a workbook, so it has no sheet {sheet!r}.")
        cells = (
            _open_parquet(file)
            if suffix in PARQUET_SUFFIXES
            else open_delimited(file, name, expected_names, encoding)
        )

    def read_and_close(chunks: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        with file, _translate_errors(name):
            yield from chunks

    cells.chunks = read_and_close(cells.chunks)
    return cells


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Convert a library's read error to a one-line `EvenbandError`."""
    try:
        yield
    except UnicodeError as error:
        raise EvenbandError(f"{name} is in an unknown encoding. Give --encoding.") from error
    except EvenbandError:
        raise
    except _READ_ERRORS as error:
        reason = " ".join(str(error).split())[:200]
        raise EvenbandError(f"Cannot read {name}: {reason}") from error


def _open_binary(path: Path) -> tuple[IO[bytes], str]:
    """Return a seekable, decompressed stream, and the suffix that identifies its format."""
    suffix = path.suffix.lower()
    if str(path) == "-" or not path.is_file():
        temporary = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(sys.stdin.buffer if str(path) == "-" else path.open("rb"), temporary)
        temporary.seek(0)
        return temporary, suffix
    if suffix in _DECOMPRESSORS:
        return _DECOMPRESSORS[suffix](path), Path(path.stem).suffix.lower()
    if suffix != ".zip":
        return path.open("rb"), suffix
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/")]
        members = [name for name in members if not Path(name).name.startswith(".")]
        if len(members) != 1:
            member_list = format_names(members) or "no file"
            raise EvenbandError(f"{path.name} must contain one table; it contains {member_list}.")
        return archive.open(members[0]), Path(members[0]).suffix.lower()


def _open_parquet(source: IO[bytes]) -> TableStream:
    file = pyarrow.parquet.ParquetFile(source, pre_buffer=False, buffer_size=2**16)

    def map_dtype(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
        """Keep Arrow's types, except pandas's extension types and view types."""
        if getattr(arrow_type, "extension_name", "").startswith("pandas."):
            return None
        if pa.types.is_string_view(arrow_type):
            return pd.ArrowDtype(pa.large_string())
        return pd.ArrowDtype(
            pa.large_binary() if pa.types.is_binary_view(arrow_type) else arrow_type
        )

    def read_chunks() -> Iterator[pd.DataFrame]:
        start = 1
        for batch in file.iter_batches(_CHUNK_ROWS, use_threads=False):
            chunk = batch.to_pandas(types_mapper=map_dtype, ignore_metadata=True, use_threads=False)
            yield chunk.set_axis(pd.RangeIndex(start, start + len(chunk)))
            start += len(chunk)

    schema = file.schema_arrow
    return TableStream(
        schema.names, read_chunks(), metadata=schema.metadata, row_count=file.metadata.num_rows
    )


def _open_workbook(
    file: IO[bytes], name: str, expected_names: Sequence[str], sheet: str | None
) -> TableStream:
    with CalamineWorkbook.from_filelike(file) as workbook:
        sheet_name, header = _choose_sheet(workbook, name, expected_names, sheet)
        rows = _read_sheet_rows(workbook, sheet_name)
    names = make_column_names(rows[header.index])
    first_row_number = header.index + 2
    body = pd.DataFrame(
        rows[first_row_number - 1 :], range(first_row_number, len(rows) + 1), names, dtype=object
    )
    notes: list[NonDataRow] = []
    chunks = map(_infer_dtypes, filter_data_rows([body], notes))
    formats = partial(_read_number_formats, file, name, sheet_name)
    return TableStream(
        names, chunks, notes, sheet=sheet_name, read_number_formats=formats, row_count=len(body)
    )


def _infer_dtypes(cells: pd.DataFrame) -> pd.DataFrame:
    """Infer each column's dtype. A column with an `ErrorCell` keeps the object dtype."""
    typed = cells.infer_objects()
    for i, (_, column) in enumerate(cells.items()):
        if ErrorCell in map(type, column.tolist()):
            typed.isetitem(i, cast(Any, column))
    return typed


def _read_sheet_rows(
    workbook: CalamineWorkbook, sheet_name: str, max_rows: int | None = None
) -> list[list[Any]]:
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    rows: list[list[Any]] = sheet.to_python(
        False, max_rows, preserve_errors=True, empty_as_none=True
    )
    for row in rows:
        if CellError in map(type, row):
            row[:] = [ErrorCell(c.value) if isinstance(c, CellError) else c for c in row]
    return rows


def _choose_sheet(
    workbook: CalamineWorkbook, name: str, expected_names: Sequence[str], sheet: str | None
) -> tuple[str, HeaderCandidate]:
    """Return the sheet whose header matches most `expected_names`. A tie is an error."""
    sheets = workbook.sheets_metadata
    if sheet is not None:
        sheets = [
            metadata
            for metadata in sheets
            if normalize_name(metadata.name) == normalize_name(sheet)
        ]
        if not sheets:
            raise EvenbandError(
                f"{name} has no sheet {sheet!r}, only {format_names(workbook.sheet_names)}."
            )
    headers, data_sheets, read_error = {}, set(), None
    for metadata in sheets:
        try:
            rows = _read_sheet_rows(workbook, metadata.name, MAX_HEADER_ROWS)
        except CalamineError as error:
            # An unreadable sheet is an error only if no other sheet has the table.
            read_error = error
            continue
        headers[metadata.name] = find_header(rows, expected_names)
        if metadata.visible == SheetVisibleEnum.Visible and _has_numeric_cells(
            rows, headers[metadata.name], expected_names
        ):
            data_sheets.add(metadata.name)
    max_matches = max((header.match_count for header in headers.values()), default=0)
    if read_error is not None and max_matches < len(set(map(normalize_name, expected_names))):
        raise read_error
    if not any(header.nonempty_count for header in headers.values()):
        raise EvenbandError(f"{name} is empty.")
    candidates = [
        sheet_name for sheet_name, header in headers.items() if header.match_count == max_matches
    ]
    # Prefer visible sheets with data to hidden sheets and data dictionaries.
    candidates = [
        sheet_name for sheet_name in candidates if sheet_name in data_sheets
    ] or candidates
    if max_matches and len(candidates) > 1:
        raise EvenbandError(f"Sheets {format_names(candidates)} of {name} all match. Give --sheet.")
    best = max(candidates, key=headers.__getitem__)
    return best, headers[best]


def _has_numeric_cells(
    rows: list[list[Any]], header: HeaderCandidate, expected_names: Sequence[str]
) -> bool:
    """Return whether any expected column contains a number or a date."""
    names = set(map(normalize_name, expected_names))
    columns = zip(*rows[header.index :], strict=True)
    return any(
        normalize_name(name) in names and any(map(is_numeric_like, cells))
        for name, *cells in columns
    )


def _read_number_formats(
    file: IO[bytes], name: str, sheet_name: str, pattern: str
) -> dict[int, tuple[str, ...]]:
    """Return the number format of each cell of an .xlsx sheet. Calamine does not expose them."""
    import openpyxl

    with _translate_errors(name):
        parts = zipfile.ZipFile(file).namelist() if zipfile.is_zipfile(file) else []
        if "xl/styles.xml" not in parts:
            return {}
        # Reading the sheet again is slow, so skip it unless a style matches `pattern`.
        if not re.search(pattern.encode(), zipfile.ZipFile(file).read("xl/styles.xml")):
            return {}
    with (
        _translate_errors(name),
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
    ):
        workbook[sheet_name].reset_dimensions()
        formats = {}
        interned_formats: dict[tuple[str, ...], tuple[str, ...]] = {}
        for number, row in enumerate(workbook[sheet_name].iter_rows(), 1):
            row_formats = tuple(cell.number_format or "General" for cell in row)
            formats[number] = interned_formats.setdefault(row_formats, row_formats)
    return formats
