"""Draws a history and a fan of intervals. Labels are never parsed as mathtext."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evenband.errors import EvenbandError
from evenband.io.cells import format_cell
from evenband.io.names import format_names, normalize_name
from evenband.reporting.forecast_data import Fan, ForecastData
from evenband.reporting.style import create_figure, to_png

_HISTORY_COLOUR, _POINT_COLOUR = "#39434d", "#01568a"
_BAND_COLOURS = ("#cfe4f4", "#a3cbe9", "#72afdb")
# For ticks that are years, months, days, hours, minutes and seconds apart.
_DATE_FORMATS = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"]
_DATE_ZERO_FORMATS = ["%Y", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M:%S"]
_DEFAULT_PANEL_COUNT, _MAX_PANEL_COUNT, _MAX_TITLE_LENGTH = 6, 48, 50


def plot_forecast(data: ForecastData, series: Any = None) -> Figure:
    """Return a panel for each of `series`, or else for the total and the largest series."""
    if series is None:
        fans = [data.compute_total_fan()] if data.has_total else []
        fans += data.compute_fans(data.positions_by_size[: _DEFAULT_PANEL_COUNT - len(fans)])
    else:
        fans = data.compute_fans(_find_positions(data, series))
    column_count = 1 if len(fans) <= 3 else 2
    row_count = -(-len(fans) // column_count)
    size = (9, 4) if len(fans) == 1 else (9 + 2 * (column_count - 1), 2.5 * row_count + 0.5)
    with create_figure(*size) as figure:
        for index, fan in enumerate(fans, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            draw_fan(axes, fan)
            title = " ".join(fan.label.split())
            if len(title) > _MAX_TITLE_LENGTH:
                title = f"{title[:_MAX_TITLE_LENGTH]}…"
            axes.set_title(title, parse_math=False, fontweight="bold")
            if (index - 1) % column_count == 0:
                axes.set_ylabel(data.model.options.target or "", parse_math=False)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        # Ticks are created on the first draw, with the style that applies then.
        figure.draw_without_rendering()
    return figure


def render_fan(fan: Fan, width: float, height: float) -> bytes:
    """Return a PNG of one fan, with no title or legend: a page adds those as text."""
    with create_figure(width, height) as figure:
        draw_fan(figure.subplots(), fan)
        return to_png(figure)


def list_legend_entries(fan: Fan) -> dict[str, str]:
    """Return the colour of each line and band of a fan, by its label."""
    bands = zip(fan.bands, _BAND_COLOURS, strict=False)
    return {"Actual": _HISTORY_COLOUR, "Forecast": _POINT_COLOUR} | {
        f"{100 * coverage:.4g}% interval": colour for coverage, colour in bands
    }


def draw_fan(axes: Axes, fan: Fan) -> None:
    """Draw the history, the point forecast and the bands. An infinite bound runs to the edge."""
    values = np.concatenate([fan.history, fan.point, *map(np.ravel, fan.bands.values())])
    minimum, maximum = np.sort(values[np.isfinite(values)])[[0, -1]]
    marker = "o" if len(fan.times) <= 12 else None
    for label, x, y, style in (
        ("Actual", fan.history_times, fan.history, {"color": _HISTORY_COLOUR, "lw": 1.2}),
        ("Forecast", fan.times, fan.point, {"color": _POINT_COLOUR, "lw": 1.6, "marker": marker}),
    ):
        sns.lineplot(
            x=x, y=y, ax=axes, estimator=None, legend=False, label=label, ms=4, mew=0, **style
        )
    bands = [*list_legend_entries(fan).items()][2:]
    for (label, colour), bounds in zip(bands, fan.bands.values(), strict=True):
        lower, upper = bounds.clip(minimum, maximum).T
        if len(fan.times) == 1:
            axes.vlines(fan.times, lower, upper, color=colour, lw=10, label=label, zorder=1.6)
        else:
            axes.fill_between(fan.times, lower, upper, color=colour, lw=0, label=label, zorder=1.6)
    if len(fan.history):
        join = np.r_[fan.history_times[-1:], fan.times[:1]], [fan.history[-1], fan.point[0]]
        axes.plot(*join, color=_POINT_COLOUR, lw=1, ls=":")

    if 0 <= minimum < maximum / 5:
        axes.set_ylim(bottom=-0.02 * maximum)
    axes.margins(x=0.02)
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: _format_tick(value, maximum - minimum))
    if fan.times.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axes.xaxis.set_major_locator(locator)
        formatter = dates.ConciseDateFormatter(
            locator, formats=_DATE_FORMATS, zero_formats=_DATE_ZERO_FORMATS, show_offset=False
        )
        axes.xaxis.set_major_formatter(formatter)
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.grid(axis="x", visible=False)
    axes.tick_params(axis="x", bottom=True, length=3, color="#b0b7be")
    sns.despine(ax=axes, left=True)


def _format_tick(value: float, value_range: float) -> str:
    for divisor, suffix in ((1e9, "B"), (1e6, "M")):
        if value and value_range >= divisor:
            return f"{value / divisor:,.6g}{suffix}"
    return f"{value + 0.0:,.10g}"


def _find_positions(data: ForecastData, series: Any) -> np.ndarray:
    """Return the position of each series, given by its label or by a tuple of its values."""
    requested: Sequence[Any] = series if isinstance(series, list) else [series]
    if not 1 <= len(requested) <= _MAX_PANEL_COUNT:
        raise EvenbandError(f"series has {len(requested)} labels; give 1 to {_MAX_PANEL_COUNT}.")
    labels = data.format_labels(np.arange(len(data.future.series)))
    positions = {normalize_name(label): position for position, label in enumerate(labels)}
    names = [
        " / ".join(map(format_cell, each if isinstance(each, tuple) else [each]))
        for each in requested
    ]
    if unknown := [name for name in names if normalize_name(name) not in positions]:
        raise EvenbandError(
            f"series has {format_names(unknown)}, which is unknown or has ended. The series that "
            f"are forecast: {format_names(labels)}."
        )
    return np.array([positions[normalize_name(name)] for name in names])
