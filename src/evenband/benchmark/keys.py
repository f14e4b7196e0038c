"""Key each stored result by a hash of its node's code, parameters and inputs."""

import hashlib
import json
from typing import Any

from kedro.framework.hooks import hook_impl
from kedro.framework.project import pipelines
from kedro.io import DataCatalog
from kedro.pipeline import Pipeline
from pydantic import BaseModel

from evenband.benchmark.catalog import DataSource, StoredResult
from evenband.benchmark.code_hash import CodeHasher
from evenband.benchmark.parameters import get_current_parameters
from evenband.benchmark.recipes import Recipe
from evenband.errors import EvenbandError


class KeyHooks:
    """Set the key of each stored result before a run."""

    @hook_impl
    def before_pipeline_run(self, pipeline: Pipeline, catalog: DataCatalog) -> None:
        """Compute keys on the full graph, so that a partial run finds its upstream results."""
        full_pipeline = sum(pipelines.values(), Pipeline([]))
        assign_keys(full_pipeline.to_nodes(*(node.name for node in pipeline.nodes)), catalog)
        for name in sorted(pipeline.inputs()):
            if isinstance(dataset := catalog.get(name), StoredResult) and not dataset.exists():
                raise EvenbandError(
                    f"{name} is not stored for these parameters and this code. Run the earlier "
                    "pipelines with the same --env and --params, or --pipeline=benchmark."
                )
        for name in pipeline.datasets():
            if isinstance(dataset := catalog.get(name), StoredResult):
                dataset.mark_used()


def assign_keys(pipeline: Pipeline, catalog: DataCatalog) -> None:
    """Fetch every data source, and set the key of every stored result in the pipeline."""
    code = CodeHasher()
    keys = {name: _compute_fingerprint(name, catalog, code) for name in sorted(pipeline.inputs())}
    for node in pipeline.nodes:
        function = code.hash_modules(node.func.__module__), node.func.__qualname__
        for name in node.outputs:
            parts = [name, *function, *(keys[source] for source in node.inputs)]
            keys[name] = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
            if isinstance(dataset := catalog.get(name), StoredResult):
                dataset.key = keys[name]


def _compute_fingerprint(name: str, catalog: DataCatalog, code: CodeHasher) -> str:
    if isinstance(dataset := catalog.get(name), DataSource):
        return dataset.compute_fingerprint()
    if name != "parameters" and not name.startswith("params:"):
        raise EvenbandError(f"The input {name} has no fingerprint. Declare it as a DataSource.")
    # The catalog's parameters are models or plain dictionaries, depending on the pipeline.
    value: Any = get_current_parameters()
    if name != "parameters":
        for key in name.removeprefix("params:").split("."):
            value = dict(value)[key]
    recipe_code = code.hash_modules(*value.list_import_paths()) if isinstance(value, Recipe) else ""
    return json.dumps([value, recipe_code], sort_keys=True, default=_dump_model)


def _dump_model(value: BaseModel) -> dict[str, Any]:
    return value.model_dump(mode="json")
