"""Decision trees as plain arrays, so that a saved model needs no tree library to predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import kernel

Tree = tuple[Ints, Floats, Ints, Ints]
"""For each node: its feature, its threshold, and its left and right child. The root comes first.

A leaf's children are negative, and its threshold is its value.
"""

# Rows that traverse a tree together, for instruction-level parallelism.
_INTERLEAVED_ROWS = 16
# The block size of `_sum_binned_trees`, and the row count up to which traversal is faster.
_BLOCK_SIZE, _MAX_TRAVERSAL_ROWS = 1024, 16
# Blocks are padded to a multiple of this, so that the vectorised loops have no scalar remainder.
_SIMD_ROWS = 128


@dataclass(frozen=True)
class TreeEnsemble:
    """A row goes to `links[node, 1]` if its feature `links[node, 0]` is at most `values[node]`.

    Otherwise it goes to `links[node, 2]`. A leaf links to itself.
    """

    roots: Ints
    links: Ints
    values: Floats

    def __post_init__(self) -> None:
        # The kernels do no bounds checking, and these arrays may come from a file.
        node_indices, children = np.arange(len(self.values))[:, None], self.links[:, 1:]
        is_valid = (children > node_indices).all(axis=1) | (children == node_indices).all(axis=1)
        nodes = np.r_[self.roots, children.ravel()]
        if not (is_valid.all() and self.links.shape[1] == 3 and self.links.min() >= 0):
            raise ValueError("links must have 3 non-negative columns, with children after parents")
        if nodes.min() < 0 or nodes.max() >= len(self.values):
            raise ValueError(f"roots and links must be node indices below {len(self.values)}")

    @classmethod
    def join(cls, trees: Sequence[Tree]) -> Self:
        sizes = [len(tree[0]) for tree in trees]
        roots = np.r_[0, np.cumsum(sizes)[:-1]]
        feature, values, left, right = (
            np.concatenate(arrays) for arrays in zip(*trees, strict=True)
        )
        children = np.column_stack([left, right]) + roots.repeat(sizes)[:, None]
        children[left < 0] = np.flatnonzero(left < 0)[:, None]
        return cls(roots, np.column_stack([feature.clip(0), children]).astype(np.int32), values)

    def predict_per_tree(self, x: Floats) -> Floats:
        """Return every tree's prediction, with shape (trees, rows)."""
        return _traverse_trees(
            self.roots, self.links, self.values, self._validate_features(x), len(self.roots)
        )

    def predict_sum(self, x: Floats) -> Floats:
        """Return the sum of the trees' predictions. The two kernels agree bit for bit."""
        x = self._validate_features(x)
        if len(x) <= _MAX_TRAVERSAL_ROWS or self._binned_thresholds is None:
            return _traverse_trees(self.roots, self.links, self.values, x, 1)[0]
        return _sum_binned_trees(self.roots, self.links, self.values, *self._binned_thresholds, x)

    def _validate_features(self, x: Floats) -> Floats:
        if x.shape[1] < self._feature_count:
            raise ValueError(
                f"x must have at least {self._feature_count} columns; got {x.shape[1]}"
            )
        return np.ascontiguousarray(x)

    @cached_property
    def _feature_count(self) -> int:
        return int(self.links[:, 0].max()) + 1

    @cached_property
    def _binned_thresholds(self) -> tuple[Floats, Ints] | None:
        """Each feature's sorted thresholds and a table of the nodes, or None if uint8 overflows.

        A node's row has its threshold's bin, then its own and its children's indices in its tree.
        Computing those in the kernel makes LLVM vectorise over 64-bit lanes.
        """
        ends = np.append(self.roots[1:], len(self.values))
        sizes = ends - self.roots
        if self.roots[0] or sizes.min() < 1 or sizes.max() > 256:
            return None
        if (self.links[:, 1:].max(axis=1) >= ends.repeat(sizes)).any():
            return None
        thresholds = np.full((self._feature_count, 256), np.inf)
        bins = np.zeros(len(self.values), np.uint8)
        splits = np.flatnonzero(self.links[:, 1] != np.arange(len(self.values)))
        features = self.links[splits, 0]
        for feature in np.unique(features):
            nodes = splits[features == feature]
            distinct_thresholds, bin_indices = np.unique(self.values[nodes], return_inverse=True)
            if len(distinct_thresholds) > 255:
                return None
            thresholds[feature, : len(distinct_thresholds)] = distinct_thresholds
            bins[nodes] = bin_indices
        node_indices = np.column_stack([np.arange(len(bins)), self.links[:, 1:]])
        local_indices = node_indices - self.roots.repeat(sizes)[:, None]
        return thresholds, np.column_stack([bins, local_indices]).astype(np.uint8)


