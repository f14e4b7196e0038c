"""The first stage's fitted learners. Each predicts a row's latent target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.core.compiling import fast_kernel, kernel
from evenband.core.parallel import split_into_blocks
from evenband.methods.auto.features import Features
from evenband.methods.auto.search import compute_bounding_boxes, find_nearest, project
from evenband.methods.auto.target import TargetScale
from evenband.methods.auto.trees import TreeEnsemble

_NEIGHBOUR_COUNT = 32


@dataclass(frozen=True)
class BasePrediction:
    """A learner's `point` prediction, with optional `quantiles` and `dispersions`."""

    point: Floats
    quantiles: list[Floats] = field(default_factory=list)
    dispersions: list[Floats] = field(default_factory=list)


class Learner(Protocol):
    def predict(self, features: Features) -> BasePrediction: ...


@dataclass(frozen=True)
class BoostedTrees:
    """The mean of each fold's boosted trees."""

    trees: TreeEnsemble
    fold_count: int

    def predict(self, features: Features) -> BasePrediction:
        return BasePrediction(self.predict_mean(features.raw))

    def predict_mean(self, x: Floats) -> Floats:
        return self.trees.predict_sum(x) / self.fold_count


@dataclass(frozen=True)
class Forest:
    """Extremely randomised trees on the features' ranks."""

    trees: TreeEnsemble

    def predict(self, features: Features, in_bag: Bools | None = None) -> BasePrediction:
        """Return the trees' mean, deciles and standard deviation, excluding `in_bag` trees."""
        predictions = np.ascontiguousarray(self.trees.predict_per_tree(features.ranks).T)
        if in_bag is not None:
            predictions[in_bag.T] = np.inf
        predictions.sort()
        mean, deviation, *deciles = _summarise_trees(predictions)
        return BasePrediction(mean, deciles, [deviation])


@kernel
def _summarise_trees(predictions: Floats) -> Floats:
    """Return the mean, standard deviation and three deciles of each sorted row's finite values."""
    result = np.empty((5, len(predictions)))
    for i in range(len(predictions)):
        count, total, squares = 0, 0.0, 0.0
        while count < predictions.shape[1] and predictions[i, count] < np.inf:
            total += predictions[i, count]
            count += 1
        mean = total / count
        for j in range(count):
            squares += (predictions[i, j] - mean) ** 2
        result[0, i], result[1, i] = mean, np.sqrt(squares / count)
        for j, level in enumerate((0.1, 0.5, 0.9)):
            result[2 + j, i] = predictions[i, int(level * count)]
    return result


@dataclass(frozen=True)
class Linear:
    """A linear function of the asinh-scaled features if `uses_asinh`, else of the clipped ones."""

    coefficients: Floats
    intercept: float
    uses_asinh: bool = True

    def predict(self, features: Features) -> BasePrediction:
        x = features.asinh_scaled if self.uses_asinh else features.clipped
        return BasePrediction(x @ self.coefficients + self.intercept)


@dataclass(frozen=True)
class ExternalEstimator:
    """The user's prediction: the last feature, mapped to the target by `slope` and `intercept`."""

    slope: float
    intercept: float
    target_scale: TargetScale

    def predict(self, features: Features) -> BasePrediction:
        scale, y = self.target_scale, self.slope * features.raw[:, -1] + self.intercept
        return BasePrediction(scale.latent(y.clip(scale.floor, scale.ceiling)))


@dataclass(frozen=True)
class KernelRidge:
    """A weighted sum of a row's covariance with each of the `centres`.

    A row's coordinates are `encode_kernel_inputs` times `inverse_scales`, the inverse length
    scales.
    """

    is_ranked: Bools
    inverse_scales: Floats
    roughness: float
    centres: Floats
    weights: Floats
    intercept: float

    def __post_init__(self) -> None:
        if self.centres.shape != (len(self.weights), len(self.inverse_scales)):
            raise ValueError("centres must have one row per weight and one column per feature")

    def predict(self, features: Features) -> BasePrediction:
        points = encode_kernel_inputs(features, self.is_ranked) * self.inverse_scales
        # Large weights nearly cancel, and BLAS's summation order depends on the row count.
        sums = [
            np.einsum(
                "ij,j", compute_covariance(points[rows], self.centres, self.roughness), self.weights
            )
            for rows in split_into_blocks(len(points), 128)
        ]
        return BasePrediction(np.concatenate(sums) + self.intercept)


def encode_kernel_inputs(features: Features, is_ranked: Bools) -> Floats:
    """Return the top features: their ranks where `is_ranked`, and otherwise 6·asinh(x / 6)."""
    asinh_values = 6 * np.arcsinh(
        features.clipped[:, features.encoding.top_indices[: len(is_ranked)]] / 6
    )
    return np.where(is_ranked, features.ranks[:, : len(is_ranked)], asinh_values)


def compute_covariance(a: Floats, b: Floats, roughness: float) -> Floats:
    """Return (1 + r²)^−½ + roughness / (1 + r) at the distance r between each a and each b."""
    return _compute_covariance(np.ascontiguousarray(a), np.ascontiguousarray(b.T), roughness)


@fast_kernel
def _compute_covariance(a: Floats, b: Floats, roughness: float) -> Floats:
    result = np.zeros((len(a), b.shape[1]))
    for i in range(len(a)):
        row = result[i]
        for j in range(len(b)):
            value, coordinates = a[i, j], b[j]
            for k in range(len(row)):
                row[k] += (coordinates[k] - value) ** 2
        for k in range(len(row)):
            row[k] = 1 / np.sqrt(1 + row[k]) + roughness / (1 + np.sqrt(row[k]))
    return result


