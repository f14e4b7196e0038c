"""The benchmark report's figures."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from evenband.benchmark.datasets.table import ConditionalDistribution
from evenband.benchmark.report.panels import PanelComparison, compute_geometric_means
from evenband.benchmark.report.ranking import EvennessRanking
from evenband.benchmark.scoring import DatasetResults
from evenband.reporting.style import (
    REFERENCE_COLOUR,
    ResponsiveImage,
    add_legend,
    get_colour,
    render_panels,
)


def plot_ranking(ranking: EvennessRanking) -> ResponsiveImage:
    """Plot each method's unevenness and interval score, with their 95% intervals."""
    mean, methods = ranking.unevenness, list(ranking.unevenness.index)
    margin = ranking.unevenness_differences["margin"].reindex(methods)
    unevenness = pd.DataFrame({"mean": mean, "low": mean - margin, "high": mean + margin})
    scores = pd.DataFrame(map(ranking.compute_score_excess, methods), methods, unevenness.columns)

    def draw(figure: Figure, panels: list[Axes]) -> None:
        _draw_estimates(panels[0], unevenness)
        panels[0].set(
            title="Unevenness (lower is better)", xlabel="Points of coverage beyond chance"
        )
        _draw_estimates(panels[1], scores)
        panels[1].set(
            title="Interval score (lower is better)", xlabel=f"% above {ranking.best_score_method}"
        )

    return render_panels(draw, (1, 2), 1.2 + 0.34 * len(methods))


def plot_bins(results: DatasetResults, alpha: float) -> ResponsiveImage:
    """Plot coverage and width by width bin, and evenness by cluster count. Thesis Figure 4.2."""
    by_width, width_label = results.by_width, "Mean width, in the target's units"
    if not results.uses_target_units:
        with np.errstate(divide="ignore"):
            by_width = by_width.assign(width=np.log(by_width["width"]))
        width_label = "Log of mean width"
    floors = results.by_k.groupby("k")[["mad_floor", "worst_bin_floor"]].mean()
    xlabel = f"Bin of rows, by {results.width_reference}'s width"

    def draw(figure: Figure, panels: list[Axes]) -> None:
        coverage, width, mad, worst = panels
        _draw_coverage(coverage, by_width, "bin", alpha)
        coverage.set(title="Coverage from easy rows to hard", xlabel=xlabel)
        _draw_means(width, by_width, "bin", "width")
        width.set(title="Width on the same rows", xlabel=xlabel, ylabel=width_label)
        for axes, metric, title, ylabel in (
            (mad, "mad", "Error of clusters' coverage (lower is better)", "Mean error (points)"),
            (worst, "worst_bin", "The worst cluster (higher is better)", "Coverage (%)"),
        ):
            _draw_means(axes, results.by_k, "k", metric)
            axes.plot(floors[f"{metric}_floor"], color=REFERENCE_COLOUR, ls="--")
            axes.set(title=title, xlabel="Number of K-means clusters", ylabel=ylabel)
        add_legend(figure, results.curves, "perfectly even coverage")

    return render_panels(draw, (2, 2), 3.4)


def plot_backtest(results: DatasetResults, alpha: float) -> ResponsiveImage:
    """Plot the coverage and interval score of each eighth of a time-ordered table's test rows.

    For a panel, plot those of each lead.
    """
    frame, x, xlabel = results.by_eighth, "eighth", "Eighth of the test rows, in time order"
    unit = "Target's units"
    if results.is_panel:
        frame, x, xlabel, unit = results.by_lead, "lead", "Lead, in periods", "Scaled by series"

    def draw(figure: Figure, panels: list[Axes]) -> None:
        coverage, score = panels
        _draw_coverage(coverage, frame, x, alpha)
        title = "Coverage by lead" if results.is_panel else "Coverage over time"
        coverage.set(title=title, xlabel=xlabel)
        _draw_means(score, frame, x, "interval_score")
        score.set(title="Interval score (lower is better)", xlabel=xlabel, ylabel=unit)
        add_legend(figure, results.curves, "target")

    return render_panels(draw, (1, 2), 3.7)


