"""`evenband audit`."""

import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.commands.output import check_output_path, print_line, print_table_summary
from evenband.errors import EvenbandError
from evenband.features.parsing import parse_numbers
from evenband.features.reading import LabelledFile, LabelledTable
from evenband.features.weights import parse_weight_cells
from evenband.io.cells import raise_cell_error
from evenband.io.limits import AUDIT_LIMIT
from evenband.io.names import normalize_name

_CHECK_FAILED_STATUS = 3


def audit_table(
    reading: dict[str, Any],
    lower: str | None,
    upper: str | None,
    alpha: float | None,
    seed: int,
    out: Path,
    time: str | None = None,
    check: bool = False,
    weight: str | None = None,
) -> int:
    """Audit a file's bounds, print the findings, write the page, and return the exit status."""
    file = LabelledFile(**reading)
    check_output_path(out, file.path)
    explicit_columns = {
        side: name for side, name in (("lower", lower), ("upper", upper)) if name is not None
    }
    time_columns = [] if time is None else [time]
    weight_columns = [] if weight is None else [weight]
    opened = file.open(
        [file.target, *(explicit_columns.values() or ("lower", "upper")), *time_columns]
    )
    columns = explicit_columns or _find_bound_columns(opened.names)
    if time in columns.values():
        raise EvenbandError(f"Column {time!r} is given two roles.")
    file = file.model_copy(update={"drop": (*file.drop, *columns.values(), *weight_columns)})
    table = file.read(AUDIT_LIMIT, [*columns.values(), *weight_columns], time_columns, opened)
    weights = None if weight is None else parse_weight_cells(table.extra[-1], table.parse_options)
    bounds = {
        side: _parse_bounds(cells, table) for side, cells in zip(columns, table.extra, strict=False)
    }
    # scikit-learn is slow to import, so a bad table is refused first.
    from evenband.evaluation.auditing.audit import audit

    # `audit` requires a column, and ignores an empty one.
    features = table.features if table.schema.columns else np.full((len(table.y), 1), np.nan)
    alpha = _infer_alpha(columns) if alpha is None else alpha
    result = audit(
        features,
        table.y,
        alpha=alpha,
        random_state=seed,
        time=time,
        sample_weight=weights,
        **bounds,
    )

    source = replace(
        result.source,
        target=file.target,
        file=str(file.path),
        weight=weight,
        output_columns=(*columns.values(), *result.source.output_columns),
        parse_options=_format_options(reading, "sheet", "encoding", "decimal", "dates"),
        column_options=_format_options(reading, "drop", "category"),
        audit_options=_format_options(
            explicit_columns | {"time": time, "seed": seed, "weight": weight},
            *("lower", "upper", "time", "seed", "weight"),
        ),
    )
    result = replace(result, source=source)
    result.to_html(out)
    print_line(f"{result}\n")
    print_table_summary(table, file.target)
    print_line(f"Page: {out}")
    return _CHECK_FAILED_STATUS if check and result.verdict == "do not trust" else 0


def _format_options(values: dict[str, Any], *names: str) -> tuple[str, ...]:
    """Return the command-line arguments for those of the options `names` that are set."""
    arguments = []
    for name in filter(values.get, names):
        value = values[name]
        for item in value if isinstance(value, list | tuple) else [value]:
            arguments += [f"--{name}", str(item)]
    return tuple(arguments)


def _find_bound_columns(names: list[str]) -> dict[str, str]:
    """Return the names that `predict` gave its bounds: it adds a prefix to a name in use."""
    folded_names = set(map(normalize_name, names))
    prefixed = {side: f"evenband_{side}" for side in ("lower", "upper")}
    return {side: name if name in folded_names else side for side, name in prefixed.items()}


def _parse_bounds(cells: pd.Series, table: LabelledTable) -> Floats:
    values = parse_numbers(cells, table.parse_options, infinite=True)
    if np.isnan(values).any():
        raise_cell_error(
            cells.fillna(""), np.isnan(values), "is no bound. Fill it in, or delete the row."
        )
    return values


def _infer_alpha(columns: dict[str, str]) -> float | None:
    """Return the fraction that the bounds may miss, if they are `predict`'s quantiles, as q0.95."""
    alpha = Decimal(0)
    for side, name in columns.items():
        if not re.fullmatch(r"q0\.\d+", name):
            return None
        level = Decimal(name[1:])
        alpha += level if side == "lower" else 1 - level
    return float(alpha) if 0 < alpha < 1 else None
