"""The typed parameters of a run, and their loader. `conf/base/parameters.yml` explains each."""

import json
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from kedro.config import OmegaConfigLoader
from kedro.framework import project
from kedro.utils import find_kedro_project
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import DeclaredTable
from evenband.benchmark.datasets.splits import SplitSettings
from evenband.benchmark.datasets.table import TableKind
from evenband.benchmark.frame_peers import GROUP_PEERS
from evenband.benchmark.recipes import BUILT_IN_METHODS, Recipe
from evenband.core.startup import get_default_conf_directory
from evenband.errors import EvenbandError
from evenband.methods.interface import Abilities
from evenband.training.runtime import require_device
from evenband.training.settings import TrainingSettings

_KIND_DESCRIPTIONS = {
    "random": "is not in time order",
    "walk": "is in time order",
    "panel": "is a panel",
}


def _parse_names(value: Any) -> Any:
    """Parse a list, or `a+b`, since Kedro's --params splits on commas."""
    names = value.split("+") if isinstance(value, str) else value
    if not isinstance(names, list):
        return names
    return list(dict.fromkeys(str(name).strip().lower() for name in names))


Names = Annotated[list[str], BeforeValidator(_parse_names), Field(min_length=1)]
Columns = Annotated[
    list[str],
    BeforeValidator(lambda value: value.split("+") if isinstance(value, str) else value),
    Field(min_length=1),
]


class AblationSettings(BaseModel):
    """The size of the comparison of calibration rules, in the pipeline `figures`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: str
    seeds: PositiveInt
    epochs: PositiveInt


class MlflowSettings(BaseModel):
    """The experiment, the registered models' names, and consent to upload a user's models."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    experiment: str | None = None
    model_prefix: str = Field(default="evenband-", pattern=r"^(\w[\w.-]*)?$")
    upload_models: bool = False


class Parameters(BaseModel):
    """All the parameters of a run, checked against each other."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    datasets: Names
    methods: Names
    seeds: PositiveInt
    first_seed: NonNegativeInt
    alpha: float = Field(gt=0, lt=1)
    split: SplitSettings
    training: TrainingSettings
    device: str
    workers: PositiveInt | None
    fresh: bool
    accept_meps_agreement: bool
    mlflow: MlflowSettings = MlflowSettings()
    ablation: AblationSettings
    recipes: dict[str, Recipe]
    tables: dict[str, DeclaredTable] = {}
    coverage_by: dict[str, Columns] = {}

    @field_validator("tables", mode="before")
    @classmethod
    def _check_tables(cls, tables: Any) -> Any:
        for name in tables if isinstance(tables, dict) else ():
            _require_identifier(name)
            if name in DATASETS:
                raise ValueError(f"{name} is built in. Give your table another name")
        return tables or {}

    @field_validator("recipes", mode="before")
    @classmethod
    def _add_built_in(cls, recipes: Any) -> Any:
        if not isinstance(recipes := recipes or {}, dict):
            return recipes
        for name, recipe in recipes.items():
            _require_identifier(name)
            defaults = Recipe(name=name, base=name).model_dump()
            if name in BUILT_IN_METHODS and defaults | dict(recipe) != defaults:
                raise ValueError(f"{name} is built in. Give your recipe another name")
        recipes = {name: {"base": name} for name in BUILT_IN_METHODS} | recipes
        return {n: r | {"name": n} if isinstance(r, dict) else r for n, r in recipes.items()}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        _require_known(
            "dataset",
            [*self.datasets, self.ablation.dataset, *self.coverage_by],
            [*DATASETS, *self.tables],
        )
        _require_known("method", self.methods, self.recipes)
        for dataset in self.coverage_by:
            if (table_kind := self.get_table_kind(dataset)) != "random":
                raise ValueError(
                    f"coverage_by.{dataset} needs a table that is split at random, but {dataset} "
                    f"{_KIND_DESCRIPTIONS[table_kind]}."
                )
        require_device(self.device)
        for method in self.methods:
            self.recipes[method].build()
        for dataset, methods in self.select_methods().items():
            if not methods:
                kind = _KIND_DESCRIPTIONS[self.get_table_kind(dataset)]
                if GROUP_PEERS.keys() & self.methods and dataset not in self.coverage_by:
                    kind += " and has no coverage_by"
                raise ValueError(
                    f"{dataset} {kind}, so none of these peers runs on it: "
                    f"{', '.join(self.methods)}. Add another method, such as auto."
                )
        return self

    def get_table_kind(self, dataset: str) -> TableKind:
        return self.tables[dataset].kind if dataset in self.tables else DATASETS[dataset].kind

    def select_methods(self) -> dict[str, list[str]]:
        """Return each dataset's methods. A peer runs only on its own kind of table."""
        return {
            dataset: [
                m
                for m in self.methods
                if self.recipes[m].supports_table(self.get_table_kind(dataset))
                and (dataset in self.coverage_by or self.recipes[m].base not in GROUP_PEERS)
            ]
            for dataset in self.datasets
        }

    def describe_protocol(
        self, method: str | None = None, time_ordered: bool = False
    ) -> dict[str, str]:
        """Return the settings that affect all results, or one method's, under --params's keys."""
        abilities = Abilities() if method is None else self.recipes[method].get_capabilities()
        values = self.model_dump(mode="json")
        settings = {key: values[key] for key in ("alpha", "seeds", "first_seed")}
        if method is None:
            settings |= {
                f"coverage_by.{name}": "+".join(columns)
                for name, columns in self.coverage_by.items()
            }
        if abilities.device:
            settings["device"] = self.device
        for section, is_used in {"split": not time_ordered, "training": abilities.training}.items():
            if is_used:
                settings |= {f"{section}.{key}": value for key, value in values[section].items()}
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}


