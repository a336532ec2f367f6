"""How a layer declares its cache, and how those declarations are grouped into pools of pages.

A stream is written by position and never updated in place, so rolling back is lowering a length.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lockstep.protocol.errors import SettingsError

DEFAULT_PAGE_TOKENS = 16
_WINDOW_PAGE_TOKENS = 8  # Windows are short and their entries wide, so their pages are small.


@dataclass(frozen=True)
class Retention:
    """How far back a stream is read: `back` positions before the length, rounded down to a multiple of `align`."""

    back: int
    align: int = 1

    def first_needed(self, length: int) -> int:
        """The first position that any row from `length` on reads."""
        return max(0, length // self.align * self.align - self.back)


@dataclass(frozen=True, eq=False)
class Stream:
    width: int
    stride: int = 1  # Positions per entry.
    retention: Retention | None = None  # None keeps everything.
    float32: bool = False  # Kept in float32 whatever the model's dtype.
    fp8_channels: int = 0  # The leading channels that an FP8 cache rounds.
    lookahead: int = 0  # The entry at position i depends on the tokens up to i + lookahead.


@dataclass(frozen=True)
class Pool:
    """The streams of one retention. They share page numbers and a page table."""

    streams: tuple[Stream, ...]
    retention: Retention | None
    page_tokens: int

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_tokens)

    def first_page(self, length: int) -> int:
        """The index of the first page that is still read from `length` on."""
        return self.retention.first_needed(length) // self.page_tokens if self.retention else 0


def group_streams(streams: Iterable[Stream], page_tokens: int | None) -> tuple[Pool, ...]:
    """One pool per retention. The first keeps everything, and its page is the prefix cache's unit."""
    groups: dict[Retention | None, list[Stream]] = {None: []}
    for stream in streams:
        groups.setdefault(stream.retention, []).append(stream)
    unit = math.lcm(*(stream.stride for stream in groups[None]))
    page_tokens = page_tokens or math.lcm(unit, DEFAULT_PAGE_TOKENS)
    if page_tokens % unit:
        raise SettingsError(f"--page-size must be a multiple of {unit} for this model, not {page_tokens}")
    window_page_tokens = math.gcd(page_tokens, _WINDOW_PAGE_TOKENS)
    return tuple(
        Pool(tuple(members), retention, window_page_tokens if retention else page_tokens)
        for retention, members in groups.items()
    )
