"""Times a forecast of many daily series of 200 periods, each size in a new process.

python benchmarks/large_panels.py
"""

import resource
import subprocess
import sys
from time import process_time

import numpy as np
import pandas as pd
from pages import DOCS, format_markdown_table, replace_tables

from evenband import IntervalRegressor

SERIES_COUNTS, PERIOD_COUNT, HORIZON = (1000, 10_000), 200, 8


def make_table(series_count):
    rng, days = np.random.default_rng(0), pd.date_range("2024", periods=PERIOD_COUNT + HORIZON)
    levels = rng.normal(3, 1.5, series_count) + rng.normal(
        0, 0.02, (len(days), series_count)
    ).cumsum(0)
    rates = np.exp(levels) * (1 + 0.3 * (days.day_of_week >= 5))[:, None]
    items = np.tile([f"item {index}" for index in range(series_count)], len(days))
    return pd.DataFrame({"day": days.repeat(series_count), "item": items}), rng.poisson(
        rates
    ).ravel()


def time_call(function, *arguments):
    start = process_time()
    return function(*arguments), process_time() - start


def measure(series_count):
    """Return the cells of one row of the table."""
    # The first fit imports and compiles.
    IntervalRegressor().fit(*make_table(3))
    (X, y), end = make_table(series_count), series_count * PERIOD_COUNT
    model, fit_seconds = time_call(IntervalRegressor().fit, X[:end], y[:end])
    bounds, predict_seconds = time_call(model.predict_interval, X[end:])
    total_seconds = time_call(model.predict_total, X[end:], "item")[1]
    update_seconds = time_call(model.update, X[end:][:series_count], y[end:][:series_count])[1]
    coverage = np.mean((bounds["lower"] <= y[end:]) & (y[end:] <= bounds["upper"]))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    seconds = fit_seconds, predict_seconds, total_seconds, update_seconds
    return [
        f"{series_count:,}",
        *(f"{s:.1f} s" for s in seconds),
        f"{gigabytes:.1f} GB",
        f"{coverage:.1%}",
    ]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*measure(int(sys.argv[1])), sep="\t")
        sys.exit()
    commands = [[sys.executable, __file__, str(count)] for count in SERIES_COUNTS]
    rows = [subprocess.check_output(command, text=True).strip().split("\t") for command in commands]
    header = ["Series", "`fit`", "8 periods", "Their totals", "`update`", "Peak memory", "Coverage"]
    print(table := format_markdown_table(header, rows))
    page = DOCS / "forecast-method.md"
    page.write_text(replace_tables(page.read_text("utf-8"), {"large panels": table}), "utf-8")
