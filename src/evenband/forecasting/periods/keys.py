"""Finds the columns that name series, in tables that lack most of their periods."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from evenband.arrays import Ints

# A column of whole numbers is a label only under such a name.
_CODE_NAME = re.compile(
    r"store|shop|sku|item|product|article|dept|department|branch|region|site|location|warehouse"
    r"|series|(?:id|code|nbr)$",
    re.IGNORECASE,
)
_TRANSACTION_NAME = re.compile(
    r"customer|client|user|order|invoice|receipt|transaction|ticket|payment|cashier|weekday|promo",
    re.IGNORECASE,
)
_MIN_PERIODS_PER_SERIES = 3
MAX_DUPLICATE_SHARE = 0.005
"""A key still identifies rows if this share repeats it, as in the hour when clocks go back."""


def encode_rows(frame: pd.DataFrame, columns: Sequence[str], codes: Ints | None = None) -> Ints:
    """Number the distinct combinations of `codes` and `columns`, in order of appearance."""
    joined = np.zeros(len(frame), np.int64) if codes is None else pd.factorize(codes)[0]
    for name in columns:
        labels = pd.factorize(frame[name], use_na_sentinel=False)[0]
        joined = pd.factorize(joined * (labels.max(initial=0) + 1) + labels)[0]
    return joined


def count_combinations(
    frame: pd.DataFrame, columns: Sequence[str], codes: Ints | None = None
) -> int:
    """Count the distinct combinations of `codes` and `columns`."""
    return int(encode_rows(frame, columns, codes).max(initial=-1)) + 1


def is_key(frame: pd.DataFrame, columns: Sequence[str], codes: Ints | None = None) -> bool:
    """Return whether `codes` and `columns` identify a row."""
    return count_combinations(frame, columns, codes) >= (1 - MAX_DUPLICATE_SHARE) * len(frame)


def find_label_columns(frame: pd.DataFrame, time: str, periods: Ints) -> list[str]:
    """Return the label columns whose combinations recur over `periods`, with none redundant."""
    counts = {
        str(name): count_combinations(frame, [str(name)])
        for name, column in frame.items()
        if name != time and not _TRANSACTION_NAME.search(str(name)) and _is_label(column)
    }
    selected: list[str] = []
    # From the finest column, so that one which only groups its labels adds nothing.
    for name in sorted(counts, key=lambda name: -counts[name]):
        count = count_combinations(frame, [*selected, name])
        recurs = (
            count_combinations(frame, [*selected, name], periods) >= _MIN_PERIODS_PER_SERIES * count
        )
        if recurs and count > 1.02 * count_combinations(frame, selected):
            selected.append(name)
    return [name for name in counts if name in selected]


def reduce_key(frame: pd.DataFrame, columns: Sequence[str], codes: Ints) -> list[str]:
    """Return `columns` without those that are not needed to identify a row beside `codes`."""
    selected = list(columns)
    for name in reversed(columns):
        if is_key(frame, others := [each for each in selected if each != name], codes):
            selected = others
    return selected


def _is_label(column: pd.Series) -> bool:
    if column.dtype.kind in "fiu":
        return bool(_CODE_NAME.search(str(column.name))) and not (column % 1).any()
    return column.dtype.kind not in "bM"
