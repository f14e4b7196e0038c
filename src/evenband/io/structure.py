"""The structure common to all table files: a header, data rows and non-data rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from evenband.errors import EvenbandError
from evenband.io.cells import as_arrow, format_cell, is_missing, normalize_cell
from evenband.io.names import normalize_name

MAX_HEADER_ROWS = 60
TOTAL_PATTERN = (
    r"(?:grand |sub[ -]?|gesamt|zwischen)?(?:totals?|totale|totaal|sum|summe|suma|gesamt)"
)

_SUMMARY_PATTERN = re.compile(rf"(?:{TOTAL_PATTERN}|average|avg|mean|median)(?: ?[:(].*)?")
_NUMERIC_PATTERN = re.compile(r"[^\w#]{0,3}\d\S*(?: \S+)?")
_WORD_PATTERN = re.compile(r"[^\W\d_]{2}")
_HORIZONTAL_RULE = re.compile(r"[-=_]{4}")
_SAMPLE_ROWS, _MAX_LEADING_NOTES = 200, 3


class PlaceholderName(str):
    """The name given to a column whose header is empty."""


@dataclass(frozen=True)
class TextFormat:
    """The dialect of a text file. `predict` writes its output in the same dialect."""

    separator: str = ","
    encoding: str = "utf-8"
    newline: str = "\n"


@dataclass(frozen=True)
class NonDataRow:
    """A non-data row below the header, with its 1-based row number in the file."""

    row_number: int
    reason: str
    cells: list[Any]


@dataclass
class TableStream:
    """An open table file.

    Attributes
    ----------
    names : the header.
    chunks : the data rows. Each chunk's index holds the file's row numbers.
    notes : the non-data rows. Each is appended before any later row is yielded.
    text_format : the dialect of a text file.
    sheet : the name of a workbook's sheet.
    read_number_formats : loads the number formats of an .xlsx sheet, by row number, if a given
        pattern occurs in the XML of its styles.
    metadata : a Parquet file's metadata, in which pandas records its index.
    row_count : the number of rows, if it is known before the rows are read.
    """

    names: list[str]
    chunks: Iterator[pd.DataFrame]
    notes: list[NonDataRow] = field(default_factory=list)
    text_format: TextFormat | None = None
    sheet: str | None = None
    read_number_formats: Callable[[str], dict[int, tuple[str, ...]]] = lambda _: {}
    metadata: dict[bytes, bytes] | None = None
    row_count: int | None = None


@dataclass(frozen=True, order=True)
class HeaderCandidate:
    """A row that may be the header. Candidates are ordered by likelihood."""

    match_count: int
    nonempty_count: int
    index: int = field(compare=False)


def find_header(rows: Sequence[Sequence[Any]], expected_names: Sequence[str]) -> HeaderCandidate:
    """Return the row that matches most `expected_names`. Title rows may precede it."""
    names = set(map(normalize_name, expected_names))
    candidates = []
    for index, row in enumerate(rows):
        cells = [name for name in map(normalize_name, row) if name]
        candidates.append(HeaderCandidate(len(names.intersection(cells)), len(cells), index))
    best = max(candidates, default=HeaderCandidate(0, 0, 0))
    if best.match_count or not best.nonempty_count:
        return best
    # With no match, take the first wide row, so that the error lists column names, not a title.
    return next(
        candidate for candidate in candidates if 2 * candidate.nonempty_count > best.nonempty_count
    )


def make_column_names(header: Sequence[Any]) -> list[str]:
    """Return the column names. An empty header cell gets pandas's placeholder name."""
    return [
        format_cell(name) if normalize_cell(name) else PlaceholderName(f"Unnamed: {i}")
        for i, name in enumerate(header)
    ]


def is_numeric_like(cell: Any) -> bool:
    """Return whether a cell resembles a number, a date or a time."""
    return bool(_NUMERIC_PATTERN.fullmatch(normalize_cell(cell)))


def filter_data_rows(
    chunks: Iterable[pd.DataFrame],
    notes: list[NonDataRow],
    row_errors: dict[int, str] | None = None,
) -> Iterator[pd.DataFrame]:
    """Yield the data rows. Skip blank rows, and append other non-data rows to `notes`.

    `row_errors` maps each row of the wrong length to the error raised if it is a data row.
    """
    row_errors = {} if row_errors is None else row_errors
    buffer: pd.DataFrame | None = None
    sample = pd.DataFrame()
    # Buffer the last rows, because they may turn out to be the footer.
    for chunk in chunks:
        chunk = _drop_repeated_headers(_drop_blank_rows(chunk), notes)
        buffer = chunk if buffer is None else pd.concat([buffer, chunk])
        if len(buffer) > _SAMPLE_ROWS + MAX_HEADER_ROWS:
            if sample.empty:
                sample = buffer.iloc[:_SAMPLE_ROWS]
                buffer = _drop_notes(buffer, sample, notes, row_errors, at_end=False)
            yield _require_regular(buffer.iloc[:-MAX_HEADER_ROWS], row_errors)
            buffer = buffer.iloc[-MAX_HEADER_ROWS:]
    if buffer is not None:
        if sample.empty:
            sample = buffer
            buffer = _drop_notes(buffer, sample, notes, row_errors, at_end=False)
        yield _require_regular(
            _drop_notes(buffer, sample, notes, row_errors, at_end=True), row_errors
        )


