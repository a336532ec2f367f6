"""Serving with some experts in host memory. docs/offload.md gives the method."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.experts.sharing import Cores, Sharing, is_shareable
from lockstep.experts.staging import Staging
from lockstep.experts.swaps import Swapper
from lockstep.experts.usage import Usage
from lockstep.ops.interface import Ops
from lockstep.ops.transfer import Fence, download
from lockstep.ops.types import Experts
from lockstep.protocol.messages import OffloadStats

# With this many rows for the average expert, a step needs nearly every expert, and the kernel would read some of them
# over the bus once for each tile of rows. Copying them all to the device first is then cheaper.
_STAGED_ROWS_PER_EXPERT = 8


def most_unstaged_pairs(num_experts: int, ep_size: int) -> int:
    """The most choices of all rows in a step that is not staged, for a layer of which this rank has `num_experts`."""
    return _STAGED_ROWS_PER_EXPERT * num_experts * ep_size - 1


class _StepReads(NamedTuple):
    """One step's read counts, on their way to the host."""

    counts: Tensor
    on_host: np.ndarray  # Which experts were on the host during that step.
    downloaded: Fence


class Offload:
    """The `ExpertStore` for experts that are partly in host memory.

    A large step stages them on the device. A small step shares them between the CPU and the bus if their products are
    in integers, and otherwise reads them in place. Between steps, the experts that are read most move to the device.
    """

    def __init__(
        self,
        ops: Ops,
        target: Sequence[HousedExperts],
        draft: Sequence[HousedExperts],
        buffer_bytes: int,
        cores: Cores,
        ep_size: int = 1,
    ) -> None:
        """A phase of the target must run all of its layers in `target`, in this order: each prefetches the next."""
        self._ops = ops
        self._layers = [*target, *draft]
        self._ep_size = ep_size
        assert [layer.index for layer in self._layers] == list(range(len(self._layers)))
        self._staging = Staging(ops, target, draft, buffer_bytes)
        self._swapper = Swapper(ops.device, self._layers)
        self._usage = Usage([len(layer.down) for layer in self._layers])
        num_layers, most_experts = self._usage.shape
        # As `SharedLayer.reads`. The extra column takes the id -1, which stands for no expert of this rank.
        self._reads = torch.zeros((3, num_layers, most_experts + 1), dtype=torch.int32, device=ops.device)
        self._sharing = None
        if shareable := [layer for layer in self._layers if is_shareable(layer)]:
            most_pairs = most_unstaged_pairs(most_experts, ep_size)
            self._sharing = Sharing(ops, shareable, self._reads, self._staging.buffer, most_pairs, cores)
        self._pending_reads: _StepReads | None = None
        self._cell_bytes = np.array([layer.device.shape[1] for layer in self._layers])
        self._num_reads = 0
        self._num_host_reads = 0
        self._num_cpu_reads = 0
        self._host_read_bytes = 0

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
        # Layers differ in their numbers of experts and choices, where only some have fused their shared expert.
        has_many_pairs = ids.numel() > most_unstaged_pairs(len(experts.down), self._ep_size)
        is_staged = has_many_pairs or self._staging.is_on_its_way(experts)
        if self._sharing and self._sharing.serves(experts) and not is_staged:
            self._sharing.compute(ops, x, experts, ids, weights, out, add, limit)
            return
        if self._sharing and is_staged:
            ops.run_torch(self._sharing.forget_copies)
        reads = self._reads[0, experts.index]

        def count() -> None:
            chosen = ids.long()
            reads[chosen] += 1  # Rows that share an expert write the same value, so it counts once.

        with self._staging.fetched(experts, wanted=is_staged) as found:
            # The experts' kernel may start early and read its address table before the kernel ahead of it has ended.
            # Counting here puts ordinary kernels between it and the one that writes the staged table.
            ops.run_torch(count)
            ops.experts(x, found, ids, weights, out, add, limit)

    def between_steps(self) -> None:
        """Tally the reads of the step before last, start downloading the last step's, and advance the swaps."""
        if self._pending_reads is not None:
            self._tally(self._pending_reads)
        if self._sharing:
            self._sharing.between_steps()
        self._pending_reads = _StepReads(download(self._reads), self._swapper.on_host.copy(), Fence(self._ops.device))
        self._reads.zero_()
        self._swapper.advance(self._usage.choose_swaps)

    def check(self) -> None:
        """Raise if a step that has ended lacked the CPU's experts."""
        if self._sharing:
            self._sharing.check()

    def finish_swaps(self) -> None:
        """Before the experts are overwritten."""
        self._swapper.finish()
        if self._sharing:
            self._sharing.forget_copies()

    def _tally(self, step: _StepReads) -> None:
        step.downloaded.wait()
        reads, cpu_reads, ring_reads = step.counts.numpy()[:, :, :-1]
        host_reads_by_layer = (reads * step.on_host - ring_reads).sum(axis=1)
        self._num_reads += int(reads.sum())
        self._num_host_reads += int(host_reads_by_layer.sum())
        self._num_cpu_reads += int(cpu_reads.sum())
        self._host_read_bytes += int(host_reads_by_layer @ self._cell_bytes)
        self._usage.add(reads)

    @contextmanager
    def on_padding(self) -> Iterator[None]:
        """Skip the staging copies for steps whose rows are all padding, since those read no expert."""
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
            num_cpu_reads=self._num_cpu_reads,
            host_read_bytes=self._host_read_bytes,
            num_swaps=self._swapper.num_swaps,
        )
