"""The maximum table size for each command. `predict` has no limit."""

from dataclasses import dataclass

from evenband.errors import EvenbandError


@dataclass(frozen=True)
class SizeLimit:
    command: str
    rows: int
    columns: int
    cells: int

    def check_shape(self, rows: int, columns: int) -> None:
        """Raise an error if a table of this shape exceeds the limit."""
        sizes = {"columns": columns, "rows": rows, "cells": rows * columns}
        for dimension, size in sizes.items():
            if size > (maximum := getattr(self, dimension)):
                raise EvenbandError(
                    f"{self.command} takes at most {maximum:,} {dimension}; this table has at "
                    f"least {size:,}. Use a random sample of the rows, or fewer columns."
                )


FIT_LIMIT = SizeLimit("fit", 10_000_000, 5_000, 250_000_000)
AUDIT_LIMIT = SizeLimit("audit", 10_000_000, 5_000, 250_000_000)
COMPARE_LIMIT = SizeLimit("compare", 1_000_000, 2_000, 25_000_000)
FORECAST_LIMIT = SizeLimit("forecast", 10_000_000, 100_000, 250_000_000)
