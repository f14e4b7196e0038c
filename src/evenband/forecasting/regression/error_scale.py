"""The distribution of forecast errors: their scale, and the shape of each tail."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, ndtr, ndtri, stdtrit

from evenband.arrays import Bools, Floats, Ints
from evenband.forecasting.regression.blending import ResidualFeatures
from evenband.forecasting.regression.schema import EncodedRows, Seasonality, TimeSeriesSchema
from evenband.forecasting.regression.smoothing import ExponentialSmoother, SmootherState
from evenband.forecasting.regression.structural import boost
from evenband.methods.auto.trees import TreeEnsemble

# Quantiles of the scaled errors are kept at these normal scores.
NORMAL_SCORES = np.linspace(-3.5, 3.5, 71)
# Ratios of an error to its scale are clipped at this value.
_MAX_RATIO = 6.0
# The minimum exponent of error growth, beyond the leads of the backtests.
_MIN_GROWTH = 0.15


@dataclass(frozen=True)
class PointForecasts:
    """Forecasts of the transformed target, with the predictors of their error scale."""

    table: EncodedRows
    centre: Floats
    lead: Floats
    noise_scale: Floats

    def take(self, rows: Ints) -> "PointForecasts":
        table = self.table.take(rows)
        return PointForecasts(table, self.centre[rows], self.lead[rows], self.noise_scale[rows])


@dataclass(frozen=True)
class ErrorScaleModel:
    """A model of the errors, learned from backtests.

    The baseline error depends on the lead, the forecast and the row. Recent errors, as multiples of
    that baseline, then scale it. Each tail has its own correction.

    Attributes
    ----------
    knots : the leads between which the log baseline error is linear in the log of the lead.
    level_range : the lowest, mean and highest forecast in the backtests.
    baseline_coefficients : the coefficients of the log baseline error.
    trees : the part of that log that the row's columns explain.
    recent_errors, persistence : the exponential means of the errors, and the coefficients of their
        logs.
    tail_coefficients : the coefficients of each tail's correction, with shape (2, 3).
    quantiles : those of the scaled errors, at `NORMAL_SCORES`.
    """

    knots: Floats
    level_range: Floats
    baseline_coefficients: Floats
    trees: TreeEnsemble | None
    recent_errors: ExponentialSmoother
    persistence: Floats
    tail_coefficients: Floats
    quantiles: Floats

    @classmethod
    def fit(
        cls,
        schema: TimeSeriesSchema,
        terms: ResidualFeatures,
        knots: Floats,
        forecasts: PointForecasts,
        z: Floats,
        is_short_lead: Bools,
        floor: float,
        growth: float,
        seed: int,
    ) -> tuple[Self, Floats]:
        """Return the model, and each error as a multiple of its scale.

        The `is_short_lead` rows represent the actuals that `update` will receive. `floor` is the
        minimum of `z`. `growth` is the prior exponent of the error's growth with the lead.
        """
        errors = z - forecasts.centre
        absolute_errors = np.abs(errors) + 1e-3 * forecasts.noise_scale
        absolute_errors = absolute_errors.clip(
            max=100
            * np.quantile(absolute_errors / forecasts.noise_scale, 0.95)
            * forecasts.noise_scale
        )
        # Errors at long leads are correlated, so they get lower weights.
        weights = (schema.step / forecasts.lead) ** 0.4 / np.sqrt(schema.rows_per_step) / 2
        low, high = np.quantile(forecasts.centre, [0.01, 0.99])
        model = cls(
            knots=knots,
            level_range=np.array(
                [low, forecasts.centre.mean(), high + 1e-9 * forecasts.noise_scale.mean()]
            ),
            baseline_coefficients=np.empty(0),
            trees=None,
            recent_errors=ExponentialSmoother.create_empty(
                terms.half_lives, np.full(len(schema.keys), -1), schema.size, 1
            ),
            persistence=np.empty(0),
            tail_coefficients=np.zeros((2, 3)),
            quantiles=np.empty(0),
        )

        x = model._build_baseline_features(forecasts)
        growth_count = len(knots) - 1
        start = np.log(np.median(absolute_errors / forecasts.noise_scale))
        prior = np.array([start, 1, 0, 0, *[growth] * growth_count])
        # Under a trend the forecast is a proxy for time, so its coefficients are penalised more.
        level_penalty = 10 / (
            1.01 - _compute_squared_correlation(forecasts.centre, forecasts.table.time)
        )
        strength = np.array([0.01, 3, level_penalty, 2 * level_penalty, *[25] * growth_count])
        coefficients = _fit_scale(
            x, absolute_errors, weights, prior, strength, positive=growth_count
        )
        log_baseline = x @ coefficients
        trees, tree_correction = _fit_trees(
            schema, forecasts, absolute_errors / np.exp(log_baseline), seed
        )
        log_baseline += tree_correction
        model = replace(model, baseline_coefficients=coefficients, trees=trees)

        ratios = absolute_errors / np.exp(log_baseline)
        rows = np.flatnonzero(is_short_lead)
        rows = rows[np.argsort(forecasts.table.time[rows], kind="stable")]
        origins = forecasts.table.time - forecasts.lead + 1e-3 * schema.step
        origins = np.minimum(origins, np.nextafter(forecasts.table.time, -np.inf))
        observations = _clip_ratios(forecasts.table.take(rows), ratios[rows])
        state = model.recent_errors.replay(*observations, forecasts.table, origins)
        x, prior = model._build_recent_features(schema, state, forecasts.lead)
        strength = np.r_[0.01, np.full(len(prior) - 1, 25.0)]
        persistence = _fit_scale(x, ratios, weights, prior, strength, positive=len(prior) - 1)
        log_scale = log_baseline + x @ persistence

        x = model._build_tail_features(forecasts, log_baseline)
        scaled, at_floor = errors / np.exp(log_scale), z <= floor
        max_error = (forecasts.centre - floor) / np.exp(log_scale)
        tails = [
            _fit_tail(x, -scaled, max_error, weights, level_penalty),
            _fit_tail(x, scaled, np.inf, weights, level_penalty),
        ]
        model = replace(model, persistence=persistence, tail_coefficients=np.array(tails))
        multipliers = np.exp(model._compute_tail_corrections(x))
        scaled = scaled / np.where(scaled < 0, multipliers[:, 0], multipliers[:, 1])
        return replace(
            model, quantiles=_estimate_quantiles(scaled, at_floor, weights.sum())
        ), scaled

    def predict_scales(
        self, schema: TimeSeriesSchema, forecasts: PointForecasts
    ) -> tuple[Floats, Floats]:
        """Return each row's baseline error, and the scales of its tails, with shape (rows, 2)."""
        log_baseline = self._build_baseline_features(forecasts) @ self.baseline_coefficients
        beyond = np.log(forecasts.lead / self.knots[-1]).clip(0)
        log_baseline += beyond * np.clip(self.baseline_coefficients[-2:].mean(), _MIN_GROWTH, 1)
        if self.trees is not None:
            log_baseline += self.trees.predict_sum(_build_tree_features(schema, forecasts))
        state = self.recent_errors.get_state(forecasts.table)
        recent, _ = self._build_recent_features(schema, state, forecasts.lead)
        log_scale = log_baseline + recent @ self.persistence
        tails = self._compute_tail_corrections(self._build_tail_features(forecasts, log_baseline))
        return np.exp(log_baseline), np.exp(log_scale[:, None] + tails)

    def get_error_quantiles(self, levels: Floats) -> Floats:
        """Return the scaled error at each level, extrapolated linearly in the normal score."""
        scores = ndtri(levels)
        slope = np.where(scores < 0, -self.quantiles[0], self.quantiles[-1]) / NORMAL_SCORES[-1]
        beyond = scores - scores.clip(NORMAL_SCORES[0], NORMAL_SCORES[-1])
        return np.interp(scores, NORMAL_SCORES, self.quantiles) + 2 * slope * beyond

    def update(self, table: EncodedRows, ratios: Floats) -> Self:
        """Return the model updated with errors, given as multiples of their baseline."""
        recent = self.recent_errors.copy(len(self.recent_errors.last_times))
        recent.add(*_clip_ratios(table, ratios))
        return replace(self, recent_errors=recent)

    def _normalize_level(self, forecasts: PointForecasts) -> Floats:
        low, mean, high = self.level_range
        margin = (high - low) / 4
        return 2 * (forecasts.centre.clip(low, high + margin) - mean) / (high - low)

    def _build_baseline_features(self, forecasts: PointForecasts) -> Floats:
        level, knots = self._normalize_level(forecasts), np.log(self.knots)
        growth = np.log(forecasts.lead)[:, None].clip(knots[:-1], knots[1:]) - knots[:-1]
        columns = [np.ones(len(level)), np.log(forecasts.noise_scale), level, np.minimum(level, 0)]
        return np.column_stack([*columns, growth])

    def _build_recent_features(
        self, schema: TimeSeriesSchema, state: SmootherState, lead: Floats
    ) -> tuple[Floats, Floats]:
        """Return the logs of recent errors, decayed by the lead, and their prior coefficients."""
        pairs = {(0, 1): 0.1, (0, 2): 0.15, (0, 3): 0.15, (0, 4): 0.2, (0, 5): 0.2}
        if len(schema.series_indices) > 1:
            pairs = {(0, 2): 0.1, (0, 4): 0.2, (0, 6): 0.2, (1, 1): 0.1, (1, 3): 0.2}
        for i, key in enumerate(schema.keys[2:], 2):
            if not isinstance(key, Seasonality):
                pairs[i, 5] = 0.5 / (len(schema.keys) - len(schema.seasonalities) - 1)
            elif key.period <= schema.span / 5:
                pairs[i, 5] = 0.1
        keys, rates = np.transpose(list(pairs))
        logs = np.log((state.sums[..., 0] + 2) / (state.weights + 2))
        # Slots and labels enter as deviations from the mean of all rows.
        logs = logs[:, keys, rates] - logs[:, 1, rates] * (keys >= 2)
        half_lives = 4 * self.recent_errors.half_lives[rates]
        decayed = logs * half_lives / (half_lives + lead[:, None])
        return np.column_stack([np.ones(len(lead)), decayed]), np.array([0, *pairs.values()])

    def _compute_tail_corrections(self, x: Floats) -> Floats:
        """Return the log of each tail's correction. It is bounded, as few rows are extreme."""
        return self.tail_coefficients[:, 0] + (x[:, 1:] @ self.tail_coefficients[:, 1:].T).clip(
            -0.35, 0.6
        )

    def _build_tail_features(self, forecasts: PointForecasts, log_baseline: Floats) -> Floats:
        relative = (
            log_baseline - np.log(forecasts.noise_scale) - self.baseline_coefficients[0]
        ).clip(-2, 2)
        return np.column_stack([np.ones(len(relative)), self._normalize_level(forecasts), relative])


