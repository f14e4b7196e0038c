"""Duplicate rows: within a table, and training rows among the calibration rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_array, hash_pandas_object

from evenband.arrays import Floats, Ints
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError

Hashes = NDArray[np.uint64]

# Equal rows are duplicates if they outnumber those of shuffled targets by this factor.
_MIN_EXCESS_RATIO = 1.5
_MAX_HASH_COUNT = 100_000
_FALSE_ALARM_RATE = 1e-6
_TOLERATED_FRACTION = 0.05


def hash_rows(frame: pd.DataFrame) -> Hashes:
    """Return a hash of each parsed row's cells."""
    return np.asarray(hash_pandas_object(frame, index=False), np.uint64)


def find_duplicates(rows: Hashes, y: Floats, seed: int) -> Ints | None:
    """Return a group id for each row that its duplicates share, or None if there are none.

    Where the cells and the target take few values, different people have equal rows by chance. So
    do new people, and such rows must be split like any others. Shuffling the targets shows how many
    equal rows arise by chance.
    """
    codes, distinct = pd.factorize(_hash_with_targets(rows, y))
    repeat_count = len(y) - len(distinct)
    if not repeat_count:
        return None
    shuffled = _hash_with_targets(rows, create_generator(seed, "copies").permutation(y))
    expected_count = len(y) - len(pd.unique(shuffled))
    return codes if repeat_count > _MIN_EXCESS_RATIO * expected_count else None


@dataclass(frozen=True)
class Fingerprints:
    """The hashes of the training rows with their targets, up to `limit` on a large table.

    `repeat_rate` is the fraction of training rows that equal another by chance.
    """

    hashes: Hashes
    limit: int
    repeat_rate: float

    @classmethod
    def fit(cls, frame: pd.DataFrame, y: Floats, groups: Ints | None) -> Self:
        """Return the fingerprints of the training rows.

        Equal rows of one group count once, unless the features also repeat by chance.
        """
        rows = hash_rows(frame)
        pairs = pd.DataFrame({"hash": _hash_with_targets(rows, y)})
        distinct = ~pairs["hash"].duplicated().to_numpy()
        if groups is not None and not distinct.all() and not _has_discrete_rows(frame[distinct]):
            pairs = pairs.assign(group=groups).drop_duplicates()
        hashes = np.unique(pairs["hash"])
        limit = hashes[_MAX_HASH_COUNT - 1] if len(hashes) > _MAX_HASH_COUNT else 2**64 - 1
        repeat_rate = pairs["hash"].duplicated(keep=False).mean()
        return cls(hashes[:_MAX_HASH_COUNT], int(limit), float(repeat_rate))

    def require_unseen(self, rows: Hashes, y: Floats) -> None:
        """Reject calibration rows that equal training rows significantly above `repeat_rate`."""
        from scipy.special import bdtrc

        hashes = _hash_with_targets(rows, y)
        hashes = hashes[hashes <= self.limit]
        match_count = np.count_nonzero(np.isin(hashes, self.hashes))
        rate = min(self.repeat_rate + _TOLERATED_FRACTION, 1)
        if match_count and bdtrc(match_count - 1, len(hashes), rate) < _FALSE_ALARM_RATE:
            raise EvenbandError(
                f"{match_count / len(hashes):.0%} of the calibration rows are rows that the model "
                "was "
                "trained on, so its intervals would be too narrow. Give rows that it has not seen."
            )


def _has_discrete_rows(distinct: pd.DataFrame) -> bool:
    """Return whether distinct examples often share all features, as given or column-shuffled."""
    generator = create_generator(0, "discrete rows")
    shuffled = {
        name: cells.array[generator.permutation(len(cells))] for name, cells in distinct.items()
    }
    frames = distinct, pd.DataFrame(shuffled)
    return any(frame.duplicated(keep=False).mean() > _TOLERATED_FRACTION for frame in frames)


def _hash_with_targets(rows: Hashes, y: Floats) -> Hashes:
    return hash_array(rows) + hash_array(y + 0.0)
