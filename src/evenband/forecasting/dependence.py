"""A Gaussian copula that joins forecast errors over leads and series, as in the backtests."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints

_DECAY_EXPONENTS, _DECAY_RATES = (0.05, 0.25, 0.5, 1.0, 2.0), (0.0, 0.04, 0.1, 0.2, 0.5)
_MAX_STANDARDISED_ERROR = 4.0
_MIN_SHOCK_COUNT = 4.0
# Short backtests understate persistence, which makes totals too narrow, so the rate is reduced.
_DECAY_RATE_SHARE = 0.5
_BATCH_CELL_COUNT = 2**20


@dataclass(frozen=True)
class ErrorDependence:
    """The shares of an error's variance that other errors have too. The rest is independent.

    A persistent component has the correlation (h / g) ** `decay_exponent` · exp(`decay_rate` ·
    (h − g)) between the leads h < g. A random walk has the exponent 1/2 and the rate 0, and an
    autoregression has a positive rate.

    Attributes
    ----------
    series_persistent : the share of each series' own persistent component.
    common_persistent : the share of the persistent component of all series.
    common_transient : the share of the component of all series in one period.
    """

    series_persistent: float = 0.5
    common_persistent: float = 0.0
    common_transient: float = 0.0
    decay_exponent: float = 0.5
    decay_rate: float = 0.0

    @classmethod
    def fit(cls, errors: Floats, scales: Floats, series: Ints, origins: Ints, leads: Ints) -> Self:
        """Fit by least squares to the products of errors. Rows count by size, as in a total."""
        if not len(errors):
            return cls()
        standardised = errors / scales
        limit = _MAX_STANDARDISED_ERROR * np.sqrt(np.mean(standardised.clip(-10, 10) ** 2))
        sizes = np.minimum(scales / np.quantile(scales, 0.95), 1)
        values = sizes * standardised.clip(-limit, limit)
        # For each origin and pair of leads: the products and the squares, within and across series.
        parts = []
        order = np.argsort(origins, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(origins[order])) + 1):
            distinct_leads, columns = np.unique(leads[rows], return_inverse=True)
            indices = np.unique(series[rows], return_inverse=True)[1]
            value, size = np.zeros((2, indices.max() + 1, len(distinct_leads)))
            value[indices, columns], size[indices, columns] = values[rows], sizes[rows]
            square = value**2 / np.where(size > 0, size, 1)
            within = value.T @ value, square.T @ size
            across = np.outer(value.sum(0), value.sum(0)), np.outer(square.sum(0), size.sum(0))
            ratios = np.minimum.outer(distinct_leads, distinct_leads) / np.maximum.outer(
                distinct_leads, distinct_leads
            )
            lags = np.abs(np.subtract.outer(distinct_leads, distinct_leads))
            parts.append(np.reshape([ratios, lags, *within, *np.subtract(across, within)], (6, -1)))
        ratios, lags, within_products, within_squares, products, squares = np.hstack(parts)
        is_pair = ratios < 1

        def regress(
            products: Floats, squares: Floats, decay: tuple[float, float]
        ) -> tuple[float, float]:
            """Return the coefficient of the persistent correlation, and the gain in fit."""
            correlations = ratios ** decay[0] * np.exp(-decay[1] * lags) * is_pair
            moment = max(float(products @ correlations), 0.0)
            coefficient = min(moment / max(float(squares @ correlations**2), 1e-12), 1.0)
            return coefficient, coefficient * (2 * moment - coefficient * squares @ correlations**2)

        decay = max(
            product(_DECAY_EXPONENTS, _DECAY_RATES),
            key=lambda each: regress(within_products, within_squares, each)[1],
        )
        persistent = regress(within_products, within_squares, decay)[0]
        shock_count = max(np.ptp(origins) / np.median(leads), _MIN_SHOCK_COUNT)
        common = float(products @ ~is_pair / max(squares @ ~is_pair, 1e-12))
        # What series share over several periods, they also share within one.
        common_persistent = min(regress(products, squares, decay)[0], max(common, 0.0))
        # Independent series show this much by chance, so a smaller estimate counts as none.
        chance_level = 1 / (len(np.unique(series)) * float(shock_count) ** 0.5)
        common_persistent *= 1 - (chance_level / max(common_persistent, chance_level)) ** 2
        # All series see the same few persistent shocks, so about one standard error is added.
        common_persistent = min(common_persistent * (1 + float(shock_count) ** -0.5), 1.0)
        common_transient = float(np.clip(common - common_persistent, 0, 1 - common_persistent))
        series_share = np.clip(
            persistent - common_persistent, 0, 1 - common_persistent - common_transient
        )
        rate = _DECAY_RATE_SHARE * decay[1]
        return cls(float(series_share), common_persistent, common_transient, decay[0], rate)

    def sample_scores(
        self, series: Ints, periods: Ints, leads: Ints, count: int, generator: np.random.Generator
    ) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches of row indices, with `count` joint standard normal draws for each row."""
        distinct_periods, period_indices = np.unique(periods, return_inverse=True)
        shortest_leads = np.full(len(distinct_periods), leads.max())
        np.minimum.at(shortest_leads, period_indices, leads)
        common_leads = distinct_periods - (distinct_periods - shortest_leads).min()
        common = np.sqrt(self.common_persistent) * self._sample_persistent(
            np.zeros(len(distinct_periods), np.int64), common_leads, count, generator
        )
        common += np.sqrt(self.common_transient) * generator.standard_normal(common.shape)
        shared = self.series_persistent + self.common_persistent + self.common_transient

        order = np.lexsort((leads, series))
        starts = np.flatnonzero(np.diff(series[order], prepend=series.min() - 1))
        first_starts = np.unique(starts * count // _BATCH_CELL_COUNT, return_index=True)[1]
        for rows in np.split(order, starts[first_starts[1:]]):
            scores = self._sample_persistent(series[rows], leads[rows], count, generator)
            scores *= np.sqrt(self.series_persistent)
            scores += np.sqrt(max(1 - shared, 0)) * generator.standard_normal(
                scores.shape, np.float32
            )
            yield rows, scores + common[period_indices[rows]]

    def _sample_persistent(
        self, series: Ints, leads: Ints, count: int, generator: np.random.Generator
    ) -> Floats:
        """Return a Markov process along the leads of each series, for rows in that order."""
        draws = generator.standard_normal((len(leads), count), np.float32)
        for row in np.flatnonzero(np.diff(series) == 0) + 1:
            correlation = float(leads[row - 1] / leads[row]) ** self.decay_exponent
            correlation *= math.exp(self.decay_rate * (leads[row - 1] - leads[row]))
            draws[row] = correlation * draws[row - 1] + (1 - correlation**2) ** 0.5 * draws[row]
        return draws
