"""Times `auto`'s fit and its prediction of a batch.

    python benchmarks/auto_speed.py [ROWS...] [--against OTHER_CHECKOUT]

Each case runs in a new process, after a small fit that loads the libraries and the kernels. It
prints wall time, CPU time and peak memory, as medians of three alternating repeats. From a million
rows there is one repeat.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from pages import format_markdown_table

FEATURES, NEW_ROWS = 20, 10_000


def make_table(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample Friedman #1, with a step, heteroscedastic noise and 13 irrelevant features."""
    generator = np.random.default_rng(seed)
    x = generator.random((rows, FEATURES))
    smooth = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    noise = (0.5 + 2 * x[:, 6]) * generator.normal(size=rows)
    return x, smooth + 5 * x[:, 4] + 3 * (x[:, 5] > 0.7) + noise


def read_clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def measure_auto(rows: int) -> list[float]:
    """Return wall and CPU time for fit and for predict, peak megabytes and the interval score."""
    from evenband import IntervalRegressor
    from evenband.evaluation.metrics import compute_interval_score

    (x, y), (x_new, y_new) = make_table(rows, 0), make_table(NEW_ROWS, 1)
    IntervalRegressor().fit(x[:60], y[:60]).predict_interval(x[:60])
    start = read_clocks()
    model = IntervalRegressor().fit(x, y)
    fitted = read_clocks()
    lower, upper = model.predict_interval(x_new).to_numpy().T
    predict = 1e6 * (read_clocks() - fitted) / NEW_ROWS
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [
        *(fitted - start),
        *predict,
        megabytes,
        compute_interval_score(lower, upper, y_new, 0.1).mean(),
    ]


def measure_checkout(checkout: Path, rows: int) -> list[float]:
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, __file__, "--measure", str(rows)]
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", type=int, default=[1000, 10_000, 100_000])
    parser.add_argument("--against", type=Path, help="Add the ratio to this checkout in brackets.")
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure_auto(options.measure)))
        return
    checkouts, lines = [Path(__file__).parents[1], *filter(None, [options.against])], []
    for rows in options.rows:
        repeats = range(3 if rows < 1_000_000 else 1)
        medians = np.median([[measure_checkout(c, rows) for c in checkouts] for _ in repeats], 0)
        cells = [
            f"{value:,.{1 if value > 10 else 2}f}"
            + "".join(f" ({value / b:.2f})" for b in baseline)
            for value, *baseline in medians.T
        ]
        lines.append([f"{rows:,}", *cells])
    header = ["Fit, s", "Fit, CPU s", "Predict, µs a row", "Predict, CPU µs", "Peak MB", "Score"]
    print(format_markdown_table(["Rows", *header], lines))


if __name__ == "__main__":
    main()
