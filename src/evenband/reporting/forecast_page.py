"""The forecast's page. Its size does not grow with the number of series."""

from typing import Any

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.forecasting.backtest import Backtest
from evenband.forecasting.future import format_labels, format_range, format_time
from evenband.forecasting.model import get_forecast
from evenband.reporting.forecast_data import ForecastData
from evenband.reporting.forecast_figures import list_legend_entries, render_fan
from evenband.reporting.forecast_verdict import get_backtest, is_coverage_low, judge_forecast
from evenband.reporting.html import render_template
from evenband.reporting.style import ResponsiveImage

_LARGEST_PANEL_COUNT, _WORST_PANEL_COUNT = 6, 4
_LARGEST_ROW_COUNT, _WORST_ROW_COUNT, _ENDED_ROW_COUNT = 15, 10, 500
# In inches. Two panels fit a desktop page, and one is legible at 390 px.
_PANEL_SIZE, _WIDE_SIZE = (5.0, 2.7), (10.5, 3.6)
# A series' coverage is marked as too low if chance explains it less often than this.
_SIGNIFICANCE = 0.01


def render_forecast_page(data: ForecastData) -> str:
    """Return the verdict, the total, the largest series and those that backtested worst as HTML."""
    model, future, table = data.model, data.future, data.future.table
    backtest = get_backtest(model, future)
    scores = _score_series(data, backtest)
    is_single = len(future.series) == 1
    largest = data.positions_by_size[: 0 if is_single else _LARGEST_ROW_COUNT]
    worst = scores["score"].dropna().nlargest(0 if is_single else _WORST_ROW_COUNT).index.to_numpy()
    largest_panels = largest[:_LARGEST_PANEL_COUNT]
    worst_panels = worst[:_WORST_PANEL_COUNT][~np.isin(worst[:_WORST_PANEL_COUNT], largest_panels)]

    positions = np.r_[largest_panels, worst_panels] if len(largest) else np.zeros(1, np.int64)
    fans = data.compute_fans(positions)
    main_fan = fans[0] if is_single else data.compute_total_fan() if data.has_total else None
    panels = [] if is_single else [(fan.label, render_fan(fan, *_PANEL_SIZE)) for fan in fans]
    ended = future.ended_series[np.argsort(-table.ends[future.ended_series], kind="stable")]
    listed = ended[:_ENDED_ROW_COUNT]
    return render_template(
        "forecast.html",
        target=model.options.target or "the target",
        horizon=len(future.times),
        time_range=format_range(future),
        series_count=len(future.series),
        series_heading=" / ".join(table.series_columns),
        coverage=f"{100 * (1 - data.alpha):.4g}%",
        verdict=judge_forecast(model, future),
        # The first warning is that of the ended series, which have their own section.
        warnings=future.warnings[bool(len(ended)) :],
        legend=list_legend_entries(fans[0]),
        main_image=main_fan
        and ResponsiveImage(render_fan(main_fan, *_WIDE_SIZE), render_fan(main_fan, *_PANEL_SIZE)),
        total=_format_numbers(data.compute_totals()[0]) if model.has_distribution else None,
        largest_panels=panels[: len(largest_panels)],
        worst_panels=panels[len(largest_panels) :],
        largest=_list_totals(data, largest) if data.has_total else [],
        worst=_list_scores(data.format_labels(worst), scores.loc[worst], backtest),
        tested_count=len(scores),
        leads=[] if backtest is None else _list_leads(backtest),
        ended_count=len(ended),
        ended=[
            (label, format_time(table, end))
            for label, end in zip(format_labels(table, listed), table.ends[listed], strict=True)
        ],
    )


def _score_series(data: ForecastData, backtest: Backtest | None) -> pd.DataFrame:
    """Return the backtest's summary of each series that is forecast, indexed by its position."""
    forecast = get_forecast(data.model)
    if backtest is None or forecast is None:
        return pd.DataFrame({"score": np.empty(0)}, pd.RangeIndex(0))
    indices = forecast.get_series_indices(data.frame.iloc[:: len(data.future.times)])
    scores = backtest.summarise(backtest.series)
    scores["periods"] = pd.Series(backtest.periods).groupby(backtest.series).nunique()
    return scores.reindex(indices).reset_index(drop=True).dropna(subset="rows")


def _list_totals(data: ForecastData, positions: Ints) -> list[tuple[str, list[str]]]:
    totals = map(_format_numbers, data.compute_totals(positions))
    return list(zip(data.format_labels(positions), totals, strict=True))


def _list_leads(backtest: Backtest) -> list[dict[str, Any]]:
    summary = backtest.summarise_by_lead()
    ranges = zip(summary["first_lead"], summary["last_lead"], strict=True)
    labels = [str(first) if first == last else f"{first} to {last}" for first, last in ranges]
    return _list_scores(labels, summary.assign(periods=summary["rows"]), backtest)


def _list_scores(
    labels: list[str], scores: pd.DataFrame, backtest: Backtest | None
) -> list[dict[str, Any]]:
    from scipy.stats import binom

    rows = []
    for label, row in zip(labels, scores.to_dict("records"), strict=True):
        assert backtest is not None
        # Forecasts of one period from several origins are not independent.
        miss_count = round((1 - row["coverage"]) * row["periods"])
        p_value = binom.sf(miss_count - 1, row["periods"], backtest.alpha)
        ratio = row["score"] / row["naive_score"] if row["naive_score"] > 0 else np.nan
        rows.append(
            {
                "label": label,
                "rows": f"{row['rows']:,.0f}",
                "coverage": f"{row['coverage']:.0%}",
                "ratio": "" if np.isnan(ratio) else f"{ratio:.2f}",
                "is_low": is_coverage_low(row["coverage"], backtest.alpha)
                and p_value < _SIGNIFICANCE,
            }
        )
    return rows


def _format_numbers(values: Floats) -> list[str]:
    """Format a total and its bounds, with the decimals that the interval's width needs."""
    finite = values[np.isfinite(values)]
    scale = (np.ptp(finite) or np.abs(finite).max() or 1.0) if len(finite) else 1.0
    decimals = 0 if not (values[1:] % 1).any() else int(np.clip(1 - np.log10(scale) // 1, 0, 10))
    return [f"{value:,.{decimals}f}".replace("inf", "∞") for value in values]
