"""The state that `update` maintains: tail thresholds, an error level and a log of actuals."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.calibrator import Labels
from evenband.forecasting.regression.smoothing import compute_decay

DEFAULT_STEP = 0.17
"""The default η for a batch of one actual."""

_MIN_THRESHOLD = -2.0
# The η of a series' own threshold, and its half-life in actuals.
_SERIES_STEP, _SERIES_HALF_LIFE = 0.08, 100.0
# In rows. A half-life of 0 stands for a constant level of zero.
_HALF_LIVES = np.array([0.0, 2, 8, 32, 128, 512])


@dataclass(frozen=True)
class QuantileTracker:
    """Quantile tracking (Angelopoulos, Candès and Tibshirani 2023) for the two tails.

    A bound's distance from the forecast is multiplied by exp(θ), and each actual adds
    η(miss − α/2) to θ. So over T actuals, a tail's miss rate exceeds α/2 by at most
    (last θ − first θ) / (ηT). A row's θ is the sum of `thresholds`, its label's and its series'.
    """

    step: float = DEFAULT_STEP
    thresholds: Floats = field(default_factory=lambda: np.zeros(2))
    group_thresholds: dict[str, Floats] = field(default_factory=dict)
    series_thresholds: Floats = field(default_factory=lambda: np.zeros((0, 2)))

    def get_multipliers(
        self, row_count: int, labels: Labels | None, series: Ints | None = None
    ) -> Floats:
        """Return exp(θ) for each row and tail."""
        thresholds = np.tile(self.thresholds, (row_count, 1))
        if series is not None:
            is_tracked = series < len(self.series_thresholds)
            thresholds[is_tracked] += self.series_thresholds[series[is_tracked]]
        for label, indices in (labels or {}).items():
            thresholds[indices] += self.group_thresholds.get(label, 0.0)
        return np.exp(thresholds.clip(max=200))

    def track(self, excess: Floats, labels: Labels | None) -> Self:
        """Return the thresholds after a batch of actuals. `excess` is miss − α/2, for each tail."""
        by_label = dict(self.group_thresholds)
        for label, indices in (labels or {}).items():
            by_label[label] = self._step_thresholds(
                by_label.get(label, np.zeros(2)), excess[indices]
            )
        return replace(
            self,
            thresholds=self._step_thresholds(self.thresholds, excess),
            group_thresholds=by_label,
        )

    def track_series(self, excess: Floats, series: Ints) -> Self:
        """Return the tracker with each series' own threshold moved, and shrunk towards zero."""
        size = max(len(self.series_thresholds), series.max() + 1)
        thresholds = np.zeros((size, 2))
        thresholds[: len(self.series_thresholds)] = self.series_thresholds
        # The misses of one batch are correlated, so its rows count as their square root.
        weights = np.sqrt(np.bincount(series, minlength=size))[:, None]
        sums = np.column_stack([np.bincount(series, each, size) for each in excess.T])
        thresholds *= compute_decay(weights, _SERIES_HALF_LIFE)
        return replace(self, series_thresholds=thresholds + _SERIES_STEP * sums / weights.clip(1))

    def compute_step(self, row_count: int) -> float:
        """Return η for a batch. Misses in one period are correlated, so η falls with its size."""
        return float(min(self.step / np.sqrt(row_count), 1 / row_count))

    def _step_thresholds(self, thresholds: Floats, excess: Floats) -> Floats:
        updated = thresholds + self.compute_step(len(excess)) * excess.sum(axis=0)
        # A lower limit on θ can only add coverage. An upper limit would break the guarantee.
        return updated.clip(_MIN_THRESHOLD)


@dataclass(frozen=True)
class DriftTracker:
    """The level of a model's errors in order of arrival, for rows that have no forecaster.

    It keeps an exponential mean at each of several half-lives, and uses the one with the lowest
    `losses`. `half_width` is the mean half-width of the intervals.
    """

    half_width: float
    quantile_tracker: QuantileTracker = field(default_factory=QuantileTracker)
    sums: Floats = field(default_factory=lambda: np.zeros(len(_HALF_LIVES)))
    weights: Floats = field(default_factory=lambda: np.zeros(len(_HALF_LIVES)))
    losses: Floats = field(default_factory=lambda: np.zeros(len(_HALF_LIVES)))

    @property
    def level(self) -> float:
        # Penalise nonzero levels, so that stationary rows keep the model's predictions.
        penalties = np.where(_HALF_LIVES > 0, 0.01 * self.losses + 3 * self.half_width, 0)
        return float(self._compute_means()[np.argmin(self.losses + penalties)])

    def update(self, errors: Floats) -> Self:
        """Return the tracker updated with these errors, in order."""
        drift = self
        for chunk in np.array_split(errors, min(len(errors) // 25 + 1, 40)):
            drift = drift._update_chunk(chunk)
        return drift

    def _compute_means(self) -> Floats:
        return self.sums / (self.weights + 0.5)

    def _update_chunk(self, errors: Floats) -> Self:
        limit = 3 * self.half_width * np.exp(self.quantile_tracker.thresholds.max().clip(0, 200))
        centre = np.median(errors) if len(errors) >= 5 else self.level
        errors = errors.clip(centre - limit, centre + limit)
        losses = np.abs(errors[:, None] - self._compute_means()).sum(axis=0)
        decay = np.r_[0, compute_decay(1, _HALF_LIVES[1:])]
        weights = decay ** np.arange(len(errors))[::-1, None] * (_HALF_LIVES > 0)
        return replace(
            self,
            sums=self.sums * decay ** len(errors) + errors @ weights,
            weights=self.weights * decay ** len(errors) + weights.sum(axis=0),
            losses=self.losses * compute_decay(len(errors), 200) + losses,
        )


@dataclass(frozen=True)
class ObservationLog:
    """The actuals received so far, sorted by key.

    `clipped_actuals` is each actual as it entered the exponential means, with outliers clipped.
    """

    keys: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    actuals: Floats = field(default_factory=lambda: np.empty(0))
    clipped_actuals: Floats = field(default_factory=lambda: np.empty(0))

    def look_up(self, keys: Ints) -> tuple[Floats, Floats]:
        """Return the stored actual and its clipped value for each key, or NaN for a new key."""
        indices, exists = self._find(keys)
        values = np.full((2, len(keys)), np.nan)
        values[:, exists] = self.actuals[indices[exists]], self.clipped_actuals[indices[exists]]
        return values[0], values[1]

    def match_duplicates(self, keys: Ints, actuals: Floats) -> Bools:
        """Return which rows equal one of several entries that share a key."""
        starts, stops = (self.keys.searchsorted(keys, side) for side in ("left", "right"))
        matches = np.zeros(len(keys), bool)
        for index in np.flatnonzero(stops - starts > 1):
            matches[index] = actuals[index] in self.actuals[starts[index] : stops[index]]
        return matches

    def insert(self, keys: Ints, actuals: Floats, clipped: Floats) -> Self:
        """Return the log with these rows inserted. They replace entries with the same key."""
        order = np.argsort(keys, kind="stable")
        indices, exists = self._find(keys[order])

        def merge_column(old: Any, new: Any) -> Any:
            old, new = old.copy(), new[order]
            old[indices[exists]] = new[exists]
            return np.insert(old, indices[~exists], new[~exists])

        return type(self)(
            merge_column(self.keys, keys),
            merge_column(self.actuals, actuals),
            merge_column(self.clipped_actuals, clipped),
        )

    def _find(self, keys: Ints) -> tuple[Ints, Bools]:
        indices = self.keys.searchsorted(keys)
        return indices, indices < self.keys.searchsorted(keys, "right")
