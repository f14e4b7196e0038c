"""One node for each dataset and peer that reads its columns, from training to the intervals."""

import time

import numpy as np
import pandas as pd
from kedro.pipeline import Node, Pipeline

from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.frame_peers import FramePeer
from evenband.benchmark.packaging import Package
from evenband.benchmark.recipes import Recipe
from evenband.benchmark.records import Failure, Intervals, TrainingRecord, record_failure
from evenband.core import progress


def run_frame_peer(
    table: Table, splits: list[Split], recipe: Recipe, alpha: float
) -> tuple[Intervals, Package] | tuple[Failure, Failure]:
    """Train and calibrate the peer for each seed, and bound that seed's test rows."""
    bounds, seconds = [], []
    try:
        peer = recipe.build()
        assert isinstance(peer, FramePeer)
        for split in splits:
            start = time.perf_counter()
            predict_test_bounds = peer.train(table, split, alpha)
            fit_end = time.perf_counter()
            bounds.append(np.transpose(predict_test_bounds()))
            seconds.append((fit_end - start, time.perf_counter() - fit_end))
            progress.report(len(bounds) / len(splits))
    except Exception as error:
        failure = record_failure(table.name, recipe.name, error)
        return failure, failure
    per_seed = pd.DataFrame(seconds, columns=["fit_seconds", "calibrate_seconds"])
    lower, upper = zip(*bounds, strict=True)
    record = TrainingRecord(per_seed.assign(train_steps=0, epochs=0), pd.DataFrame())
    return Intervals(recipe.name, lower, upper, record), Package()


def create_pipeline(selection: dict[str, list[str]]) -> Pipeline:
    return Pipeline(
        Node(
            run_frame_peer,
            [f"{dataset}.table", f"{dataset}.splits", f"params:recipes.{method}", "params:alpha"],
            [f"{dataset}.{method}.intervals", f"{dataset}.{method}.package"],
            name="train",
            namespace=f"{dataset}.{method}",
            tags="training",
        )
        for dataset, methods in selection.items()
        for method in methods
    )
