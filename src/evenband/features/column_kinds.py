"""The kinds of column: what each is called, and how it is encoded."""

from dataclasses import dataclass

from evenband.features.column_encoders import (
    CategoryEncoder,
    ColumnEncoder,
    DateEncoder,
    NumberEncoder,
    TextEncoder,
)
from evenband.features.parsing import ContentType


@dataclass(frozen=True)
class ColumnKind:
    """The `title` under which a summary lists such columns, and the class of their `encoder`."""

    title: str
    encoder: type[ColumnEncoder]


COLUMN_KINDS: dict[ContentType, ColumnKind] = {
    "number": ColumnKind("Numbers", NumberEncoder),
    "duration": ColumnKind("Times of day or durations", NumberEncoder),
    "boolean": ColumnKind("Booleans", NumberEncoder),
    "date": ColumnKind("Dates", DateEncoder),
    "category": ColumnKind("Categories", CategoryEncoder),
    "text": ColumnKind("Text", TextEncoder),
}
