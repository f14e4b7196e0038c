"""One node for each dataset and method, which trains all seeds at once."""

import time
from dataclasses import dataclass

from kedro.pipeline import Node, Pipeline

from evenband.benchmark.datasets.splits import Split, build_replicas
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.recipes import Recipe
from evenband.benchmark.records import Failure, record_failure
from evenband.conformal.rank import require_scores
from evenband.methods.interface import Fit, Setup
from evenband.training.settings import TrainingSettings
from evenband.training.warm_up import compile_training_kernels


@dataclass(frozen=True)
class Trained:
    """A method as fitted for every seed, the time that took, and its recipe's `cover_groups`."""

    method: str
    fit: Fit
    seconds: float
    covers_groups: bool


def train(
    table: Table,
    splits: list[Split],
    recipe: Recipe,
    alpha: float,
    training: TrainingSettings,
    device: str,
) -> Trained | Failure:
    """Fit one method on every seed's training rows."""
    try:
        require_scores(len(splits[0].calibration), alpha)
        # On a first run, `auto` compiles its own kernels while another worker compiles these.
        if recipe.get_capabilities().training:
            compile_training_kernels()
        method, start = recipe.build(), time.perf_counter()
        fit = method.fit(build_replicas(table, splits), Setup(alpha, training, device))
    except Exception as error:
        return record_failure(table.name, recipe.name, error)
    return Trained(recipe.name, fit, time.perf_counter() - start, recipe.cover_groups)


def create_pipeline(selection: dict[str, list[str]]) -> Pipeline:
    return Pipeline(
        Node(
            train,
            [
                f"{dataset}.table",
                f"{dataset}.splits",
                f"params:recipes.{method}",
                "params:alpha",
                "params:training",
                "params:device",
            ],
            f"{dataset}.{method}.model",
            name="train",
            namespace=f"{dataset}.{method}",
            tags="training",
        )
        for dataset, methods in selection.items()
        for method in methods
    )
