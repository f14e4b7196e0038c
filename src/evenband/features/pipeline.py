"""The feature pipeline: transforms the user's rows into a method's feature matrix."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.features import dates, numbers
from evenband.features.dtypes import build_templates, redact_template, restore
from evenband.features.encoding import Encoder
from evenband.features.frames import list_column_names
from evenband.features.labels import parse_labels
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import Kind
from evenband.features.redaction import Redactor, mask_cells
from evenband.features.rows import Rows, as_frame, as_vector
from evenband.features.schema import Schema, get_remainder_name
from evenband.features.time_source import TimeSource
from evenband.features.weights import make_weight_parameters
from evenband.io.cells import normalize_cell
from evenband.io.names import find_column_indices

_QUICK_PROBE_ROWS = 50
_KINDS: dict[str, Kind] = {"f": "number", "i": "number", "u": "number", "b": "boolean", "M": "date"}
_DTYPES = {"f": "float64", "i": "int64", "u": "uint64", "b": "bool", "M": "datetime64[us]"}


@dataclass(frozen=True)
class FeaturePipeline:
    """The user's `preprocessor`, then our `encoder`, then the user's `estimator`.

    Any of the three may be None. `column_labels` are the names of the columns given to `fit`, or
    None for an array, and `dtype_kinds` are their NumPy kind letters. The estimator gets the
    encoded features, with `fill_values` for the missing ones. Without `fill_values` it gets the
    rows, and so does a preprocessor, in the dtypes that `templates` keeps from `fit`.

    `common_labels` may be stored in clear text, and `unused_columns` not at all. Each is None until
    the model has been redacted. A `time_source` derives a column of dates before any other step.
    """

    column_labels: tuple[str | int, ...] | None
    dtype_kinds: str
    schema: Schema | None = None
    preprocessor: Any = None
    encoder: Encoder | None = None
    estimator: Any = None
    fill_values: Floats | None = None
    templates: Mapping[str, pd.Series] | None = field(default_factory=dict)
    common_labels: list[str] | None = None
    unused_columns: list[str] | None = None
    time_source: TimeSource | None = None

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """Return the inputs that pass these columns on as they are."""
        if not isinstance(rows, pd.DataFrame):
            return cls(None, rows.dtype.kind * rows.shape[1])
        labels = tuple(rows.columns.tolist())
        if len(set(labels)) < len(labels):
            find_column_indices(labels, labels)
        types = "".join(dtype.kind for dtype in rows.dtypes.to_numpy())
        return cls(labels if all(isinstance(each, str | int) for each in labels) else None, types)

    @classmethod
    def infer(
        cls,
        rows: Rows,
        *,
        estimator: Any = None,
        preprocessor: Any = None,
        encode: bool = True,
        keep: Sequence[str | int] = (),
        parse_options: ParseOptions | None = None,
    ) -> Self:
        """Decide which columns are used and what each holds. It needs no target, and fits nothing.

        The columns in `keep` are always used. Without `encode`, only the estimator needs features.
        """
        inputs = replace(cls.from_rows(rows), estimator=estimator, preprocessor=preprocessor)
        if inputs.has_custom_parser and (inputs.column_labels or set(inputs.dtype_kinds) != {"f"}):
            inputs = replace(inputs, templates=build_templates(as_frame(rows), inputs._input_names))
        if preprocessor is not None or (inputs.has_custom_parser and not encode):
            return inputs
        frame = as_frame(rows).set_axis(inputs._input_names, axis=1)
        schema, _ = Schema.fit(
            frame, parse_options, [inputs.get_column_name(each) for each in keep]
        )
        if not schema.columns and inputs.has_custom_parser:
            schema = Schema.infer(frame, parse_options)
        schema.require_columns()
        if not set(inputs._input_names) <= {*schema.columns, *schema.ignored}:
            # These are a file's typed rows, whose remainders were never columns of the file.
            labels = tuple(schema.columns)
            inputs = replace(inputs, column_labels=labels, dtype_kinds="O" * len(labels))
        return replace(inputs, schema=schema)

    def fit(
        self,
        rows: Rows,
        y: Floats,
        groups: Ints | None,
        folds: Ints,
        seed: int,
        encode: bool = True,
        weights: Floats | None = None,
    ) -> tuple[Self, Floats | None]:
        """Fit each step on these training rows, and return their features if `encode` asks.

        No row's features have seen its own target: the estimator predicts each of `folds` from the
        others. `weights` are passed to the estimator.
        """
        from sklearn.base import clone
        from sklearn.frozen import FrozenEstimator

        encoder_input = self.select_columns(rows)
        inputs, rows, x = self, self._prepare_custom_input(encoder_input), None
        if self.preprocessor is not None:
            inputs = replace(inputs, preprocessor=clone(self.preprocessor))
            # Target encoders cross-fit only in `fit_transform`, which a frozen step does not have.
            if isinstance(self.preprocessor, FrozenEstimator):
                rows = _to_dense(inputs.preprocessor.transform(rows))
            else:
                rows = _to_dense(inputs.preprocessor.fit_transform(rows, y))
        raw = accepts_raw_rows(self.estimator)
        if encode or not raw:
            frame = as_frame(encoder_input if self.preprocessor is None else rows)
            encoder, x = Encoder.fit(self.schema or Schema.infer(frame), frame, y, groups, seed)
            inputs = replace(inputs, encoder=encoder)
        if self.estimator is None:
            return inputs, x

        fill = None if raw or x is None else np.ma.masked_invalid(x).mean(axis=0).filled(0)
        inputs = replace(inputs, estimator=clone(self.estimator), fill_values=fill)
        rows = inputs._prepare_estimator_input(rows, x)
        parameters = make_weight_parameters(self.estimator, weights)
        inputs.estimator.fit(rows, y, **parameters)
        if not encode or x is None:
            return inputs, None
        if isinstance(self.estimator, FrozenEstimator):
            predictions = self.estimator.predict(rows)
        else:
            from sklearn.model_selection import PredefinedSplit, cross_val_predict

            split = PredefinedSplit(folds)
            predictions = cross_val_predict(
                clone(self.estimator), rows, y, cv=split, params=parameters
            )
        predictions = as_vector(predictions, rows, "The estimator's prediction")
        return inputs, np.column_stack([x, predictions])

    @property
    def names(self) -> list[str]:
        """The names of the columns that a table must have."""
        return (
            self._input_names
            if self.schema is None or self.has_custom_parser
            else list(self.schema.columns)
        )

    @property
    def file_names(self) -> list[str]:
        """The columns that a file or a request must have: `names`, before a time is derived."""
        return self.time_source.list_input_names(self.names) if self.time_source else self.names

    @property
    def parse_options(self) -> ParseOptions:
        """The parse options of the training table."""
        return ParseOptions() if self.schema is None else self.schema.parse_options

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """What each typed column holds. A column's remainders, as in 10+, are one of their own."""
        if self.schema is not None:
            return dict(zip(self.schema.names, self.schema.kinds, strict=True))
        pairs = zip(self._input_names, self.dtype_kinds, strict=True)
        return {name: _KINDS.get(dtype_kind, "category") for name, dtype_kind in pairs}

    @property
    def feature_indices(self) -> dict[str, list[int]]:
        """The feature indices of each column. It is empty if a preprocessor mixes them."""
        return (
            {}
            if self.encoder is None or self.preprocessor is not None
            else self.encoder.feature_indices
        )

    @cached_property
    def _input_names(self) -> list[str]:
        """The names of all the columns given to `fit`."""
        return [*map(str, self.column_labels or (f"x{i}" for i in range(len(self.dtype_kinds))))]

    @cached_property
    def has_custom_parser(self) -> bool:
        """Whether the user's preprocessor or estimator takes raw rows, not encoded features."""
        return self.preprocessor is not None or accepts_raw_rows(self.estimator)

    @cached_property
    def _reparsed_columns(self) -> list[str]:
        """The columns that the user's own step takes as text, and we read as numbers or dates."""
        if self.schema is None or not self.has_custom_parser:
            return []
        texts = [
            name
            for name, dtype_kind in zip(self._input_names, self.dtype_kinds, strict=True)
            if dtype_kind == "O"
        ]
        return [name for name in texts if self.kinds.get(name, "text") not in ("category", "text")]

    @cached_property
    def _parsed_names(self) -> list[str]:
        """The parsed columns: `names`, any remainders, then the raw text of reparsed ones."""
        names = set(self.names)
        remainders = [name for name in self.kinds if name not in names]
        return [*self.names, *remainders, *map(_get_raw_name, self._reparsed_columns)]

    def sum_by_column(self, values: Floats) -> pd.DataFrame:
        """Return values with a column for each of `typed`, summed into one for each of `names`."""
        sources = {get_remainder_name(name): name for name in self.names}
        sources |= {_get_raw_name(name): name for name in self._reparsed_columns}
        summed = pd.DataFrame(values[:, : len(self.names)], columns=self.names, copy=True)
        for i in range(len(self.names), len(self._parsed_names)):
            summed[sources[self._parsed_names[i]]] += values[:, i]
        return summed

    def get_column_name(self, column: str | int) -> str:
        """Return the name of a column that was given to `fit`, from its label or its position."""
        return self._input_names[find_column_index(self._input_names, column)]

    def select_columns(self, rows: Rows) -> Rows:
        """Return our columns in their order. A DataFrame's are found by name."""
        if self.time_source is not None:
            rows = self.time_source.derive(rows)
        if isinstance(rows, pd.DataFrame):
            present = list_column_names(rows)
            if present in (self.names, self._parsed_names):
                return rows
            if self.column_labels is not None:
                # A typed frame keeps the columns that `typed` added.
                added = [name for name in self._parsed_names[len(self.names) :] if name in present]
                requested = [*self.names, *added]
                return rows.iloc[:, find_column_indices(requested, present)].set_axis(
                    requested, axis=1
                )
        if rows.shape[1] != len(self.dtype_kinds):
            raise EvenbandError(
                f"X has {rows.shape[1]} features, but IntervalRegressor is expecting "
                f"{len(self.dtype_kinds)} features as input."
            )
        if self.column_labels is None and len(self.names) == len(self.dtype_kinds):
            return np.asarray(rows)
        return as_frame(rows).set_axis(self._input_names, axis=1)[self.names]

    def parse_frame(self, rows: Rows, parse_options: ParseOptions | None = None) -> pd.DataFrame:
        """Return our columns, each as the kind that it had in `fit`.

        `parse_options` are those of a file or a request. Parsing the result again is a no-op.
        """
        if not self.has_custom_parser and self.schema is not None:
            # The schema finds its columns by name, so selecting them first would only copy them.
            is_named = isinstance(rows, pd.DataFrame) and self.column_labels is not None
            if not is_named or self.time_source is not None:
                rows = self.select_columns(rows)
            return self.schema.parse_frame(as_frame(rows), parse_options)
        frame = as_frame(self.select_columns(rows))
        if frame.shape[1] > len(self.names):
            return frame
        restored = self._restore_dtypes(frame, parse_options)
        if self.schema is None or not self._reparsed_columns:
            return restored
        read = self.schema.parse_frame(frame, parse_options)
        changed = {name: read[name] for name in self.kinds if name not in self.names}
        for name in self._reparsed_columns:
            changed |= {name: read[name], _get_raw_name(name): restored[name]}
        return restored.assign(**changed)[self._parsed_names]

    def transform(self, rows: Rows, repair: Callable[[Floats], Floats] | None = None) -> Floats:
        """Return the encoded features, and then the estimator's prediction if there is one.

        `repair` may change the encoded features, before the estimator sees them.
        """
        rows, encoder_input = self._preprocess(rows)
        x = None if self.encoder is None else self.encoder.encode(as_frame(encoder_input))
        if x is not None and repair is not None:
            x = repair(x)
        if self.estimator is None:
            assert x is not None
            return x
        predictions = self.estimator.predict(self._prepare_estimator_input(rows, x))
        predictions = as_vector(predictions, rows, "The estimator's prediction")
        return predictions[:, None] if x is None else np.column_stack([x, predictions])

    def _preprocess(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the input of an estimator that takes raw rows, and the input of the encoder."""
        selected = self.select_columns(rows)
        rows = self._prepare_custom_input(selected)
        if self.preprocessor is None:
            return rows, selected
        rows = _to_dense(self.preprocessor.transform(rows))
        return rows, rows

    def register_aliases(self, frame: pd.DataFrame, redacted: pd.DataFrame) -> Self:
        """Return a pipeline that gives the `redacted` rows the text features of `frame`'s rows."""
        if self.encoder is None or "text" not in self.encoder.schema.kinds:
            return self
        tables = (as_frame(self._preprocess(rows)[1]) for rows in (frame, redacted))
        return replace(self, encoder=self.encoder.register_aliases(*tables))

    def find_unused_columns(self, frame: pd.DataFrame, candidates: Sequence[str]) -> list[str]:
        """Return the candidates that change no feature of these rows when masked or permuted."""
        encoded = {} if self.schema is None else self.schema.columns
        candidates = [name for name in candidates if name not in encoded]
        if not self.has_custom_parser or not candidates or self._passes_every_column:
            return []
        # A few rows show that most columns are used.
        for rows in (frame.iloc[:: len(frame) // _QUICK_PROBE_ROWS + 1], frame):
            expected = self.transform(rows) if candidates else None
            candidates = [
                name
                for name in candidates
                if all(
                    _are_equal(self._try_features(rows, name, cells), expected)
                    for cells in (rows[name].array[::-1], mask_cells(rows[name]))
                )
            ]
        return candidates

    def redact(self, redactor: Redactor, frame: pd.DataFrame) -> Self:
        """Return a copy without unused columns' labels, and with rare labels as digests."""
        encoder = self.encoder
        if encoder is not None:
            # Only a column with a constant remainder, such as a unit, needs its count.
            columns = encoder.schema.columns.items()
            names = [name for name, column in columns if column.remainder != numbers.BARE]
            counts = {name: int(frame[name].count()) for name in names if name in frame}
            encoder = encoder.redact(redactor, counts)
        templates = self.templates and {
            name: redact_template(name, template, redactor)
            for name, template in self.templates.items()
        }
        schema = encoder.schema if encoder and self.schema else self.schema
        return replace(self, schema=schema, encoder=encoder, templates=templates)

    def redact_frame(self, redactor: Redactor, frame: pd.DataFrame) -> pd.DataFrame:
        """Return parsed rows as they may be stored, in a form that the user's own step accepts."""
        result, expected = frame.copy(), None
        result.attrs = {}
        for name in frame.columns:
            cells = frame[name]
            redacted = redactor.redact_cells(name, cells)
            if (
                self.has_custom_parser
                and name not in redactor.unused_columns
                and redacted is not cells
            ):
                expected = self.transform(frame) if expected is None else expected
                if not _are_equal(self._try_features(frame, name, redacted), expected):
                    # The step parses this text. Numbers and dates in it are values, not labels.
                    is_retained = (cells.astype(object) == redacted.astype(object)) | cells.isna()
                    is_retained |= cells.astype(object).map(_is_number_or_date)
                    redacted = cells.astype(object).where(is_retained, redacted.astype(object))
                    redacted = redacted.astype(
                        "category" if cells.dtype == "category" else cells.dtype
                    )
                    if self._try_features(frame, name, redacted) is None:
                        redacted = cells.where(is_retained, cells.mode().iloc[0])
                        if redacted.dtype == "category":
                            redacted = redacted.cat.remove_unused_categories()
            result[name] = redacted
        return result

    @property
    def _passes_every_column(self) -> bool:
        """Whether a frozen model takes all of a numeric table, with no step to select from it."""
        from sklearn.pipeline import Pipeline

        parts = _iter_components(getattr(self.estimator, "estimator", None))
        return (
            self.preprocessor is None
            and set(self.dtype_kinds) <= set("fiub")
            and getattr(self.estimator, "n_features_in_", None) == len(self.dtype_kinds)
            and not any(
                isinstance(part, Pipeline) for part in (*parts, *_iter_components(self.estimator))
            )
        )

    def _try_features(self, frame: pd.DataFrame, name: str, cells: Any) -> Floats | None:
        """Return the features with column `name` replaced, or None if the user's step raises."""
        frame = frame.copy(deep=False)
        frame[name] = cells
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.transform(frame)
        except Exception:
            return None

    def describe_columns(self) -> pd.DataFrame:
        """Return each column's `kind`, and a `note` on how it was read or why it is not used."""
        rows: dict[str, Any] = {name: (self.kinds.get(name), "") for name in self._input_names}
        if self.schema is not None:
            rows |= {name: (each.kind, each.example) for name, each in self.schema.columns.items()}
            rows |= {name: ("not used", reason) for name, reason in self.schema.ignored.items()}
        if self.time_source is not None:
            rows[self.time_source.name] = ("date", self.time_source.describe())
        rows |= dict.fromkeys(self.unused_columns or (), ("not used", "your estimator ignores it"))
        return pd.DataFrame(rows.values(), pd.Index(rows, name="column"), ["kind", "note"])

    def _restore_dtypes(
        self, frame: pd.DataFrame, parse_options: ParseOptions | None
    ) -> pd.DataFrame:
        if self.templates is not None:
            return restore(frame, self.templates, parse_options)
        if ParseOptions.from_frame(frame, parse_options).source_format == "python":
            return frame
        pairs = zip(self._input_names, self.dtype_kinds, strict=True)
        inferred = {
            name: pd.Series(dtype=_DTYPES.get(dtype_kind, "str")) for name, dtype_kind in pairs
        }
        return restore(frame, inferred, parse_options)

    def _prepare_custom_input(self, rows: Rows) -> Rows:
        """Return arranged rows as the user's own step had them in `fit`."""
        if not self.has_custom_parser or not isinstance(rows, pd.DataFrame):
            return rows
        if rows.shape[1] > len(self.names):
            texts = {name: rows[_get_raw_name(name)] for name in self._reparsed_columns}
            rows = rows.assign(**texts)[self.names]
        if self.column_labels is None:
            return rows.to_numpy()
        rows = self._restore_dtypes(rows, None)
        if [*self.column_labels] != self.names:
            rows = rows.set_axis([*self.column_labels], axis=1)
        return self.time_source.drop_added_columns(rows) if self.time_source else rows

    def _prepare_estimator_input(self, rows: Rows, x: Floats | None) -> Rows:
        if x is not None and self.fill_values is not None:
            return np.where(np.isnan(x), self.fill_values, x)
        # A frozen model need not know the column that `coverage_by` names.
        known = getattr(self.estimator, "feature_names_in_", None)
        if isinstance(rows, pd.DataFrame) and known is not None:
            present = rows.columns.tolist()
            if (known := list(known)) != present and set(known) <= set(present):
                return rows[known]
        return rows


def _are_equal(actual: Floats | None, expected: Floats | None) -> bool:
    """Compare features up to the rounding of a sum whose order varies between threads."""
    if actual is None or expected is None:
        return False
    return bool(np.allclose(actual, expected, rtol=1e-12, atol=0, equal_nan=True))


def _is_number_or_date(cell: Any) -> bool:
    text = normalize_cell(cell)
    return numbers.parse_number(text)[1] == numbers.BARE or dates.parse_any_order(text) is not None


def _get_raw_name(name: str) -> str:
    return f"{name} (as given)"


def get_column(rows: Rows, name: str | int) -> "pd.Series[Any]":
    """Return a column by its label, or an array's by its position."""
    frame = as_frame(rows)
    return frame.iloc[:, find_column_index(frame.columns.tolist(), name)]


def find_column_index(names: Sequence[Hashable], column: str | int) -> int:
    """Return the index of `column` in `names`. An integer that is not a name is an index."""
    if isinstance(column, str) or str(column) in map(str, names):
        return find_column_indices([column], names)[0]
    if not 0 <= column < len(names):
        raise EvenbandError(f"There is no column {column}: X has {len(names)} columns.")
    return column


def group_row_indices(column: "pd.Series[Any]") -> dict[str, Ints]:
    """Return the row indices of each label. Missing cells have the empty label."""
    labels = parse_labels(column)
    order = np.argsort(labels.codes, kind="stable")
    codes, starts = np.unique(labels.codes[order], return_index=True)
    names = [*labels.categories.tolist(), ""]
    return {
        names[code]: rows for code, rows in zip(codes, np.split(order, starts[1:]), strict=True)
    }


def has_frozen(estimator: Any) -> bool:
    """Return whether the estimator, or any part of it, is already fitted and frozen."""
    from sklearn.frozen import FrozenEstimator

    return any(isinstance(part, FrozenEstimator) for part in _iter_components(estimator))


def accepts_raw_rows(estimator: Any) -> bool:
    """Return whether it expects the rows as the user has them, as a pipeline does."""
    # A model without an estimator predicts without importing scikit-learn.
    if estimator is None:
        return False
    from sklearn.pipeline import Pipeline

    return has_frozen(estimator) or any(
        isinstance(part, Pipeline) for part in _iter_components(estimator)
    )


def _iter_components(estimator: Any) -> Iterator[Any]:
    yield estimator
    if hasattr(estimator, "get_params"):
        yield from estimator.get_params(deep=True).values()


def _to_dense(rows: Any) -> Rows:
    return rows.toarray() if hasattr(rows, "toarray") else rows
