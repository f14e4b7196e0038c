"""Periods of under-coverage, in all rows and in each series."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import rel_entr
from scipy.stats import chi2

from evenband.arrays import Bools, Floats, Ints
from evenband.evaluation.auditing.counts import MIN_ROWS, MissCounts
from evenband.evaluation.auditing.shortfalls import Candidate, Failure, Shortfall

_MAX_PERIODS, _MAX_SCAN_CUTS = 40, 100
# Log likelihood ratios: the minimum for a failure, and the gain for naming its start or its end.
_MIN_EVIDENCE, _MIN_DATE_GAIN = 8.0, 4.0
# The minimum numbers of rows and of distinct times that can show a recovery.
_MIN_RECOVERY_ROWS, _MIN_RECOVERY_TIMES = 10, 3
_POOLED_PENALTY, _SERIES_PENALTY = 1.0, 6.0


def find_failures(
    times: NDArray[Any],
    sides: Ints,
    target: float,
    series: pd.Categorical | None = None,
    grouping_count: int = 1,
) -> tuple[list[Candidate], float]:
    """Find the period whose misses are least likely at the target, in all rows or in each series.

    The evidence needed grows with the number of series, and with `grouping_count`, the number of
    ways of grouping the rows that are searched.

    Returns at most one candidate, and the dispersion of the misses within a series.
    """
    order = np.argsort(times, kind="stable")
    names: list[Any] = [None] if series is None else series.categories.tolist()
    groups = [order]
    if series is not None:
        order = order[np.argsort(series.codes[order], kind="stable")]
        groups = np.split(order, np.bincount(series.codes).cumsum()[:-1])
    scans = [_Scan(times[indices], sides[indices], target) for indices in groups]
    steps = np.concatenate([scan.compute_squared_steps() for scan in scans])
    is_overdispersed = len(steps) and chi2.sf(steps.sum(), len(steps)) <= 0.01
    dispersion = float(steps.mean()) if is_overdispersed else 1.0

    min_evidence = _MIN_EVIDENCE + np.log(len(groups) * grouping_count)
    members: list[tuple[Shortfall, Ints]] = []
    for name, indices, scan in zip(names, groups, scans, strict=True):
        if scan.evidence / dispersion < min_evidence:
            continue
        start, stop = scan.select_period(dispersion)
        count = MissCounts.from_sides(scan.sides[start:stop], dispersion)
        until = None if stop == len(indices) else _to_scalar(scan.times[stop - 1])
        if count.is_below_target(target):
            failure = Failure(count, _to_scalar(scan.times[start]), until, name)
            members.append((failure, indices[start:stop]))
    members.sort(key=lambda member: (member[0].coverage - target) * member[0].rows)
    penalty = _POOLED_PENALTY if series is None else _SERIES_PENALTY
    return [Candidate(members, penalty)] if members else [], dispersion


def summarize_periods(times: NDArray[Any], sides: Ints) -> pd.DataFrame:
    """Return each period's start, end and rows, with its coverage and misses in percent."""
    order = np.argsort(times, kind="stable")
    times, sides = times[order], sides[order]
    cuts = _split_periods(times)
    rows = np.diff(cuts)
    above = 100 * np.add.reduceat(sides > 0, cuts[:-1], dtype=int) / rows
    below = 100 * np.add.reduceat(sides < 0, cuts[:-1], dtype=int) / rows
    limits = {"start": times[cuts[:-1]], "end": times[cuts[1:] - 1]}
    percentages = {"coverage": 100 - above - below, "above": above, "below": below}
    return pd.DataFrame({**limits, "rows": rows, **percentages})


