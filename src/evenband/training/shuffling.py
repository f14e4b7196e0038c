"""Shuffling of each replica's training rows."""

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import fast_kernel
from evenband.core.randomness import create_generator
from evenband.training.replicas import Replicas


class Shuffler:
    """Reshuffles each replica's rows for every epoch."""

    def __init__(self, data: Replicas) -> None:
        self._rows, self._y = data.rows.copy(), data.y.astype(np.float32, order="C")
        self._generators = [create_generator(seed, "shuffle") for seed in data.seeds]

    def shuffle(self, active: Ints) -> tuple[Ints, Floats]:
        """Return the active replicas' rows and targets, each of shape (active, n)."""
        for i in active:
            _shuffle_pair(self._rows[i], self._y[i], self._generators[i].random(self._y.shape[1]))
        return self._rows[active], self._y[active]


@fast_kernel
def _shuffle_pair(rows: Ints, y: Floats, uniforms: Floats) -> None:
    """Fisher-Yates on both arrays at once: faster than permuting and then indexing."""
    for i in range(1, len(rows)):
        j = int(uniforms[i] * (i + 1))
        rows[i], rows[j] = rows[j], rows[i]
        y[i], y[j] = y[j], y[i]
