"""Conformal thresholds and quantiles from calibration scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.overlapping import OverlappingCalibrator
from evenband.conformal.rank import get_min_calibration_size, require_scores
from evenband.conformal.scores import Scores
from evenband.errors import EvenbandError

Labels = Mapping[str, Ints]
"""The row indices of each group of `coverage_by`. A row is in one group for each column."""

Group = tuple[str | None, int]
"""A value of `coverage_by`, or None for all rows, and a Mondrian bin."""


@dataclass(frozen=True)
class Calibrator:
    """The calibration scores of all rows, and of each group with a separate guarantee.

    Attributes
    ----------
    scores : the scores that set each group's threshold.
    uncertain : the scores of the rows that no single value covers. The other rows overcover, which
        would let these undercover, so the threshold is at least their conformal quantile. Raising
        a threshold preserves the guarantee.
    signed : the signed scores that set each group's quantiles, if the method has a distribution.
    overlapping : the labelled groups, if they overlap. The other attributes then have no labels.
    """

    scores: dict[Group, Scores]
    uncertain: dict[Group, Scores] = field(default_factory=dict)
    signed: dict[Group, Scores] = field(default_factory=dict)
    overlapping: OverlappingCalibrator | None = None

    @classmethod
    def fit(
        cls,
        scores: Floats,
        *,
        labels: Labels | None = None,
        bins: Ints | None = None,
        related: Ints | None = None,
        sample_weights: Floats | None = None,
        signed: Floats | None = None,
        certain: Bools | None = None,
        alpha: float = 0.1,
    ) -> Self:
        """Partition the scores by `labels` and `bins`. `related` has each row's group id."""
        if nan_count := np.isnan(scores).sum():
            raise EvenbandError(
                f"{nan_count} of {len(scores)} calibration scores are NaN. Check the targets and "
                "the model's outputs for missing values."
            )
        overlapping = None
        if labels is not None and _count_rows(labels, None) > len(scores):
            overlapping = OverlappingCalibrator.fit(
                scores,
                labels,
                bins=bins,
                related=related,
                sample_weights=sample_weights,
                signed=signed,
                certain=certain,
                alpha=alpha,
            )
            labels = None
        calibrator = cls({}, overlapping=overlapping)
        groups = dict(_iter_groups(None, bins)) | dict(_iter_groups(labels, bins))
        for group, rows in groups.items():
            calibrator.scores[group] = selected = Scores.select(
                scores, rows, related, sample_weights
            )
            if signed is not None:
                calibrator.signed[group] = replace(selected, values=signed[rows])
            if certain is not None and certain[rows].any():
                uncertain_rows = np.arange(len(scores))[rows][~certain[rows]]
                uncertain = Scores.select(scores, uncertain_rows, related, sample_weights)
                if uncertain.size >= 2 * get_min_calibration_size(alpha):
                    calibrator.uncertain[group] = uncertain
        return calibrator

    @cached_property
    def sizes(self) -> dict[str | None, int]:
        """The number of independent scores for each label, and under None for all rows."""
        sizes: dict[str | None, int] = {}
        for (label, _), scores in self.scores.items():
            sizes[label] = sizes.get(label, 0) + scores.size
        if self.overlapping is not None:
            sizes.update(zip(self.overlapping.labels, self.overlapping.sizes.tolist(), strict=True))
        return sizes

    def threshold(
        self, alpha: float, *, labels: Labels | None = None, bins: Ints | None = None
    ) -> Floats:
        """Return one threshold, or one per row. It is infinite for a group with too few scores."""
        require_scores(self.sizes[None], alpha)
        if labels and self.overlapping is not None:
            return self.overlapping.compute_thresholds(alpha, labels, bins)
        if labels is None and bins is None:
            return np.array(self._compute_group_threshold((None, 0), alpha))
        thresholds = np.empty(_count_rows(labels, bins))
        for group, rows in _iter_groups(labels, bins):
            thresholds[rows] = self._compute_group_threshold(group, alpha)
        return thresholds

    def compute_quantiles(
        self, levels: Floats, *, labels: Labels | None = None, bins: Ints | None = None
    ) -> tuple[Floats, Bools]:
        """Return the signed scores at `levels` (rows, k), and whether each is guaranteed.

        A group that was absent from calibration uses the largest group's scores.
        """
        if labels and self.overlapping is not None:
            return self.overlapping.compute_quantiles(levels, labels, bins)
        quantiles, is_guaranteed = np.empty(levels.shape), np.zeros(levels.shape, bool)
        for group, rows in _iter_groups(labels, bins):
            scores = self.signed.get(group) or max(self.signed.values(), key=lambda s: s.size)
            quantiles[rows] = scores.compute_quantile(levels[rows])
            if group in self.signed:
                is_guaranteed[rows] = scores.supports(levels[rows])
        return quantiles, is_guaranteed

    def _compute_group_threshold(self, group: Group, alpha: float) -> float:
        if group not in self.scores:
            return np.inf
        threshold = self.scores[group].compute_threshold(alpha)
        if (uncertain := self.uncertain.get(group)) and uncertain.size:
            threshold = max(
                threshold, min(uncertain.compute_threshold(alpha), uncertain.values.max())
            )
        return threshold


def _iter_groups(labels: Labels | None, bins: Ints | None) -> Iterator[tuple[Group, Ints | slice]]:
    """Yield each non-empty group with its row indices."""
    label_rows: Mapping[Any, Any] = {None: slice(None)} if labels is None else labels
    for label, rows in label_rows.items():
        if bins is None:
            yield (label, 0), rows
            continue
        indices = np.arange(len(bins))[rows]
        for bin_ in np.unique(bins[rows]):
            yield (label, int(bin_)), indices[bins[rows] == bin_]


def _count_rows(labels: Labels | None, bins: Ints | None) -> int:
    return len(bins) if bins is not None else sum(map(len, (labels or {}).values()))
