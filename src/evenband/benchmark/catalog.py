"""The dataset classes of `conf/base/catalog.yml`. A path may be any fsspec URL."""

import base64
import hashlib
import io
import json
import math
import pickle
import struct
import tempfile
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import pandas as pd
from fsspec.implementations.local import LocalFileSystem
from kedro.io import AbstractDataset, DatasetError
from kedro_datasets._typing import HTMLPreview, ImagePreview, TablePreview
from PIL import Image

from evenband.benchmark.datasets.embedded import EmbeddedDataset
from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import SourceFile, UserTable
from evenband.benchmark.parameters import get_current_parameters, get_project_root
from evenband.errors import EvenbandError
from evenband.io.atomic import replace_file

Origin = EmbeddedDataset | SourceFile | UserTable
Metadata = dict[str, Any] | None

# Whether a later run may reuse the result, and the checksum of the payload.
_HEADER = struct.Struct("<?I")
_MAX_PREVIEW_ROWS = 40
# Kedro-Viz parses Markdown inside HTML, so Markdown's characters are replaced by homoglyphs.
_MARKDOWN_HOMOGLYPHS = str.maketrans("_*`[]", "ˍ∗ˋ［］")
# Kedro-Viz discards the page's <head>, and clips content that overflows its preview.
_PREVIEW_STYLE = """<style>
.html-renderer { width: 85vw; }
.html-renderer img { max-width: 100%; }
.html-renderer .scroll { overflow: auto; max-height: 75vh; white-space: nowrap; }
.scrollable-container .html-renderer { width: auto; margin-right: 20px; }
</style>"""
# Kedro-Viz scales an image to the height of the window, and clips a wider one at both sides.
_MAX_ASPECT_RATIO = 1.4
_MISSING_OUTPUT_MESSAGE = "Run the pipeline to create this output."


class DataSource(AbstractDataset[None, Origin]):
    """The dataset or the user's table called `dataset`. `path` is the download directory."""

    def __init__(self, dataset: str, path: str, metadata: Metadata = None) -> None:
        if not _is_local(path):
            raise EvenbandError(f"The path of a DataSource must be a local directory; got {path}.")
        self._name, self._download_directory = dataset, Path(fsspec.url_to_fs(path)[1])
        self._origin: Origin | None = None
        self.metadata = metadata

    def compute_fingerprint(self) -> str:
        """Return text that changes with the file's bytes, and with its read options."""
        if isinstance(origin := self.load(), EmbeddedDataset):
            return self._name
        options = origin.file.model_dump_json() if isinstance(origin, UserTable) else ""
        path = origin.file.path if isinstance(origin, UserTable) else origin.path
        if not path.is_file():
            raise EvenbandError(f"The table {self._name} needs {path}, which does not exist.")
        with path.open("rb") as file:
            return f"{self._name} {options}{hashlib.file_digest(file, 'sha256').hexdigest()}"

    def load(self) -> Origin:
        """Find or download the file. The driver does so first, and workers get its path."""
        if self._origin is None:
            parameters = get_current_parameters()
            if (file := parameters.tables.get(self._name)) is not None:
                path = get_project_root() / file.path.expanduser()
                self._origin = UserTable(self._name, file.model_copy(update={"path": path}))
            elif isinstance(source := DATASETS[self._name], EmbeddedDataset):
                self._origin = source
            else:
                path = source.fetch(self._download_directory, parameters.accept_meps_agreement)
                self._origin = SourceFile(source, path)
        return self._origin

    def save(self, data: None) -> None:
        raise DatasetError("A data source is read-only.")

    def _describe(self) -> dict[str, Any]:
        return {"dataset": self._name, "path": str(self._download_directory)}


class UrlDataset(AbstractDataset[Any, Any]):
    """The base of the datasets that are stored at an fsspec URL."""

    def __init__(self, path: str, metadata: Metadata = None) -> None:
        self._url, self.metadata = path, metadata

    def get_size(self) -> int:
        """Return the size of the dataset's files in bytes."""
        filesystem, _ = fsspec.url_to_fs(self._url)
        return sum(filesystem.size(path) for path in self._list_paths())

    @abstractmethod
    def _list_paths(self) -> list[str]:
        """Return the paths of the existing files that `load` reads."""

    def _read_files(self) -> dict[str, bytes]:
        filesystem, _ = fsspec.url_to_fs(self._url)
        return {Path(path).stem: filesystem.cat_file(path) for path in self._list_paths()}

    def _describe(self) -> dict[str, Any]:
        return {"path": self._url}


