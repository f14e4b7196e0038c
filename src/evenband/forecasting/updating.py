"""Updates a model with actuals, without training it again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.errors import EvenbandError
from evenband.features import parsing
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import get_column
from evenband.features.rows import Rows, as_frame, as_vector, take, validate_row_values
from evenband.forecasting import identity
from evenband.forecasting.forecaster import EnsembleForecaster
from evenband.forecasting.regression.forecaster import Forecaster
from evenband.forecasting.regression.schema import TimeSeriesSchema, to_floats
from evenband.forecasting.state import Forecast
from evenband.forecasting.tracking import DriftTracker
from evenband.io.names import normalize_name
from evenband.models.dataset import Dataset
from evenband.models.interface import IntervalModel
from evenband.models.prediction import Prediction

# In lengths of the history. After a mistyped year, every true actual would count as stale.
_MAX_TIME_JUMP = 10
# A gap of this many days is a mistyped year if this share of the batch precedes it.
_MIN_MISTYPED_YEAR_DAYS, _MIN_UNAFFECTED_SHARE = 300, 0.75
# A batch this many times the median of the last few is a backlog, and is replayed in chunks.
_BACKLOG_RATIO, _BATCH_HISTORY_LENGTH = 5, 5
_MIN_CHUNK_SIZE, _MAX_CHUNK_COUNT = 10, 100


@dataclass(frozen=True)
class _Actuals:
    """Typed rows with their targets, times and issued `bounds` (rows, 2), NaN where not given."""

    frame: pd.DataFrame
    y: Floats
    times: Floats
    bounds: Floats

    def take(self, indices: Ints) -> _Actuals:
        if np.array_equal(indices, np.arange(len(self.y))):
            return self
        frame = self.frame.iloc[indices]
        return _Actuals(frame, self.y[indices], self.times[indices], self.bounds[indices])


def update_forecast(
    model: IntervalModel, forecast: Forecast | None, rows: Rows, actuals: Any
) -> Forecast | None:
    """Return the `forecast` of the base `model`, updated with these actuals.

    Parameters
    ----------
    rows : in any order. Rows from an earlier call do not count again. If they have the issued
        `lower` and `upper`, each actual is evaluated against those, and otherwise against the
        interval that the model gives before this update.
    actuals : one for each row. Rows with a missing actual are skipped.
    """
    actuals = validate_row_values(actuals, rows, "y")
    indices = np.flatnonzero(pd.notna(actuals))
    if not len(indices):
        return forecast
    if len(indices) < len(actuals):
        rows, actuals = take(rows, indices), actuals[indices]
    frame, y = model.pipeline.parse_frame(rows), as_vector(actuals, rows, "y")
    if not isinstance(rows, pd.DataFrame):
        frame = frame.set_axis(indices)
    model.options.validate_targets(y)
    forecast = identity.add_series_columns(_complete_forecast(model, forecast), frame, y)

    keys, is_first = _identify_actuals(model, forecast, rows, frame, y)
    previous, previous_clipped = forecast.observation_log.look_up(keys)
    is_new = is_first & np.isnan(previous)
    is_corrected = is_first & ~is_new & (previous != y)
    counts = replace(
        forecast.update_counts,
        new=forecast.update_counts.new + int(is_new.sum()),
        corrected=forecast.update_counts.corrected + int(is_corrected.sum()),
        repeated=forecast.update_counts.repeated + int(np.sum(~is_new & ~is_corrected)),
    )
    forecast = replace(forecast, update_counts=counts)

    # Without a time column, every row is later than the history, in the order of the batch.
    times = (
        np.full(len(y), np.inf)
        if forecast.time_column is None
        else to_floats(frame[forecast.time_column])
    )
    batch = _Actuals(frame, y, times, _parse_issued_bounds(model, rows))
    if model.options.time is None and forecast.key_kind != "time":
        old_count = np.sum(times[is_new] < forecast.recent_start)
        if old_count > max(is_new.sum() / 2, identity.MIN_DISTINCTIVE_ROWS):
            forecast = replace(forecast, is_unordered=True)

    order, clipped = np.argsort(times, kind="stable"), y.copy()
    is_later = times > forecast.get_history_ends(frame)
    is_drift = is_new & (is_later | forecast.is_unordered)
    if forecaster := forecast.forecaster or forecast.standby_forecaster:
        is_forecast = is_later if forecast.is_unordered else ~np.isnan(times)
        if (mask := is_corrected & is_forecast).any():
            table = forecaster.schema.encode(frame[mask])
            forecaster = forecaster.correct_actuals(table, previous_clipped[mask], y[mask])
        updated = replace(forecast, forecaster=forecaster)
        if len(indices := order[(is_new & is_forecast)[order]]):
            updated, clipped[indices] = _update_forecaster(model, updated, batch.take(indices))
        if forecast.forecaster is None:
            assert isinstance(updated.forecaster, Forecaster)
            forecast = replace(forecast, standby_forecaster=updated.forecaster)
        else:
            forecast, is_drift = updated, is_drift & ~is_forecast
    if is_drift.any():
        indices = np.flatnonzero(is_drift) if forecast.is_unordered else order[is_drift[order]]
        forecast = _update_drift(model, forecast, batch.take(indices))

    if forecast.series_table is not None:
        columns = forecast.forecaster.schema.series_columns if forecast.forecaster else ()
        forecast = replace(
            forecast, series_table=forecast.series_table.insert_rows(frame, y, columns)
        )
    mask = is_new | is_corrected
    sizes = [*forecast.batch_sizes, int(is_new.sum())] if is_new.any() else forecast.batch_sizes
    return replace(
        forecast,
        observation_log=forecast.observation_log.insert(keys[mask], y[mask], clipped[mask]),
        batch_sizes=sizes[-_BATCH_HISTORY_LENGTH:],
    )


def update_after_calibration(
    model: IntervalModel, forecast: Forecast, dataset: Dataset
) -> Forecast:
    """Return the updated forecast of a base `model` that was calibrated again on these rows.

    The new calibration replaces the drift state. The forecaster is updated with the rows after
    `Forecast.history_end`, which then advances to the latest of them.
    """
    forecast, frame = replace(forecast, drift_tracker=None, is_unordered=False), dataset.frame
    if not len(indices := np.flatnonzero(forecast.get_forecast_mask(frame))):
        return forecast
    end = float(to_floats(frame[forecast.time_column])[indices].max())
    updated = update_forecast(model, forecast, frame.iloc[indices], dataset.targets[indices])
    return replace(updated or forecast, history_end=max(end, forecast.history_end))


def _complete_forecast(model: IntervalModel, forecast: Forecast | None) -> Forecast:
    """Return the model's forecast. What `fit` did not record is inferred from `model.reference`."""
    reference = model.reference
    if reference is None:
        return forecast or Forecast(key_kind="batch")
    if forecast is None:
        is_duplicate = pd.concat([reference.frame, pd.Series(reference.y)], axis=1).duplicated()
        return Forecast(key_kind="batch" if is_duplicate.mean() > 0.002 else "row")
    if forecast.constant_columns is None and forecast.key_kind == "time" and forecast.forecaster:
        schema = forecast.forecaster.schema
        frame = reference.frame.drop(
            columns=[*schema.series_columns, *schema.label_indices], errors="ignore"
        )
        return replace(forecast, constant_columns=identity.find_constant_columns(frame))
    return forecast


