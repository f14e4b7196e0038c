"""`auto` on three tables with text, beside another checkout of evenband.

    git worktree add ../baseline 4c0f7fa
    EVENBAND_DATA=... OMP_NUM_THREADS=1 python benchmarks/text.py ../baseline

Each seed shuffles a table, fits on two thirds, and scores 90% intervals on the rest. It writes
docs/results/text.csv. With `--cost` in place of the checkout, it times a column of text.
"""

import io
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from evenband import IntervalRegressor

TABLES, SEEDS, ALPHA = ("chocolate", "ikea", "salaries"), range(5), 0.1
ROOT = Path(__file__).parents[1]


def make_documents(row_count: int, seed: int) -> tuple[list[str], np.ndarray]:
    """Return documents of 12 Zipf-distributed words, and the sums of their words' effects."""
    generator = np.random.default_rng(seed)
    letters = generator.choice([*"abcdefghijklmnopqrstuvwxyz"], (5000, 7))
    words = np.array(["".join(row) for row in letters], object)
    frequencies = 1 / np.arange(5, 5005)
    indices = generator.choice(5000, (row_count, 12), p=frequencies / frequencies.sum())
    return [*map(" ".join, words[indices])], generator.normal(size=5000)[indices].sum(axis=1)


def evaluate_tables(directory: Path, variant: str) -> pd.DataFrame:
    """Return the results of the imported evenband on the CSV files in `directory`."""
    results = []
    for name in TABLES:
        for seed in SEEDS:
            X = pd.read_csv(directory / f"{name}.csv").sample(frac=1, random_state=seed)
            if variant == "random_words":
                X["remarks"] = make_documents(len(X), seed)[0]
            y, cut, start = X.pop("y").to_numpy(), len(X) * 2 // 3, time.process_time()
            model = IntervalRegressor(alpha=ALPHA, random_state=seed).fit(X[:cut], y[:cut])
            seconds = time.process_time() - start
            lower, upper = model.predict_interval(X[cut:]).to_numpy().T
            misses = np.maximum(lower - y[cut:], y[cut:] - upper).clip(0)
            score = np.mean(upper - lower + 2 / ALPHA * misses)
            results.append([variant, name, seed, score, np.mean(misses == 0), seconds])
    columns = ["variant", "table", "seed", "interval_score", "coverage", "fit_cpu_seconds"]
    return pd.DataFrame(results, columns=columns)


def compare_checkouts(baseline: Path) -> None:
    from evenband.benchmark.datasets.registry import DATASETS
    from evenband.benchmark.datasets.sources import SourceFile

    with tempfile.TemporaryDirectory() as directory:
        for name in TABLES:
            source = DATASETS[name]
            table = SourceFile(source, source.fetch(ROOT / "data" / "01_raw")).load_table()
            table.frame.assign(y=table.y).to_csv(Path(directory, f"{name}.csv"), index=False)
        parts = []
        for variant, root in (("current", ROOT), ("baseline", baseline), ("random_words", ROOT)):
            command = [sys.executable, __file__, "--evaluate", directory, variant]
            environment = os.environ | {"PYTHONPATH": str(root / "src")}
            output = subprocess.check_output(command, env=environment, text=True)
            parts.append(pd.read_csv(io.StringIO(output)))
            print(parts[-1].groupby(["variant", "table"]).mean().drop(columns="seed"), flush=True)
    results = pd.concat(parts)
    results.to_csv(ROOT / "docs" / "results" / "text.csv", index=False, float_format="%.6g")
    scores = results.pivot_table("interval_score", "table", "variant")
    for first, second in (("current", "baseline"), ("random_words", "current")):
        ratios = scores[first] / scores[second]
        mean = np.exp(np.log(ratios).mean())
        print(f"{first} over {second}: {ratios.round(3).to_dict()}, geometric mean {mean:.3f}")


def measure_cost() -> None:
    from workloads import make_mixed_table

    from evenband.features.encoding import Encoder
    from evenband.features.schema import Schema

    X = make_mixed_table(5000, 1).drop(columns="when0")
    documents, effects = make_documents(len(X), 0)
    y, seconds = X.pop("y") + effects / 2, []
    IntervalRegressor().fit(X[:100], y[:100])
    for table in [X, X.assign(remarks=documents)] * 3:
        start = time.process_time()
        IntervalRegressor().fit(table, y)
        seconds.append(time.process_time() - start)
    without_text, with_text = np.median(np.reshape(seconds, (-1, 2)), axis=0)
    print(f"fit at 5,000 rows: {without_text:.2f} s without text, {with_text:.2f} s with it")

    documents, y = make_documents(500_000, 0)
    X, start = pd.DataFrame({"remarks": documents}), time.process_time()
    encoder, _ = Encoder.fit(*Schema.fit(X), y, None, 0)
    middle = time.process_time()
    encoder.encode(X[:100_000])
    print(
        f"encoder at 500,000 rows: fit {middle - start:.1f} s, "
        f"encode {10 * (time.process_time() - middle):.0f} µs a row, "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:,.0f} MB"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["--evaluate", directory, variant]:
            evaluate_tables(Path(directory), variant).to_csv(sys.stdout, index=False)
        case ["--cost"]:
            measure_cost()
        case [baseline]:
            compare_checkouts(Path(baseline).resolve())
        case _:
            sys.exit(__doc__)
