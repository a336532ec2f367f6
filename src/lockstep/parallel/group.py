"""Collectives whose result does not depend on the size of the message.

A library's all-reduce picks its order of summation by size. Here the library only moves bytes, and every sum is taken
in rank order.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.parallel.share import Share

_ONE_SHOT_BYTES = 1 << 18  # Up to here latency outweighs traffic, so every rank fetches every part.
_SLICE_UNIT = 16  # Values, so that every slice is aligned.


class Transport(Protocol):
    """Moves contiguous tensors between the ranks of a group, in order with the device's other work."""

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        """out[r] = rank r's `part`."""

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        """out[r] = rank r's parts[this rank]."""


class Group:
    """Some ranks, as one of them sees them. Without a transport it is that rank alone."""

    def __init__(self, rank: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        self.rank = rank
        self.size = size
        self._transport = transport
        self._buffers: dict[tuple[str, str], list[Tensor]] = {}  # Outgrown ones stay, since recordings point into them.
        self._most_needed: dict[str, dict[str, int]] = {}  # Bytes, by kind of device and by role.

    @property
    def is_alone(self) -> bool:
        return self._transport is None

    def share(self, total: int, unit: int = 1) -> Share:
        return Share.of(total, self.size, self.rank, unit)

    def gather(self, ops: Ops, part: Tensor) -> Tensor:
        """Every rank's contiguous `part`, stacked. The result is valid until the group's next collective."""
        assert self._transport is not None
        out = self._take("gathered", part.dtype, part.device, self.size, *part.shape)
        ops.run_torch(partial(self._transport.all_gather, part, out))
        return out

    def sum(self, ops: Ops, x: Tensor, *, counts: bool = True) -> Tensor:
        """Replace contiguous `x` by the float32 sum, in rank order, of that of every rank that `counts`."""
        if self._transport is None:
            return x
        flat = x.view(-1)
        if not counts:
            ops.run_torch(partial(_clear, x))
        num_sliced = 0
        if x.nbytes > _ONE_SHOT_BYTES:
            num_sliced = len(flat) - len(flat) % (_SLICE_UNIT * self.size)
        if num_sliced:
            self._sum_by_slices(ops, self._transport, flat[:num_sliced])
        if num_sliced < len(flat):
            rest = flat[num_sliced:]
            ops.add_up(self.gather(ops, rest), rest)
        return x

    def _sum_by_slices(self, ops: Ops, transport: Transport, flat: Tensor) -> None:
        """Each rank adds one slice of all parts, and the slices are gathered."""
        parts = self._take("gathered", flat.dtype, flat.device, self.size, len(flat) // self.size)
        total = self.outgoing(flat.dtype, flat.device, parts.shape[1])
        ops.run_torch(partial(transport.all_to_all, flat.view_as(parts), parts))
        ops.add_up(parts, total)
        ops.run_torch(partial(transport.all_gather, total, flat.view_as(parts)))

    def poll(self, device: torch.device, value: int) -> list[int]:
        """Every rank's `value`, at once and outside any step. It waits for them all."""
        if self._transport is None:
            return [value]
        values = torch.empty(self.size, dtype=torch.int64, device=device)
        self._transport.all_gather(torch.tensor([value], dtype=torch.int64, device=device), values)
        return values.tolist()

    def outgoing(self, dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
        """A buffer in which to build a part for `gather`."""
        return self._take("outgoing", dtype, device, *shape)

    def pop_buffer_sizes(self, device: torch.device) -> dict[str, int]:
        """The most bytes that collectives on `device` have needed of each buffer since the last call."""
        sizes = self._most_needed.pop(device.type, {})
        for role in sizes:
            del self._buffers[role, device.type]
        if "gathered" in sizes:  # A smaller message may be gathered whole.
            sizes["gathered"] = max(sizes["gathered"], self.size * _ONE_SHOT_BYTES)
        return sizes

    def reserve_buffers(self, device: torch.device, sizes: Mapping[str, int]) -> None:
        for role, num_bytes in sizes.items():
            self._take(role, torch.uint8, device, num_bytes)

    def _take(self, role: str, dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        most_needed = self._most_needed.setdefault(device.type, {})
        most_needed[role] = max(most_needed.get(role, 0), num_bytes)
        buffers = self._buffers.setdefault((role, device.type), [])
        capacity = len(buffers[-1]) if buffers else 0
        if not buffers or capacity < num_bytes:
            buffers.append(torch.empty(max(num_bytes, 2 * capacity), dtype=torch.uint8, device=device))
        return buffers[-1][:num_bytes].view(dtype).view(shape)


def _clear(x: Tensor) -> None:
    x.zero_()
