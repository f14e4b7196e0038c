"""Thresholds and quantiles that hold in each of several overlapping groups.

This is Gibbs, Cherian and Candès 2023, with group indicators as the features. A threshold depends
only on a row's pattern, which is the groups that it is in, so each pattern is solved once.

Quantile regressions at different levels can cross. So a level is rounded up to a grid, and its
threshold is the running maximum over the grid. Raising a threshold preserves the guarantee.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.rank import get_min_calibration_size
from evenband.conformal.scores import Scores

_TAIL_LEVELS = [99_950, 99_980, 99_990, 99_995, 99_998, 99_999]
_LEVEL_GRID = (
    np.r_[5000:50_000:5000, 50_000:90_000:1000, 90_000:99_000:500, 99_000:99_901:100, _TAIL_LEVELS]
    / 100_000
)
_MAX_CACHED_PATTERNS, _MAX_STORED_PATTERNS = 2**16, 2**10


@dataclass(frozen=True)
class OverlappingCalibrator:
    """The calibration rows of groups that overlap.

    Attributes
    ----------
    labels : the groups. A method's Mondrian bins are further groups, numbered after these.
    sizes : the number of independent rows in each of `labels`.
    codes : the indices of each row's groups, of shape (rows, k).
    alpha : the level whose threshold is exactly that of the quantile regression.
    scores, signed, uncertain : as in `Calibrator`.
    uncertain_rows : the row indices of `uncertain`.
    stored_patterns, stored_thresholds : every pattern and its threshold at `alpha`, if they are
        few. A loaded model then predicts without loading or compiling the solver.
    """

    labels: tuple[str, ...]
    sizes: Ints
    codes: Ints
    alpha: float
    scores: Scores
    signed: Scores | None = None
    uncertain: Scores | None = None
    uncertain_rows: Ints | None = None
    stored_patterns: Ints | None = None
    stored_thresholds: Floats | None = None

    @classmethod
    def fit(
        cls,
        scores: Floats,
        labels: Mapping[str, Ints],
        *,
        bins: Ints | None = None,
        related: Ints | None = None,
        sample_weights: Floats | None = None,
        signed: Floats | None = None,
        certain: Bools | None = None,
        alpha: float = 0.1,
    ) -> Self:
        """Return the calibrator of rows that are each in the same number of `labels`."""

        def select_scores(values: Floats, rows: Ints | slice = slice(None)) -> Scores:
            return Scores.select(values, rows, related, sample_weights)

        uncertain, uncertain_rows = None, None
        if certain is not None and certain.any():
            candidates = select_scores(scores, indices := np.flatnonzero(~certain))
            if candidates.size >= 2 * get_min_calibration_size(alpha):
                uncertain, uncertain_rows = candidates, indices
        calibrator = cls(
            labels=tuple(labels),
            sizes=np.array([select_scores(scores, rows).size for rows in labels.values()]),
            codes=encode_groups(labels, bins),
            alpha=alpha,
            scores=select_scores(scores),
            signed=None if signed is None else select_scores(signed),
            uncertain=uncertain,
            uncertain_rows=uncertain_rows,
        )
        values = [np.unique(column) for column in calibrator.codes.T]
        if prod(map(len, values)) > _MAX_STORED_PATTERNS:
            return calibrator
        patterns = np.array([*product(*values)])
        thresholds = calibrator._solve_thresholds(alpha, patterns)
        return replace(calibrator, stored_patterns=patterns, stored_thresholds=thresholds)

    @property
    def has_bins(self) -> bool:
        """Whether the last column of `codes` is a Mondrian bin."""
        return bool(self.codes[0, -1] >= len(self.labels))

    def compute_thresholds(
        self, alpha: float, labels: Mapping[str, Ints], bins: Ints | None = None
    ) -> Floats:
        """Return each row's threshold. It is infinite where too few rows support it."""
        patterns, indices = find_patterns(encode_groups(labels, bins, self._code_by_label))
        if alpha == self.alpha:
            stored = [self._threshold_by_pattern.get(pattern.tobytes()) for pattern in patterns]
            if None not in stored:
                return np.array(stored, float)[indices]
        return self._solve_thresholds(alpha, patterns)[indices]

    def _solve_thresholds(self, alpha: float, patterns: Ints) -> Floats:
        rows, level = np.arange(len(patterns)), np.full((len(patterns), 1), 1 - alpha)
        values, is_bounded = self._threshold_table.compute_quantiles(patterns, rows, level)
        if self._uncertain_table is not None:
            # Capping at the model's own level keeps the floor monotone where it is an estimate.
            floors = [
                self._uncertain_table.compute_quantiles(patterns, rows, each)[0]
                for each in (level, level.clip(1 - self.alpha))
            ]
            values = np.maximum(values, np.minimum(*floors))
        sizes = self.sizes[patterns[:, : patterns.shape[1] - self.has_bins]].min(axis=1)
        is_supported = is_bounded[:, 0] & (sizes >= get_min_calibration_size(alpha))
        return np.where(is_supported, values[:, 0], np.inf)

    def compute_quantiles(
        self, levels: Floats, labels: Mapping[str, Ints], bins: Ints | None = None
    ) -> tuple[Floats, Bools]:
        """Return the signed scores at `levels` (rows, k), and whether each is guaranteed."""
        patterns, indices = find_patterns(encode_groups(labels, bins, self._code_by_label))
        upper_table, lower_table = self._signed_tables
        upper, has_upper = upper_table.compute_quantiles(patterns, indices, levels.clip(0.5))
        lower, has_lower = lower_table.compute_quantiles(patterns, indices, (1 - levels).clip(0.5))
        is_upper = levels >= 0.5
        return np.where(is_upper, upper, -lower), np.where(is_upper, has_upper, has_lower)

    @cached_property
    def _code_by_label(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _threshold_by_pattern(self) -> dict[bytes, float]:
        if self.stored_patterns is None or self.stored_thresholds is None:
            return {}
        keys = (pattern.tobytes() for pattern in self.stored_patterns)
        return dict(zip(keys, self.stored_thresholds.tolist(), strict=True))

    @cached_property
    def _threshold_table(self) -> "_QuantileTable":
        return _QuantileTable(self.scores, self.codes, 1 - self.alpha)

    @cached_property
    def _uncertain_table(self) -> "_QuantileTable | None":
        if self.uncertain is None:
            return None
        return _QuantileTable(self.uncertain, self.codes[self.uncertain_rows], 1 - self.alpha)

    @cached_property
    def _signed_tables(self) -> list["_QuantileTable"]:
        assert self.signed is not None
        return [
            _QuantileTable(side, self.codes, 0.5) for side in (self.signed, self.signed.negated)
        ]


class _QuantileTable:
    """Each pattern's upper quantile of `scores` at each level of the grid, solved on first use.

    The running maximum restarts at the level `anchor`, and lower levels are capped at its quantile.
    """

    def __init__(self, scores: Scores, codes: Ints, anchor: float) -> None:
        # numba is slow to import, and a model without overlapping groups may not need it.
        from evenband.conformal.simplex import GroupQuantileRegression

        self._scores, group_count = scores, int(codes.max()) + 1
        self._levels = np.unique(np.r_[_LEVEL_GRID, anchor].round(12))
        self._anchor_index = int(self._levels.searchsorted(anchor - 1e-11))
        patterns, cells = find_patterns(codes)
        self._regressions = [
            (GroupQuantileRegression(scores.values, weights, patterns, cells), test_weight)
            for weights, test_weight in scores.weightings
        ]
        self._max_scores, self._max_weights = np.full(group_count, -np.inf), np.zeros(group_count)
        np.maximum.at(self._max_scores, codes, scores.values[:, None])
        np.maximum.at(self._max_weights, codes, scores.weightings[-1][0][:, None])
        self._cache: dict[bytes, Floats] = {}

    def compute_quantiles(
        self, patterns: Ints, indices: Ints, levels: Floats
    ) -> tuple[Floats, Bools]:
        """Return the quantiles of `patterns[indices]` at `levels`, and which are guaranteed.

        An unsupported level gets the smallest of its groups' maximum scores. A pattern that
        supports no level from `anchor` up gets the quantiles of all rows.
        """
        columns, anchor = self._levels.searchsorted(levels - 1e-11), self._anchor_index
        is_needed = np.zeros(len(self._levels) + 1, bool)
        is_needed[: columns[columns < anchor].max(initial=-1) + 1] = True
        is_needed[anchor : columns.max(initial=anchor) + 1] = True
        table = np.where(is_needed, self._solve(patterns, is_needed), -np.inf)
        table[:, anchor:] = np.maximum.accumulate(table[:, anchor:], axis=1)
        table[:, :anchor] = np.minimum(
            np.maximum.accumulate(table[:, :anchor], axis=1), table[:, [anchor]]
        )
        values = table[indices[:, None], columns]
        if (is_bounded := values < np.inf).all():
            return values, is_bounded
        max_finite = np.where(table < np.inf, table, -np.inf).max(axis=1)
        max_scores = self._max_scores.take(patterns, mode="clip").min(axis=1)
        estimates = np.where(
            table[indices, anchor, None] < np.inf,
            np.maximum(max_finite, max_scores)[indices, None],
            np.maximum(self._scores.compute_upper_quantile(levels), max_finite[indices, None]),
        )
        return np.where(is_bounded, values, estimates), is_bounded

    def _solve(self, patterns: Ints, is_needed: Bools) -> Floats:
        """Return the regressions' thresholds, with NaN at levels that were never needed."""
        keys = [pattern.tobytes() for pattern in patterns]
        # The last column stands for levels beyond the grid.
        unsolved = np.r_[np.full(len(self._levels), np.nan), np.inf]
        table = np.array([self._cache.get(key, unsolved) for key in keys])
        if not np.isnan(table[:, is_needed]).any():
            return table
        is_known = (patterns >= 0) & (patterns < len(self._max_scores))
        is_identified: Bools = np.asarray(is_known.all(axis=1))
        is_identified[is_identified] = self._regressions[0][0].is_identified(
            patterns[is_identified]
        )
        table[~is_identified] = np.inf
        for column in np.flatnonzero(is_needed & np.isnan(table).any(axis=0)):
            selected = patterns[rows := np.isnan(table[:, column])]
            # The test row's weight is at most the maximum weight in each of its groups.
            weights = self._max_weights[selected].min(axis=1)
            table[rows, column] = np.max(
                [
                    regression.compute_thresholds(self._levels[column], selected, weights * unit)
                    for regression, unit in self._regressions
                ],
                axis=0,
            )
        if len(self._cache) > _MAX_CACHED_PATTERNS:
            self._cache = {}
        self._cache.update(zip(keys, table, strict=True))
        return table


def find_patterns(codes: Ints) -> tuple[Ints, Ints]:
    """Return the distinct rows of `codes`, and each row's index among them. Codes start at −1."""
    keys, base = np.zeros(len(codes), np.int64), int(codes.max(initial=0)) + 2
    for column in codes.T:
        if int(keys.max(initial=0)) * base > 2**62:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * base + column + 1
    _, firsts, indices = np.unique(keys, return_index=True, return_inverse=True)
    return codes[firsts], indices


def encode_groups(
    labels: Mapping[str, Ints],
    bins: Ints | None = None,
    code_by_label: Mapping[str, int] | None = None,
) -> Ints:
    """Return the codes of each row's groups, of shape (rows, k). An unknown label has −1.

    Without `code_by_label`, the labels are numbered in order.
    """
    code_by_label = code_by_label or {label: code for code, label in enumerate(labels)}
    rows = np.concatenate(list(labels.values()))
    codes: Ints = np.repeat(
        [code_by_label.get(label, -1) for label in labels], [*map(len, labels.values())]
    )
    codes = codes[rows.argsort(kind="stable")].reshape(rows.max() + 1, -1)
    if bins is not None:
        codes = np.column_stack([codes, bins + len(code_by_label)])
    return codes.astype(np.int32)
