"""Compare the methods across panels, as ratios to a reference method."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

# In order of preference. Without any of them, the reference is the first method.
_REFERENCES = ("chronos_2", "seasonal_naive")
PANEL_TITLES = (
    "Interval score",
    "On the worst panel",
    "Pinball loss",
    "Coverage",
    "Lowest coverage",
    "CPU time",
)


@dataclass(frozen=True)
class PanelComparison:
    """Each metric's mean over the seeds, with a row for each panel and (metric, method) columns."""

    means: pd.DataFrame
    reference: str

    def compute_ratios(self, metric: str) -> pd.DataFrame:
        """Return the metric over the reference's, with shape (panels, methods)."""
        values = self.means.xs(metric, axis=1)
        return pd.DataFrame(values).div(values[self.reference], axis=0)

    def format_table(self) -> dict[str, list[str]]:
        """Return each method's cells under `PANEL_TITLES`, best interval score first."""
        scores, coverage = self.compute_ratios("interval_score"), self.means["coverage"]
        seconds = self.means["cpu_seconds"].sum()
        mean_scores = compute_geometric_means(scores).sort_values(kind="stable")
        pinball = compute_geometric_means(self.compute_ratios("pinball"))
        return {
            method: [
                f"{mean_scores[method]:.2f}",
                f"{scores[method].max():.2f}",
                "–" if np.isnan(pinball[method]) else f"{pinball[method]:.2f}",
                f"{coverage[method].mean():.1f}%",
                f"{coverage[method].min():.1f}%",
                f"{seconds[method]:,.1f} s",
            ]
            for method in mean_scores.index
        }


def compute_geometric_means(ratios: pd.DataFrame) -> "pd.Series[float]":
    """Return each column's geometric mean, which is NaN if any value is missing."""
    return ratios.prod(skipna=False) ** (1 / len(ratios))


def compare_on_panels(results: pd.DataFrame) -> PanelComparison | None:
    """Compare the methods that have results on every panel. Return None if there are none."""
    if results.empty:
        return None
    metrics = ["interval_score", "pinball", "coverage", "cpu_seconds"]
    dataset_counts = results.groupby("method")["dataset"].transform("nunique")
    results = results[dataset_counts == results["dataset"].nunique()]
    if results.empty:
        return None
    methods = list(results["method"].unique())
    means = results.groupby(["dataset", "method"], sort=False)[metrics].mean()
    reference = next(name for name in (*_REFERENCES, *methods) if name in methods)
    return PanelComparison(
        pd.DataFrame(means.unstack()).loc[results["dataset"].unique()], reference
    )
