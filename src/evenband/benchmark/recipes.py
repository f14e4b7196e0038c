"""A method as configuration: a base method, with parts replaced by import path."""

import dataclasses
import pkgutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from evenband.benchmark.datasets.table import TableKind
from evenband.benchmark.frame_peers import FRAME_PEERS
from evenband.benchmark.online_peers import ONLINE_PEERS
from evenband.benchmark.panel_peers import PANEL_PEERS
from evenband.benchmark.peers import PEERS, ExternalMethod
from evenband.errors import EvenbandError
from evenband.estimator import IntervalRegressor
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Abilities, Method, get_abilities
from evenband.training.settings import TrainingSettings

_PEER_KINDS = (
    dict.fromkeys([*PEERS, *FRAME_PEERS], "random")
    | dict.fromkeys(ONLINE_PEERS, "walk")
    | dict.fromkeys(PANEL_PEERS, "panel")
)
BUILT_IN_METHODS: dict[str, Any] = METHODS | PEERS | FRAME_PEERS | ONLINE_PEERS | PANEL_PEERS

# These parts are factories that the trainer calls for each replica, so a class stays a class.
_FACTORY_PARTS = {"network", "predictor"}


class Recipe(BaseModel):
    """A named method.

    `base` is a built-in name or an import path. Any other key replaces that part of it.
    A part is a number, an import path, or `{type: import path, argument: value, ...}`. With
    `forecast: false`, the method ignores the order of a time-ordered table. With
    `cover_groups: false`, it ignores the dataset's `coverage_by`. `pretrained` is the estimator's
    parameter of that name.
    """

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str
    base: str
    forecast: bool = True
    cover_groups: bool = True
    pretrained: bool | str = False

    @property
    def parts(self) -> dict[str, Any]:
        return self.model_extra or {}

    def supports_table(self, kind: TableKind) -> bool:
        """Return whether the method can run on this kind of table."""
        return _PEER_KINDS.get(self.base, kind) == kind and not (
            self.pretrained and kind == "random"
        )

    def get_capabilities(self) -> Abilities:
        """Return which of the shared settings the method reads."""
        if self.base in _PEER_KINDS:
            return Abilities(training=False, device=False)
        return get_abilities(self.build())

    def build(self) -> Method:
        method: Any = BUILT_IN_METHODS.get(self.base) or self._import_base()
        if isinstance(method, ExternalMethod):
            method.require_libraries()
        fields = dataclasses.fields(method) if dataclasses.is_dataclass(method) else ()
        field_types = {field.name: field.type for field in fields}
        if unknown := self.parts.keys() - field_types.keys():
            raise EvenbandError(
                f"Recipe {self.name}: {self.base} has no part {', '.join(sorted(unknown))}. "
                f"Its parts: {', '.join(field_types) or 'none'}."
            )
        parts = {part: self._build_part(part, field_types[part]) for part in self.parts}
        return dataclasses.replace(method, **parts) if parts else method

    def build_estimator(
        self,
        alpha: float,
        training: TrainingSettings,
        device: str,
        seed: int,
        time: str,
        series: str | None = None,
    ) -> IntervalRegressor:
        """Return the unfitted estimator for a table that the column `time` orders."""
        abilities = self.get_capabilities()
        options: dict[str, Any] = {"time": time, "series": series}
        if self.pretrained:
            options["pretrained"] = self.pretrained
        return IntervalRegressor(
            self.build() if self.parts or "." in self.base else self.base,
            alpha,
            training=training.model_dump() if abilities.training else None,
            device=device if abilities.device else "cpu",
            random_state=seed,
            **(options if self.forecast else {"time": False}),
        )

    def list_import_paths(self) -> Iterator[str]:
        """Yield the paths that the recipe names, whose code is part of the cache key."""
        for value in (self.base, *self.parts.values()):
            path = value.get("type") if isinstance(value, dict) else value
            if isinstance(path, str) and "." in path:
                yield path

    def _import_base(self) -> Method:
        method = self._load("base", self.base) if "." in self.base else None
        if not isinstance(method, Method):
            raise EvenbandError(
                f"Recipe {self.name}: base {self.base!r} is not a method. Give the import path "
                f"of an object with fit(data, setup), or one of: {', '.join(METHODS)}."
            )
        return method

    def _build_part(self, part: str, field_type: Any) -> Any:
        value = self.parts[part]
        if isinstance(value, dict) or (isinstance(value, str) and field_type is not str):
            return self._load(part, value)
        try:
            return (
                TypeAdapter(field_type).validate_python(value)
                if field_type in (int, float)
                else value
            )
        except ValueError as error:
            message = (
                f"Recipe {self.name}: {part} must be of type {field_type.__name__}, not {value!r}."
            )
            raise EvenbandError(message) from error

    def _load(self, part: str, value: str | dict[str, Any]) -> Any:
        arguments = dict(value) if isinstance(value, dict) else {"type": value}
        path = arguments.pop("type", "")
        try:
            loaded = pkgutil.resolve_name(path)
            if part in _FACTORY_PARTS:
                return partial(loaded, **arguments)
            return loaded(**arguments) if arguments or isinstance(loaded, type) else loaded
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise EvenbandError(
                f"Recipe {self.name}: cannot load {part} from {value!r} ({error}). Give a path "
                "such as my_module.my_function, with the module in src/ or installed."
            ) from error


