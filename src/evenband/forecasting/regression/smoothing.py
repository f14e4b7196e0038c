"""Exponentially weighted means for each cell, at several half-lives.

They are stored as weighted sums, so a late value is added with the weight of its own time.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import kernel
from evenband.forecasting.regression.schema import EncodedRows

# The index of the half-life whose mean outliers are measured from.
_OUTLIER_HALF_LIFE_INDEX = 2


@dataclass(frozen=True)
class SmootherState:
    """The smoother's state for the cells of some rows.

    `sums` has shape (rows, keys, half-lives, values), and `weights` lacks the last axis. `latest`
    is the last time seen in each row's series.
    """

    sums: Floats
    weights: Floats
    latest: Floats


@dataclass(frozen=True)
class ExponentialSmoother:
    """Exponential means for the first few cells of each row. The first is that of its series.

    Attributes
    ----------
    baselines : for each of those cells, the half-life of the series' mean that is taken off a
        value before it is added, or −1 for none.
    sums : with shape (cells, half-lives, values + 1). The last value is the weight.
    last_times, last_values : each cell's latest time, to which its sums are decayed, and its last
        value.
    """

    half_lives: Floats
    baselines: Ints
    sums: Floats
    last_times: Floats
    last_values: Floats

    @classmethod
    def create_empty(cls, half_lives: Floats, baselines: Ints, cells: int, values: int) -> Self:
        sums = np.zeros((cells, len(half_lives), values + 1))
        return cls(half_lives, baselines, sums, np.full(cells, -np.inf), np.zeros(cells))

    def get_state(self, table: EncodedRows) -> SmootherState:
        sums = self.sums[self._get_cells(table)]
        return SmootherState(sums[..., :-1], sums[..., -1], self.last_times[table.cells[:, 0]])

    def copy(self, cells: int) -> Self:
        """Return a copy that has this many cells."""
        copy = self.create_empty(self.half_lives, self.baselines, cells, self.sums.shape[2] - 1)
        size = len(self.last_times)
        copy.sums[:size], copy.last_times[:size] = self.sums, self.last_times
        copy.last_values[:size] = self.last_values
        return copy

    def add(self, table: EncodedRows, values: Floats, limits: Floats) -> Floats:
        """Add rows in time order, in place, and return each row's clipping adjustment.

        `values` has shape (rows, values). If a row's last value is further than its limit from both
        its series' mean and its series' previous row, all its values are shifted to that limit. So
        an isolated outlier is clipped, and a level shift is accepted from its second row.
        """
        return self._scan(table, values, limits, table.take(slice(0)), np.empty(0))[0]

    def replay(
        self,
        table: EncodedRows,
        values: Floats,
        limits: Floats,
        queries: EncodedRows,
        origins: Floats,
    ) -> SmootherState:
        """Add rows as `add` does, and return the state for each of `queries` at its origin."""
        return self._scan(table, values, limits, queries, origins)[1]

    def shift(self, table: EncodedRows, changes: Floats) -> None:
        """Change, in place, the values that these rows gave to their series' means."""
        cells = table.cells[:, 0]
        weights = compute_decay(
            (self.last_times[cells] - table.time).clip(0)[:, None], self.half_lives
        )
        np.add.at(self.sums[..., :-1], cells, (weights * changes[:, None])[..., None])

    def _get_cells(self, table: EncodedRows) -> Ints:
        return np.ascontiguousarray(table.cells[:, : len(self.baselines)])

    def _scan(
        self,
        table: EncodedRows,
        values: Floats,
        limits: Floats,
        queries: EncodedRows,
        origins: Floats,
    ) -> tuple[Floats, SmootherState]:
        adjustments, query_sums, latest = _scan(
            (table.time.copy(), self._get_cells(table), np.ascontiguousarray(values), limits),
            (self._get_cells(queries), origins, np.argsort(origins, kind="stable")),
            (self.half_lives, self.baselines, self.sums, self.last_times, self.last_values),
        )
        return adjustments, SmootherState(query_sums[..., :-1], query_sums[..., -1], latest)


def compute_decay(age: Floats | float, half_life: Floats | float) -> Any:
    """Return the weight of a value of this age."""
    return 0.5 ** (age / half_life)


# The arrays may come from a file.
@partial(kernel, boundscheck=True)
def _scan(
    rows: tuple[Floats, Ints, Floats, Floats],
    query_arrays: tuple[Ints, Floats, Ints],
    state: tuple[Floats, Ints, Floats, Floats, Floats],
) -> tuple[Floats, Floats, Floats]:
    time, cells, values, limits = rows
    queries, origins, order = query_arrays
    half_lives, baselines, sums, latest, previous = state
    key_count, half_life_count, value_count = len(baselines), len(half_lives), values.shape[1]
    adjustments, query_times = np.empty(len(time)), np.empty(len(order))
    query_sums, query_count = np.empty((len(order), key_count, half_life_count, value_count + 1)), 0
    for row in range(len(time) + 1):
        while query_count < len(order) and (
            row == len(time) or origins[order[query_count]] < time[row]
        ):
            query = order[query_count]
            query_times[query] = latest[queries[query, 0]]
            for key in range(key_count):
                for half_life_index in range(half_life_count):
                    for i in range(value_count + 1):
                        query_sums[query, key, half_life_index, i] = sums[
                            queries[query, key], half_life_index, i
                        ]
            query_count += 1
        if row == len(time):
            break

        series, value, limit = cells[row, 0], values[row, value_count - 1], limits[row]
        has_history, adjustments[row] = sums[series, 0, value_count] > 0, 0.0
        if has_history:
            mean = (
                sums[series, _OUTLIER_HALF_LIFE_INDEX, value_count - 1]
                / sums[series, _OUTLIER_HALF_LIFE_INDEX, value_count]
            )
            low, high = min(mean, previous[series]) - limit, max(mean, previous[series]) + limit
            adjustments[row] = min(max(value, low), high) - value
        if time[row] >= latest[series]:
            previous[series] = value

        # The series' own cell comes last, so that the others see its mean before this row.
        for key in range(key_count - 1, -1, -1):
            cell, baseline = cells[row, key], baselines[key]
            if baseline >= 0 and not has_history:
                continue
            elapsed = time[row] - latest[cell]
            for half_life_index in range(half_life_count):
                decay = np.exp2(-abs(elapsed) / half_lives[half_life_index])
                old_weight, new_weight = (decay, 1.0) if elapsed > 0 else (1.0, decay)
                for i in range(value_count):
                    value = values[row, i] + adjustments[row]
                    if baseline >= 0:
                        value -= sums[series, baseline, i] / sums[series, baseline, value_count]
                        value = min(max(value, -2 * limit), 2 * limit)
                    sums[cell, half_life_index, i] = (
                        old_weight * sums[cell, half_life_index, i] + new_weight * value
                    )
                sums[cell, half_life_index, value_count] = (
                    old_weight * sums[cell, half_life_index, value_count] + new_weight
                )
            latest[cell] = max(latest[cell], time[row])
    return adjustments, query_sums, query_times
