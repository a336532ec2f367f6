"""How often each expert is read, and which ones should therefore change places."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_HALF_LIFE_STEPS = 1024
_MARGIN = 3.0  # In standard deviations of the difference between two counts. It takes 10 reads against none.
_PAUSE_STEPS = 16  # After a search that found nothing.


class Swap(NamedTuple):
    layer: int
    hot: int  # On the host.
    cold: int  # On the device.


class Usage:
    """Arrays are [layers, the most experts in a layer]."""

    def __init__(self, num_experts: Sequence[int]) -> None:
        self.shape = len(num_experts), max(num_experts)
        self._exists = np.arange(self.shape[1]) < np.array(num_experts)[:, None]
        self._scores = np.zeros(self.shape, np.float32)
        self._num_paused_steps = 0

    def add(self, reads: np.ndarray) -> None:
        """One step's."""
        self._scores *= 0.5 ** (1 / _HALF_LIFE_STEPS)
        self._scores += reads
        self._num_paused_steps -= 1

    def choose_swaps(self, on_host: np.ndarray, limit: int) -> list[Swap]:
        """Pair each layer's hottest host experts with its coldest on the device, and take the pairs that gain most.

        A swap crosses the bus twice, so the gap must be one that chance would seldom give to equally used experts.
        """
        if self._num_paused_steps > 0:
            return []
        hot = np.where(on_host, self._scores, -1.0)
        cold = np.where(self._exists & ~on_host, self._scores, 1e30)
        hottest, coldest = np.argsort(-hot), np.argsort(cold)
        hot, cold = np.take_along_axis(hot, hottest, axis=1), np.take_along_axis(cold, coldest, axis=1)
        gains = hot - cold
        layers, ranks = np.nonzero(gains > _MARGIN * np.sqrt(np.abs(hot + cold)))
        best = np.argsort(-gains[layers, ranks])[:limit]
        self._num_paused_steps = 0 if len(best) else _PAUSE_STEPS
        return [
            Swap(int(layer), int(hottest[layer, rank]), int(coldest[layer, rank]))
            for layer, rank in zip(layers[best], ranks[best], strict=True)
        ]
