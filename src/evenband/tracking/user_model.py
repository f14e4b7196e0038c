"""Registers a model that was fitted outside the benchmark."""

from collections.abc import Mapping
from pathlib import Path

from evenband.models.interface import IntervalModel
from evenband.models.multi_target import MultiTargetModel
from evenband.persistence.directory import to_files
from evenband.tracking.input_columns import describe_input_columns
from evenband.tracking.store import open_experiment, use_mlflow


def register_model(
    model: IntervalModel, name: str, metrics: Mapping[str, float], project: Path
) -> str:
    """Add a version under its own run, make it the champion, and return its number."""
    options, files = model.options, to_files(model)
    with use_mlflow():
        client, experiment_id = open_experiment(project)
        from evenband.tracking.records import to_mlflow_metrics, to_mlflow_params
        from evenband.tracking.registry import RegisteredModel

        run_id = client.create_run(
            experiment_id, run_name=f"{options.method} as {name}"
        ).info.run_id
        params = {key: str(value) for key, value in vars(options).items() if value is not None}
        client.log_batch(
            run_id,
            to_mlflow_metrics((n, v, 0) for n, v in metrics.items()),
            to_mlflow_params(params),
        )
        registered_model = RegisteredModel(client, name, "Prediction intervals from evenband.")
        tags = {"method": options.method}
        columns = describe_input_columns(model.pipeline)
        targets = model.names if isinstance(model, MultiTargetModel) else ()
        version = registered_model.add_version(
            run_id, files, columns, options.alpha, tags, "", targets
        )
        registered_model.set_champion_alias(version)
        client.set_terminated(run_id)
    return version
