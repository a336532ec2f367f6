"""Sending transfers to the ranks, and knowing when all of them have done their part."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from lockstep.protocol.transfers import Transfer, Transferred
from lockstep.scheduler.cache.prefix import NO_TRANSFER

OnDone = Callable[[set[bytes]], None]  # Takes the keys that every rank found.


class Ranks(Protocol):
    """All the ranks, this one included."""

    @property
    def num_ranks(self) -> int: ...

    def send(self, transfer: Transfer) -> None: ...

    def receive(self, timeout: float | None) -> Transferred | None:
        """Any rank's next answer, or None if there is none within `timeout` seconds."""


@dataclass(slots=True)
class _Pending:
    kind: type[Transfer]
    on_done: OnDone
    sent_at: float
    num_unanswered: int
    found: set[bytes] | None = None


class Courier:
    def __init__(self, ranks: Ranks, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._ranks = ranks
        self._ids = count(NO_TRANSFER + 1)
        self._pending: dict[int, _Pending] = {}  # The oldest come first.

    def new_id(self) -> int:
        return next(self._ids)

    def send(self, transfer: Transfer, on_done: OnDone) -> None:
        self._pending[transfer.id] = _Pending(type(transfer), on_done, self.clock(), self._ranks.num_ranks)
        self._ranks.send(transfer)

    def is_pending(self, transfer_id: int) -> bool:
        return transfer_id in self._pending

    def pending(self, *kinds: type[Transfer]) -> list[int]:
        """The ids of the unfinished transfers of these kinds, oldest first."""
        return [transfer_id for transfer_id, pending in self._pending.items() if pending.kind in kinds]

    def longest_wait(self, *kinds: type[Transfer]) -> float:
        """The age in seconds of the oldest unfinished transfer of these kinds."""
        ids = self.pending(*kinds)
        return self.clock() - self._pending[ids[0]].sent_at if ids else 0.0

    def collect(self, timeout: float | None) -> None:
        """Take the answers that have come, after waiting up to `timeout` seconds for the first."""
        while self._pending and (answer := self._ranks.receive(timeout)):
            timeout = 0
            pending = self._pending[answer.id]
            if answer.found is not None:
                found = set(answer.found)
                pending.found = found if pending.found is None else found & pending.found
            pending.num_unanswered -= 1
            if not pending.num_unanswered:
                del self._pending[answer.id]
                pending.on_done(pending.found or set())
