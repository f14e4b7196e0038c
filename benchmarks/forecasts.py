"""What a forecast costs, and whether its upper bound suffices in bike's rush hours.

It writes the table in docs/forecast-method.md.

OMP_NUM_THREADS=1 python benchmarks/forecasts.py
"""

from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from pages import DOCS, format_markdown_table, replace_tables

from evenband import IntervalRegressor
from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import SourceFile

RUSH_HOURS = (7, 8, 9, 17, 18, 19)


def time_call(function, *arguments):
    start = process_time()
    return function(*arguments), process_time() - start


if __name__ == "__main__":
    source = DATASETS["bike_hourly"]
    table = SourceFile(source, source.fetch(Path("data/01_raw"))).load_table()
    X, y = table.frame, pd.Series(table.y, table.frame.index)
    is_history = X["time"] < "2012-07-01"

    # The first fit imports and compiles.
    IntervalRegressor().fit(X[:2000:4], y[:2000:4])
    _, baseline_seconds = time_call(IntervalRegressor(time=False).fit, X[is_history], y[is_history])
    model, forecast_seconds = time_call(IntervalRegressor().fit, X[is_history], y[is_history])

    bounds, predict_seconds, update_seconds = [], [], []
    for _, day in X[~is_history].groupby(X["time"].dt.date):
        intervals, seconds = time_call(model.predict_interval, day)
        bounds.append(intervals)
        predict_seconds.append(seconds)
        update_seconds.append(time_call(model.update, day, y[day.index])[1])
    bounds = pd.concat(bounds)
    rush_indices = X.index[~is_history & (X["workingday"] == 1) & X["hr"].isin(RUSH_HOURS)]
    is_sufficient = y[rush_indices] <= bounds["upper"][rush_indices]

    lines = [
        ["`fit` with `time=False`", f"{baseline_seconds:.1f} s"],
        ["`fit`", f"{forecast_seconds:.1f} s, or {forecast_seconds / baseline_seconds:.2f} times"],
        ["`predict_interval` for a day, median", f"{1000 * np.median(predict_seconds):.1f} ms"],
        ["`update` with a day, median", f"{1000 * np.median(update_seconds):.1f} ms"],
        ["Coverage", f"{y[~is_history].between(bounds['lower'], bounds['upper']).mean():.1%}"],
        [
            "Working days' rush hours in which `upper` sufficed",
            f"{is_sufficient.mean():.1%} of {len(rush_indices)}",
        ],
    ]
    print(figures := format_markdown_table(["Figure", "Value"], lines))
    page = DOCS / "forecast-method.md"
    page.write_text(replace_tables(page.read_text("utf-8"), {"forecasts": figures}), "utf-8")
