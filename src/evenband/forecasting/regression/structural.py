"""Regresses the target on covariates and calendar features, separately from its level.

Rows that are close in time have correlated errors. The fits include a random effect for each series
and each block of time, so that a change of level is not attributed to a covariate.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core import parallel
from evenband.forecasting.regression.schema import EncodedRows, TimeSeriesSchema, take_or_first
from evenband.methods.auto.trees import Tree, TreeEnsemble

_MAX_ROWS, _MAX_SPLINE_COLUMNS, _MAX_HARMONICS = 60_000, 30, 6
_PREDICT_BATCH_SIZE, _EPSILON = 4096, 1e-12

Objective = Callable[[Floats], tuple[Floats, Floats]]
"""Returns the gradients and hessians of a loss at the fitted values."""


@dataclass(frozen=True)
class StructuralRegressor:
    """A linear model with an effect for each cell, a trend for each series, and boosted trees.

    Attributes
    ----------
    limits : for each numeric column, its lower limit, two knots, its upper limit and its median.
    coefficients : the linear model's coefficients.
    effects : each cell's effect.
    levels, trends : each series' mean and its change in a unit of time. Series 0 is a new one.
    mean_time, end_time : the mean and the last time of the rows that it was fitted on.
    mean, intercept : the mean target, and the linear model's intercept.
    trees : the correction to the linear model, if the table is large enough for one.
    """

    limits: Floats
    coefficients: Floats
    effects: Floats
    levels: Floats
    trends: Floats
    mean_time: float
    end_time: float
    mean: float
    intercept: float
    trees: TreeEnsemble | None = None

    @classmethod
    def fit(
        cls,
        schema: TimeSeriesSchema,
        table: EncodedRows,
        z: Floats,
        noise_scale: Floats,
        seed: int | None,
    ) -> Self:
        """Fit to rows in time order. Without a `seed` there are no trees."""
        rows = np.lexsort((table.time, table.series))
        if len(rows) > _MAX_ROWS:
            rows = rows[np.random.default_rng(0).random(len(rows)) < _MAX_ROWS / len(rows)]
        table, z = table.take(rows), z[rows]
        weights = (np.median(noise_scale[table.series]) / noise_scale[table.series]).clip(
            0.2, 2
        ) ** 2
        blocks = _TimeBlocks.from_table(schema, table)
        regressor, residuals = cls._fit_linear(schema, table, z, weights, blocks)
        if seed is None or len(z) < 200 or not (schema.numeric_columns or len(schema.keys) > 3):
            return regressor
        x = regressor._build_tree_features(schema, table, regressor._predict_linear(schema, table))
        return replace(regressor, trees=_fit_trees(x, residuals, weights, blocks, seed))

    def predict(self, schema: TimeSeriesSchema, table: EncodedRows) -> Floats:
        """Return each expert's prediction, with shape (rows, experts).

        The experts are a constant, then the linear model and the trees, each without and with
        the trend.
        """
        parts = [
            table.take(rows) for rows in parallel.split_into_blocks(len(table), _PREDICT_BATCH_SIZE)
        ]
        return np.concatenate([self._predict(schema, part) for part in parts])

    def _predict(self, schema: TimeSeriesSchema, table: EncodedRows) -> Floats:
        linear = self._predict_linear(schema, table)
        # Far past the history, a trend flattens.
        damping_start = self.end_time + schema.span
        beyond = np.maximum(table.time - damping_start, 0) / schema.span
        time = np.minimum(table.time, damping_start) + schema.span * np.tanh(beyond)
        trend = take_or_first(self.trends, table.series) * (time - self.mean_time)
        boosted = linear
        if self.trees is not None:
            boosted = linear + self.trees.predict_sum(
                self._build_tree_features(schema, table, linear)
            )
        constant = np.full(len(table), self.mean)
        return np.column_stack([constant, linear, linear + trend, boosted, boosted + trend])

    @classmethod
    def _fit_linear(
        cls,
        schema: TimeSeriesSchema,
        table: EncodedRows,
        z: Floats,
        weights: Floats,
        blocks: "_TimeBlocks",
    ) -> tuple[Self, Floats]:
        """Return the model, fitted by backfitting, and its residuals."""
        limits, mean_time = _compute_limits(table.numbers), float(table.time.mean())
        time = table.time - mean_time
        x = np.column_stack([_build_linear_features(schema, table, limits), time])
        root, effects = np.sqrt(weights), np.zeros(schema.size)

        def fit_ridge(columns: Floats, target: Floats, previous_fit: Floats | float) -> Floats:
            shares = np.sqrt(blocks.estimate_shares(target - previous_fit))
            whitened = blocks.whiten(np.column_stack([columns, target]), shares) * root[:, None]
            return _fit_sparse_ridge(whitened[:, :-1], whitened[:, -1])

        # Fit the trend first, or the slots of a long cycle would absorb it.
        fitted = time * fit_ridge(time[:, None], z, 0.0)
        fitted, total_effects = time * fit_ridge(time[:, None], z, fitted), np.zeros(len(z))
        for _ in range(3):
            shares = blocks.estimate_shares(z - fitted - total_effects)
            for cells in table.cells.T[2:]:
                others = total_effects - effects[cells]
                residuals = blocks.whiten(z - fitted - total_effects, shares) + effects[cells]
                present, means = _estimate_cell_means(cells, residuals, weights)
                effects[present] = means
                total_effects = others + effects[cells]
            slopes = fit_ridge(x, z - total_effects, fitted)
            fitted = x @ slopes

        residuals = z - fitted - total_effects
        size = len(schema.series_indices) + 1
        series_trends = _estimate_series_trends(table, residuals, blocks, size)
        offset = float(np.mean(residuals))
        residuals = residuals - offset - series_trends[table.series] * time
        counts = np.bincount(table.series, minlength=size)
        regressor = cls(
            limits=limits,
            coefficients=slopes[:-1],
            effects=effects,
            levels=np.bincount(table.series, residuals, size) / counts.clip(1),
            trends=slopes[-1] + series_trends,
            mean_time=mean_time,
            end_time=float(table.time.max()),
            mean=float(z.mean()),
            intercept=offset,
        )
        return regressor, residuals

    def _get_effects(self, table: EncodedRows) -> Floats:
        # Cell 0 has no effect, and is used for the cells of series added after fitting.
        return take_or_first(self.effects, table.cells[:, 2:])

    def _predict_linear(self, schema: TimeSeriesSchema, table: EncodedRows) -> Floats:
        x = _build_linear_features(schema, table, self.limits)
        return self.intercept + x @ self.coefficients + self._get_effects(table).sum(axis=1)

    def _build_tree_features(
        self, schema: TimeSeriesSchema, table: EncodedRows, linear: Floats
    ) -> Floats:
        label_effects = self._get_effects(table)[:, len(schema.seasonalities) :]
        columns = [
            linear,
            take_or_first(self.levels, table.series),
            _impute_medians(table, self.limits),
        ]
        return np.column_stack([*columns, label_effects, table.cells[:, schema.get_tree_columns()]])


@dataclass(frozen=True)
class _TimeBlocks:
    """Rows sorted by series and time, cut into series and into blocks of time within them."""

    starts: Sequence[Ints]
    sizes: Sequence[Ints]

    @classmethod
    def from_table(cls, schema: TimeSeriesSchema, table: EncodedRows) -> Self:
        length = max(np.sqrt(np.ptp(table.time) * schema.step), 4 * schema.step)
        block = np.floor((table.time.max() - table.time) / length)
        new_series = np.diff(table.series, prepend=-1) != 0
        new_block = new_series | (np.diff(block, prepend=-1) != 0)
        starts = [np.flatnonzero(new_block), np.flatnonzero(new_series)]
        return cls(starts, [np.diff(level_starts, append=len(table)) for level_starts in starts])

    def decompose(self, values: Floats) -> list[Floats]:
        """Split values into their changes within blocks, between blocks and between series."""
        block, series = (
            (np.add.reduceat(values, starts).T / sizes).T.repeat(sizes, axis=0)
            for starts, sizes in zip(self.starts, self.sizes, strict=True)
        )
        return [values - block, block - series, series - values.mean(axis=0)]

    def estimate_shares(self, errors: Floats) -> Floats:
        """Return the weight of each component of `decompose`: noise variance over its variance."""
        counts = np.array([len(errors), *map(len, self.starts), 1])
        squares = np.array([part @ part for part in self.decompose(errors)])
        variances = np.maximum.accumulate(squares / (-np.diff(counts)).clip(1)) + _EPSILON
        return (variances[0] / variances).clip(1e-4)

    def whiten(self, values: Floats, shares: Floats) -> Floats:
        """Return `values` with the block and series components scaled by `shares`."""
        within, blocks, series = self.decompose(values)
        return within + shares[1] * blocks + shares[2] * series


def _compute_limits(numbers: Floats) -> Floats:
    limits = np.zeros((5, numbers.shape[1]))
    for i, column in enumerate(numbers.T):
        if len(present := column[np.isfinite(column)]):
            low, *knots, high, median = np.quantile(present, [0.002, 0.3, 0.7, 0.998, 0.5])
            if low == high:
                low, high = present.min(), present.max()
            margin = (high - low) / 2
            limits[:, i] = low - margin, *knots, high + margin, median
    return limits


def _impute_medians(table: EncodedRows, limits: Floats) -> Floats:
    return np.where(np.isnan(table.numbers), limits[4], table.numbers)


def _build_linear_features(schema: TimeSeriesSchema, table: EncodedRows, limits: Floats) -> Floats:
    numbers = _impute_medians(table, limits).clip(limits[0], limits[3])
    columns = [numbers, np.isnan(table.numbers)]
    if len(schema.numeric_columns) <= _MAX_SPLINE_COLUMNS:
        columns += [np.minimum(numbers - limits[1], 0), np.maximum(numbers - limits[2], 0)]
    for period in schema.fourier_periods:
        count = int(
            np.clip(period / schema.step / 4, 1, min(_MAX_HARMONICS, 2 * schema.span / period))
        )
        angles = np.outer(2 * np.pi * table.time / period, np.arange(1, count + 1))
        columns += [np.sin(angles), np.cos(angles)]
    return np.column_stack(columns)


def _fit_sparse_ridge(x: Floats, z: Floats) -> Floats:
    """Fit ridge regression with a penalty for each column, set by the evidence (MacKay 1992)."""
    gram = x.T @ x
    norms = np.sqrt(gram.diagonal())
    is_nonzero = norms > 1e-9
    slopes = np.zeros(len(norms))
    gram = gram[np.ix_(is_nonzero, is_nonzero)] / np.outer(norms[is_nonzero], norms[is_nonzero])
    moments, penalties = (z @ x)[is_nonzero] / norms[is_nonzero], np.full(is_nonzero.sum(), 0.01)
    for _ in range(6):
        inverse = np.linalg.inv(gram + np.diag(penalties))
        coefficients = inverse @ moments
        determined = (1 - penalties * inverse.diagonal()).clip(1e-6)
        squares = max(
            float(z @ z - 2 * coefficients @ moments + coefficients @ gram @ coefficients), 0
        )
        noise = squares / max(len(z) - determined.sum() - 1, 1)
        penalties = (2 * determined * noise / (coefficients**2 + _EPSILON)).clip(1e-8, 1e4)
    slopes[is_nonzero] = coefficients / norms[is_nonzero]
    return slopes


def _shrink(sums: Floats | Ints, weights: Floats | Ints, signal: float, noise: float) -> Floats:
    """Return the posterior mean of `sums / weights`, given the signal and noise variances."""
    return sums * signal / (weights * signal + noise + _EPSILON)


def _estimate_cell_means(cells: Ints, values: Floats, weights: Floats) -> tuple[Ints, Floats]:
    """Return the non-empty cells, and their empirical Bayes means."""
    counts = np.bincount(cells)
    present = np.flatnonzero(counts)
    totals = np.bincount(cells, weights)[present]
    sums = np.bincount(cells, weights * values)[present]
    between, degrees_of_freedom = np.sum(sums**2 / totals), len(values) - len(present)
    if degrees_of_freedom < 3:
        return present, np.zeros(len(present))
    noise = max(float(weights @ values**2 - between), 0) / degrees_of_freedom
    null_threshold = noise * (len(present) + np.sqrt(2 * len(present)))
    return present, _shrink(sums, totals, max(between - null_threshold, 0) / totals.sum(), noise)


def _estimate_series_trends(
    table: EncodedRows, errors: Floats, blocks: _TimeBlocks, size: int
) -> Floats:
    """Return the empirical Bayes deviation of each series' trend from the common trend."""
    if size <= 2:
        return np.zeros(size)
    time, change = blocks.decompose(table.time)[1], blocks.decompose(errors)[1]
    squares = np.bincount(table.series, time**2, size)
    products = np.bincount(table.series, time * change, size)
    explained = products**2 / (squares + _EPSILON)
    degrees_of_freedom = len(blocks.starts[0]) - 2 * len(blocks.starts[1])
    if degrees_of_freedom < 3:
        return np.zeros(size)
    noise = max(change @ change - explained.sum(), 0) / degrees_of_freedom
    signal = max(explained.sum() - noise * len(blocks.starts[1]), 0) / (squares.sum() + _EPSILON)
    return _shrink(products, squares, signal, noise)


