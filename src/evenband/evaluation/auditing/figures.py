"""The audit's figures. The page adds labels and series names, so matplotlib gets no user text."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from evenband.evaluation.auditing.measurements import Measurements
from evenband.evaluation.auditing.shortfalls import Failure
from evenband.reporting.style import REFERENCE_COLOUR, create_figure, to_png

_BLUE, _BAND, _ABOVE, _BELOW = "#0173b2", "#c3dcef", "#cf222e", "#8250df"


def draw_figures(result: Measurements) -> dict[str, bytes]:
    """Return a PNG for each figure of the whole table that has data, by title."""
    # One series' period would mislead on the axes of all rows.
    failure = next((each for each in result.failures if each.series is None), None)
    plots: dict[str, Callable[[Axes], None]] = {}
    if len(sample := result.plot_samples.get(None, pd.DataFrame())):
        suffix = f", for {len(sample)} rows" if len(sample) < result.bounded.rows else ""
        plots[f"The actual values in the band{suffix}"] = partial(_draw_band, sample, failure)
    if result.by_period is not None:
        plots["Coverage over time"] = partial(_draw_periods, result, failure)
    if len(result.by_width) > 1:
        plots["Coverage by the size of the bounds"] = partial(_draw_widths, result)
    return {title: _render_plot(draw, title) for title, draw in plots.items()}


def draw_series_panels(result: Measurements) -> dict[str, bytes]:
    """Return a PNG of the band of each sampled series, by its description."""
    return {
        name: _render_plot(
            partial(_draw_band, sample, result.series_failures.get(name)), height=3.0
        )
        for name, sample in result.plot_samples.items()
        if name is not None
    }


def _render_plot(draw: Callable[[Axes], None], title: str = "", height: float = 3.8) -> bytes:
    # Two figures of this width fit a desktop page, and one is legible at 390 px.
    with create_figure(5.2, height) as figure:
        axes = figure.subplots()
        axes.set_title(title)
        draw(axes)
        return to_png(figure)


def _draw_band(band: pd.DataFrame, failure: Failure | None, axes: Axes) -> None:
    if "time" in band:
        band = band.sort_values("time")
        x = band["time"]
        _format_time_axis(axes, x)
        _shade_failure(axes, failure, x.iloc[-1])
    else:
        bounds = band[["lower", "upper"]].replace([-np.inf, np.inf], np.nan)
        band = band.loc[bounds.mean(axis=1).sort_values().index]
        x = pd.Series(np.arange(1, len(band) + 1), band.index)
        axes.set_xlabel("Rows, from the lowest bounds to the highest")

    # A one-sided band runs to the edge of the axes.
    values = band[["y", "lower", "upper"]].to_numpy()
    minimum, maximum = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
    lower, upper = band["lower"].clip(lower=minimum), band["upper"].clip(upper=maximum)
    axes.vlines(x, lower, upper, color=_BAND, lw=np.clip(300 / len(band), 1.2, 8))
    above, below = band["y"] > band["upper"], band["y"] < band["lower"]
    outcomes = [
        ("Covered", ~above & ~below, _BLUE, "."),
        ("Above", above, _ABOVE, "^"),
        ("Below", below, _BELOW, "v"),
    ]
    for label, rows, colour, marker in outcomes:
        if rows.any():
            axes.scatter(x[rows], band["y"][rows], 14, colour, marker=marker, label=label, zorder=3)
    axes.set_ylabel("Actual value")
    _add_legend(axes)


def _draw_periods(result: Measurements, failure: Failure | None, axes: Axes) -> None:
    periods = result.by_period
    assert periods is not None
    midpoints = periods["start"] + (periods["end"] - periods["start"]) / 2
    axes.plot(midpoints, periods["coverage"], ".-", color=_BLUE, label="Covered")
    if result.one_sided != "lower":
        axes.plot(midpoints, periods["above"], "^-", color=_ABOVE, ms=3, lw=1, label="Above")
    if result.one_sided != "upper":
        axes.plot(midpoints, periods["below"], "v-", color=_BELOW, ms=3, lw=1, label="Below")
    _shade_failure(axes, failure, periods["end"].iloc[-1])
    axes.axhline(result.target, color=REFERENCE_COLOUR, ls="--")
    axes.set(ylabel="Share of rows (%)", ylim=(-3, 103))
    _format_time_axis(axes, midpoints)
    _add_legend(axes)


def _shade_failure(axes: Axes, failure: Failure | None, last_time: Any) -> None:
    if failure is not None:
        until = last_time if failure.until is None else failure.until
        axes.axvspan(failure.since, until, color=_ABOVE, alpha=0.08, lw=0)


def _draw_widths(result: Measurements, axes: Axes) -> None:
    bins = result.by_width
    errors = [bins["coverage"] - bins["low"], bins["high"] - bins["coverage"]]
    axes.errorbar(bins.index + 1, bins["coverage"], errors, fmt="o", color=_BLUE)
    axes.axhline(result.target, color=REFERENCE_COLOUR, ls="--")
    order = (
        "lowest bound to the highest" if result.one_sided else "narrowest interval to the widest"
    )
    axes.set(xlabel=f"Bins, from the {order}", ylabel="Coverage (%)", xticks=bins.index + 1)
    axes.set_ylim(min(bins["low"].min(), result.target) - 5, 101)


def _format_time_axis(axes: Axes, times: "pd.Series[Any]") -> None:
    if times.dtype.kind != "M":
        axes.set_xlabel("Time")
        return
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _add_legend(axes: Axes) -> None:
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False, markerscale=1.6)
