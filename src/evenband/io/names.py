"""Column lookup by name, ignoring case and whitespace."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence

from evenband.errors import EvenbandError
from evenband.io.cells import normalize_cell


def normalize_name(name: Hashable) -> str:
    """Return a name with normalised case, whitespace and Unicode form."""
    return unicodedata.normalize("NFC", normalize_cell(name)).casefold()


def find_column_indices(
    expected_names: Sequence[Hashable], column_names: Sequence[Hashable]
) -> list[int]:
    """Return the index of each expected column. An exact match takes precedence."""
    names = [str(name) for name in column_names]
    if names == list(expected_names) and len(set(names)) == len(names):
        return list(range(len(names)))
    exact, normalized = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        exact[name].append(index)
        normalized[normalize_name(name)].append(index)

    indices, missing = [], []
    for name in map(str, expected_names):
        matches = exact.get(name) or normalized.get(normalize_name(name), [])
        if len(matches) > 1:
            raise EvenbandError(f"{len(matches)} columns are named {name!r}. Rename all but one.")
        if not matches:
            missing.append(name)
        indices += matches
    if missing:
        suggestions = difflib.get_close_matches(normalize_name(missing[0]), normalized, 1)
        hint = (
            f"Did you mean {names[normalized[suggestions[0]][0]][:80]!r}? " if suggestions else ""
        )
        raise EvenbandError(
            f"The table has no column {format_names(missing)}. {hint}Its columns: "
            f"{format_names(names)}."
        )
    return indices


def format_names(names: Sequence[Hashable], max_count: int = 12) -> str:
    """Format the first `max_count` names, quoted, for a message."""
    text = ", ".join(repr(name)[:80] for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count} more"
