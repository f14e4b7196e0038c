"""Scores on a panel. Each row's is divided by its series' mean absolute seasonal difference."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.benchmark.datasets.panel import Panel
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.records import Intervals, MethodResult
from evenband.evaluation.binning import Clusters
from evenband.evaluation.evenness import BINNED_METRICS, Bins, compute_floors
from evenband.evaluation.metrics import (
    compute_binned_coverage,
    compute_hits,
    compute_interval_score,
)

PANEL_LEVELS = tuple(step / 10 for step in range(1, 10))
ROW_METRICS = ["coverage", "width", "interval_score"]

_COLUMNS = [
    *("dataset", "method", "seed", *ROW_METRICS, *BINNED_METRICS),
    *("pinball", "cpu_seconds", "total_ratio"),
]


def bin_by_lead(panel: Panel, alpha: float) -> Bins:
    """Return one bin for each lead.

    The noise floors assume independent rows within a bin, which the rows of one series are not.
    """
    clusters = Clusters(np.array([panel.layout.horizon]), panel.test_leads[None] - 1)
    return compute_floors(clusters, alpha)


def compute_scaled_pinball_loss(panel: Panel, quantiles: Floats, y: Floats) -> float:
    """Return twice the mean scaled pinball loss, so that the median's is the scaled absolute error.

    `quantiles` has shape (test rows, `PANEL_LEVELS`).
    """
    levels, errors = np.array(PANEL_LEVELS), (y[:, None] - quantiles) / panel.test_scales[:, None]
    return float(2 * np.maximum(levels * errors, (levels - 1) * errors).mean())


def score_rows(panel: Panel, y: Floats, lower: Floats, upper: Floats, alpha: float) -> pd.DataFrame:
    """Return the `series`, the `lead` and the `ROW_METRICS` of each test row."""
    columns = {
        "series": panel.test_series,
        "lead": panel.test_leads,
        "coverage": 100.0 * compute_hits(lower, upper, y),
        "width": (upper - lower) / panel.test_scales,
        "interval_score": compute_interval_score(lower, upper, y, alpha) / panel.test_scales,
    }
    return pd.DataFrame(columns)


def score_panel_method(
    table: Table, splits: Sequence[Split], bins: Bins, intervals: Intervals, alpha: float
) -> MethodResult:
    """Measure a method on a panel's test rows. The binned metrics are over its leads."""
    assert table.panel is not None
    rows = []
    for split, lower, upper in zip(splits, intervals.lower, intervals.upper, strict=True):
        scores = score_rows(table.panel, table.y[split.test], lower, upper, alpha)
        mad, worst_bin = compute_binned_coverage(
            bins.clusters.labels[0], scores["coverage"].to_numpy() > 0, 1 - alpha
        )
        binned = 100 * np.array([mad, bins.mad_floor[0], worst_bin, bins.worst_bin_floor[0]])
        keys = {"dataset": table.name, "method": intervals.method, "seed": split.seed}
        means = {name: scores[name].mean() for name in ROW_METRICS}
        rows.append({**keys, **means, **dict(zip(BINNED_METRICS, binned, strict=True))})
    results = pd.DataFrame(rows).join(intervals.training_record.per_seed).reindex(columns=_COLUMNS)
    return MethodResult(intervals, results, pd.DataFrame())


def score_by_key(
    panel: Panel, y: Floats, splits: Sequence[Split], intervals: Intervals, alpha: float, key: str
) -> list[pd.DataFrame]:
    """Return each seed's means of `ROW_METRICS` by `key`, which is "series" or "lead"."""
    return [
        score_rows(panel, y[split.test], lower, upper, alpha)
        .groupby(key, as_index=False)[ROW_METRICS]
        .mean()
        .assign(method=intervals.method, seed=split.seed)
        for split, lower, upper in zip(splits, intervals.lower, intervals.upper, strict=True)
    ]
