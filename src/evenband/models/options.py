"""The user's parameters, validated once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from evenband.arrays import Floats
from evenband.conformal.rank import require_alpha
from evenband.errors import EvenbandError
from evenband.io.cells import format_cell


@dataclass(frozen=True)
class Options:
    """The parameters that a model was fitted with. `IntervalRegressor` explains each.

    `target` is the name of the column that the model predicts, where that is known.
    """

    method: str = "auto"
    alpha: float = 0.1
    coverage_by: str | int | Sequence[str | int] | None = None
    bounds: tuple[float | None, float | None] | None = None
    training: dict[str, Any] | None = None
    device: str = "cpu"
    seed: int = 0
    time: str | int | Literal[False] | None = None
    series: str | int | Sequence[str | int] | None = None
    cv: int | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy"] | None = None
    pretrained: bool | str = False
    freq: str | None = None
    absent_periods: Literal["zero", "missing"] | None = None
    holidays: str | None = None
    exclude_periods: Sequence[tuple[str, str]] | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        require_alpha(self.alpha)
        if not all(isinstance(column, str | Integral) for column in self.coverage_columns):
            raise EvenbandError(
                "coverage_by must be a column's name or index, or a list of them; got "
                f"{self.coverage_by!r}."
            )
        if self.bounds is not None and not _is_range(self.bounds):
            raise EvenbandError(
                f"bounds is {self.bounds!r}; it must be (minimum, maximum), with None for no limit."
            )
        time: Any = self.time
        if time is True or not (time is None or isinstance(time, str | Integral)):
            raise EvenbandError(f"time is {self.time!r}; it must name one column, or be False.")
        pretrained: Any = self.pretrained
        if not isinstance(pretrained, bool | str):
            raise EvenbandError(
                f"pretrained is {pretrained!r}; it must be True, False, or a string with a model's "
                "name or directory."
            )
        if self.absent_periods not in (None, "zero", "missing"):
            raise EvenbandError(
                f'absent_periods is {self.absent_periods!r}; it must be "zero" or "missing".'
            )
        if not (self.holidays is None or isinstance(self.holidays, str)):
            raise EvenbandError(f'holidays is {self.holidays!r}; it must be a code such as "US".')
        if self.forecast_parameters and self.time is False:
            name = self.forecast_parameters[0]
            raise EvenbandError(f"{name} needs a time column, but time is False. Leave out one.")
        if self.cv is not None and not (isinstance(self.cv, Integral) and self.cv >= 2):
            raise EvenbandError(f"cv is {self.cv!r}; it must be a number of folds, such as 5.")
        if self.seed < 0:
            raise EvenbandError(f"random_state is {self.seed}; it must not be negative.")

    @property
    def coverage_columns(self) -> tuple[str | int, ...]:
        """The columns that `coverage_by` names."""
        value: Any = self.coverage_by
        if isinstance(value, list | tuple):
            return tuple(value)
        return () if value is None else (value,)

    @property
    def series_columns(self) -> tuple[str | int, ...]:
        """The columns that `series` names."""
        if isinstance(self.series, str | int):
            return (self.series,)
        return () if self.series is None else tuple(self.series)

    @property
    def forecast_parameters(self) -> list[str]:
        """The names of the parameters that are set, and that apply only to a forecast."""
        names = ("pretrained", "freq", "absent_periods", "holidays", "exclude_periods")
        return ["series"] * bool(self.series_columns) + [n for n in names if getattr(self, n)]

    @property
    def named_columns(self) -> list[str | int]:
        """The columns that group or order the rows, which are never dropped."""
        time = None if self.time is False else self.time
        columns = *self.coverage_columns, time, *self.series_columns
        return [column for column in columns if column is not None]

    def clip(self, values: Floats) -> Floats:
        """Return the values, clipped to `bounds`."""
        return values if self.bounds is None else np.clip(values, *self.bounds)

    def validate_targets(self, y: Floats) -> None:
        """Reject targets outside `bounds`, since clipping would leave them uncovered."""
        if self.bounds is not None and (outside_count := np.count_nonzero(y != self.clip(y))):
            raise EvenbandError(
                f"{outside_count} of {len(y)} targets lie outside bounds={self.bounds}: they run "
                "from "
                f"{y.min():g} to {y.max():g}. Widen the bounds, or correct those rows."
            )


def parse_excluded_periods(ranges: Any) -> list[tuple[str, str]] | None:
    """Return each range's bounds as text, from pairs or from text such as "2020-03:2020-06"."""
    if ranges is None:
        return None
    pairs = []
    for each in ranges if isinstance(ranges, list | tuple) else [ranges]:
        # The colon between two bounds is not the one in a time of day.
        bounds = re.split(r":(?!\d\d(?::|$))|^(\d+):", each) if isinstance(each, str) else each
        bounds = [*filter(None, bounds)] if isinstance(each, str) else bounds
        if not isinstance(bounds, list | tuple) or len(bounds) != 2:
            raise EvenbandError(
                f"exclude_periods has {each!r}; each range must be a pair such as "
                '("2020-03", "2020-06"), or the text FROM:TO.'
            )
        pairs.append((format_cell(bounds[0]), format_cell(bounds[1])))
    return pairs


def _is_range(bounds: Any) -> bool:
    try:
        low, high = bounds
        return bool((-np.inf if low is None else low) < (np.inf if high is None else high))
    except (TypeError, ValueError):
        return False
