"""`evenband total`."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

from evenband.commands.output import check_output_path
from evenband.decisions.multi_target import flatten_targets
from evenband.errors import EvenbandError
from evenband.estimator import load
from evenband.features.reading import TableFile, get_excluded_rows, warn_excluded_rows
from evenband.io.names import find_column_indices
from evenband.io.structure import TableStream
from evenband.io.writers import write_delimited, write_table


def write_totals(
    model_directory: Path,
    trusted: list[str],
    read_options: dict[str, Any],
    by: list[str],
    alpha: float | None,
    quantiles: str,
    output_path: Path | None,
) -> None:
    """Write the total over a file's rows, or over each group of them, with its interval."""
    file = TableFile(**read_options)
    if output_path is not None:
        check_output_path(output_path, file.path)
    regressor = load(model_directory, trusted)
    inputs = regressor.model_.pipeline
    cells = file.open([*inputs.file_names, *by])
    chunks = [chunk for chunk in cells.chunks if len(chunk)]
    if not chunks:
        raise EvenbandError(f"{file.path.name} has a header, but no rows.")
    table = pd.concat(chunks)
    warn_excluded_rows(get_excluded_rows(cells))
    parse_options = file.infer_parse_options(cells, table)
    rows, decimal = inputs.parse_frame(table, parse_options), parse_options.decimal or "."
    labels = table.iloc[:, find_column_indices(by, cells.names)] if by else None
    totals = regressor.predict_total(rows, labels, alpha, quantiles)
    totals = flatten_targets(totals).reset_index(drop=not by, allow_duplicates=True)
    # The output has the input's text format, but none of its rows.
    cells = TableStream([], iter([]), text_format=cells.text_format)
    if output_path is None:
        write_delimited([totals], sys.stdout.buffer, cells, decimal)
        sys.stdout.flush()
    else:
        write_table([totals], output_path, cells, decimal)
    print("A total's coverage is measured, not guaranteed.", file=sys.stderr)
