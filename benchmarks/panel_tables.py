"""Write the README's table and figure for forecasts, and the table by panel, from panels.csv.

kedro run --env=panels
cp data/08_reporting/results.csv docs/results/panels.csv
python benchmarks/panel_tables.py
"""

import pandas as pd
from pages import DOCS, format_markdown_table, replace_tables

from evenband.benchmark.report.figures import plot_panel_comparison
from evenband.benchmark.report.panels import PANEL_TITLES, compare_on_panels

ALPHA = 0.1
LABELS = {
    "auto": "evenband",
    "auto_pretrained": "evenband with `pretrained=True`",
    "chronos_2": "Chronos-2",
    "seasonal_naive": "Seasonal naive",
}


def build_tables(comparison):
    """Return the summary with a row for each method, and the scores with a row for each panel."""
    summary = [[LABELS[method], *cells] for method, cells in comparison.format_table().items()]
    scores, coverage = comparison.means["interval_score"], comparison.means["coverage"]
    by_panel = [
        [f"`{panel}`", *(f"{row[m]:.2f} ({coverage[m][panel]:.0f}%)" for m in LABELS)]
        for panel, row in scores.iterrows()
    ]
    return {
        "panels": format_markdown_table([f"Over {len(scores)} panels", *PANEL_TITLES], summary),
        "panel scores": format_markdown_table(["Panel", *LABELS.values()], by_panel),
    }


if __name__ == "__main__":
    comparison = compare_on_panels(pd.read_csv(DOCS / "results" / "panels.csv"))
    (DOCS / "results" / "panels.png").write_bytes(plot_panel_comparison(comparison, ALPHA).wide)
    tables = build_tables(comparison)
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        text = page.read_text("utf-8")
        if (updated := replace_tables(text, tables)) != text:
            page.write_text(updated, "utf-8")
    print(*tables.values(), sep="\n\n")
