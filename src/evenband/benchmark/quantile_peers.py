"""RealMLP, CatBoost and quantile-forest, each as a model of several quantiles at once.

None of the three libraries is in the default installation.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from evenband.arrays import Floats
from evenband.conformal.calibrator import Calibrator
from evenband.evaluation.metrics import QUANTILE_LEVELS

Rows = tuple[Floats, Floats]
"""Features and targets."""
Quantiles = Callable[[Floats], Floats]
"""A fitted model: features to quantiles, of shape (rows, levels)."""
Learner = Callable[[Rows, Rows | None, Sequence[float], int], Quantiles]
"""Fits training rows, with validation rows or none, at some levels and with a seed."""


def fit_realmlp(
    train: Rows, validation: Rows | None, levels: Sequence[float], seed: int
) -> Quantiles:
    """Fit RealMLP (Holzmüller et al. 2024). Given no validation rows, it holds out its own."""
    from pytabkit import RealMLP_TD_Regressor

    loss = f"multi_pinball({','.join(map(str, levels))})"
    model = RealMLP_TD_Regressor(
        train_metric_name=loss, val_metric_name=loss, device="cpu", n_threads=1, random_state=seed
    )
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        model.fit(*train, *(validation or ()))

    def predict(x: Floats) -> Floats:
        with warnings.catch_warnings(action="ignore"):
            return model.predict(x)

    return predict


def fit_catboost(
    train: Rows, validation: Rows | None, levels: Sequence[float], seed: int
) -> Quantiles:
    """Fit CatBoost's MultiQuantile loss. Validation rows choose the number of trees."""
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(
        loss_function=f"MultiQuantile:alpha={','.join(map(str, levels))}",
        random_seed=seed,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    return model.fit(*train, eval_set=validation).predict


def fit_quantile_forest(
    train: Rows, validation: Rows | None, levels: Sequence[float], seed: int
) -> Quantiles:
    """Fit a quantile regression forest (Meinshausen 2006), which needs no validation rows."""
    from quantile_forest import RandomForestQuantileRegressor

    model = RandomForestQuantileRegressor(default_quantiles=list(levels), random_state=seed)
    return model.fit(*train).predict


def fit_bounds(
    learner: Learner, train: Rows, calibration: Rows, alpha: float, seed: int
) -> Quantiles:
    """Fit both bounds, and calibrate them by CQR. The result has shape (rows, 2).

    The `calibration` rows are also the validation set for early stopping. That leaves the peer
    more training rows, at the cost of the exact guarantee.
    """
    model = learner(train, calibration, (alpha / 2, 0.5, 1 - alpha / 2), seed)

    def predict_bounds(x: Floats) -> Floats:
        return np.sort(model(x), axis=1)[:, [0, -1]]

    (lower, upper), y = predict_bounds(calibration[0]).T, calibration[1]
    margin = Calibrator.fit(np.maximum(lower - y, y - upper)).threshold(alpha)
    return lambda x: predict_bounds(x) + np.array([-1, 1]) * margin


def fit_quantiles(learner: Learner, rows: Rows, seed: int) -> Quantiles:
    """Fit the quantiles at `QUANTILE_LEVELS` on all the rows, with no calibration."""
    model = learner(rows, None, QUANTILE_LEVELS, seed)
    return lambda x: np.sort(model(x), axis=1)


LEARNERS: dict[str, tuple[str, Learner]] = {
    "realmlp": ("pytabkit", fit_realmlp),
    "catboost": ("catboost", fit_catboost),
    "quantile_forest": ("quantile_forest", fit_quantile_forest),
}
"""Each peer's library, and its learner."""
