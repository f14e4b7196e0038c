"""Assembles a model from its wrappers, when it is fitted and when it is calibrated again."""

from dataclasses import replace

from evenband.arrays import Ints
from evenband.errors import EvenbandError
from evenband.forecasting.fitting import fit_forecast, select_base_rows
from evenband.forecasting.model import ForecastModel
from evenband.forecasting.periods.preparation import Preparation
from evenband.forecasting.periods.transactions import TransactionLog
from evenband.forecasting.structure import TimeStructure, infer_structure
from evenband.models.dataset import Dataset
from evenband.models.fitting import ModelFitter
from evenband.models.interface import IntervalModel
from evenband.models.options import Options
from evenband.persistence.redaction import redact_model


def fit_model(
    fitter: ModelFitter,
    dataset: Dataset,
    calibration: Dataset | None,
    transactions: TransactionLog | None = None,
) -> IntervalModel:
    """Return the calibrated model of these rows, wrapped in a forecast if they have a time.

    `transactions` is the log that the rows are sums of, with `freq`.
    """
    options = fitter.options
    options.validate_targets(dataset.targets)
    if calibration is None and fitter.is_frozen:
        raise EvenbandError(
            "A frozen model has usually seen the rows given to fit, and calibrating on those "
            "would lose the guarantee. Pass X_cal and y_cal: rows that it has not seen."
        )
    if calibration is not None and options.cv:
        raise EvenbandError("With cv every row calibrates, so leave out X_cal and y_cal, or cv.")
    history, structure, preparation = dataset, None, None
    has_time = options.time is not None or options.forecast_parameters
    if options.time is not False and (has_time or "date" in fitter.pipeline.kinds.values()):
        if calibration is not None:
            history = dataset.concatenate(calibration, fitter.pipeline)
        preparation, history, structure = _prepare_history(options, history, transactions)
    if structure is not None:
        _reject_weights(dataset, calibration)
    if fitter.pipeline.estimator is None:
        sample = select_base_rows(options, structure, dataset)
        if sample is not dataset and structure is not None and not structure.has_covariates:
            # With only a time and a series as features, these learners double the fit time.
            method = replace(fitter.method, without="network+kernel+neighbours+forest")
            fitter = replace(fitter, method=method)
        dataset = sample
    if preparation is None or structure is None:
        return redact_model(fitter.fit(dataset, calibration), history.frame)
    # Zeros are not exchangeable with the user's rows, so only the forecast learns from them.
    model = fitter.fit(
        preparation.drop_excluded(dataset), calibration and preparation.drop_excluded(calibration)
    )
    observed = history.frame.iloc[: len(history) - structure.zero_count]

    def refit(indices: Ints) -> IntervalModel:
        single = replace(options, cv=None)
        return replace(fitter, options=single).fit(history.take(indices[indices < len(observed)]))

    if forecast := fit_forecast(model, history, structure, None if fitter.is_frozen else refit):
        lines = [*preparation.describe(options, structure), *forecast.summary_lines]
        model = ForecastModel(
            model, replace(forecast, preparation=preparation, summary_lines=lines)
        )
    return redact_model(model, observed)


def _prepare_history(
    options: Options, history: Dataset, transactions: TransactionLog | None
) -> tuple[Preparation | None, Dataset, TimeStructure | None]:
    """Return the preparation, the history followed by any zeros, and its structure."""
    preparation, filled = Preparation.fit(options, history, transactions)
    if preparation is not None and preparation.filler is not None:
        options = replace(options, series=preparation.filler.series_columns)
    structure = infer_structure(options, filled)
    zero_count = len(filled) - len(history)
    return preparation, filled, structure and replace(structure, zero_count=zero_count)


def recalibrate_model(model: IntervalModel, dataset: Dataset) -> IntervalModel:
    """Return the model with `dataset` in place of its calibration rows."""
    if isinstance(model, ForecastModel):
        _reject_weights(dataset)
    if model.options.freq is not None:
        raise EvenbandError("A model with freq sums its rows: give them to update, not calibrate.")
    has_groups = dataset.group_ids is not None
    if model.split_models[0].has_groups and not has_groups:
        raise EvenbandError(
            "The model was fitted with groups, so its calibration rows need theirs."
        )
    model = model.map_split_models(lambda split: replace(split, has_groups=has_groups))
    return redact_model(model.calibrate(dataset), dataset.frame)


def _reject_weights(*datasets: Dataset | None) -> None:
    if any(dataset is not None and dataset.weights is not None for dataset in datasets):
        raise EvenbandError(
            "The rows have a time, and a forecast cannot use sample_weight. Fit with time=False, "
            "or --no-time, and the method auto, or split with estimator=."
        )
