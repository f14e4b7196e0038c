"""Other libraries as benchmark methods. They are only evaluated, never saved or registered.

Each gets the target in its original units, as a user would pass it.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import lightgbm
import numpy as np
from sklearn.ensemble import RandomForestRegressor

from evenband.arrays import Floats
from evenband.benchmark.quantile_peers import (
    LEARNERS,
    Learner,
    Quantiles,
    Rows,
    fit_bounds,
    fit_quantiles,
)
from evenband.core import progress
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.methods.interface import Fit, Method, Predictor, Setup
from evenband.models.interface import IntervalModel
from evenband.models.prediction import CustomCalibration
from evenband.training.replicas import Replicas
from evenband.training.scaling import Scaling

PredictBounds = Callable[[Floats], Floats]
"""Features to bounds of shape (rows, 2)."""
Calibrate = Callable[[Floats, Floats], PredictBounds]


@dataclass(frozen=True)
class ExternalMethod:
    """A method that needs the modules `libraries`, which the optional `extra` installs."""

    libraries: tuple[str, ...] = field(default=(), kw_only=True)
    extra: str = field(default="peers", kw_only=True)

    def require_libraries(self) -> None:
        """Raise unless all of `libraries` are installed."""
        for library in self.libraries:
            if find_spec(library) is None:
                raise EvenbandError(
                    f"{library} is not installed. Install the `{self.extra}` extra."
                )


@dataclass(frozen=True)
class Peer(ExternalMethod):
    """A peer on the encoded features. `train(x, y, alpha, seed)` fits one seed's model."""

    train: Callable[[Floats, Floats, float, int], Calibrate]

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        predictors: list[Predictor] = []
        for i, (seed, scaling) in enumerate(zip(data.seeds, data.scalings, strict=True)):
            model = self.train(
                data.features(i), _restore_target(data.y[i], scaling), setup.alpha, seed
            )
            predictors.append(_TrainedPeer(model, scaling, setup.alpha))
            progress.report((i + 1) / len(data))
        return Fit(predictors)


@dataclass(frozen=True)
class _TrainedPeer:
    model: Calibrate
    scaling: Scaling
    alpha: float

    def calibrate(self, x: Floats, y: Floats) -> "_CalibratedPeer":
        return _CalibratedPeer(
            self.model(x, _restore_target(y, self.scaling)), self.scaling, self.alpha
        )


@dataclass(frozen=True)
class _CalibratedPeer:
    predict_bounds: PredictBounds
    scaling: Scaling
    alpha: float

    def interval(self, x: Floats, alpha: float) -> tuple[Floats, Floats]:
        if alpha != self.alpha:
            raise EvenbandError(f"This peer was fitted for alpha = {self.alpha}, not {alpha}.")
        lower, upper = self.scaling.transform_target(self.predict_bounds(x)).T
        # The tolerance keeps a target that equals a bound covered after rescaling.
        return lower - 1e-12, upper + 1e-12


def is_peer(predictor: Predictor) -> bool:
    """Return whether another library fitted this predictor."""
    return isinstance(predictor, _TrainedPeer)


def predict_peer_quantiles(model: IntervalModel, rows: Any) -> Floats | None:
    """Return the rows' quantiles at `QUANTILE_LEVELS`, if the model is a peer that has them."""
    split_model = model.split_models[0]
    if not (
        is_peer(split_model.predictor.fitted)
        and isinstance(split_model.calibrator, CustomCalibration)
    ):
        return None
    if not isinstance(
        fitted := split_model.calibrator.calibrated[None].predict_bounds, _QuantileBounds
    ):
        return None
    return fitted.fit_quantiles()(
        split_model.predictor.scale_features(model.pipeline.transform(rows))
    )


def _restore_target(y: Floats, scaling: Scaling) -> Floats:
    """Return the target in its original units. Rounding restores integer values exactly."""
    return scaling.inverse_transform_target(y).round(11 - int(np.log10(scaling.y_scale)))


@dataclass(frozen=True)
class _MapieCalibrator:
    """A `ConformalizedQuantileRegressor`, which can be calibrated only once."""

    regressor: Any

    def __call__(self, x: Floats, y: Floats) -> PredictBounds:
        regressor = copy.deepcopy(self.regressor).conformalize(x, y)
        return lambda x: regressor.predict_interval(x, symmetric_correction=True)[1][:, :, 0]


