"""Exchanging experts between host and device while steps run."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.experts.copier import Copier
from lockstep.experts.usage import Swap

_MAX_SPARES = 32
_MAX_SPARE_BYTES = 512 << 20
_HOST_EXPERTS_PER_SPARE = 8  # Keeps the spare cells from taking back much of what a small offload saves.


class _Move(NamedTuple):
    layer: int
    expert: int
    destination: Tensor  # A vacant cell.


def spare_shape(cell_bytes: Sequence[int], num_on_host: Sequence[int]) -> tuple[int, int]:
    """The number of spare cells on the device, and the bytes of each. Every swap in progress uses one."""
    spare_bytes = max(cell_bytes)
    num_affordable = max(_MAX_SPARE_BYTES // spare_bytes, 1)
    num_useful = math.ceil(sum(num_on_host) / _HOST_EXPERTS_PER_SPARE)
    return min(_MAX_SPARES, num_affordable, num_useful), spare_bytes


class Swapper:
    """Swaps a hot expert on the host with a cold one on the device, in three moves that take one step each.

    1. The cold expert moves to a spare cell.
    2. The hot expert moves into the device cell that the cold one left.
    3. The cold expert moves into the host cell that the hot one left.

    A move copies into a cell that no address table points to, once the steps that could still read that cell have
    ended. The table changes between steps, after the copy. So a step never reads an expert that is being written.
    """

    def __init__(self, device: torch.device, layers: Sequence[HousedExperts]) -> None:
        self._layers = layers
        self._copier = Copier(device)
        self._cells = [[*layer.host, *layer.device] for layer in layers]  # By layer and expert.
        self._tables = [layer.addresses.cpu().numpy().copy() for layer in layers]  # The host's copies.
        cell_bytes = [layer.device.shape[1] for layer in layers]
        num_on_host = [len(layer.host) for layer in layers]
        self._spares = torch.empty(spare_shape(cell_bytes, num_on_host), dtype=torch.uint8, device=device)
        self._in_progress: Iterator[bool] = iter(())
        most_experts = max(len(cells) for cells in self._cells)
        self.on_host = np.arange(most_experts) < np.array(num_on_host)[:, None]  # Bool [layers, most_experts].
        self.num_swaps = 0

    def advance(self, choose: Callable[[np.ndarray, int], list[Swap]]) -> None:
        """Call between two steps. Finishes the moves in progress, and begins the next ones."""
        began_next_moves = next(self._in_progress, False)
        if began_next_moves:
            return
        swaps = choose(self.on_host, len(self._spares))
        if swaps:
            self._in_progress = self._swap(swaps)
            next(self._in_progress)

    def finish(self) -> None:
        """Queue the rest of the swaps in progress, after which every expert is in a cell of its own layer."""
        for _ in self._in_progress:
            pass

    def _swap(self, swaps: Sequence[Swap]) -> Iterator[bool]:
        """Yields each time that it has queued copies, so that a step can run beside them."""
        to_spare = []
        to_device = []
        to_host = []
        for swap, spare in zip(swaps, self._spares, strict=False):
            host_cell = self._cells[swap.layer][swap.hot]
            device_cell = self._cells[swap.layer][swap.cold]
            to_spare.append(_Move(swap.layer, swap.cold, spare[: len(device_cell)]))
            to_device.append(_Move(swap.layer, swap.hot, device_cell))
            to_host.append(_Move(swap.layer, swap.cold, host_cell))
        yield from self._move(to_spare, on_host=False)
        yield from self._move(to_device, on_host=False)
        yield from self._move(to_host, on_host=True)
        self.num_swaps += len(swaps)

    def _move(self, moves: Sequence[_Move], *, on_host: bool) -> Iterator[bool]:
        self._copier.copy([(move.destination, self._cells[move.layer][move.expert]) for move in moves])
        yield True
        self._copier.join()
        for layer, expert, destination in moves:
            addresses = self._tables[layer][expert]
            shift = destination.data_ptr() - self._cells[layer][expert].data_ptr()
            addresses[addresses != 0] += shift  # 0 stands for a part that the format lacks, such as scales.
            self._cells[layer][expert] = destination
            self.on_host[layer, expert] = on_host
        for layer in {move.layer for move in moves}:
            self._upload_table(layer)

    def _upload_table(self, layer: int) -> None:
        addresses = self._layers[layer].addresses
        # The upload is asynchronous, so it reads a snapshot that later moves do not change.
        snapshot = torch.empty(addresses.shape, dtype=torch.int64, pin_memory=addresses.is_cuda)
        snapshot.copy_(torch.from_numpy(self._tables[layer]))
        addresses.copy_(snapshot, non_blocking=True)
