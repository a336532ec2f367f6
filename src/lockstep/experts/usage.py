"""Which experts should be swapped between host and device, given how they have been read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lockstep.experts.forecast import Forecast

_SWAP_CROSSINGS = 2  # A swap crosses the bus once in each direction, and a read of a host expert once in all.


class Swap(NamedTuple):
    layer: int
    hot: int  # A much-used expert on the host.
    cold: int  # A little-used expert on the device.


class Usage:
    """All arrays are [layers, the most experts in a layer]."""

    def __init__(self, num_experts: Sequence[int]) -> None:
        self.shape = (len(num_experts), max(num_experts))
        self._exists = np.arange(self.shape[1]) < np.array(num_experts)[:, None]
        self._forecast = Forecast(self._exists)

    def add(self, reads: np.ndarray) -> None:
        """Count the reads of one step."""
        self._forecast.add(reads)

    def choose_swaps(self, on_host: np.ndarray, limit: int) -> list[Swap]:
        """The swaps, of all layers, that are expected to spare the bus most. Each must spare it more than it costs."""
        reads = self._forecast.coming_reads()
        host_reads = np.where(on_host, reads, -np.inf)
        device_reads = np.where(self._exists & ~on_host, reads, np.inf)
        (layers,) = np.nonzero(host_reads.max(axis=1) - device_reads.min(axis=1) > _SWAP_CROSSINGS)
        # Column i pairs a layer's i-th hottest host expert with its i-th coldest device expert.
        hot_experts = np.argsort(-host_reads[layers])[:, :limit]
        cold_experts = np.argsort(device_reads[layers])[:, :limit]
        gains = host_reads[layers[:, None], hot_experts] - device_reads[layers[:, None], cold_experts]

        rows, columns = np.nonzero(gains > _SWAP_CROSSINGS)
        best = np.argsort(-gains[rows, columns])[:limit]
        return [
            Swap(int(layers[row]), int(hot_experts[row, column]), int(cold_experts[row, column]))
            for row, column in zip(rows[best], columns[best], strict=True)
        ]