class _Scan:
    """A scan statistic over rows in time order. The rows `start:stop` maximise it."""

    def __init__(self, times: NDArray[Any], sides: Ints, target: float) -> None:
        self.times, self.sides, self.target = times, sides, target
        self.cumulative_misses = np.r_[0, np.cumsum(sides != 0)]
        self.boundaries = np.r_[0, np.flatnonzero(times[1:] != times[:-1]) + 1, len(times)]
        # Search every pair of a few cuts, then move each end to the best of all boundaries.
        cuts = _split_evenly(times, _MAX_SCAN_CUTS)
        evidence = self._compute_evidence(cuts[:, None], cuts)
        self.start = self._find_start(cuts[evidence.max(axis=0).argmax()])
        self.stop = self.boundaries[self._compute_evidence(self.start, self.boundaries).argmax()]
        self.ongoing_start = self._find_start(len(times))
        # A period that has ended counts only if it lowers the coverage of a tenth of the rows.
        is_long = cuts - cuts[:, None] >= len(times) / 10
        ongoing_evidence = self._compute_evidence(self.ongoing_start, len(times))
        self.evidence = float(max(evidence[is_long].max(), ongoing_evidence))

    def select_period(self, dispersion: float) -> tuple[int, int]:
        """Return the failing rows' start and stop, each only if the rows beyond are better."""
        start, stop, row_count = self.start, self.stop, len(self.times)
        threshold = self._compute_evidence(start, stop) - _MIN_DATE_GAIN * dispersion
        ongoing_evidence = self._compute_evidence(self.ongoing_start, row_count)
        if ongoing_evidence >= threshold or not self._has_recovered(dispersion):
            start, stop = self.ongoing_start, row_count
            threshold = ongoing_evidence - _MIN_DATE_GAIN * dispersion
        return 0 if self._compute_evidence(0, stop) >= threshold else start, stop

    def compute_squared_steps(self) -> Floats:
        """Return the squared standardised changes in the miss rate between adjacent periods.

        Their mean is 1 for independent misses, even under a slow drift. The two steps into and out
        of `start:stop` are left out.
        """
        cuts = np.union1d(_split_periods(self.times), [self.start, self.stop])
        rows, misses = np.diff(cuts), np.diff(self.cumulative_misses[cuts])
        # After Anscombe's transform, a binomial rate has a variance of 1 / (rows + ½).
        rates = 2 * np.arcsin(np.sqrt((misses + 3 / 8) / (rows + 3 / 4)))
        variances = 1 / (rows + 0.5)
        steps = np.diff(rates) ** 2 / (variances[1:] + variances[:-1])
        is_interior: Bools = (cuts[1:-1] != self.start) & (cuts[1:-1] != self.stop)
        return steps[is_interior]

    def _has_recovered(self, dispersion: float) -> bool:
        later = MissCounts.from_sides(self.sides[self.stop :], dispersion)
        return bool(
            later.rows >= _MIN_RECOVERY_ROWS
            and np.count_nonzero(self.boundaries > self.stop) >= _MIN_RECOVERY_TIMES
            and not later.is_below_target(self.target)
        )

    def _find_start(self, stop: int) -> int:
        return int(self.boundaries[self._compute_evidence(self.boundaries, stop).argmax()])

    def _compute_evidence(self, start: Any, stop: Any) -> Any:
        """Return the log likelihood ratio for excess misses in the rows `start:stop`."""
        alpha, rows = 1 - self.target / 100, np.maximum(stop - start, 1)
        misses = self.cumulative_misses[stop] - self.cumulative_misses[start]
        rate = np.clip(misses / rows, alpha, 1)
        return rows * (rel_entr(rate, alpha) + rel_entr(1 - rate, 1 - alpha))


def _to_scalar(time: Any) -> pd.Timestamp | float:
    return pd.Timestamp(time) if isinstance(time, np.datetime64) else float(time)


def _split_evenly(times: NDArray[Any], part_count: int) -> Ints:
    """Return the indices that cut sorted times into similar parts, keeping equal times together."""
    indices = np.arange(part_count) * len(times) // part_count
    return np.unique(np.r_[times.searchsorted(times[indices]), len(times)])


def _split_periods(times: NDArray[Any]) -> Ints:
    return _split_evenly(times, int(np.clip(len(times) // MIN_ROWS, 1, _MAX_PERIODS)))
