"""Combines the experts' predictions and the exponential means of their errors into a forecast.

For each lead, a ridge regression estimates the persistence of each mean, and convex weights
combine the experts. Both are stored as sums of products, so that actuals can update them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.forecasting.regression.schema import Seasonality, TimeSeriesSchema
from evenband.forecasting.regression.smoothing import SmootherState

# The weights of the priors, in rows with errors of unit scale.
_COEFFICIENT_PRIOR, _WEIGHT_PRIOR = 5.0, 2.0
# A forecast lags the recent level by at most this many baseline errors.
_MAX_LEVEL_LAG = 3.0
_HALF_LIFE_COUNT, _KNOT_COUNT = 7, 6


@dataclass(frozen=True)
class BlendInputs:
    """The blender's inputs for some rows, at the origin of their forecast.

    `base` is `expert_predictions` plus each expert's mean error in the row's series. `terms` has
    shape (rows, experts, terms): the deviations of recent errors from that mean. `lead` is the time
    since the series' last actual. A series is `known` once it has had an actual.
    """

    expert_predictions: Floats
    base: Floats
    terms: Floats
    lead: Floats
    noise_scale: Floats
    known: Bools

    def take(self, rows: Ints) -> "BlendInputs":
        return BlendInputs(**{name: values[rows] for name, values in vars(self).items()})


@dataclass(frozen=True)
class ResidualFeatures:
    """The exponential means that the forecast reads.

    Term j is the mean of the cell `keys[j]` at the half-life `half_life_indices[j]`. A series' own
    terms come first, and the mean at the next half-life is subtracted from each. `baselines` is
    passed to `ExponentialSmoother`.
    """

    half_lives: Floats
    keys: Ints
    half_life_indices: Ints
    baselines: Ints

    @classmethod
    def from_schema(cls, schema: TimeSeriesSchema) -> Self:
        max_half_life = max(schema.span / 5, 8 * schema.step)
        half_lives = np.geomspace(schema.step / 5, max_half_life, _HALF_LIFE_COUNT - 1)
        half_lives = np.append(half_lives, 10 * max_half_life)

        def find_nearest_index(time: float) -> int:
            return int(np.abs(np.log(half_lives / time)).argmin())

        pairs = [(0, rate) for rate in range(_HALF_LIFE_COUNT - 1)]
        baselines = [-1, _HALF_LIFE_COUNT - 3]
        if len(schema.series_indices) > 1:
            pairs += [(1, 0), (1, 2)]
        for i, key in enumerate(schema.keys[2:], 2):
            if isinstance(key, Seasonality):
                rates = {find_nearest_index(1.5 * key.period), find_nearest_index(8 * key.period)}
                baselines.append(find_nearest_index(max(key.period / 2, 2 * schema.step)))
            else:
                rates = {2, 4, _HALF_LIFE_COUNT - 1} if len(schema.label_indices) <= 4 else {4}
                baselines.append(3)
            pairs += [(i, rate) for rate in sorted(rates)]
        keys, half_life_indices = np.transpose(pairs)
        return cls(half_lives, keys, half_life_indices, np.array(baselines))

    def compute(self, state: SmootherState, shrinkage: Floats) -> tuple[Floats, Floats]:
        """Return each expert's mean error in each row's series, and the terms."""
        weights = state.weights[..., None]
        series_means = state.sums[:, 0] / np.maximum(weights[:, 0], 1e-300)
        keys, rates = (
            self.keys[_HALF_LIFE_COUNT - 1 :],
            self.half_life_indices[_HALF_LIFE_COUNT - 1 :],
        )
        shared = state.sums[:, keys, rates] / (weights[:, keys, rates] + 1)
        terms = np.concatenate([series_means[:, :-1] - series_means[:, 1:], shared], axis=1)
        level = state.sums[:, 0, -1] / (weights[:, 0, -1] + shrinkage)
        return level, terms.transpose(0, 2, 1)

    def compute_prior(self, leads: Floats) -> Floats:
        """Return the prior coefficients. A mean's decays once the lead exceeds its half-life."""
        half_lives = self.half_lives[self.half_life_indices]
        persistence = half_lives / (half_lives + leads[:, None])
        return np.where(self.keys == 0, persistence, 0.15 * persistence)


