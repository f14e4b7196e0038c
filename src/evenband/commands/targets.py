"""A file's further target columns, after the first."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import parse_numbers


def join_targets(
    first: pd.Series, names: Sequence[Any], columns: Sequence[pd.Series], options: ParseOptions
) -> Any:
    """Return `first`, or with further unparsed `columns` a table of all the targets."""
    if not names:
        return first
    parsed = [pd.Series(parse_numbers(cells, options), first.index) for cells in columns]
    return pd.concat([first, *parsed], axis=1, keys=[first.name, *names])
