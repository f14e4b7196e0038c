"""Rewrites the README's and the docs' tables and figure of `auto`, from docs/results.

python benchmarks/peer_tables.py
"""

import numpy as np
import pandas as pd
from pages import DOCS, format_markdown_table, replace_tables

from evenband.benchmark.scoring import with_unevenness
from evenband.reporting.style import REFERENCE_COLOUR, create_figure, get_colour, to_png

PAGES = [DOCS.parent / "README.md", DOCS / "results.md"]
THESIS_DATASETS = ["concrete", "community", "star", "bike", "bio", "blog_data", "facebook_1"]
LARGE_DATASETS = THESIS_DATASETS[3:]
PEERS = ["mapie_cqr", "crepes_mondrian"]
METHODS = ["auto", "q_ctr", "mapie_cqr", "mapie_cqr_tuned", "crepes_mondrian"]
STRONG_PEERS = ["realmlp", "catboost", "quantile_forest"]
ONLINE_PEERS = ["aci", "tracked_cqr", "lagged_aci"]

Means = dict[str, pd.DataFrame]


def load_means(name: str) -> Means:
    """Return each metric's means by dataset and method, over the seeds that `auto` was run on."""
    results = pd.read_csv(DOCS / "results" / f"{name}.csv")
    results = results[results["seed"].isin(results["seed"][results["method"] == "auto"])]
    if "mad" in results:
        results = with_unevenness(results)
    metrics = results.columns.drop(["dataset", "method", "seed"])
    return {m: results.pivot_table(m, "dataset", "method", sort=False) for m in metrics}


def compute_ratios(scores: pd.DataFrame, baselines: list[str], method: str = "auto") -> pd.Series:
    """Return the method's score over the best baseline's, on each dataset that both have."""
    return (scores[method] / scores[baselines].min(axis=1)).dropna()


def compute_geometric_mean(ratios: pd.Series) -> float:
    return np.exp(np.log(ratios).mean())


def format_table(columns: dict[str, tuple[pd.Series, str]], summary: bool = True) -> str:
    """Return a table by dataset. Each column has a format, and "ratio" takes a geometric mean."""
    cells = {}
    for title, (values, number_format) in columns.items():
        if summary and number_format != "score":
            mean = compute_geometric_mean(values) if number_format == "ratio" else values.mean()
            values = pd.concat([values, pd.Series({"**Mean**": mean})])
        spec = {"ratio": ".2f", "score": "#,.4g"}.get(number_format, number_format)
        cells[title] = values.dropna().map(lambda value, spec=spec: _format_number(value, spec))
    frame = pd.concat(cells, axis=1).fillna("")
    return format_markdown_table(["Dataset", *frame.columns], map(list, frame.itertuples()))


def _format_number(value: float, spec: str) -> str:
    return f"{value:,.0f}" if value >= 1000 else format(value, spec)


def format_headline(clear: Means, peers: Means, series: Means) -> str:
    thesis = {name: frame.reindex(THESIS_DATASETS) for name, frame in peers.items()}
    comparisons = [
        ("The best of three online methods, in time order", series, ONLINE_PEERS, 90),
        ("CLEAR, as published", clear, ["clear"], 95),
        ("RealMLP", clear, ["realmlp"], 95),
        ("CatBoost", clear, ["catboost"], 95),
        ("The better of MAPIE and crepes", thesis, PEERS, 90),
    ]
    rows = []
    for baseline_name, means, baselines, target in comparisons:
        ratios = compute_ratios(means["interval_score"], baselines)
        coverage = means["coverage"]["auto"][ratios.index].mean()
        figures = f"{compute_geometric_mean(ratios):.2f}", f"{ratios.max():.2f}"
        rows.append([baseline_name, str(len(ratios)), *figures, f"{coverage:.1f}% for {target}%"])
    header = ["Against", "Tables", "Interval score over theirs", "On the worst table", "Coverage"]
    return format_markdown_table(header, rows)


def format_series_tables(series: Means) -> dict[str, str]:
    score, ahead = series["interval_score"], series["ahead_score"]
    walking = {
        "`auto`": (score["auto"], "score"),
        **{f"`{name}`": (score[name], "score") for name in ONLINE_PEERS},
        "Over the best": (compute_ratios(score, ONLINE_PEERS), "ratio"),
        "Coverage": (series["coverage"]["auto"], ".1f"),
        "Worst eighth": (series["worst_eighth"]["auto"], ".1f"),
    }
    no_actuals = {
        "Coverage": (series["ahead_coverage"]["auto"], ".1f"),
        "Interval score": (ahead["auto"], "score"),
        "Coverage with `time=False`": (series["ahead_coverage"]["auto_no_time"], ".1f"),
        "Score over that with `time=False`": (compute_ratios(ahead, ["auto_no_time"]), "ratio"),
        "Over the best peer's": (compute_ratios(ahead, ONLINE_PEERS), "ratio"),
    }
    return {"walking": format_table(walking), "ahead": format_table(no_actuals)}


