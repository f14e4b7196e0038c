"""The kinds of under-coverage that an audit reports, and their ranking on one scale."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import xlogy

from evenband.arrays import Bools, Floats, Ints
from evenband.evaluation.auditing.counts import MIN_ROWS, MissCounts, RowSubset, compute_tolerance

# The p-value that a shortfall must reach on the rows that higher-ranked ones do not contain.
_RESIDUAL_SIGNIFICANCE = 0.005


@dataclass(frozen=True)
class Segment(RowSubset):
    """Under-covered rows, described by one label or by up to three conditions.

    `label_column` names a label column in the conditions that suits `coverage_by`.
    """

    description: str
    label_column: str | None = None

    def __str__(self) -> str:
        return f"{self.description}: {self.coverage:.0f}% of {self.rows:,} rows"


@dataclass(frozen=True)
class Failure(RowSubset):
    """A period of under-coverage, in the `series` so described or, for None, in all rows.

    `since` is the time of its first row. `until` is that of its last, or None if it is ongoing.
    """

    since: Any
    until: Any
    series: str | None = None

    def describe_period(self) -> str:
        if self.until is None:
            return f"since {format_time(self.since)}"
        return f"from {format_time(self.since)} to {format_time(self.until)}"

    def __str__(self) -> str:
        return (
            f"{self.series or 'All rows'}, {self.describe_period()}: {self.coverage:.0f}% of "
            f"{self.rows:,} rows"
        )


Shortfall = Segment | Failure


@dataclass(frozen=True)
class Candidate:
    """One explanation of the misses: disjoint shortfalls, each with its row indices.

    `penalty` is subtracted from the log likelihood for each shortfall. It offsets the gain from
    searching over labels, thresholds and dates. `uses_outputs` says that a condition is on the
    interval's width or another output of the model.
    """

    members: list[tuple[Shortfall, Ints]]
    penalty: float
    uses_outputs: bool = False


@dataclass(frozen=True)
class Ranking:
    """The shortfalls to report, in order.

    The first `severe_count` are beyond the tolerance and set apart from the other rows, so each
    refutes the intervals. `remainder` counts the rows outside those.
    """

    shortfalls: list[Shortfall]
    severe_count: int
    remainder: MissCounts


def rank_candidates(
    candidates: list[Candidate],
    sides: Ints,
    target: float,
    dispersion: float,
    weights: Floats | None = None,
) -> Ranking:
    """Order the candidates, and drop each shortfall that the earlier ones explain.

    Severe candidates come first, those on the user's columns before those on outputs, and then by
    penalised likelihood. At most one candidate has dates, so a row has only one start date.
    """
    entries = []
    for candidate in candidates:
        counts = [
            MissCounts.from_rows(sides, indices, 1, weights) for _, indices in candidate.members
        ]
        is_outside = np.ones(len(sides), bool)
        is_outside[np.concatenate([indices for _, indices in candidate.members])] = False
        remainder = MissCounts.from_rows(sides, is_outside, dispersion, weights)
        score = _compute_log_likelihood_ratio([*counts, remainder])
        score -= candidate.penalty * len(counts)
        for shortfall, indices in candidate.members:
            is_severe = _is_severe(shortfall, remainder, target, len(counts))
            is_period = isinstance(shortfall, Failure)
            if (
                isinstance(shortfall, Failure)
                and shortfall.series
                and not (is_severe and score > 0)
            ):
                continue
            key = (not is_severe, candidate.uses_outputs, not (is_severe or is_period), -score)
            entries.append((key, candidate, shortfall, indices))

    shortfalls: list[Shortfall] = []
    is_unexplained = np.ones(len(sides), bool)
    is_outside_severe, severe_count, dated_candidate = is_unexplained.copy(), 0, None
    for key, candidate, shortfall, indices in sorted(entries, key=lambda entry: entry[0]):
        is_period = isinstance(shortfall, Failure)
        if is_period and dated_candidate is not None and dated_candidate is not candidate:
            continue
        if _is_explained(indices, is_unexplained, sides, target, dispersion, weights):
            continue
        shortfalls.append(shortfall)
        is_unexplained[indices] = False
        dated_candidate = candidate if is_period else dated_candidate
        if not key[0]:
            severe_count += 1
            is_outside_severe[indices] = False
    remainder = MissCounts.from_rows(sides, is_outside_severe, dispersion, weights)
    return Ranking(shortfalls, severe_count, remainder)


def format_time(time: Any) -> str:
    """Format a number, a date, or a date with its time of day."""
    if not isinstance(time, pd.Timestamp):
        return f"{time:.12g}"
    return time.strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")


def _compute_log_likelihood_ratio(counts: list[MissCounts]) -> float:
    """Return the gain in multinomial log likelihood from separate rates for each of `counts`."""
    outcomes = np.array([[count.hits, count.above, count.below] for count in counts])
    separate, pooled = (
        xlogy(table, table / table.sum(axis=-1, keepdims=True).clip(1)).sum()
        for table in (outcomes, outcomes.sum(axis=0))
    )
    return float(separate - pooled)


def _is_severe(
    shortfall: Shortfall, remainder: MissCounts, target: float, member_count: int
) -> bool:
    """Return whether a shortfall is beyond the tolerance, and says more than the overall rate."""
    tolerance = compute_tolerance(target)
    if shortfall.coverage >= target - tolerance:
        return False
    if not remainder.rows:
        return member_count > 1
    is_distinct = remainder.coverage - shortfall.coverage >= 2 * tolerance
    return is_distinct or not remainder.is_below_target(target)


def _is_explained(
    indices: Ints,
    is_unexplained: Bools,
    sides: Ints,
    target: float,
    dispersion: float,
    weights: Floats | None,
) -> bool:
    """Return whether the rows are under-covered only where they overlap earlier shortfalls."""
    residual = MissCounts.from_rows(sides, indices[is_unexplained[indices]], dispersion, weights)
    if residual.rows == len(indices):
        return False
    if residual.rows < MIN_ROWS:
        return True
    reference = min(target, MissCounts.from_rows(sides, is_unexplained, 1, weights).coverage)
    return residual.compute_p_value(reference / 100) >= _RESIDUAL_SIGNIFICANCE
