"""Record the latest run for Kedro-Viz: its configuration, and the status of its nodes.

Kedro-Viz's own hook records only `SequentialRunner`, and `kedro viz build` takes no `--params`.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kedro.framework.hooks import hook_impl
from kedro.io import DataCatalog
from kedro.pipeline import Node, Pipeline
from kedro.utils import is_kedro_project

from evenband.benchmark.catalog import StoredResult, UrlDataset, write_bytes
from evenband.benchmark.parameters import ConfigLoader
from evenband.benchmark.records import Failure

_EVENTS_PATH = Path(".viz", "kedro_pipeline_events.json")
_CONFIG_PATH = Path(".viz", "latest_run.json")

Event = dict[str, Any]


class LatestRunConfigLoader(ConfigLoader):
    """Use the latest run's `--env` and `--params` if EVENBAND_LATEST_RUN is set."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if os.environ.get("EVENBAND_LATEST_RUN") and _CONFIG_PATH.is_file():
            kwargs |= json.loads(_CONFIG_PATH.read_bytes())
        super().__init__(*args, **kwargs)


class WorkflowHooks:
    """Write the events of Kedro-Viz's Workflow tab. A reused node has a duration of 0."""

    def __init__(self) -> None:
        self._project_path: Path | None = None
        self._events: list[Event] = []
        self._start_times: dict[Node, float] = {}
        self._durations: dict[Node, float] = {}

    @hook_impl
    def before_pipeline_run(self, run_params: dict[str, Any]) -> None:
        project_path = Path(run_params["project_path"])
        self._project_path, self._durations = None, {}
        # The tab draws only the default pipeline, which `figures` is no part of.
        if is_kedro_project(project_path) and run_params["pipeline_names"] != ["figures"]:
            self._project_path = project_path
            self._events = [_create_event("before_pipeline_run")]
            self._write_json(_CONFIG_PATH, {k: run_params[k] for k in ("env", "runtime_params")})
            # An interrupted run must not show the status of the previous one.
            self._write_json(_EVENTS_PATH, [])

    @hook_impl
    def before_node_run(self, node: Node) -> None:
        self._start_times[node] = time.perf_counter()

    @hook_impl
    def after_node_run(self, node: Node) -> None:
        self._durations[node] = time.perf_counter() - self._start_times.pop(node)

    @hook_impl
    def after_worker_node_run(self, node: Node, seconds: float) -> None:
        """Receive a duration from `PoolRunner`, whose workers call no hooks."""
        self._durations[node] = seconds

    @hook_impl
    def after_pipeline_run(self, pipeline: Pipeline, catalog: DataCatalog) -> None:
        self._write_events(pipeline, catalog, None)

    @hook_impl
    def on_pipeline_error(self, error: Exception, pipeline: Pipeline, catalog: DataCatalog) -> None:
        self._write_events(pipeline, catalog, str(error))

    def _write_events(self, pipeline: Pipeline, catalog: DataCatalog, error: str | None) -> None:
        if self._project_path is None:
            return
        events, errors = self._events, [] if error is None else [error]
        for node in pipeline.nodes:
            outputs = [catalog.get(name) for name in node.outputs]
            stored = [output for output in outputs if isinstance(output, StoredResult)]
            is_stored = bool(stored) and all(output.has_file() for output in stored)
            if error is not None and not is_stored and node not in self._durations:
                continue
            duration = self._durations.get(node, 0)
            events.append(_create_event("after_node_run", str(node), duration=duration))
            if (failure := _load_failure(stored[0]) if is_stored else None) is not None:
                errors.append(str(failure))
                events.append(_create_event("on_node_error", str(node), error=str(failure)))
                continue
            for name in [*node.inputs, *node.outputs]:
                size = data.get_size() if isinstance(data := catalog.get(name), UrlDataset) else 0
                events.append(_create_event("after_dataset_saved", name, dataset=name, size=size))
        status = "on_pipeline_error" if errors else "after_pipeline_run"
        events.append(_create_event(status, error="\n".join(dict.fromkeys(errors))))
        self._write_json(_EVENTS_PATH, events)

    def _write_json(self, path: Path, content: Any) -> None:
        assert self._project_path is not None
        # The record is optional: a read-only project or a full disk must not replace a run's error.
        with suppress(OSError):
            write_bytes(str(self._project_path / path), json.dumps(content, default=str).encode())


def _load_failure(dataset: StoredResult) -> Failure | None:
    result = dataset.load() if dataset.has_failure() and dataset.exists() else None
    return result if isinstance(result, Failure) else None


def _create_event(kind: str, subject: str = "", **fields: Any) -> Event:
    """Return an event. Kedro-Viz identifies a node or dataset by the SHA-1 of `subject`."""
    node_id = hashlib.sha1(subject.encode(), usedforsecurity=False).hexdigest()[:8]
    return {"event": kind, "node_id": node_id, "timestamp": datetime.now(UTC).isoformat(), **fields}
