"""Opens the released formats. No other module knows of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from evenband.models.interface import IntervalModel
from evenband.models.split import SplitModel
from evenband.persistence.migrations.format_1 import migrate_format_1
from evenband.persistence.migrations.format_2 import migrate_format_2
from evenband.persistence.migrations.series_table import add_series_table

FORMAT_VERSION = 3


def migrate_tree(tree: Any, version: int, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """Return a `model.json` of format `version` in the current format."""
    if version < 2:
        tree = migrate_format_1(tree)
    return migrate_format_2(tree, arrays) if version < 3 else tree


def repair_model(model: IntervalModel, version: int) -> IntervalModel:
    """Correct what a model of format `version` was fitted with wrongly, or did not store."""
    return add_series_table(model.map_split_models(_extend_support)) if version < 3 else model


def _extend_support(model: SplitModel) -> SplitModel:
    """Format 2 clipped and rounded quantiles even if its calibration targets contradicted that."""
    if model.reference is None:
        return model
    return replace(model, predictor=model.predictor.extend_support(model.reference.y))
