"""The encoder of each kind of column. A missing number stays NaN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evenband.arrays import Floats, Ints
from evenband.core.outliers import compute_feature_limits
from evenband.features.digests import digest_label, is_digest, look_up_label
from evenband.features.effects import Supervision
from evenband.features.frames import factorize_array
from evenband.features.labels import normalise_label
from evenband.features.text_model import TextModel
from evenband.features.words import split_words

_MAX_ONE_HOT_LEVELS, _MIN_INDICATOR_SHARE = 8, 0.06
# Text also counts as labels if at least this share of its rows repeat an earlier one.
_MIN_REPEATED_SHARE = 0.1

Limits = tuple[float, float] | None
"""What a feature is clipped to, if its training rows had an outlier."""
Features = list[NDArray[Any]]
"""One array for each feature of a column. The first is NaN where an indicator should be added."""


class FittedColumn(NamedTuple):
    """An encoder, the training rows' features, and their label codes if labels need effects."""

    encoder: "ColumnEncoder"
    features: Features
    label_codes: Ints | None = None


class ColumnEncoder(Protocol):
    """Maps a parsed column to features. The methods with a body are optional."""

    @classmethod
    def fit(cls, values: Any) -> FittedColumn:
        """Fit on the training rows' values, without their targets."""

    @property
    def feature_count(self) -> int:
        """The number of arrays that `transform` returns."""

    def transform(self, values: Any) -> Features:
        """Return the features of any rows."""

    def append_effects(self, effects: Floats) -> Self:
        """Return the encoder with the effect of each of its label codes as one more feature."""
        return self

    def append_supervised(self, values: Any, supervision: Supervision) -> tuple[Self, Features]:
        """Return the encoder with features of the targets, and their out-of-fold values."""
        return self, []

    def redact(self, redact_label: Callable[[str], str]) -> Self:
        """Return the encoder with `redact_label` applied to its labels. Its features stay."""
        return self

    def register_aliases(self, values: Any, aliases: Any) -> Self:
        """Return an encoder that gives redacted `aliases` the features of their `values`."""
        return self


@dataclass(frozen=True)
class NumberEncoder(ColumnEncoder):
    """The value itself. A boolean is 0 or 1."""

    limits: Limits = None

    @classmethod
    def fit(cls, values: Any) -> FittedColumn:
        encoder = cls(compute_feature_limits(cls().transform(values)[0]))
        return FittedColumn(encoder, encoder.transform(values))

    @property
    def feature_count(self) -> int:
        return 1

    def transform(self, values: Any) -> Features:
        if not isinstance(values, np.ndarray):
            values = values.to_numpy(float, na_value=np.nan)
        return [_clip_values(values, self.limits)]


@dataclass(frozen=True)
class DateEncoder(ColumnEncoder):
    """The time in days, then those of its calendar `parts` that vary in the training rows."""

    parts: tuple[str, ...]
    limits: Limits = None

    @classmethod
    def fit(cls, values: NDArray[np.datetime64]) -> FittedColumn:
        varying = [
            name
            for name, part in extract_calendar_parts(values).items()
            if pd.Series(part).std() > 0
        ]
        encoder = cls(tuple(varying), compute_feature_limits(_count_days(values, "1970")))
        return FittedColumn(encoder, encoder.transform(values))

    @property
    def feature_count(self) -> int:
        return 1 + len(self.parts)

    def transform(self, values: NDArray[np.datetime64]) -> Features:
        parts = extract_calendar_parts(values)
        return [
            _clip_values(_count_days(values, "1970"), self.limits),
            *(parts[name] for name in self.parts),
        ]


def _clip_values(values: Floats, limits: Limits) -> Floats:
    return values if limits is None else values.clip(*limits)


def extract_calendar_parts(values: NDArray[np.datetime64]) -> dict[str, Floats]:
    """Return each time's day of the year, day of the month, weekday and hour."""
    days = _count_days(values, "1970")
    return {
        "day of year": np.floor(_count_days(values, values.astype("datetime64[Y]"))) + 1,
        "day of month": np.floor(_count_days(values, values.astype("datetime64[M]"))) + 1,
        "weekday": (np.floor(days) + 3) % 7 + 1,
        "hour": 24 * _count_days(values, values.astype("datetime64[D]")),
    }


def _count_days(values: NDArray[np.datetime64], since: Any) -> Floats:
    return (values - np.asarray(since, "datetime64[us]")) / np.timedelta64(1, "D")


