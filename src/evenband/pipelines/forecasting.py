"""Fit each method on a time-ordered table's history, and predict the rows that follow."""

import time

import numpy as np
import pandas as pd
from kedro.pipeline import Node, Pipeline

from evenband.arrays import Floats
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table, Timeline
from evenband.benchmark.online_peers import ONLINE_PEERS
from evenband.benchmark.packaging import Package, build_package
from evenband.benchmark.recipes import Recipe
from evenband.benchmark.records import Failure, Intervals, TrainingRecord, record_failure
from evenband.core import progress
from evenband.estimator import IntervalRegressor
from evenband.training.settings import TrainingSettings


def run_backtest(
    table: Table,
    splits: list[Split],
    recipe: Recipe,
    alpha: float,
    training: TrainingSettings,
    device: str,
) -> tuple[Intervals, Package] | tuple[Failure, Failure]:
    """Predict the next tenth of the table at once, and then all later rows a period at a time."""
    try:
        if recipe.base in ONLINE_PEERS:
            return _backtest_peer(table, len(splits), recipe, alpha), Package()
        time_column = _get_timeline(table).time
        estimators = [
            recipe.build_estimator(alpha, training, device, split.seed, time_column)
            for split in splits
        ]
        return _backtest_estimators(table, splits, estimators, recipe.name)
    except Exception as error:
        failure = record_failure(table.name, recipe.name, error)
        return failure, failure


def _backtest_estimators(
    table: Table, splits: list[Split], estimators: list[IntervalRegressor], method: str
) -> tuple[Intervals, Package]:
    """Backtest through the public API. Package the first estimator after its last update."""
    ahead, rolling, seconds = [], [], []
    for i, (split, model) in enumerate(zip(splits, estimators, strict=True)):
        start, history = time.perf_counter(), split.train
        with progress.map_to_range(i / len(splits), (i + 0.5) / len(splits)):
            model.fit(
                table.take_rows(history), table.y[history], groups=table.take_group_ids(history)
            )
        fit_end = time.perf_counter()
        ahead.append(_predict_bounds(model, table, _get_timeline(table).horizon_slice))
        periods = []
        for rows in _get_timeline(table).list_period_slices():
            periods.append(_predict_bounds(model, table, rows))
            model.update(table.take_rows(rows), table.y[rows])
        rolling.append(np.hstack(periods))
        seconds.append((fit_end - start, time.perf_counter() - fit_end))
        progress.report((i + 1) / len(splits))
    return _build_intervals(method, ahead, rolling, seconds), build_package(
        estimators[0].model_, table.name
    )


def _backtest_peer(table: Table, seed_count: int, recipe: Recipe, alpha: float) -> Intervals:
    """Run the peer once, since it has no randomness."""
    assert table.frame is not None
    start = time.perf_counter()
    ahead, rolling = ONLINE_PEERS[recipe.base](table.frame, table.y, _get_timeline(table), alpha)
    seconds = time.perf_counter() - start, 0.0
    return _build_intervals(
        recipe.name, [ahead] * seed_count, [rolling] * seed_count, [seconds] * seed_count
    )


def _predict_bounds(model: IntervalRegressor, table: Table, rows: slice) -> Floats:
    return model.predict_interval(table.take_rows(rows)).to_numpy().T


def _build_intervals(
    method: str, ahead: list[Floats], rolling: list[Floats], seconds: list[tuple[float, float]]
) -> Intervals:
    per_seed = pd.DataFrame(seconds, columns=["fit_seconds", "calibrate_seconds"])
    lower, upper = zip(*rolling, strict=True)
    return Intervals(method, lower, upper, TrainingRecord(per_seed, pd.DataFrame()), ahead=ahead)


def _get_timeline(table: Table) -> Timeline:
    assert table.timeline is not None
    return table.timeline


def create_pipeline(selection: dict[str, list[str]]) -> Pipeline:
    settings = ["params:alpha", "params:training", "params:device"]
    return Pipeline(
        Node(
            run_backtest,
            [f"{dataset}.table", f"{dataset}.splits", f"params:recipes.{method}", *settings],
            [f"{dataset}.{method}.intervals", f"{dataset}.{method}.package"],
            name="walk",
            namespace=f"{dataset}.{method}",
            tags="forecasting",
        )
        for dataset, methods in selection.items()
        for method in methods
    )
