"""The peers for time-ordered tables: LightGBM, with online calibration.

Each trains on the first three quarters of the history, and calibrates on the last. Each is then
given the best of several step sizes and windows in hindsight, which no real forecast could have.
"""

from collections.abc import Callable, Iterable
from typing import Any

import lightgbm
import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.benchmark.datasets.table import Timeline
from evenband.evaluation.metrics import compute_hits, compute_interval_score

OnlinePeer = Callable[[pd.DataFrame, Floats, Timeline, float], tuple[Floats, Floats]]
"""Takes a table's columns, target and timeline, and α.

Returns the bounds without updates and the walk-forward bounds, each of shape (2, rows).
"""

_LAGS = (1, 2, 3, 4, 7, 12)
_SMOOTHING_RATES = (0.1, 0.3, 0.6)
_ACI_STEPS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
# ACI's window is the calibration rows, or a half or a quarter of them.
_WINDOW_DIVISORS, _MIN_WINDOW = (1, 2, 4), 30
_TRACKING_STEPS = (0.03, 0.1, 0.2, 0.3, 0.5, 1, 2, 3)


def run_aci(
    frame: pd.DataFrame, y: Floats, timeline: Timeline, alpha: float
) -> tuple[Floats, Floats]:
    """Run adaptive conformal inference (Gibbs and Candès 2021) on a window of signed errors."""
    x = _encode_features(frame)
    predictions = _fit_lightgbm(x, y, timeline).predict(x)
    return _calibrate_adaptively(
        predictions, predictions[timeline.horizon_slice], y, timeline, alpha
    )


def run_lagged_aci(
    frame: pd.DataFrame, y: Floats, timeline: Timeline, alpha: float
) -> tuple[Floats, Floats]:
    """Run ACI around a model of the change from each series' smoothed level, given its lags."""
    x, series, periods = (
        _encode_features(frame),
        _encode_series(frame, timeline.time),
        timeline.periods,
    )
    means = pd.Series(y).groupby([periods, series]).mean().unstack().ffill()

    def run_with_rate(rate: float) -> tuple[Floats, Floats]:
        level = means.ewm(alpha=rate).mean().shift(1).fillna(y[: timeline.history_length].mean())
        lags = np.stack([means.shift(lag) - level for lag in _LAGS], axis=-1)
        levels = level.to_numpy()
        lagged_features = np.column_stack([x, lags[periods, series]])
        model = _fit_lightgbm(lagged_features, y - levels[periods, series], timeline)
        predictions = levels[periods, series] + model.predict(lagged_features)
        # Without updates, the level and the lags keep their values at the end of the history.
        last_index = periods[timeline.history_length], series[timeline.horizon_slice]
        ahead = levels[last_index] + model.predict(
            np.column_stack([x[timeline.horizon_slice], lags[last_index]])
        )
        return _calibrate_adaptively(predictions, ahead, y, timeline, alpha)

    return min(
        map(run_with_rate, _SMOOTHING_RATES), key=lambda bounds: _score_bounds(bounds[1], y, alpha)
    )


def run_tracked_cqr(
    frame: pd.DataFrame, y: Floats, timeline: Timeline, alpha: float
) -> tuple[Floats, Floats]:
    """Boost both quantiles, and move each by quantile tracking (Angelopoulos et al. 2023)."""
    x, signs = _encode_features(frame), np.array([[-1], [1]])
    models = [
        _fit_lightgbm(x, y, timeline, objective="quantile", alpha=level)
        for level in (alpha / 2, 1 - alpha / 2)
    ]
    quantiles = np.stack([model.predict(x) for model in models])
    scores = signs * (y - quantiles)
    calibration_scores = scores[:, _count_training_rows(timeline) : timeline.history_length]
    initial_margins = np.quantile(
        calibration_scores, 1 - alpha / 2, axis=1, method="higher", keepdims=True
    )

    def walk_forward(step: float) -> Floats:
        margins, bounds = initial_margins, []
        for rows in timeline.list_period_slices():
            bounds.append(quantiles[:, rows] + signs * margins)
            miss_rates = (scores[:, rows] > margins).mean(axis=1, keepdims=True)
            margins = margins + step * calibration_scores.std() * (miss_rates - alpha / 2)
        return np.hstack(bounds)

    ahead = quantiles[:, timeline.horizon_slice] + signs * initial_margins
    return ahead, _select_best_bounds(map(walk_forward, _TRACKING_STEPS), y, alpha)


