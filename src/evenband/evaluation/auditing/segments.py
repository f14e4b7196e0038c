"""Under-covered segments: searched for on half of the rows, and tested on the other half."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenband.arrays import Bools, Floats, Ints
from evenband.core.randomness import create_generator
from evenband.evaluation.auditing.counts import MissCounts
from evenband.evaluation.auditing.labels import MAX_LABELS
from evenband.evaluation.auditing.shortfalls import Candidate, Segment
from evenband.evaluation.comparison import adjust_holm

_FALSE_ALARM_RATE = 0.02
_MAX_SEGMENTS, _MAX_CONDITIONS, _MAX_SEARCH_LABELS = 5, 3, 60
_BEAM_WIDTH, _MIN_SEGMENT_ROWS, _MAX_SEARCH_ROWS = 4, 15, 100_000
# In standard errors: the minimum shortfall of a rule, and the gain for each further condition.
_MIN_Z_SCORE, _MIN_CONDITION_GAIN = 2.5, 0.75
_CONDITION_PENALTY = 5.0
# The quantiles at which a numeric column is cut.
_CUT_LEVELS = np.r_[0.02, np.arange(1, 20) / 20, 0.98]

Rule = tuple[tuple[int, int], ...]
"""A conjunction of (axis index, condition index) pairs."""


@dataclass(frozen=True)
class _Axis:
    """One column as a code for each row. Condition i is true of code j if `membership[i, j]`."""

    codes: Ints
    membership: Bools
    descriptions: list[str]
    label_column: str | None = None


def find_segments(
    frame: pd.DataFrame,
    sides: Ints,
    target: float,
    seed: int,
    dispersion: float = 1.0,
    output_columns: Collection[str] = (),
    time_column: str | None = None,
    weights: Floats | None = None,
) -> list[Candidate]:
    """Find the segments covered less than the `target` percentage, and less than the whole table.

    `frame` has typed columns. `output_columns` are searched only on the rows that the other columns
    leave. `time_column` gives calendar conditions only, because `find_failures` dates its periods.
    Single labels are left to `find_failing_labels`, which tests them on all rows.
    """
    hits = sides == 0
    order = create_generator(seed, "segments").permutation(len(hits))
    search_count = min(len(hits) // 2, _MAX_SEARCH_ROWS)
    search_indices: Ints = np.sort(order[:search_count])
    test_indices: Ints = np.sort(order[search_count:])
    input_axes: list[_Axis] = []
    output_axes: list[_Axis] = []
    for name, column in frame.items():
        axes = output_axes if name in output_columns else input_axes
        axes += _build_axes(column, search_indices)[1 if name == time_column else 0 :]
    axes = input_axes + output_axes

    rules: list[Rule] = []
    reference = min(target, MissCounts.from_rows(sides, search_indices, 1, weights).coverage) / 100
    for allowed_axes in filter(None, [input_axes, axes if output_axes else []]):
        while len(rules) < _MAX_SEGMENTS and (
            rule := _find_worst_rule(allowed_axes, hits, search_indices, reference, weights)
        ):
            rules.append(rule)
            search_indices = _select_rows(axes, rule, search_indices, invert=True)

    reference = min(target, MissCounts.from_rows(sides, test_indices, 1, weights).coverage) / 100
    remaining_indices, p_values = test_indices, []
    for rule in rules:
        # Rows that a segment shares with an earlier one are no evidence for it.
        new_indices = _select_rows(axes, rule, remaining_indices)
        remaining_indices = _select_rows(axes, rule, remaining_indices, invert=True)
        count = MissCounts.from_rows(sides, new_indices, dispersion, weights)
        p_values.append(count.compute_p_value(reference))

    candidates = []
    for rule, p_value in zip(rules, adjust_holm(np.array(p_values)), strict=True):
        indices = _select_rows(axes, rule, test_indices)
        count = MissCounts.from_rows(sides, indices, dispersion, weights)
        uses_outputs = any(axis >= len(input_axes) for axis, _ in rule)
        label_columns = [axes[i].label_column for i, _ in rule if i < len(input_axes)]
        label_column = next(filter(None, label_columns), None)
        is_significant = p_value < _FALSE_ALARM_RATE and count.coverage < 100 * reference
        if is_significant and (len(rule) > 1 or label_column is None):
            description = " and ".join(axes[axis].descriptions[i] for axis, i in rule)
            indices = _select_rows(axes, rule, np.arange(len(hits)))
            segment, penalty = Segment(count, description, label_column), _CONDITION_PENALTY
            candidates.append(Candidate([(segment, indices)], penalty * len(rule), uses_outputs))
    return candidates


def _find_worst_rule(
    axes: Sequence[_Axis], hits: Bools, indices: Ints, reference: float, weights: Floats | None
) -> Rule:
    """Return the rule whose shortfall has the largest z-score, by a beam search."""
    best: tuple[float, Rule] = (_MIN_Z_SCORE - _MIN_CONDITION_GAIN, ())
    beam: list[Rule] = [()]
    deviation = np.sqrt(max(reference * (1 - reference), 1e-9))
    for depth in range(1, _MAX_CONDITIONS + 1):
        scores: dict[Rule, float] = {}
        for rule in beam:
            selected = _select_rows(axes, rule, indices)
            missed = selected[~hits[selected]]
            for i, axis in enumerate(axes):
                totals = squares = rows = _count_matches(axis, selected)
                if weights is not None:
                    totals = _count_matches(axis, selected, weights[selected])
                    squares = _count_matches(axis, selected, weights[selected] ** 2)
                misses = _count_matches(axis, missed, None if weights is None else weights[missed])
                z = (misses - (1 - reference) * totals) / (deviation * np.sqrt(squares.clip(1e-30)))
                z[(rows < _MIN_SEGMENT_ROWS) | (rows == len(selected))] = -np.inf
                scores[tuple(sorted([*rule, (i, int(z.argmax()))]))] = z.max()
        beam = sorted(scores, key=scores.__getitem__, reverse=True)[:_BEAM_WIDTH]
        best = max(best, (scores[beam[0]] - depth * _MIN_CONDITION_GAIN, beam[0]))
    return best[1]


def _count_matches(axis: _Axis, indices: Ints, weights: Floats | None = None) -> NDArray[Any]:
    """Count the rows that satisfy each of the axis's conditions, or sum their `weights`."""
    return axis.membership @ np.bincount(axis.codes[indices], weights, axis.membership.shape[1])


