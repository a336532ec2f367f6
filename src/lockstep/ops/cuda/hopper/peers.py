"""Collectives that write straight to the other cards' memory. peers.cuh describes the protocol."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.ops.cuda.hopper import compiler, driver
from lockstep.ops.cuda.launch import ceil_div

MAX_RANKS = 8

_VECTOR_BYTES = 16
_WARPS = 2
_NO_RANK = -1
_LONE_WAIT_SECONDS = 60
# A one-shot sum sends all of its input to every peer. Beyond so many bytes, that takes longer than a second round.
_ONE_SHOT_TRAFFIC_BYTES = 768 << 10
_MAX_MESSAGE_BYTES = 1 << 34  # The kernel counts vectors in an int.


class Channels(NamedTuple):
    """Channels whose lanes each send `width` vectors in a round."""

    width: int
    num_channels: int

    @property
    def sender_bytes(self) -> int:
        """Two of peers.cuh's slots for each."""
        return self.num_channels * 2 * 32 * (self.width * _VECTOR_BYTES + 8)

    @property
    def round_bytes(self) -> int:
        """What they carry to each rank in one round."""
        return self.num_channels * 32 * self.width * _VECTOR_BYTES


class MailboxLayout(NamedTuple):
    """A rank's mailbox: the narrow channels' slots for each sender, and then the wide ones'."""

    num_ranks: int
    narrow: Channels  # Spread a small message over many warps.
    wide: Channels  # Spend less of the link on seals.

    @classmethod
    def of(cls, num_ranks: int) -> "MailboxLayout":
        """The wide channels are few enough for the card to hold all their warps, and for L2 to hold their slots."""
        return cls(num_ranks, Channels(1, 512), Channels(4, 512 if num_ranks > 4 else 1024))

    @property
    def num_bytes(self) -> int:
        return self.num_ranks * (self.narrow.sender_bytes + self.wide.sender_bytes)

    def offset(self, channels: Channels, sender: int) -> int:
        start = 0 if channels == self.narrow else self.num_ranks * self.narrow.sender_bytes
        return start + sender * channels.sender_bytes


class _Collective(NamedTuple):
    """As in collective.cu."""

    scatters: bool = False
    adds: bool = False
    shares: bool = False


_ALL_GATHER = _Collective()
_ALL_TO_ALL = _Collective(scatters=True)
_ONE_SHOT_SUM = _Collective(adds=True)
_REDUCE_SCATTER = _Collective(scatters=True, adds=True)
_TWO_SHOT_SUM = _Collective(scatters=True, adds=True, shares=True)


