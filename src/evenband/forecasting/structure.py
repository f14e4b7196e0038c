"""Infers how a table is laid out in time: its time column, its series and their calendar."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.features.pipeline import find_column_index
from evenband.forecasting.calendar import Calendar, Season
from evenband.forecasting.exclusions import find_excluded, parse_ranges
from evenband.forecasting.holiday_effects import Holidays
from evenband.forecasting.pretrained import load_pipeline, resolve_model_name
from evenband.forecasting.regression.schema import (
    EncodedRows,
    TimeSeriesSchema,
    find_series,
    find_time,
    to_floats,
)
from evenband.models.dataset import Dataset
from evenband.models.options import Options

_MIN_ROWS, _MIN_TIMES = 12, 3
# Up to this share of the rows may have a mistyped time at each end of the history.
_MAX_MISTYPED_SHARE = 0.02
# The gap before a mistyped time exceeds these multiples of the median and of the longest other gap.
_MISTYPED_STEP_RATIOS = 10, 3


@dataclass(frozen=True)
class TimeStructure:
    """The rows of a history that a forecast is fitted on, in time order.

    Attributes
    ----------
    indices : their indices in the table. `frame`, `targets` and `table` have these rows.
    mistyped_indices : the rows that were left out, because their time is far from all others.
    calendar : None unless the series have one row in each of some regular periods.
    is_regular : whether a time and a series identify a row.
    is_complete : whether each series has almost every period between its first and its last.
    absent_count, zero_count : the periods within a series that have no row, and those that were
        given a row with the target 0.
    excluded_count : the rows that `exclude_periods` left out.
    """

    indices: Ints
    mistyped_indices: Ints
    frame: pd.DataFrame
    targets: Floats
    schema: TimeSeriesSchema
    table: EncodedRows
    calendar: Calendar | None
    is_regular: bool
    is_complete: bool
    absent_count: int = 0
    zero_count: int = 0
    excluded_count: int = 0

    @property
    def has_covariates(self) -> bool:
        """Whether a column other than the time and the series has several values."""
        schema = self.schema
        names = {*schema.numeric_columns, *schema.label_indices} - {*schema.series_columns}
        return any(self.frame[name].nunique() > 1 for name in names)

    @property
    def is_panel(self) -> bool:
        """Whether there are several series on one calendar."""
        series_count = len(self.schema.series_indices)
        return self.calendar is not None and series_count > 1


def infer_structure(options: Options, history: Dataset) -> TimeStructure | None:
    """Return the structure of these rows, or None if they have no time or too few times."""
    frame, groups = history.frame, history.group_ids
    if (time := select_time_column(options, frame)) is None:
        return None
    times = to_floats(frame[time])
    # Rows of one time are ordered by their cells, so that the file's order makes no difference.
    row_hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    order = np.lexsort((row_hashes, times))[: np.count_nonzero(~np.isnan(times))]
    start, stop = find_plausible_range(times[order])
    order, mistyped = order[start:stop], np.sort(np.r_[order[:start], order[stop:]])
    frame, y, times = frame.iloc[order], history.targets[order], times[order]
    if len(y) < _MIN_ROWS or len(np.unique(times)) < _MIN_TIMES:
        reject_short_history(options, time, times)
        return None

    series = [resolve_column(frame, name) for name in options.series_columns]
    if time in series:
        raise EvenbandError(f"series includes {time!r}, but the time column cannot name a series.")
    series = series or find_series(frame, time, None if groups is None else groups[order])
    schema = TimeSeriesSchema.fit(frame, y, time, series)
    table = schema.encode(frame)

    by_series = np.argsort(table.series, kind="stable")
    is_same_series = np.diff(table.series[by_series]) == 0
    steps = np.diff(times[by_series])[is_same_series] / schema.step
    is_regular = bool(
        len(steps) and np.mean(np.abs(steps - 1) < 0.15) >= 0.5 and np.mean(steps == 0) <= 0.005
    )
    calendar = _infer_calendar(schema, times, frame[time].dtype.kind == "M") if is_regular else None
    if calendar is None and options.pretrained:
        raise EvenbandError(
            f"pretrained={options.pretrained!r} requires one row for each series and regular "
            f"period, but the times in {time!r} are irregular or repeated."
        )
    if pretrained := resolve_model_name(options.pretrained):
        # This raises before any training if the model is unavailable.
        load_pipeline(pretrained)
    absent_count, is_date = 0, frame[time].dtype.kind == "M"
    if calendar is not None:
        calendar = replace(calendar, is_summed=options.freq is not None)
        steps = np.diff(calendar.to_periods(times)[by_series])[is_same_series]
        absent_count = int((steps - 1).clip(0).sum())
    if options.holidays is not None:
        if not is_date:
            raise EvenbandError(f"holidays requires dates, but the time {time!r} holds numbers.")
        holidays = Holidays.look_up(options.holidays, times)
        schema = holidays.add_to_schema(schema, calendar)
        calendar, table = calendar and holidays.add_to_calendar(calendar), schema.encode(frame)
    skip_count = np.count_nonzero(np.abs(steps - 1) >= 0.15) - len(mistyped)
    is_complete = is_regular and bool(skip_count <= 0.01 * len(steps))
    structure = TimeStructure(
        order, mistyped, frame, y, schema, table, calendar, is_regular, is_complete, absent_count
    )
    if not options.exclude_periods:
        return structure
    rows = np.flatnonzero(~find_excluded(parse_ranges(options.exclude_periods, is_date), times))
    if len(rows) < _MIN_ROWS:
        raise EvenbandError(
            f"exclude_periods leaves {len(rows)} of {len(y)} rows; a forecast needs {_MIN_ROWS}."
        )
    return replace(
        structure,
        indices=order[rows],
        frame=frame.iloc[rows],
        targets=y[rows],
        table=table.take(rows),
        excluded_count=len(y) - len(rows),
    )


def reject_short_history(options: Options, time: str, times: Floats) -> None:
    """Raise an error if the user asked for a forecast, which these `times` cannot give."""
    if options.time is not None or options.forecast_parameters:
        raise EvenbandError(
            f"The history is too short to backtest: the time column {time!r} has {len(times)} rows "
            f"at {len(np.unique(times))} different times. Add earlier rows, or fit without a time."
        )


def _infer_calendar(schema: TimeSeriesSchema, times: Floats, is_date: bool) -> Calendar | None:
    calendar = Calendar.infer(times, schema.step, is_date)
    if calendar is None or is_date or calendar.seasons:
        return calendar
    lengths = sorted({season.slot_count for season in schema.seasonalities})
    return replace(calendar, seasons=[Season.from_cycle("period", each) for each in lengths])


def find_plausible_range(times: Floats) -> tuple[int, int]:
    """Return the slice of sorted `times` without the few at each end that follow a long gap."""
    if len(times) < _MIN_ROWS:
        return 0, len(times)
    differences, count = np.diff(times), max(int(_MAX_MISTYPED_SHARE * len(times)), 1)
    inner_steps = differences[count:-count]
    if not len(inner_steps := inner_steps[inner_steps > 0]):
        return 0, len(times)
    limit = max(np.multiply(_MISTYPED_STEP_RATIOS, [np.median(inner_steps), inner_steps.max()]))
    # An early row does no harm unless it is very early, as the placeholder 1900-01-01 is.
    early = np.flatnonzero(differences[:count] > max(limit, inner_steps.sum()))
    late = len(differences) - count + np.flatnonzero(differences[-count:] > limit)
    return int(early.max(initial=-1)) + 1, int(late.min(initial=len(differences))) + 1


def resolve_column(frame: pd.DataFrame, name: str | int) -> str:
    """Return the name of a column that the user gave by its name or its position."""
    return frame.columns[find_column_index(frame.columns.tolist(), name)]


def select_time_column(options: Options, frame: pd.DataFrame) -> str | None:
    """Return the column that `time` names, or else the one that is detected."""
    if options.time is False:
        return None
    if options.time is None:
        if (detected := find_time(frame)) is None and options.forecast_parameters:
            name = options.forecast_parameters[0]
            raise EvenbandError(f"{name} needs a time, but no column holds dates. Name the time.")
        return detected
    if frame[name := resolve_column(frame, options.time)].dtype.kind not in "fiuM":
        raise EvenbandError(f"The time column {name!r} must hold dates or numbers.")
    return name