DESCRIPTIONS = {
    "auto": "Blends six learners, models each row's distribution around them, then calibrates.",
    "split": "Split conformal prediction: one width for every row, around a point prediction.",
    "lacp": "Locally adaptive: the width follows a second model of the size of the errors.",
    "mondrian": "lacp, calibrated separately for each bin of predicted error size.",
    "full": "Full conformal prediction around a linear (ridge) model.",
    "cqr": "Conformalised quantile regression: predicts both bounds, then adjusts them equally.",
    "cqr_romano": "cqr as its authors' code trains it, favouring narrow intervals.",
    "chr": "Conformal histogram regression: the shortest interval of a predicted histogram.",
    "doicr": "Trains a centre and a scale, through calibration, for the least mean width.",
    "wm_ctr": "Trains both bounds, through calibration, for the least mean width.",
    "q_ctr": "cqr trained through calibration: the loss falls on the calibrated bounds.",
    "aq_ctr": "q_ctr that also learns how to share the misses between the two tails.",
    "wm_ctr_sc": "wm_ctr, with half of each mini-batch calibrating the other half.",
    "q_ctr_sc": "q_ctr, with half of each mini-batch calibrating the other half.",
    "q_ctr_mondrian": "q_ctr, with each mini-batch calibrated by the groups of coverage_by.",
    "aq_cqr": "cqr that also learns how to share the misses between the two tails.",
    "colombo": "Rescales a point predictor's errors for the least mean width over all levels.",
    "colombo_log": "colombo with a logarithmic link, which gives the same intervals.",
    "colombo_sigmoid": "colombo with a sigmoid link, which gives the same intervals.",
    "colombo_two_parameter": "colombo with a two-parameter scale in place of a network.",
    "colombo_quadratic": "colombo with a score that is quadratic in the error.",
    "mapie_cqr": "MAPIE's conformalised quantile regression, on LightGBM's defaults.",
    "mapie_cqr_tuned": "mapie_cqr with a slower learning rate and early stopping.",
    "crepes_mondrian": "crepes around a random forest, calibrated by bin of the trees' variance.",
    "realmlp": "RealMLP's quantiles, stopped and then calibrated by CQR on the calibration rows.",
    "catboost": "CatBoost's quantiles, stopped and then calibrated by CQR on the calibration rows.",
    "quantile_forest": "A quantile regression forest, calibrated by CQR.",
    "aci": "LightGBM, with adaptive conformal inference on a window of its recent errors.",
    "tracked_cqr": "LightGBM's two quantiles, each moved after every period by quantile tracking.",
    "lagged_aci": "aci around a model of the change from each series' recent level, with lags.",
    "skrub_mapie_cqr": "mapie_cqr on the features of skrub's TableVectorizer, which reads text.",
    "mapie_conditional": "MAPIE's conditional regressor around LightGBM, on the declared groups.",
    "seasonal_naive": "Repeats each series' last season, with normal errors.",
    "chronos_2": "Amazon's pretrained Chronos-2, zero-shot and not calibrated.",
}


def describe_recipe(recipe: Recipe) -> str:
    """Return the method in one sentence, for readers of the report and of MLflow."""
    if recipe.name in DESCRIPTIONS:
        return DESCRIPTIONS[recipe.name]
    parts = recipe.model_dump(exclude={"name", "base"}, exclude_defaults=True)
    changes = ", ".join(f"{part} = {_format_part(value)}" for part, value in parts.items())
    return f"{recipe.base} with {changes}." if changes else f"{recipe.base}."


def _format_part(value: object) -> str:
    if not isinstance(value, dict):
        return str(value).lower() if isinstance(value, bool) else str(value)
    arguments = ", ".join(f"{key}={item}" for key, item in value.items() if key != "type")
    return f"{value.get('type')}({arguments})"
