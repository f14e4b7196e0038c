"""Draw docs/results/forecast.png, the README's picture, from synthetic weekly sales."""

import io

import numpy as np
import pandas as pd
from pages import DOCS
from PIL import Image

from evenband import IntervalRegressor

HORIZON = 13


def make_sales() -> pd.DataFrame:
    """Return four years of one item's sales, with a trend, a season and a Christmas peak."""
    rng = np.random.default_rng(0)
    weeks = pd.date_range("2021-11-01", "2025-10-27", freq="W-MON")
    season = 1 + 0.25 * np.cos(2 * np.pi * (weeks.day_of_year - 10) / 365)
    peak = 1 + 0.5 * np.exp(-(((weeks.day_of_year - 348) / 12) ** 2))
    means = np.linspace(400, 560, len(weeks)) * season * peak
    return pd.DataFrame(
        {"week": weeks, "sold": rng.poisson(means * rng.lognormal(0, 0.06, len(weeks)))}
    )


def main() -> None:
    sales = make_sales()
    figure = IntervalRegressor().fit(sales[["week"]], sales["sold"]).plot_forecast(HORIZON)
    figure.set_size_inches(9, 3.1)
    figure.savefig(content := io.BytesIO(), format="png", dpi=150)
    Image.open(content).convert("RGB").quantize(128).save(DOCS / "results" / "forecast.png")


if __name__ == "__main__":
    main()
