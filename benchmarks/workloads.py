"""A synthetic table of any size, and the cost of a command."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from evenband.io.writers import write_table

BIN = Path(sys.executable).parent
ENVIRONMENT = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
ENVIRONMENT.pop("MLFLOW_TRACKING_URI", None)


def make_mixed_table(rows: int, block_count: int, seed: int = 0) -> pd.DataFrame:
    """Return blocks of ten columns: six numbers, a count, a boolean or date, two categories."""
    generator, columns = np.random.default_rng(seed), {}
    for block in range(block_count):
        for i in range(6):
            values = generator.normal(size=rows).round(4)
            columns[f"x{block}{i}"] = np.where(
                generator.random(rows) < 0.05 * (i == 5), np.nan, values
            )
        columns[f"count{block}"] = generator.poisson(3, rows)
        days = np.datetime64("2020-01-01") + generator.integers(1500, size=rows)
        columns[f"when{block}"] = (
            days.astype(str) if block % 2 == 0 else generator.random(rows) < 0.3
        )
        for name, levels in (("kind", 5), ("shop", 300)):
            labels = [f"{name} {i}" for i in range(levels)]
            columns[f"{name}{block}"] = pd.Categorical.from_codes(
                generator.integers(levels, size=rows), labels
            )
    frame = pd.DataFrame(columns)
    signal = frame["x00"] * frame["x01"] + np.sin(2 * frame["x02"]) + frame["kind0"].cat.codes
    noise = np.exp(0.5 * frame["x03"]) * generator.normal(size=rows)
    return frame.assign(y=(signal + noise).round(4))


def write_mixed_table(path: Path, rows: int, block_count: int, seed: int = 0) -> None:
    starts = range(0, rows, 100_000)
    write_table(
        (make_mixed_table(min(100_000, rows - s), block_count, seed + s) for s in starts), path
    )


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    output: str


def measure_resident_megabytes(process: psutil.Process) -> float:
    """Return the resident megabytes of a process and its children."""
    with suppress(psutil.Error):
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True))) / 1e6
    return 0.0


def run_command(command: str, directory: Path) -> Cost:
    """Run a command, and return its cost. Peak memory is sampled at 20 Hz."""
    with (directory / "log").open("w+") as log:
        start, peak = time.perf_counter(), 0.0
        process = subprocess.Popen(
            command.split(), cwd=directory, env=ENVIRONMENT, stdout=log, stderr=log
        )
        monitored_process = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, measure_resident_megabytes(monitored_process))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
    output = (directory / "log").read_text()
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{output}")
    return Cost(seconds, peak, output)
