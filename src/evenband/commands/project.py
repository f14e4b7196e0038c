"""The Kedro project around the working directory: its source directory and its recipes."""

import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from evenband.core.startup import get_default_conf_directory
from evenband.errors import EvenbandError


def add_source_directory() -> None:
    """Make the modules in the project's `src` directory importable."""
    # A saved model's requirements do not include Kedro.
    with suppress(ModuleNotFoundError):
        from kedro.utils import find_kedro_project

        source_directory = str((find_kedro_project(Path.cwd()) or Path.cwd()).resolve() / "src")
        if source_directory not in sys.path:
            sys.path.append(source_directory)


def configure_kedro() -> None:
    """Configure Kedro for this package, as `kedro run` does in a project."""
    # Kedro reads these variables on import.
    os.environ.setdefault("KEDRO_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("KEDRO_LOGGING_CONFIG", str(get_default_conf_directory() / "logging.yml"))
    from kedro.framework.project import configure_project

    configure_project("evenband")
    add_source_directory()


def resolve_recipe(name: str) -> dict[str, Any]:
    """Return the `IntervalRegressor` parameters that a recipe sets: none for a built-in method."""
    name = name.strip().lower()
    # The table of methods imports torch, which `auto` does not need.
    if name == "auto":
        return {}
    from evenband.methods.builtin import METHODS

    if name in METHODS:
        return {}
    # Kedro redirects warnings to its log on import.
    with warnings.catch_warnings():
        configure_kedro()
        from evenband.benchmark.parameters import ConfigLoader, find_project_root
        from evenband.benchmark.recipes import BUILT_IN_METHODS
        from evenband.settings import CONFIG_LOADER_ARGS

        source, environment = str(find_project_root() / "conf"), os.environ.get("KEDRO_ENV")
        recipes = ConfigLoader(source, environment, **CONFIG_LOADER_ARGS).parameters.recipes
    # Peers run only in the benchmark.
    peers = BUILT_IN_METHODS.keys() - METHODS.keys()
    recipes = {key: recipe for key, recipe in recipes.items() if recipe.base not in peers}
    if name not in recipes:
        raise EvenbandError(f"Unknown method {name!r}. Valid methods: {', '.join(recipes)}.")
    return {"method": recipes[name].build()} | ({} if recipes[name].forecast else {"time": False})