@kernel
def _sum_binned_trees(
    roots: Ints, links: Ints, values: Floats, thresholds: Floats, node_table: Ints, x: Floats
) -> Floats:
    """Sum small trees by passing a block of rows through every node, with SIMD instructions."""
    # Indices are unsigned, and the loops create no views, whose reference counts are slow.
    result, width = np.zeros(len(x)), min(-(-len(x) // _SIMD_ROWS) * _SIMD_ROWS, _BLOCK_SIZE)
    current_nodes = np.empty(width, np.uint8)
    binned = np.zeros((len(thresholds), width), np.uint8)
    for start in range(0, len(x), width):
        count = min(width, len(x) - start)
        for feature in range(len(thresholds)):
            for i in range(count if thresholds[feature, 0] < np.inf else 0):
                value, bin_index = x[np.uint64(start + i), feature], 0
                for step in (128, 64, 32, 16, 8, 4, 2, 1):
                    is_above = thresholds[feature, np.uint64(bin_index + step - 1)] < value
                    bin_index += step * is_above
                binned[feature, i] = bin_index
        for tree in range(len(roots)):
            root = roots[tree]
            for i in range(width):
                current_nodes[i] = 0
            for node in range(root, roots[tree + 1] if tree + 1 < len(roots) else len(values)):
                if links[node, 1] == node:
                    continue
                column, threshold_bin = np.uint64(links[node, 0]), node_table[node, 0]
                local_node, left, right = (
                    node_table[node, 1],
                    node_table[node, 2],
                    node_table[node, 3],
                )
                for i in range(width):
                    # Children follow their parent. A conditional store would not vectorise.
                    child = right if binned[column, i] > threshold_bin else left
                    is_current = current_nodes[i] == local_node
                    current_nodes[i] = max(current_nodes[i], child if is_current else np.uint8(0))
            for i in range(count):
                result[np.uint64(start + i)] += values[np.uint64(root + current_nodes[i])]
    return result


@kernel
def _traverse_trees(
    roots: Ints, links: Ints, values: Floats, x: Floats, output_count: int
) -> Floats:
    """Return the sums in which tree t adds its prediction to row t % `output_count`."""
    result, current_nodes = np.zeros((output_count, len(x))), np.empty(_INTERLEAVED_ROWS, np.uint32)
    for start in range(0, len(x), 1024):
        for tree in range(len(roots)):
            for first in range(start, min(start + 1024, len(x)), _INTERLEAVED_ROWS):
                count = min(_INTERLEAVED_ROWS, len(x) - first)
                current_nodes[:] = roots[tree]
                is_moving = True
                while is_moving:
                    is_moving = False
                    for i in range(count):
                        node = current_nodes[i]
                        value = x[np.uint32(first + i), np.uint32(links[node, 0])]
                        current_nodes[i] = links[node, np.uint32(1 + (value > values[node]))]
                        is_moving |= current_nodes[i] != node
                for i in range(count):
                    result[tree % output_count, first + i] += values[current_nodes[i]]
    return result
