"""A small network for each fold, trained as one stack."""

from itertools import pairwise

import numpy as np

from evenband.arrays import Floats
from evenband.core.randomness import create_generator
from evenband.methods.auto.features import Features, compute_whitening_matrix
from evenband.methods.auto.fitting.folds import SMALL_TABLE_ROWS, Folds
from evenband.methods.auto.fitting.losses import Huber
from evenband.methods.auto.learners import (
    BasePrediction,
    DenseEnsemble,
    Network,
    encode_network_inputs,
)
from evenband.training.fused import Differentiable, FusedStack
from evenband.training.replicas import Replicas
from evenband.training.settings import TrainingSettings
from evenband.training.trainer import train

_MIN_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 300, 4, 120


def fit_network(
    features: Features, z: Floats, folds: Folds, round_fraction: float
) -> tuple[Network, BasePrediction]:
    """Return a network for each fold, and their holdout predictions.

    The epoch count is fixed in advance, and rises with boosting's `round_fraction`.
    """
    matrix = compute_whitening_matrix(features.take(folds.kept[0, :50_000]).top_features, 0.01)
    row_count = len(z)
    x = features.encode_in_blocks(lambda block: encode_network_inputs(block, matrix))
    settings = _choose_settings(row_count)
    target_epochs = np.clip(4300 / np.sqrt(row_count), 5, _MAX_EPOCHS) * np.clip(
        2 * round_fraction, 0.4, 1
    )
    min_epochs = np.clip(_MIN_STEPS * settings.batch_size / row_count, _MIN_EPOCHS, _MAX_EPOCHS)
    training, _ = folds.replicas(x, np.arange(row_count, dtype=float))
    stack = create_stack(Huber(z.astype(np.float32), folds.weights, 0.15), 1, training, settings)
    train(
        stack,
        training,
        settings,
        np.full(len(folds), int(max(target_epochs, min_epochs))),
        anneal=True,
    )
    predictions = stack.predict(np.arange(len(folds)), folds.held).ravel().astype(float)
    return Network(matrix, DenseEnsemble.from_layers(stack.get_layers())), BasePrediction(
        predictions
    )


def _choose_settings(row_count: int) -> TrainingSettings:
    if row_count < SMALL_TABLE_ROWS:
        batch_size = int(np.clip(row_count // 80 * 16, 32, 96))
        learning_rate, weight_decay = 1.5e-2 * (batch_size / 32) ** 0.5, 1e-4
    else:
        batch_size = int(min(2 ** round(np.log2(row_count / 24)), 256))
        learning_rate, weight_decay = 1.5e-2, 1.5e-5
    return TrainingSettings(
        batch_size=batch_size,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        hidden=(64, 32, 32),
        dropout=0.01,
    )


def create_stack(
    loss: Differentiable, n_outputs: int, data: Replicas, settings: TrainingSettings
) -> FusedStack:
    """Return an untrained network for each replica, with zero biases."""
    generators, layers = [create_generator(seed, "weights") for seed in data.seeds], []
    for fan_in, fan_out in pairwise([data.x.shape[1], *settings.hidden, n_outputs]):
        layer = np.stack([generator.normal(size=(fan_in + 1, fan_out)) for generator in generators])
        layer[:, -1] = 0
        layers.append(layer / np.sqrt(max(fan_in, fan_out)))
    return FusedStack(layers, loss, data, settings)
