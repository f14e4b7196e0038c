"""Full conformal prediction with ridge regression, in closed form. Vovk et al. 2005.

Add a new row x with target ŷ + t to n calibration rows and refit. Up to a common factor, its
residual is t, and row i's is eᵢ(1 + h) − gᵢt. Here eᵢ is the residual before refitting,
h = x'A⁻¹x and gᵢ = xᵢ'A⁻¹x, with A = X'X + λI. The target is in the set if fewer than k rows have
a smaller absolute residual.

A feature in which only one of those n + 1 rows differs from the others is excluded. It would fit
that row exactly for any target, which would make its interval unbounded or very wide.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.conformal.rank import compute_rank, require_scores
from evenband.core.parallel import split_into_blocks

_CELL_BATCH_SIZE = 2**16


@dataclass(frozen=True)
class ConformalRidge:
    """A ridge fit on the calibration rows, with an intercept that is not penalised."""

    design: Floats
    inverse: Floats
    coefficients: Floats
    residuals: Floats
    penalty: float = 0.0
    redundant: Ints = field(default_factory=lambda: np.empty(0, int))
    lone_features: Ints = field(default_factory=lambda: np.empty(0, int))
    """The features in which exactly one calibration row differs from the median."""

    @classmethod
    def fit(
        cls, x: Floats, y: Floats, penalty: float, redundant: Any = (), joined: Any = ()
    ) -> Self:
        """Fit the calibration rows, without the `redundant` features.

        `joined` lists the `lone_features` in which the new row also differs from the median.
        """
        non_median_counts, redundant = _count_non_median_rows(x), np.array(redundant, int)
        non_median_counts[np.array(joined, int)] += 1
        non_median_counts[redundant] = 0
        design, is_used = _append_intercept(x), np.append(non_median_counts > 1, True)
        gram = design.T @ design + np.diag([penalty] * x.shape[1] + [0.0])
        inverse = np.zeros_like(gram)
        inverse[np.ix_(is_used, is_used)] = np.linalg.inv(gram[np.ix_(is_used, is_used)])
        coefficients = inverse @ (design.T @ y)
        residuals = y - design @ coefficients
        singleton_features = np.flatnonzero(non_median_counts == 1)
        return cls(design, inverse, coefficients, residuals, penalty, redundant, singleton_features)

    def interval(self, x: Floats, alpha: float) -> tuple[Floats, Floats]:
        _, lower, upper = self.estimate(x, alpha)
        return lower, upper

    def estimate(self, x: Floats, alpha: float) -> Floats:
        """Return each row's prediction and the hull of its set, with the shape (3, rows)."""
        result, singleton_features = np.array(self._compute_hull(x, alpha)), self.lone_features
        is_non_median = (
            x[:, singleton_features] != np.median(self.design[:, singleton_features], axis=0)
            if len(singleton_features)
            else x[:, :0]
        )
        for pattern in (
            np.unique(is_non_median[is_non_median.any(axis=1)], axis=0)
            if is_non_median.any()
            else ()
        ):
            y = self.design @ self.coefficients + self.residuals
            refitted = self.fit(
                self.design[:, :-1], y, self.penalty, self.redundant, singleton_features[pattern]
            )
            rows = (is_non_median == pattern).all(axis=1)
            result[:, rows] = refitted._compute_hull(x[rows], alpha)
        return result

    def _compute_hull(self, x: Floats, alpha: float) -> tuple[Floats, Floats, Floats]:
        """Return the predictions and the bounds. A row of very high leverage may be unbounded."""
        n = len(self.residuals)
        require_scores(n, alpha)
        k, new_design = compute_rank(n, alpha), _append_intercept(x)
        solved = new_design @ self.inverse
        signed_design = self.design.T * np.where(self.residuals < 0, -1.0, 1.0)
        magnitudes = np.abs(self.residuals)
        lower_extent, upper_extent = np.empty(len(x)), np.empty(len(x))
        for rows in split_into_blocks(len(x), max(_CELL_BATCH_SIZE // n, 16)):
            influence = solved[rows] @ signed_design
            lower_extent[rows] = _compute_extent(magnitudes, -influence, k)
            upper_extent[rows] = _compute_extent(magnitudes, influence, k)
        # The margin covers a row that ties with the k-th residual, despite rounding in the inverse.
        leverage_factor = (1 + np.einsum("ij,ij->i", solved, new_design)) * (1 + 1e-10)
        centre = new_design @ self.coefficients
        return (
            centre,
            centre - leverage_factor * lower_extent,
            centre + leverage_factor * upper_extent,
        )


def redundant_features(x: Floats) -> Ints:
    """Return the features that are linear in sparser ones, such as the modal label's indicator.

    With a full set of indicators, a row whose label is absent from calibration is fitted exactly.
    """
    if len(x) <= 2 * x.shape[1]:
        return np.empty(0, int)
    order = np.argsort(_count_non_median_rows(x), kind="stable")
    residual_norms = np.diagonal(np.linalg.qr((x - x.mean(axis=0))[:, order], mode="r"))
    return order[np.abs(residual_norms) < 1e-9 * np.sqrt(len(x))]


def _count_non_median_rows(x: Floats) -> Ints:
    return np.count_nonzero(x != np.median(x, axis=0), axis=0)


def _append_intercept(x: Floats) -> Floats:
    return np.column_stack([x, np.ones(len(x))])


def _compute_extent(magnitudes: Floats, influence: Floats, k: int) -> Floats:
    """Return each new row's largest t ≥ 0 with fewer than k of |magnitude − influence·t| below t.

    A calibration residual drops below t at t = magnitude / (1 + influence). If influence > 1, it
    exceeds t again from magnitude / (influence − 1), so the set may be disconnected.
    """
    entry_points = np.divide(
        magnitudes, 1 + influence, out=np.full(influence.shape, np.inf), where=influence > -1
    )
    entry_points.partition(k - 1)
    extent = entry_points[:, k - 1].copy()
    for row in np.flatnonzero(influence.max(axis=1) > 1):
        is_steep = influence[row] > 1
        exit_points = np.sort(magnitudes[is_steep] / (influence[row, is_steep] - 1))
        ends = np.append(np.sort(entry_points[row, k - 1 :]), np.inf)
        is_conforming = np.searchsorted(exit_points, ends, side="right") >= np.arange(len(ends))
        extent[row] = ends[is_conforming][-1]
    return extent
