"""The first stage of the two-stage methods: a point predictor, and its out-of-fold residuals."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from evenband.arrays import Ints
from evenband.conformal.splitting import rotate_fold_orders
from evenband.core import progress
from evenband.methods.interface import Setup
from evenband.training.history import History
from evenband.training.networks import NetworkFactory, Zero, predict
from evenband.training.objectives import SquaredError
from evenband.training.replicas import Replicas
from evenband.training.trainer import Trainer

_FOLD_COUNT = 5


@dataclass(frozen=True)
class FirstStage:
    """The predictors of `split`, and training rows whose targets are out-of-fold residuals."""

    predictors: list[nn.Module]
    residuals: Replicas
    steps: Ints

    def fit_second_stage(self, trainer: Trainer, data: Replicas) -> tuple[list[nn.Module], History]:
        """Train the second stage. The returned history counts the steps of both stages."""
        with progress.map_to_range(0.75, 1):
            networks, history = trainer.fit(data)
        return networks, replace(history, steps=history.steps + self.steps)


def fit_first_stage(data: Replicas, setup: Setup, network: NetworkFactory | None) -> FirstStage:
    """Train the point predictors, and compute each training row's out-of-fold residual.

    In-sample residuals would be biased towards zero.
    """
    if setup.on_errors:
        return FirstStage([Zero()] * len(data), data, np.zeros(len(data), int))
    trainer = setup.trainer(SquaredError(), 1, network)
    with progress.map_to_range(0, 0.25):
        predictors, history = trainer.fit(data)

    fold_size, orders = max(data.n_rows // _FOLD_COUNT, 1), data.orders("folds")
    rotated_orders = np.concatenate(
        [rotate_fold_orders(order, _FOLD_COUNT, fold_size) for order in orders]
    )
    training, holdout = data.repeat(_FOLD_COUNT, "fold").hold_out(rotated_orders, fold_size)
    with progress.map_to_range(0.25, 0.75):
        networks, fold_history = trainer.fit_epochs(training, history.epochs.repeat(_FOLD_COUNT))

    predictions = np.stack(
        [
            predict(fold_network, holdout.features(i))[0].numpy()
            for i, fold_network in enumerate(networks)
        ]
    )
    residuals = replace(
        data,
        rows=holdout.rows.reshape(len(data), -1),
        y=(holdout.y - predictions).reshape(len(data), -1),
    )
    return FirstStage(
        predictors, residuals, history.steps + fold_history.steps.reshape(-1, _FOLD_COUNT).sum(1)
    )
