"""Collectives whose result does not depend on the size of the message.

A library's all-reduce picks its order of summation by size. Here the library only moves bytes, and every sum is taken
in rank order.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.parallel.share import Share

_ONE_SHOT_BYTES = 1 << 18  # Up to here latency outweighs traffic, so every rank fetches every part.
_SLICE_UNIT = 16  # Values, so that every slice is aligned.


def as_int64(digest: bytes) -> int:
    """The start of a digest, as a value for `Group.poll`."""
    return int.from_bytes(digest[:8], signed=True)


class Transport(Protocol):
    """Moves contiguous tensors between the ranks of a group, in order with the device's other work."""

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        """out[r] = rank r's `part`."""

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        """out[r] = rank r's parts[this rank]."""

    def all_to_all_rows(self, rows: Tensor, out: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> None:
        """The next num_sent[r] of `rows` go to rank r, and the next num_received[r] of `out` come from it."""


class PeerCollectives(Protocol):
    """`Group`'s collectives as one kernel each, which writes to the other cards' memory. The bits are the same."""

    @property
    def silent_rank(self) -> int | None:
        """The rank that a kernel gave up waiting for. Every call to the GPU has failed since then."""

    def takes(self, part: Tensor, num_parts: int, *, adds: bool) -> bool:
        """Whether it takes a message of so many such parts. Every rank gets the same answer."""

    def all_gather(self, part: Tensor, out: Tensor) -> None: ...

    def all_to_all(self, parts: Tensor, out: Tensor) -> None: ...

    def reduce_scatter(self, parts: Tensor, out: Tensor, *, counts: bool) -> None: ...

    def sum(self, x: Tensor, *, counts: bool) -> None: ...


class Group:
    """Some ranks, as one of them sees them. Without a transport it is that rank alone.

    Collectives take contiguous tensors of the same shape on every rank. A group runs one at a time.
    """

    def __init__(self, rank: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        self.rank = rank
        self.size = size
        self.peers: PeerCollectives | None = None  # Start-up sets it, where it has proved faster than the transport.
        self._transport = transport
        self._buffers: dict[tuple[str, str], list[Tensor]] = {}  # Outgrown ones stay, since recordings point into them.
        self._most_needed: dict[str, dict[str, int]] = {}  # Bytes, by kind of device and by role.

    @property
    def is_alone(self) -> bool:
        return self._transport is None

    @property
    def transport(self) -> Transport:
        assert self._transport is not None
        return self._transport

    def with_peers(self, peers: PeerCollectives) -> "Group":
        """The same ranks, with buffers of their own."""
        group = Group(self.rank, self.size, self._transport)
        group.peers = peers
        return group

    def share(self, total: int, unit: int = 1) -> Share:
        return Share.of(total, self.size, self.rank, unit)

    def gather(self, ops: Ops, part: Tensor, out: Tensor | None = None) -> Tensor:
        """out[r] = rank r's `part`, which may be its own place in `out`.

        Without `out`, the result is valid until the group's next collective.
        """
        assert self._transport is not None
        if out is None:
            out = self._take("gathered", part.dtype, part.device, self.size, *part.shape)
        carrier = self.peers if self.peers and self.peers.takes(part, self.size, adds=False) else self._transport
        ops.run_torch(partial(carrier.all_gather, part, out))
        return out

    def all_to_all(self, ops: Ops, parts: Tensor, out: Tensor | None = None) -> Tensor:
        """out[r] = rank r's parts[this rank]. Without `out`, the result is valid until the group's next collective."""
        assert self._transport is not None
        if out is None:
            out = self._take("gathered", parts.dtype, parts.device, *parts.shape)
        carrier = self.peers if self.peers and self.peers.takes(parts[0], self.size, adds=False) else self._transport
        ops.run_torch(partial(carrier.all_to_all, parts, out))
        return out

    def reduce_scatter(self, ops: Ops, parts: Tensor, out: Tensor, *, counts: bool = True) -> Tensor:
        """out = what `sum` would leave in parts[this rank]. It may overwrite `parts`."""
        if self.peers and self.peers.takes(out, self.size, adds=True):
            ops.run_torch(partial(self.peers.reduce_scatter, parts, out, counts=counts))
            return out
        if not counts:
            ops.run_torch(partial(_clear, parts))
        ops.add_up(self.all_to_all(ops, parts), out)
        return out

    def sum(self, ops: Ops, x: Tensor, *, counts: bool = True) -> Tensor:
        """Replace `x` by the float32 sum, in rank order, of that of every rank that `counts`."""
        if self._transport is None:
            return x
        if self.peers and self.peers.takes(x, 1, adds=True):
            ops.run_torch(partial(self.peers.sum, x, counts=counts))
            return x
        flat = x.view(-1)
        if not counts:
            ops.run_torch(partial(_clear, x))
        num_sliced = 0
        if x.nbytes > _ONE_SHOT_BYTES:
            num_sliced = len(flat) - len(flat) % (_SLICE_UNIT * self.size)
        if num_sliced:  # Each rank adds one slice of all parts, and the slices are gathered.
            slices = flat[:num_sliced].view(self.size, -1)
            total = self.reduce_scatter(ops, slices, self.outgoing(x.dtype, x.device, slices.shape[1]))
            self.gather(ops, total, slices)
        if num_sliced < len(flat):
            rest = flat[num_sliced:]
            ops.add_up(self.gather(ops, rest), rest)
        return x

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

    def release_buffers(self) -> None:
        """No recording may point into them."""
        self._buffers.clear()
        self._most_needed.clear()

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
