"""The records that the stages of a benchmark exchange."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from evenband.arrays import Floats
from evenband.errors import EvenbandError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    """A method that raised on a dataset. Later stages pass it on, and no rerun reuses it."""

    dataset: str
    method: str
    message: str

    @property
    def failures(self) -> tuple["Failure", ...]:
        return (self,)

    def preview(self) -> pd.DataFrame:
        return pd.DataFrame({"failure": [self.message]})

    def __str__(self) -> str:
        return f"{self.method} failed on {self.dataset}: {self.message}"


@dataclass(frozen=True)
class TrainingRecord:
    """The time and the loss curves of training.

    `per_seed` has fit_seconds, calibrate_seconds, train_steps and epochs. `curves` has the train
    and the validation loss of each epoch, as means over the seeds.
    """

    per_seed: pd.DataFrame
    curves: pd.DataFrame


@dataclass(frozen=True)
class Intervals:
    """One method's bounds on each seed's test rows, in the target's units.

    `quantiles` is each seed's pinball loss and error of calibration, if the method has a
    distribution. `ahead` is each seed's bounds with no actuals, if the table is time-ordered.
    """

    method: str
    lower: Sequence[Floats]
    upper: Sequence[Floats]
    training_record: TrainingRecord
    quantiles: Sequence[tuple[float, float]] = ()
    ahead: Sequence[Floats] = ()


@dataclass(frozen=True)
class MethodResult:
    """One method's `metrics` for each seed, and `by_k` for each seed and number of clusters."""

    intervals: Intervals
    metrics: pd.DataFrame
    by_k: pd.DataFrame

    def preview(self) -> pd.DataFrame:
        return self.metrics.drop(columns=["dataset", "method"]).dropna(axis=1, how="all")


def record_failure(dataset: str, method: str, error: Exception) -> Failure:
    """Log a method's error, and return it as a record, since Kedro would stop at an exception.

    The traceback is logged unless `error` is an EvenbandError.
    """
    is_expected = isinstance(error, EvenbandError)
    failure = Failure(
        dataset, method, str(error) if is_expected else f"{type(error).__name__}: {error}"
    )
    logger.error("%s", failure, exc_info=None if is_expected else error)
    return failure
