"""Fits a forecaster by rolling-origin backtests: each row is forecast from earlier rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.core.parallel import map_in_threads
from evenband.core.randomness import create_generator, derive_seed
from evenband.forecasting.regression.blending import BlendInputs, ExpertBlender, ResidualFeatures
from evenband.forecasting.regression.error_scale import ErrorScaleModel, PointForecasts
from evenband.forecasting.regression.forecaster import (
    ExpertSet,
    Forecaster,
    TargetTransform,
    substitute_base_predictions,
)
from evenband.forecasting.regression.schema import EncodedRows, TimeSeriesSchema
from evenband.forecasting.regression.smoothing import ExponentialSmoother
from evenband.forecasting.regression.structural import StructuralRegressor

# The shares of the history that the experts are fitted on, in each backtest.
_CUTOFFS, _BASE_MODEL_CUTOFFS = (0.4, 0.55, 0.7, 0.85), (0.6, 0.8)
# The maximum forecasts of each kind from one cutoff, and the minimum to fit on.
_MAX_FORECASTS, _MIN_FORECASTS = 3000, 6

BasePredictor = Callable[[int], Floats]
"""Fits the user's model on the first n rows, and returns its prediction for every row."""


@dataclass(frozen=True)
class BacktestForecasts:
    """Forecasts of the history's `rows`, each by experts fitted on the rows before `cutoff`.

    An `is_fixed_origin` forecast used no actual after its cutoff.
    """

    rows: Ints
    cutoff: Ints
    is_short_lead: Bools
    is_fixed_origin: Bools
    inputs: BlendInputs


@dataclass(frozen=True)
class BacktestResult:
    """A forecaster, with its backtest results.

    Attributes
    ----------
    replay, errors : the forecasts that it learned from, and their scaled errors.
    test_indices : rows of the latest periods, forecast out of sample and with no updates.
    bounds : the intervals of those rows, with shape (rows, 2).
    is_stationary : whether time affects neither the target nor the scale of its errors.
    clipped_y : the targets with outliers clipped, as they enter the exponential means.
    test_start : the number of rows that `predict_out_of_sample` has been fitted on, at least.
    predict_out_of_sample : maps row indices, an origin time for each, and levels to quantiles.
    """

    forecaster: Forecaster
    replay: BacktestForecasts
    errors: Floats
    test_indices: Ints
    bounds: Floats
    is_stationary: bool
    clipped_y: Floats
    test_start: int
    predict_out_of_sample: Callable[[Ints, Floats, Floats], Floats]


