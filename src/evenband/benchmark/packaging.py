"""A benchmark's trained method as a `SplitModel`, and that model in the form that users serve."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from evenband.benchmark.coverage_groups import fit_split_cut_points
from evenband.benchmark.datasets.splits import Split
from evenband.benchmark.datasets.table import Table
from evenband.errors import EvenbandError
from evenband.models.dataset import Dataset
from evenband.models.fitting import compute_statistics
from evenband.models.interface import IntervalModel
from evenband.models.novelty import NoveltyModel
from evenband.models.options import Options
from evenband.models.predictor import Predictor
from evenband.models.split import SplitModel
from evenband.persistence.directory import ModelFiles, to_files
from evenband.tracking.input_columns import describe_input_columns

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Package:
    """A saved model's files, and `describe_input_columns`. `files` is None if saving failed."""

    files: ModelFiles | None = None
    columns: dict[str, bool] = field(default_factory=dict)


def build_calibrated_model(
    table: Table, split: Split, fitted: Any, method: str, alpha: float, to_serve: bool = False
) -> IntervalModel:
    """Return the model of one seed's `fitted` method, calibrated on its calibration rows.

    With `to_serve` it also widens the intervals of novel rows, which the benchmark must not do.
    """
    pipeline = split.get_pipeline(table)
    predictor = Predictor.create(fitted, split.scaling, table.y[split.train])
    options = Options(method, alpha, coverage_by=list(table.coverage_by) or None, seed=split.seed)
    model = SplitModel(
        options,
        pipeline,
        predictor,
        has_groups=table.groups is not None,
        cut_points=fit_split_cut_points(table, split, alpha),
    )
    if to_serve:
        frame = pipeline.parse_frame(table.take_rows(split.train))
        model = replace(
            model, statistics=compute_statistics(pipeline, frame, table.take_group_ids(split.train))
        )
    indices = split.calibration
    model = model.calibrate(
        Dataset.parse(
            pipeline, table.take_rows(indices), table.y[indices], table.take_group_ids(indices)
        )
    )
    return NoveltyModel.wrap(model) if to_serve else model


def build_package(model: IntervalModel, dataset: str) -> Package:
    """Return the model's files and columns, or an empty package if it cannot be saved."""
    try:
        return Package(to_files(model), describe_input_columns(model.pipeline))
    except EvenbandError as error:
        logger.warning("%s on %s will not be registered. %s", model.options.method, dataset, error)
        return Package()
