"""Quantile functions that are known at `LEVELS`, with exponential tails beyond them."""

from functools import cache

import numpy as np
from scipy.special import gammaincinv, logit, ndtr, ndtri

from evenband.arrays import Floats

LEVELS = np.array([0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.99])
"""The levels of every expert's quantiles."""

MEDIAN_INDEX = len(LEVELS) // 2
NORMAL_QUANTILES = ndtri(LEVELS)

_MAX_LOG_ODDS = 30.0
_VARIATION_GRID = np.geomspace(1e-3, 30, 160)


def interpolate_quantiles(quantiles: Floats, levels: Floats) -> Floats:
    """Return quantiles at `levels`, of shape (k,) or (rows, k), linear in the log odds."""
    knots, log_odds = logit(LEVELS), logit(levels).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    left = (knots.searchsorted(log_odds, "right") - 1).clip(0, len(knots) - 2)
    fractions = (log_odds - knots[left]) / np.diff(knots)[left]
    rows = np.arange(len(quantiles))[:, None]
    return quantiles[rows, left] + fractions * np.diff(quantiles, axis=1)[rows, left]


def integrate_quantiles(quantiles: Floats) -> Floats:
    """Return the mean of each row's distribution."""
    medians = quantiles[:, MEDIAN_INDEX]
    return medians + (quantiles - medians[:, None]) @ _get_integration_weights()


def compute_pinball_losses(quantiles: Floats, y: Floats, levels: Floats = LEVELS) -> Floats:
    """Return the loss of each row and level."""
    errors = y[:, None] - quantiles
    return errors * (levels - (errors < 0))


def compute_gamma_quantiles(means: Floats, scales: Floats) -> Floats:
    """Return the quantiles of gamma distributions with these means and standard deviations."""
    variations = (scales / np.maximum(means, 1e-300)).clip(*_VARIATION_GRID[[0, -1]])
    positions = np.interp(np.log(variations), np.log(_VARIATION_GRID), range(len(_VARIATION_GRID)))
    left = positions.astype(int).clip(max=len(_VARIATION_GRID) - 2)
    table, fractions = _tabulate_gamma_quantiles(), (positions - left)[:, None]
    standardised = (1 - fractions) * table[left] + fractions * table[left + 1]
    scales = np.minimum(scales, _VARIATION_GRID[-1] * means)
    return (means[:, None] + scales[:, None] * standardised).clip(0)


@cache
def _tabulate_gamma_quantiles() -> Floats:
    variations = _VARIATION_GRID[:, None]
    return (gammaincinv(variations**-2, LEVELS) * variations**2 - 1) / variations


@cache
def _get_integration_weights() -> Floats:
    edges = ndtr(np.linspace(-5, 5, 401))
    levels = (edges[1:] + edges[:-1]) / 2
    return interpolate_quantiles(np.eye(len(LEVELS)), levels) @ np.diff(edges)
