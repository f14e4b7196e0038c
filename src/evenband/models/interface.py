"""The protocol of every fitted model, and what is derived from it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.calibrator import Calibrator
from evenband.conformal.rank import get_min_calibration_size
from evenband.features.pipeline import FeaturePipeline
from evenband.models.dataset import Dataset
from evenband.models.error_summary import ErrorSummary
from evenband.models.options import Options
from evenband.models.prediction import Prediction
from evenband.models.split import SplitModel, make_batches
from evenband.models.training_statistics import ReferenceSample

_MAX_LISTED_GROUPS = 40


class IntervalModel(Protocol):
    """A calibrated model. Each one but `SplitModel` wraps others, and inherits the properties."""

    @property
    def split_models(self) -> Sequence[SplitModel]:
        """The innermost models: one, or with `cv` one for each fold."""

    def map_split_models(self, function: Callable[[SplitModel], SplitModel]) -> Self:
        """Return a copy with `function` applied to each of `split_models`."""

    def predict(self, frame: pd.DataFrame, guaranteed: bool = False) -> Prediction:
        """Return the prediction for one or more parsed rows.

        Its memory grows with the rows, so use `iter_predictions` for a long table. With
        `guaranteed`, a quantile that too few calibration rows support is infinite.
        """

    def calibrate(self, dataset: Dataset) -> "IntervalModel":
        """Return a copy that is calibrated on parsed rows that training has not seen."""

    @property
    def options(self) -> Options:
        """The user's parameters."""
        return self.split_models[0].options

    @property
    def pipeline(self) -> FeaturePipeline:
        """The pipeline that parses rows for `predict`."""
        return self.split_models[0].pipeline

    @property
    def reference(self) -> ReferenceSample | None:
        """A sample of calibration rows, which the first of `split_models` has not trained on."""
        return self.split_models[0].reference

    @property
    def error_summary(self) -> ErrorSummary | None:
        """The moments of the calibration errors, if the method has a distribution."""
        return self.split_models[0].error_summary

    @property
    def has_distribution(self) -> bool:
        """Whether its predictions have quantiles."""
        return self.split_models[0].has_distribution

    @property
    def calibration_sizes(self) -> dict[str | None, int]:
        """The independent calibration rows of each group of `coverage_by`, and of all (None)."""
        sizes: Counter[str | None] = Counter()
        for model in self.split_models:
            sizes.update(model.calibration_sizes)
        return dict(sizes)


def replace_options(model: IntervalModel, **changes: Any) -> IntervalModel:
    """Return a copy of the model with these fields of its options replaced."""
    return model.map_split_models(
        lambda split_model: replace(split_model, options=replace(split_model.options, **changes))
    )


def iter_predictions(
    model: IntervalModel, frame: pd.DataFrame, guaranteed: bool = False
) -> Iterator[tuple[slice, Prediction]]:
    """Yield the indices and the prediction of each batch of parsed rows, in bounded memory."""
    for batch in make_batches(frame, len(model.split_models)):
        rows = frame if batch.stop - batch.start >= len(frame) else frame.iloc[batch]
        yield batch, model.predict(rows, guaranteed)


def predict_points(model: IntervalModel, frame: pd.DataFrame) -> Floats:
    """Return the point predictions of any number of parsed rows."""
    points = np.empty(len(frame))
    for batch, prediction in iter_predictions(model, frame):
        points[batch] = prediction.point
    return points


def describe_groups(model: IntervalModel) -> list[str]:
    """Return a line for each group of `coverage_by`, with its number of calibration rows."""
    sizes = {label: size for label, size in model.calibration_sizes.items() if label is not None}
    # Of many groups, the smallest matter most.
    listed = set(sorted(sizes, key=sizes.__getitem__)[:_MAX_LISTED_GROUPS])
    lines = [
        f"  {label}{'(missing)' if label[-1:] in '=' else ''}: {size:,}"
        for label, size in sizes.items()
        if label in listed
    ]
    if len(sizes) > len(listed):
        lines.append(f"  and {len(sizes) - len(listed):,} groups with at least as many")
    return ["Calibration rows in each group:", *lines] if lines else []


def find_small_groups(model: IntervalModel, frame: pd.DataFrame, alpha: float) -> dict[str, Ints]:
    """Return the row indices of each `coverage_by` value that cannot support the level `alpha`."""
    if not (groups := model.split_models[0].group_rows(frame)):
        return {}
    sizes, min_size = (
        model.calibration_sizes,
        get_min_calibration_size(alpha) * len(model.split_models),
    )
    return {label: indices for label, indices in groups.items() if sizes.get(label, 0) < min_size}


def find_unsupported_rows(model: IntervalModel, frame: pd.DataFrame, alpha: float) -> Bools:
    """Return a mask of the rows whose combination of overlapping groups cannot support `alpha`.

    It is all false for `cv` and for Mondrian bins, where that depends on the prediction.
    """
    first, *others = model.split_models
    calibrator = first.calibrator
    if (
        others
        or frame.empty
        or not isinstance(calibrator, Calibrator)
        or calibrator.overlapping is None
        or calibrator.overlapping.has_bins
    ):
        return np.zeros(len(frame), bool)
    return np.isinf(calibrator.threshold(alpha, labels=first.group_rows(frame)))
