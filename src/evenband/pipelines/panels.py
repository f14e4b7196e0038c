"""Fit each method on a panel's history, and forecast all of its test rows at once."""

import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
from kedro.pipeline import Node, Pipeline

from evenband.arrays import Floats
from evenband.benchmark.datasets.panel import Panel, PanelLayout
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.packaging import Package, build_package
from evenband.benchmark.panel_peers import PanelPeer
from evenband.benchmark.panel_scoring import PANEL_LEVELS, compute_scaled_pinball_loss
from evenband.benchmark.recipes import Recipe
from evenband.benchmark.records import Failure, Intervals, TrainingRecord, record_failure
from evenband.core import progress
from evenband.estimator import IntervalRegressor
from evenband.training.settings import TrainingSettings

# The methods that this process has run, whose imports and kernels are therefore loaded.
_warm_methods: set[str] = set()


@dataclass(frozen=True)
class _Forecast:
    """Bounds of shape (2, rows), quantiles at `PANEL_LEVELS`, and the model of a non-peer."""

    bounds: Floats
    quantiles: Floats | None
    model: IntervalRegressor | None = None


def forecast_panel(
    table: Table,
    splits: list[Split],
    recipe: Recipe,
    alpha: float,
    training: TrainingSettings,
    device: str,
) -> tuple[Intervals, Package] | tuple[Failure, Failure]:
    """Forecast the test rows with each seed. Package the first model, updated with those rows."""
    panel, bounds, rows, package = _get_panel(table), [], [], Package()
    try:
        if recipe.name not in _warm_methods:
            # `cpu_seconds` must not depend on which node a worker runs first.
            _forecast(_create_warm_up_table(), recipe, alpha, training, device, seed=0)
            _warm_methods.add(recipe.name)
        for i, split in enumerate(splits):
            start = time.process_time()
            with progress.map_to_range(i / len(splits), (i + 1) / len(splits)):
                forecast = _forecast(table, recipe, alpha, training, device, split.seed)
            rows.append({"cpu_seconds": time.process_time() - start} | _score(table, forecast))
            bounds.append(forecast.bounds)
            if i == 0 and forecast.model is not None:
                forecast.model.update(table.take_rows(panel.test), table.y[panel.test])
                package = build_package(forecast.model.model_, table.name)
    except Exception as error:
        failure = record_failure(table.name, recipe.name, error)
        return failure, failure
    lower, upper = zip(*bounds, strict=True)
    record = TrainingRecord(pd.DataFrame(rows), pd.DataFrame())
    return Intervals(recipe.name, lower, upper, record), package


def _forecast(
    table: Table, recipe: Recipe, alpha: float, training: TrainingSettings, device: str, seed: int
) -> _Forecast:
    panel = _get_panel(table)
    if isinstance(peer := recipe.build(), PanelPeer):
        levels, indices = np.unique([alpha / 2, 1 - alpha / 2, *PANEL_LEVELS], return_inverse=True)
        values = peer.predict_quantiles(panel, levels)[:, indices]
        return _Forecast(values[:, :2].T, values[:, 2:])
    layout, test_rows = panel.layout, table.take_rows(panel.test)
    model = recipe.build_estimator(alpha, training, device, seed, layout.time, layout.series)
    model.fit(table.take_rows(panel.train), table.y[panel.train])
    quantiles = None
    if model.model_.has_distribution:
        quantiles = model.predict_quantiles(test_rows, PANEL_LEVELS).to_numpy()
    return _Forecast(model.predict_interval(test_rows).to_numpy().T, quantiles, model)


def _score(table: Table, forecast: _Forecast) -> dict[str, float]:
    """Return the metrics that need a distribution. The means are not timed: peers have none."""
    if forecast.quantiles is None:
        return {}
    panel = _get_panel(table)
    y = table.y[panel.test]
    metrics = {"pinball": compute_scaled_pinball_loss(panel, forecast.quantiles, y)}
    if forecast.model is not None and y.sum():
        means = forecast.model.predict_mean(table.take_rows(panel.test))
        metrics["total_ratio"] = means.sum() / y.sum()
    return metrics


def _create_warm_up_table() -> Table:
    quarters = pd.date_range("2000-01-01", periods=28, freq="QS")
    frame = pd.MultiIndex.from_product([list("abcdef"), quarters], names=["item", "time"])
    y = 10 + np.random.default_rng(0).random(len(frame)) + np.arange(len(frame)) % 4
    return Table.from_panel("warm_up", frame.to_frame(index=False), y, PanelLayout(2, 4))


def _get_panel(table: Table) -> Panel:
    assert table.panel is not None
    return table.panel


def create_pipeline(selection: dict[str, list[str]]) -> Pipeline:
    settings = ["params:alpha", "params:training", "params:device"]
    return Pipeline(
        Node(
            forecast_panel,
            [f"{dataset}.table", f"{dataset}.splits", f"params:recipes.{method}", *settings],
            [f"{dataset}.{method}.intervals", f"{dataset}.{method}.package"],
            name="forecast",
            namespace=f"{dataset}.{method}",
            tags="forecasting",
        )
        for dataset, methods in selection.items()
        for method in methods
    )