def _identify_actuals(
    model: IntervalModel, forecast: Forecast, rows: Rows, frame: pd.DataFrame, y: Floats
) -> tuple[Ints, Bools]:
    """Return each actual's key, and a mask that leaves one row for each key."""
    keys = identity.compute_keys(forecast, frame, y)
    if forecast.key_kind != "time" or forecast.time_column is None:
        return keys, np.ones(len(y), bool)
    # The history may have several actuals for a key, and may be given again as it was.
    indices = np.flatnonzero(~forecast.observation_log.match_duplicates(keys, y))
    if frame[forecast.time_column].dtype.kind == "M":
        schema = model.pipeline.schema
        parser = schema.columns.get(forecast.time_column) if schema else None
        zone = None if parser is None else next(iter(parser.daylight_zones), parser.zone)
        cells = get_column(as_frame(model.pipeline.select_columns(rows)), forecast.time_column)
        times = pd.Series(frame[forecast.time_column].iloc[indices])
        if times.dt.tz is None:
            keys[indices] = identity.separate_repeated_hour(
                forecast, keys[indices], y[indices], times, cells.iloc[indices], zone
            )
    identity.require_one_actual(forecast, frame.iloc[indices], keys[indices], y[indices])
    is_first = np.zeros(len(y), bool)
    is_first[indices[np.unique(keys[indices], return_index=True)[1]]] = True
    return keys, is_first


