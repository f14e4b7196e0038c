"""Sums a log of transactions into periods, in `fit` and in each `update`."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import find_column_index
from evenband.features.rows import Rows, as_frame, as_vector
from evenband.features.schema import Schema, get_remainder_name
from evenband.features.time_inference import infer_time_source
from evenband.forecasting.periods.frequency import Frequency, convert_to_dates, infer_grid
from evenband.forecasting.periods.keys import (
    count_combinations,
    encode_rows,
    find_label_columns,
    is_key,
    reduce_key,
)
from evenband.forecasting.regression.schema import find_time, format_series_names, to_floats
from evenband.forecasting.structure import find_plausible_range
from evenband.io.cells import format_cell
from evenband.io.names import format_names
from evenband.models.options import Options

_MAX_STORED_COUNT, _MAX_DIGEST_COUNT = 200_000, 1000
# Fewer transactions than this can equal earlier ones by chance.
_MIN_DISTINCTIVE_COUNT = 10
# A batch is a new export of stored times if it repeats this share of their transactions.
_MIN_REPEATED_SHARE = 0.9

_hash_array: Any = pd.util.hash_array


@dataclass(frozen=True)
class TransactionLog:
    """The latest transactions, from which a period's total is computed again when more arrive.

    Attributes
    ----------
    frame, amounts : the series columns and the time of each transaction, and its target.
    first_period : the earliest period whose transactions are all stored.
    last_period : the latest complete period. The totals of later ones are withheld.
    span : the length of the history in days. A time this far beyond the last is mistyped.
    digests : a hash of each of the latest batches, so that one given twice counts once.
    summary_lines : what `fit` summed and set aside.
    """

    frequency: Frequency
    time_column: str
    series_columns: list[str]
    frame: pd.DataFrame
    amounts: Floats
    first_period: int
    last_period: int
    span: float
    digests: list[int] = field(default_factory=list)
    summary_lines: list[str] = field(default_factory=list)

    @property
    def times(self) -> Floats:
        return to_floats(self.frame[self.time_column])

    def insert(
        self, frame: pd.DataFrame, amounts: Floats, has_bounds: bool = False
    ) -> tuple[Self, pd.DataFrame, Floats]:
        """Return the log with these parsed rows, and each complete total that they change.

        Rows that are already one for each period replace its total. They are recognised by several
        periods, or by the issued bounds that they have.
        """
        times = self._validate_times(frame)
        periods, keys = self.frequency.to_periods(times), self._hash_rows(frame, times, amounts)
        digest = int(keys.sum().view(np.int64))
        if len(keys) >= _MIN_DISTINCTIVE_COUNT and digest in self.digests:
            return self, frame[:0], amounts[:0]
        stored_periods = self.frequency.to_periods(self.times)
        cells = self._hash_rows(frame, periods)
        is_totals = (
            (has_bounds or np.ptp(periods) > 0)
            and len(np.unique(cells)) == len(cells)
            and np.allclose(times, self.frequency.to_starts(periods), rtol=0, atol=1e-6)
            and not np.allclose(self.times, self.frequency.to_starts(stored_periods), 0, 1e-6)
        )
        if is_totals:
            is_replaced = np.isin(self._hash_rows(self.frame, stored_periods), cells)
        else:
            is_replaced = self._find_repeated(frame, times, keys)
        is_old = periods < self.first_period
        if is_old.any() and not is_replaced.any() and not is_totals:
            raise EvenbandError(
                f"Row {frame.index[int(is_old.argmax())]} is a transaction before "
                f"{self.format_start(self.first_period)}, and the model does not store the others "
                "of its period. Leave it out, or fit again on the whole log."
            )

        is_used = ~is_old | is_totals
        joined = pd.concat([self.frame[~is_replaced], frame[is_used]])[list(frame.columns)]
        log = replace(
            self,
            frame=joined,
            amounts=np.r_[self.amounts[~is_replaced], amounts[is_used]],
            digests=[*self.digests, digest][-_MAX_DIGEST_COUNT:],
        )
        last = periods.max() if is_totals else self.frequency.find_complete_range(log.times)[1]
        log = replace(log, last_period=max(int(last), self.last_period))
        all_periods = np.r_[stored_periods[~is_replaced], periods[is_used]]
        is_changed = np.isin(self._hash_rows(joined, all_periods), cells[is_used])
        is_due = (is_changed | (all_periods > self.last_period)) & (all_periods <= log.last_period)
        return log.trim(), *log.sum_periods(is_due)

    def sum_periods(self, mask: Bools) -> tuple[pd.DataFrame, Floats]:
        """Return a row and a total for each series and period of the transactions in `mask`."""
        frame, periods = self.frame[mask], self.frequency.to_periods(self.times[mask])
        codes = encode_rows(frame, self.series_columns, periods)
        first_indices = np.unique(codes, return_index=True)[1]
        rows = frame.groupby(codes).first()
        rows[self.time_column] = convert_to_dates(self.frequency.to_starts(periods[first_indices]))
        # Sorted amounts make a total independent of the order of the rows.
        order = np.argsort(self.amounts[mask], kind="stable")
        totals = np.bincount(codes[order], self.amounts[mask][order]).astype(float)
        rows = rows.sort_values([self.time_column, *self.series_columns])
        return rows.reset_index(drop=True), totals[rows.index]

    def trim(self) -> Self:
        """Return the log with only its key columns, and only whole recent periods."""
        periods, first = self.frequency.to_periods(self.times), self.first_period
        if len(periods) > _MAX_STORED_COUNT:
            first = max(first, min(int(np.sort(periods)[-_MAX_STORED_COUNT]) + 1, self.last_period))
        frame = self.frame[[*self.series_columns, self.time_column]][periods >= first]
        frame = frame.reset_index(drop=True)
        frame.attrs = {}
        return replace(
            self, frame=frame, amounts=self.amounts[periods >= first], first_period=first
        )

    def _validate_times(self, frame: pd.DataFrame) -> Floats:
        times = to_floats(frame[self.time_column])
        if (is_invalid := ~(times <= self.times.max() + self.span)).any():
            index = int(is_invalid.argmax())
            raise EvenbandError(
                f"{self.time_column!r} is {format_cell(frame[self.time_column].iloc[index])!r} in "
                f"row {frame.index[index]}: missing, or later than the last transaction by more "
                "than the history's length. Correct it, or fit again on recent rows."
            )
        return times

    def _find_repeated(self, frame: pd.DataFrame, times: Floats, keys: np.ndarray) -> Bools:
        """Return the stored transactions that a batch has again, as an overlapping export does.

        Equal transactions can be distinct sales, so only a match that is unlikely counts.
        """
        stored_times = self.times
        stored_keys = self._hash_rows(self.frame, stored_times, self.amounts)
        if is_key(self.frame, [*self.series_columns, self.time_column]):
            return np.isin(stored_keys, keys)
        is_covered = (stored_times >= times.min()) & (stored_times <= times.max())
        is_covered &= np.isin(self._hash_rows(self.frame), self._hash_rows(frame))
        # The last stored time may have had more transactions since.
        is_closed = is_covered & (stored_times < stored_times.max())
        compared = stored_keys[
            is_closed if is_closed.sum() >= _MIN_DISTINCTIVE_COUNT else is_covered
        ]
        if len(compared) < _MIN_DISTINCTIVE_COUNT:
            return np.zeros(len(stored_keys), bool)
        counts = pd.Series(compared).value_counts()
        share = np.mean(counts == pd.Series(keys).value_counts().reindex(counts.index))
        is_prefix = np.array_equal(compared, keys[: len(compared)]) and len(counts) > 1
        return is_covered & (is_prefix or bool(share >= _MIN_REPEATED_SHARE))

    def _hash_rows(self, frame: pd.DataFrame, *arrays: Floats | Ints) -> np.ndarray:
        """Return a 64-bit hash of each row's series and of its value in each array."""
        keys = _hash_array(np.array(format_series_names(frame, self.series_columns), object))
        for values in arrays:
            keys = _hash_array(keys + _hash_array(values + 0.0))
        return np.asarray(keys)

    def format_start(self, period: int) -> str:
        start = convert_to_dates(self.frequency.to_starts(np.array([period])))[0]
        return format_cell(pd.Timestamp(start))


