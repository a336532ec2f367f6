"""Which DP rank serves a request: the one that holds its prefix, unless that one is overloaded."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.protocol.messages import Request
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.cache.lookup import Prefix

# A step lasts as long as the busiest rank's. So a rank may be ahead of the least busy by only so many requests,
_MAX_LEAD = 4
_HIT_TOKENS_PER_LEAD = 256  # and by one more for each so many prompt tokens that it would save.


@dataclass
class _Load:
    num_requests: int = 0  # Running or waiting.
    prompt_tokens: int = 0
    chosen_at: int = -1
    last_prompt: list[int] | None = None


class Router:
    """A request stays on its rank until it ends. No choice changes a bit of its reply."""

    def __init__(self, ledgers: Sequence[Ledger], num_slots: int, cache_tokens: int) -> None:
        self._ledgers = ledgers
        self._num_slots = num_slots
        self._cache_tokens = cache_tokens
        self._loads = [_Load() for _ in ledgers]
        self._assigned: dict[str, tuple[int, int]] = {}  # Each request's DP rank, and the tokens that it counts for.
        self._clock = itertools.count()

    def assign(self, request: Request) -> int:
        dp_rank = self._choose(request) if request.routed_dp_rank is None else request.routed_dp_rank
        load = self._loads[dp_rank]
        load.num_requests += 1
        load.prompt_tokens += len(request.input_ids)
        load.chosen_at = next(self._clock)
        load.last_prompt = request.input_ids
        self._assigned[request.id] = dp_rank, len(request.input_ids)
        return dp_rank

    def release(self, request_id: str) -> int:
        """Returns the DP rank that had the request."""
        dp_rank, num_tokens = self._assigned.pop(request_id)
        load = self._loads[dp_rank]
        load.num_requests -= 1
        load.prompt_tokens -= num_tokens
        return dp_rank

    def _choose(self, request: Request) -> int:
        """Among equals the ranks take turns, so that their caches fill evenly."""
        loads = self._loads
        all_ranks = range(len(loads))
        prefix = Prefix(request.cache_salt)
        hits = [self._hit_tokens(dp_rank, request, prefix) for dp_rank in all_ranks]
        with_room = [rank for rank in all_ranks if self._has_room(loads[rank], len(request.input_ids) - hits[rank])]
        candidates = with_room or all_ranks
        fewest = min(loads[rank].num_requests for rank in candidates)

        def is_overloaded(rank: int) -> bool:
            return loads[rank].num_requests - fewest >= _MAX_LEAD + hits[rank] // _HIT_TOKENS_PER_LEAD

        def order(rank: int) -> tuple[int, ...]:
            load = loads[rank]
            return is_overloaded(rank), -hits[rank], load.num_requests, load.prompt_tokens, load.chosen_at

        return min(candidates, key=order)

    def _has_room(self, load: _Load, num_new_tokens: int) -> bool:
        return load.num_requests < self._num_slots and load.prompt_tokens + num_new_tokens <= self._cache_tokens

    def _hit_tokens(self, dp_rank: int, request: Request, prefix: Prefix) -> int:
        """On the device or in host memory. The disk serves every rank alike."""
        ledger = self._ledgers[dp_rank]
        tokens = request.input_ids
        if not ledger.shares_prefixes:
            return 0
        if tokens is self._loads[dp_rank].last_prompt:  # Another choice of the same prompt, which will be cached there.
            return len(tokens) - 1
        return ledger.peek(prefix, tokens, len(tokens) - 1).length
