"""Three conformal bands around polynomials. Thesis Figures 2.1 to 2.3."""

from collections.abc import Callable

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.linear_model import QuantileRegressor

from evenband.arrays import Floats
from evenband.conformal.calibrator import Calibrator
from evenband.conformal.families import Absolute, Additive, Family, Scaled, compute_closed_interval
from evenband.core.randomness import create_generator
from evenband.evaluation.metrics import compute_hits
from evenband.reporting.style import REFERENCE_COLOUR, ResponsiveImage, get_colour, render_panels

ALPHA, DEGREE = 0.15, 4

Curve = Callable[[Floats], Floats]


def generate_sample(purpose: str, row_count: int) -> tuple[Floats, Floats]:
    """Draw cos 5x with noise of 0.5 up to x = ½, and then 1 with noise of 0.1."""
    generator = create_generator(0, purpose)
    x = generator.random(row_count)
    return x, generator.normal(np.where(x <= 0.5, np.cos(5 * x), 1), np.where(x <= 0.5, 0.5, 0.1))


def plot_textbook_bands() -> dict[str, ResponsiveImage]:
    """Return the three figures, by name."""
    x, y = generate_sample("training", 100)
    centre = np.poly1d(np.polyfit(x, y, DEGREE))
    scale = np.poly1d(np.polyfit(x, np.abs(y - centre(x)), DEGREE))
    quantiles = [_fit_quantile_curve(x, y, level) for level in (ALPHA / 2, 1 - ALPHA / 2)]
    return {
        "split_band": _plot_band("split", "Split conformal", Absolute(), [centre], drawn_count=1),
        "lacp_band": _plot_band(
            "lacp", "Locally adaptive", Scaled(0.02), [centre, scale], drawn_count=1
        ),
        "cqr_band": _plot_band(
            "cqr", "Conformalised quantile regression", Additive(), quantiles, drawn_count=2
        ),
    }


def _fit_quantile_curve(x: Floats, y: Floats, level: float) -> Curve:
    model = QuantileRegressor(quantile=level, alpha=0, fit_intercept=False)
    return np.poly1d(model.fit(np.vander(x, DEGREE + 1), y).coef_)


def _plot_band(
    method: str, title: str, family: Family, curves: list[Curve], drawn_count: int
) -> ResponsiveImage:
    """Calibrate a band around the curves, and draw it. The first `drawn_count` curves predict y."""

    def compute_outputs(x: Floats) -> torch.Tensor:
        return torch.from_numpy(np.stack([curve(x) for curve in curves]))

    x, y = generate_sample("calibration", 30)
    scores = family.score(compute_outputs(x), torch.from_numpy(y)).numpy()
    r = Calibrator.fit(scores).threshold(ALPHA)
    x_new, y_new = generate_sample("test", 10**6)
    coverage = compute_hits(
        *compute_closed_interval(family, compute_outputs(x_new), r), y_new
    ).mean()
    predictions = compute_outputs(x)[:drawn_count].numpy()
    nearest = predictions[np.abs(predictions - y).argmin(axis=0), np.arange(len(y))]
    grid, color = np.linspace(0, 1, 300), get_colour(method)

    def draw(figure: Figure, panels: list[Axes]) -> None:
        (axes,) = panels
        band = compute_closed_interval(family, compute_outputs(grid), r)
        axes.fill_between(grid, *band, color=color, alpha=0.2, lw=0, label="band")
        axes.plot(grid, compute_outputs(grid)[:drawn_count].T, color=color)[0].set_label("model")
        x_train, y_train = generate_sample("training", 100)
        axes.scatter(x_train, y_train, s=14, color="#a8a8a8", label="training rows")
        axes.scatter(x, y, s=28, color=REFERENCE_COLOUR, label="calibration rows")
        axes.vlines(x, nearest, y, color=REFERENCE_COLOUR, ls="--", lw=0.8)
        is_threshold = scores == r
        axes.scatter(
            x[is_threshold],
            y[is_threshold],
            s=260,
            fc="none",
            ec="#cf222e",
            lw=2,
            label="sets the band",
        )
        axes.set(
            title=f"{title}\ncovers {coverage:.1%} of a million new rows", xlabel="x", ylabel="y"
        )
        axes.set_ylim(-1.8, 3.2)
        figure.legend(
            loc="outside lower center", ncols=int(figure.get_figwidth() // 2), frameon=False
        )

    return render_panels(draw, (1, 1), 3.8)
