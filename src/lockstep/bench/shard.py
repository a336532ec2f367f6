"""One rank of a parallel layout by itself, to measure its share of a step on one device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lockstep.parallel.exchange import Exchange
from lockstep.parallel.layout import Layout
from lockstep.protocol.settings import Settings
from lockstep.startup.peer_memory import allows_peer_memory, has_peer_kernels


class Echo:
    """Stands in for the other ranks by answering with this one's data, so the output is meaningless.

    Collectives then cost only their work on this device. Where a server would use peer memory, its kernels run, and
    write to this rank's own mailbox. Messages are counted when they run outside a recording.

    Under DP attention, the rows that it sends to another rank come back as that rank's rows for its own experts.
    """

    rank = 0

    def __init__(self) -> None:
        self.num_messages = self.num_bytes = 0
        self._scattered_address = 0  # Of the latest all-to-all's input.
        self._exchange: Exchange | None = None

    def layout(self, settings: Settings, device: torch.device) -> Layout:
        layout = Layout.of(settings, 0, lambda name, members: self)
        self._exchange = layout.exchange
        if allows_peer_memory(settings) and has_peer_kernels():
            from lockstep.ops.cuda.hopper.peers import MAX_RANKS, Peers  # Needs Triton.

            for group in layout.groups:
                if 1 < group.size <= MAX_RANKS:
                    group.peers = Peers.alone(group.size, device, self._count)
        return layout

    @contextmanager
    def counting(self) -> Iterator[None]:
        """From zero. Rows reach their experts through this transport meanwhile, since only it learns their number."""
        self.num_messages = self.num_bytes = 0
        exchange = self._exchange
        if exchange is None:
            yield
            return
        peer_link = exchange.peer_link
        exchange.peer_link = None
        try:
            yield
        finally:
            exchange.peer_link = peer_link

    def all_gather(self, part: Tensor, out: Tensor) -> None:
        """Rows stay apart and distinct, as with real peers.

        Mixed rows would spread the NaNs of padding, and repeated ones would choose the same experts.
        """
        self._count(out.nbytes - part.nbytes)
        if part.dim() == 1 and out.data_ptr() == self._scattered_address:  # A sum by slices keeps its own terms.
            out[0].copy_(part)
        elif part.dim() > 1 and part.is_floating_point():
            for rank, place in enumerate(out.view(-1, *part.shape)):
                place.copy_(part.roll(rank, dims=-1))
        else:
            is_in_place = part.data_ptr() == out.data_ptr()
            out.copy_(part.clone() if is_in_place else part)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self._count(out.nbytes - out[0].nbytes)
        self._scattered_address = parts.data_ptr()
        out.copy_(parts)

    def all_to_all_rows(self, rows: Tensor, out: Tensor, num_sent: Sequence[int], num_received: Sequence[int]) -> None:
        """Each other rank sends back as many rows as it was sent."""
        self._count(out[num_received[0] :].nbytes)
        out.copy_(rows)

    def _count(self, num_bytes: int) -> None:
        self.num_messages += 1
        self.num_bytes += num_bytes
