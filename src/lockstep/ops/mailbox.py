"""The host memory through which a GPU gives some of a layer's experts to the CPU, in the middle of a step.

A *pair* is a row and one of its choices. The exchange needs no call to the driver, so a CUDA graph can hold it:

1. The GPU writes the rows' inputs, the ids of the CPU's pairs and those experts' addresses. Last it writes the
   request's number, which it counts in its own memory.
2. The CPU sees the new number, writes each pair's term, and then copies the number to `reply`.
3. The GPU, which has computed its own pairs meanwhile, sees the reply and reads the terms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, Self

from torch import Tensor, float32, int32, int64

from lockstep.ops.footprint import round_up

_ALIGNMENT_BYTES = 256  # The two processors never write to one cache line.


@dataclass(frozen=True, kw_only=True)
class Mailbox:
    """`ids`, `x` and `terms` are flat. A request uses as much of their start as its shape needs."""

    request: Tensor  # int32: its number, the layer, the rows, the choices of a row, and SwiGLU's limit as float32 bits.
    reply: Tensor  # int32 [1]
    timed_out: Tensor  # int32 [1]. The GPU sets it if it stops waiting for a reply.
    addresses: Tensor  # int64 [experts, 4], as in `Experts`. Only the rows of the CPU's experts are up to date.
    ids: Tensor  # int32 [rows * chosen], with -1 for a pair that is not the CPU's.
    x: Tensor  # float32 [rows * width]
    terms: Tensor  # float32 [rows * chosen * width]

    @classmethod
    def allocate(cls, zeros: Callable[[int], Tensor], num_experts: int, num_pairs: int, width: int) -> Self:
        """`zeros(num_bytes)` gives the memory. The sizes are the largest of any request."""
        fields = {
            "request": (int32, (5,)),
            "reply": (int32, (1,)),
            "timed_out": (int32, (1,)),
            "addresses": (int64, (num_experts, 4)),
            "ids": (int32, (num_pairs,)),
            "x": (float32, (num_pairs * width,)),
            "terms": (float32, (num_pairs * width,)),
        }
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in fields.values()]
        starts = [0, *accumulate(round_up(size, _ALIGNMENT_BYTES) for size in sizes)]
        memory = zeros(starts[-1])
        tensors = {}
        for (name, (dtype, shape)), start, size in zip(fields.items(), starts, sizes, strict=False):
            tensors[name] = memory[start : start + size].view(dtype).view(shape)
        return cls(**tensors)


@dataclass(frozen=True, kw_only=True)
class SharedLayer:
    """A layer whose host experts both processors can compute, with the same bits."""

    index: int  # Among the layers that the CPU's worker was given.
    addresses: Tensor  # As in `Experts`.
    host: Tensor  # uint8 [cells, bytes]. An expert whose first address lies in it is on the host.
    # Float32 [2]: what a host expert takes the CPU for its first row, and for each further one. The unit is the time
    # that it takes to cross the bus.
    cpu_costs: Tensor
    fetched_at: Tensor  # int64 [experts]: the position in `DeviceShare.ring` of each one's latest copy, or -1.
    reads: Tensor  # int32 [3, experts]: how often each was needed, was computed by the CPU, and was found in the ring.


@dataclass(frozen=True, kw_only=True)
class DeviceShare:
    """What is left for the device of a layer's pairs. All this is in its own memory.

    Host experts that cross the bus are copied to a ring that all layers share, and serve until they are overwritten. A
    *position* counts the ring's bytes over all its turns, from the second turn on.
    """

    counters: Tensor  # int32 [4]: the last request's number, the experts to fetch, rows written, and 1 after a timeout.
    ids: Tensor  # int32 [rows * chosen], with -1 for the CPU's pairs.
    sources: Tensor  # int64 [experts]: where the cells that are to cross the bus lie.
    positions: Tensor  # int64 [2]: where in the ring those cells begin, and where the next layer's may.
    ring: Tensor  # uint8. It holds at least all the host experts of a layer.
    addresses: Tensor  # As in `Experts`, once the cells have crossed.


class HandOver(Protocol):
    """The device's side of the exchange. A layer calls the three in order."""

    def send(
        self, x: Tensor, ids: Tensor, limit: float | None, layer: SharedLayer, share: DeviceShare, mailbox: Mailbox
    ) -> None:
        """Count the layer's reads, split its *misses*, and send the CPU a request if it has any pair.

        A miss is a host expert that some row chose, unless it has a copy in the ring that would outlast the fetching
        of all the chosen. In order of id, misses go to the CPU for as long as it would end them no later than the bus
        would end that one and all the rest.
        """

    def fetch(self, share: DeviceShare, cell_bytes: int) -> None:
        """Copy the misses that the CPU did not get."""

    def receive(self, ids: Tensor, share: DeviceShare, mailbox: Mailbox, terms: Tensor, most_polls: int) -> None:
        """Copy the CPU's terms into `terms`. If no reply comes, they are NaN, and no later call waits."""
