"""Quantile regression of scores on group indicators, with a test row whose score is infinite.

At the level τ, the dual linear program selects a mass 0 ≤ mᵢ ≤ wᵢ from each row. It minimises
Σ mᵢsᵢ, subject to each group's mass being τ times the group's weight, the test row's included. Only
the right-hand side depends on the test row, so the dual simplex method solves each test row in a
few pivots, from the optimal basis of the problem without one.

Rows with equal indicators form a cell. A cell's scores are sorted, so its state is one index: that
of its first row without full mass. A basis has one such row from each of `rank` cells.
"""

import numpy as np
from scipy.linalg import qr

from evenband.arrays import Bools, Floats, Ints
from evenband.core.compiling import kernel

_FEASIBILITY_TOLERANCE, _ZERO_TOLERANCE = 1e-8, 1e-9
# Reducing the test row's mass by this fraction selects the smallest of several optimal thresholds.
_TIE_BREAK = 1e-6
# Exceeds the relative rounding error of a sum of scores.
_MARGIN = 1e-13
# The stand-in for an infinite score, in units of the median absolute score.
_MAX_SCORE = 1e100


class GroupQuantileRegression:
    """The regression of weighted `scores`. Row i is in the groups `cell_codes[cells[i]]`."""

    def __init__(self, scores: Floats, weights: Floats, cell_codes: Ints, cells: Ints) -> None:
        group_count = int(cell_codes.max()) + 1
        sizes = np.abs(scores[np.isfinite(scores) & (scores != 0)])
        # Division by a power of two is exact.
        self._scale = 2.0 ** np.frexp(np.median(sizes))[1].clip(-1000, 1000) if len(sizes) else 1.0
        scores = (scores.astype(float) / self._scale).clip(-_MAX_SCORE, _MAX_SCORE)
        order = np.lexsort((scores, cells))
        scores, cells = scores[order], cells[order]
        firsts = np.flatnonzero(np.r_[True, (np.diff(scores) != 0) | (np.diff(cells) != 0)])
        self._scores, self._weights = scores[firsts], np.add.reduceat(weights[order], firsts)
        self._starts = cells[firsts].searchsorted(np.arange(len(cell_codes) + 1))

        design = _make_indicators(cell_codes, group_count)
        self._basis = _select_independent_columns(design.T)
        self._basis_design = design[self._basis]
        self._groups = _select_independent_columns(self._basis_design)
        # A redundant group maps to one extra coordinate, whose coefficient is always zero.
        self._coordinates = np.full(group_count, len(self._groups))
        self._coordinates[self._groups] = np.arange(len(self._groups))
        self._cell_coordinates = self._coordinates[cell_codes]
        self._inverse = np.zeros((len(self._groups), len(self._groups) + 1))
        self._inverse[:, :-1] = np.linalg.inv(self._basis_design[:, self._groups]).T
        self._inverse[np.abs(self._inverse) < _ZERO_TOLERANCE] = 0
        self._warm_starts: dict[float, tuple[Ints, Ints, Floats, Floats]] = {}

    def compute_thresholds(self, level: float, patterns: Ints, test_weights: Floats) -> Floats:
        """Return the fitted score of a test row in each of `patterns`, or infinity if unbounded."""
        if level not in self._warm_starts:
            self._warm_starts[level] = self._solve_without_test_row(level)
        thresholds = _solve_patterns(
            self._scores,
            self._weights,
            self._starts,
            self._cell_coordinates,
            *self._warm_starts[level],
            self._coordinates[patterns],
            level * (1 - _TIE_BREAK) * test_weights,
        )
        is_finite = thresholds < np.sqrt(_MAX_SCORE)
        # A sum of coefficients can be below every score, where a method may have no interval.
        return np.where(is_finite, thresholds.clip(self._scores.min()) * self._scale, np.inf)

    def is_identified(self, patterns: Ints) -> Bools:
        """Return whether each pattern's indicators are a linear combination of the cells'."""
        indicators = _make_indicators(patterns, len(self._coordinates))
        coefficients = indicators[:, self._groups] @ self._inverse[:, :-1].T
        return np.abs(coefficients @ self._basis_design - indicators).max(axis=1) < 1e-6

    def _solve_without_test_row(self, level: float) -> tuple[Ints, Ints, Floats, Floats]:
        """Return the optimal basis, the cells' indices, the inverse and the unassigned mass."""
        basis, inverse, sizes = self._basis.copy(), self._inverse.copy(), np.diff(self._starts)
        basic_rows = self._starts[basis] + (level * sizes[basis]).astype(np.intp)
        fitted = (self._scores[basic_rows] @ inverse)[self._cell_coordinates].sum(axis=1)
        fitted[basis] = self._scores[basic_rows]
        is_below = self._scores < fitted.repeat(sizes)
        indices = self._starts[:-1] + np.add.reduceat(is_below, self._starts[:-1], dtype=np.intp)
        cell_masses = np.add.reduceat(self._weights * (level - is_below), self._starts[:-1])
        remainder = np.zeros(inverse.shape[1])
        np.add.at(remainder, self._cell_coordinates, cell_masses[:, None])
        state = basis, indices, inverse, remainder
        _run_dual_simplex(self._scores, self._weights, self._starts, self._cell_coordinates, *state)
        return state


def _make_indicators(codes: Ints, group_count: int) -> Floats:
    indicators = np.zeros((len(codes), group_count))
    np.put_along_axis(indicators, codes, 1.0, axis=1)
    return indicators


def _select_independent_columns(matrix: Floats) -> Ints:
    triangle, order = qr(matrix, mode="r", pivoting=True)
    return order[: np.count_nonzero(np.abs(np.diag(triangle)) > 1e-7)].astype(np.intp)


