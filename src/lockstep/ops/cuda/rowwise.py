"""Norms, ropes and cache writes. Each has one variant for any number of rows, so its sums have one order."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch, padded
from lockstep.ops.cuda.norm_rope import load_frequencies, load_gains, norm_argument, normalized, rope_argument, rotated
from lockstep.ops.cuda.paged import Cache, find_cells, write
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.types import Norm, Paged, Rope, Rows


def _warps(num_elements: int) -> int:
    return min(max(num_elements // 256, 1), 8)


@triton.jit
def _rms_norm(x, x_stride, norm, add, add_stride, scale, out, out_stride, BLOCK: tl.constexpr):
    gains = load_gains(norm, BLOCK)
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)[None, :]
    mask = channels < norm.width
    values = tl.load(x + row * x_stride + channels, mask, 0.0).to(tl.float32)
    if add is not None:
        values += scale * tl.load(add + row * add_stride + channels, mask, 0.0).to(tl.float32)
    result = normalized(values, norm, gains)
    if add is not None:
        tl.store(x + row * x_stride + channels, values, mask)
    tl.store(out + row * out_stride + channels, result, mask)


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, scale: float = 1.0) -> None:
    block = padded(norm.width, 32)
    launch(
        _rms_norm, (len(x),),
        x, x.stride(0), norm_argument(norm), add, 0 if add is None else add.stride(0), float(scale), out, out.stride(0),
        BLOCK=block, num_warps=_warps(block),
    )  # fmt: skip


@triton.jit
def _prepare(
    x, x_strides, norm, rope, slots, positions, out, out_strides, cache,
    NUM_HEADS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of heads). Normalise and rotate, into `out` or into `cache`."""
    gains = load_gains(norm, BLOCK)
    frequencies = load_frequencies(rope, BLOCK)
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    mask = (heads < NUM_HEADS) & (channels < WIDTH)
    values = tl.load(x + row * x_strides[0] + heads * x_strides[1] + channels, mask, 0.0).to(tl.float32)
    position = tl.load(positions + row)
    if cache is not None:
        slot = tl.load(slots + row)
        entry = position
        if cache.stride > 1:
            slot = tl.where((position + 1) % cache.stride == 0, slot, -1)
            entry = position // cache.stride
            position = entry * cache.stride
        cell = find_cells(cache, slot, entry, slot >= 0)
    if norm.width > 0:
        values = normalized(values, norm, gains)
    if rope is not None:
        values = rotated(values, rope, frequencies, position)
    if cache is None:
        tl.debug_barrier()  # `out` may be `x`.
        tl.store(out + row * out_strides[0] + heads * out_strides[1] + channels, values, mask)
    elif slot >= 0:
        write(cache, cell, values, heads * WIDTH + channels, mask)


def _launch_prepare(x: Tensor, norm: Norm | None, rope: Rope | None, rows: Rows, target: Tensor | Paged) -> None:
    num_rows, num_heads, width = x.shape
    block = padded(width, 32)
    heads = min(padded(num_heads), max(2048 // block, 1))
    targets = (None, None, Cache.of(target)) if isinstance(target, Paged) else (target, target.stride()[:2], None)
    launch(
        _prepare, (num_rows, ceil_div(num_heads, heads)),
        x, x.stride()[:2], norm_argument(norm), rope_argument(rope), rows.slots, rows.positions, *targets,
        NUM_HEADS=num_heads, WIDTH=width, HEADS=heads, BLOCK=block, num_warps=_warps(heads * block),
    )  # fmt: skip


def rotate(x: Tensor, rope: Rope, rows: Rows, out: Tensor, norm: Norm | None = None) -> None:
    _launch_prepare(x, norm, rope, rows, out)


def store(x: Tensor, cache: Paged, rows: Rows, norm: Norm | None = None, rope: Rope | None = None) -> None:
    _launch_prepare(x, norm, rope, rows, cache)


@triton.jit(do_not_specialize=["size"])
def _add_up(parts, out, size, COUNT: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    stride = size.to(tl.int64) * UNIT
    total = tl.load(parts + index, index < stride).to(tl.float32)
    for part in tl.static_range(1, COUNT):
        total += tl.load(parts + part * stride + index, index < stride).to(tl.float32)
    tl.store(out + index, total, index < stride)


def add_up(parts: Tensor, out: Tensor) -> None:
    unit = 1 if out.numel() % 16 else 16  # Tells the compiler that it may use wide loads.
    launch(_add_up, (ceil_div(out.numel(), 1024),), parts, out, out.numel() // unit, len(parts), unit, BLOCK=1024)
