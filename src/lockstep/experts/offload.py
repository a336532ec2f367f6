"""Serving with some experts in host memory. docs/offload.md gives the method."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.experts.staging import Staging, staging_bytes
from lockstep.experts.swaps import Swapper, spare_shape
from lockstep.experts.usage import Usage
from lockstep.ops.interface import Ops
from lockstep.ops.transfer import Fence, download
from lockstep.ops.types import Experts
from lockstep.protocol.messages import OffloadStats

# From here on a step needs nearly every expert, and some would be read once for each of several tiles of rows.
_STAGED_ROWS_PER_EXPERT = 8


def overhead_bytes(cell_bytes: Sequence[int], num_on_host: Sequence[int]) -> int:
    """What an `Offload` allocates on the device for layers with such cells, and so many of them on the host."""
    num_spares, spare_bytes = spare_shape(cell_bytes, num_on_host)
    largest = max(size * count for size, count in zip(cell_bytes, num_on_host, strict=True))
    return staging_bytes(largest) + num_spares * spare_bytes


class Offload:
    """An `ExpertStore` that counts which experts are read. For many rows it first copies the host's to the device."""

    def __init__(
        self, ops: Ops, target: Sequence[HousedExperts], draft: Sequence[HousedExperts], ep_size: int = 1
    ) -> None:
        """`target` is in the order in which its layers run, which every pass of it must do to the end."""
        self._ops, self._layers, self._ep_size = ops, [*target, *draft], ep_size
        assert [layer.index for layer in self._layers] == list(range(len(self._layers)))
        self._staging = Staging(ops, target, draft)
        self._swapper = Swapper(ops.device, self._layers)
        self._usage = Usage([len(layer.down) for layer in self._layers])
        # The id -1 counts in a last column.
        self._reads = torch.zeros(np.add(self._usage.shape, (0, 1)).tolist(), dtype=torch.int32, device=ops.device)
        self._report: tuple[Tensor, np.ndarray, Fence] | None = None
        self._cell_bytes = np.array([layer.device.shape[1] for layer in self._layers])
        self._num_reads = self._num_host_reads = self._host_read_bytes = 0

    def compute(
        self,
        ops: Ops,
        x: Tensor,
        experts: Experts,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None,
        limit: float | None,
    ) -> None:
        assert isinstance(experts, HousedExperts)
        reads = self._reads[experts.index]

        def count() -> None:
            chosen = ids.long()
            reads[chosen] += 1  # Rows that share an expert write the same value, so it counts once.

        is_crowded = ids.numel() >= _STAGED_ROWS_PER_EXPERT * len(experts.down) * self._ep_size
        with self._staging.fetched(experts, wanted=is_crowded) as found:
            # These ordinary kernels also come between the staged table's writer and a kernel that reads it early.
            ops.glue(count)
            ops.experts(x, found, ids, weights, out, add, limit)

    def between_steps(self) -> None:
        """Take in the counts of the step before last, which has ended, ask for the last one's, and move experts."""
        if self._report:
            counts, on_host, fence = self._report
            fence.wait()
            reads = counts.numpy()[:, :-1]
            from_host = (reads * on_host).sum(axis=1)
            self._num_reads += int(reads.sum())
            self._num_host_reads += int(from_host.sum())
            self._host_read_bytes += int(from_host @ self._cell_bytes)
            self._usage.add(reads)
        self._report = download(self._reads), self._swapper.on_host.copy(), Fence(self._ops.device)
        self._reads.zero_()
        self._swapper.advance(self._usage.choose_swaps)

    @contextmanager
    def on_padding(self) -> Iterator[None]:
        """For steps that read no expert, and so need none fetched."""
        self._staging.skips_copies = True
        try:
            yield
        finally:
            self._staging.skips_copies = False

    def stats(self) -> OffloadStats:
        return OffloadStats(
            num_experts=sum(len(layer.down) for layer in self._layers),
            num_host_experts=sum(len(layer.host) for layer in self._layers),
            host_bytes=sum(layer.host.nbytes for layer in self._layers),
            num_reads=self._num_reads,
            num_host_reads=self._num_host_reads,
            host_read_bytes=self._host_read_bytes,
            num_swaps=self._swapper.num_swaps,
        )
