"""Parses `exclude_periods`, and finds the times that it covers."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats
from evenband.errors import EvenbandError
from evenband.io.cells import format_cell

_ISO_TIME = re.compile(r"\d{4}(?:-?Q[1-4]|-\d\d(?:-\d\d(?:[ T]\d\d:\d\d(?::\d\d)?)?)?)?")


def parse_ranges(ranges: Iterable[tuple[str, str]], is_date: bool) -> Floats:
    """Return the start and the exclusive stop of each range, with the shape (ranges, 2).

    A bound covers all of the period that it names: "2020-06" ends when July starts.
    """
    bounds = []
    for first, last in ranges:
        start, stop = _parse_bound(first, is_date)[0], _parse_bound(last, is_date)[1]
        if stop <= start:
            raise EvenbandError(f"exclude_periods has {first}:{last}, which ends before it starts.")
        bounds.append((start, stop))
    return np.array(bounds, float).reshape(-1, 2)


def find_excluded(ranges: Floats, times: Floats) -> Bools:
    """Return which times lie in one of the ranges that `parse_ranges` gave."""
    is_inside = (ranges[:, 0] <= times[:, None]) & (times[:, None] < ranges[:, 1])
    return np.asarray(is_inside.any(axis=1))


def _parse_bound(bound: Any, is_date: bool) -> tuple[float, float]:
    """Return the start and the exclusive stop of the period that `bound` names."""
    text = format_cell(bound).strip().upper()
    with suppress(ValueError):
        if not is_date:
            return float(text), float(np.nextafter(float(text), np.inf))
        period = None
        if re.fullmatch(r"\d{4}-?W\d\d", text):
            period = pd.Period(datetime.fromisoformat(text), "W")
        elif _ISO_TIME.fullmatch(text):
            period = pd.Period(text)
        if period is not None:
            start, stop = (each.start_time.timestamp() / 86_400 for each in (period, period + 1))
            return start, stop
    expected = "like 2020, 2020Q2, 2020-03, 2020-W12 or 2020-03-16" if is_date else "a number"
    raise EvenbandError(f"exclude_periods has the bound {text!r}; it must be {expected}.")
