"""Arguments and results with several targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.decisions.intervals import check_request
from evenband.errors import EvenbandError
from evenband.io.names import find_column_indices
from evenband.models.interface import iter_predictions
from evenband.models.multi_target import MultiTargetModel


def has_several_targets(y: Any) -> bool:
    """Return whether y has more than one column."""
    shape = y.shape if isinstance(y, pd.DataFrame | pd.Series) else np.asarray(y).shape
    return len(shape) == 2 and shape[1] > 1


def split_targets(y: Any, names: Sequence[str | int] | None = None) -> dict[Any, Any]:
    """Return each column of y, by name. A DataFrame's columns are matched to `names` by name."""
    if not isinstance(y, pd.DataFrame):
        array = np.asarray(y)
        if names is not None and array.shape[1:] != (len(names),):
            raise EvenbandError(f"y must have {len(names)} columns; its shape is {array.shape}.")
        return dict(zip(names or range(array.shape[1]), array.T, strict=True))
    labels = y.columns.tolist()
    names = names or [label if isinstance(label, int) else str(label) for label in labels]
    indices = find_column_indices(names, labels)
    return {name: y.iloc[:, index] for name, index in zip(names, indices, strict=True)}


def predict_target_points(model: MultiTargetModel, frame: pd.DataFrame) -> Floats:
    """Return the point predictions, of shape (rows, targets)."""
    points = np.empty((len(frame), len(model.names)))
    for batch, prediction in iter_predictions(model, frame):
        points[batch] = prediction.point
    return points


def predict_boxes(model: MultiTargetModel, frame: pd.DataFrame, alpha: Any) -> pd.DataFrame:
    """Return the columns (target, bound), or (target, alpha, bound) for a list of levels."""
    alphas = np.ravel(alpha).tolist()
    check_request(model, frame, [model.adjust_alpha(level) for level in alphas], stacklevel=4)
    values = np.empty((len(frame), len(model.names), len(alphas), 2))
    for batch, prediction in iter_predictions(model, frame):
        values[batch] = np.transpose([prediction.interval(a) for a in alphas], (2, 3, 0, 1))
    columns = pd.MultiIndex.from_product(
        [list(model.names), alphas, ["lower", "upper"]], names=["target", "alpha", "bound"]
    )
    boxes = pd.DataFrame(values.reshape(len(frame), len(columns)), frame.index, columns)
    return boxes if np.ndim(alpha) else boxes.droplevel("alpha", axis=1)


def flatten_targets(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with each column (target, name) as `target_name`, for a file or JSON."""
    if table.columns.nlevels == 1:
        return table
    return table.set_axis(table.columns.map(lambda key: "_".join(map(str, key))), axis=1)
