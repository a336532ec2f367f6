"""The memory that all requests share. A request reserves bytes before it spends them, and frees them when it ends.

A request may reserve only while it leaves a margin for smaller ones, and waits otherwise. So large requests cannot fill
the budget, and small ones pass them. Whether and when a request gets its bytes changes nothing in its reply.
"""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockstep.protocol.errors import OverloadError

TINY_BYTES = 256 << 10  # A request that needs no more than this never waits. The queue bounds how many there are.

_MARGIN_FACTOR = 16  # The margin is this many times the request's size, up to a quarter of the budget.
_BASE_BYTES = 1 << 30
_BYTES_PER_POOL_TOKEN = 128  # A prompt's token reserves about half of this, so prompts can fill the pool twice over.


def default_capacity(pool_tokens: int) -> int:
    return _BASE_BYTES + _BYTES_PER_POOL_TOKEN * pool_tokens


@dataclass(frozen=True)
class _Claim:
    """A reservation that waits."""

    num_bytes: int
    margin_bytes: int
    granted: asyncio.Future[None]


class Account:
    """One request's share of the budget."""

    def __init__(self, budget: "Budget", arrival: int) -> None:
        self.num_bytes = 0
        self.arrival = arrival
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
        self._arrivals = itertools.count()

    @property
    def num_waiting(self) -> int:
        return len(self._claims)

    @contextmanager
    def account(self) -> Iterator[Account]:
        account = Account(self, next(self._arrivals))
        try:
            yield account
        finally:
            self.used_bytes -= account.num_bytes
            if claim := self._claims.pop(account, None):
                claim.granted.cancel()
            self._grant_in_order()

    def reserve(self, account: Account, num_bytes: int) -> asyncio.Future[None]:
        assert account not in self._claims
        # A request that would need more than half of the budget gets half, which leaves no room for a second one.
        total_bytes = min(account.num_bytes + num_bytes, self.capacity_bytes // 2)
        claim = _Claim(
            num_bytes=max(total_bytes - account.num_bytes, 0),
            margin_bytes=min(_MARGIN_FACTOR * total_bytes, self._largest_margin),
            granted=asyncio.get_running_loop().create_future(),
        )
        if total_bytes <= TINY_BYTES or not claim.num_bytes:
            _grant(account, claim)
            return claim.granted
        self._claims[account] = claim
        self._grant_in_order()
        if account in self._claims and not self._can_all_be_granted():
            del self._claims[account]
            raise OverloadError(
                f"large requests have filled the front end's memory of {self.capacity_bytes} bytes "
                "(--frontend-memory-gb); send this one again later"
            )
        return claim.granted

    @property
    def _largest_margin(self) -> int:
        return self.capacity_bytes // 4

    def _grant_in_order(self) -> None:
        """The oldest request goes first. The largest ones never pass each other, or one might wait for ever."""
        large_one_waits = False
        for account in sorted(self._claims, key=lambda account: account.arrival):
            claim = self._claims[account]
            is_large = claim.margin_bytes == self._largest_margin
            fits = self.used_bytes + claim.num_bytes + claim.margin_bytes <= self.capacity_bytes
            if fits and not (is_large and large_one_waits):
                _grant(account, self._claims.pop(account))
            elif is_large:
                large_one_waits = True

    def _can_all_be_granted(self) -> bool:
        """Whether each claim fits once the requests that are not waiting have ended. If not, they might deadlock."""
        held_bytes = sum(account.num_bytes for account in self._claims)
        needed_bytes = max(claim.num_bytes + claim.margin_bytes for claim in self._claims.values())
        return held_bytes + needed_bytes <= self.capacity_bytes


def _grant(account: Account, claim: _Claim) -> None:
    if not claim.granted.cancelled():  # Or its request is about to end.
        account.overdraw(claim.num_bytes)
        claim.granted.set_result(None)
