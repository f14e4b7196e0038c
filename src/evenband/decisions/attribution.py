"""Feature attributions of a row's interval width, its prediction or its mean.

The attributions are sampled Shapley values (Štrumbelj and Kononenko 2014). A path starts at a
typical row, takes on the new row's cells one column at a time, and credits each change to its
column. The paths are fixed for each model, so a row's attributions do not depend on its batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator
from evenband.decisions.means import predict_means
from evenband.decisions.reference import (
    bin_column,
    cache_on_model,
    concatenate_columns,
    get_reference,
)
from evenband.errors import EvenbandError
from evenband.features.frames import ColumnArray, build_frame, list_column_arrays
from evenband.models.interface import IntervalModel

_MEASURES = ("width", "prediction")
_CANDIDATE_COUNT, _MAX_PATHS, _MIN_PATHS, _STEPS_PER_ROW = 256, 32, 8, 256
_MAX_BATCH_ROWS, _MAX_BATCH_CELLS = 2**15, 2**22
_MAX_NAMED_COLUMNS = 3
# On a wider table, only the leading columns get a step of their own. The others move in segments.
_MAX_EXACT_COLUMNS, _LEADING_COLUMN_COUNT, _SEGMENT_COUNT = 256, 40, 48

Measure = Callable[[pd.DataFrame], Floats]
"""Maps parsed rows to an array whose last axis has a value for each row."""


@dataclass(frozen=True)
class _Paths:
    """The typical rows that paths start from.

    `steps` (paths, columns) says at which step each path takes on each column.
    """

    starts: pd.DataFrame
    steps: Ints


def explain(model: IntervalModel, frame: pd.DataFrame, of: str, alpha: float) -> pd.DataFrame:
    """Attribute to each column how far each parsed row's measure `of` is from a baseline.

    The baseline is in `attrs["usual"]`. An unbounded interval's width has NaN attributions.
    """
    if of not in (*_MEASURES, "mean"):
        raise EvenbandError(f"of is {of!r}; it must be 'width', 'prediction' or 'mean'.")
    measure, paths = _make_measure(model, of, alpha), _choose_paths(model)
    baselines = measure(paths.starts)
    values = np.empty((len(frame), paths.steps.shape[1]))
    for batch in (
        split_into_blocks(len(frame), _MAX_BATCH_ROWS // paths.steps.size + 1) if len(frame) else []
    ):
        values[batch] = _compute_attributions(measure, paths, baselines, frame.iloc[batch])
    result = model.pipeline.sum_by_column(values).set_axis(frame.index)
    result.attrs["usual"] = float(baselines.mean())
    return result


def describe_attributions(attributions: pd.DataFrame) -> list[str]:
    """Return a description of each row of `explain`'s widths, with the columns that matter most."""
    baseline, values, names = (
        attributions.attrs["usual"],
        attributions.to_numpy(),
        attributions.columns.tolist(),
    )
    largest = np.argsort(-np.abs(values), axis=1, kind="stable")[:, :_MAX_NAMED_COLUMNS]
    lines = []
    for row, columns in zip(values, largest, strict=True):
        difference = row.sum()
        if np.isnan(difference):
            lines.append("unbounded")
            continue
        if abs(difference) <= 0.05 * baseline:
            line = "about as wide as usual"
        else:
            direction = "wider" if difference > 0 else "narrower"
            line = f"{_format_signed(abs(difference))[1:]} {direction} than usual"
        min_effect = max(0.02 * baseline, 0.1 * abs(row[columns[0]]))
        named = [
            f"{names[i]} {_format_signed(row[i])}" for i in columns if abs(row[i]) > min_effect
        ]
        lines.append(f"{line}: {', '.join(named)}" if named else line)
    return lines


