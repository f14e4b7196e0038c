"""Rows with their targets, groups and weights, as one record."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.errors import EvenbandError
from evenband.features.pipeline import FeaturePipeline
from evenband.features.rows import as_rows, as_vector, validate_row_values
from evenband.features.weights import parse_weights


@dataclass(frozen=True)
class Dataset:
    """Parsed rows with their targets. Rows with the same `group_ids` are dependent.

    `weights` are positive, or None if they are all equal.
    """

    frame: pd.DataFrame
    targets: Floats
    group_ids: Ints | None = None
    weights: Floats | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @classmethod
    def parse(
        cls,
        pipeline: FeaturePipeline,
        X: Any,
        y: Any,
        groups: Any = None,
        suffix: str = "",
        sample_weight: Any = None,
    ) -> Self:
        """Validate and parse the user's arguments. Errors add `suffix` to a parameter's name.

        Rows with a weight of zero are excluded.
        """
        rows, group_ids = as_rows(X, f"X{suffix}"), None
        if groups is not None:
            group_ids, _ = pd.factorize(validate_row_values(groups, rows, f"groups{suffix}"))
            if missing_count := np.count_nonzero(group_ids < 0):
                raise EvenbandError(
                    f"groups{suffix} is missing in {missing_count} of {len(rows)} rows. Fill it in."
                )
        targets = as_vector(y, rows, f"y{suffix}")
        if sample_weight is None:
            return cls(pipeline.parse_frame(rows), targets, group_ids)
        weights = parse_weights(sample_weight, rows, f"sample_weight{suffix}")
        dataset = cls(pipeline.parse_frame(rows), targets, group_ids, weights)
        dataset = dataset if weights.all() else dataset.take(np.flatnonzero(weights))
        return replace(dataset, weights=None) if np.isin(weights, (0, 1)).all() else dataset

    def take(self, indices: Ints) -> Self:
        """Return the rows at `indices`, with their groups renumbered from 0."""
        group_ids = self.group_ids
        if group_ids is not None:
            _, group_ids = np.unique(group_ids[indices], return_inverse=True)
        weights = None if self.weights is None else self.weights[indices]
        return type(self)(self.frame.iloc[indices], self.targets[indices], group_ids, weights)

    def concatenate(self, other: Self, pipeline: FeaturePipeline) -> Self:
        """Return these rows followed by those of `other`, with distinct groups and no weights."""
        group_ids = None
        if self.group_ids is not None and other.group_ids is not None:
            group_ids = np.r_[self.group_ids, other.group_ids + len(self)]
        # Concatenation drops a categorical dtype if the categories differ.
        frame = pipeline.parse_frame(pd.concat([self.frame, other.frame], ignore_index=True))
        return type(self)(frame, np.r_[self.targets, other.targets], group_ids)
