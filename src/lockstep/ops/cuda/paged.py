"""Reads and writes of a stream's entries, for use inside kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import fp4
from lockstep.ops.cuda.fp8 import decode, encode, readable
from lockstep.ops.cuda.primitives import power_of_two, repeat
from lockstep.ops.types import Paged


class Cache(NamedTuple):
    """A `Paged` as a kernel argument."""

    data: Tensor
    codes: Tensor  # Triton cannot compare a tuple that holds None, so `data` stands in for absent parts.
    scales: Tensor
    table: Tensor
    table_stride: int
    page_bytes: tl.constexpr  # From one page to the next, or 0 if the tensors are contiguous.
    page_entries: tl.constexpr
    stride: tl.constexpr
    coded: tl.constexpr  # How many leading channels are rounded.
    width: tl.constexpr
    group: tl.constexpr
    is_fp4: tl.constexpr
    has_fp8_scales: tl.constexpr
    hadamard: tl.constexpr

    @classmethod
    def of(cls, paged: Paged) -> "Cache":
        return cls(
            data=paged.data,
            codes=readable(paged.data if paged.codes is None else paged.codes),
            scales=readable(paged.data if paged.scales is None else paged.scales),
            table=paged.table,
            table_stride=paged.table.stride(0),
            page_bytes=tl.constexpr(page_bytes(paged)),
            page_entries=tl.constexpr(paged.page_entries),
            stride=tl.constexpr(paged.stride),
            coded=tl.constexpr(paged.num_coded),
            width=tl.constexpr(paged.width),
            group=tl.constexpr(paged.group),
            is_fp4=tl.constexpr(paged.is_fp4),
            has_fp8_scales=tl.constexpr(paged.has_fp8_scales),
            hadamard=tl.constexpr(paged.hadamard),
        )


def page_bytes(*caches: Paged) -> int:
    """From one page of these streams to the next, or 0 if all their tensors are contiguous."""
    parts = [part for cache in caches for part in cache.parts if part.numel()]
    if all(part.is_contiguous() for part in parts):
        return 0
    distances = {part.stride(0) * part.element_size() for part in parts}
    if len(distances) > 1:
        raise ValueError(f"the pages of one op's streams must be equally far apart, not {sorted(distances)} bytes")
    return distances.pop()


@triton.jit
def find_pages(cache, slot, entries, mask=None):
    # Unsigned division by a constant takes fewer instructions.
    return tl.load(cache.table + slot * cache.table_stride + entries.to(tl.uint32) // cache.page_entries, mask)


@triton.jit
def find_cells(cache, slot, entries, mask=None):
    """Cells are numbered page by page."""
    pages = find_pages(cache, slot, entries, mask).to(tl.uint32)
    return pages * cache.page_entries + entries.to(tl.uint32) % cache.page_entries


@triton.jit
def locate(cache, part, cells, WIDTH: tl.constexpr):
    """Where the cells start in `part`, one of the cache's tensors, whose entries have `WIDTH` values."""
    if cache.page_bytes == 0:
        starts = part + cells.to(tl.int64) * WIDTH
    else:
        PAGE: tl.constexpr = cache.page_bytes // (part.dtype.element_ty.primitive_bitwidth // 8)
        pages = cells // cache.page_entries
        within = cells % cache.page_entries
        starts = part + (pages.to(tl.int64) * PAGE + within.to(tl.int64) * WIDTH)
    return starts