def _clip_ratios(table: EncodedRows, ratios: Floats) -> tuple[EncodedRows, Floats, Floats]:
    """Return the rows, their ratios and their limits, clipped to bound an outlier's effect."""
    return table, ratios.clip(max=4 * _MAX_RATIO)[:, None], np.full(len(table), _MAX_RATIO)


def _compute_squared_correlation(a: Floats, b: Floats) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float((a @ b) ** 2 / ((a @ a) * (b @ b) + 1e-300))


def _fit_scale(
    x: Floats,
    absolute_errors: Floats,
    weights: Floats,
    prior: Floats,
    strength: Floats,
    positive: int,
) -> Floats:
    """Fit the log of the errors' scale. The last `positive` coefficients cannot be negative.

    The likelihood is Lomax: close to the exponential, with a bounded gradient for an outlier.
    """
    from scipy.optimize import minimize

    logs, shape = np.log(absolute_errors / _MAX_RATIO), _MAX_RATIO + 1
    # Centred columns of unit size let the optimiser finish in a few steps.
    means = np.r_[0, x[:, 1:].mean(axis=0)]
    x, prior = x - means, np.r_[prior[0] + prior @ means, prior[1:]]
    units = np.sqrt(weights @ x**2 + strength)

    def compute_loss(scaled: Floats) -> tuple[float, Floats]:
        coefficients = scaled / units
        fitted, deviations = x @ coefficients, coefficients - prior
        value = (
            weights @ (fitted + shape * np.logaddexp(0, logs - fitted))
            + strength @ deviations**2 / 2
        )
        gradient = (weights * (1 - shape * expit(logs - fitted))) @ x + strength * deviations
        return value, gradient / units

    bounds = [(None, None)] * (len(prior) - positive) + [(0, None)] * positive
    result = minimize(
        compute_loss, prior * units, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-6
    )
    coefficients = result.x / units
    return np.r_[coefficients[0] - coefficients @ means, coefficients[1:]]


