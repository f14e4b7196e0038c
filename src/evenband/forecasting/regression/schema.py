"""Detects a table's time column, series and seasonalities, and encodes its rows as arrays."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.features.digests import look_up_label
from evenband.forecasting.events import EventTable

DAYS_PER_YEAR = 365.2425
# The longest period, in steps, that is searched for in a numeric time column.
_MAX_PERIOD_STEPS = 400
_MAX_SMOOTHED_LABEL_COLUMNS = 6
_SEPARATOR = "\x1f"
_FINE_CYCLES = ("time of week", "day of month", "holiday", "holiday hour")
_SHARED_ONLY = ("day of month", "day of year")


@dataclass(frozen=True)
class EncodedRows:
    """Rows as arrays.

    `time` is in days, or in a numeric column's own units. `series` is 0 for an unknown series.
    `numbers` has NaN for a missing cell. `cells` numbers what the row shares with others: its
    series, its slot in each cycle, and each of its labels.
    """

    time: Floats
    series: Ints
    numbers: Floats
    cells: Ints

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: Any) -> "EncodedRows":
        return EncodedRows(self.time[rows], self.series[rows], self.numbers[rows], self.cells[rows])


@dataclass(frozen=True)
class Seasonality:
    """A `period`, in units of time, divided into `slot_count` slots, or else `events`."""

    name: str
    period: float
    slot_count: int
    is_per_series: bool = False
    events: EventTable | None = None

    def get_slots(self, time: Floats) -> Ints:
        if self.events is not None:
            return self.events.get_slots(time) + 1
        if self.name in ("month of year", "day of month", "day of year"):
            days = np.floor(time).astype("datetime64[D]")
            months = days.astype("datetime64[M]")
            month, day = months.astype(int) % 12, (days - months).astype(int)
            return {"month of year": month, "day of month": day}.get(self.name, 31 * month + day)
        if self.name == "week of year":
            days = np.floor(time).astype("datetime64[D]")
            return (days - days.astype("datetime64[Y]")).astype(int) // 7
        # Weeks start on Monday, which keeps a weekend's slots together.
        shifted = time + 3 if self.period == 7 else time
        return (
            np.floor(shifted / self.period * self.slot_count + 1e-4).astype(int) % self.slot_count
        )


@dataclass(frozen=True)
class TimeSeriesSchema:
    """The time structure of a table, and the encoding of its other columns.

    Attributes
    ----------
    time_column : the time column.
    step : the median time between two rows of a series.
    span : the length of the history.
    rows_per_step : the mean number of rows in one step, over all series.
    series_columns : the columns that name a row's series.
    series_indices : each series' number, from 1.
    numeric_columns : the other numeric columns. A date counts as its distance from the time.
    label_indices : for each column of labels, each label's number, from 1. Sorted by explained
        variance.
    seasonalities : the seasonalities that the history is long enough to estimate.
    fourier_periods : the periods that get Fourier features.
    """

    time_column: str
    step: float
    span: float
    rows_per_step: float
    series_columns: list[str]
    series_indices: dict[str, int]
    numeric_columns: list[str]
    label_indices: dict[str, dict[str, int]]
    seasonalities: list[Seasonality]
    fourier_periods: list[float]

    @classmethod
    def fit(cls, frame: pd.DataFrame, y: Floats, time: str, series: list[str]) -> Self:
        times, names = to_floats(frame[time]), format_series_names(frame, series)
        codes, unique_names = pd.factorize(np.array(names, object))
        order = np.lexsort((times, codes))
        intervals = np.diff(times[order])[np.diff(codes[order]) == 0]
        intervals = intervals[intervals > 0] if (intervals > 0).any() else np.diff(np.unique(times))
        step, span = float(np.median(intervals)), float(np.ptp(times))
        if frame[time].dtype.kind == "M":
            cycles, fourier_periods = _select_calendar_cycles(times, step, span)
        else:
            cycles, fourier_periods = _detect_numeric_cycles(times, y, step)
        if len(unique_names) > 1:
            rows_per_series = len(frame) / len(unique_names)
            repeated = [cycle for cycle in cycles if rows_per_series >= 2.5 * cycle.period / step]
            cycles += [
                replace(cycle, is_per_series=True)
                for cycle in repeated
                if cycle.name not in _SHARED_ONLY
            ]

        others = [name for name in frame.columns if name != time]
        numbers = [
            name for name in others if name not in series and frame[name].dtype.kind in "fiubM"
        ]
        labels = {}
        for name in others:
            if name not in numbers and series != [name]:
                categories = frame[name].dropna().unique()
                if 1 < len(categories) < len(frame) / 2:
                    labels[name] = _enumerate_names(sorted(map(str, categories)))
        ranks = pd.Series(y).rank(pct=True)
        explained = {name: _compute_explained_variance(ranks, frame[name]) for name in labels}
        labels = {name: labels[name] for name in sorted(labels, key=lambda n: -explained[n])}
        return cls(
            time_column=time,
            step=step,
            span=span,
            rows_per_step=len(frame) / len(np.unique(np.round((times - times.min()) / step))),
            series_columns=series,
            series_indices=_enumerate_names(sorted(unique_names)),
            numeric_columns=numbers,
            label_indices=labels,
            seasonalities=cycles,
            fourier_periods=fourier_periods,
        )

    @property
    def keys(self) -> list[Seasonality | str | None]:
        """The smoothed groupings: series (None), all rows (""), seasonalities and main labels.

        They are the first columns of `EncodedRows.cells`. Any other labels follow.
        """
        return [
            None,
            "",
            *self.seasonalities,
            *list(self.label_indices)[:_MAX_SMOOTHED_LABEL_COLUMNS],
        ]

    @property
    def size(self) -> int:
        """The number of cells."""
        return (
            self._count_shared_cells() + (len(self.series_indices) + 1) * self._count_series_cells()
        )

    def encode(self, frame: pd.DataFrame) -> EncodedRows:
        time = to_floats(frame[self.time_column])
        series = np.array(
            [
                self.series_indices.get(name, 0)
                for name in format_series_names(frame, self.series_columns)
            ]
        )
        numbers = np.empty((len(frame), len(self.numeric_columns)))
        for i, name in enumerate(self.numeric_columns):
            column = frame[name]
            numbers[:, i] = to_floats(column)
            if column.dtype.kind == "M" and frame[self.time_column].dtype.kind == "M":
                numbers[:, i] -= time

        # Shared cells come first, so that a new series only adds cells at the end.
        series_offset = self._count_shared_cells() + series.astype(int) * self._count_series_cells()
        cells = [series_offset, np.zeros_like(series_offset)]
        next_shared_cell, next_series_cell = 1, 1
        for cycle in self.seasonalities:
            if cycle.is_per_series:
                cells.append(series_offset + next_series_cell + cycle.get_slots(time))
                next_series_cell += cycle.slot_count
            else:
                cells.append(next_shared_cell + cycle.get_slots(time))
                next_shared_cell += cycle.slot_count
        for name, label_indices in self.label_indices.items():
            codes, categories = pd.factorize(frame[name])
            indices = np.array(
                [*(look_up_label(label_indices, str(label), 0) for label in categories), 0]
            )
            cells.append(next_shared_cell + indices[codes])
            next_shared_cell += len(label_indices) + 1
        return EncodedRows(time, series.astype(int), numbers, np.column_stack(cells))

    def find_missing(self, table: EncodedRows) -> Bools:
        """Return a mask of missing values and unseen labels, for `numbers` and then `labels`."""
        unknown = table.cells[:, 2 + len(self.seasonalities) :] == self._get_unknown_label_cells()
        return np.column_stack([np.isnan(table.numbers), unknown])

    def mask_column(self, table: EncodedRows, column: int) -> EncodedRows:
        """Return the rows with one column of `find_missing` set to missing."""
        numbers, cells = table.numbers.copy(), table.cells.copy()
        if (label := column - len(self.numeric_columns)) < 0:
            numbers[:, column] = np.nan
        else:
            cells[:, 2 + len(self.seasonalities) + label] = self._get_unknown_label_cells()[label]
        return replace(table, numbers=numbers, cells=cells)

    def get_tree_columns(self) -> list[int]:
        """Return the columns of `EncodedRows.cells` that trees use. Finer cycles would overfit."""
        coarse = [
            2 + i
            for i, cycle in enumerate(self.seasonalities)
            if not cycle.is_per_series and cycle.name not in _FINE_CYCLES
        ]
        return [
            *coarse,
            *range(
                2 + len(self.seasonalities), 2 + len(self.seasonalities) + len(self.label_indices)
            ),
        ]

    def add_series_columns(self, constants: dict[str, str]) -> Self:
        """Return the schema with more series columns, given their values in the known series."""
        added = {
            name: value for name, value in constants.items() if name not in self.series_columns
        }
        known = {
            _SEPARATOR.join([name] * bool(self.series_columns) + list(added.values())): index
            for name, index in self.series_indices.items()
        }
        return replace(self, series_columns=[*self.series_columns, *added], series_indices=known)

    def count_periods(self, leads: Floats) -> Ints:
        """Return leads as whole numbers of steps, from 1."""
        return np.round(leads / self.step).astype(int).clip(1)

    def add_series(self, frame: pd.DataFrame) -> Self:
        """Return the schema extended with the new series in `frame`."""
        new = sorted(
            set(format_series_names(frame, self.series_columns)) - self.series_indices.keys()
        )
        if not new:
            return self
        return replace(self, series_indices=_enumerate_names([*self.series_indices, *new]))

    def _get_unknown_label_cells(self) -> Ints:
        sizes = np.array(
            [len(label_indices) + 1 for label_indices in self.label_indices.values()], int
        )
        return self._count_shared_cells() - sizes[::-1].cumsum()[::-1]

    def _count_shared_cells(self) -> int:
        slots = sum(cycle.slot_count for cycle in self.seasonalities if not cycle.is_per_series)
        return (
            1 + slots + sum(len(label_indices) + 1 for label_indices in self.label_indices.values())
        )

    def _count_series_cells(self) -> int:
        return 1 + sum(cycle.slot_count for cycle in self.seasonalities if cycle.is_per_series)


def to_floats(column: "pd.Series[Any]") -> Floats:
    """Return a typed column as floats, with dates in days since 1970."""
    if column.dtype.kind == "M":
        since = column.to_numpy("datetime64[us]") - np.datetime64(0, "us")
        return since / np.timedelta64(1, "D")
    return column.to_numpy(float, na_value=np.nan)


def take_or_first(values: Floats, indices: Ints) -> Floats:
    """Return `values[indices]`, with `values[0]` for an index that was added after fitting."""
    return values[np.where(indices < len(values), indices, 0)]


def find_time(frame: pd.DataFrame) -> str | None:
    """Return the date column with the latest median, among those at most 10% missing."""
    medians = {
        str(name): float(np.nanmedian(to_floats(column)))
        for name, column in frame.items()
        if column.dtype.kind == "M" and column.notna().mean() >= 0.9
    }
    return max(medians, key=medians.__getitem__, default=None)


def find_series(frame: pd.DataFrame, time: str, groups: Ints | None) -> list[str]:
    """Return the fewest columns that leave one row for each time, or the column of the groups."""
    times = pd.factorize(frame[time], sort=True)[0]
    candidates: dict[str, Ints] = {}
    for name in map(str, frame.columns.drop(time)):
        column = frame[name]
        if column.dtype.kind == "M" or (column.dtype.kind == "f" and (column % 1).any()):
            continue
        codes, categories = pd.factorize(column, use_na_sentinel=False)
        if 1 < len(categories) <= len(frame) / 2:
            candidates[name] = codes
    if groups is not None:
        for name, labels in candidates.items():
            if (
                _count_combinations(labels)
                == _count_combinations(groups)
                == _count_combinations(labels, groups)
            ):
                return [name]
    if _count_combinations(times) >= 0.98 * len(frame):
        return []
    ranked = sorted(candidates, key=lambda name: _compute_chi_square(times, candidates[name]))
    for size in (1, 2, 3):
        for names in combinations(ranked[: 24 // size], size):
            if _is_series_key(times, [candidates[name] for name in names]):
                return [name for name in frame.columns if name in names]
    return []


def _compute_chi_square(times: Ints, codes: Ints) -> float:
    """Return χ² per degree of freedom: 0 if every time has the same labels, and 1 for chance."""
    pairs, _ = pd.factorize(times * (int(codes.max()) + 1) + codes)
    by_time, by_label = np.bincount(times), np.bincount(codes)
    ratios = np.bincount(pairs)[pairs] / (by_time[times] * by_label[codes])
    return round(float(len(times) * (ratios.sum() - 1) / (len(by_time) * (len(by_label) - 1))), 6)


def _is_series_key(times: Ints, columns: list[Ints]) -> bool:
    """Return whether the columns give one row per time, with each combination recurring."""
    rows, steps = len(times), int(times.max()) + 1
    if steps * np.prod([codes.max() + 1.0 for codes in columns]) < 0.98 * rows:
        return False
    # Among many combinations a repeat is rare by chance, so a series must fill part of the history.
    if _count_combinations(times, *columns) < 0.98 * rows:
        return False
    if rows >= max(2, 0.2 * steps) * _count_combinations(*columns):
        return True
    # A short-lived series has consecutive times instead.
    order = np.lexsort((times, *columns))
    is_same_series = np.all([np.diff(codes[order]) == 0 for codes in columns], axis=0)
    return bool(np.mean(is_same_series & (np.diff(times[order]) == 1)) >= 0.6)


def _count_combinations(*columns: Ints) -> int:
    """Count the different combinations of the columns' codes."""
    joined = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        joined = joined * (int(codes.max()) + 1) + codes
    return len(pd.unique(joined))


