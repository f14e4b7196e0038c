"""A chunked reader of delimited text. Every cell is read as a string."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from evenband.errors import EvenbandError
from evenband.io.cells import FORMULA_PATTERN
from evenband.io.structure import (
    MAX_HEADER_ROWS,
    NonDataRow,
    TableStream,
    TextFormat,
    filter_data_rows,
    find_header,
    is_numeric_like,
    make_column_names,
)

_ENCODING_SAMPLE_BYTES, _CHUNK_BYTES = 2**24, 2**21
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t|"
_QUOTED_CELL_OR_TAB = re.compile(r'(?<!\S)("(?:[^"]|"")*")|\t')
_NUMBER = r"[-+]?[.\d]+(?:[eE][-+]?\d+)?"
# A number followed by further values, unless the spaces are thousands separators.
_VALUE_SEQUENCE = re.compile(
    rf'(?![-+]?\d{{1,3}}(?: \d{{3}})+(?:\.\d+)?$){_NUMBER}(?: +(?:{_NUMBER}|"[^"]*"))+'
)
# The apostrophe that escapes a spreadsheet formula. See `writing.py`.
_ESCAPED_FORMULA = f"^'('*{FORMULA_PATTERN})"


def open_delimited(
    file: IO[bytes], file_name: str, expected_names: Sequence[str], encoding: str | None
) -> TableStream:
    """Open a text file. The separator is the one whose header matches most `expected_names`."""
    encoding = codecs.lookup(encoding or _detect_encoding(file, file_name)).name
    text = io.TextIOWrapper(file, encoding, newline="")
    head = text.readlines(2**20)
    if head and head[0].startswith("\ufeff"):
        head[0] = head[0][1:]
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    # The default limit rejects a cell of over 131,072 characters.
    csv.field_size_limit(2**31 - 1)

    separator = _detect_separator(head, expected_names)
    rows = list(islice(_create_reader(head, separator), MAX_HEADER_ROWS))
    candidate = find_header(rows, expected_names)
    if not candidate.nonempty_count:
        raise EvenbandError(f"{file_name} is empty.")
    header = rows[candidate.index]
    if not candidate.match_count and "\0" in "".join(head[:MAX_HEADER_ROWS]):
        raise EvenbandError(
            f"{file_name} is not text. A workbook needs the suffix .xlsx, and Parquet .parquet."
        )
    names = make_column_names(
        [
            re.sub(_ESCAPED_FORMULA, r"\1", cell)
            for cell in _align_header(header, rows[candidate.index + 1 :], separator)
        ]
    )

    lines = iter(head)
    list(islice(_create_reader(chain(lines, text), separator), candidate.index + 1))
    row_errors: dict[int, str] = {}
    notes: list[NonDataRow] = []
    chunks = _read_chunks(
        "".join(lines), text, separator, names, candidate.index + 2, row_errors, file_name
    )
    text_format = TextFormat(separator, encoding, "\r\n" if head[0].endswith("\r\n") else "\n")
    return TableStream(
        names, filter_data_rows(chunks, notes, row_errors), notes, text_format=text_format
    )


def _detect_encoding(file: IO[bytes], file_name: str) -> str:
    head = file.read(_ENCODING_SAMPLE_BYTES)
    file.seek(0)
    if len(head) == _ENCODING_SAMPLE_BYTES:
        # Truncate at a character boundary that is valid in each of `_ENCODINGS`.
        head = head[: head.rfind(b"\n") + 1 + head.startswith(codecs.BOM_UTF16_LE)]
    match = charset_normalizer.from_bytes(head, threshold=1, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise EvenbandError(f"{file_name} is not text in a known encoding. Give --encoding.")
    return match.encoding


def _create_reader(lines: Any, separator: str) -> Any:
    """Return a CSV reader. The separator " " stands for any run of spaces and tabs."""
    if separator == " ":
        lines = (_QUOTED_CELL_OR_TAB.sub(lambda match: match[1] or " ", line) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator == " ")


def _detect_separator(head: list[str], expected_names: Sequence[str]) -> str:
    rows = {
        separator: list(islice(_create_reader(head, separator), MAX_HEADER_ROWS))
        for separator in f"{_SEPARATORS} "
    }
    headers = {separator: find_header(rows[separator], expected_names) for separator in rows}
    best = max(_SEPARATORS, key=headers.__getitem__)
    if not headers[best].match_count:
        # Decimal commas split the data rows as evenly as the separator does, but not the header.
        best = max(_SEPARATORS, key=lambda each: (_count_regular_rows(rows[each]), headers[each]))
    # Names often contain spaces, so whitespace is the separator only if no other one fits.
    extra_matches, index = headers[" "].match_count - headers[best].match_count, headers[" "].index
    if extra_matches < 0 or not head or re.search("[,;|]", "".join(rows[" "][index])):
        return best
    if "\t" not in head[index]:
        return " " if extra_matches else best
    # With tabs in the header, whitespace must split most rows to the header's length, where
    # tabs alone leave values joined.
    header, *body = [[*filter(None, row)] for row in rows[" "][index:] if any(row)] or [[]]
    if 2 * sum(len(row) == len(header) for row in body) <= len(body):
        return best
    tab_header, *tab_body = _create_reader(head[index:MAX_HEADER_ROWS], "\t")
    unsplit_count = sum(
        len(row) < len(tab_header) or any(_VALUE_SEQUENCE.fullmatch(cell.strip()) for cell in row)
        for row in tab_body
        if row
    )
    return " " if extra_matches or 2 * unsplit_count > len(body) else best


def _count_regular_rows(rows: list[list[str]]) -> int:
    """Return the largest number of rows that have the same length, of at least two cells."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _align_header(header: list[str], body: list[list[str]], separator: str) -> list[str]:
    """Pad or trim the header to the rows' length, if they differ by an unnamed column."""
    rows = [row for row in body if any(map(str.strip, row))]
    if not rows:
        return header
    first_row = rows[0]
    # Some programs end only the header, or only the rows, with a separator.
    if not any(map(str.strip, header[len(first_row) :] + first_row[len(header) :])):
        return [*header, ""][: len(first_row)]
    # R omits the header of its row names.
    if separator in " \t" and all(len(row) == len(header) + 1 for row in rows):
        return ["", *header]
    return header


