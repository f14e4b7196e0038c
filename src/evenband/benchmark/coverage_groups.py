"""The groups that a dataset declares in `coverage_by`, and their coverage on the test rows."""

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Ints
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.core.randomness import create_generator
from evenband.models.grouping import CutPoints, fit_cut_points, group_rows

# A smaller group would be the worst by chance.
MIN_TEST_ROWS = 20
_SIMULATION_COUNT = 200


def fit_split_cut_points(table: Table, split: Split, alpha: float) -> CutPoints:
    """Return the bin edges of the numeric columns, from the split's training rows."""
    if not table.coverage_by:
        return {}
    frame = split.get_pipeline(table).parse_frame(table.take_rows(split.train))
    return fit_cut_points(frame, table.coverage_by, len(split.calibration), alpha)


def build_indicators(table: Table, split: Split, alpha: float, rows: Ints) -> pd.DataFrame:
    """Return whether each of `rows` is in each group, with a column for each group's label."""
    frame = split.get_pipeline(table).parse_frame(table.take_rows(rows))
    groups = group_rows(frame, list(table.coverage_by), fit_split_cut_points(table, split, alpha))
    positions = np.arange(len(rows))
    return pd.DataFrame({label: np.isin(positions, members) for label, members in groups.items()})


def measure_worst_group(
    indicators: pd.DataFrame, is_covered: Bools, alpha: float, seed: int
) -> dict[str, float]:
    """Return the lowest coverage of any group, and its mean under exact conditional coverage.

    Both are percentages. The groups overlap, so the second is simulated.
    """
    members = indicators.loc[:, indicators.sum() >= MIN_TEST_ROWS].to_numpy(float)
    if not members.size:
        return {}
    weights = 100 * members / members.sum(axis=0)
    draws = create_generator(seed, "groups").random((_SIMULATION_COUNT, len(weights))) >= alpha
    return {
        "worst_group": (is_covered @ weights).min(),
        "worst_group_floor": (draws @ weights).min(axis=1).mean(),
    }