@kernel
def _solve_patterns(
    scores: Floats,
    weights: Floats,
    starts: Ints,
    coordinates: Ints,
    warm_basis: Ints,
    warm_indices: Ints,
    warm_inverse: Floats,
    warm_remainder: Floats,
    patterns: Ints,
    test_masses: Floats,
) -> Floats:
    thresholds = np.empty(len(patterns))
    for i in range(len(patterns)):
        basis, indices = warm_basis.copy(), warm_indices.copy()
        inverse, remainder = warm_inverse.copy(), warm_remainder.copy()
        _add_mass(remainder, patterns, i, test_masses[i])
        thresholds[i] = np.inf
        if _run_dual_simplex(
            scores, weights, starts, coordinates, basis, indices, inverse, remainder
        ):
            thresholds[i] = 0.0
            for j in range(len(basis)):
                term = _sum_coordinates(inverse[j], patterns, i) * scores[indices[basis[j]]]
                thresholds[i] += term + _MARGIN * abs(term)
    return thresholds


@kernel
def _run_dual_simplex(
    scores: Floats,
    weights: Floats,
    starts: Ints,
    coordinates: Ints,
    basis: Ints,
    indices: Ints,
    inverse: Floats,
    remainder: Floats,
) -> bool:
    """Pivot in place until the basis is optimal. Return False if the program is infeasible.

    `remainder` is the mass that the basic rows must supply, so row j has `inverse[j] @ remainder`.
    """
    rank, cell_count = len(basis), len(indices)
    coefficients, rates = np.empty(rank + 1), np.empty(cell_count)
    steps, heap = np.empty(cell_count), np.empty(cell_count, np.intp)
    for iteration in range(1000 * (rank + 10)):
        leaving, violation, direction, max_priority = -1, 0.0, 0.0, 0.0
        coefficients[:] = 0.0
        for j in range(rank):
            row, mass = indices[basis[j]], 0.0
            for k in range(rank):
                mass += inverse[j, k] * remainder[k]
                coefficients[k] += inverse[j, k] * scores[row]
            excess = max(mass - weights[row], -mass)
            if excess > _FEASIBILITY_TOLERANCE:
                # Tied scores can make the greedy choice cycle, which a pseudorandom one ends.
                is_greedy = iteration < 20 * (rank + 10)
                priority = excess if is_greedy else 2.0 + np.sin(1.0 * iteration * (iteration + j))
                if priority > max_priority:
                    leaving, violation, max_priority = j, excess, priority
                    direction = 1.0 if mass > 0 else -1.0
        if leaving < 0:
            return True
        if direction > 0:
            cell = basis[leaving]
            _add_mass(remainder, coordinates, cell, -weights[indices[cell]])
            indices[cell] += 1

        # The ratio test: a heap has each cell's step to its next score.
        heap_size, column = 0, inverse[leaving]
        for cell in range(cell_count):
            rates[cell] = rate = direction * _sum_coordinates(column, coordinates, cell)
            row = indices[cell] - (rate < 0)
            if rate != 0 and starts[cell] <= row < starts[cell + 1]:
                residual = scores[row]
                for k in range(coordinates.shape[1]):
                    residual -= coefficients[coordinates[cell, k]]
                steps[cell] = residual / rate
                heap[heap_size] = cell
                heap_size += 1
        for position in range(heap_size // 2 - 1, -1, -1):
            _sift_down(heap, heap_size, steps, position)

        # Rows flip between no mass and full mass, until one can absorb the rest of the violation.
        while True:
            if heap_size == 0:
                return False
            cell = heap[0]
            rate = rates[cell]
            row = indices[cell] - (rate < 0)
            violation -= abs(rate) * weights[row]
            if rate < 0:
                _add_mass(remainder, coordinates, cell, weights[row])
                indices[cell] -= 1
            if violation <= _FEASIBILITY_TOLERANCE:
                break
            if rate > 0:
                _add_mass(remainder, coordinates, cell, -weights[row])
                indices[cell] += 1
            next_row = indices[cell] - (rate < 0)
            if starts[cell] <= next_row < starts[cell + 1]:
                steps[cell] += (scores[next_row] - scores[row]) / rate
            else:
                heap_size -= 1
                heap[0] = heap[heap_size]
            _sift_down(heap, heap_size, steps, 0)

        basis[leaving] = cell
        for k in range(rank):
            column[k] /= direction * rate
        for j in range(rank):
            factor = _sum_coordinates(inverse[j], coordinates, cell)
            if j != leaving and factor != 0:
                for k in range(rank):
                    value = inverse[j, k] - factor * column[k]
                    inverse[j, k] = value if abs(value) > _ZERO_TOLERANCE else 0.0
    return False


@kernel
def _sum_coordinates(vector: Floats, coordinates: Ints, index: int) -> float:
    """Return the dot product of `vector` and the indicators of `coordinates[index]`.

    A result within rounding error of an integer is that integer.
    """
    total = 0.0
    for k in range(coordinates.shape[1]):
        total += vector[coordinates[index, k]]
    nearest = np.rint(total)
    return total if abs(total - nearest) > _ZERO_TOLERANCE else nearest


@kernel
def _add_mass(remainder: Floats, coordinates: Ints, index: int, mass: float) -> None:
    for k in range(coordinates.shape[1]):
        remainder[coordinates[index, k]] += mass


@kernel
def _sift_down(heap: Ints, size: int, keys: Floats, position: int) -> None:
    while 2 * position + 1 < size:
        child = 2 * position + 1
        if child + 1 < size and keys[heap[child + 1]] < keys[heap[child]]:
            child += 1
        if keys[heap[position]] <= keys[heap[child]]:
            return
        heap[position], heap[child] = heap[child], heap[position]
        position = child
