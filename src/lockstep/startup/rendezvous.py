"""How a rank finds the others, and its place among them."""

from dataclasses import dataclass
from typing import Protocol

import torch

from lockstep.parallel.layout import Layout
from lockstep.parallel.transport import Connector, Store
from lockstep.protocol.settings import Settings


class Join(Protocol):
    """How a rank gets its place in the layout."""

    @property
    def rank(self) -> int: ...

    @property
    def is_real(self) -> bool:
        """Whether the other ranks exist. If they are only stood in for, the shard's output means nothing."""

    def layout(self, settings: Settings, device: torch.device) -> Layout: ...


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others."""

    rank: int
    store: Store
    host: str
    is_real = True

    def layout(self, settings: Settings, device: torch.device) -> Layout:
        connect = Connector(self.store, settings.dist_backend, self.rank, device, self.host, settings.nnodes == 1)
        return Layout.of(settings, self.rank, connect)