def _require_regular(rows: pd.DataFrame, row_errors: dict[int, str]) -> pd.DataFrame:
    for row_number, message in row_errors.items():
        if row_number in rows.index:
            raise EvenbandError(message)
    return rows


def _drop_blank_rows(chunk: pd.DataFrame) -> pd.DataFrame:
    blank = chunk
    for i in range(chunk.shape[1]):
        text = as_arrow(blank.iloc[:, i].astype("str"))
        is_blank = np.asarray(pc.or_(pc.equal(text, ""), pc.utf8_is_space(text)).fill_null(True))
        if not is_blank.any():
            return chunk
        blank = blank[is_blank]
    return chunk.drop(blank.index)


def _drop_repeated_headers(chunk: pd.DataFrame, notes: list[NonDataRow]) -> pd.DataFrame:
    matches = chunk
    for i, name in enumerate(chunk.columns):
        if not name.startswith("Unnamed: "):
            is_name = matches.iloc[:, i] == name
            if not is_name.any():
                return chunk
            matches = matches[is_name]
    if len(matches) == len(chunk):
        return chunk
    notes += [
        NonDataRow(row, "the header again", cells) for row, *cells in matches.itertuples(name=None)
    ]
    return chunk.drop(matches.index)


def _drop_notes(
    rows: pd.DataFrame,
    sample: pd.DataFrame,
    notes: list[NonDataRow],
    row_errors: dict[int, str],
    at_end: bool,
) -> pd.DataFrame:
    """Move non-data rows from one end of `rows` to `notes`. `sample` contains typical rows."""
    boundary_rows = (
        rows.iloc[::-1].iloc[:MAX_HEADER_ROWS] if at_end else rows.iloc[:_MAX_LEADING_NOTES]
    )
    # The middle half of the sample is assumed to be data.
    middle = sample.iloc[len(sample) // 4 : len(sample) // 4 + max(len(sample) // 2, 1)]
    is_numeric = [_is_numeric_column(column.iloc[:20].tolist()) for _, column in middle.items()]
    new_notes = []
    for row_number, *cells in boundary_rows.itertuples(name=None):
        reason = _classify_row(
            row_number, cells, sample, is_numeric, row_number in row_errors, at_end
        )
        if reason is None:
            break
        new_notes.append(NonDataRow(row_number, reason, cells))
    notes += new_notes
    return rows.drop([note.row_number for note in new_notes]) if new_notes else rows


def _is_numeric_column(cells: list[Any]) -> bool:
    nonmissing = [cell for cell in cells if not is_missing(normalize_cell(cell))]
    return 2 * sum(map(is_numeric_like, nonmissing)) > len(nonmissing)


def _classify_row(
    row_number: int,
    cells: list[Any],
    sample: pd.DataFrame,
    is_numeric: list[bool],
    is_ragged: bool,
    at_end: bool,
) -> str | None:
    """Return the kind of a non-data row at one end of the table, or None for a data row."""
    nonmissing = {
        i: text for i, text in enumerate(map(normalize_cell, cells)) if not is_missing(text)
    }
    if not nonmissing:
        # A horizontal rule, such as -----, is a note. A row of missing cells is data.
        return "a note" if is_ragged or _HORIZONTAL_RULE.match(normalize_cell(cells[0])) else None

    def is_typical(i: int) -> bool:
        """Return whether the cell is a number in a numeric column, or a label of other rows."""
        other_cells = sample.iloc[:, i].drop(row_number, errors="ignore")
        if not is_numeric[i]:
            return bool((other_cells == cells[i]).any())
        # "1000 EUR" is a unit among plain numbers, but a value where other cells have words.
        if _WORD_PATTERN.search(nonmissing[i]) and not any(
            _WORD_PATTERN.search(normalize_cell(cell)) for cell in other_cells.iloc[:20]
        ):
            return False
        return is_numeric_like(cells[i])

    first_index, first_text = next(iter(nonmissing.items()))
    # In a full row, Average may be a grade.
    is_distinctive = (
        re.match(TOTAL_PATTERN, first_text)
        or is_numeric[first_index]
        or len(nonmissing) < len(cells)
    )
    if (
        _SUMMARY_PATTERN.fullmatch(first_text)
        and is_distinctive
        and not is_typical(first_index)
        and len(sample) > 2
    ):
        return "a total"
    # A note may contain a value, as in "Exported on, 2024-01-31".
    is_sparse = is_numeric[first_index] and 2 * len(nonmissing) <= len(cells)
    if (is_ragged or is_sparse) and " " in first_text and not is_typical(first_index):
        return "a note"
    if (is_ragged or any(is_numeric[i] for i in nonmissing)) and not any(
        map(is_typical, nonmissing)
    ):
        return "a note" if at_end else "a row of units"
    return None