class Peers:
    """One rank's end of a group's mailboxes. Its collectives are those of `parallel.group.Group`."""

    def __init__(self, layout: MailboxLayout, rank: int, addresses: Sequence[int], device: torch.device) -> None:
        """`addresses` are those of each rank's zeroed mailbox. With only its own, a rank answers itself."""
        self.layout = layout
        self.max_bytes = _MAX_MESSAGE_BYTES
        # Gets the bytes that each collective brings from the other ranks, as it is launched or recorded.
        self.note_message: Callable[[int], None] | None = None
        self.is_alone = len(addresses) == 1
        self._own_mailbox: Tensor | None = None
        self._silent_rank = torch.full((1,), _NO_RANK, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._rounds = {
            channels: torch.zeros(channels.num_channels, dtype=torch.int32, device=device)
            for channels in (layout.narrow, layout.wide)
        }

        def describe(channels: Channels) -> Tensor:
            """peers.cuh's `Mailboxes`."""
            inboxes = [addresses[rank] + layout.offset(channels, sender) for sender in range(layout.num_ranks)]
            outboxes = inboxes if self.is_alone else [start + layout.offset(channels, rank) for start in addresses]
            unused = [0] * (MAX_RANKS - layout.num_ranks)
            rest = self._rounds[channels].data_ptr(), self._silent_rank.data_ptr(), rank, 0, 0
            return torch.tensor([*outboxes, *unused, *inboxes, *unused, *rest], dtype=torch.int64, device=device)

        self.narrow = describe(layout.narrow)
        self.wide = describe(layout.wide)

    @classmethod
    def alone(cls, num_ranks: int, device: torch.device, note_message: Callable[[int], None]) -> "Peers":
        """For timing one rank."""
        layout = MailboxLayout.of(num_ranks)
        mailbox = torch.zeros(layout.num_bytes, dtype=torch.uint8, device=device)
        peers = cls(layout, 0, [mailbox.data_ptr()], device)
        peers._own_mailbox = mailbox
        peers.note_message = note_message
        peers.limit_waits(_LONE_WAIT_SECONDS)
        peers.load_kernels()
        return peers

    def limit_waits(self, seconds: float, *, is_trial: bool = False) -> None:
        """A kernel that has waited so long notes `silent_rank` and, outside a trial, fails all later GPU calls."""
        for mailboxes in (self.narrow, self.wide):
            mailboxes[-2:] = torch.tensor([int(seconds * 1e9), is_trial])

    @property
    def silent_rank(self) -> int | None:
        """The rank that a kernel gave up waiting for."""
        rank = int(self._silent_rank)
        return None if rank == _NO_RANK else rank

    def load_kernels(self) -> None:
        """Compile and load every variant, so that no rank waits while another does."""
        collectives = _ALL_GATHER, _ALL_TO_ALL, _ONE_SHOT_SUM, _REDUCE_SCATTER, _TWO_SHOT_SUM
        variants = [self._constants(*choice) for choice in product(collectives, self._rounds)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(compiler.cubin, [compiler.Variant("collective", tuple(each.items())) for each in variants]))
        for constants in variants:
            driver.launch("collective", 1, 32 * _WARPS, 0, (None, None, None, 0, 0, 0, 0, 0), **constants)

    def takes(self, part: Tensor, num_parts: int, *, adds: bool) -> bool:
        if adds and part.dtype not in (torch.bfloat16, torch.float32):
            return False
        is_aligned = (part.nbytes | int(part.storage_offset()) * part.itemsize) % _VECTOR_BYTES == 0
        return is_aligned and 0 < num_parts * part.nbytes <= self.max_bytes

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        self._launch(_ALL_GATHER, part, out, part.nbytes)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self._launch(_ALL_TO_ALL, parts, out, parts.nbytes // self.layout.num_ranks)

    def reduce_scatter(self, parts: Tensor, out: Tensor, *, counts: bool) -> None:
        self._launch(_REDUCE_SCATTER, parts, out, out.nbytes, counts)

    def sum(self, x: Tensor, *, counts: bool) -> None:
        num_ranks = self.layout.num_ranks
        if self._takes_one_shot(x):
            self._launch(_ONE_SHOT_SUM, x, x, x.nbytes, counts)
        else:
            line_bytes = 8 * _VECTOR_BYTES
            self._launch(_TWO_SHOT_SUM, x, x, ceil_div(x.nbytes, num_ranks * line_bytes) * line_bytes, counts)

    def lend_channels(self, term: Tensor, num_channels: int) -> Tensor | None:
        """The narrow mailboxes, for another kernel to sum `term` in one round. None if `term` is too large for that."""
        if num_channels > self.layout.narrow.num_channels or not self._takes_one_shot(term):
            return None
        if self.note_message:
            self.note_message(term.nbytes * (self.layout.num_ranks - 1))
        return self.narrow

    def _takes_one_shot(self, x: Tensor) -> bool:
        num_ranks = self.layout.num_ranks
        return num_ranks == 2 or x.nbytes * (num_ranks - 1) <= _ONE_SHOT_TRAFFIC_BYTES

    def _launch(self, collective: _Collective, x: Tensor, out: Tensor, part_bytes: int, counts: bool = True) -> None:
        assert x.is_contiguous() and out.is_contiguous()
        if self.note_message:
            self.note_message(part_bytes * (self.layout.num_ranks - 1) * (2 if collective.shares else 1))
        is_small = part_bytes <= self.layout.narrow.round_bytes
        channels = self.layout.narrow if is_small else self.layout.wide
        part_size = part_bytes // _VECTOR_BYTES
        whole_size = max(x.nbytes, out.nbytes) // _VECTOR_BYTES
        num_warps = min(ceil_div(part_size, 32 * channels.width), channels.num_channels)
        shuffles = collective == _ALL_GATHER and x.is_floating_point() and x.shape[-1] * x.itemsize % 128 == 0
        driver.launch(
            "collective", ceil_div(num_warps, _WARPS), 32 * _WARPS, 0,
            (self.narrow if is_small else self.wide, x, out, part_size, whole_size, x.dtype == torch.float32, counts,
             shuffles),
            **self._constants(collective, channels),
        )  # fmt: skip

    def _constants(self, collective: _Collective, channels: Channels) -> dict[str, int]:
        return {
            "RANKS": self.layout.num_ranks,
            "VECTORS": channels.width,
            "WARPS": _WARPS,
            "SCATTERS": collective.scatters,
            "ADDS": collective.adds,
            "SHARES": collective.shares,
            "ALONE": self.is_alone,
        }
