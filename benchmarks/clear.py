"""Measures methods on CLEAR's tables and test rows, and writes docs/results/clear.csv.

    python benchmarks/clear.py auto auto_cv5
    python benchmarks/clear.py realmlp catboost quantile_forest

Each method gets the other 80% of the rows, and divides them as it would for a user. Rows that the
file already has are kept, so an interrupted run resumes. Pass --fresh to measure them again.
"""

import argparse
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed
from pages import DOCS

from evenband import IntervalRegressor
from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import SourceFile
from evenband.benchmark.datasets.splits import split_as_in_clear
from evenband.benchmark.quantile_peers import LEARNERS, fit_bounds, fit_quantiles
from evenband.evaluation.metrics import (
    QUANTILE_LEVELS,
    compute_hits,
    compute_interval_score,
    score_quantiles,
)

RESULTS = DOCS / "results" / "clear.csv"
ALPHA, SEEDS = 0.05, range(5)
SMALL_DATASETS = ["energy_efficiency", "concrete", "insurance", "airfoil"]
PEER_DATASETS = [*SMALL_DATASETS, "parkinsons", "powerplant"]
ALL_DATASETS = [*PEER_DATASETS, "naval_propulsion", "ailerons"]
TABLES = {"auto": ALL_DATASETS, "auto_cv5": SMALL_DATASETS} | dict.fromkeys(LEARNERS, PEER_DATASETS)
KEY = ["dataset", "method", "seed"]


def measure_method(dataset: str, method: str, seed: int) -> dict[str, object]:
    source = DATASETS[dataset]
    table = SourceFile(source, source.fetch(Path("data/01_raw"))).load_table()
    fit_indices, test_indices = split_as_in_clear(len(table.y), seed)
    x, y = table.x, table.y
    if method in LEARNERS:
        _, learner = LEARNERS[method]
        size = round(0.75 * len(fit_indices))
        train, holdout = ((x[rows], y[rows]) for rows in (fit_indices[:size], fit_indices[size:]))
        bounds = fit_bounds(learner, train, holdout, ALPHA, seed)(x[test_indices])
        quantiles = fit_quantiles(learner, (x[fit_indices], y[fit_indices]), seed)(x[test_indices])
    else:
        model = IntervalRegressor(
            alpha=ALPHA, cv=5 if method == "auto_cv5" else None, random_state=seed
        )
        bounds = (
            model.fit(x[fit_indices], y[fit_indices]).predict_interval(x[test_indices]).to_numpy()
        )
        quantiles = model.predict_quantiles(x[test_indices], QUANTILE_LEVELS).to_numpy()
    return {"dataset": dataset, "method": method, "seed": seed} | compute_scores(
        bounds, quantiles, y[test_indices]
    )


def compute_scores(bounds, quantiles, y) -> dict[str, float]:
    (lower, upper), (pinball, error) = bounds.T, score_quantiles(quantiles, y)
    return {
        "interval_score": compute_interval_score(lower, upper, y, ALPHA).mean(),
        "coverage": 100 * compute_hits(lower, upper, y).mean(),
        "width": (upper - lower).mean(),
        "pinball": pinball,
        "quantile_error": 100 * error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("methods", nargs="+", choices=list(TABLES))
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--workers", type=int, default=-1)
    options = parser.parse_args()
    results = pd.read_csv(RESULTS)
    if options.fresh:
        results = results[~results["method"].isin(options.methods)]
    completed = set(results[KEY].itertuples(index=False))
    requested = [(name, m, seed) for m in options.methods for seed in SEEDS for name in TABLES[m]]
    tasks = (delayed(measure_method)(*key) for key in requested if key not in completed)
    for row in Parallel(options.workers, return_as="generator_unordered")(tasks):
        print(*row.values(), flush=True)
        results = pd.concat([results, pd.DataFrame([row])]).sort_values(KEY)
        results.to_csv(RESULTS, index=False, float_format="%.6g")


if __name__ == "__main__":
    main()
