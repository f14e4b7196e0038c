"""Nested intervals from each row's predicted distribution.

At a threshold r, an interval excludes a predicted mass of e⁻ʳ. An atom is included once half of its
mass is, which minimises each row's deviation from the nominal coverage.
"""

from dataclasses import dataclass

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.sets import Sets
from evenband.methods.auto.mixture import Mixture
from evenband.methods.auto.target import TargetScale

# An end atom is always included if its mass exceeds this fraction of alpha.
_MAX_ATOM_COST = 0.75
# Exceeds the rounding and solver errors, so that a row whose score equals r is covered.
_MARGIN = 1e-10
# Quantiles are linear beyond these log odds, so that every target has a finite signed score.
_MAX_LOG_ODDS = 9.0


@dataclass(frozen=True)
class _Tail:
    """The upper tail of each row. The lower tail is the upper tail of the reflected target."""

    scale: TargetScale
    mixture: Mixture

    def compute_end_mass(self) -> Floats | float:
        """Return the probability of the maximum target if it is an atom, and otherwise 0."""
        if self.scale.high[-2] < np.inf:
            return 0.0
        return self.mixture.compute_survival(self.scale.low[-2:-1])

    def compute_bound(self, tail_mass: Floats) -> Floats:
        """Return the bounds that have the probability `tail_mass` above them."""
        z = self.mixture.invert_survival(tail_mass)
        atom, is_in_cell = self.scale.find_cell(z)
        bound = self.scale.restore(z)
        if is_in_cell.any():
            before = np.minimum(self.scale.before[atom], self.scale.ceiling)
            bound = np.where(
                is_in_cell & (tail_mass > self._compute_mid_survival(atom)), before, bound
            )
        return bound

    def compute_tail_mass(self, y: Floats) -> Floats:
        """Return the maximum tail mass whose bound is at least y."""
        atom = self.scale.atoms.searchsorted(y)
        tail_mass = self.mixture.compute_survival(
            np.maximum(self.scale.latent(y), self.scale.high[atom - 1])
        )
        if (is_in_atom := y > self.scale.before[atom]).any():
            tail_mass = np.where(is_in_atom, self._compute_mid_survival(atom), tail_mass)
        return np.where(y > self.scale.ceiling, 0, tail_mass)

    def _compute_mid_survival(self, atom: Ints) -> Floats:
        low, high = self.scale.low[atom], self.scale.high[atom]
        return (self.mixture.compute_survival(low) + self.mixture.compute_survival(high)) / 2