def _read_chunks(
    block: str,
    text: IO[str],
    separator: str,
    names: list[str],
    row_number: int,
    row_errors: dict[int, str],
    file_name: str,
) -> Iterator[pd.DataFrame]:
    """Yield the rows of `block`, numbered from `row_number`, then those of the rest of `text`."""
    with text:
        while block := block or text.read(_CHUNK_BYTES) + text.readline():
            columns = _parse_regular_block(block, separator, len(names))
            if columns is None:
                lines = io.StringIO(block, newline="").readlines()
                # The last row may continue past the end of the block.
                reader = _create_reader(chain(lines, text), separator)
                rows: list[list[str]] = []
                while reader.line_num < len(lines):
                    row, current_number = next(reader), row_number + len(rows)
                    rows.append(
                        _normalize_row(
                            row, current_number, separator, len(names), row_errors, file_name
                        )
                    )
                columns = [pa.array(cells, pa.large_string()) for cells in zip(*rows, strict=True)]
            table = pa.table([_unescape_formulas(column) for column in columns], names)
            index = pd.RangeIndex(row_number, row_number + len(table))
            yield table.to_pandas(use_threads=False).set_axis(index)
            row_number, block = index.stop, ""


def _parse_regular_block(block: str, separator: str, column_count: int) -> list[Any] | None:
    """Parse with Arrow, which is five times as fast. Return None unless each line is one row."""
    if separator == " ":
        return None
    # Arrow's threads must not reference Python objects, or they can abort the process at exit.
    content = pa.array([block], pa.large_string()).buffers()[2]
    keys = [str(i) for i in range(column_count)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=content.size + 1, column_names=keys
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(keys, pa.large_string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    lines = block.count("\n") + (not block.endswith("\n"))
    if len(table) != lines or table.columns[-1][-1].as_py().endswith(("\n", "\r")):
        return None
    return table.columns


def _normalize_row(
    row: list[str],
    row_number: int,
    separator: str,
    column_count: int,
    row_errors: dict[int, str],
    file_name: str,
) -> list[str]:
    """Return the row with `column_count` cells, and record a wrong length in `row_errors`."""
    line = separator.join(row)
    if ("\n" in line or "\r" in line) and _has_unclosed_quote(line, separator, column_count):
        raise EvenbandError(
            f"Row {row_number} of {file_name} opens a quote that includes the following rows. "
            "Close the quote, or delete it."
        )
    if len(row) == column_count:
        return row
    if any(map(str.strip, row[column_count:] if len(row) > column_count else row)):
        row_errors[row_number] = (
            f"Row {row_number} of {file_name} has {len(row)} cells, but the header has "
            f"{column_count}: {line[:60]!r}. Correct or delete that row."
        )
        if len(row) > column_count:
            return [*row[: column_count - 1], separator.join(row[column_count - 1 :])]
    return (row + [""] * column_count)[:column_count]


def _has_unclosed_quote(line: str, separator: str, column_count: int) -> bool:
    """Return whether most lines of a multi-line row parse as rows with a numeric column."""
    parts = [part.split(separator) for part in line.splitlines() if part.strip()]
    rows = [cells for cells in parts if len(cells) == column_count]
    if len(rows) < 2 or 2 * len(rows) <= len(parts):
        return False
    return any(
        4 * sum(map(is_numeric_like, column)) >= 3 * len(rows) for column in zip(*rows, strict=True)
    )


def _unescape_formulas(column: Any) -> Any:
    if pc.any(pc.starts_with(column, "'")).as_py():
        return pc.replace_substring_regex(column, _ESCAPED_FORMULA, r"\1", max_replacements=1)
    return column
