"""Rewrites the tables of docs/reproduction.md from the files in docs/results.

python benchmarks/reproduction_tables.py
"""

import numpy as np
import pandas as pd
from pages import DOCS, format_markdown_table, replace_tables

from evenband.evaluation.comparison import compare_differences

PAGE = DOCS / "reproduction.md"
METHODS = ["cqr_romano", "cqr", "wm_ctr", "chr", "q_ctr", "aq_ctr"]
TEST_SHARE = 0.2
PAIRS = [
    ("q_ctr", "cqr_romano"),
    ("q_ctr", "cqr"),
    ("cqr", "cqr_romano"),
    ("q_ctr", "chr"),
    ("aq_ctr", "q_ctr"),
    ("wm_ctr", "q_ctr"),
]


def format_published_comparison(
    measured: pd.DataFrame, published: pd.DataFrame, metric: str
) -> str:
    reference = published[published["metric"] == metric].set_index(["dataset", "method"])
    digits, rows = 2 if metric == "mad" else 1, []
    for dataset, part in measured.groupby("dataset", sort=False):
        cells = [
            f"{dataset} ({part['seed'].nunique()})",
            f"{part[f'{metric}_floor'].mean():.{digits}f}",
        ]
        for method in METHODS:
            values = part.loc[part["method"] == method, metric]
            cell = f"{values.mean():.{digits}f} ± {values.std():.{digits}f}"
            if (dataset, method) in reference.index:
                mean, sd = reference.loc[(dataset, method), ["mean", "sd"]]
                marker = " †" if abs(values.mean() - mean) > sd else ""
                cell += f"{marker}<br>*{mean:.{digits}f} ± {sd:.{digits}f}*"
            cells.append(cell)
        rows.append(cells)
    return format_markdown_table(["Dataset (seeds)", "Floor", *METHODS], rows)


def format_agreement(measured: pd.DataFrame, published: pd.DataFrame) -> str:
    rows = []
    for metric, reference in published.set_index(["dataset", "method"]).groupby("metric"):
        means = measured.groupby(["dataset", "method"])[metric].mean()
        distance = ((means - reference["mean"]) / reference["sd"]).dropna().abs()
        counts = [f"{(distance <= limit).sum()} of {len(distance)}" for limit in (1, 2)]
        furthest = f"{distance.max():.2f} ({', '.join(distance.idxmax())})"
        rows.append([f"`{metric}`", *counts, furthest])
    return format_markdown_table(["Metric", "Within one", "Within two", "Furthest"], rows)


def format_differences(measured: pd.DataFrame, metric: str) -> str:
    """Format `mad` as a difference in points, and any other metric as a ratio."""
    ratio, rows = metric != "mad", []
    for dataset, part in measured.groupby("dataset", sort=False):
        values = part.pivot_table(metric, "seed", "method")
        values = np.log(values) if ratio else values
        comparisons = compare_differences(
            {f"{a} {b}": values[a] - values[b] for a, b in PAIRS}, TEST_SHARE
        )
        cells = [dataset]
        for mean, margin, is_significant in comparisons.itertuples(index=False):
            cell = f"{np.exp(mean):.2f}" if ratio else f"{mean:+.2f} ± {margin:.2f}"
            cells.append(f"**{cell}**" if is_significant else cell)
        rows.append(cells)
    return format_markdown_table(
        ["Dataset", *(f"{a} {'/' if ratio else '−'} {b}" for a, b in PAIRS)], rows
    )


def format_doicr() -> str:
    results = pd.read_csv(DOCS / "results" / "doicr.csv")
    columns = ["coverage", "width", "interval_score", "mad"]
    rows = [
        [
            dataset,
            f"{np.isfinite(part['interval_score']).sum()} of {len(part)}",
            *(f"{mean:.2f}" for mean in part[columns].mean()),
        ]
        for dataset, part in results.groupby("dataset", sort=False)
    ]
    return format_markdown_table(["Dataset", "Seeds with finite intervals", *columns], rows)


def rewrite_page(page: str) -> str:
    measured, published = (
        pd.read_csv(DOCS / "results" / f"{n}.csv") for n in ("thesis", "published")
    )
    tables = {
        "agreement": format_agreement(measured, published),
        "doicr": format_doicr(),
        **{
            metric: format_published_comparison(measured, published, metric)
            for metric in ("mad", "worst_bin")
        },
        **{
            f"{m} differences": format_differences(measured, m)
            for m in ("mad", "interval_score", "width")
        },
    }
    return replace_tables(page, tables)


if __name__ == "__main__":
    PAGE.write_text(rewrite_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
