"""Applies a `Redactor` to every part of a model that stores cells of the table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import pandas as pd

from evenband.features.digests import digest_label
from evenband.features.redaction import Redactor, find_common_labels, find_stored_strings
from evenband.forecasting.forecaster import EnsembleForecaster
from evenband.forecasting.model import ForecastModel, get_forecast
from evenband.forecasting.regression.forecaster import Forecaster
from evenband.models.grouping import get_coverage_names
from evenband.models.interface import IntervalModel
from evenband.models.split import SplitModel
from evenband.models.training_statistics import MAX_REFERENCE_ROWS

AnyForecaster = TypeVar("AnyForecaster", bound=EnsembleForecaster | Forecaster | None)


def redact_model(model: IntervalModel, frame: pd.DataFrame | None = None) -> IntervalModel:
    """Return the model without its unused columns and the text of its rare labels.

    `frame` has the parsed rows in which labels are counted. It defaults to the reference rows.
    Calling it again, as after a new calibration, removes nothing that the first call retained.
    """
    folds, pipeline = model.split_models, model.pipeline
    if frame is None:
        frames = [fold.reference.frame for fold in folds if fold.reference is not None]
        frame = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    clear_columns, forecast_columns = set(get_coverage_names(model.options, pipeline)), set()
    if (forecast := get_forecast(model)) is not None:
        forecast_columns.add(forecast.time_column)
        for forecaster in filter(None, (forecast.forecaster, forecast.standby_forecaster)):
            clear_columns.update(forecaster.schema.series_columns)
            forecast_columns.update(
                forecaster.schema.numeric_columns, forecaster.schema.label_indices
            )

    unused = pipeline.unused_columns
    if unused is None and len(frame):
        probe_rows = frame.iloc[:: len(frame) // MAX_REFERENCE_ROWS + 1]
        unused = [name for name in pipeline.names if name not in clear_columns | forecast_columns]
        for fold in folds:
            unused = fold.pipeline.find_unused_columns(probe_rows, unused)
    unused = unused and [name for name in unused if name not in clear_columns]
    common = find_common_labels(frame.drop(columns=unused or [])) | {
        *(pipeline.common_labels or ())
    }
    custom_steps = [(fold.pipeline.preprocessor, fold.pipeline.estimator) for fold in folds]
    stored = find_stored_strings(custom_steps) if pipeline.has_custom_parser else set()
    redactor = Redactor(common | stored, clear_columns, unused or (), _derive_salts(folds))
    samples = {
        id(fold): (sample, fold.pipeline.redact_frame(redactor, sample.frame))
        for fold in folds
        if (sample := fold.reference and fold.reference.subsample(MAX_REFERENCE_ROWS // len(folds)))
    }

    def redact_fold(fold: SplitModel) -> SplitModel:
        pipeline, reference = fold.pipeline, None
        if id(fold) in samples:
            # Every fold also predicts the first fold's reference rows.
            pairs = [samples[key] for key in dict.fromkeys([next(iter(samples)), id(fold)])]
            pipeline = pipeline.register_aliases(
                pd.concat([sample.frame for sample, _ in pairs]),
                pd.concat([redacted for _, redacted in pairs]),
            )
            sample, redacted = samples[id(fold)]
            reference = sample.replace_frame(redacted, pipeline)
        pipeline = replace(pipeline, common_labels=sorted(common), unused_columns=unused)
        return replace(
            fold,
            pipeline=pipeline.redact(redactor, frame),
            statistics=fold.statistics and fold.statistics.redact(redactor),
            reference=reference,
        )

    model = model.map_split_models(redact_fold)
    if isinstance(model, ForecastModel):
        forecast = model.forecast
        forecast = replace(
            forecast,
            forecaster=_redact_forecaster(forecast.forecaster, redactor),
            standby_forecaster=_redact_forecaster(forecast.standby_forecaster, redactor),
            series_table=forecast.series_table and forecast.series_table.redact(redactor),
        )
        model = replace(model, forecast=forecast)
    return model


def _derive_salts(folds: Sequence[SplitModel]) -> dict[str, str]:
    """Return a digest of all the reference cells of each column of text. It is never stored."""
    statistics, reference = folds[0].statistics, folds[0].reference
    if statistics is None or reference is None:
        return {}
    return {
        name: digest_label(repr(reference.frame[name].tolist()))
        for name in statistics.open_columns
        if not any(fold.statistics and name in fold.statistics.labels for fold in folds)
    }


def _redact_forecaster(forecaster: AnyForecaster, redactor: Redactor) -> AnyForecaster:
    if forecaster is None:
        return forecaster
    labels = {
        name: dict(zip(redactor.redact_labels(name, codes), codes.values(), strict=True))
        for name, codes in forecaster.schema.label_indices.items()
    }
    redacted: Any = forecaster.extend_schema(replace(forecaster.schema, label_indices=labels))
    return redacted