def _fit_trees(
    x: Floats, z: Floats, weights: Floats, blocks: _TimeBlocks, seed: int
) -> TreeEnsemble:
    """Boost with early stopping on a sixth of the rows, then for 30% more rounds on all."""
    shares = blocks.estimate_shares(z).clip([1, 0.15, 0])
    is_holdout = np.arange(len(z)) // 5 % 6 == 3
    max_rounds, losses = np.clip(1e6 / len(z), 150, 400), list[float]()

    def compute_gradients(fitted: Floats, row_weights: Floats) -> tuple[Floats, Floats]:
        errors = blocks.whiten(fitted - z, shares)
        losses.append(float(weights[is_holdout] @ np.abs(errors[is_holdout])))
        limit = 5 * np.mean(np.abs(errors))
        return row_weights * errors.clip(-limit, limit), row_weights + 1e-9

    def iterate_objectives() -> Iterator[Objective]:
        yield (training_objective := partial(compute_gradients, row_weights=weights * ~is_holdout))
        while len(losses) < min(max_rounds, 15 + 1.15 * np.argmin(losses)):
            yield training_objective
        yield from [partial(compute_gradients, row_weights=weights)] * (len(losses) * 3 // 10)

    leaves = int(np.clip(len(z) / 60, 6, 31))
    settings = {"learning_rate": 0.1, "num_leaves": leaves, "min_data_in_leaf": 5, "lambda_l2": 3}
    return TreeEnsemble.join(
        boost(x, iterate_objectives(), seed, settings | {"feature_fraction": 0.5})
    )


def boost(
    x: Floats, rounds: Iterable[Objective], seed: int, settings: dict[str, Any]
) -> list[Tree]:
    """Boost trees from zero, with one objective for each round."""
    # A saved model predicts without LightGBM.
    import lightgbm

    from evenband.methods.auto.fitting.boosting import extract_trees

    settings = settings | {
        "objective": "none",
        "max_bin": 63,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "num_threads": 1,
        "verbose": -1,
    }
    data = lightgbm.Dataset(x, np.zeros(len(x)), params=settings).construct()
    if not any(data.feature_num_bin(i) for i in range(x.shape[1])):
        leaf = np.full(1, -1)
        return [(leaf, np.zeros(1), leaf, leaf)]
    booster = lightgbm.Booster(settings, data)
    for objective in rounds:
        booster.update(fobj=lambda fitted, _, bound_objective=objective: bound_objective(fitted))  # type: ignore[misc]
    return extract_trees(booster, booster.current_iteration())
