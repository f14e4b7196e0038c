"""Full conformal prediction. Thesis section 2.1.1."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import RidgeCV

from evenband.arrays import Floats
from evenband.conformal.ridge import ConformalRidge, redundant_features
from evenband.methods.interface import Abilities, Fit, Predictor, Setup
from evenband.training.replicas import Replicas


@dataclass(frozen=True)
class FullConformal:
    """Ridge regression, refitted with each new row among the calibration rows.

    The training rows only select the penalty and features, so the ranked rows are exchangeable.
    """

    abilities = Abilities(training=False, device=False)

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        predictors: list[Predictor] = []
        for i, y in enumerate(data.y):
            x = data.features(i)
            penalty = RidgeCV(np.logspace(-2, 6, 17)).fit(x, y).alpha_
            predictors.append(Ridge(float(penalty), tuple(redundant_features(x).tolist())))
        return Fit(predictors)


@dataclass(frozen=True)
class Ridge:
    """The selected penalty and features. An example of a predictor with a custom `calibrate`."""

    penalty: float
    redundant: tuple[int, ...] = ()

    def calibrate(self, x: Floats, y: Floats) -> ConformalRidge:
        return ConformalRidge.fit(x, y, self.penalty, self.redundant)
