"""A small multilayer perceptron that corrects local forecasts, trained by the pinball loss.

It outputs a coefficient for each of the other forecasts' offsets, a shift, and the logarithms of
the distances between neighbouring quantiles. Zero outputs give the local forecast with Gaussian
errors, so weight decay shrinks towards that. It is written in NumPy, which is all that predicting
needs.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from evenband.arrays import Floats
from evenband.forecasting.distribution import LEVELS, MEDIAN_INDEX, NORMAL_QUANTILES
from evenband.training.runtime import limit_to_one_thread

_HIDDEN_SIZES = (64,)
_BATCH_SIZE = 256
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 3.0
_INPUT_NOISE = 0.2
# The median moves slowly, because a drift that all series share is seldom repeated.
_MEDIAN_GAIN = 0.25
_MAX_LOG_DISTANCE = 4.0

_SPACING_COUNT = len(LEVELS) - 1
# Row i has the contribution of the distance between quantiles i and i + 1 to each quantile.
_SPACING_MATRIX = (
    np.diff(NORMAL_QUANTILES)[:, None]
    * (
        (np.arange(_SPACING_COUNT)[:, None] < np.arange(len(LEVELS))).astype(float)
        - (np.arange(_SPACING_COUNT)[:, None] < MEDIAN_INDEX)
    )
).astype(np.float32)
# The logarithm of each distance is a sum of four outputs' effects: scale, skew and each tail.
_SPACING_POSITIONS = np.linspace(-1, 1, _SPACING_COUNT)
_SHAPE_MATRIX = np.array(
    [
        np.ones(_SPACING_COUNT),
        _SPACING_POSITIONS / 2,
        _SPACING_POSITIONS.clip(max=0) ** 2,
        _SPACING_POSITIONS.clip(min=0) ** 2,
    ],
    np.float32,
)
_LEVEL_WEIGHTS = (0.25 / (LEVELS * (1 - LEVELS))) ** 0.5


@dataclass(frozen=True)
class TrainingRows:
    """Rows in units of their local scale, around their local mean. Quantiles stop at `floors`."""

    features: Floats
    offsets: Floats
    targets: Floats
    floors: Floats
    weights: Floats


@dataclass(frozen=True)
class QuantileNetwork:
    """Each layer's weights, whose last row is the bias."""

    layers: list[Floats]

    @classmethod
    def initialise(
        cls, feature_count: int, offset_count: int, generator: np.random.Generator
    ) -> Self:
        sizes = (feature_count, *_HIDDEN_SIZES)
        layers = [
            generator.normal(0, inputs**-0.5, (inputs + 1, outputs))
            for inputs, outputs in pairwise(sizes)
        ]
        output_count = offset_count + 1 + len(_SHAPE_MATRIX)
        layers.append(np.zeros((sizes[-1] + 1, output_count)))
        return cls([layer.astype(np.float32) for layer in layers])

    def predict(self, features: Floats, offsets: Floats) -> Floats:
        """Return the quantiles at `LEVELS`, in units of the local scale, around the local mean."""
        # In single precision, the rounding would depend on the number of rows.
        return _forward(self.layers, features.astype(float), offsets)[0]

    # BLAS threads slow matrices this small, and stall when other processes use the cores.
    @limit_to_one_thread()
    def train(self, rows: TrainingRows, step_count: int, generator: np.random.Generator) -> Self:
        """Return the network after more steps of AdamW, with a linearly decaying learning rate."""
        parameters = np.concatenate([layer.ravel() for layer in self.layers])
        gradient, momentum, second_moment = np.zeros((3, len(parameters)), np.float32)
        layers, gradients = self._split(parameters), self._split(gradient)
        batches = generator.choice(
            len(rows.targets), (step_count, _BATCH_SIZE), p=rows.weights / rows.weights.sum()
        )
        noise = _INPUT_NOISE * generator.standard_normal(
            (8 * _BATCH_SIZE, rows.features.shape[1]), np.float32
        )
        for step, batch in enumerate(batches, 1):
            start = step * 97 % (7 * _BATCH_SIZE)
            _compute_gradients(
                layers,
                rows.features[batch] + noise[start : start + _BATCH_SIZE],
                rows.offsets[batch],
                rows.targets[batch, None],
                rows.floors[batch, None],
                gradients,
            )
            momentum += 0.1 * (gradient - momentum)
            second_moment += max(0.01, 1 / step) * (gradient**2 - second_moment)
            rate = _LEARNING_RATE * (1 - step / (step_count + 1))
            parameters *= 1 - rate * _WEIGHT_DECAY
            parameters -= rate * momentum / (np.sqrt(second_moment) + 1e-3)
        return type(self)([layer.copy() for layer in layers])

    def _split(self, flat: Floats) -> list[Floats]:
        """Return views of `flat` in the shapes of the layers."""
        parts = np.split(flat, np.cumsum([layer.size for layer in self.layers])[:-1])
        return [part.reshape(layer.shape) for part, layer in zip(parts, self.layers, strict=True)]


def _forward(
    layers: list[Floats], features: Floats, offsets: Floats
) -> tuple[Floats, Floats, list[Floats]]:
    """Return the quantiles, the relative distances between them, and each layer's inputs."""
    inputs = [features]
    for layer in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer[:-1] + layer[-1], 0))
    outputs, count = inputs[-1] @ layers[-1][:-1] + layers[-1][-1], offsets.shape[1]
    medians = _MEDIAN_GAIN * (np.vecdot(outputs[:, :count], offsets) + outputs[:, count])
    log_distances = outputs[:, count + 1 :] @ _SHAPE_MATRIX
    distances = np.exp(np.minimum(log_distances, _MAX_LOG_DISTANCE))
    return medians[:, None] + distances @ _SPACING_MATRIX, distances, inputs


def _compute_gradients(
    layers: list[Floats],
    features: Floats,
    offsets: Floats,
    targets: Floats,
    floors: Floats,
    gradients: list[Floats],
) -> None:
    """Write the gradient of the summed pinball loss into `gradients`."""
    quantiles, distances, inputs = _forward(layers, features, offsets)
    slopes = ((quantiles > targets) - LEVELS) * _LEVEL_WEIGHTS
    # A quantile below the floor equals a target on the floor.
    slopes = (slopes * ((quantiles > floors) | (targets > floors))).astype(np.float32)
    # A weight that depends only on the features keeps the loss proper, and evens out the rows.
    slopes /= distances.mean(axis=1, keepdims=True)
    median_slopes = _MEDIAN_GAIN * slopes.sum(axis=1, keepdims=True)
    shape_slopes = (slopes @ _SPACING_MATRIX.T * distances) @ _SHAPE_MATRIX.T
    errors = np.hstack([median_slopes * offsets, median_slopes, shape_slopes])
    for index in reversed(range(len(layers))):
        gradients[index][:-1], gradients[index][-1] = inputs[index].T @ errors, errors.sum(axis=0)
        if index:
            errors = errors @ layers[index][:-1].T * (inputs[index] > 0)