def _update_forecaster(
    model: IntervalModel, forecast: Forecast, batch: _Actuals
) -> tuple[Forecast, Floats]:
    """Return the forecast after a batch in time order, and the actuals with outliers clipped."""
    assert forecast.forecaster is not None
    schema = forecast.forecaster.schema.add_series(batch.frame)
    forecaster = forecast.forecaster.extend_schema(schema)
    _reject_mistyped_time(batch, max(forecaster.latest_time, forecast.history_end), schema)
    forecast = replace(forecast, forecaster=forecaster)
    prediction = forecast.predict_with_forecaster(model, batch.frame)
    initial_bounds, is_later = (
        _compute_bounds(model, prediction),
        batch.times > forecast.get_history_ends(batch.frame),
    )
    chunks, clipped = _split_backlog(forecast, batch.times), np.empty(len(batch.y))
    for indices in chunks:
        chunk = batch.take(indices)
        if len(chunks) > 1:
            prediction = forecast.predict_with_forecaster(model, chunk.frame)
        excess = _compute_excess_misses(
            model, prediction, chunk, initial_bounds[indices], forecaster.floor
        )
        tracker = forecast.quantile_tracker
        if (mask := is_later[indices]).any():
            labels = model.split_models[0].group_rows(
                chunk.frame if mask.all() else chunk.frame[mask]
            )
            tracker = tracker.track(excess[mask], labels)
            if isinstance(forecaster, EnsembleForecaster) and len(schema.series_indices) > 1:
                tracker = tracker.track_series(excess[mask], prediction.batch.table.series[mask])
        if isinstance(forecaster, EnsembleForecaster):
            forecaster, clipped[indices] = forecaster.update(
                prediction.batch, chunk.y, prediction.multipliers
            )
        else:
            forecaster, clipped[indices] = forecaster.update(prediction.batch, chunk.y)
        forecast = replace(forecast, forecaster=forecaster, quantile_tracker=tracker)
    return _count_misses(forecast, batch, initial_bounds, is_later), clipped


def _reject_mistyped_time(batch: _Actuals, latest: float, schema: TimeSeriesSchema) -> None:
    """Raise an error if a time in the sorted batch follows an implausible gap."""
    differences, column = (
        np.diff(batch.times.clip(latest), prepend=latest),
        batch.frame[schema.time_column],
    )
    index, limit = int(differences.argmax()), _MAX_TIME_JUMP * schema.span
    if column.dtype.kind == "M":
        is_isolated = index >= _MIN_UNAFFECTED_SHARE * len(differences)
        typical = _MAX_TIME_JUMP * schema.step if is_isolated else 2 * schema.span
        limit = min(limit, max(typical, _MIN_MISTYPED_YEAR_DAYS))
    if differences[index] > limit:
        raise EvenbandError(
            f"{schema.time_column!r} is {column.iloc[index]} in row {column.index[index]}, which "
            f"is later than every other actual by {differences[index] / schema.step:,.0f} periods. "
            "Correct it, or fit again on recent rows."
        )


def _update_drift(model: IntervalModel, forecast: Forecast, batch: _Actuals) -> Forecast:
    """Return the forecast after a batch in order of arrival, for rows with no forecaster."""
    prediction = forecast.predict_with_drift(model, batch.frame)
    drift = forecast.drift_tracker or DriftTracker(_estimate_half_width(model, prediction, batch.y))
    floor = 0.0 if model.reference is not None and model.reference.y.min() == 0 else -np.inf
    initial_bounds = _compute_bounds(model, prediction)
    chunks = _split_backlog(forecast, np.arange(len(batch.y), dtype=float))
    for indices in chunks:
        chunk = batch.take(indices)
        if len(chunks) > 1:
            prediction = forecast.predict_with_drift(model, chunk.frame)
        excess = _compute_excess_misses(model, prediction, chunk, initial_bounds[indices], floor)
        tracker = drift.quantile_tracker.track(
            excess, model.split_models[0].group_rows(chunk.frame)
        )
        drift = replace(drift.update(chunk.y - prediction.base.point), quantile_tracker=tracker)
        forecast = replace(forecast, drift_tracker=drift)
    return _count_misses(forecast, batch, initial_bounds, np.ones(len(batch.y), bool))


