"""A pretrained Chronos model as an expert. Only its name is saved, not its weights."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from scipy.special import logit

from evenband.arrays import Floats
from evenband.errors import EvenbandError
from evenband.forecasting.decomposition import find_data_errors
from evenband.forecasting.distribution import LEVELS
from evenband.forecasting.request import ForecastRequest

DEFAULT_PRETRAINED_MODEL = "amazon/chronos-2"

# The model's answer depends on the horizon that it is asked for, so each lead has a fixed one.
_HORIZONS = np.array([64, 256, 1024])
_CONTEXT_BATCH_SIZE = 64
# Intervals, totals and `update` ask for the same forecasts in turn.
_CACHED_BATCH_COUNT = 32


@dataclass(frozen=True)
class PretrainedExpert:
    """The zero-shot forecast of the model with this name or directory."""

    name: ClassVar[str] = "pretrained"
    model_name: str = DEFAULT_PRETRAINED_MODEL

    def predict_quantiles(self, request: ForecastRequest) -> Floats:
        quantiles = np.full((len(request), len(LEVELS)), np.nan)
        history, horizon_indices = request.history, _HORIZONS.searchsorted(request.leads)
        for index, horizon in enumerate(_HORIZONS):
            if len(rows := np.flatnonzero(horizon_indices == index)):
                keys = np.column_stack([request.series[rows], request.origins[rows]])
                keys, context_indices = np.unique(keys, axis=0, return_inverse=True)
                for start in range(0, len(keys), _CONTEXT_BATCH_SIZE):
                    batch = keys[start : start + _CONTEXT_BATCH_SIZE]
                    contexts = history.get_contexts(
                        batch[:, 0], batch[:, 1], history.context_length
                    )
                    contexts[find_data_errors(contexts)] = np.nan
                    paths = _predict_paths(
                        self.model_name, contexts.tobytes(), len(batch), int(horizon)
                    )
                    indices = context_indices - start
                    is_member = (indices >= 0) & (indices < len(batch))
                    members = rows[is_member]
                    quantiles[members] = paths[indices[is_member], request.leads[members] - 1]
        return np.sort(quantiles, axis=1)


@lru_cache(maxsize=_CACHED_BATCH_COUNT)
def _predict_paths(model_name: str, contexts: bytes, count: int, horizon: int) -> Floats:
    """Return quantiles of shape (contexts, horizon, levels) for `count` contexts of floats."""
    pipeline = load_pipeline(model_name)
    import torch

    rows = np.frombuffer(contexts).reshape(count, -1)
    inputs = [torch.tensor(row[np.isnan(row).argmin() :], dtype=torch.float32) for row in rows]
    levels = list(pipeline.quantiles)
    outputs, _ = pipeline.predict_quantiles(
        inputs, prediction_length=horizon, quantile_levels=levels
    )
    paths = np.stack([output.reshape(horizon, len(levels)).numpy() for output in outputs])
    return np.sort(paths) @ _build_interpolation_matrix(np.array(levels))


def resolve_model_name(pretrained: bool | str) -> str | None:
    """Return the name or the absolute directory of the model that the option selects, if any."""
    if not isinstance(pretrained, str):
        return DEFAULT_PRETRAINED_MODEL if pretrained else None
    return str(Path(pretrained).resolve()) if Path(pretrained).is_dir() else pretrained


@cache
def load_pipeline(model_name: str) -> Any:
    """Return the Chronos pipeline, which is downloaded at its first use."""
    try:
        from chronos import BaseChronosPipeline
    except ImportError as error:
        raise EvenbandError(
            "pretrained requires chronos-forecasting. Run: pip install 'evenband[pretrained]'"
        ) from error
    try:
        pipeline = BaseChronosPipeline.from_pretrained(model_name)
    except (OSError, ValueError, AssertionError) as error:
        raise EvenbandError(
            f"pretrained={model_name!r} could not be loaded as a Chronos model. Connect to Hugging "
            "Face to download it, or pass the directory of a downloaded copy."
        ) from error
    if not hasattr(pipeline, "quantiles"):
        raise EvenbandError(
            f"pretrained={model_name!r} predicts no quantiles. Use Chronos-2 or Chronos-Bolt."
        )
    return pipeline


def _build_interpolation_matrix(native_levels: Floats) -> Floats:
    """Return the map from quantiles at `native_levels` to `LEVELS`, linear in the log odds."""
    knots, targets = logit(native_levels), logit(LEVELS)
    left = (knots.searchsorted(targets) - 1).clip(0, len(knots) - 2)
    fractions, identity = (targets - knots[left]) / np.diff(knots)[left], np.eye(len(knots))
    return identity[:, left] * (1 - fractions) + identity[:, left + 1] * fractions