def _create_quantile_model(level: float, seed: int, **settings: Any) -> lightgbm.LGBMRegressor:
    return lightgbm.LGBMRegressor(
        objective="quantile", alpha=level, random_state=seed, n_jobs=1, verbose=-1, **settings
    )


def train_mapie(x: Floats, y: Floats, alpha: float, seed: int) -> Calibrate:
    """Fit MAPIE's CQR on LightGBM's defaults."""
    from mapie.regression import ConformalizedQuantileRegressor

    return _MapieCalibrator(
        ConformalizedQuantileRegressor(_create_quantile_model(0.5, seed), 1 - alpha).fit(x, y)
    )


def _train_tuned_mapie(x: Floats, y: Floats, alpha: float, seed: int) -> Calibrate:
    """Choose each quantile's boosting rounds on 20% of the training rows, and then refit it."""
    from mapie.regression import ConformalizedQuantileRegressor

    validation_indices, train_indices = np.split(
        create_generator(seed, "validation").permutation(len(y)), [len(y) // 5]
    )
    models = []
    for level in (alpha / 2, 1 - alpha / 2, 0.5):
        model = _create_quantile_model(level, seed, learning_rate=0.05, n_estimators=2000)
        early_stopping = lightgbm.early_stopping(50, verbose=False)
        model.fit(
            x[train_indices],
            y[train_indices],
            eval_X=x[validation_indices],
            eval_y=y[validation_indices],
            callbacks=[early_stopping],
        )
        models.append(model.set_params(n_estimators=model.best_iteration_).fit(x, y))
    return _MapieCalibrator(ConformalizedQuantileRegressor(models, 1 - alpha, prefit=True))


@dataclass(frozen=True)
class _CrepesCalibrator:
    """Mondrian on the variance of a forest's trees, with a bin for each 200 calibration rows."""

    forest: RandomForestRegressor
    difficulty: Any
    min_target: float
    alpha: float
    seed: int

    def __call__(self, x: Floats, y: Floats) -> PredictBounds:
        from crepes import WrapRegressor
        from crepes.extras import MondrianCategorizer

        bin_count, model = int(np.clip(len(y) // 200, 2, 20)), WrapRegressor(self.forest)
        with _seed_global_generator(self.seed):
            categories = MondrianCategorizer().fit(x, de=self.difficulty, no_bins=bin_count)
        model.calibrate(x, y, mc=categories, seed=self.seed)
        return lambda x: model.predict_int(x, confidence=1 - self.alpha, y_min=self.min_target)


def _train_crepes(x: Floats, y: Floats, alpha: float, seed: int) -> Calibrate:
    from crepes.extras import DifficultyEstimator

    forest = RandomForestRegressor(100, min_samples_leaf=2, max_features=1 / 3, random_state=seed)
    difficulty = DifficultyEstimator().fit(learner=forest.fit(x, y))
    return _CrepesCalibrator(forest, difficulty, 0.0 if y.min() >= 0 else -np.inf, alpha, seed)


@contextmanager
def _seed_global_generator(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator for the block, since crepes breaks ties with it."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


@dataclass(frozen=True)
class _QuantileBounds:
    """A peer's calibrated `bounds`, and a function that fits its whole distribution."""

    bounds: Quantiles
    fit_quantiles: Callable[[], Quantiles]

    def __call__(self, x: Floats) -> Floats:
        return self.bounds(x)


def _defer_training(learner: Learner, x: Floats, y: Floats, alpha: float, seed: int) -> Calibrate:
    """Defer training until calibration, since the calibration rows also stop it early."""
    return partial(_fit_quantile_peer, learner, (x, y), alpha, seed)


def _fit_quantile_peer(
    learner: Learner, train: Rows, alpha: float, seed: int, x: Floats, y: Floats
) -> PredictBounds:
    all_rows = np.vstack([train[0], x]), np.concatenate([train[1], y])
    bounds = fit_bounds(learner, train, (x, y), alpha, seed)
    return _QuantileBounds(bounds, partial(fit_quantiles, learner, all_rows, seed))


PEERS: dict[str, Method] = {
    "mapie_cqr": Peer(train_mapie, libraries=("mapie",)),
    "mapie_cqr_tuned": Peer(_train_tuned_mapie, libraries=("mapie",)),
    "crepes_mondrian": Peer(_train_crepes, libraries=("crepes",)),
} | {
    name: Peer(partial(_defer_training, learner), libraries=(library,), extra="strong-peers")
    for name, (library, learner) in LEARNERS.items()
}
