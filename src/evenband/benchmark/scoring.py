"""Score each method's intervals, and combine the results of a dataset's methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from evenband.arrays import Ints
from evenband.benchmark.coverage_groups import build_indicators, measure_worst_group
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import ConditionalDistribution, Table, compute_true_coverage
from evenband.benchmark.panel_scoring import score_by_key, score_panel_method
from evenband.benchmark.records import Failure, Intervals, MethodResult
from evenband.core import progress
from evenband.evaluation.binning import assign_width_bins, compute_bin_means
from evenband.evaluation.evenness import BINNED_METRICS, Bins, measure_evenness
from evenband.evaluation.metrics import compute_hits, compute_interval_score

WIDTH_REFERENCE = "cqr_romano"
# The relative increase of the adjusted score for each percentage point of unevenness.
UNEVENNESS_PENALTY = 0.05
SUMMARY_COLUMNS = ["adjusted_score", "interval_score", "unevenness", "coverage", "width"]

_COLUMNS = [
    *("dataset", "method", "seed", "coverage", "width", "interval_score", *BINNED_METRICS),
    *("fit_seconds", "train_steps", "epochs", "worst_slab", "ert", "under_ert", "true_mad"),
    *("calibrate_seconds", "pinball", "quantile_error", "unit"),
]
_TIME_COLUMNS = ["worst_eighth", "ahead_coverage", "ahead_score"]
_GROUP_COLUMNS = ["worst_group", "worst_group_floor"]


@dataclass(frozen=True)
class DatasetResults:
    """All methods on one dataset: long tables with a `method` column, and loss curves by method.

    `by_width` is binned by the widths of `width_reference`. `profile` holds every test row of a
    dataset with a known `law`, and `by_eighth` each eighth of a time-ordered table's test rows.
    `saved_methods` names the methods whose models can be registered. A panel has `by_lead` and
    `by_series`.
    """

    name: str
    shape: tuple[int, int]
    description: str
    uses_target_units: bool
    split_description: str
    test_share: float
    metrics: pd.DataFrame
    by_k: pd.DataFrame
    width_reference: str | None
    by_width: pd.DataFrame
    by_eighth: pd.DataFrame
    law: ConditionalDistribution | None
    profile: pd.DataFrame
    curves: dict[str, pd.DataFrame]
    saved_methods: tuple[str, ...]
    failures: tuple[Failure, ...]
    by_lead: pd.DataFrame = field(default_factory=pd.DataFrame)
    by_series: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def is_panel(self) -> bool:
        return not self.by_lead.empty

    @property
    def time_ordered(self) -> bool:
        return self.is_panel or not self.by_eighth.empty

    def compute_adjusted_scores(self) -> pd.DataFrame:
        """Return interval_score × (1 + 0.05 × max(unevenness, 0)), with shape (seeds, methods).

        All seeds of a time-ordered table share its test rows, so its index is their eighths, or a
        panel's series.
        """
        rows, index = with_unevenness(self.metrics), "seed"
        if self.time_ordered:
            blocks, index = (
                (self.by_series, "series") if self.is_panel else (self.by_eighth, "eighth")
            )
            rows = blocks.merge(rows[["method", "seed", "unevenness"]])
        penalty = 1 + UNEVENNESS_PENALTY * rows["unevenness"].clip(lower=0)
        return rows.assign(score=rows["interval_score"] * penalty).pivot_table(
            "score", index, "method", sort=False
        )

    def summarize(self) -> pd.DataFrame:
        """Return the means of `SUMMARY_COLUMNS` over the seeds, indexed by method, best first."""
        if self.metrics.empty:
            return pd.DataFrame(columns=SUMMARY_COLUMNS).rename_axis("method")
        by_method = with_unevenness(self.metrics).groupby("method", sort=False)
        means = by_method[SUMMARY_COLUMNS[1:]].mean()
        means.insert(0, "adjusted_score", self.compute_adjusted_scores().mean())
        return means.sort_values("adjusted_score", kind="stable")

    def preview(self) -> pd.DataFrame:
        return self.summarize().reset_index()


def with_unevenness(results: pd.DataFrame) -> pd.DataFrame:
    """Return the results, with the part of `mad` that chance does not explain."""
    return results.assign(unevenness=results["mad"] - results["mad_floor"])


def score_method(
    table: Table, splits: Sequence[Split], bins: Sequence[Bins], intervals: Intervals, alpha: float
) -> MethodResult:
    """Measure a method on each seed's test rows. Coverage metrics are percentages."""
    if table.panel is not None:
        return score_panel_method(table, splits, bins[0], intervals, alpha)
    rows, by_k = [], []
    for i, split in enumerate(splits):
        lower, upper, y = intervals.lower[i], intervals.upper[i], table.y[split.test]
        x, is_covered = split.encode_features(table, split.test), compute_hits(lower, upper, y)
        metrics, binned = measure_evenness(
            split.scaling.transform_features(x), is_covered, bins[i], alpha, split.seed
        )
        unit = _get_width_unit(table, split)
        row = {
            "dataset": table.name,
            "method": intervals.method,
            "seed": split.seed,
            "coverage": 100 * is_covered.mean(),
            "width": np.mean(upper - lower) / unit,
            "interval_score": compute_interval_score(lower, upper, y, alpha).mean() / unit,
            "unit": unit,
            **metrics,
        }
        if table.distribution is not None:
            exact = compute_true_coverage(table.distribution, x, lower, upper)
            row["true_mad"] = 100 * np.mean(np.abs(exact - (1 - alpha)))
        if intervals.quantiles:
            pinball, error = intervals.quantiles[i]
            row |= {"pinball": pinball / unit, "quantile_error": 100 * error}
        if table.timeline is not None:
            (low, high), actual = intervals.ahead[i], table.y[table.timeline.horizon_slice]
            row["worst_eighth"] = (
                100 * compute_bin_means(_assign_eighths(len(y)), is_covered.astype(float)).min()
            )
            row["ahead_coverage"] = 100 * compute_hits(low, high, actual).mean()
            row["ahead_score"] = compute_interval_score(low, high, actual, alpha).mean() / unit
        if table.coverage_by:
            indicators = build_indicators(table, split, alpha, split.test)
            row |= measure_worst_group(indicators, is_covered, alpha, split.seed)
        rows.append(row)
        by_k.append(binned.assign(method=intervals.method, seed=split.seed))
        progress.report((i + 1) / len(splits))
    columns = _COLUMNS if table.timeline is None else _COLUMNS + _TIME_COLUMNS
    if table.coverage_by:
        columns = columns + _GROUP_COLUMNS
    results = pd.DataFrame(rows).join(intervals.training_record.per_seed).reindex(columns=columns)
    return MethodResult(intervals, results, pd.concat(by_k, ignore_index=True))


