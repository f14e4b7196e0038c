"""The experts that forecast a series from its own past."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from evenband.arrays import Floats
from evenband.forecasting.anomalies import CleanHistory
from evenband.forecasting.distribution import NORMAL_QUANTILES, compute_gamma_quantiles
from evenband.forecasting.network import QuantileNetwork, TrainingRows
from evenband.forecasting.request import ForecastRequest

# With this many independent errors at a lead, the network's correction counts half.
_HALF_TRUST_ERROR_COUNT = 100.0
_MIN_STEP_COUNT, _MAX_STEP_COUNT, _MAX_EPOCH_COUNT = 60, 400, 6
# The latest training row is drawn this many times as often as the earliest.
_RECENCY_RATIO = 4.0
# Contexts that are shorter than this are drawn less often, in proportion.
_FULL_WEIGHT_CONTEXT_LENGTH = 8


class Expert(Protocol):
    """Maps a history and future rows to quantiles."""

    name: ClassVar[str]

    def predict_quantiles(self, request: ForecastRequest) -> Floats:
        """Return the quantiles at `LEVELS`, shape (rows, levels). NaN declines a row."""


@dataclass(frozen=True)
class SeasonalNaiveExpert:
    """The latest value in the same slot of the season, with Gaussian random walk errors."""

    name: ClassVar[str] = "seasonal naive"

    def predict_quantiles(self, request: ForecastRequest) -> Floats:
        local = request.local
        return local.naive_means[:, None] + local.naive_scales[:, None] * NORMAL_QUANTILES


@dataclass(frozen=True)
class SmoothingExpert:
    """The state space forecast, with gamma errors for a nonnegative target, or Gaussian ones."""

    name: ClassVar[str] = "smoothing"

    def predict_quantiles(self, request: ForecastRequest) -> Floats:
        local = request.local
        if request.history.is_nonnegative:
            return compute_gamma_quantiles(local.means, local.scales)
        return local.means[:, None] + local.scales[:, None] * NORMAL_QUANTILES


@dataclass(frozen=True)
class GlobalExpert:
    """One quantile network for all series and leads, on lags that are scaled by each series.

    Errors at lead h overlap, so `observation_count` values hold about 1/h as many independent
    ones. Where those are few, the quantiles are shrunk towards the smoothing expert's. So are
    those of an isolated peak, which the training rows seldom show twice.
    """

    name: ClassVar[str] = "global"
    network: QuantileNetwork
    observation_count: int

    def predict_quantiles(self, request: ForecastRequest) -> Floats:
        local = request.local
        standardised = self.network.predict(local.features, local.offsets)
        quantiles = local.means[:, None] + local.scales[:, None] * standardised
        prior = SmoothingExpert().predict_quantiles(request)
        trust = 1 / (1 + _HALF_TRUST_ERROR_COUNT * request.leads[:, None] / self.observation_count)
        trust *= 1 - local.peak_shares[:, None]
        return prior + trust * (quantiles.clip(request.history.lower_limit) - prior)


def fit_global_experts(
    training: ForecastRequest, histories: Sequence[CleanHistory], generator: np.random.Generator
) -> list[GlobalExpert]:
    """Return an expert for each of the growing `histories`, trained on the rows that lie in it.

    Each continues from the weights of the one before.
    """
    local, history = training.local, training.history
    network = QuantileNetwork.initialise(local.features.shape[1], local.offsets.shape[1], generator)
    targets = ((training.actuals - local.means) / local.scales).clip(-1e6, 1e6).astype(np.float32)
    floors = ((history.lower_limit - local.means) / local.scales).astype(np.float32)
    experts = []
    for known in histories:
        rows = np.flatnonzero(known.find_rows(training))
        if len(rows):
            periods = training.periods[rows]
            weights = _RECENCY_RATIO ** (np.sort(periods).searchsorted(periods) / len(rows))
            weights *= np.minimum(local.observation_counts[rows] / _FULL_WEIGHT_CONTEXT_LENGTH, 1)
            step_count = np.clip(
                _MAX_EPOCH_COUNT * len(rows) // 256, _MIN_STEP_COUNT, _MAX_STEP_COUNT
            )
            network = network.train(
                TrainingRows(
                    local.features[rows], local.offsets[rows], targets[rows], floors[rows], weights
                ),
                int(step_count),
                generator,
            )
        experts.append(GlobalExpert(network, max(int(np.isfinite(known.history.values).sum()), 1)))
    return experts
