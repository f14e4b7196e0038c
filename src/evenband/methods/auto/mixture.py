"""A mixture of logistic distributions for each row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenband.arrays import Floats
from evenband.core.compiling import kernel


@dataclass(frozen=True)
class Mixture:
    """Mixture parameters, each with shape (rows, components)."""

    weights: Floats
    centres: Floats
    scales: Floats

    def compute_survival(self, z: Floats) -> Floats:
        """Return P(Z > z)."""
        standardised = ((z[:, None] - self.centres) / self.scales).clip(max=700)
        return (self.weights / (1 + np.exp(standardised))).sum(axis=1)

    def invert_survival(self, tail: Floats) -> Floats:
        """Return the z with P(Z > z) = tail."""
        return self.invert_survival_levels(tail[None])[0]

    def invert_survival_levels(self, tails: Floats) -> Floats:
        """Return `invert_survival` for each row of `tails`, which has shape (levels, rows)."""
        return _solve_quantiles(
            self.weights, self.centres, self.scales, np.ascontiguousarray(tails)
        )

    def reflect(self) -> Self:
        """Return the distribution of −Z."""
        return type(self)(self.weights, -self.centres, self.scales)


@kernel
def _solve_quantiles(weights: Floats, centres: Floats, scales: Floats, tails: Floats) -> Floats:
    """Solve by Halley's method on the log odds, with bisection where it converges slowly.

    The components' quantiles bracket the root. Each level is warm-started from the previous one.
    """
    points = np.empty(tails.shape)
    for i in range(tails.shape[1]):
        previous_odds, slope, z = 0.0, 0.0, 0.0
        for level in range(len(tails)):
            target_odds = np.log((1 - tails[level, i]) / tails[level, i])
            low, high, mean = np.inf, -np.inf, 0.0
            for k in range(weights.shape[1]):
                component_quantile = centres[i, k] + scales[i, k] * target_odds
                low = min(low, component_quantile)
                high = max(high, component_quantile)
                mean = mean + weights[i, k] * component_quantile
            z += (target_odds - previous_odds) * slope
            if level == 0 or not low < z < high:
                z = mean
            last_step = step_before = np.inf
            for _ in range(200):
                log_odds, slope, curvature = _compute_log_odds(weights[i], centres[i], scales[i], z)
                error = target_odds - log_odds
                low, high = (z, high) if error > 0 else (low, z)
                step = error * slope / max(1 + error * slope * curvature / 2, 0.5)
                # Convergence is cubic, so the next error is negligible.
                if abs(error) < 1e-6 and abs(step * curvature) < 1e-5:
                    z += step
                    break
                if not low < z + step < high or abs(step) > abs(step_before) / 2:
                    step = (low + high) / 2 - z
                if z + step == z:
                    break
                z, step_before, last_step = z + step, last_step, step
            points[level, i], previous_odds = z, target_odds
    return points


@kernel
def _compute_log_odds(
    weights: Floats, centres: Floats, scales: Floats, z: float
) -> tuple[float, float, float]:
    """Return f = log(P(Z < z) / P(Z > z)), then 1 / f′, then f″ / f′."""
    above, below, density, density_slope = 1e-300, 1e-300, 1e-300, 0.0
    for k in range(len(weights)):
        inverse_scale = 1 / scales[k]
        odds = np.exp(min((z - centres[k]) * inverse_scale, 700.0))
        upper = 1 / (1 + odds)
        lower = odds * upper
        component_density = weights[k] * upper * lower * inverse_scale
        above += weights[k] * upper
        below += weights[k] * lower
        density += component_density
        density_slope += component_density * (upper - lower) * inverse_scale
    slope = above * below / density
    return (
        np.log(below / above),
        slope,
        density_slope / density - (above - below) / max(slope, 1e-300),
    )