@dataclass(frozen=True)
class DenseEnsemble:
    """ReLU layers. Weights are (networks, inputs, outputs), and biases (networks, 1, outputs)."""

    weights: list[Floats]
    biases: list[Floats]

    @classmethod
    def from_layers(cls, layers: Sequence[Floats]) -> Self:
        """Return the ensemble of the trainer's layers, whose last row has the biases."""
        layers = [layer.astype(float) for layer in layers]
        return cls([layer[:, :-1].copy() for layer in layers], [layer[:, -1:] for layer in layers])

    @classmethod
    def concatenate(cls, ensembles: Sequence[Self]) -> Self:
        weights = zip(*(ensemble.weights for ensemble in ensembles), strict=True)
        biases = zip(*(ensemble.biases for ensemble in ensembles), strict=True)
        return cls([*map(np.concatenate, weights)], [*map(np.concatenate, biases)])

    def predict(self, x: Floats) -> Floats:
        """Return the outputs (networks, rows, outputs). Surplus columns of x are ignored."""
        x = x[:, : self.weights[0].shape[1]]
        # Blocks of 128 rows fit in the CPU cache.
        return np.concatenate(
            [self._forward(x[rows]) for rows in split_into_blocks(len(x), 128)], axis=1
        )

    def _forward(self, x: Floats) -> Floats:
        for layer, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (np.maximum(x, 0, out=x) if layer else x) @ weights
            x += biases
        return x


@dataclass(frozen=True)
class Network:
    """The mean of networks whose inputs are the whitened top features and the ramps."""

    whitening: Floats
    networks: DenseEnsemble

    def predict(self, features: Features) -> BasePrediction:
        return BasePrediction(
            self.networks.predict(encode_network_inputs(features, self.whitening)).mean(axis=0)[
                :, 0
            ]
        )


def encode_network_inputs(features: Features, whitening: Floats) -> Floats:
    return np.hstack([features.top_features @ whitening, features.ramps])


@dataclass(frozen=True)
class Neighbours:
    """Training rows as `points` (dimensions, rows), in a `metric` on the top features.

    `distance_offset` is added to each distance, so that an exact duplicate has a finite weight.
    `point_weights` has the rows' weights, unless they are equal.
    """

    metric: Floats
    points: Floats
    targets: Floats
    distance_offset: float
    point_weights: Floats | None = None

    def __post_init__(self) -> None:
        if self.points.shape != (self.metric.shape[1], len(self.targets)):
            raise ValueError("points must have one row per metric column and one column per target")
        if self._weights.shape != self.targets.shape:
            raise ValueError("point_weights must have one value per target")

    @cached_property
    def _weights(self) -> Floats:
        return np.ones(len(self.targets)) if self.point_weights is None else self.point_weights

    @cached_property
    def _boxes(self) -> Floats:
        return compute_bounding_boxes(self.points)

    def predict(
        self, features: Features, groups: tuple[Ints, Ints] | None = None
    ) -> BasePrediction:
        """Return the neighbours' weighted mean, their targets and their distances.

        `groups` has the group ids of the points and of the rows. A row's group is excluded.
        """
        queries = project(features.top_features, self.metric)
        point_groups, query_groups = groups or (
            np.zeros(len(self.targets), int),
            np.ones(len(queries), int),
        )
        k = max(min(_NEIGHBOUR_COUNT, len(self.targets) // 2), 1)
        squared_distances, indices = find_nearest(
            self.points, self._boxes, point_groups, queries, query_groups, k
        )
        point, *statistics = _summarise_neighbours(
            squared_distances, indices, self.targets, self._weights, self.distance_offset
        )
        return BasePrediction(point, statistics[:5], statistics[5:])


@kernel
def _summarise_neighbours(
    squared_distances: Floats, indices: Ints, targets: Floats, point_weights: Floats, offset: float
) -> Floats:
    """Return ten statistics of each query's neighbours, with shape (10, queries).

    They are the mean, weighted by distance⁻⁴; the nearest target; the minimum and maximum of the
    nearest 4 and 16; the weighted standard deviation; and the first, fourth and last distance.
    """
    query_count, k = indices.shape
    result, weights, distances = np.empty((10, query_count)), np.empty(k), np.empty(k)
    for i in range(query_count):
        total_weight = total = squares = 0.0
        low, high = np.inf, -np.inf
        for j in range(k):
            target = targets[indices[i, j]]
            distances[j] = np.sqrt(min(np.float64(squared_distances[i, j]), 1e6)) + offset
            weights[j] = point_weights[indices[i, j]] / distances[j] ** 4
            total_weight += weights[j]
            total += weights[j] * target
            low, high = min(low, target), max(high, target)
            if j < 4:
                result[2, i], result[3, i] = low, high
            if j < 16:
                result[4, i], result[5, i] = low, high
        mean = total / total_weight
        for j in range(k):
            squares += weights[j] * (targets[indices[i, j]] - mean) ** 2
        result[0, i], result[1, i] = mean, targets[indices[i, 0]]
        result[6, i], result[7, i] = np.sqrt(squares / total_weight), distances[0]
        result[8, i], result[9, i] = distances[min(3, k - 1)], distances[k - 1]
    return result