def _compute_explained_variance(values: "pd.Series[float]", labels: "pd.Series[Any]") -> float:
    """Return the variance of `values` that `labels` explain, minus its expectation under noise."""
    codes, categories = pd.factorize(labels)
    means = values.groupby(codes).transform("mean")
    return float(means.var() - values.var() * len(categories) / len(values))


def _enumerate_names(names: list[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names, 1)}


def format_series_names(frame: pd.DataFrame, series: list[str]) -> list[str]:
    if not series:
        return [""] * len(frame)
    names = np.zeros(len(frame), object)
    for index, name in enumerate(series):
        codes, values = pd.factorize(frame[name], use_na_sentinel=False)
        labels = np.array([*map(str, values.tolist())], object)[codes]
        names = names + _SEPARATOR + labels if index else labels
    return names.tolist()


def _select_calendar_cycles(
    times: Floats, step: float, span: float
) -> tuple[list[Seasonality], list[float]]:
    cycles, fourier_periods = [], []
    if step < 0.75 and span >= 2:
        slots = 48 if 1 / 100 < step < 1 / 30 else 24
        cycles.append(Seasonality("time of day", 1.0, slots))
        if span >= 21:
            cycles.append(Seasonality("time of week", 7.0, 7 * 24))
    if step < 6 and span >= 14:
        cycles.append(Seasonality("weekday", 7.0, 7))
    if step < 6 and span >= 120:
        cycles.append(Seasonality("day of month", DAYS_PER_YEAR / 12, 31))
    if step < 200 and span + step >= DAYS_PER_YEAR:
        fourier_periods.append(DAYS_PER_YEAR)
        if step >= 25:
            cycles.append(Seasonality("month of year", DAYS_PER_YEAR, 12))
        elif span >= 1.5 * DAYS_PER_YEAR:
            weekly = Seasonality("week of year", DAYS_PER_YEAR, 53)
            cycles.append(
                weekly if step >= 6 else Seasonality("day of year", DAYS_PER_YEAR, 12 * 31)
            )
    return [cycle for cycle in cycles if np.ptp(cycle.get_slots(times)) > 0], fourier_periods


