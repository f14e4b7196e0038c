"""Print the CPU time and peak memory of reading a million rows, as `fit` reads them.

python benchmarks/reading.py DIRECTORY
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from evenband.features.reading import LabelledFile
from evenband.io.limits import FIT_LIMIT

ROWS = 1_000_000


def write_files(directory: Path) -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{i}": rng.normal(size=ROWS).round(6) for i in range(4)})
    frame["rooms"] = rng.integers(1, 7, ROWS)
    frame["area"] = pd.Series(rng.uniform(40, 200, ROWS).round(1)).mask(rng.random(ROWS) < 0.05)
    frame["town"] = rng.choice(["York", "Köln", "Le Mans, Sarthe"], ROWS)
    frame["garden"] = rng.random(ROWS) < 0.5
    frame["sold"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 1500, ROWS), "D")
    frame["price"] = rng.uniform(1e5, 9e5, ROWS).round(2)
    frame.to_csv(directory / "plain.csv", index=False)
    german = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "cp1252"}
    frame.to_csv(directory / "german.csv", index=False, **german)
    frame.to_parquet(directory / "typed.parquet")


def measure_read(path: Path) -> None:
    start = time.process_time()
    rows = len(LabelledFile(path=path, target="price").read(FIT_LIMIT).y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{path.name}: {rows:,} rows, {time.process_time() - start:.1f} s, {peak:,.0f} MB")


if __name__ == "__main__":
    input_path = Path(sys.argv[1])
    if input_path.is_file():
        measure_read(input_path)
    elif sys.argv[2:] == ["--write"]:
        write_files(input_path)
    else:
        input_path.mkdir(parents=True, exist_ok=True)
        # Each step has its own process, so that the peak is that of one read.
        subprocess.run([sys.executable, __file__, input_path, "--write"], check=True)
        for path in sorted(input_path.iterdir()):
            subprocess.run([sys.executable, __file__, path], check=True)
