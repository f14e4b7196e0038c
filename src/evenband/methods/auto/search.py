"""Exact nearest-neighbour search. A query's result does not depend on its batch."""

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import kernel

_BLOCK_SIZE = 128
_EMPTY_KEY = int(np.float32(np.inf).view(np.int32)) << 32


def project(x: Floats, matrix: Floats) -> Floats:
    """Return x @ matrix in float32, in a fixed summation order. BLAS's depends on the row count."""
    result = np.zeros((len(x), matrix.shape[1]))
    _multiply(np.ascontiguousarray(x), matrix, result)
    return result.astype(np.float32)


@kernel
def _multiply(x: Floats, matrix: Floats, result: Floats) -> None:
    for i in range(len(x)):
        for j in range(min(x.shape[1], len(matrix))):
            for k in range(matrix.shape[1]):
                result[i, k] += x[i, j] * matrix[j, k]


def order_by_kd_tree(points: Floats) -> Ints:
    """Return the order of a k-d tree over points (dimensions, points), for compact blocks."""

    def split(indices: Ints) -> Ints:
        if len(indices) <= _BLOCK_SIZE:
            return indices
        subset = points[:, indices]
        half = _BLOCK_SIZE << ((len(indices) - 1) // _BLOCK_SIZE).bit_length() - 1
        indices = indices[np.argsort(subset[subset.var(axis=1).argmax()], kind="stable")]
        return np.append(split(indices[:half]), split(indices[half:]))

    return split(np.arange(points.shape[1]))


def compute_bounding_boxes(points: Floats) -> Floats:
    """Return each block's minimum and maximum coordinates, with shape (2, dimensions, blocks)."""
    starts = np.arange(0, points.shape[1], _BLOCK_SIZE)
    return np.stack(
        [reduce.reduceat(points, starts, axis=1) for reduce in (np.minimum, np.maximum)]
    )


def find_nearest(
    points: Floats, boxes: Floats, groups: Ints, queries: Floats, query_groups: Ints, k: int
) -> tuple[Floats, Ints]:
    """Return the squared distances and indices of each query's k nearest points, in order.

    `points` has shape (dimensions, points), with a multiple of four dimensions. Query i excludes
    the points of group `query_groups[i]`. Ties go to the lower index. If fewer than k points
    remain, the missing distances are infinite.
    """
    # A key has the squared distance's bits above the index, so keys sort by both in that order.
    best_keys = np.full((len(queries), k), _EMPTY_KEY)
    squared_distances = np.empty(_BLOCK_SIZE, np.float32)
    _search(
        points,
        boxes,
        groups,
        queries,
        query_groups,
        best_keys,
        squared_distances,
        squared_distances.view(np.int32),
    )
    return (best_keys >> 32).astype(np.int32).view(np.float32), best_keys & 0xFFFFFFFF


@kernel
def _search(
    points: Floats,
    boxes: Floats,
    groups: Ints,
    queries: Floats,
    query_groups: Ints,
    best_keys: Ints,
    squared_distances: Floats,
    bits: Ints,
) -> None:
    """Fill `best_keys` with each query's k smallest keys. `bits` views `squared_distances`."""
    k, zero = best_keys.shape[1], np.float32(0)
    displaced, box_distances = np.empty(k, np.int64), np.empty(boxes.shape[2], np.float32)
    for query_index in range(len(queries)):
        query, keys, kth_distance = queries[query_index], best_keys[query_index], np.float32(np.inf)
        box_distances[:] = 0
        for j in range(len(points)):
            low, high, value = boxes[0, j], boxes[1, j], query[j]
            for block in range(len(box_distances)):
                offset = max(low[block] - value, value - high[block], zero)
                box_distances[block] += offset * offset
        closest_block = int(box_distances.argmin())
        # In a k-d tree's order, this visits a block's sibling first, then its cousins.
        for visit in range(2 * len(box_distances)):
            block = closest_block ^ visit
            if block >= len(box_distances) or 0.999 * box_distances[block] > kth_distance:
                continue
            start = block * _BLOCK_SIZE
            size = min(_BLOCK_SIZE, points.shape[1] - start)
            _compute_block_distances(points, start, size, query, squared_distances)
            candidate_count = 0
            for i in range(size):
                candidate_count += squared_distances[i] <= kth_distance
            for i in range(size if candidate_count else 0):
                key = np.int64(bits[i]) << 32 | start + i
                if key < keys[k - 1] and groups[start + i] != query_groups[query_index]:
                    # A branch-free insertion, which vectorises.
                    for j in range(k):
                        displaced[j] = max(keys[j], key)
                    keys[0] = min(keys[0], key)
                    for j in range(k - 1):
                        keys[j + 1] = min(keys[j + 1], displaced[j])
            bits[0] = keys[k - 1] >> 32
            kth_distance = squared_distances[0]


@kernel
def _compute_block_distances(
    points: Floats, start: int, size: int, query: Floats, squared_distances: Floats
) -> None:
    """Fill `squared_distances` with the squared distances from the query to one block of points."""
    squared_distances[:] = 0
    for j in range(0, len(points) - 3, 4):
        a, b = points[j, start:], points[j + 1, start:]
        c, d = points[j + 2, start:], points[j + 3, start:]
        qa, qb, qc, qd = query[j], query[j + 1], query[j + 2], query[j + 3]
        for i in range(size):
            da, db, dc, dd = a[i] - qa, b[i] - qb, c[i] - qc, d[i] - qd
            squared_distances[i] += (da * da + db * db) + (dc * dc + dd * dd)
