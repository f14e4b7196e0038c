"""The model that widens a split conformal model's intervals for rows unlike its training rows."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pandas as pd

from evenband.models.dataset import Dataset
from evenband.models.interface import IntervalModel
from evenband.models.novelty_adjuster import NoveltyAdjuster
from evenband.models.prediction import Prediction, clip_prediction
from evenband.models.split import SplitModel
from evenband.models.training_statistics import NovelCell, TrainingStatistics

# The rows that `save` may predict, which take `auto` about a second.
_CACHE_ROW_BUDGET = 30_000


@dataclass(frozen=True)
class NoveltyModel(IntervalModel):
    """`base`, widened for missing values, new labels and numbers outside the training range."""

    base: SplitModel

    @classmethod
    def wrap(cls, base: SplitModel) -> Self:
        """Wrap a newly fitted model, and select its identifier columns.

        A column of repeated integers identifies entities if unseen values of it lose coverage.
        """
        model, statistics, reference = cls(base), base.statistics, base.reference
        if statistics is None or reference is None or not statistics.codes:
            return model
        identifiers = {
            name: known
            for name, known in statistics.codes.items()
            # With `groups`, the calibration rows already have unseen values.
            if reference.frame[name].isin(known).mean() > 0.5
            and model.adjuster.get_masked_errors((NovelCell(name, "new"),))
        }
        return cls(replace(base, statistics=replace(statistics, codes=identifiers)))

    @property
    def split_models(self) -> Sequence[SplitModel]:
        return (self.base,)

    @cached_property
    def adjuster(self) -> NoveltyAdjuster:
        """The cache of calibrations for each pattern of novel cells."""
        base = self.base
        assert base.statistics is not None and base.reference is not None
        return NoveltyAdjuster(
            base.predict_unclipped,
            base.predictor,
            base.statistics,
            base.reference,
            base.options.alpha,
        )

    def map_split_models(self, function: Callable[[SplitModel], SplitModel]) -> Self:
        return type(self)(function(self.base))

    def predict(self, frame: pd.DataFrame, guaranteed: bool = False) -> Prediction:
        if (statistics := self.base.statistics) is None:
            return self.base.predict(frame, guaranteed)
        cells, excess = statistics.find_novel_cells(frame), statistics.compute_range_excess(frame)
        prediction = self.base.predict_unclipped(frame, guaranteed, cells)
        if cells or excess:
            prediction = self.adjuster.widen(prediction, frame, cells, excess)
        return clip_prediction(prediction, self.options)

    def calibrate(self, dataset: Dataset) -> Self:
        statistics = self.base.statistics or TrainingStatistics.from_calibration_rows(dataset.frame)
        return type(self)(replace(self.base, statistics=statistics).calibrate(dataset))


def add_novelty_caches(model: IntervalModel) -> IntervalModel:
    """Return the model with the calibrations for novel cells that each process would repeat."""
    row_budget = _CACHE_ROW_BUDGET // len(model.split_models)

    def add_cache(base: SplitModel) -> SplitModel:
        reference = base.reference
        if base.statistics is None or reference is None or not base.predictor.is_scored:
            return base
        # A user's step may reject masked cells in any way, which must not prevent saving. Without
        # the cache, a prediction that needs such cells raises the same error.
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            cache = NoveltyModel(base).adjuster.build_cache(row_budget)
            return replace(base, reference=replace(reference, novelty_cache=cache))
        return base

    return model.map_split_models(add_cache)
