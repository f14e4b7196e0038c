"""Derives one column of dates from a table's own form of time, and writes dates back in it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import ColumnParser
from evenband.features.rows import Rows, as_frame
from evenband.features.time_formats import TimeFormat, assemble_times, split_times
from evenband.io.cells import raise_cell_error
from evenband.io.names import find_column_indices, normalize_name


@dataclass(frozen=True)
class TimeSource:
    """Where a table has its time, if that is not a plain column of dates.

    Attributes
    ----------
    name : the derived column. A period's time is its start.
    table_columns : the labels of the columns given to `fit`.
    formats : the format of each column that holds the time, or a field of it, from coarse to
        fine. It is empty if an index level holds plain dates.
    index_levels : the column name and the original name of each index level that becomes a column.
    retained_columns : the columns of `formats` that stay beside the derived column.
    is_appended : whether new columns follow the table's own, whose positions then do not change.
    has_iso_weeks : whether weeks are those of ISO 8601. Others are numbered from 1 January.
    """

    name: str
    table_columns: list[str | int]
    formats: Mapping[str, TimeFormat] = field(default_factory=dict)
    index_levels: Mapping[str, str | None] = field(default_factory=dict)
    retained_columns: list[str] = field(default_factory=list)
    is_appended: bool = False
    has_iso_weeks: bool = True

    @property
    def unit(self) -> str:
        """The finest field of the time, such as "month"."""
        return [*self.formats.values()][-1].unit if self.formats else "time"

    def attach(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a file's derived rows, marked so that `fit` keeps this source for them."""
        frame.attrs[type(self).__name__] = self
        return frame

    def __deepcopy__(self, _: Any) -> Self:
        """Return self: it is immutable, and pandas deep-copies `attrs` in every operation."""
        return self

    def list_input_names(self, names: Sequence[str]) -> list[str]:
        """Return the columns that a file must have, for `derive` to give the columns `names`."""
        sources = {self.name: list(self.formats) or [self.name]}
        return list(dict.fromkeys(each for name in names for each in sources.get(name, [name])))

    def derive(self, rows: Rows) -> pd.DataFrame:
        """Return the rows with the column `name`, on the same index. It is idempotent."""
        frame = self.expose_index(rows)
        if not self.formats or (self.name in frame and frame[self.name].dtype.kind == "M"):
            return frame
        indices = find_column_indices(list(self.formats), frame.columns.tolist())
        times = self.compute_times([frame.iloc[:, index] for index in indices])
        removed = [
            index
            for name, index in zip(self.formats, indices, strict=True)
            if name not in self.retained_columns
        ]
        frame = frame.drop(columns=frame.columns[removed])
        frame = frame.drop(columns=self.name, errors="ignore")
        frame.insert(frame.shape[1] if self.is_appended else min(indices), self.name, times)
        return frame

    def compute_times(self, columns: Sequence["pd.Series[Any]"]) -> np.ndarray:
        """Return the times in the columns of `formats`, with NaT where a cell is missing."""
        fields: dict[str, Any] = {}
        is_unread = np.zeros(len(columns[0]), bool)
        for time_format, cells in zip(self.formats.values(), columns, strict=True):
            values, is_mismatch = time_format.parse(cells)
            if is_mismatch.any() and len(columns) > 1:
                raise_cell_error(cells, is_mismatch, f"is not a valid {time_format.fields[0]}.")
            fields, is_unread = fields | values, is_unread | is_mismatch
        times, is_invalid = assemble_times(fields, self.has_iso_weeks)
        if is_invalid.any():
            message = f"does not give a valid date in {self.name!r}. Correct it."
            raise_cell_error(columns[-1], is_invalid, message)
        if is_unread.any():
            # A later table may write the same times as plain dates.
            parser = ColumnParser("date", requires_naive=True)
            times[is_unread] = parser.parse(columns[0][is_unread], ParseOptions())[0]
        return times

    def expose_index(self, rows: Rows) -> pd.DataFrame:
        """Return the rows with a column for each of `index_levels` that is not yet a column."""
        frame = as_frame(rows)
        if frame is not rows and frame.shape[1] == len(self.table_columns):
            frame = frame.set_axis(self.table_columns, axis=1)
        present = set(map(normalize_name, frame.columns)) if self.index_levels else set()
        for position, name in enumerate(self.index_levels):
            is_replaced = name in self.formats and name != self.name and self.name in frame
            if normalize_name(name) in present or is_replaced:
                continue
            if (level := self._find_level(frame.index, name)) is not None:
                values = frame.index.get_level_values(level).array
                frame = frame.copy(deep=False)
                column_count = frame.shape[1]
                index = column_count if self.is_appended else min(position, column_count)
                frame.insert(index, name, values)
        return frame

    def restore(self, frame: pd.DataFrame, with_index: bool = True) -> pd.DataFrame:
        """Return rows that have the column `name` with their time in the table's own form.

        With `with_index`, the columns that were index levels in `fit` become the index again.
        """
        if self.formats:
            fields = split_times(frame[self.name], self.has_iso_weeks, self.unit == "week")
            frame = frame.drop(columns=[*{*self.formats} - {self.name}], errors="ignore")
            position = frame.columns.tolist().index(self.name)
            frame = frame.drop(columns=self.name)
            for name, time_format in reversed(list(self.formats.items())):
                frame.insert(position, name, time_format.format(fields))
        levels = [name for name in self.index_levels if name in frame]
        if with_index and levels:
            frame = frame.set_index(levels)
            frame.index.names = [self.index_levels[name] for name in levels]
        return frame

    def drop_added_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return derived rows without the columns that `fit` was not given."""
        added = {self.name, *self.index_levels} - set(self.table_columns)
        return frame.drop(columns=[name for name in frame.columns if name in added])

    def describe(self) -> str:
        """Return a note on where the time comes from."""
        if not self.formats:
            return "the time is read from the index"
        return f"the time is the {self.unit.replace('_', ' ')} in {' and '.join(self.formats)}"

    def _find_level(self, index: pd.Index, name: str) -> int | None:
        """Return the position in `index` of the level that becomes the column `name`, if any."""
        names: list[Hashable] = list(index.names)
        if name in names:
            return names.index(name)
        if len(names) == len(self.index_levels):
            position = list(self.index_levels).index(name)
            # An unnamed index of numbers counts rows.
            if index.nlevels > 1 or not len(index) or index.dtype.kind not in "iuf":
                return position
        if name != self.name and name not in self.formats:
            return None
        raise EvenbandError(
            f"The model was fitted with {name!r} in the index of X, but these rows have no such "
            "index level or column. Add either one, or fit with time=False to ignore the index."
        )
