"""The benchmark's report page, and its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from evenband.benchmark.records import Failure
from evenband.benchmark.report.panels import PANEL_TITLES, PanelComparison, compare_on_panels
from evenband.benchmark.report.ranking import (
    SELECTION_RULE,
    EvennessRanking,
    rank_by_unevenness,
    select_method,
)
from evenband.benchmark.scoring import DatasetResults, concatenate_frames
from evenband.reporting.html import render_template
from evenband.reporting.style import ResponsiveImage


@dataclass(frozen=True)
class Metric:
    """A column of the results. The best mean is the lowest, or with `sign` −1 the highest.

    Without `digits`, it is in the target's units, and is shown to four significant figures.
    """

    column: str
    title: str
    explanation: str
    sign: int = 1
    floor: str | None = None
    digits: int | None = 2
    thesis_table: str = ""


class Cell(NamedTuple):
    text: str
    deviation: str = ""
    is_best: bool = False


SUMMARY_TITLES = ("Adjusted score", "Interval score", "Unevenness", "Coverage %", "Width")
METRICS = (
    Metric(
        "interval_score",
        "Interval score",
        "The width, plus a penalty for each miss in proportion to its distance; lower is better.",
        digits=None,
    ),
    Metric("width", "Mean width", "Narrow is not always good.", sign=0, digits=None),
    Metric(
        "coverage",
        "Overall coverage",
        "The percentage of test rows inside their interval. Calibration holds this at the target "
        "for every method, or above it where many rows tie. Over time it can stray.",
        sign=0,
        digits=1,
    ),
    Metric(
        "worst_group",
        "Coverage of the worst group",
        "The lowest coverage of the groups that the dataset declares, in percent; higher is "
        "better. Each group has few test rows, so even perfect intervals would score the noise "
        "floor.",
        sign=-1,
        floor="worst_group_floor",
        digits=1,
    ),
    Metric(
        "worst_eighth",
        "Coverage of the worst eighth",
        "The lowest coverage of the eight stretches of time in the test rows; higher is better.",
        sign=-1,
        digits=1,
    ),
    Metric(
        "ahead_coverage",
        "Coverage with no actuals",
        "The tenth of the table that follows the history, predicted all at once.",
        sign=0,
        digits=1,
    ),
    Metric("ahead_score", "Interval score with no actuals", "On the same rows.", digits=None),
    Metric(
        "pinball",
        "Pinball loss",
        "How good the whole distribution is, over the levels 0.05 to 0.95; lower is better. On a "
        "panel, it is twice the loss over 0.1 to 0.9.",
        digits=None,
    ),
    Metric(
        "total_ratio",
        "Sum of the means over the actual sum",
        "Over all test rows of a panel; 1 is best.",
        sign=0,
    ),
    Metric(
        "cpu_seconds",
        "CPU time",
        "The seconds to fit and forecast a panel, without imports and loading weights.",
        digits=1,
    ),
    Metric(
        "quantile_error",
        "Error of the quantiles' levels",
        "The mean distance between a quantile's level and the share of targets below it, in "
        "points; lower is better.",
    ),
    Metric(
        "mad",
        "Error of coverage across clusters",
        "K-means splits the test rows into clusters of similar inputs. This is the mean distance "
        "of a cluster's coverage from the target, in percentage points; lower is better. The noise "
        "floor is what perfectly even intervals would score on the same clusters, because small "
        "samples vary. Only the part above it is a method's fault. A panel's clusters are its "
        "leads.",
        thesis_table="Table 4.2",
        floor="mad_floor",
    ),
    Metric(
        "worst_bin",
        "Coverage of the worst cluster",
        "The lowest coverage of any cluster, in percent; higher is better. Even perfect intervals "
        "leave some small cluster unlucky, and would score the noise floor.",
        thesis_table="Table 4.3",
        sign=-1,
        floor="worst_bin_floor",
        digits=1,
    ),
    Metric(
        "worst_slab",
        "Coverage of the worst slab",
        "A search along 1,000 directions for the least covered tenth of the rows, measured on "
        "other rows; higher is better.",
        sign=-1,
        digits=1,
    ),
    Metric(
        "ert",
        "Predictable error of coverage",
        "How well a boosted model can tell over-covered rows from under-covered ones, in points; "
        "lower is better. Perfectly even intervals score about 0.",
    ),
    Metric("under_ert", "Predictable shortfall", "The part of that error that is under-coverage."),
    Metric(
        "true_mad",
        "Exact error of coverage",
        "Where the true distribution is known: the mean distance of each row's coverage from the "
        "target, in points; lower is better.",
    ),
)


def build_metric_table(
    results: pd.DataFrame, metric: Metric, methods: Sequence[str], failures: Sequence[Failure] = ()
) -> dict[str, list[Cell]]:
    """Return each dataset's means and standard deviations. A floor, if any, is the first cell."""
    failed = {(failure.dataset, failure.method) for failure in failures}
    rows = {}
    for dataset, dataset_results in results.groupby("dataset", sort=False):
        measured = dataset_results.dropna(subset=metric.column).groupby("method")[metric.column]
        if not (values := dict(list(measured))):
            continue
        best_method = min(values, key=lambda name: metric.sign * values[name].mean())
        cells = []
        if metric.floor:
            cells.append(Cell(f"{dataset_results[metric.floor].mean():z.{metric.digits}f}"))
        for method in methods:
            if method in values:
                is_best = bool(metric.sign) and method == best_method
                cells.append(_format_cell(values[method], metric, is_best))
            else:
                cells.append(Cell("failed" if (dataset, method) in failed else "–"))
        rows[str(dataset)] = cells
    return rows


