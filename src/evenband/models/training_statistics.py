"""Training statistics and reference rows, which detect novel rows and calibrate for them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.scores import Scores
from evenband.features.digests import digest_label
from evenband.features.frames import (
    ColumnArray,
    convert_to_floats,
    factorize_array,
    find_missing,
    has_text_dtype,
    list_column_arrays,
    list_column_names,
)
from evenband.features.pipeline import FeaturePipeline
from evenband.features.redaction import Redactor
from evenband.features.words import is_text_column

MAX_REFERENCE_ROWS = 2000
"""The most calibration rows that a model stores, over all of its folds."""
RANGE_TOLERANCE = 0.02
"""A number within this share of the training range, beyond its ends, is still familiar."""
MAX_EXTRAPOLATION = 0.5
"""No trend is followed further than this share of the training range."""

# A model has learned the effect of a missing value or new label once this many training rows show
# one.
_MIN_LEARNABLE_ROWS, _MIN_LEARNABLE_SHARE = 30, 0.05
# In a table too small for that, a new label is ordinary if this many rows have a label of their
# own.
_MIN_OPEN_ROWS, _MIN_OPEN_SHARE = 10, 0.3
# With at most this many missing values in training, imputation discards no learned effect.
_MAX_IMPUTED_MISSING = 2
# A tail may plausibly run this many times as far as its last few rows span.
_TAIL_SPAN_FACTOR, _TAIL_ROWS = 4, 4
_MIN_CODE_COUNT, _MAX_CODE_COLUMNS = 20, 5
_MAX_IMPUTED_FEATURES, _MAX_Z_SCORE = 512, 5.0


class NovelCell(NamedTuple):
    """A kind of unfamiliar cell: a "gap" in a column, or a "new" label or code in it."""

    column: str
    kind: Literal["gap", "new"]


@dataclass(frozen=True)
class MaskedErrors:
    """The reference rows' signed errors with some cells masked.

    Each is over its row's distance to the bound on that side, plus `added_scale`, which is about
    how far masking the cells moves a prediction.
    """

    scores: Scores
    added_scale: float


@dataclass(frozen=True)
class NoveltyCache:
    """A `NoveltyAdjuster`'s ranking of novel cells and its errors by pattern, at one `alpha`."""

    alpha: float
    cells_by_impact: list[tuple[str, str]]
    errors: dict[tuple[tuple[str, str], ...], MaskedErrors | None]


