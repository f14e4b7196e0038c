"""The style and layout that all figures share."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib as mpl
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

REFERENCE_COLOUR = "#222222"

# Figure sizes in inches. At 390 px, the narrow layout's 11-point labels are 11 px high.
_WIDE_LAYOUT_WIDTH, _NARROW_LAYOUT_WIDTH = 11, 5
_LEGEND_COLUMN_WIDTH = 2.4

_COLOURS = {
    "auto": "#00794f",
    "mapie_cqr": "#2f7fd8",
    "mapie_cqr_tuned": "#8fbdf0",
    "crepes_mondrian": "#e58a1f",
    "realmlp": "#6a3fb5",
    "catboost": "#c9a400",
    "quantile_forest": "#a0522d",
    "aci": "#3f9bd9",
    "tracked_cqr": "#e07b00",
    "lagged_aci": "#b0308f",
    "auto_pretrained": "#6cc58f",
    "chronos_2": "#6a3fb5",
    "seasonal_naive": "#e58a1f",
    "auto_no_groups": "#9aa5a0",
    "mapie_conditional": "#b0308f",
    "skrub_mapie_cqr": "#e07b00",
    "auto_no_time": "#9aa5a0",
    "cqr": "#0173b2",
    "cqr_romano": "#56b4e9",
    "chr": "#5fd0a8",
    "doicr": "#8a8a8a",
    "wm_ctr": "#e0a800",
    "q_ctr": "#d5400a",
    "aq_ctr": "#a23bb8",
    "split": "#4d5d6c",
    "lacp": "#7fb31f",
    "mondrian": "#8c564b",
    "full": "#1b1b7a",
    "wm_ctr_sc": "#8a6d00",
    "q_ctr_sc": "#f59a70",
    "q_ctr_mondrian": "#a8431c",
    "aq_cqr": "#b79ce8",
    "colombo": "#e83e8c",
    "colombo_log": "#f2a0c8",
    "colombo_sigmoid": "#9c1750",
    "colombo_two_parameter": "#17becf",
    "colombo_quadratic": "#0b5d4e",
}


class ResponsiveImage(NamedTuple):
    """A figure as two PNG files: with its panels in a grid, and stacked for a narrow screen."""

    wide: bytes
    narrow: bytes


class _DisplayableFigure(Figure):
    """A figure that a notebook shows as an image, although pyplot does not manage it."""

    def _repr_png_(self) -> bytes:
        return to_png(self)


def get_colour(method: str) -> str:
    """Return a method's colour, which depends only on its name."""
    if method in _COLOURS:
        return _COLOURS[method]
    return sns.husl_palette(360, l=0.5).as_hex()[zlib.crc32(method.encode()) % 360]


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure in the project's style, and restore matplotlib's settings on exit."""
    style = sns.axes_style("whitegrid", {"grid.color": "#e8e8e8"}) | sns.plotting_context(
        "notebook"
    )
    sizes = {"axes.titlesize": 12, "axes.labelsize": 11, "axes.titlelocation": "left"}
    with mpl.rc_context(style | sizes):
        layout = ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1)
        yield _DisplayableFigure((width, height), layout=layout)


def render_panels(
    draw: Callable[[Figure, list[Axes]], None], shape: tuple[int, int], panel_height: float
) -> ResponsiveImage:
    """Call `draw` on a grid of `shape` (rows, columns), and on the same panels in one column."""

    def render(width: float, row_count: int, column_count: int) -> bytes:
        with create_figure(width, row_count * panel_height) as figure:
            draw(figure, list(figure.subplots(row_count, column_count, squeeze=False).flat))
            legend_height = sum(legend.get_window_extent().height for legend in figure.legends)
            figure.set_figheight(figure.get_figheight() + legend_height / figure.dpi)
            return to_png(figure)

    return ResponsiveImage(
        render(_WIDE_LAYOUT_WIDTH, *shape), render(_NARROW_LAYOUT_WIDTH, shape[0] * shape[1], 1)
    )


def add_legend(figure: Figure, methods: Iterable[str], reference: str) -> None:
    """Add one legend below the figure. `reference` is the label of its dashed lines."""
    handles = [Line2D([], [], color=get_colour(name), lw=3, label=name) for name in methods]
    handles.append(Line2D([], [], color=REFERENCE_COLOUR, ls="--", label=reference))
    column_count = int(figure.get_figwidth() // _LEGEND_COLUMN_WIDTH)
    figure.legend(handles=handles, loc="outside lower center", ncols=column_count, frameon=False)


def to_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
