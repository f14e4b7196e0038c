"""A lookup table of the times at which events, such as holidays, occur."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from evenband.arrays import Floats, Ints

# In days. It exceeds the rounding error of a time, and is below the shortest period.
_TIME_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class EventTable:
    """Disjoint intervals of time, sorted, each with the slot of its event."""

    starts: Floats
    stops: Floats
    slots: Ints

    @classmethod
    def from_keys(cls, starts: Floats | Ints, stops: Floats | Ints, keys: Ints) -> Self:
        """Return the table with a slot for each distinct key. Of equal starts, the first wins."""
        indices = np.unique(starts, return_index=True)[1]
        starts = starts[indices]
        slots = np.unique(keys[indices], return_inverse=True)[1]
        return cls(starts.astype(float), stops[indices].astype(float), slots)

    @property
    def slot_count(self) -> int:
        return int(self.slots.max(initial=-1)) + 1

    def get_slots(self, times: Floats) -> Ints:
        """Return the slot of the event at each time, or -1 where there is none."""
        times = times + _TIME_TOLERANCE
        indices = self.starts.searchsorted(times, "right") - 1
        return np.where((indices >= 0) & (times < self.stops[indices]), self.slots[indices], -1)
