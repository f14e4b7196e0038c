"""Conformal calibration of the blended quantiles by lead."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.forecasting.distribution import LEVELS, MEDIAN_INDEX

# With this many expected misses, a lead's own conformal quantile counts as much as its prior.
_PRIOR_MISS_COUNT = 30.0
# Narrowing needs more evidence: it costs more if wrong, and the folds have had less data.
_NARROWING_PRIOR_RATIO = 2.5
_MAX_FACTOR = 4.0
# Series share shocks, so those of one period are worth at most this many independent errors.
_MAX_INDEPENDENT_SERIES = 12


@dataclass(frozen=True)
class LeadCalibration:
    """Factors on each quantile's distance from the median, at the leads 1, 2, 4, and so on.

    A row's score is its error over that distance, so every series counts on its own scale. Both
    tails share a factor, because the side that a backtest missed on seldom repeats. Each lead's
    conformal quantile is shrunk towards that of the lead before, and the last one serves all
    longer leads. `log_factors` has the shape (leads, levels).
    """

    log_factors: Floats

    @classmethod
    def fit(
        cls, quantiles: Floats, y: Floats, series: Ints, periods: Ints, leads: Ints, floor: float
    ) -> Self:
        octaves = np.log2(leads)
        log_factors = np.zeros((int(np.ceil(octaves.max(initial=0))) + 2, len(LEVELS)))
        medians = quantiles[:, MEDIAN_INDEX, None]
        distances = np.abs(quantiles - medians)
        # A bound on the floor or on the median does not depend on the factor.
        is_informative = (distances > 0) & (quantiles > floor)
        scores = np.sign(LEVELS - 0.5) * (y[:, None] - medians) / np.where(distances, distances, 1)
        for knot in range(1, len(log_factors)):
            kernel = 1 - np.abs(octaves - (knot - 1)) / 1.5
            rows = np.flatnonzero(kernel > 0)
            error_count = count_independent_errors(series[rows], periods[rows], leads[rows])
            inner_change = 0.0
            for step in range(1, MEDIAN_INDEX + 1):
                pair, tail = [MEDIAN_INDEX - step, MEDIAN_INDEX + step], LEVELS[MEDIAN_INDEX - step]
                previous = log_factors[knot - 1, pair[0]]
                log_factor, is_used = previous + inner_change, is_informative[rows][:, pair]
                if is_used.any():
                    miss_count = tail * error_count * is_used.sum() / len(rows)
                    factor = np.quantile(
                        scores[rows][:, pair][is_used],
                        1 - tail,
                        weights=(kernel[rows, None] * is_used)[is_used],
                        method="inverted_cdf",
                    )
                    target = np.log(np.clip(factor, 1 / _MAX_FACTOR, _MAX_FACTOR))
                    prior_count = _PRIOR_MISS_COUNT * (_NARROWING_PRIOR_RATIO if target < 0 else 1)
                    log_factor += (target - log_factor) * miss_count / (miss_count + prior_count)
                log_factors[knot, pair] = log_factor
                # The quartiles mostly reflect the median's bias, which the tails do not share.
                inner_change = (log_factor - previous) * (step > 1)
        return cls(log_factors[1:])

    def apply(self, quantiles: Floats, leads: Ints) -> Floats:
        """Return the calibrated quantiles, in increasing order."""
        knots = np.arange(len(self.log_factors))
        log_factors = [np.interp(np.log2(leads), knots, each) for each in self.log_factors.T]
        medians = quantiles[:, MEDIAN_INDEX, None]
        return np.sort(medians + (quantiles - medians) * np.exp(log_factors).T, axis=1)


def count_independent_errors(series: Ints, periods: Ints, leads: Ints) -> float:
    """Return about how many independent errors some backtest rows are worth.

    Errors at lead h overlap, so a series counts once in each block of h/2 periods.
    """
    if not len(leads):
        return 0.0
    blocks = (periods - periods.min()) // max(int(np.median(leads)) // 2, 1)
    pairs = np.unique(blocks * (series.max() + 1) + series)
    series_counts = np.bincount(pairs // (series.max() + 1))
    return float(
        np.sum(series_counts / (1 + (series_counts - 1).clip(0) / _MAX_INDEPENDENT_SERIES))
    )
