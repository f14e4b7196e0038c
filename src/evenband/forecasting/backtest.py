"""The out-of-sample intervals of the latest periods, beside those of seasonal naive."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints


@dataclass(frozen=True)
class Backtest:
    """One entry for each forecast. `bounds` and `naive_bounds` have the shape (rows, 2).

    `units` is the mean absolute seasonal difference of the row's series before its origin.
    """

    alpha: float
    series: Ints
    periods: Ints
    leads: Ints
    actuals: Floats
    units: Floats
    bounds: Floats
    naive_bounds: Floats

    def summarise(self, keys: Ints | None = None) -> pd.DataFrame:
        """Return the rows, coverage, width and scaled interval score for each value of `keys`.

        The columns `naive_coverage` and `naive_score` are seasonal naive's.
        """
        columns = {"width": np.ptp(self.bounds, axis=1)}
        for prefix, (lower, upper) in (("", self.bounds.T), ("naive_", self.naive_bounds.T)):
            excess = np.maximum(lower - self.actuals, self.actuals - upper).clip(0)
            scores = upper - lower + 2 / self.alpha * excess
            columns[f"{prefix}coverage"] = excess == 0
            columns[f"{prefix}score"] = scores / np.where(self.units > 0, self.units, np.nan)
        groups = pd.DataFrame(columns).groupby(np.zeros(len(self.leads)) if keys is None else keys)
        names = ["rows", "coverage", "width", "score", "naive_coverage", "naive_score"]
        return groups.mean().assign(rows=groups.size())[names]

    def summarise_by_lead(self) -> pd.DataFrame:
        """Return `summarise` for the leads 1, 2 to 4, 5 to 16, and so on."""
        buckets = np.ceil(np.log2(self.leads) / 2).astype(np.int64)
        ranges = pd.Series(self.leads).groupby(buckets).agg(first_lead="min", last_lead="max")
        return ranges.join(self.summarise(buckets)).reset_index(drop=True)
