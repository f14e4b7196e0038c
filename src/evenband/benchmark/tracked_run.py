"""The MLflow runs of one Kedro run: a parent, and a child for each dataset and method."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, RunTag

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import Source
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.packaging import Package
from evenband.benchmark.parameters import Parameters
from evenband.benchmark.recipes import describe_recipe
from evenband.benchmark.registration import register_models
from evenband.benchmark.report.ranking import SELECTION_RULE, select_method
from evenband.benchmark.scoring import DatasetResults, with_unevenness
from evenband.reporting.style import get_colour
from evenband.tracking.records import to_mlflow_metrics, to_mlflow_params
from evenband.tracking.store import get_tracking_uri, open_experiment

_MAX_CURVE_POINTS = 100
_MAX_NOTE_LENGTH = 5000
_NOTE_TAG, _PIPELINE_TAG = "mlflow.note.content", "evenband.pipeline"
_METRICS_NOTE = (
    f"{SELECTION_RULE} "
    "Metrics are means over seeds, and per_seed.csv has each one. `unevenness` (`mad` less "
    "`mad_floor`) is how far coverage strays across clusters of similar rows, beyond chance, in "
    "percentage points. `interval_score` is the width plus a penalty for misses. Lower is better "
    "for both. In the loss curves, a seed that has stopped keeps its last loss."
)


class TrackedRun:
    """A parent run, which is open until `finish`. `is_complete` is false for a partial run."""

    def __init__(self, project: Path, name: str, is_complete: bool, parameters: Parameters) -> None:
        self._client, self._experiment = open_experiment(project, parameters.mlflow.experiment)
        self._parameters = parameters
        self._tags = _read_git_tags(project) | {_PIPELINE_TAG: "true"}
        self._inputs: dict[str, DatasetInput] = {}
        self._digests: dict[str, str] = {}
        self._summary_lines: list[str] = []
        if get_tracking_uri() is None:
            self._terminate_stale_runs()
        tags = self._tags | {"whole_benchmark": str(is_complete).lower()}
        self._id = self._client.create_run(self._experiment, None, tags, name).info.run_id
        selection = {"datasets": parameters.datasets, "methods": parameters.methods}
        params = {
            key: "+".join(names) for key, names in selection.items()
        } | parameters.describe_protocol()
        self._client.log_batch(self._id, params=to_mlflow_params(params))

    def log_tables(self, tables: Sequence[Table]) -> None:
        """Link the run to its data. Each child is later linked to its own."""
        self._digests = digests = {table.name: table.compute_digest() for table in tables}
        params = {f"sha256.{name}": digest for name, digest in digests.items()}
        self._client.log_batch(self._id, params=to_mlflow_params(params))
        self._inputs = {
            table.name: self._create_input(table, digests[table.name]) for table in tables
        }
        if tables:
            self._client.log_inputs(self._id, list(self._inputs.values()))

    def log_text(self, text: str, name: str) -> None:
        self._client.log_text(self._id, text, name)

    def log_dataset(self, results: DatasetResults, packages: Mapping[str, Package]) -> None:
        """Log a child for each method, register the models, and name the champion."""
        children = {}
        for method in results.curves:
            per_seed = results.metrics[results.metrics["method"] == method]
            metrics = _build_metrics(results, method)
            children[method] = child = self._start_child(results, method, _METRICS_NOTE, metrics)
            self._client.log_text(child, per_seed.to_csv(index=False), "per_seed.csv")
            self._client.set_terminated(child)
        for failure in results.failures:
            child = self._start_child(results, failure.method, str(failure)[:2000], [])
            self._client.set_terminated(child, "FAILED")
        selection = select_method(results)
        summary = str(selection or f"On {results.name}, no method gave bounded intervals.")
        if packages:
            scores = results.compute_adjusted_scores().mean()
            summary += " " + register_models(
                self._client,
                self._parameters,
                results.name,
                self._digests[results.name],
                packages,
                children,
                dict(zip(scores.index, scores, strict=True)),
            )
        self._summary_lines.append(summary)

    def finish(self, status: str, note: str = "") -> None:
        """Close the run, with a note that lists each dataset's choice."""
        lines = [note, *(f"- {summary}" for summary in self._summary_lines)]
        if text := "\n".join(lines).strip():
            self._client.log_batch(self._id, tags=[RunTag(_NOTE_TAG, text[:_MAX_NOTE_LENGTH])])
        self._client.set_terminated(self._id, status)

    def _terminate_stale_runs(self) -> None:
        """Mark open runs as killed. The project lock guarantees that none is active."""
        query = f"status = 'RUNNING' AND tags.`{_PIPELINE_TAG}` = 'true'"
        for run in self._client.search_runs([self._experiment], query):
            self._client.set_terminated(run.info.run_id, "KILLED")

    def _start_child(
        self, results: DatasetResults, method: str, note: str, metrics: list[Metric]
    ) -> str:
        description = describe_recipe(self._parameters.recipes[method])
        tags = self._tags | {"mlflow.parentRunId": self._id, _NOTE_TAG: f"{description}\n\n{note}"}
        tags["mlflow.runColor"] = get_colour(method)
        name = f"{method} on {results.name}"
        run = self._client.create_run(self._experiment, None, tags, name).info.run_id
        params = {"dataset": results.name, "method": method}
        params |= self._parameters.describe_protocol(method, results.time_ordered)
        self._client.log_batch(run, metrics, to_mlflow_params(params))
        self._client.log_inputs(run, [self._inputs[results.name]])
        return run

    def _create_input(self, table: Table, digest: str) -> DatasetInput:
        source: dict[str, object]
        if isinstance(published := DATASETS.get(table.name), Source):
            kind, source = "http", {"url": published.url}
        elif published is None:
            kind, source = "local", {"uri": str(self._parameters.tables[table.name].path)}
        else:
            kind, source = "code", {"tags": {}}
        profile = json.dumps({"num_rows": len(table.y)})
        dataset = Dataset(table.name, digest[:8], kind, json.dumps(source), profile=profile)
        return DatasetInput(dataset, [InputTag("mlflow.data.context", "benchmark")])


def _build_metrics(results: DatasetResults, method: str) -> list[Metric]:
    """Return a method's means over the seeds, and its downsampled loss curves.

    MLflow sorts metrics by name, so the adjusted score and its two terms precede all others. Losses
    are not comparable between methods, so each method's curves have their own names and charts.
    """
    per_seed = with_unevenness(results.metrics[results.metrics["method"] == method])
    means = per_seed.drop(columns=["dataset", "method", "seed"]).mean().to_dict()
    means["adjusted_score"] = results.compute_adjusted_scores()[method].mean()
    means |= {f"adjusted_score/{name}": means[name] for name in ("interval_score", "unevenness")}
    points = [(str(name), value, 0) for name, value in means.items()]
    curves = results.curves[method]
    for name, curve in curves.iloc[:: len(curves) // _MAX_CURVE_POINTS + 1].items():
        key = f"training/{method}/{name}"
        points += [(key, loss, epoch) for loss, epoch in zip(curve, curve.index, strict=True)]
    return to_mlflow_metrics(points)


def _read_git_tags(project: Path) -> dict[str, str]:
    def run_git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=project, stderr=subprocess.DEVNULL, text=True
        ).strip()

    try:
        commit, changes = run_git("rev-parse", "HEAD"), run_git("status", "--porcelain")
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(bool(changes))}
