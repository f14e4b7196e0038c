"""The lines in which `fit` says how good a forecast is."""

import numpy as np
import pandas as pd

from evenband.forecasting.anomalies import find_incomplete_series, measure_season_strengths
from evenband.forecasting.forecaster import EnsembleForecaster
from evenband.forecasting.state import Forecast
from evenband.forecasting.structure import TimeStructure
from evenband.io.names import format_names

# A season is reported if it explains this share of the detrended variance in this share of series.
_MIN_SEASON_STRENGTH, _MIN_SEASONAL_SERIES_SHARE = 0.2, 0.15


def format_summary(
    forecast: Forecast, structure: TimeStructure, mistyped: pd.Series, alpha: float
) -> list[str]:
    """Return the summary. `mistyped` has the times of the rows that were left out."""
    name, backtest, schema = forecast.time_column, forecast.backtest, structure.schema
    assert backtest is not None
    lines = []
    if len(mistyped):
        lines.append(
            f"The forecast leaves out rows {format_names(mistyped.index.tolist())}, because their "
            f"{name} is far from all others: {format_names([*map(_format_time, mistyped)])}."
        )
    if forecast.forecaster is None:
        return [
            f"A backtest along {name} found no trend, season or change of level, so later rows get "
            "the same intervals. Those hold while nothing changes, and `update` follows a change.",
            *lines,
        ]
    series = f" for each {' and '.join(schema.series_columns)}" if schema.series_columns else ""
    start = _format_time(backtest["period"].iloc[0])
    end = _format_time(structure.frame[schema.time_column].iloc[-1])
    if forecast.series_ends is not None:
        end += ", or after the end of their own series,"
    coverage = np.average(backtest["coverage"], weights=backtest["rows"])
    lines = [
        f"Rows with {name} after {end} get a forecast{series}, with no guarantee.",
        *lines,
        f"In a backtest from {start}, it covered {coverage:.1%} of {backtest['rows'].sum():,} "
        f"forecasts against a target of {100 * (1 - alpha):g}%, and "
        f"{backtest['coverage'].min():.1%} in the worst of {len(backtest)} periods.",
    ]
    if coverage < 1 - 1.5 * alpha:
        lines.append(
            "That is too low: do not rely on these forecasts far ahead. Give the model its actuals "
            "with `update` as they arrive."
        )
    if isinstance(forecast.forecaster, EnsembleForecaster):
        lines += _describe_ensemble(forecast.forecaster)
    return lines


def _describe_ensemble(forecaster: EnsembleForecaster) -> list[str]:
    ensemble, lines = forecaster.ensemble, []
    for row in forecaster.backtest.summarise_by_lead().to_dict("records"):
        first, last = row["first_lead"], row["last_lead"]
        line = f"Lead {first}" if first == last else f"Leads {first} to {last}"
        line += f": {row['coverage']:.1%} covered"
        if np.isfinite(row["score"]):
            line += (
                f", scaled interval score {row['score']:.2f} (seasonal naive: "
                f"{row['naive_coverage']:.1%}, {row['naive_score']:.2f})"
            )
        lines.append(f"{line}.")

    history = ensemble.history
    shares = np.mean(measure_season_strengths(history) > _MIN_SEASON_STRENGTH, axis=0)
    seasons = [
        f"{season.name} ({season.cycle_length} periods)"
        for season, share in zip(history.calendar.seasons, shares, strict=True)
        if share >= _MIN_SEASONAL_SERIES_SHARE
    ]
    lines.append(f"Seasons: {', '.join(seasons) or 'none found'}.")
    ranked = sorted(ensemble.mean_weights.items(), key=lambda item: -item[1])
    lines.append(f"Experts' weights: {', '.join(f'{name} {w:.0%}' for name, w in ranked)}.")
    if len(incomplete := find_incomplete_series(history)):
        names = np.array(["", *forecaster.schema.series_indices], object)[incomplete]
        labels = format_names([name.replace("\x1f", ", ") for name in names])
        lines.append(
            f"The last period{f' of {labels}' if forecaster.schema.series_columns else ''} is far "
            "below its expected value, so it is discounted as incomplete."
        )
    return lines


def _format_time(time: object) -> str:
    return str(time).removesuffix(" 00:00:00") if isinstance(time, pd.Timestamp) else f"{time:.10g}"
