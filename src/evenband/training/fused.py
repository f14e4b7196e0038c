"""ReLU networks that train on the CPU with compiled kernels, without torch."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from math import prod
from typing import Protocol

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator
from evenband.training import kernels
from evenband.training.matmul import MAX_PANEL_WIDTH
from evenband.training.replicas import Replicas
from evenband.training.settings import TrainingSettings
from evenband.training.shuffling import Shuffler

_KEY_BATCH_SIZE = 1024
_CACHE_LINE = 16  # in float32 numbers
# Replicas train in groups whose state has about this many numbers, so that it stays in the CPU
# cache for a whole epoch.
_GROUP_STATE_SIZE = 2**18

Layers = list[Floats]
"""An array (replicas, fan_in + 1, fan_out) for each layer. Its last row has the biases."""


class Differentiable(Protocol):
    """A loss on float32 arrays: outputs (replicas, rows, outputs), and y (replicas, rows)."""

    def compute_gradient(self, outputs: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return each replica's mean loss, and its gradient in the shape of the outputs."""

    def compute_validation_loss(self, outputs: Floats, y: Floats, batch_size: int) -> Floats:
        """Return each replica's validation loss, as `Objective.validate` does."""


class FusedStack:
    """A `Stack` that starts from `get_layers`, for batches of up to `settings.batch_size` rows."""

    def __init__(
        self, layers: Layers, objective: Differentiable, data: Replicas, settings: TrainingSettings
    ) -> None:
        self._objective, self._settings = objective, settings
        self._row_constants: Floats | None = getattr(objective, "row_constants", None)
        self._table = data.to_training_arrays()
        self._sizes = np.array([data.x.shape[1], *(layer.shape[2] for layer in layers)])
        replica_count = len(data)
        self._checkpoint = np.hstack(
            [layer.reshape(replica_count, -1) for layer in layers], dtype=np.float32
        )
        n_weights = self._checkpoint.shape[1]
        self._weights = _allocate_aligned(replica_count, n_weights)
        self._weights[:, :n_weights] = self._checkpoint
        self._moments = _allocate_aligned(replica_count, 2, n_weights)
        activation_count = settings.batch_size * int((self._sizes[:-1] + 1).sum())
        group_size = _GROUP_STATE_SIZE // (activation_count + 3 * n_weights)
        self._activations = _allocate_aligned(min(group_size + 1, replica_count), activation_count)
        # The kernels never write the last column of each layer, which multiplies the biases.
        self._activations[:] = 1
        panel_size = MAX_PANEL_WIDTH * max(settings.batch_size, self._sizes.max() + 1)
        self._workspace = _allocate_aligned(2, max(n_weights, panel_size))
        self._shuffler, self._keys = Shuffler(data), _generate_dropout_keys(data.seeds)
        self._step_count = 0

    def train_epoch(self, active: Ints, schedule: Sequence[tuple[slice, float]]) -> Floats:
        keys, totals = list(islice(self._keys, len(schedule))), np.zeros(len(active))
        group_count = -(-len(active) // len(self._activations))
        for block in split_into_blocks(len(active), -(-len(active) // group_count)):
            group, group_totals = active[block], totals[block]
            rows, y = self._shuffler.shuffle(group)
            for i, (batch, learning_rate) in enumerate(schedule):
                outputs = self._forward(
                    group, rows[:, batch], keys[i], self._settings.dropout, self._activations
                )
                targets = np.ascontiguousarray(y[:, batch])
                losses, gradient = self._compute_gradient(outputs, rows[:, batch], targets)
                self._backward(group, gradient, self._step_count + i + 1, learning_rate)
                group_totals += losses
        self._step_count += len(schedule)
        return totals / len(schedule)

    def validate(self, active: Ints, rows: Ints, y: Floats) -> Floats:
        outputs = self.predict(active, rows)
        outputs = self._append_constants(outputs, rows)
        return self._objective.compute_validation_loss(outputs, y, self._settings.batch_size)

    def save_checkpoint(self, replicas: Ints) -> None:
        self._checkpoint[replicas] = self._weights[replicas, : self._checkpoint.shape[1]]

    def predict(self, active: Ints, rows: Ints) -> Floats:
        """Return the outputs (active, rows, outputs) of the current weights, without dropout."""
        zero_keys = np.zeros(len(self._weights), np.int64)
        return self._forward(active, rows, zero_keys, 0.0, self._activations[:1])

    def get_layers(self) -> Layers:
        """Return the checkpointed weights."""
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(self._sizes)]
        parts = np.split(
            self._checkpoint, np.cumsum([prod(shape) for shape in shapes])[:-1], axis=1
        )
        return [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]

    def _compute_gradient(self, outputs: Floats, rows: Ints, y: Floats) -> tuple[Floats, Floats]:
        losses, gradient = self._objective.compute_gradient(
            self._append_constants(outputs, rows), y
        )
        if self._row_constants is not None:
            gradient = np.ascontiguousarray(gradient[..., : outputs.shape[-1]])
        return losses, gradient

    def _append_constants(self, outputs: Floats, rows: Ints) -> Floats:
        if self._row_constants is None:
            return outputs
        return np.concatenate([outputs, self._row_constants[rows]], axis=-1)

    def _forward(
        self, active: Ints, rows: Ints, keys: Ints, dropout: float, activations: Floats
    ) -> Floats:
        outputs = np.empty((*rows.shape, self._sizes[-1]), np.float32)
        rows = np.ascontiguousarray(rows)
        kernels.forward(
            self._table,
            active,
            rows,
            self._sizes,
            self._settings.batch_size,
            self._weights,
            keys,
            dropout,
            activations,
            self._workspace[0],
            outputs,
        )
        return outputs

    def _backward(self, active: Ints, gradient: Floats, step: int, learning_rate: float) -> None:
        kernels.backward(
            active,
            self._sizes,
            self._settings.batch_size,
            self._weights,
            self._moments,
            self._activations,
            np.ascontiguousarray(gradient, np.float32),
            self._workspace,
            step,
            (learning_rate, self._settings.weight_decay, self._settings.dropout),
        )


def _allocate_aligned(*shape: int) -> Floats:
    """Return float32 zeros whose rows are padded to start on cache lines."""
    padded = (*shape[:-1], -(-shape[-1] // _CACHE_LINE) * _CACHE_LINE)
    buffer = np.zeros(prod(padded) + _CACHE_LINE, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % _CACHE_LINE
    return buffer[start : start + prod(padded)].reshape(padded)


def _generate_dropout_keys(seeds: Sequence[int]) -> Iterator[Ints]:
    """Yield one random key for each replica and step."""
    generators = [create_generator(seed, "dropout") for seed in seeds]
    while True:
        yield from np.stack(
            [generator.integers(2**32, size=_KEY_BATCH_SIZE) for generator in generators], axis=1
        )
