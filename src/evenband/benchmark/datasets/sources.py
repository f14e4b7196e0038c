"""Dataset files: downloading and checking a published one, and reading a user's."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import pandas as pd
import pooch
from pydantic import PositiveInt, model_validator

from evenband.arrays import Ints
from evenband.benchmark.datasets.panel import PanelLayout
from evenband.benchmark.datasets.readers import find_member, read_prepared
from evenband.benchmark.datasets.table import Table, TableKind
from evenband.errors import EvenbandError
from evenband.features.labels import parse_labels
from evenband.features.pipeline import get_column
from evenband.features.reading import LabelledFile, LabelledTable
from evenband.io.limits import COMPARE_LIMIT

DATA_DIRECTORY_VARIABLE = "EVENBAND_DATA"


@dataclass(frozen=True)
class Source:
    """A file at `url`, or the `member` of that archive.

    The table's shape and target sum are its integrity check: unlike a checksum, they survive
    repacking and a change of line endings.
    """

    name: str
    description: str
    url: str
    member: str | None
    read: Callable[[BinaryIO], pd.DataFrame]
    row_count: int
    feature_count: int
    target_sum: float | None = None
    missing_cells: int = 0
    agreement: str | None = None
    period: str | None = None
    """For a time-ordered table, the pandas frequency at which its actuals arrive."""
    local_filename: str | None = None
    panel: PanelLayout | None = None
    has_labels: bool = False
    """Whether some columns are not numbers, so that each seed must encode them."""
    package: str | None = None
    """The Python package whose directory `data` has the file, which is then never downloaded."""
    prepared_archive: str | None = None
    """An archive that can replace the file: its member NAME.csv is the result of `read`."""

    @property
    def filename(self) -> str:
        return self.local_filename or self.url.rsplit("/", 1)[-1]

    @property
    def kind(self) -> TableKind:
        return "panel" if self.panel else "walk" if self.period else "random"

    def locate(self, cache: Path) -> Path:
        """Return the local file, or else the prepared archive, or else the path to download to."""
        directories = [cache]
        if directory := os.environ.get(DATA_DIRECTORY_VARIABLE):
            directories.insert(0, Path(directory).expanduser().absolute())
        if self.package and (spec := find_spec(self.package)) and spec.origin:
            directories.append(Path(spec.origin).with_name("data"))
        names = filter(None, (self.filename, self.prepared_archive))
        paths = (directory / name for name in names for directory in directories)
        return next(filter(Path.is_file, paths), cache / self.filename)

    def fetch(self, cache: Path, agreed: bool = False) -> Path:
        """Download the file, unless it exists locally."""
        if (path := self.locate(cache)).is_file():
            return path
        directory = os.environ.get(DATA_DIRECTORY_VARIABLE)
        searched = f"{cache} or {directory}" if directory else cache
        prefix = f"{self.name} needs {self.filename}, which is not in {searched}"
        if self.package:
            raise EvenbandError(f"{prefix}. Install {self.package}, or the `panels` extra.")
        if self.agreement and not agreed:
            raise EvenbandError(
                f"{prefix}. It comes from {self.url} under {self.agreement}. Once you accept "
                "that, set accept_meps_agreement=true to download it."
            )
        try:
            return Path(pooch.retrieve(self.url, None, self.filename, cache))
        except OSError as error:
            raise EvenbandError(
                f"{prefix}, and downloading it failed ({type(error).__name__}). Download "
                f"{self.url} into {cache}, or into a directory named by {DATA_DIRECTORY_VARIABLE}, "
                f"as {self.filename}."
            ) from error


@dataclass(frozen=True)
class SourceFile:
    """A source and the local path of its file."""

    source: Source
    path: Path

    def load_table(self) -> Table:
        try:
            frame = self._read_frame()
            self._check_integrity(frame)
            table = self._build_table(frame)
        except EvenbandError:
            raise
        except KeyError as error:
            raise self._build_corruption_error(
                f"its header, on the first line, has no column {error}"
            ) from error
        except (
            ValueError,
            TypeError,
            IndexError,
            EOFError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise self._build_corruption_error(str(error).splitlines()[0][:200]) from error
        return replace(table, description=self.source.description)

    def _read_frame(self) -> pd.DataFrame:
        read, member = self.source.read, self.source.member
        if self.path.name == self.source.prepared_archive:
            read, member = read_prepared, f"{self.source.name}.csv"
        if member is None:
            return read(io.BytesIO(self.path.read_bytes()))
        with zipfile.ZipFile(self.path) as archive:
            return read(find_member(archive, member))

    def _build_table(self, frame: pd.DataFrame) -> Table:
        source, features, y = self.source, frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(float)
        if source.panel is not None:
            return Table.from_panel(source.name, features, y, source.panel)
        if source.has_labels:
            return Table.from_columns(source.name, features, y)
        return Table.from_frame(source.name, frame, source.period)

    def _check_integrity(self, frame: pd.DataFrame) -> None:
        source, rows, features = self.source, len(frame), frame.shape[1] - 1
        if (rows, features) != (source.row_count, source.feature_count):
            raise ValueError(
                f"it gives {rows:,} rows of {features} features, not {source.row_count:,} of "
                f"{source.feature_count}"
            )
        missing_count = (frame.isna() | frame.isin([np.inf, -np.inf])).to_numpy().sum()
        if missing_count != source.missing_cells:
            raise ValueError(f"it has {missing_count} missing cells, not {source.missing_cells}")
        total = frame.iloc[:, -1].astype(float).sum()
        if source.target_sum is not None and not abs(total - source.target_sum) < 5e-3:
            raise ValueError(f"its targets sum to {total:,.3f}, not {source.target_sum:,.3f}")

    def _build_corruption_error(self, reason: str) -> EvenbandError:
        return EvenbandError(
            f"{self.path.name} is not the published {self.source.name} data: {reason}. Download "
            f"{self.source.url} again into {self.path.parent}."
        )


class DeclaredTable(LabelledFile):
    """An entry of the parameter `tables`.

    `time` names the column that orders its rows, and `groups` one that related rows share. With
    `series` and `horizon` it is a panel, whose seasonal period is `season`.
    """

    time: str | None = None
    groups: str | None = None
    series: str | None = None
    horizon: PositiveInt | None = None
    season: PositiveInt = 1

    @model_validator(mode="after")
    def _validate_panel(self) -> Self:
        is_panel = self.series or self.horizon or self.season != 1
        if is_panel and (self.groups or not (self.time and self.series and self.horizon)):
            raise ValueError("a panel needs time, series and horizon, and takes no groups")
        return self

    @property
    def kind(self) -> TableKind:
        return "panel" if self.series else "walk" if self.time else "random"

    def read_table(self) -> LabelledTable:
        """Read the file. `groups` is a feature only if `time` is set, since groups then recur."""
        time = [self.time] if self.time else []
        groups = [name for name in (self.groups, self.series) if name]
        roles = {"category": (*self.category, *groups)} if time else {"drop": (*self.drop, *groups)}
        labelled = self.model_copy(update=roles).read(COMPARE_LIMIT, extra=groups, keep=time)
        labelled.require_features()
        return labelled


@dataclass(frozen=True)
class UserTable:
    """A user's table as a dataset."""

    name: str
    file: DeclaredTable

    def load_table(self) -> Table:
        labelled = self.file.read_table()
        about = f"{self.file.target} in {self.file.path.name}"
        if labelled.missing_target_count:
            about += f", less {labelled.missing_target_count:,} rows that have no target"
        time = self._resolve_time_column(labelled)
        if time and self.file.series and self.file.horizon:
            _require_complete(self.file.series, parse_labels(labelled.extra[0]).isna().sum())
            series = str(get_column(labelled.features, self.file.series).name)
            layout = PanelLayout(self.file.horizon, self.file.season, time, series)
            table = Table.from_panel(self.name, labelled.features, labelled.y, layout)
            return replace(table, description=about)
        table = Table.from_columns(
            self.name,
            labelled.features,
            labelled.y,
            groups=self._encode_groups(labelled),
            time=time,
            parse_options=labelled.schema.parse_options,
        )
        return replace(table, description=about)

    def _encode_groups(self, labelled: LabelledTable) -> Ints | None:
        if self.file.groups is None:
            return None
        labels = parse_labels(labelled.extra[0])
        _require_complete(self.file.groups, labels.isna().sum())
        return pd.factorize(labels)[0]

    def _resolve_time_column(self, labelled: LabelledTable) -> str | None:
        if self.file.time is None:
            return None
        times = get_column(labelled.features, self.file.time)
        if times.dtype.kind not in "fiM":
            raise EvenbandError(f"time={self.file.time!r} must hold dates or numbers.")
        _require_complete(self.file.time, times.isna().sum())
        return str(times.name)


def _require_complete(column: str, missing_count: int) -> None:
    if missing_count:
        raise EvenbandError(
            f"{column!r} is empty in {missing_count:,} rows. Fill or remove those rows."
        )
