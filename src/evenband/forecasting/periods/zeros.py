"""Adds a row with the target 0 for each period in which a series has none."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.forecasting.calendar import Calendar
from evenband.forecasting.periods.frequency import convert_to_dates, infer_grid
from evenband.forecasting.periods.keys import (
    count_combinations,
    encode_rows,
    find_label_columns,
    is_key,
    reduce_key,
)
from evenband.forecasting.regression.schema import find_series, to_floats
from evenband.forecasting.series_table import SeriesTable
from evenband.forecasting.structure import find_plausible_range, resolve_column
from evenband.models.dataset import Dataset
from evenband.models.options import Options

_COUNT_NAME = re.compile(r"sales|sold|units|qty|quantity|demand|orders|count", re.IGNORECASE)
_MIN_INFERENCE_ROW_COUNT, _MAX_ROW_COUNT = 12, 20_000_000
# A series has ended if the zeros after its last row would be less probable than this.
_MIN_RUN_PROBABILITY = 0.001
# Zeros are inferred from this many rows of the smallest count for each absent period,
_MIN_UNIT_COUNT_RATIO = 0.05
# or from this share of absent periods: under a name such as sales, and in a bare panel.
_MIN_NAMED_ABSENT_SHARE, _MIN_PANEL_ABSENT_SHARE = 0.2, 0.8
# With covariates, rows at random times would have had this many collisions.
_MIN_EXPECTED_COLLISIONS = 5


@dataclass(frozen=True)
class ZeroFiller:
    """The grid on which a series' absent periods are zeros."""

    time_column: str
    series_columns: list[str]
    calendar: Calendar

    @classmethod
    def fit(cls, options: Options, history: Dataset, time: str) -> tuple[Self, Dataset] | None:
        """Return the filler and the rows followed by their zeros, or None if absent is missing."""
        y, is_inferred = history.targets, options.absent_periods is None and options.freq is None
        is_count = len(y) >= _MIN_INFERENCE_ROW_COUNT and bool(
            ((y > 0) & (y % 1 == 0) & (y < 2**53)).all()
        )
        if options.absent_periods == "missing" or (is_inferred and not is_count):
            return None
        times = to_floats(history.frame[time])
        order = np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]
        rows = order[slice(*find_plausible_range(times[order]))]
        frame, filler = history.frame.iloc[rows], None
        if (calendar := infer_grid(times[rows], frame[time].dtype.kind == "M")) is not None:
            periods = calendar.to_periods(times[rows])
            series = [resolve_column(frame, name) for name in options.series_columns]
            if options.series is None and not is_key(
                frame, series := find_series(frame, time, None), periods
            ):
                series = reduce_key(frame, find_label_columns(frame, time, periods), periods)
            filler = cls(time, series, calendar) if is_key(frame, series, periods) else None
        if filler is None:
            if options.absent_periods == "zero":
                raise EvenbandError(
                    'absent_periods="zero" requires one row for each series and regular period, '
                    f"but the times in {time!r} are irregular or repeated. Give freq to sum them."
                )
            return None

        codes = encode_rows(frame, series)
        spans = pd.Series(periods).groupby(codes).agg(np.ptp).to_numpy() + 1
        counts = np.bincount(codes)
        if is_inferred and not filler._are_zeros_likely(options, frame, y, counts, spans):
            return None
        if spans.sum() > _MAX_ROW_COUNT:
            raise EvenbandError(
                f"Zeros for absent periods would give {spans.sum():,} rows; the limit is "
                f'{_MAX_ROW_COUNT:,}. Give a longer freq, or absent_periods="missing".'
            )
        # A series with few rows shows little of its own rate, so it is shrunk to that of all.
        pooled = (spans.sum() - counts.sum() + 0.5) / (spans.sum() + 1)
        zero_shares = ((spans - counts).clip(0) + 2 * pooled) / (spans + 1)
        sources, absent = _find_absent_periods(codes, periods, zero_shares, int(periods.max()))
        filled = history.take(np.r_[np.arange(len(y)), rows[sources]])
        return filler, replace(
            filled,
            frame=filler._move_rows(filled.frame, absent),
            targets=np.r_[y, np.zeros(len(absent))],
        )

    def fill_batch(
        self, frame: pd.DataFrame, table: SeriesTable, last_time: float
    ) -> pd.DataFrame | None:
        """Return the rows that are absent from a parsed batch, up to `last_time`.

        They follow each series' latest actual in `table`, so they replace no known value.
        """
        times, indices = to_floats(frame[self.time_column]), table.get_indices(frame)
        is_later = times > np.where(indices < 0, -np.inf, table.ends[indices])
        # After so long an interval the time is mistyped, or the actuals between were not given.
        steps = np.diff(np.sort(np.r_[table.end, times[times > table.end], last_time]))
        if not steps.max() <= max(np.ptp(table.times) / 2, 2 * self.calendar.period_length):
            return None
        anchors = table.constants.assign(**{self.time_column: self._to_cells(table.ends)})
        joined = pd.concat([anchors, frame[is_later]], ignore_index=True)
        codes = encode_rows(joined, table.series_columns)
        counts, zero_counts = (
            np.bincount(table.series, weights, codes.max() + 1)
            for weights in (None, table.actuals == 0)
        )
        pooled = (zero_counts.sum() + 0.5) / (counts.sum() + 1)
        periods = self.calendar.to_periods(np.r_[table.ends, times[is_later], last_time])
        sources, absent = _find_absent_periods(
            codes, periods[:-1], (zero_counts + 2 * pooled) / (counts + 2), int(periods[-1])
        )
        if not len(absent):
            return None
        # An anchor lacks the covariates, so a row that follows one takes its series' next values.
        indices_with_copies: Ints = np.r_[np.arange(len(joined)), sources]
        joined = joined.groupby(codes).bfill().iloc[indices_with_copies]
        return self._move_rows(joined, absent)[-len(absent) :]

    def _are_zeros_likely(
        self, options: Options, frame: pd.DataFrame, y: Floats, counts: Ints, spans: Ints
    ) -> bool:
        """Return whether these positive counts would have been 0 in their absent periods."""
        if (absent_count := spans.sum() - counts.sum()) <= 0:
            return False
        others = frame.columns.drop([self.time_column, *self.series_columns]).tolist()
        codes = encode_rows(frame, self.series_columns)
        has_covariates = count_combinations(frame, others, codes) > len(counts)
        if has_covariates and np.sum(counts * (counts - 1) / spans) / 2 < _MIN_EXPECTED_COLLISIONS:
            return False
        absent_share, unit = absent_count / spans.sum(), np.gcd.reduce(y.astype(np.int64))
        return bool(
            np.sum(y == unit) >= _MIN_UNIT_COUNT_RATIO * absent_count
            or (
                absent_share >= _MIN_NAMED_ABSENT_SHARE and _COUNT_NAME.search(options.target or "")
            )
            or (absent_share >= _MIN_PANEL_ABSENT_SHARE and len(counts) > 1 and not has_covariates)
        )

    def _move_rows(self, frame: pd.DataFrame, periods: Ints) -> pd.DataFrame:
        """Return `frame` with its last rows, which are copies, moved to `periods`.

        A column that all series share at each time takes its value from a row of the new period.
        Others retain that of the series' previous row, since a missing value would mark the zeros.
        """
        count, frame = len(frame) - len(periods), frame.copy()
        original = frame.iloc[:count]
        old_periods = self.calendar.to_periods(np.nan_to_num(to_floats(original[self.time_column])))
        distinct, first_indices = np.unique(old_periods, return_index=True)
        matches = distinct.searchsorted(periods).clip(max=len(distinct) - 1)
        sources = np.arange(len(frame))
        sources[count:] = np.where(
            distinct[matches] == periods, first_indices[matches], sources[count:]
        )
        for name in frame.columns.drop([self.time_column, *self.series_columns]):
            if count_combinations(original, [name], old_periods) == len(distinct) < count / 1.5:
                frame[name] = frame[name].array[sources]
        column = frame[self.time_column]
        cells = pd.Series(self._to_cells(self.calendar.to_times(periods)))
        if (zone := getattr(column.dtype, "tz", None)) is not None:
            cells = cells.dt.tz_localize("UTC").dt.tz_convert(zone)
        frame[self.time_column] = pd.concat([column.iloc[:count], cells], ignore_index=True).array
        return frame

    def _to_cells(self, times: Floats) -> np.ndarray:
        return times if self.calendar.unit == "number" else convert_to_dates(times)


def _find_absent_periods(
    series: Ints, periods: Ints, zero_shares: Floats, last_period: int
) -> tuple[Ints, Ints]:
    """Return each absent period after a series' first row, and the index of its previous row."""
    order = np.lexsort((periods, series))
    series, periods = series[order], periods[order]
    is_last = np.r_[np.diff(series) != 0, True]
    counts = (np.where(is_last, last_period + 1, np.roll(periods, -1)) - periods - 1).clip(0)
    counts[is_last & (zero_shares[series].clip(max=1) ** counts < _MIN_RUN_PROBABILITY)] = 0
    offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts) + 1
    return order.repeat(counts), periods.repeat(counts) + offsets
