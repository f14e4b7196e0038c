"""A model directory. `manifest.json` has the format version and each other file's checksum."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from evenband.errors import EvenbandError
from evenband.forecasting.model import list_libraries
from evenband.io.atomic import (
    COMMITTED_DIRECTORY,
    STAGING_DIRECTORY,
    lock_directory,
    read_directory,
    require_writable,
    write_directory,
)
from evenband.models.interface import IntervalModel
from evenband.models.novelty import add_novelty_caches
from evenband.persistence.codec import TreeDecoder, TreeEncoder, get_import_path, make_trust_error
from evenband.persistence.migrations import FORMAT_VERSION, migrate_tree, repair_model
from evenband.persistence.redaction import redact_model
from evenband.persistence.requirements import list_requirements, merge_requirements

MANIFEST, TREE, ARRAYS, ESTIMATORS = _MODEL_FILES = (
    "manifest.json",
    "model.json",
    "arrays.safetensors",
    "estimators.skops",
)
REQUIREMENTS = "requirements.txt"
"""For pip. It has no checksum, because the user may edit it."""
_IGNORED_ENTRIES = {".DS_Store", "lost+found", STAGING_DIRECTORY}

ModelFiles = Mapping[str, bytes]

# skops trusts scikit-learn's estimators. These are the data types that common ones contain.
_TRUSTED_TYPES = {
    "collections.OrderedDict",
    "collections.defaultdict",
    "functools.partial",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMRegressor",
    "numpy.dtype",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._mutual_info.mutual_info_regression",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.frozen._frozen.FrozenEstimator",
    "sklearn.gaussian_process.kernels.ConstantKernel",
    "sklearn.gaussian_process.kernels.Matern",
    "sklearn.gaussian_process.kernels.Product",
    "sklearn.gaussian_process.kernels.RBF",
    "sklearn.gaussian_process.kernels.Sum",
    "sklearn.gaussian_process.kernels.WhiteKernel",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
}


def save_model(model: IntervalModel, path: Path) -> None:
    """Write the model to the directory `path` atomically."""
    require_replaceable(path)
    write_files(to_files(model), path)


def require_replaceable(path: Path) -> None:
    """Raise an error unless `path` is writable, and is absent, empty or a saved model."""
    require_writable(path)
    names = {entry.name for entry in path.iterdir()} - _IGNORED_ENTRIES if path.is_dir() else set()
    is_model = COMMITTED_DIRECTORY in names or {MANIFEST, ARRAYS} <= names
    other_names = names - {*_MODEL_FILES, REQUIREMENTS, COMMITTED_DIRECTORY} if is_model else names
    if path.is_file() or other_names:
        raise EvenbandError(
            f"{path} exists, and contains more than a saved model. Choose another path."
        )


def write_files(files: ModelFiles, path: Path) -> None:
    """Replace the model in `path` atomically, preserving the user's edits to its requirements."""
    with lock_directory(path):
        previous = read_directory(path, (MANIFEST, REQUIREMENTS))
        contents = dict.fromkeys(_MODEL_FILES, b"") | dict(files)
        if REQUIREMENTS in previous:
            try:
                previous_pins = json.loads(previous[MANIFEST])["requirements"]
            except (KeyError, TypeError, ValueError):
                previous_pins = list_requirements(())
            contents[REQUIREMENTS] = merge_requirements(
                previous[REQUIREMENTS], previous_pins, files[REQUIREMENTS].decode().split()
            )
        write_directory(path, contents)


def to_files(model: IntervalModel) -> ModelFiles:
    """Return the contents of the model's files, by name."""
    if model.pipeline.common_labels is None:
        model = redact_model(model)
    model, encoder = add_novelty_caches(model), TreeEncoder()
    files = {TREE: json.dumps(encoder.encode(model), allow_nan=False).encode()}
    files[ARRAYS] = safetensors.numpy.save(encoder.arrays)
    libraries = list_libraries(model) + (["torch"] if encoder.needs_torch else [])
    if encoder.estimators:
        files[ESTIMATORS], type_names = _dump_estimators(encoder.estimators)
        encoder.custom_names |= type_names - _TRUSTED_TYPES
        libraries.append("skops")
        if any(name.startswith("lightgbm.") for name in type_names):
            libraries.append("lightgbm")
    pins = list_requirements(encoder.custom_names, libraries)
    manifest = {
        "format_version": FORMAT_VERSION,
        "method": model.options.method,
        "needs_trust": sorted(encoder.custom_names),
        "requirements": pins,
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    return files | {
        MANIFEST: json.dumps(manifest, indent=2).encode(),
        REQUIREMENTS: "".join(f"{pin}\n" for pin in pins).encode(),
    }


def get_required_trust(files: ModelFiles) -> list[str]:
    """Return the names of the user-defined classes and functions in a saved model."""
    return json.loads(files[MANIFEST])["needs_trust"]


def load_model(path: Path, trusted: Collection[Any] = ()) -> IntervalModel:
    """Load a model directory of any released format."""
    if not (files := read_directory(path, _MODEL_FILES)):
        raise EvenbandError(f"{path} is not a saved model: it contains no {MANIFEST}.")
    try:
        return from_files(files, trusted)
    except EvenbandError:
        raise
    except ModuleNotFoundError as error:
        raise EvenbandError(
            f"The model needs the missing module {error.name}. Install {path / REQUIREMENTS}."
        ) from error
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise EvenbandError(f"The model in {path} is damaged: {reason}. Fit it again.") from error


def from_files(files: ModelFiles, trusted: Collection[Any] = ()) -> IntervalModel:
    """Verify the files against their manifest, and deserialise the model."""
    manifest, names = json.loads(files[MANIFEST]), {*map(get_import_path, trusted)}
    if (version := manifest["format_version"]) > FORMAT_VERSION:
        raise EvenbandError(
            f"The model has format version {version}, and is newer than this evenband, which reads "
            f"up to version {FORMAT_VERSION}. Upgrade evenband."
        )
    for name in {*files, *manifest["sha256"]} - {MANIFEST, REQUIREMENTS}:
        if hashlib.sha256(files[name]).hexdigest() != manifest["sha256"].get(name):
            raise ValueError(f"{name} does not match its checksum")
    # This check only lists all the names in one message. Each is enforced when it is resolved.
    if untrusted_names := {*get_required_trust(files)} - names:
        raise make_trust_error(untrusted_names)
    estimators = _load_estimators(files[ESTIMATORS], names) if ESTIMATORS in files else []
    arrays = safetensors.numpy.load(files[ARRAYS])
    tree = migrate_tree(json.loads(files[TREE]), version, arrays)
    return repair_model(TreeDecoder(arrays, estimators, names).decode(tree), version)


def _dump_estimators(estimators: list[Any]) -> tuple[bytes, set[str]]:
    """Return the estimators in skops's format, and the names in them that skops does not trust."""
    import skops.io

    try:
        content = skops.io.dumps(estimators)
        type_names = skops.io.get_untrusted_types(data=content)
        # skops can dump some objects that it cannot load.
        skops.io.loads(content, type_names)
    except Exception as error:
        raise EvenbandError(
            f"Your estimator or preprocessor cannot be saved without pickle ({error}). A lambda "
            "or a local function is the usual cause: define it at the top level of a module."
        ) from error
    return content, set(type_names)


def _load_estimators(content: bytes, trusted: set[str]) -> list[Any]:
    import skops.io

    type_names = skops.io.get_untrusted_types(data=content)
    if untrusted_names := {*type_names} - _TRUSTED_TYPES - trusted:
        raise make_trust_error(untrusted_names)
    return skops.io.loads(content, type_names)
