"""Conformal Histogram Regression's nested sets. Sesia and Romano 2021.

A row's quantiles become a histogram. Its set at level t is a window of bins that has a mass
of t/1000: the shortest one at the target level, and from there the shortest that stays nested.
A window is (first bin, last bin, whether the set is empty).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from evenband.arrays import Floats
from evenband.conformal.families import Bounds, Outputs
from evenband.core.compiling import kernel

LEVELS = 1000
_EXTRA_MASS = 1e-6

Window = tuple[int, int, bool]


@dataclass(frozen=True)
class Histogram:
    """Outputs are evenly spaced quantiles, then one uniform variate that randomises the sets.

    The grid spans [`low`, `high`], the range of the training targets. The set at the last level is
    unbounded.
    """

    low: float
    high: float
    alpha: float
    bins: int = 1000

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        return torch.from_numpy(
            _compute_scores(*self._build_kernel_arguments(outputs), y.contiguous().numpy())
        )

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        levels = r.expand_as(outputs[0]).clamp(0, LEVELS).long().contiguous()
        lower, upper = _compute_bounds(*self._build_kernel_arguments(outputs), levels.numpy())
        return torch.from_numpy(lower), torch.from_numpy(upper)

    def _build_kernel_arguments(self, outputs: Outputs) -> tuple[Floats, Floats, Floats, int]:
        table = np.stack([column.numpy() for column in outputs], axis=1)
        quantiles = np.sort(table[:, :-1].clip(self.low, self.high))
        edges = np.linspace(self.low, self.high, self.bins + 1)
        start = min(max(round(LEVELS * (1 - self.alpha)), 1), LEVELS - 1)
        return quantiles, table[:, -1].copy(), edges, start


@kernel
def compute_cumulative_mass(quantiles: Floats, edges: Floats) -> Floats:
    """Return the interpolated CDF at each edge. An atom on an edge counts in the bin below it."""
    n, bins = len(quantiles), len(edges) - 1
    mass = np.zeros(bins + 1)
    quantile_index = 0
    for i in range(1, bins + 1):
        while quantile_index < n and quantiles[quantile_index] <= edges[i]:
            quantile_index += 1
        left = quantiles[quantile_index - 1] if quantile_index > 0 else edges[0]
        right = quantiles[quantile_index] if quantile_index < n else edges[-1]
        fraction = (edges[i] - left) / (right - left) if right > left else 1.0
        mass[i] = ((quantile_index + fraction) / (n + 1) + i * _EXTRA_MASS) / (
            1 + bins * _EXTRA_MASS
        )
    return mass


@kernel
def find_shortest_window(
    mass: Floats, required_mass: float, inner: tuple[int, int], outer: tuple[int, int]
) -> tuple[int, int]:
    """Return the shortest window within `outer` that spans `inner` and has `required_mass`.

    Ties go to the window with less mass. If none has enough mass, return `outer`.
    """
    first, last = outer
    start = min(inner[0], np.searchsorted(mass, mass[last + 1] - required_mass, side="right") - 1)
    end = last
    while start >= outer[0] and inner[1] - start <= last - first:
        while end > max(start, inner[1]) and mass[end] - mass[start] >= required_mass:
            end -= 1
        has_less_mass = mass[end + 1] - mass[start] < mass[last + 1] - mass[first]
        if end - start < last - first or (end - start == last - first and has_less_mass):
            first, last = start, end
        start -= 1
    return first, last


@kernel
def _find_randomised_window(
    mass: Floats, level: int, uniform: float, inner: tuple[int, int], outer: tuple[int, int]
) -> Window:
    """Return the shortest window, with its lower-mass end bin dropped at random.

    The probability of dropping it is the window's excess mass over that bin's mass.
    """
    required_mass = level / LEVELS
    first, last = find_shortest_window(mass, required_mass, inner, outer)
    left, right = mass[first + 1] - mass[first], mass[last + 1] - mass[last]
    if uniform * min(left, right) >= mass[last + 1] - mass[first] - required_mass:
        return first, last, False
    if first == last:
        return first, last, True
    if left < right:
        return first + int(first < inner[0]), last, False
    return first, last - int(last > inner[1]), False


@kernel
def _grow_window(mass: Floats, level: int, uniform: float, window: Window) -> Window:
    first, last, is_empty = window
    first, last, is_still_empty = _find_randomised_window(
        mass, level, uniform, (first, last), (0, len(mass) - 2)
    )
    return first, last, is_empty and is_still_empty


@kernel
def _shrink_window(mass: Floats, level: int, uniform: float, window: Window) -> Window:
    first, last, is_empty = window
    return (
        window
        if is_empty
        else _find_randomised_window(mass, level, uniform, (last, first), (first, last))
    )


@kernel
def _find_initial_window(mass: Floats, start: int, uniform: float) -> Window:
    return _shrink_window(mass, start, uniform, (0, len(mass) - 2, False))


@kernel
def _compute_scores(
    quantiles: Floats, uniforms: Floats, edges: Floats, start: int, y: Floats
) -> Floats:
    scores = np.empty(len(y))
    for row in range(len(y)):
        if not edges[0] <= y[row] <= edges[-1]:
            scores[row] = LEVELS
            continue
        target_bin = max(np.searchsorted(edges, y[row]) - 1, 0)
        mass = compute_cumulative_mass(quantiles[row], edges)
        level, window = start, _find_initial_window(mass, start, uniforms[row])
        if _contains_bin(window, target_bin):
            while level >= 0 and _contains_bin(window, target_bin):
                level -= 1
                window = _shrink_window(mass, level, uniforms[row], window)
            level += 1
        else:
            while level < LEVELS and not _contains_bin(window, target_bin):
                level += 1
                window = _grow_window(mass, level, uniforms[row], window)
        scores[row] = level
    return scores


@kernel
def _contains_bin(window: Window, target_bin: int) -> bool:
    return not window[2] and window[0] <= target_bin <= window[1]


@kernel
def _compute_bounds(
    quantiles: Floats, uniforms: Floats, edges: Floats, start: int, levels: Floats
) -> tuple[Floats, Floats]:
    lower, upper = np.full(len(levels), -np.inf), np.full(len(levels), np.inf)
    for row in range(len(levels)):
        if levels[row] == LEVELS:
            continue
        mass = compute_cumulative_mass(quantiles[row], edges)
        window = _find_initial_window(mass, start, uniforms[row])
        for level in range(start + 1, levels[row] + 1):
            window = _grow_window(mass, level, uniforms[row], window)
        for level in range(start - 1, levels[row] - 1, -1):
            window = _shrink_window(mass, level, uniforms[row], window)
        first, last, is_empty = window
        lower[row], upper[row] = edges[first + is_empty], edges[last + 1 - is_empty]
    return lower, upper
