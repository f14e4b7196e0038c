"""Converts between a DataFrame and its columns' arrays.

A Series costs about 20 µs to create, which on a wide table exceeds the prediction of one row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from evenband.arrays import Bools, Ints

ColumnArray = Any
"""A column's NumPy array, or its pandas extension array. It must not be modified."""

# Below this, looking up each cell is faster than finding the distinct ones.
_MIN_FACTORISED_ROWS = 16


def list_column_names(frame: pd.DataFrame) -> list[Any]:
    """Return `frame.columns.tolist()`, which is slower for names that Arrow stores."""
    return np.asarray(frame.columns, object).tolist()


def list_column_arrays(frame: pd.DataFrame) -> list[ColumnArray]:
    """Return each column's array, without a copy."""
    # The public accessors all create a Series.
    return list(frame._iter_column_arrays())  # type: ignore[operator]


def build_frame(arrays: Sequence[ColumnArray], index: pd.Index, columns: pd.Index) -> pd.DataFrame:
    """Return the DataFrame of these arrays, without inferring their dtypes."""
    blocks: list[Any] = []
    float_indices = []
    for i, array in enumerate(arrays):
        if not isinstance(array, np.ndarray):
            blocks.append((array, np.array([i])))
        elif array.dtype == np.float64:
            float_indices.append(i)
        else:
            blocks.append((array[None], np.array([i])))
    if float_indices:
        blocks.append((np.array([arrays[i] for i in float_indices]), np.array(float_indices)))
    return create_dataframe_from_blocks(blocks, index, columns.view())


def find_missing(array: ColumnArray) -> Bools:
    """Return a mask of the missing values."""
    if not isinstance(array, np.ndarray):
        return np.asarray(array.isna())
    return np.isnan(array) if array.dtype.kind == "f" else pd.isna(array)


def convert_to_floats(array: ColumnArray) -> Any:
    """Return numbers as float64, with NaN for a missing value."""
    if isinstance(array, np.ndarray) and array.dtype != object:
        return array.astype(np.float64, copy=False)
    return pd.Series(array).to_numpy(float, na_value=np.nan)


def has_text_dtype(array: ColumnArray) -> bool:
    """Return whether the dtype, or that of its categories, allows only text and missing values."""
    dtype = array.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = dtype.categories.dtype
    return isinstance(dtype, pd.StringDtype)


def create_label_dtype(labels: Sequence[str]) -> pd.CategoricalDtype:
    """Return the categorical dtype of labels that are known to be distinct."""
    dtype = pd.CategoricalDtype(pd.Index(list(labels), dtype="str"))
    vars(dtype)["cells"] = [*labels, np.nan]
    return dtype


def build_categorical(codes: Ints, dtype: pd.CategoricalDtype) -> pd.Categorical:
    """Return the Categorical of valid codes."""
    return pd.Categorical.from_codes(codes.astype(np.int32), dtype=dtype, validate=False)


def factorize_array(array: ColumnArray) -> tuple[Ints, list[Any]]:
    """Return (codes, cells), where cells[codes[i]] is row i. A cell may be listed twice."""
    is_short = len(array) < _MIN_FACTORISED_ROWS
    if isinstance(array, pd.Categorical):
        # The attributes of a dtype are not pickled or compared, so they can hold a cache.
        cache = vars(array.dtype)
        if (cells := cache.get("cells")) is None:
            cells = cache["cells"] = [*array.categories.tolist(), np.nan]
        if is_short:
            return np.arange(len(array)), [cells[code] for code in array.codes.tolist()]
        # A column may have far more categories than rows.
        is_used = np.zeros(len(cells), bool)
        is_used[array.codes] = True
        used_cells = [cells[code] for code in np.flatnonzero(is_used).tolist()]
        return (is_used.cumsum() - 1)[array.codes], used_cells
    if not isinstance(array, pd.arrays.ArrowStringArray):
        codes, distinct = pd.factorize(array, use_na_sentinel=False)
        return codes, distinct.tolist()
    strings = array.__arrow_array__()
    if is_short:
        return np.arange(len(array)), strings.to_pylist()
    encoded = strings.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_pylist()
