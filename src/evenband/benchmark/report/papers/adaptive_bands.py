"""Colombo's comparison of bands on one-dimensional data, at three levels from one fit."""

from typing import Any, cast

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from scipy.special import ndtr

from evenband.arrays import Floats
from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_table
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.packaging import build_calibrated_model
from evenband.core import progress
from evenband.core.randomness import create_generator
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Setup
from evenband.reporting.style import REFERENCE_COLOUR, ResponsiveImage, get_colour, render_panels

ALPHAS = (0.05, 0.1, 0.32)
TITLES = {
    "split": "Marginal",
    "mondrian": "Binned",
    "lacp": "Locally reweighted",
    "colombo_two_parameter": "Trained, two parameters",
    "colombo": "Trained, network",
    "colombo_quadratic": "Trained, non-linear φ",
}
GRID = np.linspace(-1, 1, 400)


def _compute_mean(x: Floats) -> Floats:
    return np.sin(2.5 * x)


def _compute_noise_scale(x: Floats) -> Floats:
    return 0.08 + 0.6 * x**2


def generate_table(row_count: int = 5000) -> Table:
    """Return a sine wave whose noise grows towards both ends."""
    generator = create_generator(0, "adaptive bands")
    x = generator.uniform(-1, 1, row_count)
    return Table(
        "one_dimensional", x[:, None], generator.normal(_compute_mean(x), _compute_noise_scale(x))
    )


def fit_bands(table: Table, setup: Setup) -> dict[str, Floats]:
    """Return each method's bounds on `GRID`, of shape (levels, 2, points)."""
    split = split_table(table, 0, SplitSettings())
    bands = {}
    for i, name in enumerate(TITLES):
        with progress.map_to_range(i / len(TITLES), (i + 1) / len(TITLES)):
            (predictor,) = METHODS[name].fit(build_replicas(table, [split]), setup).predictors
        model = build_calibrated_model(table, split, predictor, name, setup.alpha)
        prediction = model.predict(model.pipeline.parse_frame(GRID[:, None]))
        bands[name] = np.array([prediction.interval(alpha) for alpha in ALPHAS])
    return bands


def plot_bands(table: Table, bands: dict[str, Floats]) -> ResponsiveImage:
    """Plot each method's bands, with their exact coverage below."""
    levels_text = ", ".join(f"{100 * (1 - alpha):g}%" for alpha in ALPHAS)

    def draw(figure: Figure, panels: list[Axes]) -> None:
        pairs = []
        for panel, (name, levels) in zip(panels, bands.items(), strict=True):
            grid = cast(SubplotSpec, panel.get_subplotspec()).subgridspec(
                2, 1, height_ratios=[2, 1]
            )
            above, below = cast(Any, grid.subplots(sharex=True))
            panel.remove()
            pairs.append((above, below))
            above.sharey(pairs[0][0])
            below.sharey(pairs[0][1])
            sns.scatterplot(x=table.x[:800, 0], y=table.y[:800], s=5, color="#555", lw=0, ax=above)
            _draw_levels(above, below, levels, get_colour(name))
            widths = ", ".join(f"{np.mean(upper - lower):.2f}" for lower, upper in levels)
            above.set_title(f"{TITLES[name]}\n{name}\nmean widths {widths}", fontsize=10.5)
            above.set_ylabel("y")
            below.set(xlabel="x", ylabel="Coverage (%)", xticks=np.linspace(-1, 1, 5))
        figure.suptitle(
            f"Bands at {levels_text}, from palest to darkest.\nDashed lines are those targets.",
            fontsize=12,
        )

    return render_panels(draw, (2, 3), 5)


def _draw_levels(above: Axes, below: Axes, levels: Floats, color: str) -> None:
    for alpha, bounds, opacity in zip(ALPHAS, levels, (0.4, 0.7, 1), strict=True):
        above.fill_between(GRID, *bounds, color=color, alpha=0.22, lw=0)
        lower, upper = ndtr((bounds - _compute_mean(GRID)) / _compute_noise_scale(GRID))
        below.plot(GRID, 100 * (upper - lower), color=color, alpha=opacity)
        below.axhline(100 * (1 - alpha), color=REFERENCE_COLOUR, ls="--", lw=0.7)