def _split_backlog(forecast: Forecast, times: Floats) -> list[Ints]:
    """Return the indices of each chunk of a batch. Rows with equal sorted `times` stay together.

    Only a batch far larger than the recent ones is split. A model that always gets large batches
    must track the intervals that it issues for them, or it loses the long-run guarantee.
    """
    sizes = [0] * _BATCH_HISTORY_LENGTH + forecast.batch_sizes
    chunk_size = max(np.median(sizes[-_BATCH_HISTORY_LENGTH:]), _MIN_CHUNK_SIZE)
    if len(times) < _BACKLOG_RATIO * chunk_size:
        return [np.arange(len(times))]
    chunk_count = min(int(len(times) // chunk_size), _MAX_CHUNK_COUNT)
    starts = times.searchsorted(times[np.arange(chunk_count) * len(times) // chunk_count])
    return np.split(np.arange(len(times)), np.unique(starts)[1:])


def _estimate_half_width(model: IntervalModel, prediction: Prediction, y: Floats) -> float:
    """Return the mean half-width of the finite intervals, or else the mean absolute error."""
    errors = np.abs(y - prediction.point)
    if model.reference is not None:
        prediction = model.predict(model.reference.frame.iloc[::10])
    lower, upper = prediction.interval(model.options.alpha)
    widths = (upper - lower)[np.isfinite(upper - lower)]
    return float(widths.sum() / (2 * max(len(widths), 1)) or errors.mean() or 1.0)


def _compute_bounds(model: IntervalModel, prediction: Prediction) -> Floats:
    return model.options.clip(np.column_stack(prediction.interval(model.options.alpha)))


def _compute_excess_misses(
    model: IntervalModel,
    prediction: Prediction,
    chunk: _Actuals,
    initial_bounds: Floats,
    floor: float,
) -> Floats:
    """Return miss − α/2 for each row and tail.

    Issued bounds are shifted by as much as earlier chunks have moved the model's `initial_bounds`.
    """
    bounds = _compute_bounds(model, prediction)
    with np.errstate(invalid="ignore"):
        shifts = np.nan_to_num(bounds - initial_bounds, posinf=0, neginf=0)
    lower, upper = np.where(np.isnan(chunk.bounds), bounds, chunk.bounds + shifts).T
    misses = np.column_stack([chunk.y < lower, chunk.y > upper])
    # A bound at the limit of the target's range cannot be missed, so it must not lower θ.
    minimum, maximum = model.options.clip(np.array([floor, np.inf]))
    is_informative = misses | np.column_stack([lower > minimum, upper < maximum])
    return (misses - model.options.alpha / 2) * is_informative


def _count_misses(
    forecast: Forecast, batch: _Actuals, initial_bounds: Floats, mask: Bools
) -> Forecast:
    """Return the forecast with the misses of the rows in `mask` added to its counts."""
    lower, upper = np.where(np.isnan(batch.bounds), initial_bounds, batch.bounds).T
    counts = replace(
        forecast.update_counts,
        evaluated=forecast.update_counts.evaluated + int(mask.sum()),
        below=forecast.update_counts.below + int(np.sum(mask & (batch.y < lower))),
        above=forecast.update_counts.above + int(np.sum(mask & (batch.y > upper))),
    )
    return replace(forecast, update_counts=counts)


def _parse_issued_bounds(model: IntervalModel, rows: Rows) -> Floats:
    """Return the `lower` and `upper` that `predict` added to these rows, or NaN without them."""
    frame, names = as_frame(rows), []
    available = {*map(normalize_name, frame.columns)} - {*map(normalize_name, model.pipeline.names)}
    for name in ("lower", "upper"):
        # `evenband predict` adds the prefix if the table has a column of that name.
        names += [each for each in (f"evenband_{name}", name) if each in available][:1]
    if len(names) < 2:
        return np.full((len(rows), 2), np.nan)
    decimal: Any = "," if model.pipeline.parse_options.decimal == "," else None
    options = ParseOptions.from_frame(frame).with_defaults(ParseOptions(decimal))
    lower, upper = (
        parsing.parse_numbers(get_column(frame, n), options, infinite=True) for n in names
    )
    if (is_reversed := lower > upper).any():
        raise EvenbandError(
            f"{names[0]!r} exceeds {names[1]!r} in row {frame.index[int(is_reversed.argmax())]}. "
            "Correct these columns, or remove them if they are not the issued bounds."
        )
    return np.column_stack([lower, upper])
