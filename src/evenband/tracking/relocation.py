"""Updates the absolute artifact paths of a local store whose project was moved or copied."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

OWNER_TAG = "evenband.experiment"

# Experiments from before OWNER_TAG are recognised by their description.
_OWNED_EXPERIMENTS = f"""
    SELECT DISTINCT experiment_id, artifact_location
    FROM experiments JOIN experiment_tags USING (experiment_id)
    WHERE artifact_location LIKE 'file:%/mlartifacts'
    AND (key = '{OWNER_TAG}' OR value LIKE 'One run for each `kedro run`%')
"""
_IN_EXPERIMENT = "experiment_id = :experiment_id"
_OF_EXPERIMENT_RUNS = f"run_id IN (SELECT run_uuid FROM runs WHERE {_IN_EXPERIMENT})"
# Each table, its column of absolute paths, and the filter for one experiment's rows.
_PATH_COLUMNS = (
    ("experiments", "artifact_location", _IN_EXPERIMENT),
    ("runs", "artifact_uri", _IN_EXPERIMENT),
    ("model_versions", "source", _OF_EXPERIMENT_RUNS),
    ("model_versions", "storage_location", _OF_EXPERIMENT_RUNS),
)


def get_artifact_directory(database: Path) -> Path:
    """Return the artifact directory beside `database`, after following symbolic links to it."""
    return database.resolve().with_name("mlartifacts")


def relocate_artifacts(database: Path) -> int:
    """Point evenband's experiments at the artifacts beside `database`; return how many changed.

    Other programs' experiments are never changed. Nor is an experiment whose artifacts are still at
    the recorded path and are absent beside `database`.
    """
    directory, relocated_count = get_artifact_directory(database), 0
    with closing(sqlite3.connect(database)) as connection, connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if not tables >= {"experiment_tags", *(table for table, _, _ in _PATH_COLUMNS)}:
            return 0
        for experiment_id, old_uri in connection.execute(_OWNED_EXPERIMENTS).fetchall():
            old_directory = Path(url2pathname(urlparse(old_uri).path))
            if old_directory == directory or (old_directory.exists() and not directory.exists()):
                continue
            relocated_count += 1
            for table, column, row_filter in _PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old AND {row_filter}",
                    {"old": old_uri, "new": directory.as_uri(), "experiment_id": experiment_id},
                )
    return relocated_count