@dataclass(frozen=True)
class ReferenceSample:
    """A sample of the typed calibration rows, for what is estimated after calibration.

    Related rows have `weights`: one over the number of calibration rows in their group.
    `novelty_cache` has results from these rows that `save` computed for later processes.
    """

    frame: pd.DataFrame
    y: Floats
    weights: Floats | None = None
    novelty_cache: NoveltyCache | None = None

    def subsample(self, max_rows: int) -> "ReferenceSample":
        """Return at most this many of the rows, evenly spaced."""
        rows = slice(None, None, -(-len(self.y) // max_rows))
        weights = None if self.weights is None else self.weights[rows]
        return ReferenceSample(self.frame.iloc[rows], self.y[rows], weights)

    def replace_frame(self, frame: pd.DataFrame, inputs: FeaturePipeline) -> "ReferenceSample":
        """Return the sample with its rows replaced by their redacted form, `frame`.

        Where the user's estimator reads rare text, a digest changes its prediction. The row's
        target is then shifted by as much, so that its residual is preserved.
        """
        y = self.y
        if (
            inputs.has_custom_parser
            and inputs.estimator is not None
            and not frame.equals(self.frame)
        ):
            shift = inputs.transform(frame)[:, -1] - inputs.transform(self.frame)[:, -1]
            y = np.where(np.abs(shift) > 1e-9 * np.abs(y).max(), y + shift, y)
            y = y.clip(0) if self.y.min() >= 0 else y
        return ReferenceSample(frame, y, self.weights)


@dataclass(frozen=True)
class TrainingStatistics:
    """The values that each column had in the training rows.

    Attributes
    ----------
    ranges : the least and greatest value of each column of numbers.
    tail_extents : how far below and above its range a number may plausibly lie, as shares of the
        range.
    labels : the labels of each column of labels.
    codes : the values of columns whose numbers name things, such as people.
    complete_columns : the columns that were seldom or never empty.
    imputed : the unfamiliar cells whose features are predicted from the row's other features.
    imputer : the features' `centre`, `spread` and `precision` matrix, for that prediction.
    max_trend_margin : the limit on the margin for an extrapolated slope, as a multiple of the
        model's departure from a line, or None for no limit.
    open_columns : the columns in which a new value is ordinary, such as text.
    """

    ranges: dict[str, tuple[float, float]]
    tail_extents: dict[str, tuple[float, float]]
    labels: dict[str, list[str]]
    codes: dict[str, Floats]
    complete_columns: list[str]
    imputed: list[tuple[str, str]] = field(default_factory=list)
    imputer: dict[str, Floats] | None = None
    max_trend_margin: float | None = 2.0
    open_columns: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, frame: pd.DataFrame, groups: Ints | None = None, x: Floats | None = None) -> Self:
        """Return the profile of these typed rows. With some rows' features `x`, it can impute."""
        missing = frame.isna().sum()
        ranges, reach, labels, open_columns = {}, {}, {}, []
        codes: dict[str, Floats] = {}
        imputed = [(str(name), "gap") for name in missing.index[missing <= _MAX_IMPUTED_MISSING]]
        for name in frame.columns:
            column = frame[name]
            if _is_numeric(column):
                values = column.to_numpy(float, na_value=np.nan)
                low, high = np.fmin.reduce(values), np.fmax.reduce(values)
                if low < high:
                    ranges[name], reach[name] = (
                        (float(low), float(high)),
                        _estimate_tail_extent(values),
                    )
                if (
                    len(codes) < _MAX_CODE_COLUMNS
                    and (code_values := _find_codes(values)) is not None
                ):
                    codes[name] = code_values
            elif column.dtype.kind not in "bmM":
                cells = _to_categorical(column).remove_unused_categories()
                singleton_count = _count_singleton_rows(cells, groups)
                is_learned = singleton_count >= _MIN_LEARNABLE_ROWS
                is_text = column.dtype != "category" and is_text_column(column)
                min_share = _MIN_LEARNABLE_SHARE if is_learned else _MIN_OPEN_SHARE
                if is_text or singleton_count >= max(min_share * len(frame), _MIN_OPEN_ROWS):
                    open_columns.append(name)
                if is_text and (is_learned or singleton_count >= _MIN_OPEN_SHARE * len(frame)):
                    # The calibration rows have new text too, so it needs no wider interval.
                    continue
                labels[name] = cells.categories.tolist()
                if not is_learned:
                    imputed += [] if is_text else [(name, "new")]
                    # One row among many teaches a model next to nothing about its label.
                    counts = cells.value_counts()
                    labels[name] = counts.index[(counts > 1) | (len(frame) < 100)].tolist()
        complete = _find_complete_columns(frame)
        statistics = cls(ranges, reach, labels, codes, complete, open_columns=open_columns)
        if x is None or x.shape[1] > _MAX_IMPUTED_FEATURES:
            return statistics
        return replace(statistics, imputed=imputed, imputer=_fit_imputer(x))

    @classmethod
    def from_calibration_rows(cls, frame: pd.DataFrame) -> Self:
        """Return the profile of a frozen model's calibration rows. Its own range is unknown."""
        others = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "fiu"]
        statistics = cls.fit(frame[others]) if others else cls({}, {}, {}, {}, [])
        return replace(statistics, complete_columns=_find_complete_columns(frame))

    def redact(self, redactor: Redactor) -> Self:
        """Return a copy without the unused columns, and with rare labels as digests."""
        unused = redactor.unused_columns

        def drop_unused(by_column: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_column.items() if name not in unused}

        labels = drop_unused(self.labels)
        return replace(
            self,
            ranges=drop_unused(self.ranges),
            tail_extents=drop_unused(self.tail_extents),
            labels={name: redactor.redact_labels(name, labels[name]) for name in labels},
            codes=drop_unused(self.codes),
            complete_columns=[name for name in self.complete_columns if name not in unused],
        )

    def find_novel_cells(self, frame: pd.DataFrame) -> dict[NovelCell, Bools]:
        """Return each kind of unfamiliar cell in these typed rows, with the rows that have it."""
        arrays, masks = _map_arrays(frame), {}
        if _may_have_missing(frame, arrays.values()):
            for name, array in arrays.items():
                if name in self._complete_set and np.count_nonzero(rows := find_missing(array)):
                    masks[NovelCell(name, "gap")] = rows
        for name, known in self._label_sets.items():
            array = arrays[name]
            codes, labels = factorize_array(
                array if has_text_dtype(array) else frame[name].astype("str").array
            )
            is_new = [
                isinstance(label, str) and label not in known and digest_label(label) not in known
                for label in labels
            ]
            if any(is_new):
                masks[NovelCell(name, "new")] = np.array(is_new)[codes]
        for name, known_codes in self.codes.items():
            values = convert_to_floats(arrays[name])
            if np.count_nonzero(rows := ~np.isin(values, known_codes) & ~np.isnan(values)):
                masks[NovelCell(name, "new")] = rows
        return masks

    def compute_range_excess(self, frame: pd.DataFrame) -> dict[str, Floats]:
        """Return how far each number lies beyond the training range, as a share of that range.

        Only columns with some number further than `RANGE_TOLERANCE` are returned. It is negative
        below the range, and zero for a familiar number.
        """
        names, low, high = self._limits
        if not names:
            return {}
        arrays, margin = _map_arrays(frame), RANGE_TOLERANCE * (high - low)
        values = np.array([convert_to_floats(arrays[name]) for name in names])
        beyond = (values < (low - margin)[:, None]) | (values > (high + margin)[:, None])
        distances = {}
        for i in np.flatnonzero(beyond.any(axis=1)):
            distance = values[i] - values[i].clip(low[i], high[i])
            distances[names[i]] = np.where(beyond[i], distance / (high[i] - low[i]), 0)
        return distances

    def find_far_columns(self, frame: pd.DataFrame) -> list[str]:
        """Return the columns that have a number for which `is_far` holds."""
        names, low, high = self._limits
        if not names or frame.empty:
            return []
        arrays = _map_arrays(frame)
        values = np.array([convert_to_floats(arrays[name]) for name in names])
        below, above = self._tail_limits
        is_far = (low - np.fmin.reduce(values, axis=1)) / (high - low) > below
        is_far |= (np.fmax.reduce(values, axis=1) - high) / (high - low) > above
        return [names[i] for i in np.flatnonzero(is_far)]

    def mask_cells(self, frame: pd.DataFrame, cells: tuple[NovelCell, ...]) -> pd.DataFrame:
        """Return typed rows in which every row has each of these unfamiliar cells."""
        frame = frame.copy(deep=False)
        for name, kind in sorted(cells, reverse=True):
            column = frame[name]
            if kind == "gap":
                frame[name] = column.mask(np.ones(len(frame), bool))
            elif name in self.codes:
                # The next code is another entity for an identifier, but near for a measurement.
                codes = self.codes[name]
                after = codes.searchsorted(column.to_numpy(float, na_value=np.nan), "right")
                others = codes[np.where(after < len(codes), after, -2)]
                frame[name] = pd.Series(others, frame.index).astype(column.dtype)
            else:
                frame[name] = _make_unseen_label(column)
        return frame

    def impute(
        self, x: Floats, cells: dict[NovelCell, Bools], spans: dict[str, list[int]]
    ) -> Floats:
        """Return x with each unfamiliar cell's features predicted from the row's other features.

        The prediction is the conditional mean of a normal distribution, so a column that says the
        same thing stands in for the missing one.
        """
        mask = np.zeros(x.shape, bool)
        for cell, flags in cells.items():
            if cell in self.imputed:
                mask[:, spans.get(cell.column, [])] |= flags[:, None]
        if self.imputer is None or not mask.any():
            return x
        centre, scale, precision = (self.imputer[key] for key in ("centre", "spread", "precision"))
        x = x.copy()
        for pattern, rows in group_rows_by_pattern(mask):
            z = _standardise(x[rows], centre, scale)
            z[:, pattern] = 0
            weights = np.linalg.solve(precision[np.ix_(pattern, pattern)], precision[pattern])
            # A plain sum gives a row the same value in any batch, which BLAS would not.
            means = -np.einsum("ij,kj->ik", z, weights)
            x[np.ix_(rows, pattern)] = centre[pattern] + scale[pattern] * means
        return x

    def describe(self, frame: pd.DataFrame, unbounded: list[str]) -> list[tuple[Bools, str]]:
        """Return each way in which some of these typed rows are unfamiliar, with those rows.

        The columns in `unbounded` may leave their range.
        """
        notes = []
        for (name, kind), rows in self.find_novel_cells(frame).items():
            new = "has a value that training seldom or never saw"
            if kind == "gap" or name not in self.open_columns:
                notes.append((rows, f"{name} {'is empty' if kind == 'gap' else new}"))
        for name, excess in self.compute_range_excess(frame).items():
            if name not in unbounded:
                span, far = self.format_range(name), self.is_far(name, excess)
                notes.append(((excess != 0) & ~far, f"{name} is outside {span}"))
                notes.append((far, f"{name} is far outside {span}"))
        return notes

    def is_far(self, name: str, excess: Floats) -> Bools:
        """Return which of a column's numbers are too far out to be the tail of its values."""
        below, above = self.tail_extents[name]
        return (excess < -below) | (excess > above)

    def format_range(self, name: str) -> str:
        """Return a column's range as part of a sentence."""
        low, high = self.ranges[name]
        return f"its training range of {low:.6g} to {high:.6g}"

    @cached_property
    def _complete_set(self) -> frozenset[str]:
        return frozenset(self.complete_columns)

    @cached_property
    def _tail_limits(self) -> Floats:
        return np.array([self.tail_extents[name] for name in self._limits[0]]).T

    @cached_property
    def _label_sets(self) -> dict[str, frozenset[str]]:
        return {name: frozenset(labels) for name, labels in self.labels.items()}

    @cached_property
    def _limits(self) -> tuple[list[str], Floats, Floats]:
        names = [name for name in self.ranges if name not in self.codes]
        low, high = np.reshape([self.ranges[name] for name in names], (-1, 2)).T
        return names, low, high


