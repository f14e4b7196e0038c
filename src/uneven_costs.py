"""An example of a custom loss, which `conf/example/parameters.yml` references by import path."""

from dataclasses import dataclass

from torch import Tensor

from evenband.conformal.families import Bounds, Outputs


@dataclass(frozen=True)
class UnevenCosts:
    """The interval score, where a target above the interval costs `ratio` times one below.

    A tail whose misses cost c per unit is missed at the rate 1/c. The two costs are set so that
    those rates still add up to α.
    """

    ratio: float = 4.0

    def __call__(self, outputs: Outputs, bounds: Bounds, y: Tensor, alpha: float) -> Tensor:
        lower, upper = bounds
        below = (1 + 1 / self.ratio) / alpha
        return upper - lower + below * ((lower - y).relu() + self.ratio * (y - upper).relu())