def _select_rows(axes: Sequence[_Axis], rule: Rule, indices: Ints, invert: bool = False) -> Ints:
    """Return those of `indices` that satisfy the rule or, with `invert`, the others."""
    mask = np.ones(len(indices), bool)
    for axis, condition in rule:
        mask &= axes[axis].membership[condition][axes[axis].codes[indices]]
    return indices[mask != invert]


def _build_axes(column: pd.Series, search_indices: Ints) -> list[_Axis]:
    """Return the conditions on a column's values, and then those on a date's calendar fields."""
    name = str(column.name)
    if column.dtype.kind == "f":
        return [_build_ordered_axis(name, column.to_numpy(), search_indices)]
    if column.dtype.kind != "M":
        label_column = name if column.nunique() <= MAX_LABELS else None
        return [_build_label_axis(name, column, search_indices, label_column)]
    days = (column.dt.floor("D") - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return [
        _build_ordered_axis(name, days.to_numpy(), search_indices, is_date=True),
        _build_ordered_axis(f"hour of {name}", column.dt.hour.to_numpy(float), search_indices),
        _build_label_axis(f"month of {name}", column.dt.month_name(), search_indices),
        _build_label_axis(f"weekday of {name}", column.dt.day_name(), search_indices),
    ]


def _build_ordered_axis(
    name: str, values: Floats, search_indices: Ints, is_date: bool = False
) -> _Axis:
    sample = np.sort(values[search_indices][np.isfinite(values[search_indices])])
    cuts = sample[(_CUT_LEVELS * len(sample)).astype(int)] if len(sample) else sample
    if len(cuts) and not is_date and cuts[-1] > cuts[0]:
        # Round to a hundredth of the interquartile range, for readable thresholds.
        span = np.ptp(cuts[5:-5]) or np.ptp(cuts)
        cuts = cuts.round(2 - int(np.floor(np.log10(span))))
    cuts = np.unique(cuts)
    if is_date:
        days = [np.datetime64(int(cut), "D") for cut in cuts]
        texts = [f"{name} {side} {day}" for side in ("up to", "after") for day in days]
    else:
        texts = [f"{name} {side} {cut + 0:.12g}" for side in ("at most", "over") for cut in cuts]

    missing = len(cuts) + 1
    codes = np.where(np.isnan(values), missing, cuts.searchsorted(values))
    code, cut = np.arange(missing + 1), np.arange(len(cuts))[:, None]
    membership = np.vstack([code <= cut, (code > cut) & (code != missing), code == missing])
    return _Axis(codes.astype(np.uint8), membership, [*texts, f"{name} is missing"])


def _build_label_axis(
    name: str, labels: pd.Series, search_indices: Ints, label_column: str | None = None
) -> _Axis:
    values = pd.Categorical(labels)
    counts = np.bincount(values.codes[search_indices] + 1, minlength=len(values.categories) + 1)[1:]
    frequent = np.argsort(-counts, kind="stable")[:_MAX_SEARCH_LABELS]
    # The frequent labels come first, then a missing value (pandas's code −1), then all others.
    codes = np.full(len(counts) + 1, len(frequent) + 1, np.uint8)
    codes[frequent] = np.arange(len(frequent))
    codes[-1] = len(frequent)
    texts = [*(f"{name} = {label}" for label in values.categories[frequent]), f"{name} is missing"]
    membership = np.eye(len(texts), len(texts) + 1, dtype=bool)
    return _Axis(codes[values.codes], membership, texts, label_column)
