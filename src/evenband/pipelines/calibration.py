"""Calibration on held-out rows, and intervals for the test rows."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
from kedro.pipeline import Node, Pipeline

from evenband.arrays import Floats
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.packaging import Package, build_calibrated_model, build_package
from evenband.benchmark.peers import is_peer, predict_peer_quantiles
from evenband.benchmark.records import Failure, Intervals, TrainingRecord, record_failure
from evenband.core import progress
from evenband.evaluation.metrics import QUANTILE_LEVELS, score_quantiles
from evenband.pipelines.training import Trained


def calibrate(
    table: Table, splits: list[Split], trained: Trained | Failure, alpha: float
) -> tuple[Intervals, Package] | tuple[Failure, Failure]:
    """Calibrate each seed's model and bound its test rows. Save the first seed's for serving."""
    if isinstance(trained, Failure):
        return trained, trained
    if not trained.covers_groups or is_peer(trained.fit.predictors[0]):
        table = replace(table, coverage_by=())
    bounds, scores, seconds, model_package = [], [], [], Package()
    try:
        for predictor, split in zip(trained.fit.predictors, splits, strict=True):
            start = time.perf_counter()
            model = build_calibrated_model(table, split, predictor, trained.method, alpha)
            seconds.append(time.perf_counter() - start)
            rows = table.take_rows(split.test)
            prediction = model.predict(model.pipeline.parse_frame(rows))
            bounds.append(prediction.interval(alpha))
            quantiles = predict_peer_quantiles(model, rows)
            if model.has_distribution:
                quantiles = prediction.quantiles(np.array(QUANTILE_LEVELS))
            if quantiles is not None:
                scores.append(score_quantiles(quantiles, table.y[split.test]))
            progress.report(len(bounds) / len(splits))
        if not is_peer(first := trained.fit.predictors[0]):
            model = build_calibrated_model(
                table, splits[0], first, trained.method, alpha, to_serve=True
            )
            model_package = build_package(model, table.name)
    except Exception as error:
        failure = record_failure(table.name, trained.method, error)
        return failure, failure
    lower, upper = zip(*bounds, strict=True)
    intervals = Intervals(
        trained.method, lower, upper, _summarize_training(trained, seconds), scores
    )
    return intervals, model_package


def average_loss_curves(losses: Floats) -> "pd.Series[float]":
    """Return the mean over seeds of losses (seeds, epochs), which are NaN once a seed has stopped.

    A stopped seed keeps its last loss. Leaving it out would move the mean, although no loss moved.
    """
    curves = pd.DataFrame(losses).dropna(axis=1, how="all")
    return curves.ffill(axis=1).mean().rename(lambda epoch: epoch + 1)


def _summarize_training(trained: Trained, calibrate_seconds: list[float]) -> TrainingRecord:
    """Divide the training time among the seeds, in proportion to their steps."""
    per_seed = pd.DataFrame({"calibrate_seconds": calibrate_seconds})
    if (history := trained.fit.history) is None:
        seconds = trained.seconds / len(per_seed)
        return TrainingRecord(
            per_seed.assign(fit_seconds=seconds, train_steps=0, epochs=0), pd.DataFrame()
        )
    shares = trained.seconds * history.steps / history.steps.sum()
    per_seed = per_seed.assign(fit_seconds=shares, train_steps=history.steps, epochs=history.epochs)
    curves = {"train_loss": history.train_loss, "validation_loss": history.validation_loss}
    return TrainingRecord(
        per_seed,
        pd.DataFrame({name: average_loss_curves(losses) for name, losses in curves.items()}),
    )


def create_pipeline(selection: dict[str, list[str]]) -> Pipeline:
    return Pipeline(
        Node(
            calibrate,
            [f"{dataset}.table", f"{dataset}.splits", f"{dataset}.{method}.model", "params:alpha"],
            [f"{dataset}.{method}.intervals", f"{dataset}.{method}.package"],
            name="calibrate",
            namespace=f"{dataset}.{method}",
            tags="calibration",
        )
        for dataset, methods in selection.items()
        for method in methods
    )
