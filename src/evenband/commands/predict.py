"""`evenband predict`. It streams the table in chunks."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from evenband.commands.output import check_output_path, print_line
from evenband.conformal.rank import get_min_calibration_size
from evenband.decisions.answers import compute_answers
from evenband.decisions.shift import describe_clear_shift
from evenband.features.reading import (
    TableFile,
    describe_source,
    get_excluded_rows,
    warn_excluded_rows,
)
from evenband.io.names import find_column_indices, format_names, normalize_name
from evenband.io.structure import TableStream
from evenband.io.writers import require_format, write_delimited, write_table
from evenband.persistence.directory import load_model

_SHIFT_ROWS_PER_CHUNK = 1000


def predict_table(
    model_directory: Path,
    trusted: list[str],
    read_options: dict[str, Any],
    alpha: float | None,
    output_path: Path | None,
    quantiles: Sequence[float] | str,
    over: float | str | None,
    mean: bool,
    notes: bool,
    explain: bool,
) -> None:
    """Copy a table, with the columns of `IntervalRegressor.answer` added."""
    file = TableFile(**read_options)
    if alpha is not None:
        get_min_calibration_size(alpha)
    if output_path is not None:
        require_format(output_path)
        check_output_path(output_path, file.path)
    # `IntervalRegressor` would import scikit-learn, which takes longer than the prediction.
    model = load_model(model_directory, trusted)
    inputs, level = model.pipeline, model.options.alpha if alpha is None else alpha
    cells = file.open(inputs.file_names)
    columns = zip(
        inputs.file_names, find_column_indices(inputs.file_names, cells.names), strict=True
    )
    numeric_indices = [index for name, index in columns if inputs.kinds.get(name) == "number"]

    # A table with no rows still produces a header.
    chunks = (chunk for chunk in cells.chunks if len(chunk))
    first_chunk = next(chunks, pd.DataFrame(columns=cells.names, dtype="str"))
    # In a comma-separated file, a cell such as "1,2" in a non-numeric column is more likely a list.
    other_samples = (
        [] if cells.text_format and cells.text_format.separator == "," else [first_chunk]
    )
    parse_options = file.infer_parse_options(
        cells, first_chunk.iloc[:, numeric_indices], *other_samples
    )
    samples = []

    def answer_chunk(chunk: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        samples.append(chunk.sample(min(len(chunk), _SHIFT_ROWS_PER_CHUNK), random_state=0))
        return chunk, compute_answers(
            model, chunk, parse_options, level, quantiles, over, mean, notes, explain
        )

    results = map(answer_chunk, chain([first_chunk], chunks))
    rows = _restore_notes(_append_outputs(results, cells.names), cells)
    decimal = parse_options.decimal or "."
    if parse_options.source_format == "local csv":
        decimal = parse_options.with_defaults(inputs.parse_options).decimal or "."
    if output_path is None:
        write_delimited(rows, sys.stdout.buffer, cells, decimal)
        sys.stdout.flush()
    else:
        write_table(rows, output_path, cells, decimal)
        if source := describe_source(cells):
            print_line(f"Read {source}.")
    sample = inputs.parse_frame(pd.concat(samples), parse_options)
    if message := describe_clear_shift(model, sample):
        warnings.warn(message, stacklevel=1)
    warn_excluded_rows(get_excluded_rows(cells))


def _append_outputs(
    results: Iterable[tuple[pd.DataFrame, pd.DataFrame]], names: list[str]
) -> Iterator[pd.DataFrame]:
    """Yield each chunk with its output columns, prefixing any name that already exists."""
    existing_names = set(map(normalize_name, names))
    for i, (chunk, result) in enumerate(results):
        renamed: dict[str, str] = {}
        for name in result.columns:
            while normalize_name(renamed.get(name, name)) in existing_names:
                renamed[name] = f"evenband_{renamed.get(name, name)}"
        if renamed and i == 0:
            old, new = format_names(list(renamed)), format_names(list(renamed.values()))
            warnings.warn(f"The table already has {old}, so the output is in {new}.", stacklevel=1)
        yield pd.concat([chunk, result.rename(columns=renamed)], axis=1)


def _restore_notes(chunks: Iterable[pd.DataFrame], cells: TableStream) -> Iterator[pd.DataFrame]:
    """Yield the chunks with the non-data rows reinserted in order, with empty outputs."""
    last_restored_row = 0
    # Read one chunk ahead, so that footer rows are known when the last chunk is yielded.
    for chunk, next_chunk in pairwise(chain(chunks, [None])):
        assert chunk is not None
        end = math.inf if next_chunk is None else next_chunk.index[0]
        notes = [note for note in cells.notes if last_restored_row < note.row_number < end]
        if notes:
            last_restored_row = max(note.row_number for note in notes)
            values = {note.row_number: note.cells for note in notes}
            rows = pd.DataFrame(
                values.values(), list(values), dtype="str" if cells.text_format else object
            )
            numbered = chunk.set_axis(range(chunk.shape[1]), axis=1)
            chunk = pd.concat([numbered, rows]).sort_index().set_axis(chunk.columns, axis=1)
        yield chunk
