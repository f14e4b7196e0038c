"""Fits a model for exchangeable rows. Calibration rows are held out before any step is fitted."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pandas as pd
from sklearn.frozen import FrozenEstimator

from evenband.arrays import Floats, Ints
from evenband.conformal.overlapping import encode_groups
from evenband.conformal.splitting import assign_folds, split_train_calibration
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import FeaturePipeline, accepts_raw_rows, has_frozen
from evenband.features.rows import Rows
from evenband.features.time_inference import infer_time_source
from evenband.models.cross_conformal import CrossConformalModel
from evenband.models.dataset import Dataset
from evenband.models.duplicates import Fingerprints, find_duplicates, hash_rows
from evenband.models.grouping import find_strata, fit_cut_points, get_coverage_names, group_rows
from evenband.models.interface import IntervalModel
from evenband.models.novelty import NoveltyModel
from evenband.models.options import Options
from evenband.models.predictor import Band, Predictor
from evenband.models.split import SplitModel
from evenband.models.training_statistics import TrainingStatistics

_ESTIMATOR_FOLD_COUNT = 5
_MAX_STATISTICS_ROWS = 20_000


@dataclass(frozen=True)
class ModelFitter:
    """The options, an unfitted pipeline, and the method: None for `split` around an estimator."""

    options: Options
    pipeline: FeaturePipeline
    method: Any

    @classmethod
    def create(
        cls,
        options: Options,
        rows: Rows,
        method: Any = None,
        estimator: Any = None,
        preprocessor: Any = None,
        infers_time: bool = True,
    ) -> Self:
        """Infer the schema of `rows`. A `method` object replaces the one that `options` names."""
        method = _resolve_method(options, method, estimator)
        parse_options = ParseOptions(options.decimal, options.dates)
        keeps_table = preprocessor is not None or accepts_raw_rows(estimator)
        source = infer_time_source(
            rows, infers_time and options.time, options.named_columns, parse_options, keeps_table
        )
        if source is not None:
            rows = source.derive(rows)
            options = options if options.time is None else replace(options, time=source.name)
        pipeline = FeaturePipeline.infer(
            rows,
            estimator=estimator,
            preprocessor=preprocessor,
            encode=method is not None,
            keep=options.named_columns,
            parse_options=parse_options,
        )
        for column in options.named_columns:
            # This raises if the column is absent.
            pipeline.get_column_name(column)
        return cls(options, replace(pipeline, time_source=source), method)

    @property
    def is_frozen(self) -> bool:
        """Whether a step of the user's is already fitted."""
        return has_frozen(self.pipeline.estimator) or has_frozen(self.pipeline.preprocessor)

    def fit(self, dataset: Dataset, calibration: Dataset | None = None) -> IntervalModel:
        """Train on `dataset`. Without `calibration`, hold out some of its rows."""
        options, has_groups = self.options, dataset.group_ids is not None
        if not has_groups:
            group_ids = find_duplicates(hash_rows(dataset.frame), dataset.targets, options.seed)
            dataset = replace(dataset, group_ids=group_ids)
        model: IntervalModel
        if calibration is not None:
            model = self._fit_split(dataset, calibration)
        elif options.cv:
            # The folds share their groups, so that each group's calibration rows add up.
            cut_points = self._fit_cut_points(dataset, len(dataset) // options.cv)
            fit_fold = partial(self._fit_split, cut_points=cut_points)
            model = CrossConformalModel.fit(fit_fold, dataset, options)
        else:
            training, calibration = map(dataset.take, self._split_rows(dataset))
            model = self._fit_split(training, calibration)
        return model.map_split_models(lambda split: replace(split, has_groups=has_groups))

    def wrap_frozen(self, dataset: Dataset) -> IntervalModel:
        """Return the uncalibrated model of `split` around a frozen estimator."""
        preprocessor = self.pipeline.preprocessor
        if not (preprocessor is None or isinstance(preprocessor, FrozenEstimator)):
            raise EvenbandError("The preprocessor needs fitting. Call fit, with X_cal and y_cal.")
        predictor = Predictor.create(Band(), None, dataset.targets)
        statistics = TrainingStatistics.from_calibration_rows(_subsample(dataset.frame))
        return NoveltyModel(
            SplitModel(self.options, self.pipeline, predictor, statistics=statistics)
        )

    def _split_rows(self, dataset: Dataset) -> tuple[Ints, Ints]:
        options, names = self.options, get_coverage_names(self.options, self.pipeline)
        strata = find_strata(dataset.frame, names, options.alpha) if names else []
        return split_train_calibration(
            len(dataset), dataset.group_ids, strata, options.alpha, options.seed
        )

    def _fit_cut_points(self, training: Dataset, calibration_size: int) -> dict[str, Floats]:
        names = get_coverage_names(self.options, self.pipeline)
        return fit_cut_points(training.frame, names, calibration_size, self.options.alpha)

    def _fit_split(
        self, training: Dataset, calibration: Dataset, cut_points: dict[str, Floats] | None = None
    ) -> NoveltyModel:
        options, y, group_ids = self.options, training.targets, training.group_ids
        weights, names = training.weights, get_coverage_names(options, self.pipeline)
        cut_points = cut_points or self._fit_cut_points(training, len(calibration))
        generator = create_generator(options.seed, "estimator")
        fold_ids = assign_folds(len(y), group_ids, _ESTIMATOR_FOLD_COUNT, generator)
        pipeline, x = self.pipeline.fit(
            training.frame, y, group_ids, fold_ids, options.seed, self.method is not None, weights
        )
        if self.method is None or x is None:
            predictor = Predictor.create(Band(), None, y)
        else:
            from evenband.models.training import train_predictor

            has_estimator = pipeline.estimator is not None
            codes = encode_groups(group_rows(training.frame, names, cut_points)) if names else None
            predictor = train_predictor(
                options, x, y, group_ids, self.method, has_estimator, weights, codes
            )
        frame, fingerprints = training.frame, None
        # A frozen band learns nothing from the training rows, so they may calibrate it too.
        if self.method is not None or not has_frozen(pipeline.estimator):
            fingerprints = Fingerprints.fit(frame, y, group_ids)
        model = SplitModel(
            options,
            pipeline,
            predictor,
            training_row_count=len(y),
            statistics=compute_statistics(pipeline, frame, group_ids),
            fingerprints=fingerprints,
            cut_points=cut_points,
        )
        return NoveltyModel.wrap(model.calibrate(calibration, y if weights is None else None))


def compute_statistics(
    pipeline: FeaturePipeline, frame: pd.DataFrame, group_ids: Ints | None
) -> TrainingStatistics:
    """Return the statistics of a model's parsed training rows."""
    columns = frame[list(pipeline.kinds)]
    if pipeline.encoder is None or not pipeline.feature_indices:
        return TrainingStatistics.fit(columns, group_ids)
    return TrainingStatistics.fit(columns, group_ids, pipeline.encoder.encode(_subsample(frame)))


def _subsample(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.iloc[:: len(frame) // _MAX_STATISTICS_ROWS + 1]


def _resolve_method(options: Options, method: Any, estimator: Any) -> Any:
    """Return the method to train, or None for `split` around an estimator."""
    if estimator is not None and (isinstance(estimator, type) or not hasattr(estimator, "fit")):
        raise EvenbandError(f"estimator must be a scikit-learn regressor, not {estimator!r}.")
    if estimator is not None and options.method == "split":
        if options.training or options.device != "cpu":
            raise EvenbandError(
                "split around an estimator trains no network. Leave out training= and device=."
            )
        return None
    # Training's libraries are slow to import, and a saved model predicts without them.
    from evenband.models.training import choose_method

    return choose_method(options, method, estimator is not None)
