"""Choosing a method, and training it on one table's features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.methods.interface import Method, Setup, get_abilities
from evenband.models.options import Options
from evenband.models.predictor import Predictor
from evenband.training.replicas import Replicas
from evenband.training.scaling import Scaling
from evenband.training.settings import TrainingSettings, choose_training_overrides


def choose_method(
    options: Options, method: Method | None = None, has_estimator: bool = False
) -> Method:
    """Return `method`, or the one that `options` names. Reject options that it does not support."""
    name = options.method
    method = method or _get_method(name)
    abilities = get_abilities(method)
    if has_estimator and abilities.estimator is None:
        raise EvenbandError(
            f"Method {name} fits its own model, so it cannot use estimator=. Choose one of: "
            f"{_list_methods_with('estimator')}."
        )
    if options.training and not abilities.training:
        raise EvenbandError(f"Method {name} has no training settings. Leave out training=.")
    if options.device != "cpu":
        if not abilities.device:
            raise EvenbandError(f"Method {name} runs only on the CPU. Leave out device=.")
        from evenband.training.runtime import require_device

        require_device(options.device)
    return method


def require_weight_support(options: Options, method: Method) -> None:
    """Raise an error that names the methods that use row weights, unless `method` does."""
    if not get_abilities(method).weights:
        raise EvenbandError(
            f"Method {options.method} cannot use sample_weight. Choose one of: "
            f"{_list_methods_with('weights')}, or split with estimator=."
        )


def train_predictor(
    options: Options,
    x: Floats,
    y: Floats,
    group_ids: Ints | None = None,
    method: Method | None = None,
    has_estimator: bool = False,
    weights: Floats | None = None,
    coverage_codes: Ints | None = None,
) -> Predictor:
    """Train the method on these features. With `has_estimator`, the last one is its prediction.

    `weights` are finite and non-negative, and only their ratios matter. A row of weight 0 is
    excluded.
    """
    method = method or choose_method(options)
    if weights is not None:
        require_weight_support(options, method)
        if not (is_included := weights > 0).any():
            raise EvenbandError("sample_weight is 0 for every training row.")
        if not is_included.all():
            x, y, weights = x[is_included], y[is_included], weights[is_included]
            group_ids = None if group_ids is None else group_ids[is_included]
            coverage_codes = None if coverage_codes is None else coverage_codes[is_included]
    role = get_abilities(method).estimator if has_estimator else None
    errors = y - x[:, -1] if role == "errors" else None
    target = y if errors is None else errors
    # An error of zero keeps its meaning, so errors are not centred.
    scaling = Scaling.fit(x, target, centre_target=errors is None)
    rows = np.arange(len(y))[None]
    scaled_target = scaling.transform_target(target)[None]
    data = Replicas(
        x, rows, scaled_target, [scaling], [options.seed], group_ids, weights, coverage_codes
    )
    setup = Setup(
        alpha=options.alpha,
        training=_make_settings(len(y), options.training),
        device=options.device,
        on_errors=role == "errors",
        last_feature_predicts=role == "feature",
    )
    (fitted,) = method.fit(data, setup).predictors
    return Predictor.create(fitted, scaling, y, errors)


def _get_method(name: str) -> Method:
    if name == "auto":
        # The table of methods loads torch, which `auto` does without.
        from evenband.methods.auto.method import Auto

        return Auto()
    if name not in (methods := _load_builtin_methods()):
        raise EvenbandError(f"Unknown method {name!r}. Valid methods: {', '.join(methods)}.")
    return methods[name]


def _list_methods_with(ability: str) -> str:
    methods = _load_builtin_methods().items()
    return ", ".join(name for name, method in methods if getattr(get_abilities(method), ability))


def _load_builtin_methods() -> dict[str, Method]:
    from evenband.methods.builtin import METHODS

    return METHODS


def _make_settings(row_count: int, changes: Mapping[str, Any] | None) -> TrainingSettings:
    try:
        return TrainingSettings.model_validate(
            choose_training_overrides(row_count) | dict(changes or {})
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise EvenbandError(
            f"training[{first['loc'][0]!r}]: {first['msg']}. Valid keys: "
            f"{', '.join(TrainingSettings.model_fields)}."
        ) from None
