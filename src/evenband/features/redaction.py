"""Removes unused columns and the text of rare labels from what a model stores of a table."""

import io
import pickle
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd

from evenband.features.digests import digest_label

MIN_LABEL_COUNT = 10
"""A label is stored in clear text only if at least this many rows have it."""


@dataclass(frozen=True)
class Redactor:
    """What a model may store of each column.

    Attributes
    ----------
    clear_labels : the labels that may be stored in clear text. Others are stored as digests.
    clear_columns : the columns whose labels all may be: those of `coverage_by` and of series.
    unused_columns : the columns of which nothing may be stored.
    salts : for a column whose digests are never matched to new cells, a secret that is hashed with
        each cell, so that a guess at its text cannot be confirmed.
    """

    clear_labels: Collection[str]
    clear_columns: Collection[str]
    unused_columns: Collection[str]
    salts: Mapping[str, str] = field(default_factory=dict)

    def redact_label(self, column: str, label: Any) -> Any:
        """Return a label of `column` as it may be stored. Only text is ever replaced."""
        if not isinstance(label, str) or column in self.clear_columns or label in self.clear_labels:
            return label
        return digest_label(label)

    def redact_labels(self, column: str, labels: Iterable[str]) -> list[str]:
        """Return `redact_label` of each label, in order."""
        return [self.redact_label(column, label) for label in labels]

    def redact_cells(self, column: str, cells: "pd.Series[Any]") -> "pd.Series[Any]":
        """Return the cells with rare labels as digests, or all missing if `column` is unused."""
        if column in self.unused_columns:
            return mask_cells(cells)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            categories = self.redact_labels(column, cells.cat.categories.tolist())
            if categories == cells.cat.categories.tolist():
                return cells
            if len(set(categories)) == len(categories):
                return cells.cat.rename_categories(categories)
        elif cells.dtype.kind not in "OU":
            return cells
        originals = cells.tolist()
        labels = self.redact_labels(column, originals)
        if (salt := self.salts.get(column)) and cells.dtype != "category":
            pairs = zip(labels, originals, strict=True)
            labels = [
                label if label is cell else digest_label(salt + label) for label, cell in pairs
            ]
        values = pd.Series(labels, cells.index, object)
        return values.astype("category" if cells.dtype == "category" else cells.dtype)


def mask_cells(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """Return a column of the same length in which every value is missing."""
    masked = cells.mask(np.ones(len(cells), bool))
    return masked.cat.remove_unused_categories() if masked.dtype == "category" else masked


def find_common_labels(frame: pd.DataFrame) -> set[str]:
    """Return the labels that at least `MIN_LABEL_COUNT` rows of one column have."""
    labels = set()
    for _, cells in frame.items():
        if cells.dtype == object:
            cells = cells[[isinstance(cell, str) for cell in cells]]
        # Arrow cannot count nested values, which are not labels.
        with suppress(NotImplementedError):
            if cells.dtype.kind in "OU":
                counts = cells.value_counts(sort=False)
                labels.update(counts.index[counts >= MIN_LABEL_COUNT].tolist())
    return {label for label in labels if isinstance(label, str)}


def find_stored_strings(estimator: Any) -> set[str]:
    """Return every string in a fitted estimator, such as the categories of its encoders."""
    collector = _StringCollector()
    # An estimator that cannot be traversed cannot be saved either.
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        collector.dump(estimator)
    return collector.strings


class _StringCollector(pickle.Pickler):
    """Uses the pickler only to traverse an object graph. Its output is discarded."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.strings: set[str] = set()

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.ndarray | pd.Index | pd.Series):
            if value.dtype.kind in "OU":
                self.strings.update(cell for cell in np.ravel(value) if isinstance(cell, str))
            return None if value.dtype == object else 0
        if isinstance(value, str):
            self.strings.add(value)
        return 0 if isinstance(value, type | FunctionType) else None