def _fit_tail(
    x: Floats, errors: Floats, max_error: Floats | float, weights: Floats, slope_penalty: float
) -> Floats:
    """Fit the errors' 95% quantile by the smoothed pinball loss, capped at `max_error`."""
    from scipy.optimize import minimize

    start = max(float(np.quantile(errors, 0.95)), 0.5)
    strength = np.array([1.0, slope_penalty, slope_penalty])

    def compute_loss(coefficients: Floats) -> tuple[float, Floats]:
        bound = start * np.exp((x @ coefficients).clip(-5, 5))
        excess = errors - np.minimum(bound, max_error)
        value = weights @ (0.1 * np.logaddexp(0, excess / 0.1) - 0.05 * excess)
        gradient = (weights * (0.05 - expit(excess / 0.1)) * bound * (bound < max_error)) @ x
        return value + strength @ coefficients**2 / 2, gradient + strength * coefficients

    return minimize(compute_loss, np.zeros(3), jac=True, method="L-BFGS-B", tol=1e-5).x


def _estimate_quantiles(errors: Floats, at_floor: Bools, count: float) -> Floats:
    """Return the quantiles at `NORMAL_SCORES`, shrunk to Student's t where `count` is small.

    An error at the floor might have been lower, so the estimate is Kaplan and Meier's.
    """
    order = np.argsort(errors)
    errors, ranks = errors[order], np.arange(1, len(errors) + 1)
    survival = np.where(at_floor[order], 1, 1 - 1 / (ranks + 1))
    levels = np.cumprod(survival[::-1])[::-1]
    probabilities = ndtr(NORMAL_SCORES)
    student = 1.1 * stdtrit(5, probabilities)
    if at_floor.all():
        return student
    empirical = np.interp(probabilities, levels[~at_floor[order]], errors[~at_floor[order]])
    empirical = np.where(
        probabilities < levels[0], np.minimum(empirical, np.minimum(student, errors[0])), empirical
    )
    # Shrink the sample skew towards zero when `count` is small.
    empirical -= (empirical + empirical[::-1]) / 2 * 100 / (count + 100)
    tail_count = count * np.minimum(probabilities, 1 - probabilities)
    weight = tail_count / (tail_count + 1)
    # The scale was fitted to these same errors, which matters when they are few.
    return np.sort(weight * empirical + (1 - weight) * student) * (1 + 2 / (count + 10))