@dataclass(frozen=True)
class ExpertBlender:
    """The regression and the weights at each lead of `knots`. Other leads interpolate.

    Attributes
    ----------
    prior : the coefficients that the regression shrinks to, with shape (knots, terms).
    noise : the baseline error at each knot, in units of a series' noise scale.
    step, rows_per_step : those of the schema. They determine the effective sample size.
    term_products : sums of products of the terms and the target, with shape
        (knots, experts, terms + 1, terms + 1).
    error_products : sums of products of the experts' errors, with shape (knots, experts, experts).
    """

    knots: Floats
    prior: Floats
    noise: Floats
    step: float
    rows_per_step: float
    term_products: Floats
    error_products: Floats

    @classmethod
    def fit(
        cls,
        schema: TimeSeriesSchema,
        terms: ResidualFeatures,
        inputs: BlendInputs,
        z: Floats,
        folds: Ints,
    ) -> tuple[Self, Floats]:
        """Return the blend, and each row's forecast by a blend of the other `folds` of the rows."""
        knots = np.geomspace(schema.step, max(0.3 * schema.span, 2 * schema.step), _KNOT_COUNT)
        experts, size = inputs.terms.shape[1:]
        initial = cls(
            knots=knots,
            prior=terms.compute_prior(knots),
            noise=np.full(_KNOT_COUNT, 1e9),
            step=schema.step,
            rows_per_step=schema.rows_per_step,
            term_products=np.zeros((_KNOT_COUNT, experts, size + 1, size + 1)),
            error_products=np.zeros((_KNOT_COUNT, experts, experts)),
        )
        predictions = initial.predict_by_expert(inputs)
        knot_weights = initial.compute_knot_weights(inputs.lead)
        scaled_errors = np.abs(z[:, None] - predictions) / inputs.noise_scale[:, None]
        noise = (knot_weights.T @ scaled_errors + scaled_errors.mean(axis=0)) / (
            knot_weights.sum(axis=0)[:, None] + 1
        )
        initial = replace(initial, noise=noise.min(axis=1) + 1e-6)

        fold_indices = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
        subsets = [(rows, inputs.take(rows)) for rows in fold_indices]
        products = [
            initial._sum_term_products(subset, z[rows], predictions[rows])
            for rows, subset in subsets
        ]
        for (rows, subset), fold_sums in zip(subsets, products, strict=True):
            predictions[rows] = replace(
                initial, term_products=sum(products) - fold_sums
            ).predict_by_expert(subset)
        errors = [
            initial._sum_error_products(subset, z[rows], predictions[rows])
            for rows, subset in subsets
        ]
        centre = np.empty(len(z))
        for (rows, subset), fold_sums in zip(subsets, errors, strict=True):
            centre[rows] = replace(initial, error_products=sum(errors) - fold_sums).combine(
                predictions[rows], subset.lead
            )
        return replace(
            initial, term_products=np.sum(products, 0), error_products=np.sum(errors, 0)
        ), centre

    def predict_by_expert(self, inputs: BlendInputs) -> Floats:
        """Return each expert's forecast, with shape (rows, experts)."""
        knot_weights = self.compute_knot_weights(inputs.lead)
        coefficients = np.tensordot(knot_weights, self._coefficients, 1)
        change = np.einsum("rej,rej->re", inputs.terms, coefficients)
        # A stationary history gives small coefficients, which would track a level shift slowly.
        recent = inputs.terms[..., 2 : _HALF_LIFE_COUNT - 1].sum(axis=2)
        faster = recent + inputs.terms[..., 1]
        max_lag = _MAX_LEVEL_LAG * (inputs.noise_scale * (knot_weights @ self.noise))[:, None]
        min_change, max_change = (
            np.minimum(recent, faster) - max_lag,
            np.maximum(recent, faster) + max_lag,
        )
        change = np.where(min_change > 0, np.maximum(change, min_change), change)
        return inputs.base + np.where(max_change < 0, np.minimum(change, max_change), change)

    def combine(self, by_expert: Floats, lead: Floats) -> Floats:
        return np.sum(by_expert * (self.compute_knot_weights(lead) @ self._weights), axis=1)

    def update(self, inputs: BlendInputs, z: Floats, by_expert: Floats, decay: float) -> Self:
        """Return the blender updated with actuals, after its sums are multiplied by `decay`."""
        knot_decay = np.where(self.compute_knot_weights(inputs.lead).any(axis=0), decay, 1.0)
        products = self.term_products * knot_decay[:, None, None, None]
        errors = self.error_products * knot_decay[:, None, None]
        return replace(
            self,
            term_products=products + self._sum_term_products(inputs, z, by_expert),
            error_products=errors + self._sum_error_products(inputs, z, by_expert),
        )

    def compute_knot_weights(self, lead: Floats) -> Floats:
        """Return each lead's interpolation weights, with shape (rows, knots)."""
        position = np.interp(np.log(lead), np.log(self.knots), np.arange(len(self.knots)))
        return (1 - np.abs(position[:, None] - np.arange(len(self.knots)))).clip(0)

    @cached_property
    def _coefficients(self) -> Floats:
        squares, moments = self.term_products[..., :-1, :-1], self.term_products[..., :-1, -1]
        # Scale the penalty with the terms, which are huge after a nearly noiseless history.
        penalty = _COEFFICIENT_PRIOR + 1e-9 * squares.max(axis=(2, 3), keepdims=True)
        ridge, prior_moments = (
            penalty * np.eye(self.prior.shape[1]),
            penalty * self.prior[:, None, :, None],
        )
        return np.linalg.solve(squares + ridge, moments[..., None] + prior_moments)[..., 0]

    @cached_property
    def _weights(self) -> Floats:
        from scipy.optimize import nnls

        # Least squares over weights that sum to one is a non-negative fit, rescaled.
        experts = self.error_products.shape[1]
        matrices = self.error_products + _WEIGHT_PRIOR * np.eye(experts)
        roots = np.linalg.cholesky(
            matrices / matrices.max(axis=(1, 2), keepdims=True) + 1e-12 * np.eye(experts)
        )
        targets = np.linalg.solve(roots, np.ones((len(roots), experts, 1)))[..., 0]
        pairs = zip(roots, targets, strict=True)
        weights = np.array([nnls(root.T, target, maxiter=200)[0] for root, target in pairs])
        return weights / weights.sum(axis=1, keepdims=True)

    def _compute_row_weights(self, inputs: BlendInputs, z: Floats, by_expert: Floats) -> Floats:
        """Return each row's weight at each knot, lower for large errors and correlated rows."""
        knot_weights = self.compute_knot_weights(inputs.lead)
        baseline = inputs.noise_scale * (knot_weights @ self.noise)
        error = np.abs(z - np.median(by_expert, axis=1))
        effective_size = (self.step / inputs.lead) ** 0.6 / np.sqrt(self.rows_per_step)
        variance = (
            baseline * np.maximum(baseline, error / 2) * np.maximum(1, error / (10 * baseline))
        )
        return knot_weights * (effective_size / variance)[:, None]

    def _sum_term_products(self, inputs: BlendInputs, z: Floats, by_expert: Floats) -> Floats:
        target = z[:, None] - inputs.base
        columns = np.concatenate([inputs.terms, target[..., None]], axis=2).transpose(1, 0, 2)
        products = np.zeros_like(self.term_products)
        for knot, weights in enumerate(self._compute_row_weights(inputs, z, by_expert).T):
            if len(rows := np.flatnonzero(weights)):
                weighted = columns[:, rows] * np.sqrt(weights[rows, None])
                products[knot] = weighted.transpose(0, 2, 1) @ weighted
        return products

    def _sum_error_products(self, inputs: BlendInputs, z: Floats, by_expert: Floats) -> Floats:
        errors, weights = z[:, None] - by_expert, self._compute_row_weights(inputs, z, by_expert)
        return (errors.T * weights.T[:, None]) @ errors