def _format_cell(values: "pd.Series[float]", metric: Metric, is_best: bool) -> Cell:
    if np.isinf(values).any():
        return Cell("unbounded")
    digits = _count_decimals(values.mean()) if metric.digits is None else metric.digits
    deviation = f"± {values.std():,.{digits}f}" if len(values) > 1 else ""
    return Cell(f"{values.mean():z,.{digits}f}", deviation, is_best)


def _count_decimals(value: float) -> int:
    """Return the number of decimal places that shows four significant figures."""
    if not value or not np.isfinite(value):
        return 0
    return max(3 - int(np.floor(np.log10(abs(value)))), 0)


def build_results_table(datasets: Sequence[DatasetResults]) -> pd.DataFrame:
    """Return one row for each dataset, method and seed."""
    return concatenate_frames([dataset.metrics for dataset in datasets])


def format_summary(results: DatasetResults) -> dict[str, list[str]]:
    """Return each method's `SUMMARY_COLUMNS` as text, best method first."""
    summary = results.summarize()
    decimals = _count_decimals(summary["width"].min())
    formats = {"unevenness": "z.2f", "coverage": ".2f"}
    return {
        str(method): [
            "unbounded"
            if np.isinf(value)
            else format(value, formats.get(str(name), f"z,.{decimals}f"))
            for name, value in row.items()
        ]
        for method, row in summary.iterrows()
    }


def rank_methods(datasets: Sequence[DatasetResults]) -> EvennessRanking | None:
    """Rank the methods by evenness, over the datasets whose seeds are random splits."""
    shuffled = [dataset for dataset in datasets if not dataset.time_ordered]
    return rank_by_unevenness(
        build_results_table(shuffled), max((dataset.test_share for dataset in shuffled), default=0)
    )


def compare_panels(datasets: Sequence[DatasetResults]) -> PanelComparison | None:
    """Compare the methods over the datasets that are panels."""
    return compare_on_panels(build_results_table([each for each in datasets if each.is_panel]))


def find_unconverged_methods(results: pd.DataFrame, max_epochs: int) -> dict[str, list[str]]:
    """Return each dataset's methods whose median best epoch exceeds 90% of `max_epochs`."""
    methods_by_dataset: dict[str, list[str]] = {}
    if "epochs" in results:
        epochs = results.groupby(["dataset", "method"], sort=False)["epochs"].median()
        for dataset, method in epochs.index[epochs > 0.9 * max_epochs]:
            methods_by_dataset.setdefault(dataset, []).append(method)
    return methods_by_dataset


def render_report(
    datasets: Sequence[DatasetResults],
    images: Mapping[str, ResponsiveImage],
    methods: Mapping[str, str],
    alpha: float,
    max_epochs: int,
    settings: Mapping[str, str],
) -> str:
    """Return the page. `methods` has each one's description, and `settings` those of the run."""
    results = build_results_table(datasets)
    failures = [failure for dataset in datasets for failure in dataset.failures]
    tables = {
        m: build_metric_table(results, m, list(methods), failures)
        for m in METRICS
        if m.column in results
    }
    return render_template(
        "benchmark.html",
        target=f"{100 * (1 - alpha):g}%",
        selections={dataset.name: select_method(dataset) for dataset in datasets},
        summaries={dataset.name: format_summary(dataset) for dataset in datasets},
        summary_titles=SUMMARY_TITLES,
        rule=SELECTION_RULE,
        ranking=rank_methods(datasets),
        panel_comparison=compare_panels(datasets),
        panel_titles=PANEL_TITLES,
        datasets=datasets,
        scaled_datasets=[dataset.name for dataset in datasets if not dataset.uses_target_units],
        failures=failures,
        unconverged_methods=find_unconverged_methods(results, max_epochs),
        metric_tables={metric: rows for metric, rows in tables.items() if rows},
        methods=methods,
        images=images,
        settings=settings,
    )
