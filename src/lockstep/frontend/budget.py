"""The memory that all requests share. A request reserves bytes before it spends them, and frees them when it ends.

A request may reserve only while it leaves a margin for smaller ones, and waits otherwise. So large requests cannot fill
the budget, and small ones pass them. Whether and when a request gets its bytes changes nothing in its reply.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockstep.protocol.errors import OverloadError

TINY_BYTES = 256 << 10  # A request that needs no more than this never waits. The queue bounds how many there are.

_MARGIN_FACTOR = 16  # The margin is this many times the request's size, up to a quarter of the budget.
_BASE_BYTES = 1 << 30
_BYTES_PER_POOL_TOKEN = 128  # A prompt's token reserves about half of this, so prompts can fill the pool twice over.


def capacity_bytes(frontend_memory_gb: float | None, pool_tokens: int) -> int:
    if frontend_memory_gb is not None:
        return int(frontend_memory_gb * 2**30)
    return _BASE_BYTES + _BYTES_PER_POOL_TOKEN * pool_tokens


@dataclass(frozen=True)
class _Claim:
    """A reservation that waits."""

    num_bytes: int
    margin_bytes: int
    granted: asyncio.Future[None]


class Account:
    """One request's share of the budget."""

    def __init__(self, budget: "Budget") -> None:
        self.num_bytes = 0
        self._budget = budget

    def reserve(self, num_bytes: int) -> asyncio.Future[None]:
        """Ask for more bytes, one reservation at a time. The future is done once they are granted.

        Raises `OverloadError` at once if the request cannot wait for them.
        """
        return self._budget.reserve(self, num_bytes)

    def overdraw(self, num_bytes: int) -> None:
        """Count bytes that cannot wait, such as those of a reply that is running. Other requests wait instead."""
        self.num_bytes += num_bytes
        self._budget.used_bytes += num_bytes


class Budget:
    """Belongs to one event loop."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._claims: dict[Account, _Claim] = {}

    @property
    def num_waiting(self) -> int:
        return len(self._claims)

    @contextmanager
    def account(self) -> Iterator[Account]:
        account = Account(self)
        try:
            yield account
        finally:
            self.used_bytes -= account.num_bytes
            if claim := self._claims.pop(account, None):
                claim.granted.cancel()
            self._grant_what_fits()

    def reserve(self, account: Account, num_bytes: int) -> asyncio.Future[None]:
        assert account not in self._claims
        # A request that would need more than half of the budget gets half, which leaves no room for a second one.
        total_bytes = min(account.num_bytes + num_bytes, self.capacity_bytes // 2)
        claim = _Claim(
            num_bytes=max(total_bytes - account.num_bytes, 0),
            margin_bytes=min(_MARGIN_FACTOR * total_bytes, self.capacity_bytes // 4),
            granted=asyncio.get_running_loop().create_future(),
        )
        if total_bytes <= TINY_BYTES or not claim.num_bytes or self._fits(claim, self.used_bytes):
            _grant(account, claim)
            return claim.granted
        # Requests that wait free nothing. If the newest claim always fits beside them, they cannot deadlock.
        stuck_bytes = account.num_bytes + sum(waiting.num_bytes for waiting in self._claims)
        if not self._fits(claim, stuck_bytes):
            raise OverloadError(
                f"large requests have filled the front end's memory of {self.capacity_bytes} bytes "
                "(--frontend-memory-gb); send this one again later"
            )
        self._claims[account] = claim
        return claim.granted

    def _fits(self, claim: _Claim, used_bytes: int) -> bool:
        return used_bytes + claim.num_bytes + claim.margin_bytes <= self.capacity_bytes

    def _grant_what_fits(self) -> None:
        for account, claim in list(self._claims.items()):  # The oldest first.
            if self._fits(claim, self.used_bytes):
                _grant(account, self._claims.pop(account))


def _grant(account: Account, claim: _Claim) -> None:
    if not claim.granted.cancelled():  # Or its request is about to end.
        account.overdraw(claim.num_bytes)
        claim.granted.set_result(None)
