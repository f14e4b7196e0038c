"""Source files to checked tables."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from kedro.pipeline import Node, Pipeline

from evenband.benchmark.datasets import registry  # noqa: F401  (so that a change of reader reruns this node)
from evenband.benchmark.datasets.embedded import EmbeddedDataset
from evenband.benchmark.datasets.sources import SourceFile, UserTable
from evenband.benchmark.datasets.table import Table
from evenband.errors import EvenbandError


def read_table(
    source: EmbeddedDataset | SourceFile | UserTable, coverage_by: Sequence[str] = ()
) -> Table:
    """Read the data, and check a published file against its size and target sum."""
    table = source.load_table()
    try:
        names = [table.get_pipeline().get_column_name(column) for column in coverage_by]
    except EvenbandError as error:
        raise EvenbandError(f"Parameter coverage_by.{table.name}: {error}") from None
    return replace(table, coverage_by=tuple(dict.fromkeys(names)))


def create_pipeline(datasets: Iterable[str], grouped: Collection[str] = ()) -> Pipeline:
    """Return a node for each dataset. Those in `grouped` have an entry in `coverage_by`."""
    return Pipeline(
        Node(
            read_table,
            [f"{dataset}.source", *([f"params:coverage_by.{dataset}"] * (dataset in grouped))],
            f"{dataset}.table",
            name="read",
            namespace=dataset,
            tags="ingestion",
        )
        for dataset in datasets
    )
