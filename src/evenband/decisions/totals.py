"""Intervals for the sum of the target over some rows. They are measured, not guaranteed.

The sum of independent draws from the rows' distributions gives an interval's shape. It is then
stretched to allow for the errors that rows share: see `shared_errors.py`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator
from evenband.decisions.means import Distributions, make_distributions
from evenband.decisions.reference import require_distribution
from evenband.decisions.shared_errors import (
    compute_forecast_covariance,
    compute_shared_variance,
)
from evenband.errors import EvenbandError
from evenband.features.labels import parse_labels
from evenband.features.rows import Rows, as_frame, validate_row_values
from evenband.forecasting.model import ForecastModel, get_exchangeable_model, is_forecast
from evenband.forecasting.totals import is_ensemble_forecast, predict_forecast_totals
from evenband.io.names import find_column_indices
from evenband.models.interface import IntervalModel, iter_predictions

_MAX_BATCH_ROWS = 2**15
_DRAW_COUNT, _DRAW_BATCH_SIZE = 4096, 256
# A sum of this many rows, with no more excess kurtosis, is close to a shifted gamma distribution.
_MIN_GAMMA_ROWS, _MAX_GAMMA_KURTOSIS = 30, 0.5


def predict_totals(
    model: IntervalModel,
    rows: Rows,
    frame: pd.DataFrame,
    by: Any,
    alpha: float,
    quantiles: Sequence[float] = (),
) -> pd.DataFrame:
    """Return `prediction`, `lower`, `upper` and `quantiles` of the sum over each group of rows.

    `frame` has the parsed `rows`. `by` is a column's name, a list of names, or labels.
    """
    require_distribution(model)
    codes, index = _assign_groups(rows, by)
    levels, mask = (
        np.array([alpha / 2, 1 - alpha / 2, *quantiles]),
        is_ensemble_forecast(model, frame),
    )
    result, forecast = np.zeros((2, len(index), 1 + len(levels)))
    order = np.flatnonzero(~mask)[np.argsort(codes[~mask], kind="stable")]
    groups, members_codes, sizes = np.unique(codes[order], return_inverse=True, return_counts=True)
    starts = np.r_[0, sizes.cumsum()]
    # Whole groups are worked on in batches, so that memory does not grow with the table.
    firsts = np.unique(starts[:-1] // _MAX_BATCH_ROWS, return_index=True)[1]
    for first, stop in zip(firsts, [*firsts[1:], len(groups)], strict=False):
        members = slice(starts[first], starts[stop])
        result[groups[first:stop]] = _compute_totals(
            model, frame.iloc[order[members]], members_codes[members] - first, alpha, levels
        )
    if mask.any():
        totals = predict_forecast_totals(model, frame[mask], codes[mask], levels)
        forecast[: len(totals)] = totals
        is_mixed = np.isin(np.arange(len(index)), np.intersect1d(groups, codes[mask]))
        # The errors of forecasts and of other rows are independent, so they add in quadrature.
        deviations = np.array([part[is_mixed] - part[is_mixed, :1] for part in (result, forecast)])
        result += forecast
        result[is_mixed] = result[is_mixed, :1] + np.sign(deviations.sum(0)) * np.hypot(*deviations)
    names = ["prediction", "lower", "upper", *(f"q{level}" for level in quantiles)]
    return pd.DataFrame(result, index, names)


def _assign_groups(rows: Rows, by: Any) -> tuple[Ints, pd.Index]:
    """Return each row's group, and the groups' labels in order. Missing values are a group."""
    if by is None:
        return np.zeros(len(rows), np.intp), pd.Index(["total"])
    frame = as_frame(rows)
    if isinstance(by, pd.DataFrame):
        keys = [column for _, column in by.items()]
    elif np.ndim(by) == 0 or (isinstance(by, list | tuple) and _is_column_list(by, frame)):
        column_indices = find_column_indices([by] if np.ndim(by) == 0 else by, list(frame.columns))
        keys = [frame.iloc[:, i] for i in column_indices]
    else:
        keys = [
            by
            if isinstance(by, pd.Series)
            else pd.Series(validate_row_values(by, rows, "by"), frame.index)
        ]
    if not keys:
        raise EvenbandError("by is empty. Name a column, or leave it out for one total.")
    validate_row_values(keys[0], rows, "by")
    keys = [_normalise_labels(key.reset_index(drop=True)) for key in keys]
    grouped = keys[0].groupby(keys if len(keys) > 1 else keys[0], dropna=False, observed=True)
    return grouped.ngroup().to_numpy(), grouped.size().index


def _is_column_list(by: Sequence[Any], frame: pd.DataFrame) -> bool:
    """Return whether a list names columns, and is not a label for each row."""
    return len(by) != len(frame) or all(isinstance(name, str) and name in frame for name in by)


def _normalise_labels(key: pd.Series) -> pd.Series:
    """Return text labels that differ only in case or spacing as the first of them."""
    if key.dtype == "category" or not pd.api.types.is_string_dtype(key.dtype):
        return key
    return key.groupby(parse_labels(key).codes).transform("first")


def _compute_totals(
    model: IntervalModel, frame: pd.DataFrame, codes: Ints, alpha: float, levels: Floats
) -> Floats:
    """Return each group's total and quantiles. The first two `levels` are those of `alpha`.

    The rows are sorted by their `codes`.
    """
    from scipy.stats import pearson3

    sizes = np.bincount(codes)
    row_summary, distributions = _summarise_rows(
        model, frame, sizes[codes] <= _MAX_BATCH_ROWS, alpha
    )
    sums = {name: np.bincount(codes, values) for name, values in row_summary.items()}
    scales = row_summary["scale"]
    mean, variance = sums["mean"], np.bincount(codes, scales**2)
    scale = np.sqrt(np.where(variance > 0, variance, 1))
    # The cumulants are over the group's standard deviation, so that no power of a large target
    # overflows.
    fraction = scales / scale[codes]
    skew = np.bincount(codes, row_summary["skew"] * fraction**3)
    kurtosis = np.bincount(codes, row_summary["kurtosis"] * fraction**4)

    bounds = mean + np.sqrt(variance) * pearson3.ppf(levels[:, None], skew)
    needs_simulation = (sizes < _MIN_GAMMA_ROWS) | (np.abs(kurtosis) > _MAX_GAMMA_KURTOSIS)
    stops = np.where(sizes <= _MAX_BATCH_ROWS, sizes, 0).cumsum()
    for group in np.flatnonzero(needs_simulation & (sizes > 1) & (sizes <= _MAX_BATCH_ROWS)):
        members = slice(stops[group] - sizes[group], stops[group])
        bounds[:, group] = _simulate(
            distributions.values[members], distributions.weights[members], levels
        )

    is_later = is_forecast(model, frame)
    shared = np.zeros(len(sizes))
    if not is_later.all():
        shared += compute_shared_variance(
            get_exchangeable_model(model), frame, codes, scales * ~is_later
        )
    if isinstance(model, ForecastModel) and is_later.any():
        shared += compute_forecast_covariance(
            model, frame[is_later], codes[is_later], scales[is_later], len(sizes)
        )
    stretched = mean + (bounds - mean) * np.sqrt(1 + shared / scale**2)
    is_lower = levels[:, None] < 0.5
    bounds = np.where(is_lower, np.minimum(bounds, stretched), np.maximum(bounds, stretched))
    bounds = bounds.clip(sums["minimum"], sums["maximum"])
    if model.split_models[0].predictor.is_integer_valued:
        bounds = bounds.round() + 0
    # One row has a guaranteed interval, and an unbounded row makes its total unbounded.
    limits = np.where(is_lower, sums["lower"], sums["upper"])
    bounds = np.where((sizes == 1) | np.isinf(limits), limits, bounds)
    if len(levels) > 2 and (is_single := sizes == 1).any():
        prediction = model.predict(frame[is_single[codes]], guaranteed=True)
        bounds[2:, is_single] = prediction.quantiles(levels[2:]).T
    return np.column_stack([mean, *bounds])


def _summarise_rows(
    model: IntervalModel, frame: pd.DataFrame, keep: Bools, alpha: float
) -> tuple[dict[str, Floats], Distributions]:
    """Return each row's moments, range and interval, and the distributions of those to `keep`."""
    summaries, values, weights = [], [], []
    for block, prediction in iter_predictions(model, frame):
        result = make_distributions(model, frame.iloc[block], prediction)
        z = result.values - result.means[:, None]
        z /= np.where(result.scales > 0, result.scales, 1)[:, None]
        lower, upper = prediction.interval(alpha)
        summary = {
            "mean": result.means,
            "scale": result.scales,
            "skew": np.vecdot(z * z * z, result.weights),
            "kurtosis": np.vecdot(np.square(z * z), result.weights) - 3,
            "minimum": result.values[:, 0],
            "maximum": result.values[:, -1],
            "lower": lower,
            "upper": upper,
        }
        summaries.append({name: np.array(array) for name, array in summary.items()})
        values.append(result.values[keep[block]])
        weights.append(result.weights[keep[block]])
    combined = {name: np.concatenate([part[name] for part in summaries]) for name in summaries[0]}
    return combined, Distributions(np.vstack(values), np.vstack(weights))


