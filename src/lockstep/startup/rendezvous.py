"""How a rank finds the others, and its place among them."""

from dataclasses import dataclass, field
from typing import Protocol

import torch

from lockstep.parallel.group import Transport
from lockstep.parallel.layout import Layout
from lockstep.parallel.transport import Connector, Store
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings
from lockstep.startup.peer_memory import connect_peers
from lockstep.system.progress import CollectiveTally

_CHECKED_NUM_WORDS = (4, 1 << 18)  # For each peer. NCCL sends small and large messages by different protocols.


class Join(Protocol):
    """How a rank gets its place in the layout."""

    @property
    def rank(self) -> int: ...

    def layout(self, settings: Settings, device: torch.device) -> Layout: ...


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others."""

    rank: int
    store: Store
    host: str
    collectives: CollectiveTally = field(default_factory=CollectiveTally)

    def layout(self, settings: Settings, device: torch.device) -> Layout:
        """Joins this rank's groups and tries each, so that a broken link shows before any weight is downloaded."""
        one_node = settings.nnodes == 1
        connector = Connector(
            self.store, settings.dist_backend, self.rank, device, self.host, one_node, self.collectives
        )

        def connect(name: str, members: list[int]) -> Transport:
            transport = connector(name, members)
            check_collectives(transport, self.rank, members, device)
            return transport

        with self.collectives.connecting():
            layout = Layout.of(settings, self.rank, connect)
        connect_peers(layout, settings, device, self.collectives)
        return layout


def check_collectives(transport: Transport, rank: int, members: list[int], device: torch.device) -> None:
    """Every member calls this at once."""
    index = members.index(rank)
    size = len(members)
    for num_words in _CHECKED_NUM_WORDS:
        # Member i sends words[j] + offsets[i] to member j, so that every word of every message is different.
        words = torch.arange(size * num_words, dtype=torch.int32).view(size, num_words)
        offsets = torch.arange(size, dtype=torch.int32)[:, None] * words.numel()
        sent = (words + offsets[index]).to(device)
        received = torch.empty_like(sent)

        transport.all_gather(sent[0], received)
        _compare("all-gather", received.cpu(), words[0] + offsets, rank, members)
        transport.all_to_all(sent, received)
        _compare("all-to-all", received.cpu(), words[index] + offsets, rank, members)


def _compare(collective: str, received: torch.Tensor, expected: torch.Tensor, rank: int, members: list[int]) -> None:
    for sender, actual, wanted in zip(members, received, expected, strict=True):
        if not torch.equal(actual, wanted):
            raise EngineError(
                f"in an {collective}, rank {rank} received wrong data from rank {sender}. On PCIe cards the usual "
                "remedy is NCCL_P2P_DISABLE=1"
            )
