"""Splits text in any script into words, and decides whether a column holds text."""

import re
import unicodedata
from collections import Counter
from typing import Any

import pandas as pd

from evenband.features.labels import normalise_label
from evenband.io.cells import PADDING_CHARACTERS, factorize_cells, format_cell, is_missing

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f]")
# Thai, Lao, Burmese and Khmer have no spaces either. Their words have about four characters.
_UNSPACED_WORD = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{1,4}")
_MAX_MISSING_MARKER_LENGTH = 20

_SAMPLE_SIZE, _MIN_DISTINCT_COUNT = 500, 30
# A label that this many rows have is learned from those rows, without its words.
_LEARNABLE_LABEL_COUNT, _MIN_SINGLETON_COUNT = 30, 20
_MIN_MULTIWORD_SHARE, _MIN_SHARED_WORD_SHARE = 0.4, 0.2


class _SeparatorTable(dict[int, str]):
    """A table for `str.translate` that turns each word boundary into a space."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        if category in ("So", "Sc") or _IDEOGRAPH.match(character):
            replacement = f" {character} "
        else:
            replacement = character if category[0] in "LMN" else " "
        self[code_point] = replacement
        return replacement


_SEPARATORS = _SeparatorTable()


def split_words(text: str) -> list[str]:
    """Return the words of normalised text. An emoji or a currency sign is a word."""
    return text.translate(_SEPARATORS).split()


def parse_text(cells: "pd.Series[Any]") -> Any:
    """Return the cells as a `str` array, without padding, and with NaN for a missing value."""
    codes, distinct = factorize_cells(cells)
    texts = [format_cell(cell).strip(PADDING_CHARACTERS) for cell in distinct]
    values = [
        None if len(text) < _MAX_MISSING_MARKER_LENGTH and is_missing(text.lower()) else text
        for text in texts
    ]
    return pd.array(values, "str").take(codes)


def is_text_column(cells: "pd.Series[Any]") -> bool:
    """Return whether a column has many rare values, of several words that the values share.

    An email address or a code is one word, and `store 12` has only one that is not a number.
    """
    codes, distinct = factorize_cells(cells)
    if len(distinct) < _MIN_DISTINCT_COUNT:
        return False
    counts = pd.Series(codes).value_counts()
    filled_count = len(codes) - counts.iloc[0]
    if (
        filled_count >= _LEARNABLE_LABEL_COUNT * len(distinct)
        and (counts == 1).sum() < _MIN_SINGLETON_COUNT
    ):
        return False
    sample = [
        _list_alphabetic_words(normalise_label(cell))
        for cell in distinct[:: len(distinct) // _SAMPLE_SIZE + 1]
        if isinstance(cell, str)
    ]
    frequencies = Counter(word for words in sample for word in set(words))
    multiword = [words for words in sample if len(words) > 1]
    shared_count = sum(
        any(1 < frequencies[word] < 0.9 * len(sample) for word in words) for words in multiword
    )
    return len(multiword) > _MIN_MULTIWORD_SHARE * len(
        sample
    ) and shared_count > _MIN_SHARED_WORD_SHARE * len(sample)


def _list_alphabetic_words(text: str) -> list[str]:
    """Return one word for each space-delimited part that has letters and is not an address."""
    words = []
    for part in re.split(r"[\s,;|]+", _UNSPACED_WORD.sub(r" \g<0> ", text)):
        if "@" not in part and "://" not in part:
            matches = [word for word in split_words(part) if not re.search(r"\d", word)]
            words += matches if _IDEOGRAPH.search(part) else matches[:1]
    return words
