"""The latency of `auto` beside MAPIE's CQR on LightGBM, in milliseconds of processor time.

    OMP_NUM_THREADS=1 python benchmarks/predict_speed.py

evenband gets the raw DataFrame, and MAPIE a numeric array. Each figure is the median of alternating
repeats on different rows. A first batch is that of a newly loaded model, in a process that has
already predicted. The second table times new processes, and `explain` on 3,000 columns.
"""

import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from mapie.regression import ConformalizedQuantileRegressor
from pages import format_markdown_table
from workloads import BIN

from evenband import IntervalRegressor, load

# The training rows, the columns of numbers, and the columns of labels.
SHAPES = ((3300, 16, 2), (2000, 36, 10), (1100, 39, 40))
BATCH_SIZE, BATCH_COUNT, SINGLE_ROW_COUNT = 1000, 5, 41


def make_table(row_count: int, number_count: int, label_count: int) -> tuple[pd.DataFrame, Any]:
    """Return skewed numbers with some missing values, and labels of which some are rare."""
    generator = np.random.default_rng(0)
    numbers = generator.gamma(4, size=(row_count, number_count))
    y = numbers[:, 0] * numbers[:, 1] / 4 + numbers[:, 2] * generator.normal(size=row_count) / 2
    numbers[:, -3:][generator.random((row_count, 3)) < [0.002, 0.01, 0.2]] = np.nan
    frame = pd.DataFrame(numbers).add_prefix("number")
    for i in range(label_count):
        codes = generator.geometric(generator.uniform(0.2, 0.8), row_count)
        frame[f"label{i}"] = [f"L{code}" for code in codes]
        y += np.sin(codes * (i + 1)) * 3 / (i + 1)
    return frame, y


def measure_call(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    function(*arguments)
    return 1e3 * (time.process_time() - start)


def measure_process(*command: Any) -> float:
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1e3 * (end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime)


def measure_shape(row_count: int, number_count: int, label_count: int, path: Path) -> list[str]:
    frame, y = make_table(row_count + BATCH_SIZE * BATCH_COUNT, number_count, label_count)
    x = frame.apply(lambda cells: cells.factorize()[0] if cells.dtype == "str" else cells)
    x, cut = x.to_numpy(float), row_count * 3 // 4
    peer = ConformalizedQuantileRegressor(LGBMRegressor(objective="quantile", verbose=-1), 0.9)
    peer.fit(x[:cut], y[:cut]).conformalize(x[cut:row_count], y[cut:row_count])
    fitted = IntervalRegressor().fit(frame[:row_count], y[:row_count])
    save_time = measure_call(fitted.save, path / "model")
    frame[row_count:][:400].to_csv(path / "rows.csv", index=False)

    def compare(model: IntervalRegressor, size: int, count: int) -> Any:
        slices = [slice(row_count + i * size, row_count + (i + 1) * size) for i in range(count)]
        pairs = [((model, frame[rows]), (peer, x[rows])) for rows in slices]
        return np.array(
            [[measure_call(each.predict_interval, rows) for each, rows in pair] for pair in pairs]
        )

    model = load(path / "model")
    first_time = compare(model, BATCH_SIZE, BATCH_COUNT)[0, 0]
    batch = np.median(compare(model, BATCH_SIZE, BATCH_COUNT), axis=0)
    row = np.median(compare(model, 1, SINGLE_ROW_COUNT), axis=0)
    figures = [*row, row[0] / row[1], *batch, batch[0] / batch[1], first_time / batch[0]]
    shape = f"{row_count:,} × {frame.shape[1]}"
    return [shape, *(f"{value:.3g}" for value in figures), f"{save_time:,.0f}"]


def measure_start_up(path: Path) -> list[list[str]]:
    command = [BIN / "evenband", "predict", path / "model", path / "rows.csv"]
    imports = [sys.executable, "-c", "import numpy, pandas, pyarrow"]
    times = np.median(
        [[measure_process(*each) for each in (command, imports)] for _ in range(3)], 0
    )
    names = ["`evenband predict` on 400 rows of 79 columns", "Importing NumPy, pandas and pyarrow"]
    return [[name, f"{value:,.0f}"] for name, value in zip(names, times, strict=True)]


def measure_explain() -> list[str]:
    frame, y = make_table(201, 3000, 0)
    model = IntervalRegressor().fit(frame[:200], y[:200])
    return [
        "`explain`, one row of 3,000 columns",
        f"{measure_call(model.explain, frame[200:]):,.0f}",
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header = ["Table", "One row", "MAPIE's", "Ratio", "1,000 rows", "MAPIE's", "Ratio"]
    with tempfile.TemporaryDirectory() as directory:
        lines = [measure_shape(*shape, Path(directory)) for shape in SHAPES]
        print(format_markdown_table([*header, "First batch over later", "`save`"], lines), "\n")
        lines = [*measure_start_up(Path(directory)), measure_explain()]
        print(format_markdown_table(["Call", "ms"], lines))