def _build_tree_features(schema: TimeSeriesSchema, forecasts: PointForecasts) -> Floats:
    numbers = np.nan_to_num(forecasts.table.numbers, nan=-1e30)
    cells = forecasts.table.cells[:, schema.get_tree_columns()]
    return np.column_stack([forecasts.centre, numbers, cells])


def _fit_trees(
    schema: TimeSeriesSchema, forecasts: PointForecasts, ratios: Floats, seed: int
) -> tuple[TreeEnsemble | None, Floats]:
    """Return trees for the log of the ratios, and each row's out-of-fold prediction."""
    time = forecasts.table.time
    if len(time) < 600 or not np.ptp(time):
        return None, np.zeros(len(time))
    x, ratios = _build_tree_features(schema, forecasts), ratios.clip(max=_MAX_RATIO)
    is_odd_block = np.floor(7.99 * (time - time.min()) / np.ptp(time)) % 2 == 1
    settings = {"learning_rate": 0.15, "num_leaves": 8, "min_data_in_leaf": 60, "extra_trees": True}
    predictions, trees = np.empty(len(time)), []
    for rows in (is_odd_block, ~is_odd_block):

        def compute_gradients(
            fitted: Floats, fold_ratios: Floats = ratios[rows]
        ) -> tuple[Floats, Floats]:
            return 1 - fold_ratios * np.exp(-fitted), np.ones(len(fold_ratios))

        trees += (fold_trees := boost(x[rows], [compute_gradients] * 40, seed, settings))
        predictions[~rows] = TreeEnsemble.join(fold_trees).predict_sum(x[~rows])
    # Scale the trees by the factor that minimises the out-of-fold loss.
    shares = np.linspace(0, 1, 6)
    share = shares[
        np.argmin([np.mean(s * predictions + ratios * np.exp(-s * predictions)) for s in shares])
    ]
    if not share:
        return None, np.zeros(len(time))
    scaled = [
        (features, np.where(left < 0, values * share / 2, values), left, right)
        for features, values, left, right in trees
    ]
    return TreeEnsemble.join(scaled), share * predictions
