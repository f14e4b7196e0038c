"""Prepares a history for a forecast, and each batch of actuals in the same way."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import FeaturePipeline
from evenband.features.rows import Rows, as_frame, as_vector, take, validate_row_values
from evenband.forecasting.exclusions import find_excluded, parse_ranges
from evenband.forecasting.periods.transactions import TransactionLog
from evenband.forecasting.periods.zeros import ZeroFiller
from evenband.forecasting.regression.schema import to_floats
from evenband.forecasting.series_table import SeriesTable
from evenband.forecasting.structure import TimeStructure, select_time_column
from evenband.io.names import normalize_name
from evenband.models.dataset import Dataset
from evenband.models.options import Options

_BOUND_NAMES = ("lower", "upper", "evenband_lower", "evenband_upper")


@dataclass(frozen=True)
class Preparation:
    """The steps between the user's rows and a forecast's actuals, in their order.

    Attributes
    ----------
    transactions : sums rows into periods, if `freq` is set.
    filler : adds zeros for absent periods.
    excluded_ranges : the start and the exclusive stop of each range whose rows are left out.
    last_excluded_time : the latest time of such a row. A horizon starts after it.
    """

    time_column: str
    transactions: TransactionLog | None = None
    filler: ZeroFiller | None = None
    excluded_ranges: Floats = field(default_factory=lambda: np.empty((0, 2)))
    last_excluded_time: float = -np.inf

    @classmethod
    def fit(
        cls, options: Options, history: Dataset, transactions: TransactionLog | None
    ) -> tuple[Self | None, Dataset]:
        """Return the steps, or None without a time, and the history followed by any zeros."""
        if (time := select_time_column(options, history.frame)) is None:
            return None, history
        ranges = parse_ranges(options.exclude_periods or (), history.frame[time].dtype.kind == "M")
        filler, history = ZeroFiller.fit(options, history, time) or (None, history)
        times = to_floats(history.frame[time])
        last_excluded_time = float(times[find_excluded(ranges, times)].max(initial=-np.inf))
        return cls(time, transactions, filler, ranges, last_excluded_time), history

    def drop_excluded(self, dataset: Dataset) -> Dataset:
        """Return the rows outside `excluded_ranges`."""
        is_excluded = find_excluded(
            self.excluded_ranges, to_floats(dataset.frame[self.time_column])
        )
        return dataset.take(np.flatnonzero(~is_excluded)) if is_excluded.any() else dataset

    def describe(self, options: Options, structure: TimeStructure) -> list[str]:
        """Return the summary lines on the frequency and on each step."""
        lines = list(self.transactions.summary_lines) if self.transactions else []
        if (calendar := structure.calendar) is None:
            lines.append("Frequency: none, because times are irregular or repeated.")
        else:
            lines.append(f"Frequency: {calendar.name}.")
        if zero_count := structure.zero_count:
            lines.append(
                f"{zero_count:,} absent periods are assumed to be zero. If they are unknown, set "
                "absent_periods to missing."
            )
        elif calendar is not None and structure.absent_count:
            lines.append(
                f"{structure.absent_count:,} absent periods are assumed to be missing. If their "
                "target was 0, set absent_periods to zero."
            )
        if options.holidays:
            lines.append(f"Holidays: {options.holidays}.")
        if bounds := [f"{first} to {last}" for first, last in options.exclude_periods or ()]:
            lines.append(f"Excluded {structure.excluded_count:,} rows: {', '.join(bounds)}.")
        return lines

    def prepare_batch(
        self, pipeline: FeaturePipeline, table: SeriesTable | None, rows: Rows, actuals: Any
    ) -> tuple[Self, Rows, Any]:
        """Return the steps after a batch of unparsed rows, and its prepared rows and actuals."""
        if not (self.transactions or self.filler or len(self.excluded_ranges)):
            return self, rows, actuals
        actuals = validate_row_values(actuals, rows, "y")
        y, is_given = np.full(len(actuals), np.nan), pd.notna(actuals)
        if not is_given.any():
            return self, rows, actuals
        y[is_given] = as_vector(actuals[is_given], take(rows, is_given), "y")
        frame, cells, result = pipeline.parse_frame(rows), as_frame(rows), self
        # `update` judges each actual against the bounds that were issued for it.
        bounds = [n for n in cells.columns if normalize_name(n) in _BOUND_NAMES and n not in frame]
        frame = frame.assign(**{name: cells[name].array for name in bounds})
        last_time = pd.Series(to_floats(frame[self.time_column])[is_given]).max()

        if self.transactions is not None:
            log, frame, y = self.transactions.insert(frame[is_given], y[is_given], bool(bounds))
            last_time = log.frequency.to_starts(np.array([log.last_period]))[0]
            result, rows = replace(self, transactions=log), frame
        if self.filler is not None and table is not None:
            zeros = self.filler.fill_batch(frame.drop(columns=bounds), table, last_time)
            if zeros is not None:
                frame = pd.concat([frame.set_axis(frame.index.to_flat_index()), zeros])
                rows, y = frame, np.r_[y, np.zeros(len(zeros))]
        if rows is frame:
            rows = ParseOptions.from_frame(cells).attach(frame)
        times = to_floats(frame[self.time_column])
        is_excluded = find_excluded(self.excluded_ranges, times) & ~np.isnan(y)
        y[is_excluded] = np.nan
        last_excluded_time = float(times[is_excluded].max(initial=self.last_excluded_time))
        return replace(result, last_excluded_time=last_excluded_time), rows, y
