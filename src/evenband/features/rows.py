"""Validates and converts the rows and targets that come from Python."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenband.arrays import Floats
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import parse_numbers

Rows = pd.DataFrame | NDArray[Any]


def as_rows(table: Any, name: str = "X") -> Rows:
    """Return any table as a DataFrame or a two-dimensional array.

    A list of dicts has a row for each. A dict of lists has a column for each, and one of scalars
    is a single row.
    """
    if isinstance(table, Mapping) and not hasattr(table, "nnz"):
        is_row = all(map(pd.api.types.is_scalar, table.values()))
        try:
            table = pd.DataFrame([table] if is_row else dict(table))
        except ValueError as error:
            raise EvenbandError(
                f"{name} is a dict, but not one of equal columns: {error}"
            ) from None
    elif (
        isinstance(table, list | tuple) and table and all(isinstance(row, Mapping) for row in table)
    ):
        table = pd.DataFrame(list(table))
    if not isinstance(table, pd.DataFrame) and type(table) is not np.ndarray:
        if hasattr(table, "nnz"):
            raise EvenbandError(f"{name} is sparse. Sparse input is not supported: use .toarray().")
        table = table.to_pandas() if hasattr(table, "to_pandas") else np.asarray(table)
    if table.ndim != 2:
        raise EvenbandError(
            f"{name} must be a table, but its shape is {table.shape}. Reshape your data to (rows, "
            "columns), with .reshape(-1, 1) for one column."
        )
    # A DataFrame may have its time in the index, and no column.
    if table.shape[1] == 0 and isinstance(getattr(table, "index", None), pd.RangeIndex | None):
        raise EvenbandError(
            f"{name} has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    return table


def as_frame(rows: Rows) -> pd.DataFrame:
    """Return the rows as a DataFrame. An array's columns are named x0, x1 and so on."""
    if isinstance(rows, pd.DataFrame):
        return rows
    frame = pd.DataFrame(rows, columns=_make_array_names(rows.shape[1]).view(), copy=False)
    return frame.infer_objects() if rows.dtype == object else frame


@cache
def _make_array_names(columns: int) -> pd.Index:
    return pd.Index([f"x{i}" for i in range(columns)])


def take(rows: Rows, positions: Any) -> Rows:
    """Return the rows at these positions."""
    return rows.iloc[positions] if isinstance(rows, pd.DataFrame) else rows[positions]


def validate_row_values(values: Any, rows: Rows, name: str) -> NDArray[Any]:
    """Return a value for each row, matched by position."""
    if isinstance(values, pd.Series | pd.DataFrame) and isinstance(rows, pd.DataFrame):
        _require_same_order(values.index, rows.index, name)
    array = np.asarray(values)
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.shape != (len(rows),):
        raise EvenbandError(
            f"{name} should be a 1d array with a value for each of the {len(rows)} rows, but its "
            f"shape is {array.shape}."
        )
    return array


def _require_same_order(index: pd.Index, rows: pd.Index, name: str) -> None:
    """Refuse the same row labels in another order: one of the two was sorted without the other."""
    if len(index) != len(rows) or index.equals(rows):
        return
    if index.nlevels == rows.nlevels and index.isin(rows).all() and rows.isin(index).all():
        raise EvenbandError(
            f"X and {name} have the same index labels in another order, and rows are matched by "
            f"position. Pass {name}.loc[X.index], or {name}.to_numpy() if the positions are right."
        )


def as_vector(values: Any, rows: Rows, name: str, infinite: bool = False) -> Floats:
    """Return a number for each row, matched by position."""
    array = validate_row_values(values, rows, name)
    if array.dtype.kind in "mM":
        raise EvenbandError(f"{name} holds times. Convert them to numbers, such as days.")
    if array.dtype.kind not in "fiub":
        array = parse_numbers(pd.Series(array, name=name), ParseOptions(), infinite=True)
    array = array.astype(np.float64, copy=False)
    # Fast path: the sum of squares is finite only if every value is.
    if math.isfinite(np.vdot(array, array)):
        return array
    if bad := np.count_nonzero(np.isnan(array) if infinite else ~np.isfinite(array)):
        what = "missing (NaN)" if infinite else "missing (NaN) or infinite"
        raise EvenbandError(f"{name} is {what} in {bad} of {len(array)} rows. Leave those out.")
    return array
