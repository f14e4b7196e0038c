"""The ensemble: experts, their weights, the calibration and the dependence of their errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints
from evenband.core.randomness import create_generator
from evenband.forecasting.anomalies import CleanHistory
from evenband.forecasting.backtest import Backtest
from evenband.forecasting.calibration import (
    LeadCalibration,
    count_independent_errors,
)
from evenband.forecasting.dependence import ErrorDependence
from evenband.forecasting.distribution import NORMAL_QUANTILES, interpolate_quantiles
from evenband.forecasting.experts import (
    Expert,
    SeasonalNaiveExpert,
    SmoothingExpert,
    fit_global_experts,
)
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.means import MeanModel
from evenband.forecasting.pretrained import PretrainedExpert
from evenband.forecasting.request import ForecastRequest
from evenband.forecasting.sampling import (
    choose_cutoffs,
    sample_backtest_request,
    sample_training_request,
)
from evenband.forecasting.weighting import ExpertWeights

_TRAINING_CONTEXT_COUNT, _BACKTEST_CONTEXT_COUNT = 3000, 1500
# A pretrained model takes several hundred times as long for a context as the other experts.
_PRETRAINED_BACKTEST_CONTEXT_COUNT = 256
# Fewer contexts are drawn where they are longer than this.
_FULL_COUNT_CONTEXT_LENGTH = 400
# Where all quantiles are equal, an error is measured in this share of the local scale.
_MIN_SCALE_SHARE = 0.2
# From this multiple of the longest backtested lead on, an outside expert forecasts alone.
_HANDOVER_LEAD_RATIO = 3.0

Backtester = Callable[[ForecastRequest], Floats]
"""Returns an outside expert's quantiles for rows of the history, using nothing after an origin."""


@dataclass(frozen=True)
class Combiner:
    """The weights of some experts, and the calibration of their blend."""

    weights: ExpertWeights
    calibration: LeadCalibration

    @classmethod
    def fit(cls, by_name: Mapping[str, Floats], request: ForecastRequest, rows: Bools) -> Self:
        """Fit to the experts' quantiles for these `rows` of a backtest."""
        series, periods, leads, y = _select(
            rows, request.series, request.periods, request.leads, request.actuals
        )
        quantiles = np.array([each[rows] for each in by_name.values()])
        error_count = count_independent_errors(series, periods, leads)
        weights = ExpertWeights.fit(list(by_name), quantiles, y, leads, error_count)
        floor = request.history.lower_limit
        blended = weights.blend(quantiles, leads, floor)
        return cls(weights, LeadCalibration.fit(blended, y, series, periods, leads, floor))

    def combine(self, by_name: Mapping[str, Floats], request: ForecastRequest) -> Floats:
        """Return the calibrated blend of the experts' quantiles."""
        quantiles = np.array([by_name[name] for name in self.weights.names])
        blended = self.weights.blend(quantiles, request.leads, request.history.lower_limit)
        return self.calibration.apply(blended, request.leads).clip(request.history.lower_limit)


@dataclass(frozen=True)
class EnsemblePrediction:
    """The forecast of a request. `by_expert` has the shape (experts, rows, levels)."""

    quantiles: Floats
    means: Floats
    leads: Ints
    by_expert: Floats


@dataclass(frozen=True)
class Ensemble:
    """Forecasts from a history, with what rolling backtests have taught.

    `combiner` may name more experts than `experts` has. The caller supplies their quantiles,
    because they read more than the history. `fallback_combiner` serves the rows that they decline.
    `mean_weights` has each expert's mean weight over the backtest rows.
    """

    history: SeriesHistory
    experts: list[Expert]
    combiner: Combiner
    fallback_combiner: Combiner | None
    mean_model: MeanModel
    dependence: ErrorDependence
    mean_weights: dict[str, float]

    @property
    def weights(self) -> ExpertWeights:
        return self.combiner.weights

    def request_rows(self, series: Ints, periods: Ints) -> ForecastRequest:
        """Return the request for these rows, each from the last observation before its period."""
        history, origins = self.history, self.history.ends[series]
        origins = np.where(periods > origins, origins, periods - 1)
        return ForecastRequest(history, series, origins, periods - origins)

    def predict(
        self, request: ForecastRequest, supplied: Mapping[str, Floats] | None = None
    ) -> EnsemblePrediction:
        """Return the calibrated quantiles at `LEVELS`, the means, and each expert's quantiles."""
        by_name = _predict_by_name(self.experts, request) | dict(supplied or {})
        quantiles = self.combiner.combine(by_name, request)
        for outside in (supplied or {}).values():
            # An outside expert has been backtested at longer leads than the weights have.
            shares = np.log(request.leads / self.weights.max_lead) / np.log(_HANDOVER_LEAD_RATIO)
            shares = shares.clip(0, 1)[:, None]
            quantiles = np.where(shares > 0, (1 - shares) * quantiles + shares * outside, quantiles)
        if self.fallback_combiner is not None and supplied:
            is_declined = np.isnan(np.hstack(list(supplied.values()))).any(axis=1)
            if is_declined.any():
                fallback = self.fallback_combiner.combine(by_name, request)
                quantiles[is_declined] = fallback[is_declined]
        by_expert = np.array([by_name[name] for name in self.weights.names])
        means = self.mean_model.predict(quantiles, request)
        return EnsemblePrediction(quantiles, means, request.leads, by_expert)

    def update_weights(self, prediction: EnsemblePrediction, y: Floats, issued: Floats) -> Self:
        """Return the ensemble whose weights have learned from `y` and the `issued` quantiles."""
        weights = self.weights.update(
            prediction.by_expert, prediction.leads, y, issued > y[:, None]
        )
        return replace(self, combiner=replace(self.combiner, weights=weights))

    def insert_rows(self, series: Ints, periods: Ints, y: Floats) -> Self:
        """Return the ensemble whose history has these actuals."""
        return replace(self, history=self.history.insert_rows(series, periods, y))


