"""The constant columns, the end and the latest actuals of each series."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.features.digests import digest_label
from evenband.features.redaction import Redactor
from evenband.forecasting.regression.schema import format_series_names, to_floats

_MAX_PERIOD_COUNT, _MAX_ACTUAL_COUNT = 400, 2**20
# With more missing values, a column such as promotion = "yes" marks rows, and is not constant.
_MAX_MISSING_SHARE = 0.1
# A series has ended once its last actual is older than each of these limits.
_ENDED_PERIOD_COUNT, _ENDED_INTERVAL_RATIO, _ENDED_DAY_COUNT = 3, 2, 14


@dataclass(frozen=True)
class SeriesTable:
    """One entry for each series. Times are in days since 1970, or in a numeric column's units.

    Attributes
    ----------
    step : the median time between two actuals of a series.
    constants : each series' parsed `series_columns`, and the other columns that were constant in
        every series.
    ends : the time of each series' latest actual.
    series, times, actuals : the actuals of the latest periods, in time order. Rows that share a
        series and a time are averaged.
    """

    time_column: str
    is_date: bool
    series_columns: list[str]
    step: float
    constants: pd.DataFrame
    ends: Floats
    series: Ints
    times: Floats
    actuals: Floats

    def __len__(self) -> int:
        return len(self.ends)

    @classmethod
    def fit(cls, frame: pd.DataFrame, y: Floats, time: str, series: Sequence[str]) -> Self:
        """Return the table of these parsed rows, which may be in any order."""
        times = to_floats(frame[time])
        names = np.array(format_series_names(frame, list(series)), object)
        codes = pd.factorize(names, sort=True)[0]
        order = np.lexsort((times, codes))
        intervals = np.diff(times[order])[np.diff(codes[order]) == 0]
        intervals = (
            intervals[intervals > 0]
            if (intervals > 0).any()
            else np.diff(np.unique(times[~np.isnan(times)]))
        )
        columns = [
            name
            for name in frame.columns
            if name in series or (name != time and _is_constant(frame[name], codes))
        ]
        constants = frame[columns].groupby(codes).first().reset_index(drop=True)
        constants.attrs = {}
        empty = cls(
            time_column=time,
            is_date=frame[time].dtype.kind == "M",
            series_columns=list(series),
            step=float(np.median(intervals)) if len(intervals) else 1.0,
            constants=constants,
            ends=np.full(codes.max() + 1, -np.inf),
            series=np.empty(0, np.int64),
            times=np.empty(0),
            actuals=np.empty(0),
        )
        return empty.insert_actuals(codes, times, y)

    @property
    def end(self) -> float:
        """The time of the latest actual of any series."""
        return float(self.ends.max())

    @cached_property
    def names(self) -> list[str]:
        """The key of each series, as `format_series_names` writes it."""
        return format_series_names(self.constants, self.series_columns) or [""]

    def get_indices(self, frame: pd.DataFrame) -> Ints:
        """Return the index of each parsed row's series, or -1 for an unknown one."""
        indices = {name: index for index, name in enumerate(self.names)}
        names = format_series_names(frame, self.series_columns)
        return np.array([indices.get(name, -1) for name in names], np.int64)

    def find_ended(self) -> Bools:
        """Return which series have had no actual for much longer than any of their own gaps."""
        order = np.argsort(self.series, kind="stable")
        series, intervals = self.series[order], np.diff(self.times[order])
        is_within, max_intervals = np.diff(series) == 0, np.zeros(len(self))
        np.maximum.at(max_intervals, series[1:][is_within], intervals[is_within])
        # Actuals of one series may arrive days after those of the others.
        delay = min(_ENDED_DAY_COUNT, float(np.ptp(self.times)) / 10) if self.is_date else 0
        limit = max((_ENDED_PERIOD_COUNT + 0.5) * self.step, delay)
        return self.end - self.ends > np.maximum(_ENDED_INTERVAL_RATIO * max_intervals, limit)

    def insert_rows(self, frame: pd.DataFrame, y: Floats, series: Sequence[str] = ()) -> Self:
        """Return the table with these parsed rows. `series` adds constant columns to the key.

        A new series is added, and a constant column takes the value of its series' latest row.
        """
        table, times = self, to_floats(frame[self.time_column])
        if np.isnan(times).all():
            return self
        added = [name for name in series if name not in self.series_columns]
        if added := [name for name in added if name in self.constants]:
            table = replace(self, series_columns=[*self.series_columns, *added])
        indices = table.get_indices(frame)
        if (is_new := indices < 0).any():
            names = format_series_names(frame[is_new], table.series_columns)
            indices[is_new] = len(table) + pd.factorize(np.array(names, object))[0]
        ends = np.r_[table.ends, np.full(max(indices.max() + 1 - len(table), 0), -np.inf)]
        table = replace(table, ends=ends).insert_actuals(indices, times, y)
        latest = np.flatnonzero((times == table.ends[indices]) | (is_new & np.isnan(times)))
        return table._replace_constants(frame, latest, indices[latest])

    def insert_actuals(self, series: Ints, times: Floats, y: Floats) -> Self:
        """Return the table with these actuals, which replace any of the same series and time."""
        has_time = ~np.isnan(times)
        # Complex numbers sort by their real part, and then by their imaginary part.
        keys, inverse = np.unique((times + 1j * series)[has_time], return_inverse=True)
        means = np.bincount(inverse, y[has_time]) / np.bincount(inverse)
        ends = self.ends.copy()
        np.maximum.at(ends, series[has_time], times[has_time])

        start = self.times.searchsorted(keys[0].real)
        keys = np.r_[keys, self.times[start:] + 1j * self.series[start:]]
        keys, first_indices = np.unique(keys, return_index=True)
        actuals = np.r_[self.actuals[:start], np.r_[means, self.actuals[start:]][first_indices]]
        times = np.r_[self.times[:start], keys.real]
        series = np.r_[self.series[:start], keys.imag.astype(np.int64)]

        first = times.searchsorted(times[-1] - _MAX_PERIOD_COUNT * self.step)
        if len(times) - first > _MAX_ACTUAL_COUNT:
            first = times.searchsorted(times[-_MAX_ACTUAL_COUNT])
        return replace(
            self, ends=ends, series=series[first:], times=times[first:], actuals=actuals[first:]
        )

    def redact(self, redactor: Redactor) -> Self:
        """Return the table without unused columns' values, and with rare labels as digests."""
        constants = self.constants.copy()
        for name in constants.columns.drop(self.series_columns):
            constants[name] = redactor.redact_cells(name, constants[name])
        return replace(self, constants=constants)

    def _replace_constants(self, frame: pd.DataFrame, rows: Ints, indices: Ints) -> Self:
        """Return the table in which the series `indices` have the constants of these `rows`."""
        has_new_series, changed = len(self.constants) < len(self), {}
        for name, stored in self.constants.items():
            is_key = name in self.series_columns
            # A column that is missing in every series was redacted as unused.
            if (is_key and not has_new_series) or (not is_key and stored.isna().all()):
                continue
            values = np.full(len(self), None, object)
            values[: len(stored)] = _to_objects(stored)
            cells = _to_objects(frame[name].iloc[rows])
            is_changed = pd.notna(cells) & (cells != values[indices])
            if is_changed.any():
                # The count of a new label is not known, so it is treated as rare.
                labels = set(values)
                values[indices[is_changed]] = [
                    cell
                    if is_key or cell in labels or not isinstance(cell, str)
                    else digest_label(cell)
                    for cell in cells[is_changed]
                ]
                changed[str(name)] = pd.Series(values).infer_objects()
        if not changed and not has_new_series:
            return self
        return replace(self, constants=self.constants.reindex(range(len(self))).assign(**changed))


def _to_objects(column: Any) -> Any:
    return column.to_numpy(object, na_value=None)


def _is_constant(column: "pd.Series[Any]", series: Ints) -> bool:
    """Return whether no series has two values, and those that have one seldom lack it."""
    if column.dtype.kind in "OU" and column.dtype != "category":
        column = column.astype("str")
    codes = pd.factorize(column)[0]
    by_series = np.full(series.max() + 1, -1)
    np.maximum.at(by_series, series, codes)
    is_different = codes != by_series[series]
    missing_limit = _MAX_MISSING_SHARE * np.count_nonzero(by_series[series] >= 0)
    return not (codes[is_different] >= 0).any() and bool(is_different.sum() <= missing_limit)