@dataclass(frozen=True)
class CategoryEncoder(ColumnEncoder):
    """An indicator for each common label, and for many labels their frequency and their effect.

    `table` has a row for each of `labels`, then one for a missing cell, then one for a new label.
    """

    labels: tuple[str, ...]
    table: Floats

    @classmethod
    def fit(cls, values: pd.Categorical) -> FittedColumn:
        values = values.remove_unused_categories()
        size = len(values.categories) + 2
        codes = np.where(values.codes < 0, size - 2, values.codes.astype(np.intp))
        counts = np.bincount(codes, minlength=size)
        is_one_hot = np.count_nonzero(counts) <= _MAX_ONE_HOT_LEVELS
        common = np.flatnonzero(counts >= (1 if is_one_hot else _MIN_INDICATOR_SHARE * len(codes)))
        # Two levels need only one indicator.
        common = common[:1] if is_one_hot and len(common) == 2 else common
        columns: Features = [np.arange(size) == level for level in common]
        if not is_one_hot:
            # Leaving a row out, a singleton label has the frequency of an unseen label.
            columns.append(np.log(counts.clip(2)))
        table = np.column_stack(columns).astype(float)
        encoder = cls(tuple(values.categories), table)
        return FittedColumn(encoder, list(table.T[:, codes]), None if is_one_hot else codes)

    @property
    def feature_count(self) -> int:
        return self.table.shape[1]

    def transform(self, values: pd.Categorical) -> Features:
        codes, labels = factorize_array(values)
        return list(self.look_up(labels).T.take(codes, axis=1))

    def look_up(self, labels: Sequence[Any]) -> Floats:
        """Return the row of `table` for each label. Anything but text is a missing cell."""
        missing, new = len(self.labels), len(self.labels) + 1
        rows = [
            look_up_label(self._indices, label, new) if isinstance(label, str) else missing
            for label in labels
        ]
        return self.table.take(rows, axis=0)

    def append_effects(self, effects: Floats) -> Self:
        # The codes after those of `effects` have no effect.
        effects = np.pad(effects, (0, len(self.table) - len(effects)))
        return replace(self, table=np.column_stack([self.table, effects]))

    def redact(self, redact_label: Callable[[str], str]) -> Self:
        return replace(self, labels=tuple(map(redact_label, self.labels)))

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label: i for i, label in enumerate(self.labels)}


@dataclass(frozen=True)
class TextEncoder(ColumnEncoder):
    """The logarithm of the word count, then the features of the text as a label, and of its words.

    Attributes
    ----------
    length_limits : the range of the first feature in the training rows.
    categories : the encoder of whole cells, if they repeat. Its labels are digests.
    words : the model of the words, if they predict the target.
    aliases : the digests that replace text in the model's reference rows.
    alias_features : the features of the text that each of `aliases` replaces.
    """

    length_limits: Limits
    categories: CategoryEncoder | None = None
    words: TextModel | None = None
    aliases: tuple[str, ...] = ()
    alias_features: Floats = field(default_factory=lambda: np.empty((0, 0)))

    @classmethod
    def fit(cls, values: Any) -> FittedColumn:
        codes, documents = _factorize_documents(values)
        lengths = _compute_lengths(documents)
        encoder = cls((float(np.nanmin([*lengths, np.inf])), float(np.nanmax([*lengths, 0]))))
        is_filled = np.array([*map(bool, documents)])
        if is_filled.sum() >= (1 - _MIN_REPEATED_SHARE) * is_filled[codes].sum():
            return FittedColumn(encoder, [lengths[codes]])
        labels = pd.Categorical([digest_label(text) if text else None for text in documents])
        categories, features, label_codes = CategoryEncoder.fit(labels.take(codes))
        assert isinstance(categories, CategoryEncoder)
        encoder = replace(encoder, categories=categories)
        return FittedColumn(encoder, [lengths[codes], *features], label_codes)

    @property
    def feature_count(self) -> int:
        return 1 + sum(part.feature_count for part in (self.categories, self.words) if part)

    def transform(self, values: Any) -> Features:
        codes, documents = _factorize_documents(values)
        parts = [_clip_values(_compute_lengths(documents), self.length_limits)]
        if self.categories is not None:
            parts.append(self.categories.look_up([text or None for text in documents]))
        if self.words is not None:
            parts.append(self.words.transform(documents))
        features = np.column_stack(parts)
        for i, text in enumerate(documents):
            if text in self._alias_indices:
                features[i] = self.alias_features[self._alias_indices[text]]
        return list(features.T[:, codes])

    def append_effects(self, effects: Floats) -> Self:
        return replace(self, categories=self.categories and self.categories.append_effects(effects))

    def append_supervised(self, values: Any, supervision: Supervision) -> tuple[Self, Features]:
        codes, documents = _factorize_documents(values)
        if (fitted := TextModel.fit(documents, codes, supervision)) is None:
            return self, []
        return replace(self, words=fitted[0]), list(fitted[1].T)

    def register_aliases(self, values: Any, aliases: Any) -> Self:
        rows = {alias: i for i, alias in enumerate(aliases.tolist()) if is_digest(alias)}
        if not rows:
            return self
        features = np.column_stack(self.transform(values.take([*rows.values()])))
        return replace(self, aliases=tuple(rows), alias_features=features)

    @cached_property
    def _alias_indices(self) -> dict[str, int]:
        return {alias: i for i, alias in enumerate(self.aliases)}


def _factorize_documents(values: Any) -> tuple[Ints, list[str]]:
    """Return each row's code, and the distinct normalised texts. A missing value is empty text."""
    codes, cells = factorize_array(values)
    indices: dict[str, int] = {}
    merged = [indices.setdefault(normalise_label(cell), len(indices)) for cell in cells]
    return np.array(merged, np.intp)[codes], list(indices)


def _compute_lengths(documents: Sequence[str]) -> Floats:
    return np.log1p([len(split_words(text)) if text else np.nan for text in documents])