def combine_results(
    table: Table,
    splits: Sequence[Split],
    outcomes: Sequence[MethodResult | Failure],
    saved_methods: Sequence[str],
    alpha: float,
) -> DatasetResults:
    """Combine the results of a dataset's methods."""
    results = [outcome for outcome in outcomes if isinstance(outcome, MethodResult)]
    intervals = {result.intervals.method: result.intervals for result in results}
    reference = WIDTH_REFERENCE if WIDTH_REFERENCE in intervals else next(iter(intervals), None)
    by_width, by_eighth, profile = [], [], []
    by_key: dict[str, list[pd.DataFrame]] = {"lead": [], "series": []}
    for method_intervals in intervals.values():
        if table.panel is not None:
            for key, frames in by_key.items():
                frames += score_by_key(table.panel, table.y, splits, method_intervals, alpha, key)
            continue
        by_width += _score_width_bins(
            table, splits, method_intervals, intervals[reference or method_intervals.method]
        )
        if table.timeline is not None:
            by_eighth += _score_eighths(table, splits, method_intervals, alpha)
        if table.distribution is not None:
            profile += _compute_profile(table, table.distribution, splits, method_intervals)
    return DatasetResults(
        name=table.name,
        shape=(len(table.y), len(table.columns) or table.x.shape[1]),
        description=table.description,
        uses_target_units=table.frame is not None,
        split_description=_describe_split(table) + _describe_groups(table),
        test_share=len(splits[0].test) / len(table.y),
        metrics=concatenate_frames([result.metrics for result in results]),
        by_k=concatenate_frames([result.by_k for result in results]),
        width_reference=reference,
        by_width=concatenate_frames(by_width),
        by_eighth=concatenate_frames(by_eighth),
        law=table.distribution,
        profile=concatenate_frames(profile),
        curves={
            name: method_intervals.training_record.curves
            for name, method_intervals in intervals.items()
        },
        saved_methods=tuple(saved_methods),
        failures=tuple(outcome for outcome in outcomes if isinstance(outcome, Failure)),
        by_lead=concatenate_frames(by_key["lead"]),
        by_series=concatenate_frames(by_key["series"]),
    )


