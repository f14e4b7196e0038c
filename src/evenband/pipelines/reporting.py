"""The results table, the figures and the HTML report."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from kedro.pipeline import Node, Pipeline

from evenband.benchmark.parameters import Parameters
from evenband.benchmark.recipes import describe_recipe
from evenband.benchmark.records import Failure
from evenband.benchmark.report.figures import (
    plot_backtest,
    plot_bins,
    plot_panel_comparison,
    plot_profile,
    plot_ranking,
)
from evenband.benchmark.report.page import (
    build_results_table,
    compare_panels,
    rank_methods,
    render_report,
)
from evenband.benchmark.scoring import DatasetResults
from evenband.reporting.style import ResponsiveImage


@dataclass(frozen=True)
class Plots:
    """PNG images by name. Plots that lack a failed method are not reused."""

    images: dict[str, ResponsiveImage]
    failures: tuple[Failure, ...]


def plot_dataset(results: DatasetResults, alpha: float) -> Plots:
    """Draw how coverage varies: over time, or from easy rows to hard."""
    images = {}
    if results.time_ordered:
        images[f"{results.name}_walk"] = plot_backtest(results, alpha)
    elif not results.metrics.empty:
        images[f"{results.name}_bins"] = plot_bins(results, alpha)
        if results.law is not None:
            images[f"{results.name}_bands"] = plot_profile(results.profile, results.law, alpha)
    return Plots(images, results.failures)


def write_report(
    settings: dict[str, Any], *parts: DatasetResults | Plots
) -> tuple[pd.DataFrame, str, dict[str, bytes]]:
    """Rank the methods, and write the table of results, the page and its figures."""
    parameters = Parameters.model_validate(settings)
    datasets = [part for part in parts if isinstance(part, DatasetResults)]
    images = {k: v for part in parts if isinstance(part, Plots) for k, v in part.images.items()}
    if ranking := rank_methods(datasets):
        images["overview"] = plot_ranking(ranking)
    if comparison := compare_panels(datasets):
        images["panels"] = plot_panel_comparison(comparison, parameters.alpha)
    methods = {name: describe_recipe(parameters.recipes[name]) for name in parameters.methods}
    page = render_report(
        datasets,
        images,
        methods,
        parameters.alpha,
        parameters.training.max_epochs,
        parameters.describe_protocol(),
    )
    return build_results_table(datasets), page, {name: image.wide for name, image in images.items()}


def create_pipeline(datasets: list[str]) -> Pipeline:
    plots = [
        Node(
            plot_dataset,
            [f"{dataset}.results", "params:alpha"],
            f"{dataset}.plots",
            name="plot",
            namespace=dataset,
        )
        for dataset in datasets
    ]
    parts = [f"{dataset}.{part}" for dataset in datasets for part in ("results", "plots")]
    report = Node(
        write_report,
        ["parameters", *parts],
        ["results_table", "report_page", "report_images"],
        name="write_report",
    )
    return Pipeline([*plots, report], tags="reporting")
