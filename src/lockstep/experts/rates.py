"""What host experts take the cores and the bus. Start-up measures both, and then the cores' load is followed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_STALL = 4  # Times what was expected. One pause must not take the cores' work away for long.
_IDLE_SPEEDUP = 1.25  # Cores that get no work are taken to be so much faster each time, until they get some again.
_LEAST_IDLE_COST = 1.0  # But only down to this many crossings of the bus, at which any miss would reach them.


class Rates(NamedTuple):
    """The seconds that one host expert takes."""

    bus: float
    cpu_first_row: float
    cpu_further_row: float


class CpuCosts:
    """Other programs take the cores and leave them again, and may have had them while the rates were measured."""

    def __init__(self, rates: Sequence[Rates]) -> None:
        """`rates` has an entry for each layer."""
        seconds = np.array(rates)
        self._bus_seconds = seconds[:, :1]
        self._cpu_seconds = seconds[:, 1:]
        self._slowdown = 1.0

    @property
    def values(self) -> np.ndarray:
        """[layers, 2]: each one's `SharedLayer.cpu_costs`."""
        return np.asarray(self._slowdown * self._cpu_seconds / self._bus_seconds)

    def learn(self, work: np.ndarray) -> None:
        """`work` is [layers, 3]: the CPU's experts since the last call, their further rows, and their seconds."""
        expected_seconds = (work[:, :2] * self._cpu_seconds).sum()
        if expected_seconds:
            seen = min(work[:, 2].sum() / expected_seconds, _MOST_STALL * self._slowdown)
            self._slowdown = math.sqrt(self._slowdown * seen)
        elif self.values[:, 0].min() > _LEAST_IDLE_COST:
            self._slowdown /= _IDLE_SPEEDUP