def _detect_numeric_cycles(
    times: Floats, y: Floats, step: float
) -> tuple[list[Seasonality], list[float]]:
    """Find up to two periods, such as 7 and 365, that repeat in the mean target of each step."""
    indices = np.round((times - times.min()) / step).astype(int)
    if indices.max() > 10 * len(y):
        return [], []
    counts = np.bincount(indices)
    observed = np.flatnonzero(counts)
    ranks = pd.Series(y).rank().to_numpy()
    means = np.interp(
        np.arange(len(counts)), observed, np.bincount(indices, ranks)[observed] / counts[observed]
    )
    means, cycles = means[-5000:], []
    for _ in range(2):
        periods = range(2, min(_MAX_PERIOD_STEPS, int(len(means) / 2.5)) + 1)
        scores = {period: _score_period(means, period) for period in periods}
        best = max(scores, key=scores.__getitem__, default=0)
        if not best or scores[best] <= 0:
            break
        # Neighbouring periods score alike if the cycle is smooth. Refine by least squares.
        neighbours = [period for period in periods if abs(period - best) <= best / 10]
        best = min(neighbours, key=lambda period: _compute_residual_squares(means, period))
        cycles.append(Seasonality("period", best * step, best))
        means = np.convolve(means, np.ones(best) / best, "valid")
    return cycles, [cycle.period for cycle in cycles if cycle.slot_count >= 12]


