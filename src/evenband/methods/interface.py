"""The interface of a method: fit on training rows, calibrate, then predict intervals.

Features and targets here are standardised, by the `Scaling` of the replica. A built-in predictor
subclasses `evenband.conformal.sets.ScoredPredictor`, which supplies `calibrate`. A custom one
may do the same, or implement `calibrate`.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from evenband.arrays import Floats
from evenband.training.history import History
from evenband.training.replicas import Replicas
from evenband.training.settings import TrainingSettings

if TYPE_CHECKING:
    from evenband.training.networks import NetworkFactory
    from evenband.training.objectives import Objective
    from evenband.training.trainer import Trainer


class Calibrated(Protocol):
    """A calibrated predictor.

    It may also have `estimate(x, alpha)`, which returns a point prediction before the bounds.
    """

    def interval(self, x: Floats, alpha: float) -> tuple[Floats, Floats]:
        """Return closed intervals. Those of a smaller α contain those of a larger."""


class Predictor(Protocol):
    """A method fitted on one replica's training rows."""

    def calibrate(self, x: Floats, y: Floats) -> Calibrated:
        """Calibrate on rows that were not used in fitting."""


@dataclass(frozen=True)
class Fit:
    """One predictor for each replica, and the history of training, if there was any."""

    predictors: list[Predictor]
    history: History | None = None


@dataclass(frozen=True)
class Setup:
    """The settings that all methods in a comparison share.

    With `on_errors`, the targets are the errors of the user's estimator, so the point prediction is
    0. With `last_feature_predicts`, the last feature is that estimator's prediction of the target.
    """

    alpha: float = 0.1
    training: TrainingSettings = field(default_factory=TrainingSettings)
    device: str = "cpu"
    on_errors: bool = False
    last_feature_predicts: bool = False

    def trainer(
        self, objective: "Objective", n_outputs: int, network: "NetworkFactory | None" = None
    ) -> "Trainer":
        """Return the trainer for this objective, with the shared settings."""
        # Imported lazily, because some methods do not need torch.
        from evenband.training.trainer import Trainer

        return Trainer(objective, n_outputs, self.training, self.device, network)


@dataclass(frozen=True)
class Abilities:
    """The options that a method supports, declared in its attribute `abilities`.

    Attributes
    ----------
    estimator : how it uses the user's estimator: it models its "errors", takes its prediction as a
        "feature", or does not support one (None).
    training : whether it reads `Setup.training`.
    device : whether it reads `Setup.device`.
    weights : whether it reads `Replicas.weights`.
    """

    estimator: Literal["errors", "feature"] | None = None
    training: bool = True
    device: bool = True
    weights: bool = False


@runtime_checkable
class Method(Protocol):
    """An algorithm that learns prediction intervals."""

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        """Fit each replica on its training rows."""


def get_abilities(method: Method) -> Abilities:
    """Return the method's `abilities`, or the defaults of a network method."""
    return getattr(method, "abilities", Abilities())
