"""A box that contains several targets jointly, from one model for each target.

Each calibration row's scores are put on a common scale, their ranks, and the maximum over the
targets is calibrated (max-rank; Timans et al. 2025). That gives one level for all the models, which
is Bonferroni's for targets whose errors are never large together, and milder otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.conformal.calibrator import Calibrator
from evenband.conformal.rank import compute_rank, get_min_calibration_size, require_alpha
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.models.dataset import Dataset
from evenband.models.interface import IntervalModel
from evenband.models.novelty import NoveltyModel
from evenband.models.prediction import Prediction
from evenband.models.split import SplitModel


@dataclass(frozen=True)
class MultiTargetModel(IntervalModel):
    """One of `models` for each of `names`, all fitted on the same rows with the same seed.

    Its predictions have a last axis of targets. `split_models` are those of the first target.
    """

    names: tuple[str | int, ...]
    models: tuple[IntervalModel, ...]

    @property
    def split_models(self) -> Sequence[SplitModel]:
        return self.models[0].split_models

    def map_split_models(self, function: Callable[[SplitModel], SplitModel]) -> Self:
        return replace(self, models=tuple(each.map_split_models(function) for each in self.models))

    def predict(self, frame: pd.DataFrame, guaranteed: bool = False) -> Prediction:
        return _BoxPrediction(self, [model.predict(frame, guaranteed) for model in self.models])

    def calibrate(self, dataset: Dataset) -> Self:
        """Calibrate on a dataset whose targets have the shape (rows, targets)."""
        pairs = zip(self.models, dataset.targets.T, strict=True)
        models = tuple(model.calibrate(replace(dataset, targets=y)) for model, y in pairs)
        return replace(self, models=models)

    def adjust_alpha(self, alpha: float) -> float:
        """Return the level of each target's interval at which the box misses at most `alpha`."""
        size = self.calibration_sizes[None]
        # Rounding the quotient down, as for 0.1 / 3, would cost a whole rank.
        bonferroni = require_alpha(alpha) / len(self.models) + 1e-15
        if size < (min_size := get_min_calibration_size(bonferroni)):
            raise EvenbandError(
                f"{len(self.models)} targets at alpha={alpha} require at least {min_size} "
                f"calibration rows; got {size}."
            )
        if self._max_ranks is None:
            return bonferroni
        # A new row can raise a calibration row's rank by one, which the guarantee must allow for.
        rank = int(self._max_ranks[compute_rank(size, alpha) - 1]) + 1
        return max(bonferroni, 1 - (rank - 0.5) / (size + 1))

    @cached_property
    def _max_ranks(self) -> Ints | None:
        """The sorted maxima of each calibration row's ranks.

        It is None unless every interval comes from one set of unweighted scores, which excludes
        `groups`, `coverage_by`, `cv`, weights, forecasts and updates.
        """
        ranks = []
        for model in self.models:
            if not isinstance(model, NoveltyModel) or model.options.coverage_by is not None:
                return None
            calibrator = model.base.calibrator
            if not isinstance(calibrator, Calibrator) or len(calibrator.scores) > 1:
                return None
            (scores,) = calibrator.scores.values()
            if scores.weights is not None or scores.sample_weights is not None:
                return None
            ties = create_generator(self.options.seed, "rank ties").random(len(scores.values))
            ranks.append(np.lexsort((ties, scores.values)).argsort() + 1)
        return np.sort(np.max(ranks, axis=0))


def get_target_models(model: IntervalModel) -> dict[str | int | None, IntervalModel]:
    """Return the model of each target, by its name."""
    if isinstance(model, MultiTargetModel):
        return dict(zip(model.names, model.models, strict=True))
    return {model.options.target: model}


@dataclass(frozen=True)
class _BoxPrediction:
    model: MultiTargetModel
    targets: Sequence[Prediction]

    @property
    def point(self) -> Floats:
        return np.stack([target.point for target in self.targets], axis=-1)

    def interval(self, alpha: float) -> tuple[Floats, Floats]:
        level = self.model.adjust_alpha(alpha)
        lower, upper = np.stack([target.interval(level) for target in self.targets], axis=-1)
        return lower, upper

    def quantiles(self, levels: Floats) -> Floats:
        return np.stack([target.quantiles(levels) for target in self.targets], axis=-1)