def _simulate(values: Floats, weights: Floats, levels: Floats) -> Floats:
    """Return quantiles of the sum of independent rows, whatever order the rows are in."""
    order = np.argsort(np.vecdot(values, weights), kind="stable")
    sums = np.zeros(_DRAW_COUNT)
    for number, block in enumerate(split_into_blocks(len(order), _DRAW_BATCH_SIZE)):
        rows = order[block]
        shifts, shuffles = _make_latin_hypercube(number)
        # Each row takes each of its values as often as its weight says, in a separate order.
        bounds = np.floor(weights[rows].cumsum(axis=1) * _DRAW_COUNT + shifts[: len(rows)]).clip(
            0, _DRAW_COUNT
        )
        bounds[:, -1] = _DRAW_COUNT
        counts = np.diff(bounds, prepend=0).astype(np.intp)
        draws = np.repeat(values[rows], counts.ravel())
        sums += draws[shuffles[: len(rows)]].sum(axis=0)
    return np.sort(sums)[(levels * _DRAW_COUNT).astype(int).clip(max=_DRAW_COUNT - 1)]


@lru_cache(maxsize=4)
def _make_latin_hypercube(number: int) -> tuple[Floats, Ints]:
    """Return a Latin hypercube for one block of rows: each row's offset, and its order of draws."""
    generator = create_generator(number, "totals")
    indices = np.arange(_DRAW_BATCH_SIZE * _DRAW_COUNT).reshape(_DRAW_BATCH_SIZE, _DRAW_COUNT)
    return generator.random((_DRAW_BATCH_SIZE, 1)), generator.permuted(indices, axis=1)
