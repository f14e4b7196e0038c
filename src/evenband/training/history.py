"""The record of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints


@dataclass(frozen=True)
class History:
    """Each replica's selected epoch count, optimiser steps and loss curves (replicas, epochs).

    The curves are from the early stopping run, and are NaN after a replica has stopped.
    """

    epochs: Ints
    steps: Ints
    train_loss: Floats
    validation_loss: Floats

    @classmethod
    def from_ensembles(cls, histories: Sequence[Self]) -> Self:
        """Return one replica per history, averaging over its replicas, the ensemble's members.

        A stopped member's last loss is carried forward.
        """

        def average_curves(curves: list[Floats]) -> Floats:
            return pd.DataFrame(
                [pd.DataFrame(curve).ffill(axis=1).mean() for curve in curves]
            ).to_numpy()

        return cls(
            np.array([round(history.epochs.mean()) for history in histories]),
            np.array([history.steps.sum() for history in histories]),
            average_curves([history.train_loss for history in histories]),
            average_curves([history.validation_loss for history in histories]),
        )
