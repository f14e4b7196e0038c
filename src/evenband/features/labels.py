"""Matches cells to known labels, whatever a file format or request did to their text."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from evenband.arrays import Ints
from evenband.features import dates
from evenband.features.digests import digest_label, is_digest
from evenband.features.frames import (
    ColumnArray,
    build_categorical,
    create_label_dtype,
    factorize_array,
    has_text_dtype,
)
from evenband.io.cells import (
    PADDING_CHARACTERS,
    factorize_cells,
    format_cell,
    is_missing,
    normalize_cell,
    raise_cell_error,
)

_TRUE_WORDS = "true t yes y 1 wahr ja vrai oui verdadero sí si"
_FALSE_WORDS = "false f no n 0 falsch nein faux non falso"
BOOLEAN_WORDS = dict.fromkeys(_TRUE_WORDS.split(), True) | dict.fromkeys(
    _FALSE_WORDS.split(), False
)

_ASCII_PUNCTUATION = str.maketrans("‘’–—", "''--")
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]0")
_NUMBER = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?")


class _AmbiguousCellError(Exception):
    """The cell whose index is the argument matches several labels."""


def normalise_label(cell: Any) -> str:
    """Return a label without its case, spacing and typographic marks. 3.0 is 3."""
    text = normalize_cell(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).lower().translate(_ASCII_PUNCTUATION)
    return text[:-2] if text.endswith("0") and _INTEGRAL_FLOAT.fullmatch(text) else text


def parse_labels(column: "pd.Series[Any]") -> pd.Categorical:
    """Return a column's folded labels. Only an empty cell is missing."""
    codes, cells = factorize_cells(column)
    names = [normalise_label(cell) or None for cell in cells]
    merged, labels = pd.factorize(pd.Series(names, dtype="str"), sort=True)
    return pd.Categorical.from_codes(merged[codes], labels, validate=False)