def plot_panel_comparison(comparison: PanelComparison, alpha: float) -> ResponsiveImage:
    """Plot each method's interval score over the reference's, and its coverage, on each panel."""
    ratios = comparison.compute_ratios("interval_score").drop(columns=comparison.reference)
    coverage = pd.DataFrame(comparison.means["coverage"]).copy()
    ratios.loc["mean"], coverage.loc["mean"] = compute_geometric_means(ratios), coverage.mean()

    def draw(figure: Figure, panels: list[Axes]) -> None:
        for axes, values, target in zip(
            panels, (ratios, coverage), (1, 100 - 100 * alpha), strict=True
        ):
            axes.axvline(target, color=REFERENCE_COLOUR, ls="--", lw=1)
            axes.axhspan(len(values) - 1.5, len(values) - 0.5, color="#f0f0f0", zorder=0)
            offsets = 0.13 * (np.arange(values.shape[1]) - (values.shape[1] - 1) / 2)
            for offset, method in zip(offsets, values.columns, strict=True):
                positions = np.arange(len(values)) + offset
                axes.scatter(values[method], positions, color=get_colour(method), s=50, zorder=3)
            axes.set_yticks(range(len(values)), values.index)
            axes.set_ylim(len(values) - 0.5, -0.5)
        panels[0].set(
            title="Interval score (lower is better)",
            xlabel=f"Ratio to {comparison.reference}, and its geometric mean",
            xscale="log",
        )
        panels[0].xaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.5)))
        panels[0].xaxis.set_major_formatter("{x:g}")
        panels[0].xaxis.set_minor_locator(NullLocator())
        panels[1].set(title="Coverage", xlabel="Percentage of test rows")
        add_legend(figure, coverage.columns, "reference or target")

    return render_panels(draw, (1, 2), 1.2 + 0.38 * len(coverage))


def plot_profile(
    profile: pd.DataFrame, law: ConditionalDistribution, alpha: float
) -> ResponsiveImage:
    """Plot the bounds beside the true quantiles, and exact coverage. Thesis Figure 4.1."""
    z = np.linspace(0, 1, 200)
    true_quantiles = [law.quantile(z, level) for level in (alpha / 2, 1 - alpha / 2)]
    low, high = true_quantiles[0].min(), true_quantiles[1].max()
    sample = profile[profile["seed"] == profile["seed"].iloc[0]].drop_duplicates("z")
    binned = profile.assign(z=(np.floor(profile["z"] * 40) + 0.5) / 40)
    means = binned.groupby(["method", "seed", "z"], sort=False).mean().reset_index()

    def draw(figure: Figure, panels: list[Axes]) -> None:
        bands, coverage = panels
        sns.scatterplot(sample, x="z", y="y", s=7, color="#c4c4c4", linewidth=0, ax=bands)
        for bound, quantile in zip(("lower", "upper"), true_quantiles, strict=True):
            _draw_means(bands, means, "z", bound, show_deviation=False)
            bands.plot(z, quantile, color=REFERENCE_COLOUR, ls="--")
        bands.set_ylim(low - 0.15 * (high - low), high + 0.15 * (high - low))
        bands.set(title="Bounds, and a sample of the data", ylabel="y")
        _draw_coverage(coverage, means, "z", alpha)
        coverage.set(title="Exact coverage at each z")
        for axes in panels:
            axes.set(xlabel="z, the hidden cause of the noise", xticks=np.linspace(0, 1, 6))
        add_legend(figure, profile["method"].unique(), "true quantiles")

    return render_panels(draw, (1, 2), 4.0)


def _draw_estimates(axes: Axes, estimates: pd.DataFrame) -> None:
    """Draw each method's `mean` and its interval from `low` to `high`, and mark the minimum."""
    axes.axvline(estimates["mean"].min(), color=REFERENCE_COLOUR, ls=":", lw=1)
    for position, (method, mean, low, high) in enumerate(estimates.itertuples()):
        color = get_colour(method)
        if np.isfinite(mean):
            axes.plot([low, high], [position, position], color=color, lw=2.5, alpha=0.55)
            axes.scatter(mean, position, color=color, s=80, zorder=3)
        else:
            transform = axes.get_yaxis_transform()
            axes.text(
                0.98, position, "unbounded", c=color, ha="right", va="center", transform=transform
            )
    axes.set_yticks(range(len(estimates)), estimates.index)
    axes.set_ylim(len(estimates) - 0.5, -0.5)


def _draw_coverage(axes: Axes, frame: pd.DataFrame, x: str, alpha: float) -> None:
    _draw_means(axes, frame, x, "coverage")
    axes.axhline(100 * (1 - alpha), color=REFERENCE_COLOUR, ls="--")
    axes.set_ylabel("Coverage (%)")


def _draw_means(
    axes: Axes, frame: pd.DataFrame, x: str, y: str, show_deviation: bool = True
) -> None:
    """Draw each method's mean over seeds, with half a standard deviation on each side."""
    for method, rows in frame[np.isfinite(frame[y])].groupby("method", sort=False):
        # seaborn's error bands call Python once for every point, which is many times slower.
        summary = rows.groupby(x)[y].agg(["mean", "std"])
        mean, margin, color = summary["mean"], summary["std"] / 2, get_colour(str(method))
        axes.plot(mean, color=color, linewidth=1.7)
        if show_deviation:
            axes.fill_between(
                mean.index, mean - margin, mean + margin, color=color, alpha=0.13, lw=0
            )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