def group_rows_by_pattern(flags: Bools) -> list[tuple[Bools, Ints]]:
    """Return each distinct row of `flags` that has any flag set, with the positions of its rows."""
    flagged = np.flatnonzero(flags.any(axis=1))
    packed = np.packbits(flags[flagged], axis=1)
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    members = np.split(flagged[codes.argsort(kind="stable")], np.bincount(codes).cumsum()[:-1])
    return list(zip(flags[flagged[first]], members, strict=False))


def _map_arrays(frame: pd.DataFrame) -> dict[str, ColumnArray]:
    return dict(zip(list_column_names(frame), list_column_arrays(frame), strict=True))


def _may_have_missing(frame: pd.DataFrame, arrays: Iterable[ColumnArray]) -> bool:
    """Return False only if no value is missing. A float64 table takes one pass."""
    if not all(isinstance(array, np.ndarray) and array.dtype == np.float64 for array in arrays):
        return True
    values = frame.to_numpy()
    return bool(np.isnan(np.einsum("ij->", values)))


def _find_complete_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns with too few missing values for a model to learn their effect."""
    if not _may_have_missing(frame, list_column_arrays(frame)):
        return frame.columns.tolist()
    enough = min(_MIN_LEARNABLE_ROWS, _MIN_LEARNABLE_SHARE * len(frame))
    missing = frame.isna().to_numpy().sum(axis=0)
    return frame.columns[missing < max(enough, 1)].tolist()


def _to_categorical(column: "pd.Series[Any]") -> Any:
    """Return a typed column's labels. Parsing has already normalised them."""
    cells = column.array
    if isinstance(cells, pd.Categorical) and cells.categories.dtype == "str":
        return cells
    return pd.Categorical(column.astype("str"))


