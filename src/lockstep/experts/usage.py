"""How often each expert is read, and which experts should therefore be swapped between host and device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_HALF_LIFE_STEPS = 1024
# How far a host expert's count must exceed a device expert's, in standard deviations of the difference between two
# equally used experts. Against an expert that was never read, it takes 10 reads.
_MIN_DEVIATIONS = 3.0
_PAUSE_STEPS = 16  # Between a search that found no swap and the next search.
_NEVER_HOT = -1.0
_NEVER_COLD = 1e30


class Swap(NamedTuple):
    layer: int
    hot: int  # A much-used expert on the host.
    cold: int  # A little-used expert on the device.


class Usage:
    """A decaying count of each expert's reads. All arrays are [layers, the most experts in a layer]."""

    def __init__(self, num_experts: Sequence[int]) -> None:
        self.shape = (len(num_experts), max(num_experts))
        self._exists = np.arange(self.shape[1]) < np.array(num_experts)[:, None]
        self._counts = np.zeros(self.shape, np.float32)
        self._num_paused_steps = 0

    def add(self, reads: np.ndarray) -> None:
        """Count the reads of one step."""
        self._counts *= 0.5 ** (1 / _HALF_LIFE_STEPS)
        self._counts += reads
        self._num_paused_steps -= 1

    def choose_swaps(self, on_host: np.ndarray, limit: int) -> list[Swap]:
        """Pair each layer's hottest host experts with its coldest on the device, and take the pairs that gain most.

        A swap crosses the bus twice, so the gap must be one that chance would seldom give to equally used experts.
        """
        if self._num_paused_steps > 0:
            return []
        on_device = self._exists & ~on_host
        host_counts = np.where(on_host, self._counts, _NEVER_HOT)
        device_counts = np.where(on_device, self._counts, _NEVER_COLD)
        # Column i pairs a layer's i-th hottest host expert with its i-th coldest device expert.
        hot_experts = np.argsort(-host_counts)
        cold_experts = np.argsort(device_counts)
        hot_counts = np.take_along_axis(host_counts, hot_experts, axis=1)
        cold_counts = np.take_along_axis(device_counts, cold_experts, axis=1)

        gains = hot_counts - cold_counts
        deviations = np.sqrt(np.abs(hot_counts + cold_counts))  # Of the difference of two Poisson counts.
        layers, columns = np.nonzero(gains > _MIN_DEVIATIONS * deviations)
        best = np.argsort(-gains[layers, columns])[:limit]
        swaps = [
            Swap(int(layer), int(hot_experts[layer, column]), int(cold_experts[layer, column]))
            for layer, column in zip(layers[best], columns[best], strict=True)
        ]
        self._num_paused_steps = 0 if swaps else _PAUSE_STEPS
        return swaps