@dataclass(frozen=True)
class LabelVocabulary:
    """The labels that `fit` saw, each in its commonest spelling.

    A redacted label is a digest in `known`. `match_keys` maps that digest to the digests of the
    label's normalised text and of its value, so that other spellings still match it.
    """

    known: tuple[str, ...] = ()
    had_missing: bool = True
    match_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @classmethod
    def fit(cls, column: "pd.Series[Any]") -> Self:
        """Return the labels of a column. Any text is a label, even None or NA."""
        first: dict[str, str] = {}
        codes, cells = factorize_cells(column)
        for i in np.argsort(-np.bincount(codes), kind="stable").tolist():
            first.setdefault(
                normalise_label(cells[i]), format_cell(cells[i]).strip(PADDING_CHARACTERS)
            )
        had_missing = first.pop("", None) is not None
        # "York." is York, if there is a York.
        names = [name for name in first if not name.endswith(".") or name[:-1] not in first]
        # Last, a label such as NA has the index of a missing value.
        names.sort(key=lambda name: (is_missing(name), name))
        return cls(tuple(first[name] for name in names), had_missing)

    def read(self, column: "pd.Series[Any]") -> pd.Categorical:
        """Return each cell as the known label that it stands for, or else as a new label."""
        if (values := self.read_array(column.array)) is not None:
            return values
        codes, cells = factorize_cells(column)
        try:
            return self._match_cells(codes, cells)
        except _AmbiguousCellError as error:
            message = "has lost digits, and may be one of several labels. Write it as text."
            raise_cell_error(column, codes == error.args[0], message)

    def read_array(self, array: ColumnArray) -> pd.Categorical | None:
        """Return the result of `read` for valid text or categories, or else None."""
        dtype = array.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            is_parsed = vars(dtype).get("vocabulary") is self
            if is_parsed and (len(self._missing_indices) != 1 or not array.isna().any()):
                return cast(pd.Categorical, array)
        if not has_text_dtype(array):
            return None
        try:
            return self._match_cells(*factorize_array(array))
        except _AmbiguousCellError:
            return None

    def _match_cells(self, codes: Ints, cells: Sequence[Any]) -> pd.Categorical:
        indices: list[int] = []
        new: dict[str, int] = {}
        # The text of each new label, and of each redacted one that a cell spells out.
        spellings: dict[int, str] = {}
        for i, cell in enumerate(cells):
            if isinstance(cell, str) and cell in self._by_text:
                indices.append(self._by_text[cell])
                continue
            text = format_cell(cell).strip(PADDING_CHARACTERS)
            # A float this large is not the whole number that it seems to be.
            is_inexact = isinstance(cell, float) and abs(cell) >= 2**53
            index = self._by_text.get(digest_label(text)) if self.match_keys else None
            if index is not None and not is_inexact:
                indices.append(index)
                spellings[index] = text
                continue
            name = f"{cell:.16e}" if is_inexact else normalise_label(cell)
            candidates = self.find_matches(name)
            if len(candidates) > 1 and "e+" in name:
                raise _AmbiguousCellError(i)
            if len(candidates) == 1:
                indices.append(candidates[0])
            elif is_missing(name):
                indices.append(-1)
            else:
                indices.append(new.setdefault(name, len(self.known) + len(new)))
                spellings.setdefault(new[name], text)
        dtype = self._dtype
        if spellings:
            labels = [*self.known, *new]
            dtype = self._create_dtype([spellings.get(i, label) for i, label in enumerate(labels)])
        return build_categorical(np.array(indices)[codes], dtype)

    def find_matches(self, name: str) -> list[int]:
        """Return the indices of the known labels that a normalised label may match."""
        if name in self._by_name:
            return [self._by_name[name]]
        if is_missing(name):
            return self._missing_indices
        if (digest := digest_label(name)) in self._by_name:
            return [self._by_name[digest]]
        return self._by_value.get(self._digest_value(name), [])

    @property
    def has_value_collision(self) -> bool:
        """Whether two labels, such as 1.1 and 1.10, are equal once parsed as numbers or dates."""
        return any(len(indices) > 1 for indices in self._by_value.values())

    def redact(self, redact_label: Callable[[str], str]) -> Self:
        """Return the labels with `redact_label` applied to each. They match the same cells."""
        known, match_keys = list(self.known), dict(self.match_keys)
        for index, label in enumerate(self.known):
            # Words for true, false and missing reveal nothing, and decide how other cells match.
            if (
                is_digest(label)
                or (name := normalise_label(label)) in BOOLEAN_WORDS
                or is_missing(name)
            ):
                continue
            if (redacted := redact_label(label)) != label:
                known[index] = redacted
                match_keys[redacted] = [digest_label(name), self._digest_value(name)]
        return replace(self, known=tuple(known), match_keys=match_keys)

    @cached_property
    def _dtype(self) -> pd.CategoricalDtype:
        return self._create_dtype(self.known)

    def _create_dtype(self, labels: Sequence[str]) -> pd.CategoricalDtype:
        """Return a dtype that `read_array` recognises, so that no column is parsed twice."""
        dtype = create_label_dtype(labels)
        vars(dtype)["vocabulary"] = self
        return dtype

    @cached_property
    def _by_text(self) -> dict[str, int]:
        return {label: self._by_name[normalise_label(label)] for label in self.known}

    @cached_property
    def _by_name(self) -> dict[str, int]:
        indices = {normalise_label(label): index for index, label in enumerate(self.known)}
        return indices | {name: indices[label] for label, (name, _) in self.match_keys.items()}

    @cached_property
    def _missing_indices(self) -> list[int]:
        """The labels that a missing value may match: pandas parses the label None as NaN."""
        indices = [index for name, index in self._by_name.items() if is_missing(name)]
        return [] if self.had_missing else indices

    @cached_property
    def _by_value(self) -> dict[Any, list[int]]:
        indices = defaultdict(list)
        for name, index in self._by_name.items():
            if name in self.match_keys:
                indices[self.match_keys[name][1]].append(index)
            elif not is_digest(name):
                indices[self._digest_value(name)].append(index)
        return indices

    @cached_property
    def _is_boolean(self) -> bool:
        """The N of compass points, or the F of sexes, does not mean no."""
        truths = {BOOLEAN_WORDS.get(name) for name in self._by_name if not is_missing(name)}
        return None not in truths or truths >= {True, False}

    def _digest_value(self, name: str) -> str:
        return digest_label(repr(self._parse_value(name)))

    def _parse_value(self, name: str) -> Any:
        """Return what is left of a label once a program has read it as a number or a date."""
        if name in BOOLEAN_WORDS and self._is_boolean:
            return str(int(BOOLEAN_WORDS[name]))
        if len(name) < 100 and _NUMBER.fullmatch(name):
            # A spreadsheet keeps 15 digits.
            return f"{float(name.replace(',', '.')):.15g}"
        if name[:1].isdigit() and len(dates.find_possible_orders(name)) < 2:
            if (time := dates.parse_any_order(name)) is not None:
                return time.astimezone(UTC) if time.tzinfo and 1 < time.year < 9999 else time
            if ":" in name and (seconds := dates.parse_duration(name)) is not None:
                return seconds
        return name.rstrip(".")
