"""Registers a benchmark's models for one dataset, and selects the champion."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.entities import RunTag
from mlflow.exceptions import MlflowException

from evenband.benchmark.packaging import Package
from evenband.benchmark.parameters import Parameters
from evenband.benchmark.recipes import describe_recipe
from evenband.tracking.registry import RegisteredModel
from evenband.tracking.store import is_stored_locally

logger = logging.getLogger(__name__)

_NOTE_TAG, _SCORE_TAG, _PROTOCOL_TAG = "mlflow.note.content", "adjusted_score", "protocol"
_CHAMPION_SUFFIX = " (champion)"
_DESCRIPTION = (
    "The first seed's model of each method on {}. The champion has the lowest `adjusted_score` "
    "among the versions with the latest run's `protocol`: the same table, alpha, seeds and split."
)


def register_models(
    client: MlflowClient,
    parameters: Parameters,
    dataset: str,
    table_digest: str,
    packages: Mapping[str, Package],
    run_ids: Mapping[str, str],
    scores: Mapping[str, float],
) -> str:
    """Add a version for each package, update the champion, and return a Markdown summary.

    `packages`, `run_ids` and `scores` are keyed by method. A lower score is better, and a method
    without a finite score cannot be the champion. The models of a user's table go to a remote store
    only if `mlflow.upload_models` is true.
    """
    is_private = dataset in parameters.tables and not parameters.mlflow.upload_models
    any_run_id = next(iter(run_ids.values()))
    if is_private and not is_stored_locally(client, any_run_id):
        message = (
            f"The metrics and the report of {dataset} go to the remote MLflow store, but its "
            "models do not. To register them there, set mlflow.upload_models=true, or give "
            "compare --upload-models."
        )
        logger.warning(message)
        return message
    name = parameters.mlflow.model_prefix + dataset
    model = RegisteredModel(client, name, _DESCRIPTION.format(dataset))
    protocol = _hash_protocol(parameters, dataset, table_digest)
    for method, package in packages.items():
        assert package.files is not None
        run_id, description = run_ids[method], describe_recipe(parameters.recipes[method])
        tags = {"method": method, "seeds": str(parameters.seeds), _PROTOCOL_TAG: protocol}
        if scores.get(method, float("inf")) < float("inf"):
            tags[_SCORE_TAG] = f"{scores[method]:.10g}"
        version = model.add_version(
            run_id, package.files, package.columns, parameters.alpha, tags, description
        )
        note = client.get_run(run_id).data.tags.get(_NOTE_TAG, "")
        run_tags = [
            RunTag("model", f"models:/{name}/{version}"),
            RunTag(_NOTE_TAG, f"{note}\n\nIts model is {_format_link(name, version)}."),
        ]
        client.log_batch(run_id, tags=run_tags)
    previous = model.get_champion_version()
    if (champion := _update_champion(model, protocol, previous)) is None:
        return ""
    version_run_ids = [model.versions[number].run_id for number in (previous, champion) if number]
    _mark_champion_runs(client, name, champion, filter(None, [any_run_id, *version_run_ids]))
    link = _format_link(name, champion)
    return f"When this run ended, `models:/{name}@champion` was {link}."


def _hash_protocol(parameters: Parameters, dataset: str, table_digest: str) -> str:
    """Return a digest of everything, other than the method, that determines a score."""
    settings = parameters.model_dump(mode="json", include={"alpha", "seeds", "first_seed", "split"})
    if table := parameters.tables.get(dataset):
        settings |= {"time": table.time, "groups": table.groups}
        if table.series:
            settings |= table.model_dump(include={"series", "horizon", "season"})
    if columns := parameters.coverage_by.get(dataset):
        settings["coverage_by"] = columns
    content = json.dumps([table_digest, settings], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def _update_champion(model: RegisteredModel, protocol: str, previous: str | None) -> str | None:
    """Give the alias to the best version of `protocol`, log any move, and return the champion."""
    scores = {
        number: float(version.tags[_SCORE_TAG])
        for number, version in model.versions.items()
        if version.tags.get(_PROTOCOL_TAG) == protocol and _SCORE_TAG in version.tags
    }
    best = min(scores, key=lambda number: (scores[number], number != previous), default=previous)
    if best is None or best == previous:
        return best
    model.set_champion_alias(best)
    if previous is not None:
        reason = "is not comparable: its table, alpha, seeds or split differ, or it has no score"
        if previous in scores:
            reason = f"scores {scores[previous]:.4g} against {scores[best]:.4g}"
        old, new = (
            f"version {number} ({model.versions[number].tags.get('method', 'unknown method')})"
            for number in (previous, best)
        )
        message = "%s@champion moved from %s to %s. Version %s %s."
        logger.warning(message, model.name, old, new, previous, reason)
    return best


def _mark_champion_runs(
    client: MlflowClient, name: str, champion: str, run_ids: Iterable[str]
) -> None:
    """Tag and rename the runs of the champion version, and unmark those of other versions.

    Only the experiments of `run_ids` are searched.
    """
    experiment_ids = set()
    for run_id in run_ids:
        # A version outlives a run that was permanently deleted.
        with suppress(MlflowException):
            experiment_ids.add(client.get_run(run_id).info.experiment_id)
    prefix = f"models:/{name}/"
    for query in ("tags.champion = 'true'", f"tags.model = '{prefix}{champion}'"):
        for run in client.search_runs([*experiment_ids], query):
            run_id, uri = run.info.run_id, run.data.tags.get("model", "")
            is_champion = uri == prefix + champion
            if not uri.startswith(prefix) or is_champion == ("champion" in run.data.tags):
                continue
            run_name = run.info.run_name.removesuffix(_CHAMPION_SUFFIX)
            if is_champion:
                client.set_tag(run_id, "champion", "true")
                run_name += _CHAMPION_SUFFIX
            else:
                client.delete_tag(run_id, "champion")
            client.update_run(run_id, name=run_name)


def _format_link(name: str, version: str) -> str:
    return f"[{name}, version {version}](#/models/{name}/versions/{version})"
