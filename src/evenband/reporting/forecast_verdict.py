"""Whether to trust a forecast, from its backtest and from the actuals that it has had since."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from evenband.forecasting.backtest import Backtest
from evenband.forecasting.forecaster import EnsembleForecaster
from evenband.forecasting.future import FutureRows
from evenband.forecasting.model import get_forecast
from evenband.io.names import format_names
from evenband.models.interface import IntervalModel

# Coverage is too low if the miss rate is this many times `alpha`, as in the summary of `fit`.
_MAX_MISS_RATIO = 1.5
# A verdict needs this many expected misses.
_MIN_EXPECTED_MISSES = 3
# Scores that differ by less than this share count as equal.
_SCORE_TOLERANCE = 0.03


@dataclass(frozen=True)
class Verdict:
    """Three sentences that open the page, and `notes` on what the backtest does not show."""

    status: Literal["trust", "unsure", "failed"]
    headline: str
    evidence: str
    comparison: str
    notes: list[str]


def get_backtest(model: IntervalModel, future: FutureRows) -> Backtest | None:
    """Return the backtest beside seasonal naive's, if there is one, with or without covariates."""
    forecast = get_forecast(model)
    if forecast is None or not isinstance(forecaster := forecast.forecaster, EnsembleForecaster):
        return None
    if future.past_only_columns and forecaster.past_only_backtest is not None:
        return forecaster.past_only_backtest
    return forecaster.backtest


def is_coverage_low(coverage: float, alpha: float) -> bool:
    """Return whether intervals missed too often to be relied on."""
    return 1 - coverage > _MAX_MISS_RATIO * alpha + 1e-9


def judge_forecast(model: IntervalModel, future: FutureRows) -> Verdict:
    """Return the verdict on a forecast of these rows."""
    forecast, backtest = get_forecast(model), get_backtest(model, future)
    assert forecast is not None and forecast.backtest is not None
    alpha, periods, counts = model.options.alpha, forecast.backtest, forecast.update_counts
    row_count, score_ratio, notes = int(periods["rows"].sum()), np.nan, []
    coverage = float(np.average(periods["coverage"], weights=periods["rows"]))
    horizon, max_lead = len(future.times), len(future.times)
    if backtest is not None:
        summary = backtest.summarise().iloc[0]
        alpha, row_count, coverage = backtest.alpha, int(summary["rows"]), summary["coverage"]
        max_lead = int(backtest.leads.max())
        if summary["naive_score"] > 0:
            score_ratio = summary["score"] / summary["naive_score"]
    evidence = (
        f"Its {100 * (1 - alpha):.4g}% intervals covered {coverage:.1%} of {row_count:,} forecasts "
        "in a backtest"
    )
    if backtest is not None:
        # Forecasts of one actual from several origins are not independent.
        row_count = np.unique([backtest.series, backtest.periods], axis=1).shape[1]
    recent_coverage = 1 - (counts.below + counts.above) / max(counts.evaluated, 1)
    if counts.evaluated:
        evidence += f", and {recent_coverage:.1%} of the {counts.evaluated:,} actuals since"
    # Enough actuals since the fit outweigh the backtest.
    if counts.evaluated * alpha >= max(_MIN_EXPECTED_MISSES, row_count * alpha / 2):
        row_count, coverage = counts.evaluated, recent_coverage
    elif counts.evaluated * alpha >= _MIN_EXPECTED_MISSES:
        coverage = min(coverage, recent_coverage)

    if horizon > max_lead:
        notes.append(
            f"The backtest reaches {max_lead:,} periods ahead, so the last {horizon - max_lead:,} "
            "of this horizon are untested."
        )
    if future.past_only_columns:
        notes.append(
            f"The forecast does not use {format_names(future.past_only_columns)}, known only in "
            "the past. If future values are planned, give them with --future."
        )
    status: Literal["trust", "unsure", "failed"] = "unsure"
    if row_count * alpha < _MIN_EXPECTED_MISSES:
        opening = "The history is too short to tell whether to trust this forecast"
    elif is_coverage_low(coverage, alpha):
        status, opening = "failed", "Do not trust this forecast's intervals: they are too narrow"
        notes.insert(0, "Give the model its actuals with evenband update, which widens them.")
    elif forecast.key_kind != "time":
        opening = "This forecast is for single rows, not for the totals of periods"
    elif score_ratio > 1 + _SCORE_TOLERANCE:
        opening = "This forecast's intervals hold, but seasonal naive's scored better"
    elif horizon > max_lead:
        opening = f"Trust this forecast up to {max_lead:,} periods ahead"
    else:
        status, opening = "trust", "Trust this forecast"
    return Verdict(status, f"{opening}.", f"{evidence}.", _compare_scores(score_ratio), notes)


def _compare_scores(ratio: float) -> str:
    baseline = "seasonal naive, which repeats the last season"
    if np.isnan(ratio):
        return f"This model has no backtest beside {baseline}."
    if abs(ratio - 1) <= _SCORE_TOLERANCE:
        return f"Its interval score is about equal to that of {baseline}."
    direction = "better" if ratio < 1 else "worse"
    return f"Its interval score is {abs(ratio - 1):.0%} {direction} than that of {baseline}."
