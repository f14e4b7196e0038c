"""A user's table file, as cells for a model or as typed columns with a target."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, field_validator

from evenband.arrays import Bools, Floats
from evenband.errors import EvenbandError
from evenband.features.dates import Order
from evenband.features.inference import fit_column, infer_content_type
from evenband.features.numbers import Decimal
from evenband.features.parse_options import ParseOptions, SourceFormat, detect_decimal_mark
from evenband.features.parsing import parse_numbers
from evenband.features.schema import Schema
from evenband.features.time_inference import infer_time_source
from evenband.io.cells import PADDING_CHARACTERS, as_arrow, format_cell, is_text
from evenband.io.limits import SizeLimit
from evenband.io.names import find_column_indices, normalize_name
from evenband.io.readers import open_table
from evenband.io.structure import TOTAL_PATTERN, TableStream

ExcludedRows = dict[str, list[int]]
"""The numbers of the rows that are not used, by reason."""

_TOTAL_TOLERANCE = 1e-3


class TableFile(BaseModel):
    """A file, and whatever it does not show about how to read it."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    path: Path
    sheet: str | None = None
    encoding: str | None = None
    decimal: Decimal | None = None
    dates: Order | None = None

    def open(self, requested: Sequence[str]) -> TableStream:
        """Open the file at the header that has most of the `requested` names."""
        return open_table(self.path.expanduser(), requested, self.encoding, self.sheet)

    def infer_parse_options(self, cells: TableStream, *tables: pd.DataFrame) -> ParseOptions:
        """Return the file's parse options: those given, or else those inferred from its cells.

        The first of the `tables` of columns that shows a decimal mark decides.
        """
        source_format: SourceFormat = "parquet" if cells.sheet is None else "workbook"
        if cells.text_format is not None:
            source_format = "csv" if cells.text_format.separator == "," else "local csv"
        if self.decimal is not None:
            return ParseOptions(self.decimal, self.dates, source_format)
        for table in tables:
            if marks := {detect_decimal_mark(column) for _, column in table.items()} - {None}:
                # Where the columns disagree, each is read in its own way.
                return ParseOptions(
                    marks.pop() if len(marks) == 1 else None, self.dates, source_format
                )
        return ParseOptions("." if source_format == "csv" else None, self.dates, source_format)

    def read_all_chunks(self, cells: TableStream, limit: SizeLimit) -> pd.DataFrame:
        """Return the unparsed data rows of the open file."""
        chunks, rows = [], 0
        limit.check_shape(cells.row_count or 0, len(cells.names))
        for chunk in cells.chunks:
            rows += len(chunk)
            limit.check_shape(rows, len(cells.names))
            chunks.append(chunk)
        if not rows:
            raise EvenbandError(f"{self.path.name} has a header, but no rows.")
        return pd.concat(chunks)