def fit_forecaster(
    schema: TimeSeriesSchema,
    table: EncodedRows,
    y: Floats,
    alpha: float,
    seed: int,
    predict_base: BasePredictor | None = None,
) -> BacktestResult | None:
    """Fit a forecaster to rows in time order. Return None if they are too few to backtest."""
    cutoffs = _select_cutoffs(table, _CUTOFFS if predict_base is None else _BASE_MODEL_CUTOFFS)
    if len(cutoffs) < 2:
        return None
    test_start = cutoffs[len(cutoffs) // 2]
    terms, transform = (
        ResidualFeatures.from_schema(schema),
        _select_transform(schema, table, y, test_start),
    )
    z, tree_seed = (
        _clip_outliers(transform.apply(y), table.series),
        derive_seed(seed, "forecast") >> 1,
    )
    is_nonnegative = y.min() == 0 or transform.name != "linear" or not (y % 1).any()
    floor = 0.0 if y.min() >= 0 and is_nonnegative else -np.inf

    sizes = [*cutoffs, len(y)]
    base_predictions_by_cutoff: dict[int, Floats] = {}
    if predict_base is not None:
        # The user's model may be slow, so one fit serves every cutoff.
        base_predictions_by_cutoff = dict.fromkeys(
            cutoffs, transform.apply(predict_base(cutoffs[0]))
        )
        base_predictions_by_cutoff[len(y)] = transform.apply(predict_base(len(y)))

    def fit_until(cutoff: int) -> tuple[ExpertSet, Floats]:
        return _fit_experts(
            schema, terms, table, z, cutoff, base_predictions_by_cutoff.get(cutoff), tree_seed
        )

    *earlier, (experts, predictions) = map_in_threads(fit_until, sizes)
    adjustments = experts.levels.add(
        table, z[:, None] - predictions, experts.get_outlier_limits(table)
    )
    generator, ends = create_generator(seed, "backtest"), [*sizes[1:], len(y)]
    replays = [
        _run_backtest(schema, table, z, *fitted, cutoffs[i], ends[i], ends[i + 1], generator)
        for i, fitted in enumerate(earlier)
    ]
    replay = _concatenate(replays)

    def fit_blender(until: int) -> tuple[Forecaster, Floats, Floats]:
        """Return the forecaster fitted on the rows before `until`, its forecasts and errors."""
        indices = np.flatnonzero(replay.rows < until)
        rows, inputs = replay.rows[indices], replay.inputs.take(indices)
        folds = 4 * (rows - rows.min()) // (np.ptp(rows) + 1)
        blender, centre = ExpertBlender.fit(schema, terms, inputs, z[rows], folds)
        forecasts = PointForecasts(table.take(rows), centre, inputs.lead, inputs.noise_scale)
        is_short_lead = replay.is_short_lead[indices]
        scale_model, errors = ErrorScaleModel.fit(
            schema=schema,
            terms=terms,
            knots=blender.knots,
            forecasts=forecasts,
            z=transform.apply(y[rows]),
            is_short_lead=is_short_lead,
            floor=floor,
            growth=_estimate_growth_prior(
                z[rows][is_short_lead], centre[is_short_lead], inputs.base[is_short_lead]
            ),
            seed=tree_seed,
        )
        return (
            Forecaster(schema, transform, floor, experts, blender, scale_model, None),
            centre,
            errors,
        )

    is_before_next_cutoff = (
        replay.rows < np.array(sizes)[np.searchsorted(sizes, replay.cutoff, "right")]
    )
    test_indices = np.flatnonzero(
        replay.is_fixed_origin & is_before_next_cutoff & (replay.cutoff >= test_start)
    )
    if not len(test_indices) or np.count_nonzero(replay.rows < test_start) < _MIN_FORECASTS:
        return None
    (forecaster, centre, errors), (holdout_forecaster, _, _) = map_in_threads(
        fit_blender, [len(y), test_start]
    )
    batch = holdout_forecaster.predict_from_inputs(
        table.take(replay.rows[test_indices]), replay.inputs.take(test_indices)
    )
    bounds = holdout_forecaster.compute_quantiles(batch, np.array([alpha / 2, 1 - alpha / 2]))

    def predict_out_of_sample(rows: Ints, origins: Floats, levels: Floats) -> Floats:
        quantiles = np.empty((len(rows), len(levels)))
        folds = table.time[np.array(cutoffs) - 1].searchsorted(origins, "right") - 1
        for fold in np.unique(folds):
            (fold_experts, fold_predictions), mask = earlier[fold], folds == fold
            queries, residuals = table.take(rows[mask]), z[:, None] - fold_predictions
            limits = fold_experts.get_outlier_limits(table)
            state = fold_experts.levels.replay(table, residuals, limits, queries, origins[mask])
            inputs = fold_experts.build_inputs(schema, queries, fold_predictions[rows[mask]], state)
            batch = holdout_forecaster.predict_from_inputs(queries, inputs)
            quantiles[mask] = holdout_forecaster.compute_quantiles(batch, levels)
        return quantiles

    latest = table.take(slice(-500, None))
    forecaster = replace(
        forecaster,
        missing_value_error=_estimate_missing_value_error(schema, experts.regressor, latest),
    )
    is_stationary = _is_stationary(forecaster, table, replay, z[replay.rows], centre)
    clipped_y = transform.invert(z + adjustments)
    return BacktestResult(
        forecaster,
        replay,
        errors,
        replay.rows[test_indices],
        bounds,
        is_stationary,
        clipped_y,
        test_start,
        predict_out_of_sample,
    )


def _select_cutoffs(table: EncodedRows, shares: tuple[float, ...]) -> list[int]:
    """Return the number of rows before each cutoff. Rows of one time stay together."""
    starts = np.flatnonzero(np.diff(table.time, prepend=-np.inf))
    indices = np.round(np.array(shares) * len(starts)).astype(int).clip(max=len(starts) - 1)
    return np.unique(starts[indices[indices > 0]]).tolist()


def _estimate_growth_prior(z: Floats, with_level: Floats, without: Floats) -> float:
    """Return the prior exponent of error growth with the lead. It nears ½ for a random walk."""
    expert_predictions = np.abs(z[:, None] - without).sum(axis=0).min() + 1e-12
    return float(
        np.clip(0.15 + 0.5 * (1 - np.abs(z - with_level).sum() / expert_predictions), 0.15, 0.5)
    )


def _clip_outliers(values: Floats, series: Ints) -> Floats:
    """Clip each series to [3·q02 − 2·q98, 3·q98 − 2·q02]."""
    by_series = pd.Series(values).groupby(series)
    low, high = (by_series.transform("quantile", level).to_numpy() for level in (0.02, 0.98))
    return np.where(high > low, values.clip(3 * low - 2 * high, 3 * high - 2 * low), values)


def _estimate_missing_value_error(
    schema: TimeSeriesSchema, regressor: StructuralRegressor, table: EncodedRows
) -> Floats:
    """Return the root mean square change in the forecast when each column is set to missing."""
    baseline, changes = regressor.predict(schema, table)[:, -1], []
    for column in range(len(schema.numeric_columns) + len(schema.label_indices)):
        masked = regressor.predict(schema, schema.mask_column(table, column))[:, -1]
        changes.append(np.sqrt(np.mean((masked - baseline) ** 2)))
    # Where missing values are common, the backtest errors already include their effect.
    return np.array(changes) * (schema.find_missing(table).mean(axis=0) < 0.05)


def _is_stationary(
    forecaster: Forecaster, table: EncodedRows, replay: BacktestForecasts, z: Floats, centre: Floats
) -> bool:
    """Return whether there is no level shift, trend, seasonality or trend in the error scale."""
    schema, regressor, is_short_lead = (
        forecaster.schema,
        forecaster.experts.regressor,
        replay.is_short_lead,
    )
    if len(schema.series_indices) > 1:
        return False
    absolute_errors = np.abs(z - centre)[is_short_lead]
    standard_error = 1 / np.sqrt(len(absolute_errors))
    without_trend = (
        np.abs(z[:, None] - replay.inputs.expert_predictions[:, [0, 1, 3]])[is_short_lead]
        .mean(axis=0)
        .min()
    )
    has_level_shift = without_trend > (1.01 + standard_error / 4) * absolute_errors.mean()

    rows = table.take(slice(None, None, len(table) // 1000 + 1))
    shuffled = rows.take(np.random.default_rng(0).permutation(len(rows)))
    cells = rows.cells.copy()
    cells[:, 2 : 2 + len(schema.seasonalities)] = shuffled.cells[
        :, 2 : 2 + len(schema.seasonalities)
    ]
    permuted = replace(rows, time=shuffled.time, cells=cells)
    change = regressor.predict(schema, permuted)[:, 2] - regressor.predict(schema, rows)[:, 2]
    has_seasonality = change.std() > (0.2 + 4 * standard_error) * absolute_errors.mean()

    ranks = absolute_errors.argsort().argsort() / len(absolute_errors) - 0.5
    slope = np.mean(ranks * np.linspace(-0.5, 0.5, len(absolute_errors))) * 12
    return not (has_level_shift or has_seasonality or abs(slope) > 0.03 + 3 * standard_error)


def _select_transform(
    schema: TimeSeriesSchema, table: EncodedRows, y: Floats, cutoff: int
) -> TargetTransform:
    """Return the transform with the lowest mean log width on the rows after `cutoff`."""
    sizes = np.abs(y[y != 0])
    scale = float(np.quantile(sizes, 0.25)) / 2 if len(sizes) else 1.0
    if y.min() < 0 or len(pd.unique(y)) <= 3:
        return TargetTransform("linear", scale)
    terms, size = ResidualFeatures.from_schema(schema), len(schema.series_indices) + 1
    rows = np.arange(cutoff, len(y), (len(y) - cutoff) // _MAX_FORECASTS + 1)
    queries, origins = table.take(rows), np.nextafter(table.time[rows], -np.inf)

    def compute_log_width(transform: TargetTransform) -> float:
        z = _clip_outliers(transform.apply(y), table.series)
        regressor = StructuralRegressor.fit(
            schema, table.take(slice(cutoff)), z[:cutoff], np.ones(size), None
        )
        fitted = regressor.predict(schema, table)[:, 2]
        levels = ExponentialSmoother.create_empty(
            terms.half_lives, terms.baselines[:1], schema.size, 1
        )
        errors = (z - fitted)[:, None]
        state = levels.replay(table, errors, np.full(len(y), np.inf), queries, origins)
        means = state.sums[:, 0, :, 0] / state.weights[:, 0].clip(1e-300)
        deviations = np.abs(errors[rows] - means)
        deviations = deviations[:, deviations.mean(axis=0).argmin()] + 1e-9
        by_series = np.bincount(queries.series, deviations) + 2 * deviations.mean()
        baseline = (by_series / (np.bincount(queries.series) + 2))[queries.series]
        centre = fitted[rows] + means[:, 3]
        widths = transform.invert(centre + baseline / 2) - transform.invert(centre - baseline / 2)
        return float(np.log(widths.clip(1e-300)).mean())

    # Penalise nonlinear transforms by 0.005 to 0.015 in mean log width.
    penalties = {
        TargetTransform("linear", scale): 0.0,
        TargetTransform("root", scale): 0.005,
        TargetTransform("log", scale): 0.01,
    }
    if y.min() > 0 and (small_scale := float(np.quantile(y, 0.02)) / 2) < scale / 2:
        penalties[TargetTransform("log", small_scale)] = 0.015
    return min(penalties, key=lambda transform: compute_log_width(transform) + penalties[transform])


def _fit_experts(
    schema: TimeSeriesSchema,
    terms: ResidualFeatures,
    table: EncodedRows,
    z: Floats,
    cutoff: int,
    base_predictions: Floats | None,
    seed: int,
) -> tuple[ExpertSet, Floats]:
    """Return experts fitted on the rows before `cutoff`, with empty means, and predictions."""
    history, size = table.take(slice(cutoff)), len(schema.series_indices) + 1
    noise_scales = _estimate_noise_scales(history, z[:cutoff], size)
    regressor = StructuralRegressor.fit(
        schema, history, z[:cutoff], noise_scales, seed if base_predictions is None else None
    )
    predictions = substitute_base_predictions(regressor.predict(schema, table), base_predictions)
    errors = z[:cutoff, None] - predictions[:cutoff]
    # The linear model overfits least, so its errors estimate each series' noise.
    noise_scales = _estimate_noise_scales(history, errors[:, 2], size)

    counts = np.bincount(history.series, minlength=size)
    present = np.flatnonzero(counts)
    means = np.array([np.bincount(history.series, column, size)[present] for column in errors.T])
    means = means / counts[present]
    within = np.mean((errors - means.T[np.searchsorted(present, history.series)]) ** 2, axis=0)
    within *= cutoff / max(cutoff - len(present), 1)
    between = np.maximum(np.mean(means**2 - within[:, None] / counts[present], axis=1), within / 10)
    is_panel = len(present) > 1
    experts = ExpertSet(
        regressor=regressor,
        residual_features=terms,
        levels=ExponentialSmoother.create_empty(
            terms.half_lives, terms.baselines, schema.size, predictions.shape[1]
        ),
        noise_scales=noise_scales,
        shrinkage=is_panel * within / (between + 1e-12) + 1e-9,
        between_series_std=float(
            np.sqrt(between[-1] * (1 + 8 / len(present))) if is_panel else np.std(z)
        ),
    )
    return experts, predictions


def _estimate_noise_scales(table: EncodedRows, values: Floats, size: int) -> Floats:
    """Return each series' mean absolute difference, shrunk to the median. Series 0 is new."""
    order = np.argsort(table.series, kind="stable")
    series, changes = table.series[order], np.abs(np.diff(values[order]))
    is_same_series = np.diff(series) == 0
    totals = np.bincount(series[1:][is_same_series], changes[is_same_series], size)
    counts = np.bincount(series[1:][is_same_series], minlength=size)
    is_varying = totals > 0
    median = (
        np.median(totals[is_varying] / counts[is_varying]) if is_varying.any() else np.std(values)
    )
    return np.maximum((totals + 4 * median) / (counts + 4), 1e-6)


def _run_backtest(
    schema: TimeSeriesSchema,
    table: EncodedRows,
    z: Floats,
    experts: ExpertSet,
    predictions: Floats,
    cutoff: int,
    stop: int,
    end: int,
    generator: np.random.Generator,
) -> BacktestForecasts:
    """Forecast the rows from `cutoff` to `stop` at short leads, and those to `end` at any."""

    def sample_indices(first: int, last: int, max_count: int) -> Ints:
        return first + np.sort(generator.permutation(last - first)[:max_count])

    def sample_origins(rows: Ints, max_lead: Floats | float) -> Floats:
        leads = schema.step * (max_lead / schema.step) ** generator.random(len(rows))
        return np.maximum(table.time[rows] - leads + schema.step / 2, origin)

    origin = table.time[cutoff - 1]
    short_lead_indices, fixed_origin_indices = (
        sample_indices(cutoff, stop, 2 * _MAX_FORECASTS),
        sample_indices(cutoff, end, _MAX_FORECASTS // 2),
    )
    if len(schema.series_indices) >= 20:
        # Totals need the errors of whole series.
        share = max(len(fixed_origin_indices) / (end - cutoff), 10 / len(schema.series_indices))
        is_sampled = generator.permutation(len(schema.series_indices) + 1) <= share * len(
            schema.series_indices
        )
        fixed_origin_indices = (
            cutoff + np.flatnonzero(is_sampled[table.series[cutoff:end]])[: 2 * _MAX_FORECASTS]
        )
    # A short history gives each row several leads.
    any_lead_indices = np.resize(
        sample_indices(cutoff, end, _MAX_FORECASTS), min(3 * (end - cutoff), _MAX_FORECASTS)
    )
    origins = np.r_[
        sample_origins(short_lead_indices, schema.step * (schema.span / schema.step) ** 0.3),
        sample_origins(any_lead_indices, table.time[any_lead_indices] - origin),
        np.full(len(fixed_origin_indices), origin),
    ]
    rows = np.r_[short_lead_indices, any_lead_indices, fixed_origin_indices]
    kind = np.repeat(
        [0, 1, 2], [len(short_lead_indices), len(any_lead_indices), len(fixed_origin_indices)]
    )
    queries = table.take(rows)
    history, errors = table.take(slice(end)), z[:end, None] - predictions[:end]
    state = experts.levels.replay(
        history, errors, experts.get_outlier_limits(history), queries, origins
    )
    inputs = experts.build_inputs(schema, queries, predictions[rows], state)
    known_indices = np.flatnonzero(inputs.known)
    return BacktestForecasts(
        rows=rows[known_indices],
        cutoff=np.full(len(known_indices), cutoff),
        is_short_lead=kind[known_indices] == 0,
        is_fixed_origin=kind[known_indices] == 2,
        inputs=inputs.take(known_indices),
    )


def _concatenate(parts: list[Any]) -> Any:
    """Join arrays end to end, or dataclasses of arrays field by field."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    joined = {
        name: _concatenate([getattr(part, name) for part in parts]) for name in vars(parts[0])
    }
    return type(parts[0])(**joined)
