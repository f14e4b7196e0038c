"""Messages about rows: how each is novel, and which have no useful interval."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenband.conformal.rank import get_min_calibration_size
from evenband.errors import EvenbandError
from evenband.forecasting.model import get_index_columns, is_forecast
from evenband.io.names import format_names
from evenband.models.interface import IntervalModel, find_small_groups, find_unsupported_rows
from evenband.models.novelty import NoveltyModel


def describe_novelty(model: IntervalModel, frame: pd.DataFrame) -> NDArray[np.object_]:
    """Return how each parsed row differs from the training rows, or "" if it does not."""
    if (statistics := model.split_models[0].statistics) is None:
        raise EvenbandError(
            "This model has no statistics of its training rows. To tell unfamiliar rows, fit it "
            "again."
        )
    notes = np.full(len(frame), "", object)
    for mask, text in statistics.describe(frame, get_index_columns(model)):
        notes[mask] = np.where(notes[mask] == "", text, notes[mask] + f"; {text}")
    return notes


def list_warnings(model: IntervalModel, frame: pd.DataFrame, alpha: float) -> list[str]:
    """Return a message for each column that leaves some parsed rows without a useful interval."""
    messages, split_model = [], model.split_models[0]
    if columns := model.options.coverage_columns:
        rows = frame[~is_forecast(model, frame)]
        is_unsupported = find_unsupported_rows(model, rows, alpha)
        if groups := find_small_groups(model, rows, alpha):
            is_unsupported[np.concatenate(list(groups.values()))] = False
            source = f" of {columns[0]!r}" if len(columns) == 1 else ""
            messages.append(
                f"Group {format_names(list(groups))}{source} has fewer than "
                f"{get_min_calibration_size(alpha)} "
                "calibration rows, so its intervals are unbounded."
            )
        if is_unsupported.any():
            messages.append(
                f"{is_unsupported.sum():,} rows have a combination of {format_names([*columns])} "
                "that too few calibration rows determine, so their intervals are unbounded."
            )
    if (statistics := split_model.statistics) is not None:
        messages += [
            f"{name!r} is far outside {statistics.format_range(name)} in some rows, so their "
            "intervals may not hold. Check its units. The notes on each row name them."
            for name in statistics.find_far_columns(frame)
            if name not in get_index_columns(model)
            and NoveltyModel(split_model).adjuster.depends_on(name)
        ]
    return messages