def sum_transactions(
    options: Options, rows: Rows, y: Any
) -> tuple[Options, pd.DataFrame, Floats, TransactionLog]:
    """Return the options with resolved columns, the parsed rows, their totals and the log.

    A column is retained only if it has one value in each series and period.
    """
    frequency, amounts = Frequency.parse(str(options.freq)), as_vector(y, rows, "y")
    table, parse_options = as_frame(rows), ParseOptions(options.decimal, options.dates)
    source = infer_time_source(table, options.time, options.named_columns, parse_options)
    table = source.derive(table) if source else table

    def resolve(column: str | int) -> str:
        return str(table.columns[find_column_index(table.columns.tolist(), column)])

    coverage, named = (
        [*map(resolve, c)] for c in (options.coverage_columns, options.series_columns)
    )
    time = source.name if source else None if options.time is None else resolve(options.time)
    schema, frame = Schema.fit(table, parse_options, [*coverage, *named, *filter(None, [time])])
    if (time := time or find_time(frame)) is None or frame[time].dtype.kind != "M":
        raise EvenbandError(f"freq={options.freq!r} requires a column of dates. Name it with time.")

    times = to_floats(frame[time])
    order = np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]
    used = np.sort(order[slice(*find_plausible_range(times[order]))])
    set_aside = frame.index.delete(used).tolist()
    frame, amounts, times = frame.iloc[used], amounts[used], times[used]
    periods = frequency.to_periods(times)
    series = named
    if options.series is None:
        series = find_label_columns(frame[list(schema.columns)], time, periods)
        grid = infer_grid(times, is_date=True)
        if grid and 2 * len(np.unique(times)) > np.ptp(grid.to_periods(times)):
            series = reduce_key(frame, series, grid.to_periods(times))
    series = list(dict.fromkeys([*series, *coverage]))

    cells = encode_rows(frame, series, periods)
    varying = [
        name
        for name in schema.columns
        if name != time
        and count_combinations(frame, [*{name, get_remainder_name(name)} & {*frame}], cells)
        > cells.max() + 1
    ]
    schema = replace(
        schema,
        columns={name: each for name, each in schema.columns.items() if name not in varying},
        ignored={**schema.ignored, **dict.fromkeys(varying, "it varies within a period")},
    )
    first, last = frequency.find_complete_range(times)
    log = TransactionLog(
        frequency,
        time,
        series,
        frame[list(schema.names)],
        amounts,
        first,
        last,
        float(np.ptp(times)),
    )
    summed, totals = log.sum_periods((periods >= first) & (periods <= last))
    if not len(totals):
        raise EvenbandError(f"freq={options.freq!r}: the rows cover no whole period of {time!r}.")
    lines = _describe_sums(log, periods, varying)
    if set_aside:
        lines.append(f"Set aside rows {format_names(set_aside)}: {time} is missing or mistyped.")
    summed.attrs = {}
    summed = schema.attach(source.attach(summed) if source else summed)
    options = replace(options, time=time, series=series, coverage_by=_join_names(options, coverage))
    return options, summed, totals, replace(log.trim(), summary_lines=lines)


def _join_names(options: Options, names: list[str]) -> Any:
    """Return `coverage_by` with names in place of positions, which summing changes."""
    return names if isinstance(options.coverage_by, list | tuple) else next(iter(names), None)


def _describe_sums(log: TransactionLog, periods: Ints, varying: list[str]) -> list[str]:
    series = f" for each {' and '.join(log.series_columns)}" if log.series_columns else ""
    lines = [
        f"Summed {len(periods):,} rows into {log.last_period - log.first_period + 1:,} "
        f"periods{series}, each dated by its start."
    ]
    if varying:
        lines.append(f"Not used, because they vary within a period: {format_names(varying)}.")
    if count := np.count_nonzero(periods < log.first_period):
        start = log.format_start(log.first_period - 1)
        lines.append(f"Set aside the incomplete first period, from {start} ({count:,} rows).")
    if count := np.count_nonzero(periods > log.last_period):
        lines.append(
            f"Set aside the incomplete last period, from {log.format_start(log.last_period + 1)} "
            f"({count:,} rows), until `update` completes it."
        )
    return lines
