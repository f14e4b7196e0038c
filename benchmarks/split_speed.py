"""`split` beside MAPIE and crepes, around the same fitted model.

    python benchmarks/split_speed.py

The model is linear, so that the libraries' own time shows. Each figure is the median of
alternating repeats, in milliseconds. A prediction is the first one after calibrating.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from crepes import WrapRegressor
from mapie.regression import SplitConformalRegressor
from pages import format_markdown_table
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor

Predict = Callable[[Any], Any]


def calibrate_evenband(model: Ridge, x: Any, y: Any) -> Predict:
    return (
        IntervalRegressor("split", estimator=FrozenEstimator(model))
        .calibrate(x, y)
        .predict_interval
    )


def calibrate_mapie(model: Ridge, x: Any, y: Any) -> Predict:
    return SplitConformalRegressor(model, 0.9, prefit=True).conformalize(x, y).predict_interval


def calibrate_crepes(model: Ridge, x: Any, y: Any) -> Predict:
    (wrapped := WrapRegressor(model)).calibrate(x, y)
    return lambda rows: wrapped.predict_int(rows, confidence=0.9)


def measure_libraries(rows: int, repeats: int, convert: Callable[[Any], Any]) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    x, new = (generator.normal(size=(rows, 20)) for _ in range(2))
    y = x.sum(axis=1) + generator.normal(size=rows)
    x, new = convert(x), convert(new)
    model = Ridge().fit(x[:500], y[:500])
    times = {each: [] for each in (calibrate_evenband, calibrate_mapie, calibrate_crepes)}
    for _ in range(repeats):
        for library, timings in times.items():
            start = time.perf_counter()
            predict = library(model, x, y)
            middle = time.perf_counter()
            predict(new)
            timings.append(1e3 * np.diff([start, middle, time.perf_counter()]))
    return {
        library.__name__.removeprefix("calibrate_"): np.median(timings, axis=0)
        for library, timings in times.items()
    }


if __name__ == "__main__":
    # MAPIE hands the model an array, whatever it is given.
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    converters = {"array": np.asarray, "DataFrame": lambda x: pd.DataFrame(x).add_prefix("x")}
    lines = []
    for rows, repeats in ((1000, 501), (1_000_000, 15)):
        for name, convert in converters.items():
            timings = measure_libraries(rows, repeats, convert)
            for i, step in enumerate(("calibrate", "predict")):
                evenband_time, *peer_times = (each[i] for each in timings.values())
                cells = [
                    *(f"{t:.3g}" for t in (evenband_time, *peer_times)),
                    f"{min(peer_times) / evenband_time:.2f}",
                ]
                lines.append([f"{rows:,}, {name}, {step}", *cells])
    print(
        format_markdown_table(["Rows, input, step", *timings, "Faster peer over evenband"], lines)
    )
