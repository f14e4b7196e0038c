"""A regression dataset, with its exact distribution and its time order where known."""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object

from evenband.arrays import Floats, Ints
from evenband.benchmark.datasets.panel import Panel, PanelLayout
from evenband.features.encoding import Encoder
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import FeaturePipeline

TableKind = Literal["random", "walk", "panel"]
"""The test rows: a random sample, later rows whose actuals arrive, or the horizon of a panel."""

_HISTORY_FRACTION, _AHEAD_FRACTION = 0.6, 0.1
_MAX_PERIODS = 500


class ConditionalDistribution(Protocol):
    """The exact distribution of y given x, which depends on x through one number z."""

    def extract_latent(self, x: Floats) -> Floats:
        """Return each row's z."""

    def cdf(self, z: Floats, y: Floats) -> Floats:
        """Return P(Y ≤ y | z)."""

    def quantile(self, z: Floats, level: float) -> Floats:
        """Return the inverse of `cdf`."""


def compute_true_coverage(
    law: ConditionalDistribution, x: Floats, lower: Floats, upper: Floats
) -> Floats:
    """Return each row's exact coverage probability."""
    z = law.extract_latent(x)
    return law.cdf(z, upper) - law.cdf(z, lower)


@dataclass(frozen=True)
class Timeline:
    """The column `time` orders the rows. `periods` numbers each row's period, from 0 upwards.

    A period's actuals arrive together, after it has been predicted.
    """

    time: str
    periods: Ints

    @classmethod
    def from_times(cls, times: pd.Series, period: str | None = None) -> Self:
        """Group sorted times into calendar periods, such as "D" or "Q".

        Without one, each time is a period, and adjacent ones are merged if there are over 500.
        """
        periods = pd.factorize(times.dt.to_period(period) if period else times)[0]
        if period is None:
            periods //= periods[-1] // _MAX_PERIODS + 1
        return cls(str(times.name), periods)

    @property
    def history_length(self) -> int:
        """The number of training rows: 60%, rounded down to the start of a period."""
        return int(
            self.periods.searchsorted(self.periods[int(_HISTORY_FRACTION * len(self.periods))])
        )

    @property
    def horizon_slice(self) -> slice:
        """The tenth of the table that follows the history."""
        return slice(
            self.history_length, self.history_length + int(_AHEAD_FRACTION * len(self.periods))
        )

    def list_period_slices(self) -> list[slice]:
        """Return the rows of each period after the history."""
        starts = (
            self.history_length
            + np.unique(self.periods[self.history_length :], return_index=True)[1]
        )
        ends = [*starts[1:], len(self.periods)]
        return [slice(start, end) for start, end in zip(starts, ends, strict=True)]


@dataclass(frozen=True)
class Table:
    """Features `x` (rows, features) and target `y` (rows,). A missing feature is NaN.

    A user's table, or a time-ordered one, has no features in `x`. Each seed encodes the `frame`
    from its own training rows, as `inputs` reads it. Rows with the same number in `groups` are
    related, and those of a table with a `timeline` are sorted by time. `coverage_by` names
    the columns whose groups must each be covered.
    """

    name: str
    x: Floats
    y: Floats
    distribution: ConditionalDistribution | None = None
    columns: tuple[str, ...] = ()
    description: str = ""
    frame: pd.DataFrame | None = None
    inputs: FeaturePipeline | None = None
    groups: Ints | None = None
    timeline: Timeline | None = None
    panel: Panel | None = None
    coverage_by: tuple[str, ...] = ()

    @classmethod
    def from_frame(cls, name: str, frame: pd.DataFrame, period: str | None = None) -> Self:
        """Return a built-in table, whose last column is the target.

        With a `period`, it is ordered by its column `time`. Otherwise it holds only numbers.
        """
        if period is not None:
            y = frame.iloc[:, -1].to_numpy(dtype=np.float64)
            return cls.from_columns(name, frame.iloc[:, :-1], y, time="time", period=period)
        values = frame.to_numpy(dtype=np.float64)
        names = tuple(f"x{c}" if str(c).isdigit() else str(c) for c in frame.columns[:-1])
        return cls(name, np.ascontiguousarray(values[:, :-1]), values[:, -1].copy(), None, names)

    @classmethod
    def from_columns(
        cls,
        name: str,
        frame: pd.DataFrame,
        y: Floats,
        *,
        groups: Ints | None = None,
        time: str | None = None,
        period: str | None = None,
        parse_options: ParseOptions | None = None,
    ) -> Self:
        """Return a table whose columns are encoded later. With a `time`, it is sorted by it."""
        timeline = None
        if time is not None:
            order = frame[time].argsort(kind="stable").to_numpy()
            frame, y = frame.iloc[order], y[order]
            groups = None if groups is None else groups[order]
            timeline = Timeline.from_times(frame[time], period)
        return cls(
            name,
            np.empty((len(y), 0)),
            y,
            columns=tuple(frame.columns),
            frame=frame.reset_index(drop=True),
            inputs=FeaturePipeline.infer(
                frame, keep=list(frame.columns), parse_options=parse_options
            ),
            groups=groups,
            timeline=timeline,
        )

    @classmethod
    def from_panel(cls, name: str, frame: pd.DataFrame, y: Floats, layout: PanelLayout) -> Self:
        """Return a panel. It has no `inputs`, since each method reads its columns itself."""
        frame, x = frame.reset_index(drop=True), np.empty((len(y), 0))
        panel = Panel.from_rows(frame, y, layout)
        return cls(name, x, y, columns=tuple(frame.columns), frame=frame, panel=panel)

    def get_pipeline(self) -> FeaturePipeline:
        """Return `inputs`, or the identity if the table holds its features in `x`."""
        if self.inputs is not None:
            return self.inputs
        names = self.columns or tuple(f"x{i}" for i in range(self.x.shape[1]))
        encoder = Encoder.make_identity(names)
        return FeaturePipeline(names, "f" * len(names), encoder.schema, encoder=encoder)

    def take_rows(self, indices: Ints | slice) -> Any:
        """Return some rows, in the form that a model of the table takes."""
        return self.x[indices] if self.frame is None else self.frame.iloc[indices]

    def take_group_ids(self, indices: Ints) -> Ints | None:
        """Return the groups of some rows, numbered from 0."""
        return None if self.groups is None else pd.factorize(self.groups[indices])[0]

    def preview(self) -> pd.DataFrame:
        """Return the first rows, with the target."""
        rows = pd.DataFrame(self.take_rows(slice(10)), columns=list(self.columns) or None)
        rows.insert(0, "target", self.y[:10], allow_duplicates=True)
        return rows

    def compute_digest(self) -> str:
        """Return a SHA-256 of the values."""
        x = self.x if self.frame is None else hash_pandas_object(self.frame, index=False).to_numpy()
        digest = hashlib.sha256(x.data)
        digest.update(self.y.data)
        return digest.hexdigest()
