"""The conformal quantiles of one set of calibration scores, which may be weighted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.rank import compute_rank

# Exceeds the rounding error of a product or a sum of weights.
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Scores:
    """The scores of one calibration group.

    Attributes
    ----------
    values : the scores.
    weights : for dependent rows, 1 / (the number of rows with the same group id).
    sample_weights : the user's weights, divided by their maximum. The test row has the weight 1
        (Tibshirani, Barber, Candès and Ramdas 2019).
    """

    values: Floats
    weights: Floats | None = None
    sample_weights: Floats | None = None

    @classmethod
    def select(
        cls, values: Floats, rows: Any, group_ids: Ints | None, sample_weights: Floats | None
    ) -> Self:
        """Return the scores at the index `rows`, weighted relative to one another."""
        if sample_weights is not None:
            sample_weights = sample_weights[rows] / sample_weights[rows].max(initial=0)
        return cls(values[rows], compute_group_weights(group_ids, rows), sample_weights)

    @cached_property
    def size(self) -> int:
        """The number of independent scores, in units of the test row's weight."""
        return int(self._total_weight + 1e-6)

    @cached_property
    def weightings(self) -> list[tuple[Floats, float]]:
        """Each weighting that a quantile must hold for: the rows' weights, and the test row's.

        Dependent rows have two. The first is hierarchical conformal prediction (Lee, Barber and
        Willett 2023), which holds for a row of a new group. The second ignores the group ids, since
        large groups may have larger scores.
        """
        weights = np.ones(len(self.values)) if self.sample_weights is None else self.sample_weights
        if self.weights is None:
            return [(weights, 1.0)]
        return [(weights * self.weights, 1.0), (weights, weights.sum() / self._total_weight)]

    @cached_property
    def negated(self) -> "Scores":
        """The scores whose upper quantiles are minus the lower quantiles of these."""
        return Scores(-self.values, self.weights, self.sample_weights)

    def compute_threshold(self, alpha: float) -> float:
        """Return the conformal quantile at 1 − alpha, or infinity if there are too few scores."""
        k = compute_rank(self.size, alpha)
        if k > self.size:
            return np.inf
        if self.weights is None and self.sample_weights is None:
            return float(self._sorted_values[k - 1])
        return float(self.compute_upper_quantile(np.array(1 - alpha)))

    def compute_upper_quantile(self, levels: Floats) -> Floats:
        """Return upper bounds on a new score that hold with the probabilities `levels`.

        An unsupported level returns the maximum score.
        """
        required_weight = levels * (self._total_weight + 1) - _ROUNDING_TOLERANCE
        if self.weights is None and self.sample_weights is None:
            index = np.ceil(required_weight).astype(np.intp) - 1
        else:
            index = self._cumulative_weights.searchsorted(required_weight)
        return self._sorted_values[index.clip(0, len(self.values) - 1)]

    def compute_quantile(self, levels: Floats) -> Floats:
        """Return an upper bound for each level ≥ 0.5, and a lower bound for each other level."""
        return np.where(
            levels >= 0.5,
            self.compute_upper_quantile(levels),
            -self.negated.compute_upper_quantile(1 - levels),
        )

    def supports(self, levels: Floats) -> Bools:
        """Return whether there are enough scores to guarantee `quantile` at each level."""
        return np.maximum(levels, 1 - levels) * (self.size + 1) - _ROUNDING_TOLERANCE <= self.size

    @cached_property
    def _total_weight(self) -> float:
        if self.sample_weights is None:
            return len(self.values) if self.weights is None else round(self.weights.sum())
        return float((self.sample_weights * (1 if self.weights is None else self.weights)).sum())

    @cached_property
    def _sorted_values(self) -> Floats:
        return np.sort(self.values)

    @cached_property
    def _cumulative_weights(self) -> Floats:
        """The minimum over `weightings` of the weight up to each sorted score."""
        order = self.values.argsort()
        return np.min([weights[order].cumsum() / unit for weights, unit in self.weightings], axis=0)


def compute_group_weights(group_ids: Ints | None, rows: Any = slice(None)) -> Floats | None:
    """Return, for each of `rows`, 1 / (the number of them with the same group id)."""
    if group_ids is None:
        return None
    _, codes, counts = np.unique(group_ids[rows], return_inverse=True, return_counts=True)
    return 1 / counts[codes]
