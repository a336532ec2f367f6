"""The storage and the page tables of every stream."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.ops.footprint import round_up
from lockstep.ops.releasable import ReleasableMemory
from lockstep.ops.transfer import upload_array
from lockstep.ops.types import Paged
from lockstep.protocol.settings import Settings
from lockstep.protocol.streams import Pool, Stream, group_streams

_PART_ALIGNMENT_BYTES = 64  # Within a page that all pools share.
_TABLE_ALIGNMENT = 16  # In entries.


class _Part(NamedTuple):
    num_channels: int
    dtype: torch.dtype

    @property
    def entry_bytes(self) -> int:
        return self.num_channels * self.dtype.itemsize


@dataclass(frozen=True)
class CacheFormat:
    dtype: torch.dtype
    fp8: bool = False
    fp4: bool = False  # For the streams that have such a rounding. `fp8` decides for the others.
    fp8_index_keys: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "CacheFormat":
        """As in DeepSeek's code, an indexer's keys are rounded even beside 16-bit entries, by default."""
        fp4 = settings.kv_cache_dtype == "fp4_e2m1"
        return cls(
            getattr(torch, settings.dtype),
            fp8=fp4 or settings.kv_cache_dtype == "fp8_e4m3",
            fp4=fp4,
            fp8_index_keys=settings.dtype != "float32" and settings.kv_cache_dtype != "bfloat16",
        )

    def has_hadamard(self, stream: Stream) -> bool:
        return self.fp8_index_keys and stream.index_keys

    def group(self, stream: Stream) -> int:
        """How many of a stream's rounded channels share a scale."""
        if self.has_hadamard(stream):
            return stream.width
        return stream.fp4.group if self.fp4 and stream.fp4 else stream.fp8_group

    def parts(self, stream: Stream) -> dict[str, _Part]:
        """The tensors of a stream's `Paged`, by name."""
        if self.fp4 and stream.fp4:
            scale_dtype = torch.float8_e4m3fn if stream.fp4.fp8_scales else torch.uint8
            return {
                "data": _Part(0, self.dtype),
                "codes": _Part(stream.width // 2, torch.uint8),
                "scales": _Part(stream.width // stream.fp4.group, scale_dtype),
            }
        num_coded = stream.fp8_channels if self.fp8 else 0
        if self.has_hadamard(stream):
            num_coded = stream.width
        parts = {"data": _Part(stream.width - num_coded, torch.float32 if stream.float32 else self.dtype)}
        if num_coded:
            parts["codes"] = _Part(num_coded, torch.float8_e4m3fn)
            parts["scales"] = _Part(math.ceil(num_coded / self.group(stream)), torch.uint8)
        return parts

    def page_bytes(self, pool: Pool, alignment: int = 1) -> int:
        total = 0
        for stream in pool.streams:
            num_entries = pool.page_tokens // stream.stride
            for part in self.parts(stream).values():
                total += round_up(num_entries * part.entry_bytes, alignment)
        return total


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
        self,
        layout: CacheLayout,
        num_pages: int,
        num_slots: int,
        max_positions: int,
        device: torch.device,
        memory: ReleasableMemory | None = None,
    ) -> None:
        # One allocation, so that a step's changes to all the tables are one scatter.
        self._widths = layout.table_widths(max_positions)
        self._starts = [num_slots * sum(self._widths[:index]) for index in range(len(layout.pools))]
        self._tables = torch.zeros(num_slots * sum(self._widths), dtype=torch.int32, device=device)
        self._layout = layout
        self._num_pages = num_pages
        self._memory = memory
        # Without windows, each stream has its pages side by side, which takes the fewest address translations.
        self._shared_pages = None
        if len(layout.pools) > 1:
            self._shared_pages = self._empty((num_pages, layout.page_bytes), torch.uint8)
        self.streams: dict[Stream, Paged] = {}
        for pool, start, width in zip(layout.pools, self._starts, self._widths, strict=True):
            self._add_streams(pool, self._tables[start : start + num_slots * width].view(num_slots, width))

    def write_tables(self, writes: Mapping[tuple[int, int, int], int]) -> None:
        """`writes` maps a pool, a slot and an index in that slot's table to a page."""
        if not writes:
            return
        cells = [self._starts[pool] + slot * self._widths[pool] + index for pool, slot, index in writes]
        pages = np.fromiter(writes.values(), np.int32, len(writes))
        device = self._tables.device
        self._tables[upload_array(np.array(cells), device)] = upload_array(pages, device)

    def page_parts(self) -> list[Tensor]:
        """Uint8 [pages, bytes], which between them hold all of each page."""
        if self._shared_pages is not None:
            return [self._shared_pages]
        parts = [part for paged in self.streams.values() for part in paged.parts if part.numel()]
        return [part.view(torch.uint8).flatten(1) for part in parts]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._memory is None or 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self._tables.device)
        return self._memory.empty(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def _add_streams(self, pool: Pool, table: Tensor) -> None:
        offset_bytes = 0  # Within a shared page.
        for stream in pool.streams:
            num_entries = pool.page_tokens // stream.stride
            tensors: dict[str, Tensor] = {}
            for name, part in self._layout.format.parts(stream).items():
                shape = (self._num_pages, num_entries, part.num_channels)
                if self._shared_pages is None:
                    tensors[name] = self._empty(shape, part.dtype)
                else:
                    num_bytes = num_entries * part.entry_bytes
                    own_bytes = self._shared_pages[:, offset_bytes : offset_bytes + num_bytes]
                    tensors[name] = own_bytes.view(part.dtype).view(shape)
                    offset_bytes += round_up(num_bytes, _PART_ALIGNMENT_BYTES)
            group = self._layout.format.group(stream)
            hadamard = self._layout.format.has_hadamard(stream)
            self.streams[stream] = Paged(table=table, stride=stream.stride, group=group, hadamard=hadamard, **tensors)
