"""How a layer declares its cache, and how those declarations are grouped into pools of pages.

A *stream* is one array that a layer caches for each sequence, such as its keys. It is written by position and never
updated in place, so rejected drafts are undone by lowering the sequence's length.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lockstep.protocol.errors import SettingsError

DEFAULT_PAGE_TOKENS = 16


@dataclass(frozen=True)
class Retention:
    """The window of a stream that is still read.

    It starts `back` positions before the sequence's length, once that length is rounded down to a multiple of `align`.
    """

    back: int
    align: int = 1
    # The rows of a step get one another's values without the cache, so only what a later step reads must be stored.
    only_later_steps: bool = False

    def first_needed(self, length: int) -> int:
        """The first position that any row from `length` on reads."""
        start = length - length % self.align - self.back
        return start if start > 0 else 0


@dataclass(frozen=True)
class Fp4Rounding:
    """How an FP4 cache rounds all of an entry's channels."""

    group: int  # Channels that share a scale.
    fp8_scales: bool  # Otherwise they are powers of two.


@dataclass(frozen=True, eq=False)
class Stream:
    width: int  # Channels per entry.
    stride: int = 1  # Positions per entry.
    retention: Retention | None = None  # None keeps everything.
    float32: bool = False  # Kept in float32 whatever the model's dtype.
    fp8_channels: int = 0  # The leading channels that an FP8 cache rounds.
    fp8_group: int = 64  # So many of them share a scale.
    fp4: Fp4Rounding | None = None  # Without it, an FP4 cache rounds this stream as an FP8 cache does.
    index_keys: bool = False  # An indexer's keys, which have a rounding of their own.
    replicated: bool = False  # Every rank holds the same bytes.
    lookahead: int = 0  # The entry at position i depends on the tokens up to i + lookahead.
    # Above 0 for the window of a *late layer*, which a prompt's rows may skip. The window is exact at a length if so
    # many rows before it, its *tail*, have run the late layers.
    tail_tokens: int = 0


@dataclass(frozen=True)
class Pool:
    """Streams that keep the same positions. They share their pages and a page table."""

    streams: tuple[Stream, ...]
    retention: Retention | None
    page_tokens: int

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)

    def first_page(self, length: int) -> int:
        """The index of the first page that is still read from `length` on."""
        if self.retention is None:
            return 0
        return self.retention.first_needed(length) // self.page_tokens


def group_streams(streams: Iterable[Stream], page_tokens: int | None) -> tuple[Pool, ...]:
    """The first pool keeps every position, and the prefix cache shares whole pages of it. The others keep windows.

    Windows that differ only in how far back they are read share a pool, which keeps the longest.
    """
    groups: dict[Retention | None, list[Stream]] = {None: []}
    for stream in streams:
        kind = replace(stream.retention, back=0) if stream.retention else None
        groups.setdefault(kind, []).append(stream)
    unit = math.lcm(*(stream.stride for stream in groups[None]))  # A page holds whole entries of every stream.
    page_tokens = page_tokens or math.lcm(unit, DEFAULT_PAGE_TOKENS)
    if page_tokens % unit:
        raise SettingsError(f"--page-size must be a multiple of {unit} for this model, not {page_tokens}")
    return tuple(Pool(tuple(members), _longest_retention(members), page_tokens) for members in groups.values())


def tail_tokens(pools: Iterable[Pool]) -> int:
    """How many rows must run the late layers before every window is exact. 0 if no row may skip a layer."""
    return max((stream.tail_tokens for pool in pools for stream in pool.streams), default=0)


def _longest_retention(streams: Iterable[Stream]) -> Retention | None:
    retentions = [stream.retention for stream in streams if stream.retention]
    return max(retentions, key=lambda retention: retention.back, default=None)