@triton.jit
def _locate_scales(cache, cells):
    return locate(cache, cache.scales, cells, (cache.coded + cache.group - 1) // cache.group)


@triton.jit
def _load_channels(starts, channels, FIRST: tl.constexpr, STOP: tl.constexpr, WHOLE: tl.constexpr):
    pointers = starts[:, None] + channels
    return tl.load(pointers) if WHOLE else tl.load(pointers, (channels >= FIRST) & (channels < STOP), 0.0)


@triton.jit
def _read_fp4_codes(cache, cells, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr):
    starts = locate(cache, cache.codes, cells, cache.coded // 2)
    places = START // 2 + tl.arange(0, BLOCK // 2)[None, :]
    pairs = _load_channels(starts, places, START // 2, STOP // 2, START + BLOCK == STOP).to(tl.int32)
    return fp4.decode(tl.join(pairs & 15, pairs >> 4).reshape(cells.shape[0], BLOCK))


@triton.jit
def read(cache, cells, shift, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    """[cells, BLOCK]: channels shift + START ... shift + STOP - 1, then zeros."""
    channels = START + tl.arange(0, BLOCK)[None, :]
    if cache.coded < STOP:
        starts = locate(cache, cache.data + shift - cache.coded, cells, cache.width - cache.coded)
        values = _load_channels(starts, channels, cache.coded, STOP, cache.coded <= START and START + BLOCK == STOP)
        values = values.to(DTYPE)
    if cache.coded > START:
        # Channels that are sure to share a scale.
        SPAN: tl.constexpr = min(BLOCK, cache.group, START & -START if START else BLOCK)
        END: tl.constexpr = min(STOP, cache.coded)
        groups = tl.minimum(START + tl.arange(0, BLOCK // SPAN) * SPAN, END - 1) // cache.group
        scales = tl.load(_locate_scales(cache, cells)[:, None] + groups[None, :])
        if cache.is_fp4:
            fp4_values = _read_fp4_codes(cache, cells, START, END, BLOCK)
            decoded = (fp4_values * repeat(fp4.scale_values(scales, cache.has_fp8_scales), SPAN)).to(DTYPE)
        else:
            code_starts = locate(cache, cache.codes, cells, cache.coded)
            codes = _load_channels(code_starts, channels, START, END, START + BLOCK == END)
            decoded = (decode(codes) * repeat(power_of_two(scales), SPAN)).to(DTYPE)
        values = tl.where(channels < END, decoded, values) if cache.coded < STOP else decoded
    return values


@triton.jit
def rounded_like(cache, values):
    """Float32 [count, padded width] values as they would come back from an FP4 cache."""
    codes, scales = fp4.encode(values, cache.group, cache.has_fp8_scales, cache.scales.dtype.element_ty)
    return fp4.decode(codes) * repeat(fp4.scale_values(scales, cache.has_fp8_scales), cache.group)


@triton.jit
def _butterflies(values, DISTANCE: tl.constexpr):
    COUNT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    first, second = values.reshape(COUNT, WIDTH // (2 * DISTANCE), 2, DISTANCE).permute(0, 1, 3, 2).split()
    return tl.join(first + second, first - second).permute(0, 1, 3, 2).reshape(COUNT, WIDTH)


@triton.jit
def hadamard(values):
    """Float32 [count, width] values times the orthonormal Hadamard matrix."""
    for level in tl.static_range(7):
        if 1 << level < values.shape[1]:
            values = _butterflies(values, 1 << level)
    return values * values.shape[1] ** -0.5


@triton.jit
def _write_fp4(cache, cell, values):
    BLOCK: tl.constexpr = values.shape[1]
    codes, scales = fp4.encode(values, cache.group, cache.has_fp8_scales, cache.scales.dtype.element_ty)
    groups = tl.arange(0, BLOCK // cache.group)[None, :]
    tl.store(_locate_scales(cache, cell) + groups, scales, groups * cache.group < cache.coded)
    low, high = codes.reshape(1, BLOCK // 2, 2).split()
    places = tl.arange(0, BLOCK // 2)[None, :]
    tl.store(locate(cache, cache.codes, cell, cache.coded // 2) + places, low | high << 4, places < cache.coded // 2)


@triton.jit
def write(cache, cell, values, channels, mask):
    """Write float32 `values` to the given channels of a cell. If some are rounded, they are one padded entry."""
    if cache.hadamard:
        values = hadamard(values)
    if cache.is_fp4:
        _write_fp4(cache, cell, values)
    elif cache.coded > 0:
        BLOCK: tl.constexpr = values.shape[1]
        SPAN: tl.constexpr = min(BLOCK, cache.group)
        magnitudes = tl.where(channels < cache.coded, tl.abs(values), 0.0).reshape(1, BLOCK // SPAN, SPAN)
        largest = tl.maximum(tl.max(magnitudes, 2), 1e-4)
        # 448 is 1.75 * 2^8, and the addend carries into the exponent just when the significand is above 1.75.
        exponents = ((largest.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
        groups = tl.arange(0, BLOCK // SPAN)[None, :]
        tl.store(_locate_scales(cache, cell) + groups, exponents, groups * SPAN < cache.coded)
        codes = encode(values * repeat(power_of_two(254 - exponents), SPAN), cache.codes.dtype.element_ty)
        tl.store(locate(cache, cache.codes, cell, cache.coded) + channels, codes, channels < cache.coded)
    start = locate(cache, cache.data, cell, cache.width - cache.coded)
    tl.store(start + (channels - cache.coded), values, mask & (channels >= cache.coded))