class MixtureSets(Sets):
    """Nested intervals for a batch of rows. Each contains the row's median, `point`.

    The tails have equal mass, unless an end atom makes that impossible at `alpha`. Below a mass of
    `alpha` / 100 the intervals grow linearly in r, so that every target has a finite score.
    """

    point: Floats

    def __init__(self, scale: TargetScale, mixture: Mixture, alpha: float) -> None:
        self._upper = _Tail(scale, mixture)
        self._lower = _Tail(scale.reflect(), mixture.reflect())
        self._alpha, self._max_threshold = alpha, -np.log(alpha / 100)
        self._latent_median = mixture.invert_survival(np.full(len(mixture.weights), 0.5))
        self.point = scale.restore(self._latent_median)
        lower_extra, upper_extra = (
            _compute_extra_tail_fraction(tail.compute_end_mass() / alpha)
            for tail in (self._lower, self._upper)
        )
        self._lower_fraction = np.broadcast_to(
            (0.5 + lower_extra - upper_extra).clip(1e-3, 1 - 1e-3), self.point.shape
        )

    def certain(self) -> Bools:
        """Return a mask of the rows where one atom has a mass of at least 1 − alpha."""
        return self._compute_mass_at_point() >= 1 - self._alpha

    def least_threshold(self, alpha: float) -> Floats | float:
        """Return −log(alpha) for rows that are predicted to within the target's grid step.

        A single value may cover such rows on average, but undercovers those near a cell boundary.
        """
        scale = self._upper.scale
        if not scale.rounded:
            return -np.inf
        is_interior = (scale.floor < self.point) & (self.point < scale.ceiling)
        return np.where(
            is_interior & (self._compute_mass_at_point() > 0.5), -np.log(alpha), -np.inf
        )

    def score(self, y: Floats) -> Floats:
        y = self._upper.scale.snap_to_atoms(y)
        above = self._upper.compute_tail_mass(y) / (1 - self._lower_fraction)
        below = self._lower.compute_tail_mass(-y) / self._lower_fraction
        miscoverage = np.select([y > self.point, y < self.point], [above, below], 1.0)
        lower, upper = self._compute_endpoints(self._max_threshold)
        excess = np.maximum(lower - y, y - upper)
        return np.where(
            excess > 0,
            self._max_threshold + excess,
            -np.log(miscoverage.clip(self._alpha / 100, 1)),
        )

    def bounds(self, r: Floats) -> tuple[Floats, Floats]:
        r = r * (1 + 1e-14) + _MARGIN
        lower, upper = self._compute_endpoints(np.minimum(r, self._max_threshold))
        growth = np.maximum(r - self._max_threshold, 0) + 2e-13
        return lower - growth - 1e-13 * np.abs(lower), upper + growth + 1e-13 * np.abs(upper)

    def signed_score(self, y: Floats, uniforms: Floats) -> Floats:
        """Return the log odds of the predicted mass below y: the probability integral transform.

        At an atom, `uniforms` randomise the result over the atom's mass.
        """
        scale, mixture = self._upper.scale, self._upper.mixture
        y = scale.snap_to_atoms(y)
        atom = scale.atoms.searchsorted(y)
        z = np.minimum(np.maximum(scale.latent(y), scale.high[atom - 1]), scale.low[atom])
        above = mixture.compute_survival(z)
        if (is_atom := scale.atoms[atom] == y).any():
            mass = mixture.compute_survival(scale.low[atom]) - mixture.compute_survival(
                scale.high[atom]
            )
            above = np.where(
                is_atom, mixture.compute_survival(scale.low[atom]) - uniforms * mass, above
            )
        above = above.clip(1e-12, 1 - 1e-12)
        log_odds = np.log((1 - above) / above).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        lowest, highest = self._invert_log_odds(
            np.outer([-_MAX_LOG_ODDS, _MAX_LOG_ODDS], np.ones(len(y)))
        )
        log_odds = np.where(y > highest, _MAX_LOG_ODDS + (y - highest), log_odds)
        return np.where(y < lowest, -_MAX_LOG_ODDS - (lowest - y), log_odds)

    def quantile(self, s: Floats) -> Floats:
        log_odds = s.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return self._invert_log_odds(log_odds) + (s - log_odds)

    def _compute_mass_at_point(self) -> Floats:
        scale, mixture = self._upper.scale, self._upper.mixture
        atom, is_in_cell = scale.find_cell(self._latent_median)
        return is_in_cell * (
            mixture.compute_survival(scale.low[atom]) - mixture.compute_survival(scale.high[atom])
        )

    def _invert_log_odds(self, log_odds: Floats) -> Floats:
        tails = 1 / (1 + np.exp(log_odds))
        return self._upper.scale.restore(self._upper.mixture.invert_survival_levels(tails))

    def _compute_endpoints(self, r: Floats | float) -> tuple[Floats, Floats]:
        lower = -self._lower.compute_bound(np.exp(-r) * self._lower_fraction)
        upper = self._upper.compute_bound(np.exp(-r) * (1 - self._lower_fraction))
        return np.minimum(lower, self.point), np.maximum(upper, self.point)


def _compute_extra_tail_fraction(cost: Floats | float) -> Floats:
    """Return a tail's fraction of alpha, minus 0.5, given its end atom's mass over alpha."""
    return np.where(cost > _MAX_ATOM_COST, -0.5, np.maximum(cost - 0.5, 0))