def _is_numeric(column: "pd.Series[Any]") -> bool:
    return is_numeric_dtype(column.dtype) and not is_bool_dtype(column.dtype)


def _estimate_tail_extent(values: Floats) -> tuple[float, float]:
    """Return how far each tail may run on, judging by the spread of its last values."""
    values = values[~np.isnan(values)]
    last = min(_TAIL_ROWS, len(values) - 1)
    low, inner_low, inner_high, high = np.sort(values)[[0, last, -1 - last, -1]]
    below, above = (
        float(_TAIL_SPAN_FACTOR * span / (high - low))
        for span in (inner_low - low, high - inner_high)
    )
    return max(below, MAX_EXTRAPOLATION), max(above, MAX_EXTRAPOLATION)


def _find_codes(values: Floats) -> Floats | None:
    """Return the distinct values if they may be codes: many whole numbers, all repeated alike."""
    sample = values[:1000]
    if not (sample == sample.round()).all():
        return None
    distinct, counts = np.unique(values, return_counts=True)
    repeated = _MIN_CODE_COUNT <= len(distinct) <= len(values) / 1.4
    return distinct if repeated and counts.max() <= 20 * np.median(counts) else None


def _count_singleton_rows(cells: pd.Categorical, groups: Ints | None) -> int:
    """Return how many rows have a label that no unrelated row has, which looks new in training."""
    owners = pd.Series(np.arange(len(cells)) if groups is None else groups).groupby(cells.codes)
    return int(owners.size()[owners.min() == owners.max()].sum())


def _make_unseen_label(column: "pd.Series[Any]") -> Any:
    """Return a column like this one, with a label that no table has in every row."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Series("a label never seen", column.index, column.dtype)
    numbers = is_numeric_dtype(column.dtype.categories)
    return pd.Categorical([-987_654_321 if numbers else "a label never seen"] * len(column))


def _fit_imputer(x: Floats) -> dict[str, Floats]:
    known = np.ma.masked_invalid(x)
    centre, scale = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
    scale = np.where(scale > 0, scale, 1)
    z = _standardise(x, centre, scale)
    # The ridge grows with the number of features for each row, as the estimate's noise does.
    ridge = 1e-4 + x.shape[1] / len(x) / 4
    precision = np.linalg.inv(z.T @ z / len(z) + ridge * np.eye(x.shape[1]))
    return {"centre": centre, "spread": scale, "precision": precision}


def _standardise(x: Floats, centre: Floats, scale: Floats) -> Floats:
    return np.nan_to_num((x - centre) / scale).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
