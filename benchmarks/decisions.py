"""Measures `auto`'s quantiles, probabilities, means, totals and attributions on test rows.

EVENBAND_DATA=DIRECTORY python benchmarks/decisions.py

The directory has decisions.zip, clear.zip and series.zip, which docs/decisions.md describes. Each
table and seed adds its figures to docs/results/decisions.csv, and is skipped if they are there
already. The page's table is then written from that file.
"""

import argparse
import os
import time
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from pages import DOCS, format_markdown_table, replace_tables
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor, load
from evenband.benchmark.datasets.registry import DATASETS

RESULTS, PAGE = DOCS / "results" / "decisions.csv", DOCS / "decisions.md"
# Each table's rows to fit, its new rows, and its seeds.
TABLES = {
    "medexp": (3500, 2074, 10),
    "ohlsson": (20_000, 20_000, 10),
    "randhie": (4000, 4000, 5),
    "powerplant": (3500, 6000, 30),
    "synthetic": (4000, 15_000, 5),
    "skewed": (4000, 15_000, 5),
    "reasons": (1000, 100, 1),
}
# Tables in time order, with the number of days, months or quarters in one total.
SERIES = {"victoria": 7, "bicimad": 7, "valencia": 7, "drugs": 3, "tourism": 2}
HISTORIES = (0.5, 0.6, 0.7, 0.8, 0.88)
SIZES = (10, 100, 1000)
TOTAL_ROWS = 6000


def read_archive_member(archive: str, member: str, **options: object) -> pd.DataFrame:
    with zipfile.ZipFile(Path(os.environ["EVENBAND_DATA"]) / archive) as files:
        return pd.read_csv(files.open(member), **options)


