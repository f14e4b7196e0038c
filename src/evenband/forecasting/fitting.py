"""Fits a model's forecast, and tabulates its backtest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.conformal.calibrator import Labels
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.forecasting.distribution import LEVELS
from evenband.forecasting.ensemble import Backtester, fit_ensemble
from evenband.forecasting.forecaster import REGRESSION_EXPERT, EnsembleForecaster
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.identity import compute_keys, find_constant_columns
from evenband.forecasting.pretrained import resolve_model_name
from evenband.forecasting.regression.backtest import BacktestResult, BasePredictor, fit_forecaster
from evenband.forecasting.regression.forecaster import Forecaster
from evenband.forecasting.regression.schema import EncodedRows
from evenband.forecasting.request import ForecastRequest
from evenband.forecasting.series_table import SeriesTable
from evenband.forecasting.state import Forecast
from evenband.forecasting.structure import TimeStructure, reject_short_history
from evenband.forecasting.summary import format_summary
from evenband.forecasting.tracking import DEFAULT_STEP, ObservationLog, QuantileTracker
from evenband.models.dataset import Dataset
from evenband.models.interface import IntervalModel, predict_points
from evenband.models.options import Options

_BACKTEST_PERIOD_COUNT = 6
# An exchangeable row exceeds the latest time by the span of the last k rows about once in 2^k n.
_BOUNDARY_ROW_COUNT = 5
# The ensemble's scales follow recent errors, which leaves less for the tracker to correct.
_ENSEMBLE_STEP_SHARE = 0.6
# The rows of a complete panel that fit the exchangeable model, without and with covariates.
_MAX_BASE_ROWS = 1000, 50_000
# That sample also has this many rows for each expected miss.
_MIN_BASE_MISS_COUNT = 50


def select_base_rows(
    options: Options, structure: TimeStructure | None, dataset: Dataset
) -> Dataset:
    """Return the rows that the model for exchangeable rows is fitted on.

    That model serves rows inside the history. A complete panel has all of those already, so a
    sample suffices, unless the user has configured the model.
    """
    is_configured = options.method != "auto" or options.coverage_by is not None or options.cv
    if structure is None or not (structure.is_panel and structure.is_complete) or is_configured:
        return dataset
    count = max(_MAX_BASE_ROWS[structure.has_covariates], int(_MIN_BASE_MISS_COUNT / options.alpha))
    indices = structure.indices[structure.indices < len(dataset)]
    if len(indices) <= count or dataset.group_ids is not None:
        return dataset
    return dataset.take(create_generator(options.seed, "base rows").choice(indices, count, False))


def fit_forecast(
    model: IntervalModel,
    history: Dataset,
    structure: TimeStructure,
    refit: Callable[[Ints], IntervalModel] | None = None,
) -> Forecast | None:
    """Return the forecast for a calibrated model, or None if the history is too short to backtest.

    Parameters
    ----------
    history, structure : all of the rows in any order, and their structure.
    refit : fits the same model with `time=False` on the rows at some indices. The backtests of a
        method or an estimator that the user chose need it, unless that estimator is frozen.
    """
    options, schema, table = model.options, structure.schema, structure.table
    frame, y, times = structure.frame, structure.targets, table.time
    uses_base_model = options.method != "auto" or model.pipeline.estimator is not None
    regression = None
    if uses_base_model or not structure.is_panel or structure.has_covariates:
        predict_base = _build_base_predictor(model, structure, refit) if uses_base_model else None
        regression = fit_forecaster(schema, table, y, options.alpha, options.seed, predict_base)
    # The model for exchangeable rows knows neither the holidays nor the zeros of absent periods.
    needs_forecaster = options.holidays is not None or structure.zero_count > 0
    is_stationary = regression is not None and regression.is_stationary and not needs_forecaster
    ensemble = None
    if structure.calendar and not is_stationary and (regression or structure.is_panel):
        ensemble = _fit_ensemble_forecaster(options, structure, regression, uses_base_model)

    forecaster: EnsembleForecaster | Forecaster
    if ensemble is not None:
        forecaster, backtest = ensemble, ensemble.backtest
        rows, bounds = _find_rows(structure, backtest.series, backtest.periods), backtest.bounds
    elif regression is not None:
        forecaster, rows, bounds = regression.forecaster, regression.test_indices, regression.bounds
    else:
        reject_short_history(options, schema.time_column, times)
        return None

    constants = find_constant_columns(frame) if structure.is_regular else {}
    if not is_stationary:
        constants = {name: constants[name] for name in constants.keys() - {*schema.series_columns}}
    has_errors = ensemble is None and (constants or not is_stationary)
    forecast = Forecast(
        time_column=schema.time_column,
        recent_start=float(times[-1] - schema.span / 5),
        history_end=float(times[-1]),
        exchangeable_end=float(
            times[-1] if structure.is_complete else 2 * times[-1] - times[-_BOUNDARY_ROW_COUNT]
        ),
        forecaster=None if is_stationary else forecaster,
        uses_base_model=uses_base_model,
        quantile_tracker=_initialize_tracker(
            structure, regression, model.split_models[0].group_rows(frame), options.alpha
        ),
        key_kind="time" if structure.is_regular else "row",
        backtest=_tabulate_backtest(
            frame[schema.time_column].iloc[rows], y[rows], options.clip(bounds)
        ),
        backtest_errors=_tabulate_errors(regression, table) if regression and has_errors else None,
        constant_columns=dict(sorted(constants.items())),
        standby_forecaster=regression.forecaster
        if regression and is_stationary and constants
        else None,
        series_ends=_find_series_ends(table) if ensemble else None,
        series_margin=0.0 if structure.is_complete else _BOUNDARY_ROW_COUNT * schema.step,
        series_table=SeriesTable.fit(frame, y, schema.time_column, schema.series_columns),
    )
    counted = y if regression is None else regression.clipped_y
    log = ObservationLog().insert(compute_keys(forecast, frame, y), y, counted)
    mistyped = history.frame[schema.time_column].iloc[structure.mistyped_indices]
    summary_lines = format_summary(forecast, structure, mistyped, options.alpha)
    return replace(forecast, observation_log=log, summary_lines=summary_lines)


def _fit_ensemble_forecaster(
    options: Options,
    structure: TimeStructure,
    regression: BacktestResult | None,
    uses_base_model: bool,
) -> EnsembleForecaster | None:
    calendar, table = structure.calendar, structure.table
    assert calendar is not None
    periods = calendar.to_periods(table.time)
    history = SeriesHistory.from_rows(calendar, table.series, periods, structure.targets)
    backtesters: dict[str, Backtester] = {}
    cutoffs = None
    # Without covariates the regression expert is too narrow for a wandering level, and one series
    # has too few long errors to show it. It then only serves leads beyond the backtests.
    if regression is not None and (structure.has_covariates or uses_base_model):

        def backtest_regression(request: ForecastRequest) -> Floats:
            rows = _find_rows(structure, request.series, request.periods)
            origin_rows = periods.searchsorted(request.origins, "right") - 1
            return regression.predict_out_of_sample(rows, table.time[origin_rows], LEVELS)

        backtesters[REGRESSION_EXPERT] = backtest_regression
        first_cutoff = periods[regression.test_start - 1]
        cutoffs = np.unique([first_cutoff, (first_cutoff + periods[-1]) // 2])
    pretrained = resolve_model_name(options.pretrained)
    fitted = fit_ensemble(history, options.alpha, options.seed, pretrained, backtesters, cutoffs)
    if fitted is None:
        return None
    ensemble, backtest, past_only_backtest = fitted
    return EnsembleForecaster(
        structure.schema,
        ensemble,
        regression.forecaster if regression else None,
        backtest,
        past_only_backtest if structure.has_covariates else None,
    )


def _find_rows(structure: TimeStructure, series: Ints, periods: Ints) -> Ints:
    """Return the index of the last row with each of these series and periods."""
    assert structure.calendar is not None
    table, stride = structure.table, len(structure.schema.series_indices) + 1
    keys = structure.calendar.to_periods(table.time) * stride + table.series
    order = np.argsort(keys, kind="stable")
    return order[keys[order].searchsorted(periods * stride + series, "right") - 1]


def _find_series_ends(table: EncodedRows) -> Floats | None:
    """Return the last time of each series, or None if all end together."""
    ends = np.full(table.series.max() + 1, -np.inf)
    np.maximum.at(ends, table.series, table.time)
    ends[np.isinf(ends)] = table.time[-1]
    return ends if np.ptp(ends) else None


def _build_base_predictor(
    model: IntervalModel, structure: TimeStructure, refit: Callable[[Ints], IntervalModel] | None
) -> BasePredictor:
    def predict_base(row_count: int) -> Floats:
        if refit is None or row_count >= len(structure.indices):
            return predict_points(model, structure.frame)
        try:
            return predict_points(refit(np.sort(structure.indices[:row_count])), structure.frame)
        except EvenbandError:
            # These rows are too few to fit it, and `model` has seen the rows that follow them.
            return np.full(len(structure.indices), structure.targets[:row_count].mean())

    return predict_base


def _initialize_tracker(
    structure: TimeStructure, fitted: BacktestResult | None, labels: Labels | None, alpha: float
) -> QuantileTracker:
    """Initialise each label's thresholds from its backtest errors, shrunk towards zero."""
    levels, by_label = [alpha / 2, 1 - alpha / 2], {}
    # A row adds up the thresholds of its labels, of which it has one for each column.
    overlap = max(sum(map(len, (labels or {}).values())) // len(structure.targets), 1)
    for label, indices in (labels or {}).items():
        if fitted is not None and (mask := np.isin(fitted.replay.rows, indices)).any():
            overall = np.abs(np.quantile(fitted.errors, levels)).clip(0.1)
            ratios = np.quantile(fitted.errors[mask], levels) * [-1, 1] / overall
            misses = alpha / 2 * len(np.unique(fitted.replay.rows[mask]))
            by_label[label] = np.log(ratios.clip(0.2)) * misses / (misses + 3) / overlap
    # A short history gives imprecise widths and few actuals, so it gets a larger step.
    schema = structure.schema
    step = np.clip(3 * np.sqrt(schema.step / schema.span), DEFAULT_STEP, 2 * DEFAULT_STEP)
    step *= _ENSEMBLE_STEP_SHARE if structure.calendar else 1
    return QuantileTracker(float(step), group_thresholds=by_label)


def _tabulate_backtest(times: pd.Series, y: Floats, bounds: Floats) -> pd.DataFrame:
    lower, upper = bounds.T
    results = pd.DataFrame(
        {"time": times.to_numpy(), "covered": (lower <= y) & (y <= upper), "width": upper - lower}
    )
    ranks = results["time"].rank(method="dense") - 1
    periods = results.groupby(ranks * _BACKTEST_PERIOD_COUNT // (ranks.max() + 1))
    return periods.agg(
        period=("time", "min"),
        rows=("time", "size"),
        coverage=("covered", "mean"),
        width=("width", "mean"),
    ).reset_index(drop=True)


def _tabulate_errors(fitted: BacktestResult, table: EncodedRows) -> pd.DataFrame:
    replay, is_fixed_origin = fitted.replay, fitted.replay.is_fixed_origin
    rows, cutoffs = replay.rows[is_fixed_origin], replay.cutoff[is_fixed_origin]
    inputs, invert = (
        replay.inputs.take(np.flatnonzero(is_fixed_origin)),
        fitted.forecaster.transform.invert,
    )
    level = inputs.base.mean(axis=1)
    return pd.DataFrame(
        {
            "origin": np.unique(cutoffs, return_inverse=True)[1],
            "period": fitted.forecaster.schema.count_periods(
                table.time[rows] - table.time[cutoffs - 1]
            ),
            "series": table.series[rows],
            "error": fitted.errors[is_fixed_origin],
            "size": invert(level + inputs.noise_scale) - invert(level - inputs.noise_scale),
        }
    )