def _compute_residual_squares(values: Floats, period: int) -> float:
    """Return the residual sum of squares of a quadratic trend plus up to four harmonics."""
    steps = np.arange(len(values))
    angles = np.outer(2 * np.pi * steps / period, np.arange(1, min(period // 2, 4) + 1))
    x = np.column_stack([np.vander(steps / len(steps), 3), np.sin(angles), np.cos(angles)])
    errors = values - x @ np.linalg.lstsq(x, values)[0]
    return float(errors @ errors)


def _score_period(values: Floats, period: int) -> float:
    """Return the detrended autocorrelation at lag `period`, minus a significance threshold."""
    totals = np.r_[0, values.cumsum()]
    moving = (totals[period:] - totals[:-period]) / period
    residuals = values[period // 2 :][: len(moving)] - moving
    current, lagged = residuals[period:], residuals[:-period]
    power = np.sqrt((current @ current) * (lagged @ lagged))
    if len(current) < period / 2 or power <= 1e-9:
        return 0.0
    # Autocorrelated noise has a smaller effective sample size, so the threshold is higher.
    change = current - lagged
    autocorrelation = max(change[1:] @ change[:-1] / (change @ change + 1e-9), 0)
    effective_size = len(current) * (1 - autocorrelation) / (1 + autocorrelation)
    return float(current @ lagged / power - 0.15 - 3 / np.sqrt(effective_size + 1))
