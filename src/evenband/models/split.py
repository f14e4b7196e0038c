"""Split conformal prediction: a feature pipeline, a predictor and a calibrator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.conformal.calibrator import Calibrator, Labels
from evenband.conformal.rank import get_min_calibration_size, require_scores
from evenband.conformal.scores import Scores, compute_group_weights
from evenband.conformal.splitting import sample_by_weight, sample_one_per_group
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.features.pipeline import FeaturePipeline
from evenband.models.dataset import Dataset
from evenband.models.duplicates import Fingerprints, find_duplicates, hash_rows
from evenband.models.error_summary import ErrorSummary
from evenband.models.grouping import fit_cut_points, get_coverage_names, group_rows
from evenband.models.options import Options
from evenband.models.prediction import (
    ConformalPrediction,
    CustomCalibration,
    CustomPrediction,
    Prediction,
    clip_prediction,
)
from evenband.models.predictor import Predictor
from evenband.models.training_statistics import (
    MAX_REFERENCE_ROWS,
    NovelCell,
    ReferenceSample,
    TrainingStatistics,
)

_MAX_BATCH_ROWS, _MAX_BATCH_CELLS = 2**16, 2**22


@dataclass(frozen=True)
class SplitModel:
    """One trained method, calibrated on rows that it has not seen.

    Attributes
    ----------
    options : the user's parameters.
    pipeline : maps rows to features.
    predictor : the fitted method.
    calibrator : the calibration scores, or None before `calibrate`.
    has_groups : whether the user gave `groups`.
    training_row_count : the number of training rows, or 0 if it is unknown.
    statistics : the training rows' ranges and labels. Without them, no row is novel.
    fingerprints : hashes of the training rows, which `calibrate` rejects.
    reference : a sample of the calibration rows.
    error_summary : the moments of the calibration errors, if the method has a distribution.
    cut_points : the bin edges of each column of `coverage_by` that is cut.
    """

    options: Options
    pipeline: FeaturePipeline
    predictor: Predictor
    calibrator: Calibrator | CustomCalibration | None = None
    has_groups: bool = False
    training_row_count: int = 0
    statistics: TrainingStatistics | None = None
    fingerprints: Fingerprints | None = None
    reference: ReferenceSample | None = None
    error_summary: ErrorSummary | None = None
    cut_points: dict[str, Floats] = field(default_factory=dict)

    @property
    def split_models(self) -> Sequence["SplitModel"]:
        return (self,)

    @property
    def calibration_sizes(self) -> dict[str | None, int]:
        assert self.calibrator is not None
        return self.calibrator.sizes

    @property
    def has_distribution(self) -> bool:
        return isinstance(self.calibrator, Calibrator) and bool(self.calibrator.signed)

    def map_split_models(self, function: Callable[["SplitModel"], "SplitModel"]) -> "SplitModel":
        return function(self)

    def predict(self, frame: pd.DataFrame, guaranteed: bool = False) -> Prediction:
        return clip_prediction(self.predict_unclipped(frame, guaranteed), self.options)

    def predict_unclipped(
        self,
        frame: pd.DataFrame,
        guaranteed: bool = False,
        cells: dict[NovelCell, Bools] | None = None,
    ) -> Prediction:
        """Return the prediction before `options.bounds`. `cells` are the novel cells, if known."""
        assert self.calibrator is not None
        x, labels = self.compute_features(frame, cells), self.group_rows(frame)
        alpha = self.options.alpha
        if isinstance(self.calibrator, CustomCalibration):
            return CustomPrediction(self.predictor, self.calibrator, x, labels, alpha)
        return ConformalPrediction(self.predictor, self.calibrator, x, labels, alpha, guaranteed)

    def compute_features(
        self, frame: pd.DataFrame, cells: dict[NovelCell, Bools] | None = None
    ) -> Floats:
        """Return the parsed rows' features, with those of their novel `cells` imputed."""
        if self.statistics is None or self.statistics.imputer is None:
            return self.pipeline.transform(frame)
        cells = self.statistics.find_novel_cells(frame) if cells is None else cells
        impute = partial(self.statistics.impute, cells=cells, spans=self.pipeline.feature_indices)
        return self.pipeline.transform(frame, impute if cells else None)

    def group_rows(self, frame: pd.DataFrame) -> Labels | None:
        """Return the row indices of each group of `coverage_by`, or None if that is not set.

        With several columns the groups overlap: each row is in one group for each column.
        """
        names = get_coverage_names(self.options, self.pipeline)
        return group_rows(frame, names, self.cut_points) if names else None

    def calibrate(self, dataset: Dataset, training_targets: Floats | None = None) -> Self:
        """Return a calibrated copy. `training_targets` reduce the error of the calibrated mean."""
        dataset, options = self._validate(dataset), self.options
        y, group_ids, weights = dataset.targets, dataset.group_ids, dataset.weights
        model = replace(
            self,
            predictor=self.predictor.extend_support(y),
            reference=_sample_reference(dataset, options.seed),
            error_summary=None,
            cut_points=self._complete_cut_points(dataset),
        )
        if not model.predictor.is_scored:
            return replace(model, calibrator=model._calibrate_custom(dataset))
        scores, summary = model._compute_scores(dataset), None
        if (points := scores.pop("points", None)) is not None:
            summary = ErrorSummary.fit(
                y, options.clip(points), group_ids, training_targets, weights
            )
        labels = model.group_rows(dataset.frame)
        calibrator = Calibrator.fit(
            **scores, labels=labels, related=group_ids, sample_weights=weights, alpha=options.alpha
        )
        return replace(model, calibrator=calibrator, error_summary=summary)

    def _complete_cut_points(self, dataset: Dataset) -> dict[str, Floats]:
        """Return `cut_points`, with the calibration rows' for columns that training did not cut."""
        names = get_coverage_names(self.options, self.pipeline)
        return fit_cut_points(
            dataset.frame,
            [name for name in names if name not in self.cut_points],
            len(dataset),
            self.options.alpha,
            () if self.calibrator is None else self.calibrator.sizes,
        ) | {name: self.cut_points[name] for name in names if name in self.cut_points}

    def _validate(self, dataset: Dataset) -> Dataset:
        """Reject unusable calibration rows, and return the dataset with duplicates grouped."""
        options, y, group_ids = self.options, dataset.targets, dataset.group_ids
        options.validate_targets(y)
        require_scores(len(y), options.alpha)
        if self.fingerprints is not None:
            hashes = hash_rows(dataset.frame)
            self.fingerprints.require_unseen(hashes, y)
            if group_ids is None:
                group_ids = find_duplicates(hashes, y, options.seed)
        if group_ids is not None:
            try:
                require_scores(len(np.unique(group_ids)), options.alpha)
            except EvenbandError as error:
                message = f"The rows of one group, and duplicate rows, count once. {error}"
                raise EvenbandError(message) from None
        if dataset.weights is not None:
            self._validate_weights(Scores.select(y, slice(None), group_ids, dataset.weights))
        return replace(dataset, group_ids=group_ids)

    def _validate_weights(self, scores: Scores) -> None:
        if not self.predictor.is_scored:
            raise EvenbandError(
                f"Method {self.options.method} calibrates itself, so it cannot use sample_weight. "
                "Use auto, or split with estimator=."
            )
        if scores.size < (min_size := get_min_calibration_size(self.options.alpha)):
            raise EvenbandError(
                f"At alpha = {self.options.alpha}, the calibration rows' sample_weight must sum to "
                f"at least {min_size} times its maximum; got under {scores.size + 1} times. Add "
                "rows, or cap the largest weights."
            )

    def _compute_scores(self, dataset: Dataset) -> dict[str, Any]:
        """Return the array arguments of `Calibrator.fit`, and `points` with a distribution."""
        predictor, generator, parts = (
            self.predictor,
            create_generator(self.options.seed, "ties"),
            [],
        )
        for batch in make_batches(dataset.frame):
            x = self.compute_features(dataset.frame.iloc[batch])
            sets, target = (
                predictor.predict_sets(x),
                predictor.scale_target(x, dataset.targets[batch]),
            )
            arrays = {"scores": sets.score(target), "bins": sets.bins, "certain": sets.certain()}
            if predictor.fitted.has_distribution:
                arrays["signed"] = sets.signed_score(target, generator.random(len(x)))
                arrays["points"] = predictor.get_points(x, sets)
            parts.append({name: values for name, values in arrays.items() if values is not None})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _calibrate_custom(self, dataset: Dataset) -> CustomCalibration:
        """Call the method's `calibrate`. It takes no weights, so each group gives one row."""
        if dataset.group_ids is not None:
            dataset = dataset.take(sample_one_per_group(dataset.group_ids, self.options.seed))
        predictor, x = self.predictor, self.compute_features(dataset.frame)
        x, y = predictor.scale_features(x), predictor.scale_target(x, dataset.targets)
        groups: dict[str | None, Ints] = {None: np.arange(len(y))}
        groups.update((self.group_rows(dataset.frame) or {}).items())
        return CustomCalibration(
            {label: predictor.fitted.calibrate(x[rows], y[rows]) for label, rows in groups.items()},
            {label: len(rows) for label, rows in groups.items()},
        )


def make_batches(frame: pd.DataFrame, fold_count: int = 1) -> list[slice]:
    """Return slices of the rows whose predictions, from `fold_count` models, fit in memory."""
    size = min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // frame.shape[1] + 1)
    return split_into_blocks(len(frame), size // (4 * fold_count - 3) + 1) if len(frame) else []


def _sample_reference(dataset: Dataset, seed: int) -> ReferenceSample:
    """Return a sample of the population that the rows represent, given their weights."""
    if dataset.weights is not None:
        dataset = dataset.take(sample_by_weight(dataset.weights, seed))
    weights, indices = compute_group_weights(dataset.group_ids), np.arange(len(dataset))
    if len(dataset) > MAX_REFERENCE_ROWS:
        generator = create_generator(seed, "reference")
        indices = np.sort(generator.choice(len(dataset), MAX_REFERENCE_ROWS, replace=False))
    frame = dataset.frame.take(indices).reset_index(drop=True)
    return ReferenceSample(
        frame, dataset.targets[indices], None if weights is None else weights[indices]
    )
