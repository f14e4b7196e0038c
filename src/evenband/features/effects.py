"""Each label's effect on the target, adjusted for the other columns.

A label's plain mean target also holds whatever the other columns did in its few rows. So effects
come from an additive model, fitted by backfitting, in which every other feature is cut into bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints

_BIN_COUNT, _SWEEP_COUNT, _SAMPLE_SIZE = 24, 5, 20_000


@dataclass(frozen=True)
class Supervision:
    """The training targets, their cross-fitting `folds`, and the `features` that need no target."""

    y: Floats
    folds: Ints
    seed: int
    features: Sequence[Floats]

    @cached_property
    def normal_scores(self) -> Floats:
        """The standard normal quantiles of the targets' ranks."""
        return _compute_normal_scores(self.y)

    @cached_property
    def residuals(self) -> Floats:
        """What an additive model of `features` leaves of `normal_scores`."""
        return _backfit([*map(_assign_bins, self.features)], self.normal_scores)[1]


def estimate_label_effects(
    labels: Sequence[Ints], others: Sequence[Floats], y: Floats, folds: Ints
) -> list[tuple[Floats, Floats]]:
    """Return, for each column of codes, each code's effect, and each row's from the other folds."""
    factors = [*labels, *map(_assign_bins, others)]
    sample = slice(None, None, len(y) // _SAMPLE_SIZE + 1)
    sampled = [codes[sample] for codes in factors]
    # Effects may be additive in the target's units, or only in its normal scores.
    ordered, extremes = np.sort(y), len(y) // 200 + 1
    clipped = y.clip(ordered[extremes], ordered[-1 - extremes])
    scales = [clipped, _compute_normal_scores(y)]
    scales = [np.asarray(z - z.mean()) / z.std() for z in scales if np.ptp(z)] or [np.zeros(len(y))]
    z = min(scales, key=lambda z: _backfit(sampled, z[sample])[1].var())

    effects, residuals = _backfit(factors, z)
    pairs = list(zip(effects, labels, strict=False))
    partial_residuals = residuals + sum(effect[codes] for effect, codes in pairs)
    out_of_fold = np.zeros((len(labels), len(y)))
    for fold in np.unique(folds):
        is_holdout = folds == fold
        fold_effects, _ = _backfit(
            [codes[~is_holdout] for codes in labels], partial_residuals[~is_holdout]
        )
        for row, effect, codes in zip(out_of_fold, fold_effects, labels, strict=True):
            row[is_holdout] = np.append(effect, 0)[codes[is_holdout].clip(max=len(effect))]
    return list(zip(effects, out_of_fold, strict=False))


def _compute_normal_scores(y: Floats) -> Floats:
    from scipy.special import ndtri

    return np.asarray(ndtri((pd.Series(y).rank() - 0.5) / len(y)))


def _assign_bins(values: Floats) -> Ints:
    """Return each value's quantile bin. Missing values sort last."""
    sample = np.sort(values[:: len(values) // _SAMPLE_SIZE + 1])
    cuts = np.unique(sample[np.arange(1, _BIN_COUNT) * len(sample) // _BIN_COUNT])
    return cuts.searchsorted(values).astype(np.uint8)


def _backfit(factors: Sequence[Ints], z: Floats) -> tuple[list[Floats], Floats]:
    """Return each factor's effects, and the residuals."""
    residuals, counts = z - z.mean(), [np.bincount(codes) for codes in factors]
    effects: list[Floats] = [np.zeros(len(each)) for each in counts]
    for _ in range(_SWEEP_COUNT):
        for i, codes in enumerate(factors):
            sums = np.bincount(codes, residuals) + counts[i] * effects[i]
            residuals += effects[i][codes]
            effects[i] = _shrink_means(sums, counts[i], residuals @ residuals)
            residuals -= effects[i][codes]
    return effects, residuals


def _shrink_means(sums: Floats, counts: Ints, squares: float) -> Floats:
    """Return the levels' means, shrunk by empirical Bayes as in a one-way random-effects model."""
    rows, levels = counts.sum(), np.count_nonzero(counts)
    between = (sums**2 / counts.clip(1)).sum()
    # The added rows keep labels that are nearly all unique from seeming to explain everything.
    noise = (max(squares - between, 0) + 10 * squares / rows) / (rows - levels + 10)
    signal = max(between - levels * noise, 1e-3 * noise) / rows
    return sums * signal / (counts * signal + noise + 1e-300)
