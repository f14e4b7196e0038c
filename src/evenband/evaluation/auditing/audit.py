"""Audits intervals from any library."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.conformal.rank import get_min_calibration_size
from evenband.conformal.splitting import sample_by_weight
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.evaluation.auditing.counts import MIN_ROWS, MissCounts
from evenband.evaluation.auditing.diagnosis import Diagnosis, diagnose_misses
from evenband.evaluation.auditing.labels import (
    MAX_LABELS,
)
from evenband.evaluation.auditing.remedies import DEFAULT_ALPHA, Source
from evenband.evaluation.auditing.result import Audit
from evenband.evaluation.auditing.shortfalls import Ranking, Segment
from evenband.evaluation.binning import cluster_rows
from evenband.evaluation.evenness import compute_floors, measure_evenness
from evenband.evaluation.metrics import compute_interval_score, describe_single_value_intervals
from evenband.features.encoding import Encoder
from evenband.features.rows import as_frame, as_rows, as_vector, validate_row_values
from evenband.features.schema import Schema
from evenband.features.weights import parse_weights
from evenband.io.limits import AUDIT_LIMIT
from evenband.io.names import find_column_indices
from evenband.models.grouping import has_large_groups
from evenband.training.runtime import limit_to_one_thread
from evenband.training.scaling import Scaling

_MAX_EVENNESS_ROWS, _MAX_PLOT_ROWS, _MAX_SERIES_PANELS = 20_000, 400, 12
_WIDTH_COLUMN = "interval width"
# The names that `predict` and other libraries give to their outputs.
_OUTPUT_NAME = re.compile(
    r"evenband_.*|(y_?)?pred(iction|icted)?|y_?hat(_lower|_upper)?|lower|upper|p_over|q0\.\d+",
    re.IGNORECASE,
)


def audit(
    X: Any,
    y: Any,
    lower: Any = None,
    upper: Any = None,
    alpha: float | None = None,
    random_state: int = 0,
    *,
    time: Any = None,
    sample_weight: Any = None,
) -> Audit:
    """Measure how well intervals from any library cover, and say whether to trust them.

    Parameters
    ----------
    X : DataFrame or array of shape (rows, columns)
        At least 20 rows that took no part in making the intervals.
    y : array of shape (rows,)
        The actual values.
    lower, upper : array of shape (rows,), optional
        The bounds. Give only one of them to audit a one-sided bound, such as a quantile.
    alpha : float, optional
        The fraction of rows that the bounds may miss. If None, the audit assumes 0.1 and says so.
    random_state : int, default 0
        The seed of the samples that the audit draws.
    time : str or array of shape (rows,), optional
        A column of X, or the rows' dates or numbers. The audit then gives the date and the side of
        a failure, for each series, and allows for correlated misses.
    sample_weight : array of shape (rows,), optional
        How much of the population each row represents. Every figure is then that population's. It
        cannot be combined with `time`.

    Returns
    -------
    Audit
        The verdict, the findings and the next step. Print it, or call `to_html`.

    Examples
    --------
    A band of one width fails where the noise is largest.

    >>> import numpy as np, pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> X = pd.DataFrame({"region": rng.choice(["North", "South", "East"], 3000)})
    >>> y = rng.normal(0, np.where(X["region"] == "North", 2, 1))
    >>> result = audit(X, y, lower=np.full(3000, -2.3), upper=np.full(3000, 2.3), alpha=0.1)
    >>> result.verdict
    'do not trust'
    >>> result.segments[0].description
    'region = North'
    """
    effective_alpha = DEFAULT_ALPHA if alpha is None else alpha
    get_min_calibration_size(effective_alpha)
    target = round(100 * (1 - effective_alpha), 10)
    table = as_frame(as_rows(X))
    AUDIT_LIMIT.check_shape(*table.shape)
    target_name = str(getattr(y, "name", None) or "y")
    y = as_vector(y, table, "y")
    if len(y) < MIN_ROWS:
        raise EvenbandError(f"An audit needs at least {MIN_ROWS} rows; got {len(y)}.")
    bounds = {"lower": lower, "upper": upper}
    arguments = [f"{side}={side}" for side, values in bounds.items() if values is not None]
    lower, upper = _validate_bounds(lower, upper, table)
    weights = None
    if sample_weight is not None:
        if time is not None:
            raise EvenbandError("An audit takes time or sample_weight, not both. Leave out one.")
        arguments.append("sample_weight=sample_weight")
        weights = parse_weights(sample_weight, table)
        if len(rows := np.flatnonzero(weights)) < MIN_ROWS:
            raise EvenbandError(
                f"An audit needs at least {MIN_ROWS} rows with a positive weight; got {len(rows)}."
            )
        table, y, lower, upper = table.iloc[rows], y[rows], lower[rows], upper[rows]
        weights = None if (weights[rows] == 1).all() else weights[rows]
    times = None if time is None else _parse_times(time, table)
    time_column = str(times.name) if times is not None and np.ndim(time) == 0 else None
    if time is not None:
        arguments.append("time=time" if time_column is None else f"time={time_column!r}")

    all_sides = np.select([y > upper, y < lower], [1, -1], 0).astype(np.int8)
    one_sided = _detect_one_sided(lower, upper)
    widths = (upper - lower).clip(0)
    # An unbounded interval cannot miss, so it would dilute the misses of the others.
    sizes = {"upper": upper, "lower": lower, None: widths}[one_sided]
    bounded = np.flatnonzero(np.isfinite(sizes) | (all_sides != 0))
    sides, sizes = all_sides[bounded], _remove_rounding_noise(sizes[bounded])
    band = pd.DataFrame({"y": y, "lower": lower, "upper": upper}).iloc[bounded]
    if times is not None:
        band["time"] = times.to_numpy()[bounded]
    bounded_weights = None if weights is None else weights[bounded]
    interval_scores = compute_interval_score(lower, upper, y, effective_alpha)
    metrics = {
        "width": float(np.average(widths, weights=weights)),
        "interval_score": float(np.average(interval_scores, weights=weights)),
    }

    schema, frame = Schema.fit(table)
    output_columns = _find_output_columns(frame, lower, upper)
    feature_columns = [name for name in schema.columns if name not in output_columns]
    source = Source(
        target=target_name,
        alpha=None if alpha is None else float(alpha),
        time=time_column,
        weight=None if sample_weight is None else "sample_weight",
        feature_columns=tuple(feature_columns),
        output_columns=tuple(output_columns),
        audit_options=tuple(arguments),
    )
    if not schema.columns:
        # Without features, only the bounds distinguish the rows.
        finite_bounds = pd.DataFrame({"lower": lower, "upper": upper})
        schema, frame = Schema.fit(finite_bounds.replace([-np.inf, np.inf], np.nan))
        output_columns = list(frame.columns)
    frame = frame.iloc[bounded]

    diagnosis = Diagnosis(Ranking([], 0, MissCounts.from_sides(sides, 1, bounded_weights)))
    if len(bounded) >= MIN_ROWS:
        metrics |= _measure_evenness(
            schema, frame, sides, effective_alpha, random_state, bounded_weights
        )
        if one_sided is None and _WIDTH_COLUMN not in frame:
            frame[_WIDTH_COLUMN] = sizes
            output_columns.append(_WIDTH_COLUMN)
        row_times = None if times is None else band["time"].to_numpy()
        diagnosis = diagnose_misses(
            frame,
            sides,
            target,
            random_state,
            feature_columns,
            output_columns,
            row_times,
            time_column,
            bounded_weights,
        )

    dispersion = diagnosis.ranking.remainder.dispersion if weights is None else 1.0
    segments = [each for each in diagnosis.ranking.shortfalls if isinstance(each, Segment)]
    combinable_columns = [
        name
        for name in dict.fromkeys(filter(None, (each.label_column for each in segments)))
        if has_large_groups(frame[name], effective_alpha)
    ]
    return Audit(
        count=replace(MissCounts.from_sides(sides, dispersion, bounded_weights), rows=len(y)),
        unbounded=len(y) - len(bounded),
        crossed=int(np.count_nonzero(lower > upper)),
        target=target,
        one_sided=one_sided,
        metrics=metrics,
        ranking=diagnosis.ranking,
        single_value_notice=describe_single_value_intervals(lower, upper, y),
        source=replace(source, combinable_columns=tuple(combinable_columns)),
        by_label=diagnosis.by_label,
        by_series=diagnosis.by_series,
        series_failures=diagnosis.series_failures,
        by_period=diagnosis.by_period,
        by_width=_summarize_width_bins(sizes, sides, dispersion, bounded_weights),
        plot_samples=_sample_bands(band, diagnosis, random_state),
    )


def _validate_bounds(lower: Any, upper: Any, table: pd.DataFrame) -> tuple[Floats, Floats]:
    if lower is None and upper is None:
        raise EvenbandError("An audit needs lower, upper or both.")
    infinity = np.full(len(table), np.inf)
    lower = -infinity if lower is None else as_vector(lower, table, "lower", infinite=True)
    upper = infinity if upper is None else as_vector(upper, table, "upper", infinite=True)
    crossed_count = np.count_nonzero(lower > upper)
    if 2 * crossed_count > len(table):
        raise EvenbandError(
            f"lower is above upper in {crossed_count} of {len(table)} rows. Are they swapped?"
        )
    if empty_count := np.count_nonzero((lower == np.inf) | (upper == -np.inf)):
        raise EvenbandError(
            f"lower is inf or upper is -inf in {empty_count} of {len(table)} rows. Correct them."
        )
    return lower, upper


def _parse_times(time: Any, table: pd.DataFrame) -> pd.Series:
    """Return each row's time, from a column's name or from an array of times."""
    if np.ndim(time) == 0:
        column = table.iloc[:, find_column_indices([time], list(table.columns))]
    else:
        column = pd.DataFrame({"time": validate_row_values(time, table, "time")}).infer_objects()
    times = Schema.fit(column, select=False)[1].iloc[:, 0]
    if times.dtype.kind not in "fM":
        raise EvenbandError(f"The time column {times.name!r} must hold dates or numbers.")
    if missing_count := times.isna().sum():
        raise EvenbandError(
            f"The time column {times.name!r} is empty in {missing_count} of {len(times)} rows. "
            "Fill in the missing values, or remove those rows."
        )
    return times


def _detect_one_sided(lower: Floats, upper: Floats) -> str | None:
    """Return "upper" or "lower" if only that bound is ever finite."""
    has_lower, has_upper = np.isfinite(lower).any(), np.isfinite(upper).any()
    if has_lower == has_upper:
        return None
    return "lower" if has_lower else "upper"


def _find_output_columns(frame: pd.DataFrame, lower: Floats, upper: Floats) -> list[str]:
    """Return the columns that are predictions: by name, or by following the bounds from inside."""
    is_finite = np.isfinite(lower) & np.isfinite(upper)
    indices = np.flatnonzero(is_finite)[:_MAX_EVENNESS_ROWS]
    lower, upper = lower[indices], upper[indices]
    midpoints = pd.Series(lower / 2 + upper / 2)

    def is_prediction(column: pd.Series) -> bool:
        if column.dtype.kind != "f":
            return False
        if _OUTPUT_NAME.fullmatch(str(column.name)):
            return True
        values = pd.Series(column.to_numpy()[indices])
        if min(values.nunique(), midpoints.nunique()) <= MAX_LABELS:
            return False
        return values.between(lower, upper).mean() >= 0.99 and values.corr(midpoints) >= 0.99

    return [str(name) for name, column in frame.items() if is_prediction(column)]


def _sample_bands(
    band: pd.DataFrame, diagnosis: Diagnosis, seed: int
) -> dict[str | None, pd.DataFrame]:
    """Return the rows to draw for each of the worst series, or for the whole table."""
    parts: dict[str | None, pd.DataFrame] = {None: band}
    if diagnosis.series is not None:
        names = list(diagnosis.by_series)[:_MAX_SERIES_PANELS]
        parts = {name: band[diagnosis.series == name] for name in names}
    generator = create_generator(seed, "band")
    return {
        name: part.iloc[generator.permutation(len(part))[:_MAX_PLOT_ROWS]]
        for name, part in parts.items()
    }


def _measure_evenness(
    schema: Schema,
    frame: pd.DataFrame,
    sides: Ints,
    alpha: float,
    seed: int,
    weights: Floats | None,
) -> dict[str, float]:
    indices = np.arange(len(frame)) if weights is None else sample_by_weight(weights, seed)
    if len(indices) < MIN_ROWS:
        return {"evenness_rows": len(indices)}
    indices = create_generator(seed, "audit").permutation(indices)[:_MAX_EVENNESS_ROWS]
    hits = sides[indices] == 0
    _, x = Encoder.fit(schema, frame.iloc[indices], None, None, seed)
    x = Scaling.fit(x, hits.astype(float)).transform_features(x)
    # Threads gain little on this sample size, and contend on a busy machine.
    with limit_to_one_thread():
        bins = compute_floors(cluster_rows(x, seed), alpha)
        return measure_evenness(x, hits, bins, alpha, seed)[0] | {"evenness_rows": len(indices)}


def _remove_rounding_noise(widths: Floats) -> Floats:
    """Round to single precision, because a constant width varies in its last digits."""
    return widths.astype(np.float32).astype(np.float64)


def _summarize_width_bins(
    widths: Floats, sides: Ints, dispersion: float, weights: Floats | None
) -> pd.DataFrame:
    """Return the coverage in up to ten bins of rows, by width. Equal widths share a bin."""
    ranks = pd.Series(widths).rank(method="min") - 1
    bins = ranks * min(10, len(sides) // MIN_ROWS) // len(sides)
    groups = pd.Series(sides).groupby(bins)
    counts = [
        MissCounts.from_rows(sides, part.index.to_numpy(), dispersion, weights)
        for _, part in groups
    ]
    rows = [(count.coverage, *count.coverage_range) for count in counts]
    return pd.DataFrame(rows, columns=["coverage", "low", "high"])