class LabelledFile(TableFile):
    """A file with a target. `drop` names columns to leave out, and `category` those of labels."""

    target: str
    drop: tuple[str, ...] = ()
    category: tuple[str, ...] = ()

    @field_validator("drop", "category", mode="before")
    @classmethod
    def _wrap_single_name(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names

    def read(
        self,
        limit: SizeLimit,
        extra: Sequence[str] = (),
        keep: Sequence[str] = (),
        cells: TableStream | None = None,
        time: str | Literal[False] | None = False,
    ) -> "LabelledTable":
        """Return the rows that have a target, typed by `Schema.fit`.

        The `extra` columns also come back unread. Those in `keep` are always features.
        `cells` is the file, if it is already open. `time` is the estimator's parameter.
        """
        cells = cells or self.open([self.target, *extra, *keep])
        (target,) = find_column_indices([self.target], cells.names)
        others, required = (
            find_column_indices(extra, cells.names),
            find_column_indices(keep, cells.names),
        )
        dropped = find_column_indices(_split_names(self.drop, cells.names), cells.names)
        labels = find_column_indices(_split_names(self.category, cells.names), cells.names)
        if conflicts := {target} & {*others, *required, *dropped, *labels} or {*required} & {
            *dropped
        }:
            raise EvenbandError(f"Column {cells.names[conflicts.pop()]!r} is given two roles.")

        frame = self.read_all_chunks(cells, limit)
        features = [i for i in range(frame.shape[1]) if i != target and i not in dropped]
        numbers = [i for i in [target, *others, *features] if i not in labels]
        parse_options = self.infer_parse_options(cells, frame.iloc[:, numbers])
        frame, y, set_aside = _select_labelled_rows(frame, target, parse_options)
        for i in labels:
            frame.isetitem(i, frame.iloc[:, i].map(format_cell).astype("category").array)
        raw = frame.iloc[:, features].rename(columns=lambda name: name.strip(PADDING_CHARACTERS))
        requested = [cells.names[i].strip(PADDING_CHARACTERS) for i in [*required, *labels]]
        source = infer_time_source(raw, time, requested, parse_options)
        schema, typed = Schema.fit(source.derive(raw) if source else raw, parse_options, requested)
        typed = source.attach(typed) if source else typed
        excluded = {cells.names[i]: "dropped" for i in dropped if i not in others}
        schema = replace(schema, ignored=excluded | dict(schema.ignored))
        return LabelledTable(
            schema=schema,
            features=schema.attach(typed),
            y=y,
            extra=[frame.iloc[:, i] for i in others],
            parse_options=parse_options,
            excluded_rows=get_excluded_rows(cells) | set_aside,
            source=describe_source(cells),
            target_note=fit_column(frame.iloc[:200, target], "number", parse_options)[0].example,
        )

    def read_actuals(
        self, limit: SizeLimit, requested: Sequence[str], fitted: ParseOptions
    ) -> tuple[pd.DataFrame, Floats]:
        """Return the cells of the rows that have a target, for a model to read, and the targets.

        `fitted` has the model's parse options. A warning lists the rows that are set aside.
        """
        cells = self.open([self.target, *requested])
        (target,) = find_column_indices([self.target], cells.names)
        frame = self.read_all_chunks(cells, limit)
        parse_options = self.infer_parse_options(cells, frame)
        # A comma is a choice that a later file is likely to share.
        defaults = ParseOptions("," if fitted.decimal == "," else None)
        frame, y, set_aside = _select_labelled_rows(
            frame, target, parse_options.with_defaults(defaults)
        )
        warn_excluded_rows(get_excluded_rows(cells) | set_aside)
        return parse_options.attach(frame), y


@dataclass(frozen=True)
class LabelledTable:
    """The rows of a file that have a target.

    `source` names their sheet or encoding, and `target_note` shows how a formatted target was
    parsed.
    """

    schema: Schema
    features: pd.DataFrame
    y: Floats
    extra: list[pd.Series]
    parse_options: ParseOptions
    excluded_rows: ExcludedRows
    source: str
    target_note: str

    @property
    def missing_target_count(self) -> int:
        """The number of rows that have no target."""
        return len(self.excluded_rows.get("no target", []))

    def require_features(self) -> None:
        """Raise an error if no column is used."""
        self.schema.require_columns()


def describe_source(cells: TableStream) -> str:
    """Return the sheet, or an encoding other than UTF-8, for a summary."""
    if cells.sheet is not None:
        return f"sheet {cells.sheet!r}"
    if cells.text_format is None or cells.text_format.encoding.startswith("utf-8"):
        return ""
    if cells.text_format.encoding == "cp1252":
        return "text in the encoding cp1252 (if its letters look wrong, give --encoding)"
    return f"text in the encoding {cells.text_format.encoding}"


def get_excluded_rows(cells: TableStream) -> ExcludedRows:
    """Return the rows of a file that hold no data."""
    rows = defaultdict(list)
    for note in cells.notes:
        rows[note.reason].append(note.row_number)
    return {reason: sorted(numbers) for reason, numbers in rows.items()}


def describe_excluded_rows(set_aside: ExcludedRows) -> list[str]:
    """Return a summary line for each reason that rows were excluded."""
    lines = []
    for reason, rows in set_aside.items():
        numbers = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
        noun = "row" if len(rows) == 1 else "rows"
        explanation = (
            f"that {'has' if len(rows) == 1 else 'have'} no target"
            if reason == "no target"
            else f"({reason})"
        )
        lines.append(f"Set aside {len(rows):,} {noun} {explanation}: {noun} {numbers}.")
    return lines


def warn_excluded_rows(set_aside: ExcludedRows) -> None:
    """Give one warning that lists the rows that were set aside, if there are any."""
    if set_aside:
        warnings.warn(" ".join(describe_excluded_rows(set_aside)), stacklevel=3)


def _split_names(names: Sequence[str], present: Sequence[str]) -> list[str]:
    """Return the names, with a,b taken for two unless a column has that name."""
    known = set(map(normalize_name, present))
    return [
        p for name in names for p in ([name] if normalize_name(name) in known else name.split(","))
    ]


def _select_labelled_rows(
    frame: pd.DataFrame, target: int, parse_options: ParseOptions
) -> tuple[pd.DataFrame, Floats, ExcludedRows]:
    """Return the rows that have a target of their own, those targets, and the other rows."""
    cells = frame.iloc[:, target]
    if (holds := infer_content_type(cells)) != "number":
        example = next(filter(None, map(format_cell, cells)))
        raise EvenbandError(
            f"The target {cells.name!r} must hold numbers, but it is a {holds} column, with values "
            f"such as {example[:40]!r}."
        )
    y = parse_numbers(cells, parse_options)
    if np.isnan(y).all():
        raise EvenbandError(f"The target {cells.name!r} is empty in every row.")
    masks = {"no target": np.isnan(y), "a sum of other rows": _find_total_rows(frame, y)}
    set_aside = {reason: frame.index[rows].tolist() for reason, rows in masks.items() if rows.any()}
    if not set_aside:
        return frame, y, {}
    used = ~np.logical_or(*masks.values())
    return frame[used], y[used], set_aside


def _find_total_rows(frame: pd.DataFrame, y: Floats) -> Bools:
    """Return which rows are totals: they say so or end the table, and the targets add up."""
    candidates = np.zeros(len(y), bool)
    # The first sum is that of every row above it, which spares most tables the search for labels.
    above = np.nancumsum(y[:-1])
    if not (np.abs(y[1:] - above) < _TOTAL_TOLERANCE * np.abs(above)).any():
        return candidates
    for _, column in frame.items():
        # A total's label is in a column of text, or in the first one.
        if column.dtype.kind in "OU" and (column.name == frame.columns[0] or _has_words(column)):
            text = as_arrow(column if is_text(column) else column.map(format_cell).astype("str"))
            has_total_label = pc.match_substring_regex(
                text, rf"\b{TOTAL_PATTERN}\b", ignore_case=True
            )
            candidates |= np.asarray(has_total_label.fill_null(False))
    sums = np.zeros(len(y), bool)
    ends = sorted({*np.flatnonzero(candidates).tolist(), len(y) - 1})
    # A subtotal adds up the rows of data since the last sum, and a total all of them.
    start, since, overall = 0, 0.0, 0.0
    for i in ends:
        part = float(np.nansum(y[start:i]))
        since, overall, start = since + part, overall + part, i
        is_sum = any(
            abs(y[i] - total) < _TOTAL_TOLERANCE * abs(total) for total in (since, overall)
        )
        # Without a label, a few rows could add up by chance.
        if is_sum and (candidates[i] or np.count_nonzero(y[:i]) >= 10):
            sums[i], since, start = True, 0.0, i + 1
    return sums


def _has_words(column: "pd.Series[Any]") -> bool:
    return any(re.search(r"[^\W\d_]{2}", format_cell(cell)) for cell in column.iloc[:20].tolist())