def concatenate_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the non-empty frames. There are none if every method failed."""
    frames = [frame for frame in frames if len(frame)]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _get_width_unit(table: Table, split: Split) -> float:
    """Return the unit of widths. For a prepared table it is the thesis's: the mean of |y|."""
    return split.scaling.mean_absolute_target if table.frame is None else 1.0


def _describe_split(table: Table) -> str:
    if (panel := table.panel) is not None:
        return (
            f"Methods forecast the last {panel.layout.horizon:,} periods of "
            f"{len(np.unique(panel.test_series)):,} series at once. Widths, scores and losses are "
            f"divided by each series' mean absolute difference at lag {panel.layout.season}."
        )
    if table.timeline is not None:
        return (
            f"Methods were fitted on the first {table.timeline.history_length:,} rows by "
            f"{table.timeline.time}. They predicted the rest in "
            f"{len(table.timeline.list_period_slices()):,} "
            "periods, and got each period's actuals before the next."
        )
    if table.groups is not None:
        return (
            f"Each seed split its {table.groups.max() + 1:,} groups at random, keeping each whole."
        )
    return "Each seed split the rows at random."


def _describe_groups(table: Table) -> str:
    names = ", ".join(table.coverage_by)
    return f" The groups to cover are those of {names}." if names else ""


def _assign_eighths(rows: int) -> Ints:
    return 8 * np.arange(rows) // rows


def _score_eighths(
    table: Table, splits: Sequence[Split], intervals: Intervals, alpha: float
) -> list[pd.DataFrame]:
    frames = []
    for split, lower, upper in zip(splits, intervals.lower, intervals.upper, strict=True):
        y, labels = table.y[split.test], _assign_eighths(len(split.test))
        columns = {
            "eighth": np.unique(labels) + 1,
            "coverage": compute_bin_means(labels, 100.0 * compute_hits(lower, upper, y)),
            "interval_score": compute_bin_means(
                labels, compute_interval_score(lower, upper, y, alpha)
            ),
        }
        frames.append(pd.DataFrame(columns).assign(method=intervals.method, seed=split.seed))
    return frames


def _score_width_bins(
    table: Table, splits: Sequence[Split], intervals: Intervals, reference: Intervals
) -> list[pd.DataFrame]:
    frames = []
    for i, split in enumerate(splits):
        labels = assign_width_bins(reference.upper[i] - reference.lower[i])
        lower, upper = intervals.lower[i], intervals.upper[i]
        columns = {
            "bin": np.unique(labels) + 1,
            "coverage": compute_bin_means(
                labels, 100.0 * compute_hits(lower, upper, table.y[split.test])
            ),
            "width": compute_bin_means(labels, (upper - lower) / _get_width_unit(table, split)),
        }
        frames.append(pd.DataFrame(columns).assign(method=intervals.method, seed=split.seed))
    return frames


def _compute_profile(
    table: Table, law: ConditionalDistribution, splits: Sequence[Split], intervals: Intervals
) -> list[pd.DataFrame]:
    frames = []
    for split, lower, upper in zip(splits, intervals.lower, intervals.upper, strict=True):
        x = table.x[split.test]
        columns = {
            "z": law.extract_latent(x),
            "y": table.y[split.test],
            "lower": lower,
            "upper": upper,
            "coverage": 100 * compute_true_coverage(law, x, lower, upper),
        }
        frames.append(pd.DataFrame(columns).assign(method=intervals.method, seed=split.seed))
    return frames
