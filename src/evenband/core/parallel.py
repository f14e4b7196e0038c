"""Thread parallelism, for functions that release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _get_cpu_count() -> int:
    # joblib is slow to import, and one block of rows needs no thread.
    from joblib import cpu_count

    return int(cpu_count())


def get_thread_count() -> int:
    """Return how many cores this process may use. Benchmark workers set `OMP_NUM_THREADS` to 1."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(limit), 1) if limit.isdigit() else _get_cpu_count()


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, in order, using every core."""
    if len(items) < 2 or get_thread_count() < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(function, items))


def split_into_blocks(row_count: int, block_size: int) -> list[slice]:
    """Return consecutive slices of `block_size` rows, or one empty slice if `row_count` is 0."""
    return [slice(start, start + block_size) for start in range(0, max(row_count, 1), block_size)]
