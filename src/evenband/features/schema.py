"""Which of a table's columns a model uses, and as what. It is decided once, in `Schema.fit`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.errors import EvenbandError
from evenband.features import inference
from evenband.features.frames import build_frame, list_column_arrays, list_column_names
from evenband.features.numbers import BARE
from evenband.features.parse_options import ParseOptions, detect_decimal_mark
from evenband.features.parsing import ColumnParser, Kind, require_finite
from evenband.features.redaction import MIN_LABEL_COUNT, Redactor
from evenband.io.names import find_column_indices


@dataclass(frozen=True)
class Schema:
    """The columns that a model reads.

    Attributes
    ----------
    columns : how each is read, by name.
    parse_options : that of the table that it was fitted on.
    ignored : why each of the table's other columns is not used.
    """

    columns: Mapping[str, ColumnParser]
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    ignored: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        parse_options: ParseOptions | None = None,
        keep: Collection[str] = (),
        select: bool = True,
    ) -> tuple[Self, pd.DataFrame]:
        """Return the schema of a table, and the table as `read` gives it.

        With `select`, identifiers and empty columns are excluded. Those in `keep` never are:
        they group or order the rows.
        """
        known = frame.attrs.get(cls.__name__)
        if isinstance(known, cls) and known.is_parsed(frame):
            return known, frame.copy(deep=False)
        explicit = ParseOptions.from_frame(frame, parse_options)
        table = {str(name): cells for name, cells in frame.items()}
        if len(table) < frame.shape[1]:
            find_column_indices(frame.columns.tolist(), frame.columns.tolist())
        holds = {name: inference.infer_content_type(cells) for name, cells in table.items()}
        numeric = [] if explicit.decimal else [name for name in table if holds[name] == "number"]
        marks = {detect_decimal_mark(table[name]) for name in numeric}
        orders = {
            name: inference.detect_date_order(table[name])
            for name in table
            if holds[name] == "date"
        }
        detected = ParseOptions(_find_consensus(marks), _find_consensus(orders.values()))
        parse_options = explicit.with_defaults(detected)

        columns, ignored = {}, {}
        typed: dict[str, Any] = {}
        for name, cells in table.items():
            optional = select and name not in keep
            if optional and (reason := inference.get_skip_reason(name, cells, holds[name])):
                ignored[name] = reason
                continue
            column, values, remainders = inference.fit_column(cells, holds[name], parse_options)
            if name in keep and (remainders is not None or column.kind == "text"):
                # Rows are grouped by such a column, so 1A and 1B must stay apart.
                column, values, remainders = inference.fit_column(cells, "category", parse_options)
            if optional and (reason := inference.get_exclusion_reason(name, column, values)):
                ignored[name] = reason
                continue
            columns[name] = column
            typed |= _name_parsed_values(name, cells, values, remainders)
        schema = cls(
            columns, ParseOptions(parse_options.decimal, parse_options.date_order), ignored
        )
        typed = {name: typed[name] for name in schema.names}
        return schema, pd.DataFrame(typed, frame.index, copy=False)

    @classmethod
    def infer(cls, frame: pd.DataFrame, parse_options: ParseOptions | None = None) -> Self:
        """Return the schema that uses every column of a table."""
        return cls.fit(frame, parse_options, select=False)[0]

    @cached_property
    def _kinds_by_name(self) -> dict[str, Kind]:
        kinds: dict[str, Kind] = {name: column.kind for name, column in self.columns.items()}
        for name, column in self.columns.items():
            if column.remainder is None:
                kinds[get_remainder_name(name)] = "category"
        return kinds

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that `read` gives: ours, then the remainders of those where they vary."""
        return tuple(self._kinds_by_name)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        """What each of `names` holds."""
        return tuple(self._kinds_by_name.values())

    def redact(self, redactor: Redactor, value_counts: Mapping[str, int]) -> Self:
        """Return the schema without the text of rare labels, in `labels` or in any `example`.

        `value_counts` has the number of non-missing cells in each column, where that is known.
        """
        columns = {}
        for name, column in self.columns.items():
            redact_label = partial(redactor.redact_label, name)
            column = replace(column, labels=column.labels.redact(redact_label))
            if column.remainder is None:
                if not any(column.example.endswith(repr(label)) for label in redactor.clear_labels):
                    column = replace(column, example="text with or without a value is a label")
            elif column.remainder != BARE and value_counts.get(name, np.inf) < MIN_LABEL_COUNT:
                column = replace(column, remainder=redact_label(column.remainder), example="")
            columns[name] = column
        return replace(self, columns=columns)

    def require_columns(self) -> None:
        """Raise an error if no column is used."""
        if not self.columns:
            details = "".join(
                f" {name!r}: {reason}." for name, reason in [*self.ignored.items()][:5]
            )
            raise EvenbandError(f"The table has no column to predict from.{details}")

    def is_parsed(self, frame: pd.DataFrame) -> bool:
        """Return whether a frame has just the columns that `read` gives."""
        return tuple(list_column_names(frame)) == self.names

    def attach(self, typed: pd.DataFrame) -> pd.DataFrame:
        """Return a file's typed rows, marked so that `fit` keeps this schema for them."""
        typed.attrs[type(self).__name__] = self
        return typed

    def __deepcopy__(self, _: Any) -> Self:
        """Return self: it is immutable, and pandas deep-copies `attrs` in every operation."""
        return self

    def parse_frame(
        self, frame: pd.DataFrame, parse_options: ParseOptions | None = None
    ) -> pd.DataFrame:
        """Return our columns of a table, each as its kind. Reading the result changes nothing."""
        if (x := self.to_matrix(frame)) is not None:
            return pd.DataFrame(x, frame.index, frame.columns, copy=False)
        return build_frame(self.parse_columns(frame, parse_options), frame.index, self._header)

    @cached_property
    def _header(self) -> pd.Index:
        return pd.Index(self.names)

    def parse_columns(
        self, frame: pd.DataFrame, parse_options: ParseOptions | None = None
    ) -> list[Any]:
        """Return the values of each of `names`."""
        parse_options = ParseOptions.from_frame(frame, parse_options)
        arrays = list_column_arrays(frame)
        indices = find_column_indices(list(self.columns), list_column_names(frame))
        typed: dict[str, Any] = {}
        for (name, column), index in zip(self.columns.items(), indices, strict=True):
            if (values := column.read_array(arrays[index])) is not None:
                typed[name] = values
                continue
            cells = frame.iloc[:, index]
            values, remainders = column.read(cells, parse_options)
            if remainders is not None and get_remainder_name(name) in frame.columns:
                # The frame is already typed.
                remainders = pd.Categorical(frame[get_remainder_name(name)])
            typed |= _name_parsed_values(name, cells, values, remainders)
        return [typed[name] for name in self.names]

    def to_matrix(self, frame: pd.DataFrame) -> Floats | None:
        """Return the frame in one step, if it has just our columns and they hold plain numbers."""
        is_numeric = all(column.content_type == "number" for column in self.columns.values())
        if not is_numeric or not self.is_parsed(frame):
            return None
        x = frame.to_numpy()
        if x.dtype.kind not in "fiu" or np.isinf(x).any():
            return None
        return np.ascontiguousarray(x, np.float64)


def get_remainder_name(name: str) -> str:
    """Return the name of the typed column that holds a column's remainders."""
    return f"{name} (text)"


def _name_parsed_values(name: str, cells: Any, values: Any, remainders: Any) -> dict[str, Any]:
    if values.dtype == np.float64:
        require_finite(cells, values)
    return (
        {name: values}
        if remainders is None
        else {name: values, get_remainder_name(name): remainders}
    )


def _find_consensus(values: Collection[Any]) -> Any:
    distinct = set(values) - {None}
    return distinct.pop() if len(distinct) == 1 else None