class StoredResult(UrlDataset):
    """A node's result, in a directory with one file for each key, so no run overwrites another.

    A run sets `key` before it starts. Without a key, as in a notebook or Kedro-Viz, `load` returns
    the result that was most recently saved or reused.
    """

    key: str | None = None

    def save(self, data: Any) -> None:
        payload = pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
        header = _HEADER.pack(not getattr(data, "failures", ()), zlib.crc32(payload))
        write_bytes(f"{self._url}/{self.key or 'unkeyed'}.result", header + payload)

    def load(self) -> Any:
        if (stored := self._read_payload()) is None:
            raise EvenbandError(f"{self._url} has no valid result. Run the benchmark pipeline.")
        return pickle.loads(stored[1])

    def mark_used(self) -> None:
        """Make this key's result the most recent one. Object stores cannot touch a file."""
        if self.has_file():
            write_bytes(f"{self._url}/{self.key}.used", b"")

    def has_file(self) -> bool:
        """Return whether the result's file exists, without verifying its checksum."""
        return bool(self._list_paths())

    def is_reusable(self) -> bool:
        """Return whether the result exists, has a valid checksum and records no failure."""
        return (stored := self._read_payload()) is not None and stored[0]

    def has_failure(self) -> bool:
        """Return whether the header of the result's file records a failure."""
        filesystem, directory = fsspec.url_to_fs(self._url)
        return bool(filesystem.head(f"{directory}/{self.key}.result", 1) == b"\0")

    def _exists(self) -> bool:
        return self._read_payload() is not None

    def _read_payload(self) -> tuple[bool, memoryview] | None:
        content = memoryview(next(iter(self._read_files().values()), b""))
        if len(content) < _HEADER.size:
            return None
        (is_reusable, checksum), payload = _HEADER.unpack_from(content), content[_HEADER.size :]
        return (is_reusable, payload) if zlib.crc32(payload) == checksum else None

    def _list_paths(self) -> list[str]:
        filesystem, _ = fsspec.url_to_fs(self._url)
        paths = _list_directory(self._url)
        suffixes = (".result", ".used") if self.key is None else (f"/{self.key}.result",)
        candidates = [path for path in paths if path.endswith(suffixes)]
        candidates.sort(key=filesystem.modified, reverse=True)
        results = [path.rpartition(".")[0] + ".result" for path in candidates]
        return [path for path in results if path in paths][:1]


class StoredTable(StoredResult):
    """A result whose `preview()` returns a DataFrame, which Kedro-Viz shows."""

    def preview(self) -> TablePreview:
        frame = self.load().preview() if self.exists() else pd.DataFrame([_MISSING_OUTPUT_MESSAGE])
        return TablePreview(frame.head(_MAX_PREVIEW_ROWS).map(_format_cell).to_dict(orient="split"))


class StoredPlots(StoredResult):
    """A result with responsive `images`, which Kedro-Viz shows."""

    def preview(self) -> ImagePreview:
        images = self.load().images.values() if self.exists() else []
        return _tile_images([image.wide for image in images])