@cache
def load_table(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    if name in ("medexp", "ohlsson"):
        x = read_archive_member("decisions.zip", f"{name}.csv")
        return x, x.pop("med" if name == "medexp" else "skadkost").to_numpy(float)
    if name == "powerplant":
        y = read_archive_member("clear.zip", "data_powerplant/y.csv", header=None)[0].to_numpy()
        return read_archive_member("clear.zip", "data_powerplant/X.csv"), y
    if name == "reasons":
        rng = np.random.default_rng(0)
        x = pd.DataFrame(rng.uniform(-1, 1, (1100, 6)), columns=["level", "noise", *"abcd"])
        return x, (5 * x["level"] + np.exp(x["noise"]) * rng.normal(size=1100)).to_numpy()
    # The synthetic tables are large enough to resolve an error of one point.
    embedded = DATASETS[name].make(name, 100_000)
    return pd.DataFrame(embedded.x).add_prefix("x"), embedded.y


def measure_means(model, x, y, rng) -> dict[str, float]:
    suffices = y <= model.predict_quantiles(x, [0.95]).iloc[:, 0]
    return {
        "suffices": suffices.mean(),
        "sum of means": model.predict_mean(x).sum(),
        "sum": y.sum(),
    }


def measure_probabilities(model, x, y, rng) -> dict[str, float]:
    """Use as each row's threshold the target of its neighbour in the order of the true noise."""
    order = x["x1"].to_numpy().argsort()
    x, y = x.iloc[order], y[order]
    thresholds = np.roll(y, 1)
    stated = model.predict_exceedance(x, thresholds).to_numpy()
    bins = np.minimum(10 * stated, 9).astype(int)
    metrics = {}
    for i in range(10):
        metrics[f"rows {i}"] = (bins == i).sum()
        metrics[f"stated {i}"] = stated[bins == i].sum()
        metrics[f"observed {i}"] = (y > thresholds)[bins == i].sum()
    return metrics


def check_totals(model, x, y, labels) -> pd.Series:
    bounds, truth = model.predict_total(x, by=labels), np.bincount(labels, y)
    return (bounds["lower"] <= truth) & (truth <= bounds["upper"])


def measure_totals(model, x, y, rng) -> dict[str, float]:
    """No total holds a row twice. A small table is shuffled several times."""
    metrics = {}
    for size in SIZES:
        usable_rows = len(y) // size * size
        row_count = min(TOTAL_ROWS, 200 * size)
        rows = np.concatenate([rng.permutation(len(y))[:usable_rows] for _ in range(3)])[:row_count]
        hits = check_totals(model, x.iloc[rows], y[rows], np.arange(len(rows)) // size)
        metrics[f"totals of {size}"], metrics[f"covered of {size}"] = len(hits), hits.sum()
    return metrics


def time_call(function) -> float:
    """Return the minimum CPU time of three calls."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def measure_speed(model, x, y, rng) -> dict[str, float]:
    x, levels = x[:1000], np.arange(1, 20) / 20
    return {
        "interval": time_call(lambda: model.predict_interval(x)),
        "quantiles": time_call(lambda: model.predict_quantiles(x, levels)),
        "reasons": time_call(lambda: model.explain(x[:1])),
    }


def measure_attributions(model, x, y, rng) -> dict[str, float]:
    width = model.explain(x).abs().sum()
    prediction = model.explain(x, of="prediction").abs().sum()
    return {
        "noise in width": width["noise"] / width.sum(),
        "level in prediction": prediction["level"] / prediction.sum(),
    }


MEASUREMENTS = {
    "medexp": (measure_means, measure_totals, measure_speed),
    "ohlsson": (measure_means,),
    "randhie": (measure_means,),
    "powerplant": (measure_totals, measure_speed),
    "synthetic": (measure_probabilities,),
    "skewed": (measure_probabilities,),
    "reasons": (measure_attributions,),
}


def measure_forecast_totals(name: str, history: float) -> dict[str, float]:
    """Forecast four consecutive totals after the history, by a cheap method with no updates."""
    x = read_archive_member("series.zip", f"{name}.csv", parse_dates=["time"])
    y, day = x.pop("y").to_numpy(), pd.factorize(x["time"].dt.floor("D"), sort=True)[0]
    labels = (day - int(history * day.max())) // SERIES[name]
    train_rows, test_rows = labels < 0, (labels >= 0) & (labels < 4)
    model = IntervalRegressor("split", estimator=Ridge()).fit(x[train_rows], y[train_rows])
    hits = check_totals(model, x[test_rows], y[test_rows], labels[test_rows])
    return {"forecast totals": len(hits), "forecast totals covered": hits.sum()}


def measure_table(name: str, seed: int, models: Path | None) -> dict[str, float]:
    if name in SERIES:
        return measure_forecast_totals(name, HISTORIES[seed % len(HISTORIES)])
    (x, y), (train_count, test_count, _) = load_table(name), TABLES[name]
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    train_rows, test_rows = order[:train_count], order[train_count : train_count + test_count]
    directory = models and models / f"{name}-{seed}"
    if directory and directory.exists():
        model = load(directory)
    else:
        model = IntervalRegressor(random_state=seed).fit(x.iloc[train_rows], y[train_rows])
        if directory:
            model.save(directory)
    metrics = {}
    for measurement in MEASUREMENTS[name]:
        metrics |= measurement(model, x.iloc[test_rows], y[test_rows], rng)
    return metrics


def format_summary(results: pd.DataFrame) -> str:
    rows = []
    for name, part in results.groupby("table", sort=False):
        by_seed = part.pivot(index="seed", columns="measure", values="value")
        total, figures = by_seed.sum(), {}
        if "suffices" in total:
            figures["The 95% quantile suffices"] = f"{by_seed['suffices'].mean():.1%}"
            ratio = total["sum of means"] / total["sum"]
            figures["Sum of the means over the true sum"] = f"{ratio:.2f}"
        if "rows 0" in total:
            errors = [
                (total[f"stated {i}"] - total[f"observed {i}"]) / total[f"rows {i}"]
                for i in range(10)
            ]
            worst = f"{100 * np.abs(errors).max():.1f} points"
            figures["Stated against observed probabilities, worst of ten bins"] = worst
        if "totals of 10" in total:
            percentages = [
                f"{total[f'covered of {n}'] / total[f'totals of {n}']:.1%}" for n in SIZES
            ]
            figures["90% totals of 10, 100 and 1,000 rows cover"] = ", ".join(percentages)
        if "forecast totals" in total:
            count = f"{total['forecast totals covered']:.0f} of {total['forecast totals']:.0f}"
            figures["90% totals of forecasts cover"] = count
        if "interval" in total:
            ratio = total["quantiles"] / total["interval"]
            figures["Time for 19 quantiles over that for one interval"] = f"{ratio:.2f}"
            figures["Time for one row's attributions"] = (
                f"{1000 * by_seed['reasons'].mean():.0f} ms"
            )
        if "noise in width" in total:
            means = by_seed.mean()
            percentages = f"{means['noise in width']:.0%}, {means['level in prediction']:.0%}"
            figures["Share of the right column in the width, and in the prediction"] = percentages
        rows += [[metric, name, str(len(by_seed)), text] for metric, text in figures.items()]
    order = list(dict.fromkeys(row[0] for row in rows))
    rows.sort(key=lambda row: order.index(row[0]))
    return format_markdown_table(["Measure", "Table", "Seeds", "Result"], rows)


def rewrite_page(page: str) -> str:
    return replace_tables(page, {"decisions": format_summary(pd.read_csv(RESULTS))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", choices=[*TABLES, *SERIES], default=[*TABLES, *SERIES]
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="Overrides each table's seeds.")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--models", type=Path, help="A directory that caches the fitted models.")
    arguments = parser.parse_args()
    completed = set()
    if arguments.out.exists():
        completed = set(pd.read_csv(arguments.out).set_index(["table", "seed"]).index)
    for name in arguments.tables:
        for seed in arguments.seeds or range(TABLES[name][2] if name in TABLES else len(HISTORIES)):
            if (name, seed) not in completed:
                metrics = measure_table(name, seed, arguments.models)
                rows = {
                    "table": name,
                    "seed": seed,
                    "measure": [*metrics],
                    "value": [*metrics.values()],
                }
                header = not arguments.out.exists()
                text = pd.DataFrame(rows).to_csv(header=header, index=False, float_format="%.7g")
                with arguments.out.open("a", encoding="utf-8") as file:
                    file.write(text)
    print(format_summary(pd.read_csv(arguments.out)))
    if arguments.out == RESULTS:
        PAGE.write_text(rewrite_page(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
