"""Locates the misses: by label, by segment, in time and in each series."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenband.arrays import Floats, Ints
from evenband.evaluation.auditing.counts import MissCounts
from evenband.evaluation.auditing.labels import (
    MAX_LABELS,
    count_by_label,
    describe_values,
    extract_labels,
    find_failing_labels,
)
from evenband.evaluation.auditing.periods import find_failures, summarize_periods
from evenband.evaluation.auditing.segments import find_segments
from evenband.evaluation.auditing.shortfalls import Candidate, Failure, Ranking, rank_candidates
from evenband.forecasting.regression.schema import find_series

_MAX_GROUPINGS = 6


@dataclass(frozen=True)
class Diagnosis:
    """The ranked shortfalls, with the tables of `Measurements`. `series` describes each row's."""

    ranking: Ranking
    by_label: dict[str, dict[str, MissCounts]] = field(default_factory=dict)
    by_period: pd.DataFrame | None = None
    series: pd.Categorical | None = None
    by_series: dict[str, MissCounts] = field(default_factory=dict)
    series_failures: dict[str, Failure] = field(default_factory=dict)


def diagnose_misses(
    frame: pd.DataFrame,
    sides: Ints,
    target: float,
    seed: int,
    feature_columns: Sequence[str],
    output_columns: Sequence[str] = (),
    times: NDArray[Any] | None = None,
    time_column: str | None = None,
    weights: Floats | None = None,
) -> Diagnosis:
    """Search a typed `frame` for every kind of shortfall from the `target` percentage.

    At most one of `times` and `weights` is given.
    """
    features = frame[[name for name in feature_columns if name != time_column]]
    labels = extract_labels(features)
    # A missing value is one more label.
    small_labels = {n: each for n, each in labels.items() if len(each.categories) <= MAX_LABELS + 1}
    candidates: list[Candidate] = []
    dispersion, series, groupings = 1.0, None, []
    if times is not None:
        candidates, dispersion = find_failures(times, sides, target)
        series = _detect_series(features, times)
        groupings = _list_groupings(series, small_labels)
        for grouping in groupings:
            candidates += find_failures(times, sides, target, grouping, len(groupings))[0]
    candidates += find_failing_labels(labels, sides, target, dispersion, weights)
    candidates += find_segments(
        frame, sides, target, seed, dispersion, output_columns, time_column, weights
    )
    ranking = rank_candidates(candidates, sides, target, dispersion, weights)
    by_label = {
        n: count_by_label(each, sides, dispersion, weights) for n, each in small_labels.items()
    }
    if times is None:
        return Diagnosis(ranking, by_label)

    by_period = summarize_periods(times, sides)
    failures = {each.series: each for each in ranking.shortfalls if isinstance(each, Failure)}
    # If a grouping fails in time, its values are the series to show.
    series = next((each for each in groupings if failures.keys() & {*each.categories}), series)
    if series is None:
        return Diagnosis(ranking, by_label, by_period)
    series_failures = {name: failure for name, failure in failures.items() if name is not None}
    if None in failures:
        series_failures = _split_failure(failures[None], series, times, sides, target)
    counts = count_by_label(series, sides, 1.0)
    names = [*series_failures, *sorted(counts, key=lambda name: counts[name].coverage)]
    by_series = {name: counts[name] for name in names}
    return Diagnosis(ranking, by_label, by_period, series, by_series, series_failures)


def _detect_series(features: pd.DataFrame, times: NDArray[Any]) -> pd.Categorical | None:
    """Return the description of each row's series, if columns leave one row for each time."""
    time_key = max(features.columns, key=len, default="") + " time"
    names = find_series(features.assign(**{time_key: times}), time_key, None)
    if not names:
        return None
    conditions = pd.DataFrame({name: describe_values(features[name]) for name in names})
    groups = conditions.groupby(names, observed=True)
    keys = groups.size().index.to_frame().itertuples(index=False)
    categories: Any = pd.Index([" and ".join(key) for key in keys])
    return pd.Categorical.from_codes(groups.ngroup(), categories)


def _list_groupings(
    series: pd.Categorical | None, labels: dict[str, pd.Categorical]
) -> list[pd.Categorical]:
    """Return the groupings to scan in time: the series, and the small label columns.

    A label can fail from some date while it has several series, or several rows for each time.
    """
    groupings = [] if series is None else [series]
    for conditions in labels.values():
        if series is None or not conditions.categories.equals(series.categories):
            groupings.append(conditions)
    return groupings[:_MAX_GROUPINGS]


def _split_failure(
    failure: Failure, series: pd.Categorical, times: NDArray[Any], sides: Ints, target: float
) -> dict[str, Failure]:
    """Return a failure of all rows for each series that is under-covered in its period."""
    until = times.max() if failure.until is None else failure.until
    indices = np.flatnonzero(pd.Series(times).between(failure.since, until))
    counts = count_by_label(series[indices], sides[indices], 1.0)
    return {
        name: replace(failure, count=count, series=name)
        for name, count in sorted(counts.items(), key=lambda item: item[1].coverage)
        if count.is_below_target(target)
    }