def parse_parameters(raw: dict[str, Any]) -> Parameters:
    """Return the validated parameters, or raise one error that lists every violation."""
    try:
        return Parameters.model_validate(raw)
    except ValidationError as error:
        raise EvenbandError(" ".join(map(_format_error, error.errors()))) from None


def _require_identifier(name: Any) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
        raise ValueError(f"the name {name!r} must be lower-case letters, digits and _")


def _require_known(kind: str, names: Iterable[str], valid: Collection[str]) -> None:
    for name in names:
        if name not in valid:
            raise ValueError(f"Unknown {kind} {name!r}. Valid {kind}s: {', '.join(valid)}.")


def _format_error(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        section: Any = Parameters
        for name in error["loc"][:-1]:
            section = (
                DeclaredTable
                if key.startswith("tables.")
                else section.model_fields[name].annotation
            )
        return f"Unknown parameter {key!r}. Valid keys: {', '.join(section.model_fields)}."
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        return f"Parameter {key}: {reason}." if key else reason
    if error["type"] == "missing":
        return f"Parameter {key} is missing."
    return f"Parameter {key} is {error['input']!r}: {error['msg']}."


class ConfigLoader(OmegaConfigLoader):
    """Validates the parameters, and records its latest instance.

    Kedro builds a session's loader before it first asks for the pipelines.
    """

    latest: ClassVar["ConfigLoader | None"] = None
    project_directory: Path | None = None
    """The session's project directory, which a hook sets."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ConfigLoader.latest = self
        # Kedro caches the graph for the process, but the next session may select other methods.
        if project.PACKAGE_NAME:
            project.pipelines.configure(f"{project.PACKAGE_NAME}.pipeline_registry")

    def _get_conf_env_path(self, env: str) -> str:
        """Return the environment's directory, or the package's copy if the project has none."""
        path = super()._get_conf_env_path(env)
        if (
            Path(self.conf_source) != (self.project_directory or find_project_root()) / "conf"
            or Path(path).is_dir()
        ):
            return path
        if env == self.default_run_env:
            return self._get_conf_env_path(self.base_env)
        return str(packaged) if (packaged := get_default_conf_directory() / env).is_dir() else path

    @cached_property
    def parameters(self) -> Parameters:
        return parse_parameters(super().__getitem__("parameters"))

    def __getitem__(self, key: str) -> dict[str, Any]:
        if key == "parameters":
            return self.parameters.model_dump(mode="json")
        return super().__getitem__(key)


def get_project_root() -> Path:
    """Return the directory that holds `data/`: the latest session's, or else as Kedro finds it."""
    if ConfigLoader.latest is not None and ConfigLoader.latest.project_directory:
        return ConfigLoader.latest.project_directory
    return find_project_root()


def find_project_root() -> Path:
    """Return the Kedro project around the working directory, or else that directory."""
    return Path(find_kedro_project(Path.cwd()) or Path.cwd()).resolve()


def get_current_parameters() -> Parameters:
    """Return the latest session's parameters. `kedro registry` has none, and gets the defaults."""
    if (loader := ConfigLoader.latest) is None:
        loader = ConfigLoader(project.settings.CONF_SOURCE, **project.settings.CONFIG_LOADER_ARGS)
    return loader.parameters
