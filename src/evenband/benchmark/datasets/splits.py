"""Seeded splits into training, calibration and test rows, and the preprocessing fitted on each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from evenband.arrays import Floats, Ints
from evenband.benchmark.datasets.table import Table
from evenband.conformal.splitting import shuffle_indices
from evenband.core.randomness import create_generator
from evenband.errors import EvenbandError
from evenband.features.pipeline import FeaturePipeline
from evenband.training.replicas import Replicas
from evenband.training.scaling import Scaling

_MIN_ROWS = 10


class SplitSettings(BaseModel):
    """The fractions of rows for training and calibration. The rest are test rows.

    With the `rule` "clear", the test rows are those of CLEAR's published runs.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    train: float = Field(default=0.4, gt=0)
    calibration: float = Field(default=0.4, gt=0)
    centre_target: bool = True
    rule: Literal["random", "clear"] = "random"

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        if self.train + self.calibration >= 1:
            raise ValueError("train and calibration must sum to less than 1, to leave test rows")
        if self.rule == "clear" and not np.isclose(self.train + self.calibration, 0.8):
            raise ValueError(
                "CLEAR tests on 20% of the rows, so train and calibration must sum to 0.8"
            )
        return self


@dataclass(frozen=True)
class Split:
    """One seed's row indices, and the scaling and encoding fitted on its training rows.

    A time-ordered table's history is all `train`, since each method splits it internally.
    """

    seed: int
    train: Ints
    calibration: Ints
    test: Ints
    scaling: Scaling
    inputs: FeaturePipeline | None = None

    def get_pipeline(self, table: Table) -> FeaturePipeline:
        """Return the pipeline that maps the table's rows to this split's features."""
        return table.get_pipeline() if self.inputs is None else self.inputs

    def encode_features(self, table: Table, rows: Ints) -> Floats:
        """Return the features of calibration or test rows, before scaling."""
        return (
            table.x[rows] if self.inputs is None else self.inputs.transform(table.take_rows(rows))
        )


def split_seeds(table: Table, seeds: Sequence[int], settings: SplitSettings) -> list[Split]:
    """Return each seed's split. Seeds train together, so their features are padded to one width."""
    splits = [split_table(table, seed, settings) for seed in seeds]
    feature_count = max(len(split.scaling.x_centre) for split in splits)
    for i, split in enumerate(splits):
        if len(split.scaling.x_centre) < feature_count:
            splits[i] = split_table(table, split.seed, settings, feature_count)
    return splits


def split_table(table: Table, seed: int, settings: SplitSettings, feature_count: int = 0) -> Split:
    """Return one seed's split, with at least `feature_count` features."""
    if table.panel is not None:
        train, test = table.panel.train, table.panel.test
        calibration = train[:0]
    elif table.timeline is not None:
        rows: Ints = np.arange(len(table.y))
        train, test = rows[: table.timeline.history_length], rows[table.timeline.history_length :]
        calibration = train[:0]
        if min(len(train), len(table.y) // 10) < _MIN_ROWS:
            raise EvenbandError(
                f"{table.name} has {len(train)} rows of history and {len(test)} later ones. A "
                f"comparison in time order needs 100 rows, at several values of "
                f"{table.timeline.time!r}."
            )
    else:
        train, calibration, test = _split_randomly(table, seed, settings)
        if min(len(train), len(calibration), len(test)) < _MIN_ROWS:
            unit = "rows" if table.groups is None else "groups"
            raise EvenbandError(
                f"{table.name} splits into {len(train)} training, {len(calibration)} calibration "
                f"and {len(test)} test rows. Each part needs {_MIN_ROWS} or more: add {unit}, "
                "or change `split`."
            )
    inputs, x = _encode(table, train, seed, feature_count)
    scaling = Scaling.fit(x, table.y[train], settings.centre_target)
    return Split(seed, train, calibration, test, scaling, inputs)


def split_as_in_clear(rows: int, seed: int) -> tuple[Ints, Ints]:
    """Return the rows that CLEAR (Azizi et al. 2025) fitted on for this seed, and its test rows."""
    from sklearn.model_selection import train_test_split

    fit_indices, test = train_test_split(np.arange(rows), test_size=0.2, random_state=777 + seed)
    return fit_indices, test


def build_replicas(table: Table, splits: Sequence[Split]) -> Replicas:
    """Return each split's training rows as one replica."""
    rows = np.stack([split.train for split in splits])
    y = np.stack([split.scaling.transform_target(table.y[split.train]) for split in splits])
    x, groups = table.x, None
    if table.inputs is not None:
        # Each seed has its own encoding, so the seeds cannot share rows.
        feature_count = len(splits[0].scaling.x_centre)
        x = np.vstack(
            [_encode(table, split.train, split.seed, feature_count)[1] for split in splits]
        )
        groups = table.take_group_ids(rows.ravel())
        rows = np.arange(rows.size).reshape(rows.shape)
    scalings, seeds = [split.scaling for split in splits], [split.seed for split in splits]
    return Replicas(x, rows, y, scalings, seeds, groups)


def _split_randomly(table: Table, seed: int, settings: SplitSettings) -> tuple[Ints, Ints, Ints]:
    row_count, groups = len(table.y), table.groups
    if settings.rule == "clear" and groups is None:
        fit_indices, test = split_as_in_clear(row_count, seed)
        train_count = round(len(fit_indices) * settings.train / 0.8)
        return fit_indices[:train_count], fit_indices[train_count:], test
    order = shuffle_indices(row_count, groups, create_generator(seed, "split"))
    train_count = round(settings.train * row_count)
    calibration_start, test_start = (
        train_count,
        train_count + round(settings.calibration * row_count),
    )
    if groups is not None:
        # Align both boundaries to the start of a group. Every seed must have `train_count`
        # training rows, so the remainder of the last training group is unused.
        group_starts = np.flatnonzero(np.diff(groups[order], prepend=-1, append=-1))
        calibration_start, test_start = group_starts[
            group_starts.searchsorted([calibration_start, test_start])
        ]
    return order[:train_count], order[calibration_start:test_start], order[test_start:]


def _encode(
    table: Table, rows: Ints, seed: int, feature_count: int
) -> tuple[FeaturePipeline | None, Floats]:
    """Return the inputs fitted on `rows`, and their features, padded to `feature_count` columns."""
    if table.inputs is None:
        return None, table.x[rows]
    # Only a user's estimator needs folds.
    folds = np.zeros(len(rows), int)
    inputs, x = table.inputs.fit(
        table.take_rows(rows), table.y[rows], table.take_group_ids(rows), folds, seed
    )
    assert x is not None and inputs.encoder is not None
    feature_count = max(feature_count, x.shape[1])
    padded = replace(inputs, encoder=replace(inputs.encoder, width=feature_count))
    return padded, np.pad(x, [(0, 0), (0, feature_count - x.shape[1])])
