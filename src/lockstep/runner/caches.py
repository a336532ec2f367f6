"""The storage and the page tables of every stream."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lockstep.ops.transfer import upload
from lockstep.ops.types import FP8_CACHE_GROUP, Paged
from lockstep.protocol.streams import Pool, Stream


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

    def page_bytes(self, pool: Pool) -> int:
        return sum(
            pool.page_tokens // stream.stride * width * dtype.itemsize
            for stream in pool.streams
            for width, dtype in self.parts(stream).values()
        )


class Caches:
    def __init__(
        self,
        pools: tuple[Pool, ...],
        num_pages: tuple[int, ...],
        cache_format: CacheFormat,
        num_slots: int,
        max_positions: int,
        device: torch.device,
    ) -> None:
        # One allocation, so that a step's changes to all the tables are one scatter. Widths keep 16-byte alignment.
        self._widths = [-(-pool.pages_for(max_positions) // 16) * 16 for pool in pools]
        self._starts = [num_slots * sum(self._widths[:index]) for index in range(len(pools))]
        self._tables = torch.zeros(num_slots * sum(self._widths), dtype=torch.int32, device=device)
        self.streams: dict[Stream, Paged] = {}
        for pool, count, start, width in zip(pools, num_pages, self._starts, self._widths, strict=True):
            table = self._tables[start : start + num_slots * width].view(num_slots, width)
            for stream in pool.streams:
                entries = pool.page_tokens // stream.stride
                tensors = {
                    name: torch.empty((count * entries, channels), dtype=dtype, device=device)
                    for name, (channels, dtype) in cache_format.parts(stream).items()
                }
                self.streams[stream] = Paged(table=table, page_entries=entries, stride=stream.stride, **tensors)

    def write_tables(self, writes: Mapping[tuple[int, int, int], int]) -> None:
        if writes:
            where = [self._starts[pool] + slot * self._widths[pool] + index for pool, slot, index in writes]
            indices, pages = upload([where, list(writes.values())], torch.int64, self._tables.device)
            self._tables[indices] = pages.int()