def _calibrate_adaptively(
    predictions: Floats, ahead: Floats, y: Floats, timeline: Timeline, alpha: float
) -> tuple[Floats, Floats]:
    errors = y - predictions
    calibration_count = timeline.history_length - _count_training_rows(timeline)

    def compute_margins(start: int, window: int, level: float) -> Floats:
        # At a level of 0 the interval spans the window's errors, instead of the whole line.
        tail = min(max(level, 0), 1) / 2
        return np.quantile(errors[start - window : start], [tail, 1 - tail])[:, None]

    def walk_forward(step: float, window: int) -> Floats:
        level, bounds = alpha, []
        for rows in timeline.list_period_slices():
            lower, upper = predictions[rows] + compute_margins(rows.start, window, level)
            bounds.append(np.stack([lower, upper]))
            level += step * (alpha - np.mean(~compute_hits(lower, upper, y[rows])))
        return np.hstack(bounds)

    windows = {
        max(calibration_count // divisor, min(calibration_count, _MIN_WINDOW))
        for divisor in _WINDOW_DIVISORS
    }
    candidates = (walk_forward(step, window) for step in _ACI_STEPS for window in sorted(windows))
    online_bounds = _select_best_bounds(candidates, y, alpha)
    return ahead + compute_margins(timeline.history_length, calibration_count, alpha), online_bounds


def _select_best_bounds(candidates: Iterable[Floats], y: Floats, alpha: float) -> Floats:
    """Return the candidate with the lowest interval score. Bounds that cross are swapped."""
    ordered = (np.sort(bounds, axis=0) for bounds in candidates)
    return min(ordered, key=lambda bounds: _score_bounds(bounds, y, alpha))


def _score_bounds(bounds: Floats, y: Floats, alpha: float) -> float:
    """Return the mean interval score of bounds on the last rows of y."""
    lower, upper = bounds
    return float(compute_interval_score(lower, upper, y[-len(lower) :], alpha).mean())


def _count_training_rows(timeline: Timeline) -> int:
    return int(0.75 * timeline.history_length)


def _fit_lightgbm(x: Floats, y: Floats, timeline: Timeline, **settings: Any) -> Any:
    rows = _count_training_rows(timeline)
    # LightGBM's 20 rows to a leaf would leave a short history with almost no splits.
    min_leaf_rows = int(np.clip(timeline.history_length // 25, 2, 20))
    settings |= {"min_data_in_leaf": min_leaf_rows, "num_threads": 1, "verbose": -1}
    return lightgbm.train(settings, lightgbm.Dataset(x[:rows], y[:rows]))


def _encode_features(frame: pd.DataFrame) -> Floats:
    """Return the columns as numbers, with a date's day of the year, weekday and hour."""
    features = []
    for _, column in frame.items():
        if pd.api.types.is_datetime64_any_dtype(column):
            days = (column - column.min()) / pd.Timedelta(days=1)
            features += [days, column.dt.day_of_year, column.dt.day_of_week, column.dt.hour]
        elif pd.api.types.is_numeric_dtype(column):
            features.append(column)
        else:
            features.append(column.astype("category").cat.codes)
    return pd.concat(features, axis=1).to_numpy(float, na_value=np.nan)


def _encode_series(frame: pd.DataFrame, time: str) -> Any:
    """Return each row's series: its labels, if they identify the rows at each time."""
    labels = list(frame.select_dtypes(["category", "str"]).columns)
    if frame[time].is_unique or frame.duplicated([time, *labels]).any():
        return np.zeros(len(frame), int)
    return frame.groupby(labels, dropna=False).ngroup().to_numpy()


ONLINE_PEERS: dict[str, OnlinePeer] = {
    "aci": run_aci,
    "tracked_cqr": run_tracked_cqr,
    "lagged_aci": run_lagged_aci,
}
