"""Worst-slab coverage. Cauchois, Gupta and Duchi 2021."""

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.core.compiling import kernel
from evenband.core.randomness import create_generator


def compute_worst_slab(
    x: Floats, hits: Bools, seed: int, direction_count: int = 1000, min_fraction: float = 0.1
) -> float:
    """Return the coverage of the worst slab a ≤ v·x ≤ b that holds `min_fraction` of the rows.

    The slab is found on a quarter of the rows and measured on the rest, so that searching does not
    bias the estimate. It is NaN if none of the rest fall in the slab.
    """
    generator = create_generator(seed, "slabs")
    search_indices, test_indices = np.split(generator.permutation(len(x)), [len(x) // 4])
    vectors = generator.standard_normal((direction_count, x.shape[1]))
    # Rounding keeps repeated rows tied, whichever part of a matrix product they fall in.
    projections = (vectors @ x[search_indices].T).round(9)
    min_rows = max(int(np.ceil(min_fraction * len(search_indices))), 1)
    direction, low, high = find_worst_window(
        projections, projections.argsort(), hits[search_indices], min_rows
    )
    projected = (x[test_indices] @ vectors[direction]).round(9)
    is_inside = (low <= projected) & (projected <= high)
    return float(hits[test_indices][is_inside].mean()) if is_inside.any() else np.nan


@kernel
def find_worst_window(
    projections: Floats, order: Ints, hits: Bools, min_rows: int
) -> tuple[int, float, float]:
    """Return the direction and limits of the least covered window of at least `min_rows` rows.

    A window's coverage is below c if its sum of (hit − c) is negative. One pass finds the minimum
    sum, and c is set to that window's coverage until no sum is negative (Dinkelbach's method).
    """
    n = len(hits)
    coverage, result = 2.0, (0, -np.inf, np.inf)
    cumulative_hits, is_boundary = np.zeros(n + 1), np.ones(n + 1, np.bool_)
    for direction in range(len(projections)):
        projected = projections[direction][order[direction]]
        for i in range(n):
            cumulative_hits[i + 1] = cumulative_hits[i] + hits[order[direction, i]]
            # A slab cannot separate rows with equal projections.
            is_boundary[i] = i == 0 or projected[i] > projected[i - 1]
        while True:
            min_sum, first, last, peak, peak_index = -1e-9, 0, 0, -np.inf, 0
            for end in range(min_rows, n + 1):
                start = end - min_rows
                if is_boundary[start] and cumulative_hits[start] - coverage * start > peak:
                    peak, peak_index = cumulative_hits[start] - coverage * start, start
                if is_boundary[end] and cumulative_hits[end] - coverage * end - peak < min_sum:
                    min_sum, first, last = (
                        cumulative_hits[end] - coverage * end - peak,
                        peak_index,
                        end,
                    )
            if last == 0:
                break
            coverage = (cumulative_hits[last] - cumulative_hits[first]) / (last - first)
            result = direction, projected[first], projected[last - 1]
    return result
