"""The peers for panels. Each sees only the history, and is neither calibrated nor tuned."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from evenband.arrays import Floats
from evenband.benchmark.datasets.panel import Panel
from evenband.benchmark.peers import ExternalMethod
from evenband.forecasting.pretrained import DEFAULT_PRETRAINED_MODEL, load_pipeline


@dataclass(frozen=True)
class PanelPeer(ExternalMethod):
    """`predict_quantiles(panel, levels)` returns an array of shape (test rows, levels)."""

    predict_quantiles: Callable[[Panel, Floats], Floats]


def predict_seasonal_naive(panel: Panel, levels: Floats) -> Floats:
    """Repeat the last season, with normal errors whose variance grows with each season ahead.

    A missing value is replaced by that of an earlier season, or else by the previous value.
    """
    history, season = pd.DataFrame(panel.history.T), panel.layout.season
    deviations = np.sqrt((history.diff(season) ** 2).mean().to_numpy())[panel.test_series]
    filled = history.groupby(history.index % season).ffill().ffill().to_numpy()
    season_counts, phases = np.divmod(panel.test_leads - 1, season)
    points = filled[phases - season, panel.test_series]
    return points[:, None] + np.outer(deviations * np.sqrt(season_counts + 1), ndtri(levels))


def predict_chronos(panel: Panel, levels: Floats) -> Floats:
    """Return the zero-shot quantiles of Chronos-2 (Ansari et al. 2025), from the whole history."""
    import torch

    series, indices = np.unique(panel.test_series, return_inverse=True)
    contexts = [
        torch.tensor(values[np.isnan(values).argmin() :], dtype=torch.float32)
        for values in panel.history[series]
    ]
    quantiles, _ = load_pipeline(DEFAULT_PRETRAINED_MODEL).predict_quantiles(
        contexts, prediction_length=panel.layout.horizon, quantile_levels=levels.tolist()
    )
    return torch.cat(quantiles).double().numpy()[indices, panel.test_leads - 1]


PANEL_PEERS = {
    "seasonal_naive": PanelPeer(predict_seasonal_naive),
    "chronos_2": PanelPeer(predict_chronos, libraries=("chronos",), extra="panels"),
}
