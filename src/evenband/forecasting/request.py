"""The rows that experts are asked to forecast."""

from dataclasses import dataclass
from functools import cached_property

from evenband.arrays import Floats, Ints
from evenband.forecasting.history import SeriesHistory
from evenband.forecasting.local_forecast import LocalForecast, compute_local_forecast


@dataclass(frozen=True)
class ForecastRequest:
    """Period `origins + leads` of each of `series`, to be forecast from periods up to `origins`."""

    history: SeriesHistory
    series: Ints
    origins: Ints
    leads: Ints

    def __len__(self) -> int:
        return len(self.leads)

    @property
    def periods(self) -> Ints:
        return self.origins + self.leads

    @cached_property
    def actuals(self) -> Floats:
        """The observations, for a request inside the history."""
        return self.history.get_values(self.series, self.periods)

    @cached_property
    def local(self) -> LocalForecast:
        """The forecast from each row's own context, which several experts share."""
        return compute_local_forecast(self.history, self.series, self.origins, self.leads)
