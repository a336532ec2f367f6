"""Computing a shared prefix once: a sequence stands aside while a running one computes pages that it needs too."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.queue import WaitingQueue
from lockstep.scheduler.sequence import Sequence, SlotState

_COMPARED_TOKENS = 1024  # At a time.
_STALLED_STEPS = 2  # A prefill that has had no rows for longer is not waited for by other client requests.


@dataclass(frozen=True, eq=False)
class _Fork:
    """The end of the last page that `followers` share with `leader`."""

    leader: Sequence
    state: SlotState
    num_pages: int
    followers: dict[Sequence, None]


class Forks:
    """Its sequences are out of the queue, and return to the front of their groups."""

    def __init__(self, ledger: Ledger, queue: WaitingQueue) -> None:
        self._ledger = ledger
        self._queue = queue
        self._forks: list[_Fork] = []
        self._fork_of: dict[Sequence, _Fork] = {}

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._fork_of

    def remove(self, sequence: Sequence) -> None:
        del self._fork_of.pop(sequence).followers[sequence]

    def set_aside(self, sequence: Sequence, num_cached: int, leaders: Iterable[Sequence], now: int) -> bool:
        """Let the first sequence of a group wait, if one of `leaders` is about to add to its `num_cached` tokens.

        The other choices of its prompt wait with it.
        """
        fork = self._find_fork(sequence, num_cached, leaders, now)
        if fork is None:
            return False
        self._ledger.keep_resume_point(fork.state.page_table, fork.num_pages * self._ledger.page_tokens)
        self._forks.append(fork)
        prompt = sequence.request.input_ids
        for follower in list(takewhile(lambda other: other.request.input_ids is prompt, sequence.group.waiting)):
            self._queue.remove(follower)
            fork.followers[follower] = None
            self._fork_of[follower] = fork
        return True

    def release(self, now: int) -> None:
        """Put back those whose pages are in the cache, or will not be soon."""
        kept = []
        for fork in self._forks:
            if fork.followers and _is_worth_waiting(fork, next(iter(fork.followers)), now):
                kept.append(fork)
                continue
            for follower in reversed(fork.followers):
                del self._fork_of[follower]
                self._queue.add(follower, to_front=True)
        self._forks = kept

    def _find_fork(self, sequence: Sequence, num_cached: int, leaders: Iterable[Sequence], now: int) -> _Fork | None:
        ledger = self._ledger
        request = sequence.request
        prompt = request.input_ids
        limit = sequence.max_cached
        if not ledger.shares_prefixes or min(limit, len(prompt)) < num_cached + ledger.page_tokens:
            return None
        next_page = slice(num_cached, num_cached + ledger.page_tokens)
        next_tokens = prompt[next_page]
        best = None
        num_pages_to_beat = num_cached // ledger.page_tokens
        for leader in leaders:
            other = leader.request
            if other.input_ids[next_page] != next_tokens or other.cache_salt != request.cache_salt:
                continue
            assert leader.state is not None
            shared = prompt[: _num_common(prompt, other.input_ids)]
            fork = _Fork(leader, leader.state, ledger.num_complete(shared, limit), {})
            if fork.num_pages > num_pages_to_beat and _is_worth_waiting(fork, sequence, now):
                best = fork
                num_pages_to_beat = fork.num_pages
        return best


def _is_worth_waiting(fork: _Fork, follower: Sequence, now: int) -> bool:
    leader = fork.leader
    if leader.state is not fork.state or len(fork.state.page_table.path) >= fork.num_pages:
        return False
    if leader.group is follower.group:
        return True
    return leader.group.priority >= follower.group.priority and now - fork.state.served_at <= _STALLED_STEPS


def _num_common(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    length = min(len(first), len(second))
    if first is second:
        return length
    for start in range(0, length, _COMPARED_TOKENS):
        stop = min(start + _COMPARED_TOKENS, length)
        if first[start:stop] != second[start:stop]:
            return next(index for index in range(start, stop) if first[index] != second[index])
    return length
