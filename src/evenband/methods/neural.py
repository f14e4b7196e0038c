"""Methods that train one network from end to end."""

from dataclasses import dataclass, field

from evenband.conformal.families import Absolute, Additive, Family
from evenband.conformal.thresholds import ThresholdRule
from evenband.methods.interface import Abilities, Fit, Setup
from evenband.methods.network_predictor import NetworkPredictor
from evenband.training.losses import Loss
from evenband.training.networks import NetworkFactory
from evenband.training.objectives import Conformal, NarrowestCovering, SquaredError
from evenband.training.replicas import Replicas


@dataclass(frozen=True)
class ConformalTraining:
    """Any loss, on bounds that `rule` calibrates in each mini-batch. Thesis section 3.2."""

    loss: Loss
    rule: ThresholdRule | None
    family: Family = field(default_factory=Additive)
    n_outputs: int = 2
    crossing_penalty: float = 0.0
    network: NetworkFactory | None = None

    @property
    def abilities(self) -> Abilities:
        """Additive bounds with a threshold `rule` can model the errors of the user's estimator."""
        through_calibration = self.rule is not None and isinstance(self.family, Additive)
        return Abilities(estimator="errors" if through_calibration else None)

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        objective = Conformal(self.family, self.rule, self.loss, setup.alpha, self.crossing_penalty)
        networks, history = setup.trainer(objective, self.n_outputs, self.network).fit(data)
        return Fit([NetworkPredictor((network,), self.family) for network in networks], history)


@dataclass(frozen=True)
class RomanoCQR:
    """Conformalised quantile regression as its authors' code trains it. Romano et al. 2019."""

    network: NetworkFactory | None = None

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        networks, history = setup.trainer(NarrowestCovering(setup.alpha), 2, self.network).fit(data)
        return Fit([NetworkPredictor((network,), Additive()) for network in networks], history)


@dataclass(frozen=True)
class SplitConformal:
    """A constant-width interval around a least-squares prediction. Thesis section 2.1.2."""

    network: NetworkFactory | None = None

    abilities = Abilities(estimator="errors")

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        networks, history = setup.trainer(SquaredError(), 1, self.network).fit(data)
        return Fit([NetworkPredictor((network,), Absolute()) for network in networks], history)
