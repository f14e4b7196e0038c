"""The forecaster on arrays: fitted by backtests, and updated with actuals."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Floats
from evenband.forecasting.regression.blending import BlendInputs, ExpertBlender, ResidualFeatures
from evenband.forecasting.regression.error_scale import ErrorScaleModel, PointForecasts
from evenband.forecasting.regression.schema import EncodedRows, TimeSeriesSchema, take_or_first
from evenband.forecasting.regression.smoothing import (
    ExponentialSmoother,
    SmootherState,
    compute_decay,
)
from evenband.forecasting.regression.structural import StructuralRegressor

# An outlier is over this many mean errors from its series' level.
_OUTLIER_THRESHOLD = 5.0


@dataclass(frozen=True)
class TargetTransform:
    """The target transform: "linear", "root" or "log". The last is asinh(y / `scale`)."""

    name: str
    scale: float

    def apply(self, y: Floats) -> Floats:
        y = y / self.scale
        if self.name == "root":
            return np.sign(y) * np.sqrt(np.abs(y))
        return np.arcsinh(y) if self.name == "log" else y

    def invert(self, z: Floats) -> Floats:
        if self.name == "root":
            return self.scale * z * np.abs(z)
        return self.scale * (np.sinh(z.clip(-200, 200)) if self.name == "log" else z)


@dataclass(frozen=True)
class ExpertSet:
    """Several predictions for each row, and the exponential means of their errors.

    Attributes
    ----------
    noise_scales : the scale of each series' noise. Series 0 is a new one.
    shrinkage : for each expert, the row count at which a series' mean error is shrunk by half.
    between_series_std : the standard deviation of the series' levels.
    """

    regressor: StructuralRegressor
    residual_features: ResidualFeatures
    levels: ExponentialSmoother
    noise_scales: Floats
    shrinkage: Floats
    between_series_std: float

    def predict(
        self, schema: TimeSeriesSchema, table: EncodedRows, base_predictions: Floats | None
    ) -> Floats:
        """Return each expert's predictions. `base_predictions` replace those of the trees."""
        return substitute_base_predictions(self.regressor.predict(schema, table), base_predictions)

    def get_noise_scales(self, table: EncodedRows) -> Floats:
        return take_or_first(self.noise_scales, table.series)

    def get_outlier_limits(self, table: EncodedRows) -> Floats:
        """Return the distance from its series' level beyond which an error is an outlier."""
        return _OUTLIER_THRESHOLD * self.get_noise_scales(table)

    def build_inputs(
        self,
        schema: TimeSeriesSchema,
        table: EncodedRows,
        predictions: Floats,
        state: SmootherState,
    ) -> BlendInputs:
        level, terms = self.residual_features.compute(state, self.shrinkage)
        is_known = np.isfinite(state.latest)
        latest = np.where(
            is_known, state.latest, max(self.levels.last_times[0], self.regressor.end_time)
        )
        lead = np.abs(table.time - latest).clip(schema.step, 100 * schema.span)
        return BlendInputs(
            predictions, predictions + level, terms, lead, self.get_noise_scales(table), is_known
        )


@dataclass(frozen=True)
class ForecastBatch:
    """The forecasts for some rows, with the intermediate values that `Forecaster.update` needs.

    The quantile at a level is `centre` plus the scaled error there, times the scale of its tail.
    """

    table: EncodedRows
    inputs: BlendInputs
    by_expert: Floats
    centre: Floats
    baseline: Floats
    scales: Floats


