"""Feature encodings for `auto`'s learners."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator

_TOP_FEATURE_COUNT, _KNOT_COUNT = 48, 256
_TOTAL_RAMP_RANGE, _MAX_RAMPS_PER_FEATURE = (64, 128), 32
# Smooth learners extrapolate by this fraction of a feature's training range.
_EXTRAPOLATION_FRACTION = 0.25
# Quantiles and moments are estimated from at most _MAX_SAMPLE_ROWS rows.
_MAX_SAMPLE_ROWS, _ROW_BATCH_SIZE = 100_000, 4096


@dataclass(frozen=True)
class Ramps:
    """The piecewise linear encoding of Gorishniy et al. 2022.

    It lets a small network fit a step in one feature.
    """

    features: Ints
    starts: Floats
    lengths: Floats

    @classmethod
    def fit(cls, x: Floats, knots: Sequence[Floats], order: Ints, importance: Floats) -> Self:
        """Return ramps between quantiles, allocated to features in proportion to √importance."""
        fractions = np.sqrt(importance[order]) / np.sqrt(importance[order]).sum()
        ramp_budget = np.clip(1.5 * np.sqrt(len(x)), *_TOTAL_RAMP_RANGE)
        ramps = [np.empty((3, 0))]
        for i, count in enumerate(
            (ramp_budget * fractions).astype(int).clip(max=_MAX_RAMPS_PER_FEATURE)
        ):
            values = np.quantile(x[:, order[i]], np.linspace(0, 1, count + 1), method="lower")
            if len(breakpoints := np.unique(np.interp(values, *knots[i]))) > 2:
                ramps.append(
                    np.stack(
                        [np.full(len(breakpoints) - 1, i), breakpoints[:-1], np.diff(breakpoints)]
                    )
                )
        features, starts, lengths = np.hstack(ramps)
        return cls(features.astype(np.intp), starts, lengths)

    def encode(self, ranks: Floats) -> Floats:
        ramps = ranks[:, self.features]
        ramps -= self.starts + self.lengths / 2
        ramps *= 2 / self.lengths
        return ramps.clip(-1, 1, out=ramps)


@dataclass(frozen=True)
class Encoding:
    """The training statistics that `Features` uses.

    Features are clipped to [`low`, `high`]. `centre` and `scale` standardise their asinh.
    `top_indices` indexes the top features by importance. Each has `knots` of shape (2, n): values,
    then ranks.
    """

    low: Floats
    high: Floats
    centre: Floats
    scale: Floats
    top_indices: Ints
    knots: list[Floats]
    ramps: Ramps

    @classmethod
    def fit(cls, x: Floats, importance: Floats, seed: int) -> Self:
        order = np.argsort(-importance, kind="stable")[:_TOP_FEATURE_COUNT]
        low, high = x.min(axis=0), x.max(axis=0)
        margin = _EXTRAPOLATION_FRACTION * (high - low)
        if len(x) > _MAX_SAMPLE_ROWS:
            x = x[
                create_generator(seed, "encoding").choice(len(x), _MAX_SAMPLE_ROWS, replace=False)
            ]
        transformed = np.arcsinh(x)
        knots = [_compute_rank_knots(x[:, feature]) for feature in order]
        return cls(
            low=low - margin,
            high=high + margin,
            centre=transformed.mean(axis=0),
            scale=transformed.std(axis=0) + 0.05,
            top_indices=order,
            knots=knots,
            ramps=Ramps.fit(x, knots, order, importance),
        )


@dataclass(frozen=True)
class Features:
    """A batch of rows, with each encoding computed on first use."""

    encoding: Encoding
    raw: Floats

    def take(self, rows: Ints | slice) -> "Features":
        return Features(self.encoding, self.raw[rows])

    def encode_in_blocks(self, encode: Callable[["Features"], Floats]) -> Floats:
        """Return `encode` of all rows in float32, block by block to limit memory."""
        width = encode(self.take(slice(1))).shape[1]
        result = np.empty((len(self.raw), width), np.float32)
        for rows in split_into_blocks(len(result), _ROW_BATCH_SIZE):
            result[rows] = encode(self.take(rows))
        return result

    @cached_property
    def clipped(self) -> Floats:
        """All features, clipped to the extended training range."""
        return self.raw.clip(self.encoding.low, self.encoding.high)

    @cached_property
    def asinh_scaled(self) -> Floats:
        """The standardised asinh of all clipped features."""
        return (np.arcsinh(self.clipped) - self.encoding.centre) / self.encoding.scale

    @cached_property
    def top_features(self) -> Floats:
        """The columns of `asinh_scaled` for the top features, by descending importance."""
        return self.asinh_scaled[:, self.encoding.top_indices]

    @cached_property
    def ranks(self) -> Floats:
        """The standardised training quantiles of the top features."""
        pairs = zip(self.encoding.top_indices, self.encoding.knots, strict=True)
        return np.array([np.interp(self.raw[:, i], *knots) for i, knots in pairs]).T

    @cached_property
    def ramps(self) -> Floats:
        """Ramps that rise from −1 to 1 between quantiles of the top features."""
        return self.encoding.ramps.encode(self.ranks)


def compute_whitening_matrix(x: Floats, variance_floor: float) -> Floats:
    """Return the ZCA whitening matrix of x, with `variance_floor` added to each eigenvalue."""
    variances, eigenvectors = np.linalg.eigh((x.T @ x / len(x)).astype(np.float64))
    return eigenvectors / np.sqrt(variances.clip(0) + variance_floor) @ eigenvectors.T


def _compute_rank_knots(values: Floats) -> Floats:
    """Return knots for `np.interp` that turn values into standardised mid-ranks."""
    sorted_values = np.sort(values)
    knots = np.unique(
        sorted_values[np.linspace(0, len(sorted_values) - 1, _KNOT_COUNT).astype(int)]
    )
    ranks = (
        (sorted_values.searchsorted(knots) + sorted_values.searchsorted(knots, "right"))
        / 2
        / len(sorted_values)
    )
    training_ranks = np.interp(sorted_values, knots, ranks)
    return np.stack([knots, (ranks - training_ranks.mean()) / max(training_ranks.std(), 0.1)])
