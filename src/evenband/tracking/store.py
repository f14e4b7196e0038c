"""Opens the MLflow tracking store: the project's SQLite file, or `MLFLOW_TRACKING_URI`."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlparse

from filelock import FileLock

from evenband.errors import EvenbandError
from evenband.tracking.relocation import OWNER_TAG, get_artifact_directory, relocate_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DEFAULT_EXPERIMENT = "evenband"
_EXPERIMENT_TAGS = {
    OWNER_TAG: "true",
    "mlflow.experimentKind": "custom_model_development",
    "mlflow.note.content": (
        "One run for each `kedro run`, holding its report. Expand it for a run per method and "
        "dataset, and compare those on `unevenness` and `interval_score`: lower is better."
    ),
}
_DEFAULT_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # With MLflow's defaults, a request to a server that is down takes minutes to fail.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
_CONNECT_TIMEOUT_SECONDS = 10


class TrackingError(EvenbandError):
    """A connection or a write to MLflow failed."""


def get_tracking_uri() -> str | None:
    """Return `MLFLOW_TRACKING_URI`, or None if it is unset or empty."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_database_path(project: Path) -> Path:
    """Return the path of the project's local store."""
    return project / "data" / "mlflow.db"


def get_local_uri(project: Path) -> str:
    """Return the SQLAlchemy URI of the project's local store."""
    from sqlalchemy import URL

    return str(URL.create("sqlite", database=str(get_database_path(project))))


def is_stored_locally(client: "MlflowClient", run_id: str) -> bool:
    """Return whether the tracking store, the registry and the run's artifacts are local files."""
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or client.tracking_uri
    uris = client.tracking_uri, registry_uri, client.get_run(run_id).info.artifact_uri
    return all(
        urlparse(uri).scheme in ("file", "sqlite") or Path(uri).is_absolute() for uri in uris
    )


def validate_model_name(name: str) -> None:
    """Raise unless every registry accepts `name`. Dots are allowed, for catalog.schema.model."""
    if not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise EvenbandError(f"Cannot register as {name!r}. Use letters, digits, '.', '-' and '_'.")


def open_experiment(project: Path, name: str | None = None) -> tuple["MlflowClient", str]:
    """Return a client and the id of the experiment `name`, or of `MLFLOW_EXPERIMENT_NAME`.

    The store is at `MLFLOW_TRACKING_URI`, or else in the project's `data` directory.
    """
    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT
    if uri := get_tracking_uri():
        _check_database_connection(uri)
        return _get_or_create_experiment(uri, name, None)
    database = get_database_path(project)
    database.parent.mkdir(exist_ok=True)
    # Concurrent schema creation by two processes fails.
    with FileLock(database.with_name(".mlflow.lock")):
        if database.exists():
            relocate_artifacts(database)
        else:
            with closing(sqlite3.connect(database)) as connection:
                # Write-ahead logging makes each commit cheaper.
                connection.execute("PRAGMA journal_mode=WAL")
        artifact_uri = get_artifact_directory(database).as_uri()
        return _get_or_create_experiment(get_local_uri(project), name, artifact_uri)


@contextmanager
def use_mlflow() -> Iterator[None]:
    """Apply evenband's MLflow defaults within the block, and raise its errors as `TrackingError`.

    The user's environment variables take precedence. The message omits credentials in the URI.
    """
    added = {key: value for key, value in _DEFAULT_ENVIRONMENT.items() if key not in os.environ}
    os.environ.update(added)
    # MLflow reads its telemetry setting on import.
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError, ImportError) as error:
        message = f"at {get_tracking_uri() or 'data/mlflow.db'}: {str(error).splitlines()[0][:160]}"
        raise TrackingError(
            f"Cannot write to MLflow {re.sub('//[^/@ ]*@', '//', message)}"
        ) from error
    finally:
        for key in added:
            os.environ.pop(key, None)


def _check_database_connection(uri: str) -> None:
    """Connect to a database server once. MLflow itself retries for over three minutes."""
    if not uri.startswith(("postgresql", "mysql")):
        return
    from sqlalchemy import NullPool, create_engine

    arguments = {} if "pg8000" in uri else {"connect_timeout": _CONNECT_TIMEOUT_SECONDS}
    create_engine(uri, poolclass=NullPool, connect_args=arguments).connect().close()


def _get_or_create_experiment(
    uri: str, name: str, artifact_uri: str | None
) -> tuple["MlflowClient", str]:
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    client = MlflowClient(uri)
    if (experiment := client.get_experiment_by_name(name)) is None:
        return client, client.create_experiment(name, artifact_uri, _EXPERIMENT_TAGS)
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return client, experiment.experiment_id