@dataclass(frozen=True)
class Forecaster:
    """Experts, their blender and an error scale model, on the transformed target.

    `floor` is the target's minimum: 0 or −∞. `missing_value_error` is the error that a missing
    value adds, for each column.
    """

    schema: TimeSeriesSchema
    transform: TargetTransform
    floor: float
    experts: ExpertSet
    blender: ExpertBlender
    error_scale: ErrorScaleModel
    missing_value_error: Floats | None

    @property
    def latest_time(self) -> float:
        """The time of the latest actual."""
        return float(self.experts.levels.last_times[0])

    def get_missing_error_shares(self, batch: ForecastBatch) -> Floats:
        """Return the error that each row's missing values add, over its whole error scale."""
        if self.missing_value_error is None:
            return np.zeros(len(batch.table))
        variances = self.schema.find_missing(batch.table) @ self.missing_value_error**2
        return np.sqrt(variances) / batch.scales.mean(axis=1).clip(1e-300)

    def predict(self, table: EncodedRows, base_predictions: Floats | None = None) -> ForecastBatch:
        """Forecast rows. `base_predictions` are those of the user's model, if there is one."""
        transformed = None if base_predictions is None else self.transform.apply(base_predictions)
        predictions = self.experts.predict(self.schema, table, transformed)
        state = self.experts.levels.get_state(table)
        return self.predict_from_inputs(
            table, self.experts.build_inputs(self.schema, table, predictions, state)
        )

    def predict_from_inputs(self, table: EncodedRows, inputs: BlendInputs) -> ForecastBatch:
        by_expert = self.blender.predict_by_expert(inputs)
        centre = self.blender.combine(by_expert, inputs.lead)
        forecasts = PointForecasts(table, centre, inputs.lead, inputs.noise_scale)
        baseline, scales = self.error_scale.predict_scales(self.schema, forecasts)
        extra_variance = self.experts.between_series_std**2 * ~inputs.known
        if self.missing_value_error is not None:
            extra_variance = (
                extra_variance + self.schema.find_missing(table) @ self.missing_value_error**2
            )
        scales = np.sqrt(scales**2 + 0.7 * extra_variance[:, None])
        return ForecastBatch(table, inputs, by_expert, centre, baseline, scales)

    def compute_quantiles(
        self, batch: ForecastBatch, levels: Floats, multipliers: Floats | float = 1.0
    ) -> Floats:
        """Return quantiles in the target's units, with each tail's scale times `multipliers`."""
        errors, scales = self.error_scale.get_error_quantiles(levels), batch.scales * multipliers
        z = batch.centre[:, None] + errors * np.where(errors < 0, scales[:, :1], scales[:, 1:])
        return np.maximum(self.transform.invert(z), self.floor)

    def update(self, batch: ForecastBatch, y: Floats) -> tuple[Self, Floats]:
        """Return the updated forecaster, and `y` with outliers clipped. Rows are in time order."""
        z, table, inputs = self.transform.apply(y), batch.table, batch.inputs
        experts = replace(self.experts, levels=self.experts.levels.copy(self.schema.size))
        elapsed = max(table.time[-1] - experts.levels.last_times[0], 0)
        adjustments = experts.levels.add(
            table, z[:, None] - inputs.expert_predictions, experts.get_outlier_limits(table)
        )
        clipped = self.transform.invert(z + adjustments)
        floor = self.floor if y.min() >= self.floor else -np.inf
        updated = replace(self, experts=experts, floor=floor)
        # Only out-of-sample forecasts of known series update the blender and the error scale.
        rows = np.flatnonzero(inputs.known & (table.time > experts.regressor.end_time))
        if not len(rows):
            return updated, clipped
        decay = compute_decay(elapsed, self.schema.span / 3)
        blender = self.blender.update(inputs.take(rows), z[rows], batch.by_expert[rows], decay)
        ratios = np.abs(z - batch.centre)[rows] / batch.baseline[rows]
        scale_model = self.error_scale.update(table.take(rows), ratios)
        return replace(updated, blender=blender, error_scale=scale_model), clipped

    def correct_actuals(self, table: EncodedRows, old: Floats, new: Floats) -> Self:
        """Return the forecaster whose levels hold the `new` actuals in place of the `old`."""
        levels = self.experts.levels.copy(self.schema.size)
        levels.shift(table, self.transform.apply(new) - self.transform.apply(old))
        return replace(self, experts=replace(self.experts, levels=levels))

    def extend_schema(self, schema: TimeSeriesSchema) -> Self:
        """Return the forecaster with state allocated for the new series of `schema`."""
        if schema is self.schema:
            return self
        experts = replace(self.experts, levels=self.experts.levels.copy(schema.size))
        scale_model = replace(
            self.error_scale, recent_errors=self.error_scale.recent_errors.copy(schema.size)
        )
        return replace(self, schema=schema, experts=experts, error_scale=scale_model)


def substitute_base_predictions(predictions: Floats, base_predictions: Floats | None) -> Floats:
    return (
        predictions
        if base_predictions is None
        else np.column_stack([predictions[:, :3], base_predictions])
    )