def compute_importance(model: IntervalModel) -> pd.DataFrame:
    """Return how much each column moves the `width` and the `prediction`, as fractions of one.

    It is the mean change when a reference row takes that cell from another.
    """
    frame, alpha = get_reference(model).frame, model.options.alpha
    columns = frame.shape[1]
    size = min(len(frame), int(np.clip(1000 // columns, 8, 128)))
    indices = create_generator(model.options.seed, "importance").permutation(len(frame))[:size]
    # The last set of rows is unchanged.
    is_swapped = np.eye(columns + 1, columns, dtype=bool)[:, None]
    sources = np.where(is_swapped, np.roll(indices, 1)[:, None], indices[:, None]).reshape(
        -1, columns
    )
    measures = _Pool.create(frame).measure_mixed(partial(_measure, model, alpha=alpha), sources)
    measures = measures.reshape(2, columns + 1, size)
    changes = np.nan_to_num(np.abs(measures[:, :-1] - measures[:, -1:])).mean(axis=2)
    # No column matters to a width that hardly varies, nor to a prediction's last digits.
    if changes[0].max() < 0.1 * np.nan_to_num(measures[0]).mean():
        changes[0] = 0
    changes[changes <= 1e-14 * np.nan_to_num(np.abs(measures)).max()] = 0
    totals = changes.sum(axis=1, keepdims=True)
    fractions = model.pipeline.sum_by_column(changes / np.where(totals > 0, totals, 1))
    return fractions.set_axis(_MEASURES).T


def describe_importance(model: IntervalModel) -> list[str]:
    """Return summary lines that name the columns that matter most."""
    lines = []
    for measure, fractions in compute_importance(model).iloc[:, ::-1].items():
        largest = fractions[fractions >= 0.03].nlargest(5)
        if len(largest):
            named = ", ".join(f"{name} ({value:.0%})" for name, value in largest.items())
            lines.append(f"The {measure} depends most on {named}.")
    return lines


def _make_measure(model: IntervalModel, of: str, alpha: float) -> Measure:
    if of == "mean":
        return partial(predict_means, model)
    return lambda frame: _measure(model, frame, alpha)[_MEASURES.index(of)]


def _compute_attributions(
    measure: Measure, paths: _Paths, baselines: Floats, frame: pd.DataFrame
) -> Floats:
    """Return the attributions, with the shape (rows, columns). `baselines` measures the starts."""
    count, columns = paths.steps.shape
    pool = _Pool.create(_concatenate_rows(paths.starts, frame))
    new_rows = count + np.arange(len(frame), dtype=np.int32)[:, None, None, None]
    starts = np.arange(count, dtype=np.int32)[:, None, None]
    is_different = pool.codes[count:, None] != pool.codes[:count]

    def compute_changes(stops: Ints) -> Floats:
        """Return the change up to each of the sorted steps in `stops` (rows, paths, stops)."""
        # After step k, a path has the new row's cells in the columns whose step is at most k.
        sources = np.where(paths.steps[:, None] <= stops[..., None], new_rows, starts)
        measures = pool.measure_mixed(measure, sources.reshape(-1, columns))
        first = np.broadcast_to(baselines[:, None], (len(frame), count, 1))
        return np.diff(measures.reshape(len(frame), count, -1), prepend=first)

    def share_changes(stops: Ints) -> Floats:
        """Return (rows, paths, columns): each change, shared equally by its columns."""
        changes, shares = compute_changes(stops), np.empty(is_different.shape)
        for row, path in np.ndindex(len(frame), count):
            segments, mask = (
                stops[row, path].searchsorted(paths.steps[path]),
                is_different[row, path],
            )
            shares[row, path] = changes[row, path, segments] * mask
            shares[row, path] /= np.bincount(segments, mask).clip(1)[segments]
        return shares

    if columns <= _MAX_EXACT_COLUMNS:
        changes = compute_changes(np.arange(columns)[None, None])
        shares = np.take_along_axis(changes, paths.steps[None], axis=-1)
    else:
        # A column that matters is in a segment with a large change on every path.
        grid = np.arange(1, _SEGMENT_COUNT + 1) * columns // _SEGMENT_COUNT - 1
        sizes = np.abs(share_changes(np.broadcast_to(grid, (len(frame), count, len(grid)))))
        evidence = np.sqrt(sizes).mean(axis=1)
        leading = np.argsort(-evidence, axis=1, kind="stable")[:, :_LEADING_COLUMN_COUNT]
        steps = paths.steps[:, leading].swapaxes(0, 1)
        last = np.full((len(frame), count, 1), columns - 1)
        shares = share_changes(np.sort(np.concatenate([steps - 1, steps, last], axis=-1)))
    attributions = shares.mean(axis=1)
    return np.where(np.isnan(attributions).any(axis=-1, keepdims=True), np.nan, attributions)


def _concatenate_rows(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    arrays = []
    pairs = zip(list_column_arrays(first), list_column_arrays(second), strict=True)
    for i, pair in enumerate(pairs):
        if all(isinstance(array, np.ndarray) and array.dtype == np.float64 for array in pair):
            arrays.append(np.concatenate(pair))
        else:
            column = concatenate_columns(first.iloc[:, i], second.iloc[:, i])
            arrays += list_column_arrays(column.to_frame())
    return build_frame(arrays, pd.RangeIndex(len(first) + len(second)), second.columns)


@dataclass(frozen=True)
class _Pool:
    """The cells from which synthetic rows are mixed. Equal cells of a column have equal `codes`."""

    arrays: list[ColumnArray]
    columns: pd.Index
    codes: Ints

    @classmethod
    def create(cls, frame: pd.DataFrame) -> Self:
        arrays = list_column_arrays(frame)
        codes = [pd.factorize(array, use_na_sentinel=False)[0] for array in arrays]
        return cls(arrays, frame.columns, np.array(codes).T)

    def measure_mixed(self, measure: Measure, sources: Ints) -> Floats:
        """Return the measures of rows whose cell (i, j) is from the row `sources[i, j]`.

        Duplicate rows are predicted once.
        """
        multipliers = create_generator(0, "keys").integers(2**64, None, self.codes.shape, np.uint64)
        cell_keys = np.take_along_axis(multipliers, self.codes, axis=0)
        keys = np.take_along_axis(cell_keys, sources, axis=0).sum(axis=1)
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        block_size, result = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // len(self.arrays) + 1), []
        for block in split_into_blocks(len(first), block_size):
            selected = np.ascontiguousarray(sources[first[block]].T)
            arrays = [array.take(rows) for array, rows in zip(self.arrays, selected, strict=True)]
            index = pd.RangeIndex(selected.shape[1])
            result.append(measure(build_frame(arrays, index, self.columns)))
        return np.hstack(result)[..., inverse]


def _measure(model: IntervalModel, frame: pd.DataFrame, alpha: float) -> Floats:
    """Return the widths and the predictions. An unbounded interval's width is NaN."""
    prediction = model.predict(frame)
    lower, upper = prediction.interval(alpha)
    widths = upper - lower
    return np.array([np.where(np.isinf(widths), np.nan, widths), prediction.point])


@cache_on_model
def _choose_paths(model: IntervalModel) -> _Paths:
    frame = get_reference(model).frame
    generator = create_generator(model.options.seed, "reasons")
    frame = frame.iloc[generator.permutation(len(frame))[:_CANDIDATE_COUNT]]
    measures = _measure(model, frame, model.options.alpha)
    if (bounded := ~np.isnan(measures[0])).any():
        frame, measures = frame[bounded], measures[:, bounded]
    columns = frame.shape[1]
    pairs = int(np.clip(_STEPS_PER_ROW // columns, _MIN_PATHS, _MAX_PATHS)) // 2
    selected = _select_typical_rows(frame, np.nan_to_num(measures), 2 * pairs)
    # Each order is also walked backwards, which splits what two columns do together evenly.
    forwards = generator.permuted(np.tile(np.arange(columns), (pairs, 1)), axis=1)
    steps = np.stack([forwards, columns - 1 - forwards], axis=1).reshape(-1, columns)
    return _Paths(frame.iloc[selected], steps)


def _select_typical_rows(frame: pd.DataFrame, measures: Floats, count: int) -> Ints:
    """Return rows whose cells and measures are on average like those of all, by kernel herding."""
    similarity = np.zeros((len(frame), len(frame)))
    for array in list_column_arrays(frame):
        codes = bin_column(array, len(frame))
        similarity += codes[:, None] == codes
        if array.dtype.kind in "fiumM":
            similarity += _compute_products(codes.astype(float))
    for values in measures:
        similarity += frame.shape[1] * _compute_products(values)
    # Each row is the one that brings the selected rows' mean nearest to that of all the rows.
    selected: list[int] = []
    for size in range(1, count + 1):
        gain = size * similarity.mean(axis=1) - similarity[:, selected].sum(axis=1)
        selected.append(int((gain - similarity.diagonal() / 2).argmax()))
    return np.array(selected)


def _compute_products(values: Floats) -> Floats:
    """Return the products of each pair of standardised values, or zeros if they hardly vary."""
    scale = values.std()
    z = (values - values.mean()) / (scale if scale > 1e-9 * np.abs(values).max() else np.inf)
    return np.outer(z, z)


def _format_signed(value: float) -> str:
    """Return three significant digits with a sign, and no mark that a locale could misread."""
    return np.format_float_positional(value, 3, fractional=False, trim="-", sign=True)
