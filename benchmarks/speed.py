"""Times the trainer beside a plain PyTorch loop, and CHR's calibration and prediction.

    python benchmarks/speed.py

It needs facebook_1, blog_data and bio (see docs/datasets.md), and an otherwise idle machine.
"""

import multiprocessing
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import plain_loop
import torch
from threadpoolctl import threadpool_limits

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import SourceFile
from evenband.benchmark.datasets.splits import Split, SplitSettings, build_replicas, split_table
from evenband.benchmark.datasets.table import Table
from evenband.core import progress
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Fit, Setup
from evenband.training.settings import TrainingSettings

EPOCHS, REPEATS = 20, 5
CASES = [
    *(("facebook_1", method, 30) for method in ("q_ctr", "aq_ctr", "chr")),
    *(("facebook_1", "q_ctr", seeds) for seeds in (5, 1)),
    ("blog_data", "q_ctr", 30),
]


@cache
def load_splits(dataset: str, seeds: int) -> tuple[Table, list[Split]]:
    source = DATASETS[dataset]
    table = SourceFile(source, source.fetch(Path("data/01_raw"))).load_table()
    return table, [split_table(table, s, SplitSettings(centre_target=False)) for s in range(seeds)]


def fit_method(dataset: str, method: str, seeds: int, epochs: int = EPOCHS) -> Fit:
    setup = Setup(training=TrainingSettings(max_epochs=epochs, patience=None, refit=False))
    return METHODS[method].fit(build_replicas(*load_splits(dataset, seeds)), setup)


def train_stacked(dataset: str, method: str, seeds: int, epochs: int = EPOCHS) -> int:
    return fit_method(dataset, method, seeds, epochs).history.steps.sum()


def prepare_plain_loop(dataset: str, method: str) -> Callable[[], int]:
    data = build_replicas(*load_splits(dataset, 1))
    x, y = (torch.tensor(values, dtype=torch.float32) for values in (data.features(0), data.y[0]))
    return partial(plain_loop.train, x, y, EPOCHS, method)


def time_per_step(function: Callable[[], int], clock: Callable[[], float]) -> float:
    """Return microseconds per step. `function` returns its number of steps."""
    start = clock()
    count = function()
    return 1e6 * (clock() - start) / count


def time_alternately(
    *functions: Callable[[], int], clock: Callable[[], float] = time.process_time
) -> list[float]:
    """Return each function's median `time_per_step`, after a warm-up call.

    Calls alternate, so that a change in the machine's load affects all of them.
    """
    repeats = [
        [time_per_step(function, clock) for function in functions] for _ in range(REPEATS + 1)
    ]
    return list(np.median(repeats[1:], axis=0))


def compare_trainers() -> None:
    print("\nProcess time in µs per model and step on one core, with set-up and validation:\n")
    print("| Dataset | Method | Seeds | Plain loop | evenband | Ratio |\n|---|---|--:|--:|--:|--:|")
    for dataset, method, seeds in CASES:
        slow, fast = time_alternately(
            prepare_plain_loop(dataset, method), partial(train_stacked, dataset, method, seeds)
        )
        print(f"| {dataset} | {method} | {seeds} | {slow:.0f} | {fast:.1f} | {slow / fast:.1f} |")


def measure_second_core() -> None:
    """Print the steps per second from two worker processes, over those of one."""
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:

        def run_nodes(*seeds: int) -> int:
            return sum(
                pool.starmap(
                    train_stacked, [("facebook_1", "q_ctr", n) for n in seeds], chunksize=1
                )
            )

        layouts = [partial(run_nodes, *seeds) for seeds in ([30], [30, 30], [15, 15])]
        alone, both, halved = time_alternately(*layouts, clock=time.perf_counter)
    print(f"\nSecond core, with a 30-seed node on each, as in a run: {alone / both:.2f}")
    print(f"Second core, if one node's 30 seeds were halved: {alone / halved:.2f}")


def measure_late_epochs(epochs: int = 600) -> None:
    timestamps: list[float] = []
    with progress.use_listener(lambda _: timestamps.append(time.perf_counter())):
        fit_method("facebook_1", "q_ctr", 10, epochs)
    first, last = (median(part) for part in (np.diff(timestamps)[:50], np.diff(timestamps)[-50:]))
    print(f"Time for an epoch at the end of {epochs}, over that at the start: {last / first:.2f}")


def measure_chr() -> None:
    print("\nCHR on one core, in ms a row, with the network's outputs:\n")
    for dataset in ("facebook_1", "bio"):
        (predictor,), (table, (split,)) = (
            fit_method(dataset, "chr", 1).predictors,
            load_splits(dataset, 1),
        )
        x = split.scaling.transform_features(table.x[split.calibration])
        y = split.scaling.transform_target(table.y[split.calibration])
        predictor.calibrate(x[:50], y[:50]).interval(x[:50], 0.1)
        start = time.perf_counter()
        model = predictor.calibrate(x, y)
        middle = time.perf_counter()
        model.interval(x, 0.1)
        calibrate, predict = 1e3 * np.diff([start, middle, time.perf_counter()]) / len(y)
        print(f"{dataset}: calibration {calibrate:.3f}, prediction {predict:.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        print(f"torch {torch.__version__}, using {torch.backends.cpu.get_cpu_capability()}")
        compare_trainers()
        measure_second_core()
        measure_late_epochs()
        measure_chr()
