"""`evenband fit`, `predict` and `audit` on CSV files of 50 mixed columns.

python benchmarks/large_tables.py [ROWS...]
"""

import sys
import tempfile
from pathlib import Path

from pages import format_markdown_table
from workloads import run_command, write_mixed_table

COMMANDS = {
    "fit": "evenband fit table.csv --target y --out model",
    "predict": "evenband predict model new.csv --out out.csv",
    "predict, Parquet": "evenband predict model new.parquet --out out.parquet",
    "audit": "evenband audit out.csv --target y",
}

if __name__ == "__main__":
    lines = []
    for rows in map(int, sys.argv[1:] or (10_000, 100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            for name, seed in (("table.csv", 0), ("new.csv", 1), ("new.parquet", 1)):
                write_mixed_table(Path(temporary_directory, name), rows, 5, seed)
            costs = [
                run_command(command, Path(temporary_directory)) for command in COMMANDS.values()
            ]
        lines.append([f"{rows:,}", *(f"{c.seconds:.1f} s, {c.megabytes:,.0f} MB" for c in costs)])
        print(*lines[-1], file=sys.stderr)
    print(format_markdown_table(["Rows", *COMMANDS], lines))
