"""How many pages a cache has, and how many of them windows can take."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.protocol.streams import Pool

MAX_STEPS_IN_FLIGHT = 2
_SAVED_WINDOWS_PER_SLOT = 2  # Places in the prefix tree from which a sequence can resume.
_RESUME_POINT_BYTES = 4 << 30  # Beyond that, the windows of past requests share the pages of tokens.


@dataclass(frozen=True, kw_only=True)
class CacheSizes:
    num_pages: int  # In all. Tokens and windows take them as needed.
    num_token_pages: int  # The most that may hold tokens. The rest are enough for any one request's windows.
    request_window_pages: int  # The most that one request's windows take.
    overshoot_tokens: int  # How far past a sequence's committed length a decoding step's rows may reach.


def saved_window_pages(pools: Sequence[Pool]) -> int:
    """What the prefix tree keeps so that a sequence can resume at the end of a page."""
    return sum(pool.pages_for(pool.retention.back) for pool in pools if pool.retention)


def window_indices(pools: Sequence[Pool], length: int) -> list[range]:
    """For each windowed pool, the indices of the pages that a sequence needs to resume at `length`."""
    return [range(pool.first_page(length), pool.pages_for(length)) for pool in pools[1:]]


def decoding_window_pages(pools: Sequence[Pool], overshoot_tokens: int) -> int:
    """The most that the windows of a decoding sequence take."""
    return sum(_window_pages(pool, overshoot_tokens) for pool in pools[1:])


def slot_window_pages(pools: Sequence[Pool], overshoot_tokens: int) -> int:
    """Enough for the windows of a decoding sequence, and for those that it leaves in the prefix tree."""
    return decoding_window_pages(pools, overshoot_tokens) + _SAVED_WINDOWS_PER_SLOT * saved_window_pages(pools)


def resume_point_pages(pools: Sequence[Pool], num_token_pages: int, page_bytes: int) -> int:
    """For a cache whose tokens are limited: enough to resume at the end of every page, within a bound."""
    return min(num_token_pages * saved_window_pages(pools), _RESUME_POINT_BYTES // max(page_bytes, 1))


def request_window_pages(pools: Sequence[Pool], chunk_tokens: int, overshoot_tokens: int) -> int:
    """The most that the windows of one sequence take, which is while two of its prompt chunks are in flight."""
    num_rows = MAX_STEPS_IN_FLIGHT * chunk_tokens + overshoot_tokens
    num_boundaries = num_rows // pools[0].page_tokens + 1
    total = 0
    for pool in pools[1:]:
        assert pool.retention is not None
        num_pages = _window_pages(pool, num_rows)
        if pool.retention.only_later_steps:
            # A window at the committed length and after each step, and one at each boundary of a page of tokens.
            at_ends = (1 + MAX_STEPS_IN_FLIGHT) * _window_pages(pool, overshoot_tokens)
            num_pages = min(num_pages, at_ends + num_boundaries * (pool.pages_for(pool.retention.back) + 1))
        total += num_pages
    return total


def _window_pages(pool: Pool, num_rows: int) -> int:
    """For a window and the rows after it, wherever in a page they start."""
    assert pool.retention is not None
    return pool.pages_for(pool.retention.back + pool.retention.align - 1 + num_rows) + 1
