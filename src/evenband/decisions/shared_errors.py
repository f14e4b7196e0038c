"""The variance that a total has from errors that its rows share."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.decisions.means import fit_tilt
from evenband.decisions.reference import (
    bin_column,
    cache_on_model,
    concatenate_columns,
    get_reference,
)
from evenband.forecasting.model import ForecastModel
from evenband.models.interface import IntervalModel

# Errors are correlated in bands of lags, which end at these numbers of periods.
_LAGS = np.r_[0, 2 ** np.arange(21)]


def compute_shared_variance(
    model: IntervalModel, frame: pd.DataFrame, codes: Ints, scales: Floats
) -> Floats:
    """Return the variance that each total has from errors that its rows share.

    All rows share the error of the calibrated mean. Rows that are alike in some column share the
    model's error for that kind of row, and related rows share their group's. Each row takes such an
    error in proportion to its standard deviation.
    """
    reference, errors = get_reference(model), model.error_summary
    assert errors is not None
    tilt = fit_tilt(model)
    if not tilt.scales.any():
        return np.zeros(codes[-1] + 1)
    overall = (errors.standard_error * np.bincount(codes, scales) / tilt.scales.mean()) ** 2

    alike = np.zeros(len(overall))
    for name in frame:
        cells = bin_column(
            concatenate_columns(reference.frame[name], frame[name]), len(reference.y)
        )
        reference_cells, new = np.split(cells, [len(reference.y)])
        baseline = np.bincount(reference_cells, tilt.scales, cells.max() + 1) / tilt.scales.sum()
        variance = _estimate_between_variance(reference_cells, tilt.residuals, tilt.scales)
        alike = np.maximum(alike, variance * _compute_concentration(codes, new, scales, baseline))

    # The model is not told which new rows are related, so it takes them to come in whole groups.
    partners = np.minimum(errors.group_size, np.bincount(codes)) - 1
    related = errors.correlation * partners * np.bincount(codes, scales**2)
    # What an unfamiliar row's scale has beyond the baseline is the error of not knowing its kind.
    unknown = np.sqrt((scales**2 - np.mean(tilt.scales**2)).clip(0))
    for kinds in _iter_novelty_codes(model, frame):
        values = np.where(kinds > 0, unknown, 0)
        alike = np.maximum(
            alike, _compute_concentration(codes, kinds, values, np.zeros(kinds.max() + 1))
        )
    return overall + np.maximum(alike, related)


def _iter_novelty_codes(model: IntervalModel, frame: pd.DataFrame) -> Iterator[Ints]:
    """Yield a code for each new label of a column, or each end of its range. Other rows get 0."""
    if (statistics := model.split_models[0].statistics) is None:
        return
    for cell, rows in statistics.find_novel_cells(frame).items():
        if cell.kind == "new":
            yield np.where(rows, pd.factorize(frame[cell.column])[0] + 1, 0)
    for excess in statistics.compute_range_excess(frame).values():
        yield np.select([excess < 0, excess > 0], [1, 2], 0)


def _estimate_between_variance(cells: Ints, residuals: Floats, scales: Floats) -> float:
    """Return the variance of the error that rows in one cell of a column share, per spread².

    It is the mean product of two residuals in one cell, plus one standard error: a cell's own
    error is there even when the reference rows are too few to show it.
    """
    pairs = (np.bincount(cells, scales) ** 2).sum() - (scales**2).sum()
    if pairs <= 1e-9 * (scales**2).sum():
        return 0.0
    unit = scales.mean()
    residuals = (residuals - scales * residuals.sum() / scales.sum()) / unit
    products = (np.bincount(cells, residuals) ** 2).sum() - (residuals**2).sum()
    squares = (np.bincount(cells, residuals**2) ** 2).sum() - (residuals**4).sum()
    return float((max(products, 0) + np.sqrt(2 * max(squares, 0))) * unit**2 / pairs)


def _compute_concentration(codes: Ints, cells: Ints, scales: Floats, baseline: Floats) -> Floats:
    """Return how much each group is concentrated in few cells, beyond the cells' `baseline` shares.

    It is the sum over pairs of different rows of their scales times (eᵢ − baseline)·(eⱼ −
    baseline), where e marks a row's cell. For a random sample of rows it is about zero.
    """
    pair_codes, pairs = pd.factorize(codes * len(baseline) + cells)
    same_cell = np.bincount(pairs // len(baseline), np.bincount(pair_codes, scales) ** 2)
    total, overlap = np.bincount(codes, scales), np.bincount(codes, scales * baseline[cells])
    every_pair = same_cell - 2 * total * overlap + total**2 * (baseline @ baseline)
    same_row = np.bincount(codes, scales**2 * (1 - 2 * baseline[cells] + baseline @ baseline))
    return (every_pair - same_row).clip(0)


def compute_forecast_covariance(
    model: ForecastModel, frame: pd.DataFrame, codes: Ints, scales: Floats, group_count: int
) -> Floats:
    """Return the variance that each total has from forecast errors that are correlated."""
    periods, series = model.forecast.get_leads_and_series(frame)
    within, across = _compute_pair_products(codes, series, periods, scales)
    within_correlations, across_correlations = _estimate_correlations(model)
    covariances = within_correlations @ within + across_correlations @ across
    return np.bincount(codes, covariances, group_count).astype(float)


@cache_on_model
def _estimate_correlations(model: IntervalModel) -> Floats:
    """Return the backtest errors' correlations within and across series, of shape (2, lag bands).

    A lag beyond the backtests gets the last measured value.
    Rows count by their size, as they do in a total: large series have more of a shared shock in
    them. The backtests have seen few such shocks, so one standard error is added.
    """
    assert isinstance(model, ForecastModel) and model.forecast.backtest_errors is not None
    table = model.forecast.backtest_errors
    errors, sizes = table["error"].to_numpy(), table["size"].to_numpy()
    limit = 4 * np.sqrt(np.mean(errors**2))
    errors, sizes = errors.clip(-limit, limit), sizes / (sizes.max(initial=0) or 1)
    origins, series, periods = table[["origin", "series", "period"]].to_numpy().T
    by_origin = origins[:, None] == np.unique(origins)
    products = _compute_pair_products(origins, series, periods, sizes * errors) @ by_origin
    squares = (_compute_pair_products(origins, series, periods, sizes) * errors**2) @ by_origin
    total = squares.sum(axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        measured = products.sum(axis=-1) / total
        deviations = (products - measured[..., None] * squares) / total[..., None]
    measured += np.sqrt((deviations**2).sum(axis=-1))
    return pd.DataFrame(measured.T).ffill().fillna(0).clip(0, 1).to_numpy().T


def _compute_pair_products(codes: Ints, series: Ints, periods: Ints, values: Floats) -> Floats:
    """Return each row's value times the sum of the other rows' values with the same code.

    The shape is (2, bands of lags, rows): for the row's own series, and for the other series.
    """
    span = 2 * (int(periods.max() - periods.min()) + 1)

    def sum_by_lag(keys: Ints) -> Floats:
        indices = pd.factorize(keys)[0] * span + periods
        order = np.argsort(indices)
        ordered, running = indices[order], np.r_[0, values[order].cumsum()]
        reach = _LAGS.clip(max=span // 2)[:, None]
        last = ordered.searchsorted(indices + reach, "right")
        near = running[last] - running[ordered.searchsorted(indices - reach)] - values
        return np.diff(near, axis=0, prepend=0) * values

    series = pd.factorize(series)[0]
    within = sum_by_lag(codes * (series.max() + 1) + series)
    return np.array([within, sum_by_lag(codes) - within])
