"""Options that disambiguate a table's numbers and dates."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import pandas as pd

from evenband.errors import EvenbandError
from evenband.features import dates, numbers
from evenband.io.cells import is_category, normalize_cell

SourceFormat = Literal["python", "server", "csv", "local csv", "workbook", "parquet"]
"""The source format. A local CSV has another separator than the comma, and so either mark."""

_SAMPLE_SIZE = 250
_REMEDIES = {
    "decimal": ("Give --decimal.", 'Convert it to a number, or fit with decimal="." or ",".'),
    "dates": ("Give --dates dmy or mdy.", 'Write YYYY-MM-DD, or fit with dates="dmy" or "mdy".'),
    "category": (
        "Correct it, or fit with --category for this column.",
        'Correct it, or fit with this column as .astype("category").',
    ),
}


@dataclass(frozen=True)
class ParseOptions:
    """A table's decimal mark and its order of day and month. None means that it is not known."""

    decimal: numbers.Decimal | None = None
    date_order: dates.Order | None = None
    source_format: SourceFormat = "python"

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise EvenbandError(f'decimal is {self.decimal!r}; it must be "." or ",".')
        if self.date_order not in (None, "dmy", "mdy"):
            raise EvenbandError(f'dates is {self.date_order!r}; it must be "dmy" or "mdy".')

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, given: Self | None = None) -> Self:
        """Return the `given` options, with those in `frame.attrs` as defaults."""
        carried = frame.attrs.get(cls.__name__)
        if not isinstance(carried, cls):
            return given or cls()
        return (
            carried
            if given is None
            else replace(given.with_defaults(carried), source_format=carried.source_format)
        )

    def attach(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return a file's cells, marked so that any model reads them with these options."""
        cells.attrs[type(self).__name__] = self
        return cells

    def with_defaults(self, other: "ParseOptions") -> Self:
        """Return these options, with `other` as the default for each that is None."""
        return replace(
            self,
            decimal=self.decimal or other.decimal,
            date_order=self.date_order or other.date_order,
        )

    def get_remedy(self, topic: Literal["decimal", "dates", "category"]) -> str:
        """Return the remedy for a parse error, as it applies to this source format."""
        if self.source_format == "server":
            return "Send a date as YYYY-MM-DD, and a number as a JSON number."
        in_command, in_python = _REMEDIES[topic]
        return in_python if self.source_format == "python" else in_command


def detect_decimal_mark(column: "pd.Series[Any]") -> numbers.Decimal | None:
    """Return the decimal mark that a sample of a column's text shows."""
    if column.dtype.kind not in "OU" or is_category(column):
        return None
    cells = column.iloc[:: len(column) // _SAMPLE_SIZE + 1].tolist()
    return numbers.infer_decimal_mark(
        normalize_cell(cell) for cell in cells if isinstance(cell, str)
    )
