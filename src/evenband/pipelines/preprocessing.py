"""Seeded splits, and the scaling that their training rows give."""

from kedro.pipeline import Node, Pipeline

from evenband.benchmark.datasets.splits import Split, SplitSettings, split_seeds
from evenband.benchmark.datasets.table import Table


def split_rows(table: Table, settings: SplitSettings, seeds: int, first_seed: int) -> list[Split]:
    """Split the rows for each seed, and learn its encoding and scaling from its training rows."""
    return split_seeds(table, range(first_seed, first_seed + seeds), settings)


def create_pipeline(datasets: list[str]) -> Pipeline:
    return Pipeline(
        Node(
            split_rows,
            [f"{dataset}.table", "params:split", "params:seeds", "params:first_seed"],
            f"{dataset}.splits",
            name="split_rows",
            namespace=dataset,
            tags="preprocessing",
        )
        for dataset in datasets
    )
