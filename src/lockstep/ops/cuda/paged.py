"""Reads and writes of a stream's entries, for use inside kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.fp8 import decode, encode, readable
from lockstep.ops.cuda.primitives import power_of_two, repeat
from lockstep.ops.types import FP8_CACHE_GROUP, Paged

_GROUP = tl.constexpr(FP8_CACHE_GROUP)


class Cache(NamedTuple):
    """A `Paged` as a kernel argument."""

    data: Tensor
    codes: Tensor  # Triton cannot compare a tuple that holds None, so `data` stands in for absent parts.
    scales: Tensor
    table: Tensor
    table_stride: int
    data_stride: tl.constexpr
    codes_stride: tl.constexpr
    scales_stride: tl.constexpr
    page_entries: tl.constexpr
    stride: tl.constexpr
    coded: tl.constexpr  # How many leading channels are FP8.
    width: tl.constexpr

    @classmethod
    def of(cls, paged: Paged) -> "Cache":
        data, codes, scales = (paged.data if part is None else part for part in (paged.data, paged.codes, paged.scales))
        strides = data.stride(0), codes.stride(0), scales.stride(0)
        constants = *strides, paged.page_entries, paged.stride, paged.width - paged.data.shape[1], paged.width
        return cls(data, readable(codes), scales, paged.table, paged.table.stride(0), *map(tl.constexpr, constants))


def capacity(paged: Paged) -> int:
    """The most entries that a slot can have."""
    return paged.table.shape[1] * paged.page_entries


@triton.jit
def find_cells(cache, slot, entries, mask=None):
    entries = entries.to(tl.uint32)  # Unsigned division by a constant takes fewer instructions.
    pages = tl.load(cache.table + slot * cache.table_stride + entries // cache.page_entries, mask).to(tl.uint32)
    return (pages * cache.page_entries + entries % cache.page_entries).to(tl.int64)


@triton.jit
def _load_channels(starts, channels, FIRST: tl.constexpr, STOP: tl.constexpr, WHOLE: tl.constexpr):
    pointers = starts[:, None] + channels
    return tl.load(pointers) if WHOLE else tl.load(pointers, (channels >= FIRST) & (channels < STOP), 0.0)


@triton.jit
def read(cache, cells, shift, START: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr):
    """[cells, BLOCK]: channels shift + START ... shift + STOP - 1, then zeros."""
    channels = START + tl.arange(0, BLOCK)[None, :]
    if cache.coded < STOP:
        starts = cache.data + shift - cache.coded + cells * cache.data_stride
        values = _load_channels(starts, channels, cache.coded, STOP, cache.coded <= START and START + BLOCK == STOP)
        values = values.to(DTYPE)
    if cache.coded > START:
        SPAN: tl.constexpr = min(BLOCK, _GROUP, START & -START if START else BLOCK)  # Channels sure to share a scale.
        END: tl.constexpr = min(STOP, cache.coded)
        groups = tl.minimum(START + tl.arange(0, BLOCK // SPAN) * SPAN, END - 1) // _GROUP
        exponents = tl.load(cache.scales + cells[:, None] * cache.scales_stride + groups[None, :])
        codes = _load_channels(cache.codes + cells * cache.codes_stride, channels, START, END, START + BLOCK == END)
        decoded = (decode(codes) * repeat(power_of_two(exponents), SPAN)).to(DTYPE)
        values = tl.where(channels < END, decoded, values) if cache.coded < STOP else decoded
    return values


@triton.jit
def write(cache, cell, values, channels, mask):
    """Write float32 `values` to the given channels of a cell. With FP8 channels, they are one whole padded entry."""
    if cache.coded > 0:
        BLOCK: tl.constexpr = values.shape[1]
        SPAN: tl.constexpr = min(BLOCK, _GROUP)
        magnitudes = tl.where(channels < cache.coded, tl.abs(values), 0.0).reshape(1, BLOCK // SPAN, SPAN)
        largest = tl.maximum(tl.max(magnitudes, 2), 1e-4)
        # 448 is 1.75 * 2^8, and the addend carries into the exponent just when the significand is above 1.75.
        exponents = ((largest.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
        groups = tl.arange(0, BLOCK // SPAN)[None, :]
        tl.store(cache.scales + cell * cache.scales_stride + groups, exponents, groups * SPAN < cache.coded)
        codes = encode(values * repeat(power_of_two(254 - exponents), SPAN), cache.codes.dtype.element_ty)
        tl.store(cache.codes + cell * cache.codes_stride + channels, codes, channels < cache.coded)
    tl.store(cache.data + cell * cache.data_stride + (channels - cache.coded), values, mask & (channels >= cache.coded))
