"""The predictions of built-in methods: nested intervals per row, indexed by a threshold."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.calibrator import Calibrator
from evenband.core.parallel import map_in_threads, split_into_blocks

Result = TypeVar("Result")


class Sets(ABC):
    """The intervals of some rows. A target is inside `bounds(r)` if its `score` is at most r.

    Attributes
    ----------
    point : each row's point prediction, or None if the method has none.
    bins : each row's Mondrian bin, which is calibrated separately, or None.
    """

    point: Floats | None = None
    bins: Ints | None = None

    @abstractmethod
    def score(self, y: Floats) -> Floats:
        """Return the smallest threshold whose interval contains y, for each row."""

    @abstractmethod
    def bounds(self, r: Floats) -> tuple[Floats, Floats]:
        """Return the closed intervals at the threshold r, which may be one for each row."""

    def least_threshold(self, alpha: float) -> Floats | float:
        """Return a lower limit on each row's threshold. Raising one preserves the guarantee."""
        return -np.inf

    def certain(self) -> Bools | None:
        """Return a mask of the rows that a single value covers at the method's level, or None."""
        return None

    def signed_score(self, y: Floats, uniforms: Floats) -> Floats:
        """Return a score that increases with y. `uniforms` break ties at atoms.

        The default assumes intervals that are symmetric around `point`.
        """
        assert self.point is not None
        return np.copysign(self.score(y), y - self.point)

    def quantile(self, s: Floats) -> Floats:
        """Return the targets whose signed scores are s, of shape (levels, rows)."""
        lower, upper = self.bounds(np.abs(s))
        return np.where(s < 0, lower, upper)


class ScoredPredictor(ABC):
    """A fitted method that returns `Sets`, which a `Calibrator` calibrates."""

    rows_at_once: ClassVar[int] = 2**20
    """Longer inputs are split into blocks of this size, which are processed in parallel."""

    @abstractmethod
    def sets(self, x: Floats) -> Sets:
        """Return the nested intervals of the rows x."""

    @property
    def has_distribution(self) -> bool:
        """Whether `Sets.signed_score` and `Sets.quantile` describe a distribution."""
        return False

    def calibrate(self, x: Floats, y: Floats) -> "SplitConformalBounds":
        """Calibrate on arrays. This implements `evenband.methods.interface.Predictor`."""
        sets = self.sets(x)
        return SplitConformalBounds(self, Calibrator.fit(sets.score(y), bins=sets.bins))


@dataclass(frozen=True)
class SplitConformalBounds:
    """Split conformal prediction, for a method that builds on another. Thesis Algorithm 1."""

    predictor: ScoredPredictor
    calibrator: Calibrator

    def interval(self, x: Floats, alpha: float) -> tuple[Floats, Floats]:
        """Return the intervals of the rows x at the level 1 − alpha."""
        sets = self.predictor.sets(x)
        return compute_bounds(sets, self.calibrator.threshold(alpha, bins=sets.bins))


def compute_bounds(sets: Sets, r: Floats) -> tuple[Floats, Floats]:
    """Return `sets.bounds(r)`, or (−∞, ∞) where r is infinite."""
    is_unbounded = np.isposinf(r)
    if not is_unbounded.any():
        return sets.bounds(r)
    lower, upper = sets.bounds(np.where(is_unbounded, 0.0, r))
    return np.where(is_unbounded, -np.inf, lower), np.where(is_unbounded, np.inf, upper)


class BlockedSets(Sets):
    """The sets of many rows, in blocks that are processed in parallel."""

    def __init__(self, predictor: ScoredPredictor, x: Floats) -> None:
        self._row_count, self._slices = len(x), split_into_blocks(len(x), predictor.rows_at_once)
        self._blocks = map_in_threads(lambda rows: predictor.sets(x[rows]), self._slices)
        self.point = _concatenate_optional([block.point for block in self._blocks])
        self.bins = _concatenate_optional([block.bins for block in self._blocks])

    def score(self, y: Floats) -> Floats:
        return np.concatenate(self._map_blocks(lambda block, rows: block.score(y[rows])))

    def bounds(self, r: Floats) -> tuple[Floats, Floats]:
        results = self._map_blocks(lambda block, rows: block.bounds(r[rows] if np.ndim(r) else r))
        lower, upper = np.concatenate(results, axis=1)
        return lower, upper

    def least_threshold(self, alpha: float) -> Floats:
        def compute_for_block(block: Sets, rows: slice) -> Floats:
            return np.broadcast_to(block.least_threshold(alpha), len(range(self._row_count)[rows]))

        return np.concatenate(self._map_blocks(compute_for_block))

    def certain(self) -> Bools | None:
        return _concatenate_optional(self._map_blocks(lambda block, _: block.certain()))

    def signed_score(self, y: Floats, uniforms: Floats) -> Floats:
        results = self._map_blocks(lambda block, rows: block.signed_score(y[rows], uniforms[rows]))
        return np.concatenate(results)

    def quantile(self, s: Floats) -> Floats:
        return np.concatenate(
            self._map_blocks(lambda block, rows: block.quantile(s[..., rows])), axis=-1
        )

    def _map_blocks(self, function: Callable[[Sets, slice], Result]) -> list[Result]:
        pairs = list(zip(self._blocks, self._slices, strict=True))
        return map_in_threads(lambda pair: function(*pair), pairs)


def _concatenate_optional(arrays: list[Any]) -> Any:
    return None if arrays[0] is None else np.concatenate(arrays)
