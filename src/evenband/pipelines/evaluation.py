"""Score each method on the test rows, and combine the methods of each dataset."""

from typing import Any

from kedro.pipeline import Node, Pipeline

from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.panel_scoring import bin_by_lead
from evenband.benchmark.records import Failure, Intervals, MethodResult
from evenband.benchmark.scoring import DatasetResults, combine_results, score_method
from evenband.core import progress
from evenband.evaluation.binning import cluster_rows
from evenband.evaluation.evenness import Bins, compute_floors


def cluster_test_rows(table: Table, splits: list[Split], alpha: float) -> list[Bins]:
    """Run K-means on each seed's standardised test inputs, once for all methods.

    A panel's clusters are its leads.
    """
    if table.panel is not None:
        return [bin_by_lead(table.panel, alpha)] * len(splits)
    bins = []
    for split in splits:
        clusters = cluster_rows(
            split.scaling.transform_features(split.encode_features(table, split.test)), split.seed
        )
        bins.append(compute_floors(clusters, alpha))
        progress.report(len(bins) / len(splits))
    return bins


def evaluate_method(
    table: Table,
    splits: list[Split],
    bins: list[Bins],
    intervals: Intervals | Failure,
    alpha: float,
) -> MethodResult | Failure:
    """Measure one method's coverage, width and evenness on each seed's test rows."""
    if isinstance(intervals, Failure):
        return intervals
    return score_method(table, splits, bins, intervals, alpha)


def collect_methods(table: Table, splits: list[Split], alpha: float, *parts: Any) -> DatasetResults:
    """Combine the methods' results. `parts` has each one's metrics, and then its package."""
    outcomes: list[MethodResult | Failure] = list(parts[::2])
    saved_methods = [
        outcome.intervals.method
        for outcome, package in zip(outcomes, parts[1::2], strict=True)
        if isinstance(outcome, MethodResult) and package.files
    ]
    return combine_results(table, splits, outcomes, saved_methods, alpha)


def create_pipeline(selection: dict[str, list[str]]) -> Pipeline:
    nodes = [node for name, methods in selection.items() for node in _create_nodes(name, methods)]
    return Pipeline(nodes, tags="evaluation")


def _create_nodes(dataset: str, methods: list[str]) -> list[Node]:
    data_inputs = [f"{dataset}.table", f"{dataset}.splits"]
    return [
        Node(
            cluster_test_rows,
            [*data_inputs, "params:alpha"],
            f"{dataset}.bins",
            name="cluster",
            namespace=dataset,
        ),
        *(
            Node(
                evaluate_method,
                [*data_inputs, f"{dataset}.bins", f"{dataset}.{method}.intervals", "params:alpha"],
                f"{dataset}.{method}.metrics",
                name="evaluate",
                namespace=f"{dataset}.{method}",
            )
            for method in methods
        ),
        Node(
            collect_methods,
            [
                *data_inputs,
                "params:alpha",
                *(f"{dataset}.{m}.{part}" for m in methods for part in ("metrics", "package")),
            ],
            f"{dataset}.results",
            name="collect",
            namespace=dataset,
        ),
    ]
