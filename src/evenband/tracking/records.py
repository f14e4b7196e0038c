"""Converts parameters and metrics to the entities of `log_batch`."""

import math
import time
from collections.abc import Iterable, Mapping

from mlflow.entities import Metric, Param


def to_mlflow_params(values: Mapping[str, str]) -> list[Param]:
    return [Param(key, value) for key, value in values.items()]


def to_mlflow_metrics(points: Iterable[tuple[str, float, int]]) -> list[Metric]:
    """Return metrics from names, values and steps. Non-finite values are omitted."""
    now = int(time.time() * 1000)
    return [Metric(name, value, now, step) for name, value, step in points if math.isfinite(value)]
