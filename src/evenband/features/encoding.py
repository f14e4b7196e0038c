"""A table's features, learned from training rows alone."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.conformal.splitting import assign_folds
from evenband.core.randomness import create_generator
from evenband.features.column_encoders import ColumnEncoder, Features, NumberEncoder
from evenband.features.column_kinds import COLUMN_KINDS
from evenband.features.effects import Supervision, estimate_label_effects
from evenband.features.parsing import ColumnParser
from evenband.features.redaction import Redactor
from evenband.features.schema import Schema

_FOLD_COUNT = 5


@dataclass(frozen=True)
class Encoder:
    """Each column's features, indicators for `missing_indices`, then zeros up to `width`."""

    schema: Schema
    column_encoders: tuple[ColumnEncoder, ...]
    missing_indices: tuple[int, ...]
    width: int

    @classmethod
    def fit(
        cls, schema: Schema, frame: pd.DataFrame, y: Floats | None, groups: Ints | None, seed: int
    ) -> tuple[Self, Floats]:
        """Return the encoder, and these rows' features, in which no row sees its own target."""
        folds = assign_folds(len(frame), groups, _FOLD_COUNT, create_generator(seed, "encoding"))
        parsed = schema.parse_columns(frame)
        fitted = [
            COLUMN_KINDS[kind].encoder.fit(values)
            for kind, values in zip(schema.kinds, parsed, strict=True)
        ]
        coders = [column.encoder for column in fitted]
        features = [column.features for column in fitted]
        if y is not None and len(np.unique(folds)) > 1:
            codes = {i: c.label_codes for i, c in enumerate(fitted) if c.label_codes is not None}
            others = [each for c in fitted if c.label_codes is None for each in c.features]
            estimates = estimate_label_effects([*codes.values()], others, y, folds) if codes else []
            for i, (effects, out_of_fold) in zip(codes, estimates, strict=True):
                coders[i] = coders[i].append_effects(effects)
                features[i].append(out_of_fold)
            supervision = Supervision(y, folds, seed, others)
            for i, values in enumerate(parsed):
                coders[i], supervised = coders[i].append_supervised(values, supervision)
                features[i] += supervised
        columns: Features = []
        missing_indices = []
        for column_features in features:
            if np.isnan(column_features[0]).any():
                missing_indices.append(len(columns))
            columns += column_features
        encoder = cls(
            schema, tuple(coders), tuple(missing_indices), len(columns) + len(missing_indices)
        )
        return encoder, encoder._stack_features(columns)

    @classmethod
    def make_identity(cls, names: tuple[str, ...]) -> Self:
        """Return the identity encoder."""
        schema = Schema(dict.fromkeys(names, ColumnParser("number")))
        return cls(schema, (NumberEncoder(),) * len(names), (), len(names))

    @cached_property
    def feature_indices(self) -> dict[str, list[int]]:
        """The indices of each parsed column's features."""
        spans, start = {}, 0
        for name, coder in zip(self.schema.names, self.column_encoders, strict=True):
            spans[name] = list(range(start, start + coder.feature_count))
            start += coder.feature_count
        return spans

    def redact(self, redactor: Redactor, value_counts: Mapping[str, int]) -> Self:
        """Return the encoder with rare labels as digests. It gives the same features."""
        coders = tuple(
            coder.redact(partial(redactor.redact_label, name))
            for name, coder in zip(self.schema.names, self.column_encoders, strict=True)
        )
        return replace(
            self, schema=self.schema.redact(redactor, value_counts), column_encoders=coders
        )

    def register_aliases(self, frame: pd.DataFrame, redacted: pd.DataFrame) -> Self:
        """Return an encoder that gives the `redacted` rows the text features of `frame`'s rows."""
        columns = zip(*map(self.schema.parse_columns, (frame, redacted)), strict=True)
        coders = tuple(
            coder.register_aliases(*pair)
            for coder, pair in zip(self.column_encoders, columns, strict=True)
        )
        return replace(self, column_encoders=coders)

    def encode(self, frame: pd.DataFrame) -> Floats:
        """Return the features of any rows."""
        if self._is_identity and (x := self.schema.to_matrix(frame)) is not None:
            return x
        pairs = zip(self.column_encoders, self.schema.parse_columns(frame), strict=True)
        return self._stack_features(
            [each for coder, values in pairs for each in coder.transform(values)]
        )

    @cached_property
    def _is_identity(self) -> bool:
        return self.column_encoders == (NumberEncoder(),) * self.width

    def _stack_features(self, columns: Features) -> Floats:
        columns = [*columns, *(np.isnan(columns[i]) for i in self.missing_indices)]
        x = np.zeros((len(columns[0]), self.width))
        # In blocks, the strided writes stay in the cache.
        for start in range(0, len(x), 4096):
            rows = slice(start, start + 4096)
            block = columns if len(x) <= 4096 else [column[rows] for column in columns]
            x[rows, : len(columns)] = np.array(block).T
        return x
