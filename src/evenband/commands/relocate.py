"""`evenband relocate`."""

from pathlib import Path

from evenband.commands.output import print_line
from evenband.errors import EvenbandError
from evenband.tracking.relocation import relocate_artifacts
from evenband.tracking.store import get_database_path


def relocate_store() -> None:
    """Update the artifact paths in the working directory's MLflow store."""
    if not (database := get_database_path(Path())).is_file():
        raise EvenbandError(f"{database} does not exist. Run this in the project's directory.")
    print_line(f"Experiments relocated in {database}: {relocate_artifacts(database)}.")