def fit_ensemble(
    history: SeriesHistory,
    alpha: float,
    seed: int,
    pretrained: str | None = None,
    backtesters: Mapping[str, Backtester] | None = None,
    cutoffs: Ints | None = None,
) -> tuple[Ensemble, Backtest, Backtest | None] | None:
    """Return the ensemble, its backtest and that without `backtesters`, if any row can be tested.

    Each fold's experts are fitted on the periods up to its cutoff. A reported backtest is the last
    fold, with weights and a calibration that were learned from the periods before it.
    """
    cutoffs = choose_cutoffs(history) if cutoffs is None else cutoffs
    share = min(_FULL_COUNT_CONTEXT_LENGTH / history.context_length, 1)
    context_count = _PRETRAINED_BACKTEST_CONTEXT_COUNT if pretrained else _BACKTEST_CONTEXT_COUNT
    request = sample_backtest_request(
        history, int(cutoffs[0]), int(share * context_count), create_generator(seed, "backtest")
    )
    if not len(request):
        return None
    generator = create_generator(seed, "global expert")
    training = sample_training_request(history, int(share * _TRAINING_CONTEXT_COUNT), generator)
    known = [
        CleanHistory.from_history(history, cutoff) for cutoff in (*cutoffs, history.ends.max())
    ]
    *by_fold, final = fit_global_experts(training, known, generator)

    fixed: list[Expert] = [SmoothingExpert(), SeasonalNaiveExpert()]
    fixed += [PretrainedExpert(pretrained)] if pretrained else []
    folds = cutoffs.searchsorted(request.origins, "right") - 1
    by_fold_quantiles = [each.predict_quantiles(request) for each in by_fold]
    past_only = {final.name: np.choose(folds[:, None], by_fold_quantiles)} | _predict_by_name(
        fixed, request
    )
    outside = {name: backtest(request) for name, backtest in (backtesters or {}).items()}

    def recalibrate_outside(rows: Bools) -> dict[str, Floats]:
        """Calibrate the outside experts on `rows`, as their final fits are calibrated."""
        y, series, periods, leads = _select(
            rows, request.actuals, request.series, request.periods, request.leads
        )
        return {
            name: LeadCalibration.fit(each[rows], y, series, periods, leads, history.lower_limit)
            .apply(each, request.leads)
            .clip(history.lower_limit)
            for name, each in outside.items()
        }

    is_early, is_valid = (known[index].find_rows(request) for index in (folds.max(), -1))
    by_name = past_only | recalibrate_outside(is_valid)

    def run_last_fold(quantiles: Mapping[str, Floats]) -> Backtest:
        combiner = Combiner.fit(quantiles, request, is_early)
        levels, is_tested = np.array([alpha / 2, 1 - alpha / 2]), folds == folds.max()
        bounds = (
            round_quantiles(interpolate_quantiles(each, levels), history)
            for each in (combiner.combine(quantiles, request), past_only[SeasonalNaiveExpert.name])
        )
        columns = request.series, request.periods, request.leads, request.actuals
        return Backtest(alpha, *_select(is_tested, *columns, request.local.units, *bounds))

    combiner = Combiner.fit(by_name, request, is_valid)
    calibrated = combiner.combine(by_name, request)
    mean_model = MeanModel.fit(known[-1].history, training, request, calibrated)
    errors = request.actuals - mean_model.predict(calibrated, request)
    scales = np.ptp(calibrated, axis=1) / np.ptp(NORMAL_QUANTILES)
    scales = np.maximum(scales, _MIN_SCALE_SHARE * request.local.scales)
    weights = combiner.weights.compute_weights(np.array([*by_name.values()]), request.leads)
    ensemble = Ensemble(
        history=history.trim_to_context(),
        experts=[final, *fixed],
        combiner=combiner,
        fallback_combiner=Combiner.fit(past_only, request, is_valid) if backtesters else None,
        mean_model=mean_model,
        mean_weights=dict(zip(by_name, weights.mean(axis=1).tolist(), strict=True)),
        dependence=ErrorDependence.fit(
            *_select(is_valid, errors, scales, request.series, request.origins, request.leads)
        ),
    )
    backtest = run_last_fold(past_only | recalibrate_outside(is_early))
    return ensemble, backtest, run_last_fold(past_only) if backtesters else None


def round_quantiles(quantiles: Floats, history: SeriesHistory) -> Floats:
    """Return the nearest values that the target can take."""
    quantiles = quantiles.clip(history.lower_limit)
    return quantiles.round() + 0.0 if history.is_integer else quantiles


def _predict_by_name(experts: Sequence[Expert], request: ForecastRequest) -> dict[str, Floats]:
    floor = request.history.lower_limit
    return {expert.name: expert.predict_quantiles(request).clip(floor) for expert in experts}


def _select(rows: Bools, *arrays: np.ndarray) -> Sequence[np.ndarray]:
    return [array[rows] for array in arrays]
