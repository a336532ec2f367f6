"""The storage and the page tables of every stream."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.transfer import upload
from lockstep.ops.types import FP8_CACHE_GROUP, Paged
from lockstep.protocol.streams import Pool, Stream, group_streams

_PART_ALIGNMENT_BYTES = 64  # Within a page that all pools share.
_TABLE_ALIGNMENT = 16  # In entries.


@dataclass(frozen=True)
class CacheFormat:
    dtype: torch.dtype
    fp8: bool = False

    def parts(self, stream: Stream) -> dict[str, tuple[int, torch.dtype]]:
        """The width and type of each tensor of a stream's `Paged`."""
        coded = stream.fp8_channels if self.fp8 else 0
        parts = {"data": (stream.width - coded, torch.float32 if stream.float32 else self.dtype)}
        if coded:
            parts |= {"codes": (coded, torch.float8_e4m3fn), "scales": (-(-coded // FP8_CACHE_GROUP), torch.uint8)}
        return parts

    def page_bytes(self, pool: Pool, alignment: int = 1) -> int:
        return sum(
            round_up(pool.page_tokens // stream.stride * width * dtype.itemsize, alignment)
            for stream in pool.streams
            for width, dtype in self.parts(stream).values()
        )


@dataclass(frozen=True)
class CacheLayout:
    """A model's pools, all with pages of one size, so that any page can serve any of them."""

    format: CacheFormat
    pools: tuple[Pool, ...]
    page_bytes: int

    @classmethod
    def of(
        cls,
        streams: Iterable[Stream],
        cache_format: CacheFormat,
        page_tokens: int | None = None,
        least_of_ranks: Callable[[int], int] = int,
    ) -> "CacheLayout":
        """The pool that keeps everything sets the size. A window's page holds as many positions as fit in that."""
        tokens, *windows = group_streams(streams, page_tokens)
        if not windows:
            return cls(cache_format, (tokens,), cache_format.page_bytes(tokens))

        def size(pool: Pool) -> int:
            return cache_format.page_bytes(pool, _PART_ALIGNMENT_BYTES)

        # A window's pages end where a page of tokens does, so that sequences can share them.
        divisors = [count for count in range(1, tokens.page_tokens + 1) if tokens.page_tokens % count == 0]
        pools = [tokens]
        for window in windows:
            fitting = [count for count in divisors if size(replace(window, page_tokens=count)) <= size(tokens)]
            pools.append(replace(window, page_tokens=least_of_ranks(max(fitting, default=1))))
        return cls(cache_format, tuple(pools), max(map(size, pools)))

    def table_widths(self, max_positions: int) -> list[int]:
        """The entries that a slot has in each pool's page table."""
        return [round_up(pool.pages_for(max_positions), _TABLE_ALIGNMENT) for pool in self.pools]


class Caches:
    def __init__(
        self, layout: CacheLayout, num_pages: int, num_slots: int, max_positions: int, device: torch.device
    ) -> None:
        # One allocation, so that a step's changes to all the tables are one scatter.
        self._widths = layout.table_widths(max_positions)
        self._starts = [num_slots * sum(self._widths[:index]) for index in range(len(layout.pools))]
        self._tables = torch.zeros(num_slots * sum(self._widths), dtype=torch.int32, device=device)
        # Without windows, each stream has its pages side by side, which takes the fewest address translations.
        has_windows = len(layout.pools) > 1
        shared = torch.empty((num_pages, layout.page_bytes), dtype=torch.uint8, device=device) if has_windows else None
        self.streams: dict[Stream, Paged] = {}
        for pool, start, width in zip(layout.pools, self._starts, self._widths, strict=True):
            table = self._tables[start : start + num_slots * width].view(num_slots, width)
            offset_bytes = 0
            for stream in pool.streams:
                entries = pool.page_tokens // stream.stride
                tensors: dict[str, Tensor] = {}
                for name, (channels, dtype) in layout.format.parts(stream).items():
                    if shared is None:
                        tensors[name] = torch.empty((num_pages, entries, channels), dtype=dtype, device=device)
                        continue
                    part = shared[:, offset_bytes : offset_bytes + entries * channels * dtype.itemsize]
                    tensors[name] = part.view(dtype).view(num_pages, entries, channels)
                    offset_bytes += round_up(part.shape[1], _PART_ALIGNMENT_BYTES)
                self.streams[stream] = Paged(table=table, stride=stream.stride, **tensors)

    def write_tables(self, writes: Mapping[tuple[int, int, int], int]) -> None:
        if writes:
            where = [self._starts[pool] + slot * self._widths[pool] + index for pool, slot, index in writes]
            indices, pages = upload([where, list(writes.values())], torch.int64, self._tables.device)
            self._tables[indices] = pages.int()
