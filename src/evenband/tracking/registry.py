"""Saved models as versions in MLflow's registry."""

import hashlib
import io
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature

from evenband.persistence.directory import (
    MANIFEST,
    REQUIREMENTS,
    ModelFiles,
    get_required_trust,
    write_files,
)
from evenband.persistence.requirements import find_imported_code, list_source_files
from evenband.tracking.signature import build_signature
from evenband.tracking.store import validate_model_name

_CHAMPION_ALIAS = "champion"
_DIGEST_TAG = "evenband_sha256"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Each version's tags cost one request.
_MAX_FETCHED_VERSIONS = 100


class RegisteredModel:
    """One registered model, which is created if it does not exist.

    Unity Catalog cannot search by tag or for models, so this class uses neither.
    """

    def __init__(self, client: MlflowClient, name: str, description: str) -> None:
        validate_model_name(name)
        self._client, self.name = client, name
        try:
            client.create_registered_model(name, description=description)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
                raise

    @cached_property
    def versions(self) -> dict[str, ModelVersion]:
        """The champion and the latest versions, with their tags, by number in ascending order."""
        matches = self._client.search_model_versions(f"name = '{self.name}'")
        numbers = {*sorted(int(each.version) for each in matches)[-_MAX_FETCHED_VERSIONS:]}
        if champion := self.get_champion_version():
            numbers.add(int(champion))
        return {str(n): self._client.get_model_version(self.name, str(n)) for n in sorted(numbers)}

    def add_version(
        self,
        run_id: str,
        files: ModelFiles,
        columns: Mapping[str, bool],
        alpha: float,
        tags: Mapping[str, str],
        description: str,
        targets: Sequence[str | int] = (),
    ) -> str:
        """Add a version and return its number, or that of one with the same files and tags.

        `columns` comes from `describe_input_columns`. `targets` are their names, if several.
        """
        digest = hashlib.sha256(files[MANIFEST] + repr(sorted(tags.items())).encode()).hexdigest()
        for number, version in self.versions.items():
            if version.tags.get(_DIGEST_TAG) == digest:
                return number
        with tempfile.TemporaryDirectory() as directory:
            path = _save_pyfunc(Path(directory), files, build_signature(columns, alpha, targets))
            self._client.log_artifacts(run_id, str(path), "model")
        source = f"{self._client.get_run(run_id).info.artifact_uri}/model"
        version = self._client.create_model_version(
            self.name, source, run_id, {**tags, _DIGEST_TAG: digest}, description=description
        )
        number = str(version.version)
        self.versions[number] = self._client.get_model_version(self.name, number)
        return number

    def get_champion_version(self) -> str | None:
        """Return the number of the version that has the alias `champion`, if any."""
        number = self._client.get_registered_model(self.name).aliases.get(_CHAMPION_ALIAS)
        return None if number is None else str(number)

    def set_champion_alias(self, version: str) -> None:
        """Point the alias `champion` at `version`."""
        self._client.set_registered_model_alias(self.name, _CHAMPION_ALIAS, version)


def _save_pyfunc(directory: Path, files: ModelFiles, signature: ModelSignature) -> Path:
    """Write a saved model as an MLflow model under `directory`, and return its path."""
    trusted = get_required_trust(files)
    write_files(files, directory / "saved")
    (directory / "source.zip").write_bytes(_zip_source(tuple(trusted)))
    # MLflow warns that there is no input example, which would put a user's row into the registry.
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            directory / "pyfunc",
            python_model=str(_PACKAGE_DIRECTORY / "tracking" / "entry.py"),
            artifacts={"model": str(directory / "saved"), "source": str(directory / "source.zip")},
            model_config={"trusted": trusted},
            signature=signature,
            pip_requirements=[
                f"mlflow=={mlflow.__version__}",
                *files[REQUIREMENTS].decode().split(),
            ],
        )
    return directory / "pyfunc"


@cache
def _zip_source(trusted: tuple[str, ...]) -> bytes:
    """Return a zip archive of evenband, which is not on PyPI, and of the user's modules."""
    roots, _ = find_imported_code(trusted)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for root in sorted({_PACKAGE_DIRECTORY, *roots}):
            for path in list_source_files(root):
                archive.write(path, path.relative_to(root.parent))
    return content.getvalue()