class WholeFile(UrlDataset):
    """Write another dataset's file atomically.

    `dataset` is the catalog entry of a single-file dataset, without its `filepath`.
    """

    def __init__(self, filepath: str, dataset: dict[str, Any], metadata: Metadata = None) -> None:
        super().__init__(filepath, metadata)
        self._config = dataset

    def save(self, data: Any) -> None:
        with self._open_temporary_dataset() as (dataset, path):
            dataset.save(data)
            write_bytes(self._url, path.read_bytes())

    def load(self) -> Any:
        filesystem, stored_path = fsspec.url_to_fs(self._url)
        with self._open_temporary_dataset() as (dataset, path):
            path.write_bytes(filesystem.cat_file(stored_path))
            return dataset.load()

    def preview(self) -> HTMLPreview:
        """Return the page's body, or the whole table."""
        content = self.load() if self.exists() else _MISSING_OUTPUT_MESSAGE
        if isinstance(content, pd.DataFrame):
            table = content.to_html(index=False, na_rep="", float_format=_format_cell)
            content = f'<div class="scroll">{table}</div>'
        body = content.rpartition("<body>")[2].translate(_MARKDOWN_HOMOGLYPHS)
        return HTMLPreview(" ".join(f"<div>{_PREVIEW_STYLE}</div>{body}".split()))

    def _exists(self) -> bool:
        return bool(self._list_paths())

    def _list_paths(self) -> list[str]:
        filesystem, path = fsspec.url_to_fs(self._url)
        return [path] if filesystem.exists(path) else []

    @contextmanager
    def _open_temporary_dataset(self) -> Iterator[tuple[AbstractDataset[Any, Any], Path]]:
        """Yield the wrapped dataset, on a temporary file with the same extensions."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "copy" + "".join(Path(self._url).suffixes))
            config = self._config | {"filepath": str(path)}
            yield AbstractDataset.from_config(self._url, config), path

    def _describe(self) -> dict[str, Any]:
        return {"filepath": self._url}


class ImageFolder(UrlDataset):
    """PNG files by name. Saving keeps the directory's other files, and loading ignores them.

    The file `.MANIFEST.json` lists the names of the latest save. Catalog entries that share a
    directory need different values of `manifest`.
    """

    def __init__(self, path: str, metadata: Metadata = None, manifest: str = "images") -> None:
        super().__init__(path, metadata)
        self._manifest_url = f"{path}/.{manifest}.json"

    def save(self, data: dict[str, bytes]) -> None:
        for name, image in data.items():
            write_bytes(f"{self._url}/{name}.png", image)
        write_bytes(self._manifest_url, json.dumps(list(data)).encode())

    def load(self) -> dict[str, bytes]:
        return self._read_files()

    def preview(self) -> ImagePreview:
        return _tile_images(self.load().values())

    def _list_paths(self) -> list[str]:
        filesystem, manifest_path = fsspec.url_to_fs(self._manifest_url)
        paths = {Path(path).name: path for path in _list_directory(self._url)}
        has_manifest = Path(manifest_path).name in paths
        names = json.loads(filesystem.cat_file(manifest_path)) if has_manifest else []
        return [paths[f"{name}.png"] for name in names if f"{name}.png" in paths]


def write_bytes(url: str, content: bytes) -> None:
    """Write a file atomically. An object store's writes are already atomic."""
    filesystem, path = fsspec.url_to_fs(url)
    if _is_local(url):
        with replace_file(Path(path)) as temporary_path:
            temporary_path.write_bytes(content)
    else:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(path, content)


def _is_local(url: str) -> bool:
    return isinstance(fsspec.url_to_fs(url)[0], LocalFileSystem)


def _list_directory(url: str) -> list[str]:
    """Return the paths of the directory's files. A glob would misread a name such as `what?`."""
    filesystem, directory = fsspec.url_to_fs(url)
    filesystem.invalidate_cache(directory)
    return list(filesystem.find(directory, maxdepth=1))


def _format_cell(value: Any) -> str:
    return f"{value:z.4g}" if isinstance(value, float) else str(value)


def _tile_images(pngs: Iterable[bytes]) -> ImagePreview:
    """Return the images in a grid, as one base64 PNG."""
    images: list[Image.Image] = [Image.open(io.BytesIO(png)) for png in pngs]
    images = images or [Image.new("RGB", (1, 1), "white")]
    column_width = max(image.width for image in images)
    column_heights, positions = [0] * math.isqrt(len(images)), []
    for image in images:
        column = column_heights.index(min(column_heights))
        positions.append((column * column_width, column_heights[column]))
        column_heights[column] += image.height
    width = column_width * len(column_heights)
    height = max(*column_heights, math.ceil(width / _MAX_ASPECT_RATIO))
    grid = Image.new("RGB", (width, height), "white")
    for image, position in zip(images, positions, strict=True):
        grid.paste(image, position)
    buffer = io.BytesIO()
    grid.save(buffer, "png")
    return ImagePreview(base64.b64encode(buffer.getvalue()).decode())
