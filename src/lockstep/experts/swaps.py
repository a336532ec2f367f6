"""Exchanging experts between host and device while steps run."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.experts.copier import Copier
from lockstep.experts.usage import Swap

_MAX_SPARES, _MAX_SPARE_BYTES = 32, 512 << 20

_Move = tuple[int, int, Tensor]  # A layer, one of its experts, and the vacant cell that it goes to.


def spare_shape(cell_bytes: Sequence[int], num_on_host: Sequence[int]) -> tuple[int, int]:
    """The number of spare cells on the device, which is the most swaps at a time, and their size."""
    size = max(cell_bytes)
    return min(_MAX_SPARES, max(_MAX_SPARE_BYTES // size, 1), -(-sum(num_on_host) // 8)), size


class Swapper:
    """A swap is three moves, a step each: the cold expert to a spare cell, the hot one to its place, the cold one out.

    A move copies into a cell that no table names, once the steps that could still read that cell have ended. The table
    changes between steps, after the copy. So whatever a step finds through a table is whole, and stays so to its end.
    """

    def __init__(self, device: torch.device, layers: Sequence[HousedExperts]) -> None:
        self._layers, self._copier = layers, Copier(device)
        self._cells = [[*layer.host, *layer.device] for layer in layers]  # By expert.
        self._tables = [layer.addresses.cpu().numpy().copy() for layer in layers]
        num_on_host = [len(layer.host) for layer in layers]
        shape = spare_shape([layer.device.shape[1] for layer in layers], num_on_host)
        self._spares = torch.empty(shape, dtype=torch.uint8, device=device)
        self._under_way: Iterator[bool] = iter(())
        self.on_host = np.arange(max(map(len, self._cells))) < np.array(num_on_host)[:, None]
        self.num_swaps = 0

    def advance(self, choose: Callable[[np.ndarray, int], list[Swap]]) -> None:
        """Between two steps: end the moves under way, and begin the next."""
        if not next(self._under_way, False) and (swaps := choose(self.on_host, len(self._spares))):
            self._under_way = self._swap(swaps)
            next(self._under_way)

    def _swap(self, swaps: Sequence[Swap]) -> Iterator[bool]:
        aside: list[_Move] = []
        inward: list[_Move] = []
        outward: list[_Move] = []
        for (layer, hot, cold), spare in zip(swaps, self._spares, strict=False):
            cells = self._cells[layer]
            aside.append((layer, cold, spare[: len(cells[cold])]))
            inward.append((layer, hot, cells[cold]))
            outward.append((layer, cold, cells[hot]))
        for moves in aside, inward, outward:
            self._copier.copy([(cell, self._cells[layer][expert]) for layer, expert, cell in moves])
            yield True
            self._copier.join()
            self._publish(moves, on_host=moves is outward)
        self.num_swaps += len(swaps)

    def _publish(self, moves: Sequence[_Move], *, on_host: bool) -> None:
        for layer, expert, cell in moves:
            entry = self._tables[layer][expert]
            entry[entry != 0] += cell.data_ptr() - self._cells[layer][expert].data_ptr()
            self._cells[layer][expert], self.on_host[layer, expert] = cell, on_host
        for layer in {layer for layer, _, _ in moves}:
            addresses = self._layers[layer].addresses
            table = torch.empty(addresses.shape, dtype=torch.int64, pin_memory=addresses.is_cuda)
            addresses.copy_(table.copy_(torch.from_numpy(self._tables[layer])), non_blocking=True)
