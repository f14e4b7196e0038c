"""The trainer. Each replica has independent rows, weights, shuffling, dropout and best epoch.

`train` is the loop, which needs no torch. `Trainer` runs it on torch's networks and objectives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core import progress
from evenband.core.outliers import replace_outliers
from evenband.core.parallel import split_into_blocks
from evenband.errors import EvenbandError
from evenband.training.fused import FusedStack
from evenband.training.history import History
from evenband.training.replicas import Replicas
from evenband.training.runtime import configure_torch_runtime, isolate_torch_generator
from evenband.training.settings import TrainingSettings

if TYPE_CHECKING:
    from torch import nn

    from evenband.training.networks import NetworkFactory
    from evenband.training.objectives import Objective

# Replicas are validated in groups whose outputs fit in the CPU cache.
_VALIDATION_BATCH_SIZE = 2**14


class Stack(Protocol):
    """One network and Adam state for each replica, and the objective that they minimise.

    A stack is built on the training rows. `active` lists the replicas to work on. A replica that is
    removed from `active` is never added again.
    """

    def train_epoch(self, active: Ints, schedule: Sequence[tuple[slice, float]]) -> Floats:
        """Shuffle the rows, and take an Adam step for each (batch, learning rate) in `schedule`.

        Return each replica's mean loss over the steps.
        """

    def validate(self, active: Ints, rows: Ints, y: Floats) -> Floats:
        """Return each replica's validation loss, without dropout, as `Objective.validate` does.

        `rows` (active, n) index the shared table, and `y` has their targets.
        """

    def save_checkpoint(self, replicas: Ints) -> None:
        """Store the current weights of these replicas."""


def train(
    stack: Stack,
    data: Replicas,
    settings: TrainingSettings,
    epochs: Ints,
    validation: Replicas | None = None,
    *,
    min_rows: int = 1,
    anneal: bool = False,
) -> History:
    """Train replica i for `epochs[i]`. Checkpoint its best epoch on `validation`, or its last.

    A last batch of fewer than `min_rows` is dropped. With `anneal`, the learning rate warms up for
    5% of the steps, and decays linearly to zero.
    """
    patience, batch_size = settings.patience or np.inf, settings.batch_size
    batches = split_into_blocks(data.n_rows - min_rows + 1, batch_size)
    max_epochs = int(epochs.max())
    train_loss, validation_loss = np.full((2, len(data), max_epochs), np.nan)
    best_loss, best_epoch = np.full(len(data), np.inf), np.zeros_like(epochs)
    steps, active = np.zeros_like(epochs), np.arange(len(data))
    for epoch in range(1, max_epochs + 1):
        elapsed = (epoch - 1 + (np.arange(len(batches)) + 0.5) / len(batches)) / max_epochs
        factors = np.minimum(20 * elapsed, 1) * (1 - elapsed) if anneal else np.ones(len(batches))
        schedule = list(zip(batches, (settings.learning_rate * factors).tolist(), strict=True))
        train_loss[active, epoch - 1] = stack.train_epoch(active, schedule)
        steps[active] += len(batches)
        _require_finite(train_loss[active, epoch - 1], data, active, epoch)

        loss, metric = np.atleast_2d(_validate(stack, validation, active))[[0, -1]]
        validation_loss[active, epoch - 1] = np.where(np.isinf(loss), np.nan, loss)
        # Checkpoint every epoch until one has a finite metric.
        has_improved = (metric < best_loss[active]) | np.isinf(best_loss[active])
        best_loss[active] = np.fmin(metric, best_loss[active])
        best_epoch[active[has_improved]] = epoch
        stack.save_checkpoint(active[has_improved])

        progress.report(epoch / max_epochs)
        active = active[(epoch < epochs[active]) & (epoch - best_epoch[active] < patience)]
        if not len(active):
            break
    return History(best_epoch, steps, train_loss[:, :epoch], validation_loss[:, :epoch])


def _validate(stack: Stack, data: Replicas | None, active: Ints) -> Floats:
    if data is None:
        return np.full(len(active), np.inf)
    groups = [
        active[block]
        for block in split_into_blocks(len(active), max(_VALIDATION_BATCH_SIZE // data.n_rows, 1))
    ]
    y = data.y.astype(np.float32)
    return np.hstack([stack.validate(group, data.rows[group], y[group]) for group in groups])


def _replace_target_outliers(data: Replicas) -> Replicas:
    return replace(data, y=np.stack([replace_outliers(y) for y in data.y]))


def _require_finite(losses: Floats, data: Replicas, active: Ints, epoch: int) -> None:
    for replica in active[~np.isfinite(losses)]:
        raise EvenbandError(
            f"Training diverged on seed {data.seeds[replica]} in epoch {epoch}: the loss is not "
            "finite. Check the loss, or lower training.learning_rate."
        )


@dataclass(frozen=True)
class Trainer:
    """Fits one torch network per replica: the thesis's MLP, unless `network` builds another."""

    objective: Objective
    n_outputs: int
    settings: TrainingSettings
    device: str = "cpu"
    network: NetworkFactory | None = None

    @property
    def batch_size(self) -> int:
        """The configured size, raised where a small α needs more rows."""
        return max(self.settings.batch_size, self.objective.min_rows())

    def fit(self, data: Replicas) -> tuple[list[nn.Module], History]:
        """Choose each replica's epoch on held-out training rows, and refit. Thesis section 4.1."""
        max_epochs = np.full(len(data), self.settings.max_epochs)
        if self.settings.validation_share == 0:
            return self.fit_epochs(data, max_epochs)
        validation_size = max(
            round(self.settings.validation_share * data.n_rows), self.objective.min_rows()
        )
        self._require_rows(data, validation_size + self.objective.min_rows())
        training, validation = data.hold_out(data.orders("validation"), validation_size)
        with progress.map_to_range(0, 0.7 if self.settings.refit else 1):
            networks, search = self.fit_epochs(training, max_epochs, validation)
        if not self.settings.refit:
            return networks, search
        with progress.map_to_range(0.7, 1):
            networks, refit = self.fit_epochs(data, search.epochs)
        return networks, replace(search, steps=search.steps + refit.steps)

    def fit_epochs(
        self, data: Replicas, epochs: Ints, validation: Replicas | None = None
    ) -> tuple[list[nn.Module], History]:
        """Run `train` on new networks, and return them in float64 and in evaluation mode."""
        from evenband.training.networks import build_mlp, require_shape
        from evenband.training.stack import (
            TorchStack,
            build_seeded_networks,
            extract_layers,
            load_layers,
        )

        min_rows, device = self.objective.min_rows(), str(self.device)
        self._require_rows(data, min_rows)
        data = _replace_target_outliers(data)
        validation = validation and _replace_target_outliers(validation)
        settings = self.settings.model_copy(update={"batch_size": self.batch_size})
        factory = self.network or partial(
            build_mlp, hidden=settings.hidden, dropout=settings.dropout
        )
        with configure_torch_runtime(device):
            if self.network is None and device == "cpu":
                with isolate_torch_generator(device):
                    networks = build_seeded_networks(factory, data, self.n_outputs)
                fused = FusedStack(extract_layers(networks), self.objective, data, settings)
                history = train(fused, data, settings, epochs, validation, min_rows=min_rows)
                load_layers(networks, fused.get_layers())
            else:
                # Dropout in these networks draws from the global generator at every step.
                with isolate_torch_generator(device):
                    networks = build_seeded_networks(factory, data, self.n_outputs)
                    require_shape(networks[0], data.x.shape[1], self.n_outputs)
                    stack = TorchStack(networks, self.objective, data, settings, device)
                    history = train(stack, data, settings, epochs, validation, min_rows=min_rows)
                stack.load_networks()
            return [network.double().eval() for network in networks], history

    @staticmethod
    def _require_rows(data: Replicas, min_rows: int) -> None:
        if data.n_rows < min_rows:
            raise EvenbandError(
                f"This method needs at least {min_rows} training rows at this alpha, but there are "
                f"{data.n_rows}. Add rows or increase alpha."
            )