def format_clear_tables(clear: Means) -> dict[str, str]:
    score, pinball = clear["interval_score"], clear["pinball"].dropna(subset=STRONG_PEERS)
    intervals = {
        "Interval score": (score["auto"], "score"),
        "Coverage": (clear["coverage"]["auto"], ".1f"),
        **{
            f"Over `{name}`": (compute_ratios(score, [name]), "ratio")
            for name in ["clear", *STRONG_PEERS]
        },
        "`cv=5` over the default": (compute_ratios(score, ["auto"], "auto_cv5"), "ratio"),
        "Its coverage": (clear["coverage"]["auto_cv5"].dropna(), ".1f"),
    }
    errors = clear["quantile_error"].loc[pinball.index]
    distributions = {
        **{f"`{name}`": (pinball[name], "score") for name in ["auto", *STRONG_PEERS]},
        "Over the best": (compute_ratios(pinball, STRONG_PEERS), "ratio"),
        "With `cv=5`": (compute_ratios(pinball, STRONG_PEERS, "auto_cv5"), "ratio"),
        "Error of levels": (errors["auto"], ".1f"),
        "The best peer's": (errors[STRONG_PEERS].min(axis=1), ".1f"),
    }
    return {"clear": format_table(intervals), "pinball": format_table(distributions)}


def format_thesis_tables(peers: Means) -> dict[str, str]:
    score = peers["interval_score"]
    scores = {f"`{name}`": (score[name], ".3f") for name in METHODS}
    scores["Over the better peer"] = (compute_ratios(score, PEERS), ".2f")
    evenness = {
        name: peers[name].loc[LARGE_DATASETS].mean() for name in ("unevenness", "ert", "under_ert")
    }
    evenness |= {f"true_mad` on `{name}": row for name, row in peers["true_mad"].iterrows()}
    evenness["coverage"] = peers["coverage"].loc[LARGE_DATASETS].mean()
    rows = [[f"`{name}`", *row[METHODS].map("{:.2f}".format)] for name, row in evenness.items()]
    return {
        "interval_score": format_table(scores, summary=False),
        "evenness": format_markdown_table(["Measure", *(f"`{name}`" for name in METHODS)], rows),
    }


def draw_figure(clear: Means, peers: Means, series: Means) -> bytes:
    def divide_by_auto(means: Means, baselines: list[str]) -> pd.DataFrame:
        scores = means["interval_score"]
        return scores[["auto", *baselines]].div(scores["auto"], axis=0)

    relative = "Interval score over auto's"
    panels = [
        ("In time order", relative, divide_by_auto(series, ONLINE_PEERS)),
        ("Shuffled", relative, divide_by_auto(clear, ["clear", "realmlp", "catboost"])),
        (
            "Evenness",
            "Points of coverage beyond chance",
            peers["unevenness"].loc[THESIS_DATASETS, ["auto", *PEERS]],
        ),
    ]
    with create_figure(12, 4.4) as figure:
        for axes, (title, label, values) in zip(figure.subplots(1, 3), panels, strict=True):
            for method, marker in zip(values, "oXsD", strict=False):
                size, layer = (110, 3) if method == "auto" else (50, 2)
                marker_colour = REFERENCE_COLOUR if method == "clear" else get_colour(method)
                style = {"c": marker_colour, "marker": marker, "zorder": layer, "label": method}
                axes.scatter(values[method], values.index, size, **style)
            axes.set(title=f"{title} (lower is better)", xlabel=label)
            if label == relative and values.max(axis=None) > 3:
                axes.set_xscale("log")
                axes.set_xticks(ticks := [1, 1.5, 2, 3, 4], map(str, ticks))
            axes.set_ylim(len(values) - 0.5, -0.5)
            axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.2), ncols=2, frameon=False)
        return to_png(figure)


def rewrite_page(page: str) -> str:
    clear, peers, series = map(load_means, ("clear", "peers", "series"))
    tables = format_series_tables(series) | format_clear_tables(clear) | format_thesis_tables(peers)
    return replace_tables(page, tables | {"headline": format_headline(clear, peers, series)})


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewrite_page(path.read_text(encoding="utf-8")), encoding="utf-8")
    image = draw_figure(*map(load_means, ("clear", "peers", "series")))
    (DOCS / "results" / "peers.png").write_bytes(image)
