"""Norms, ropes and cache writes. Each has one variant for any number of rows, so its sums have one order."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch, padded
from lockstep.ops.cuda.paged import Cache, find_cells, find_pages, locate, write
from lockstep.ops.cuda.primitives import await_inputs, cos_sin
from lockstep.ops.types import Norm, Paged, Rope, Rows


class _Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    width: tl.constexpr


class _Rope(NamedTuple):
    frequencies: Tensor
    magnitude: float
    start: tl.constexpr
    pairs: tl.constexpr
    interleaved: tl.constexpr


def _norm(norm: Norm | None) -> _Norm:
    norm = norm or Norm(width=0, eps=0)
    return _Norm(norm.weight, norm.bias, float(norm.eps), tl.constexpr(norm.width))


def _rope(rope: Rope | None) -> _Rope | None:
    if rope is None:
        return None
    constants = rope.start, len(rope.frequencies), rope.interleaved
    return _Rope(rope.frequencies, float(rope.magnitude), *map(tl.constexpr, constants))


def _warps(num_elements: int) -> int:
    return min(max(num_elements // 256, 1), 8)


@triton.jit
def _gains(norm, BLOCK: tl.constexpr):
    """Like `_frequencies`, they come from DRAM and depend on no kernel, so they are loaded before `await_inputs`."""
    channels = tl.arange(0, BLOCK)[None, :]
    return 1.0 if norm.weight is None else tl.load(norm.weight + channels, channels < norm.width, 0.0)


@triton.jit
def _frequencies(rope, BLOCK: tl.constexpr):
    if rope is None:
        frequencies = 0.0
    else:
        index = tl.arange(0, BLOCK)[None, :] - rope.start
        pairs = index // 2 if rope.interleaved else index % rope.pairs
        frequencies = tl.load(rope.frequencies + pairs, (index >= 0) & (index < 2 * rope.pairs), 0.0)
    return frequencies


@triton.jit
def _normalized(x, norm, gains):
    """Float32 [heads, channels] with the leading channels of each head normalised."""
    channels = tl.arange(0, x.shape[1])[None, :]
    inside = channels < norm.width
    y = tl.where(inside, x, 0.0)
    if norm.bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / norm.width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / norm.width + norm.eps)
    y *= gains
    if norm.bias is not None:
        y += tl.load(norm.bias + channels, inside, 0.0)
    return tl.where(inside, y, x)


@triton.jit
def _rotated(x, rope, frequencies, position):
    HEADS: tl.constexpr = x.shape[0]
    BLOCK: tl.constexpr = x.shape[1]
    DISTANCE: tl.constexpr = 1 if rope.interleaved else rope.pairs
    index = tl.arange(0, BLOCK)[None, :] - rope.start
    inside = (index >= 0) & (index < 2 * rope.pairs)
    leads = index // DISTANCE % 2 == 0
    cos, sin = cos_sin(position.to(tl.float32) * frequencies)
    if BLOCK % DISTANCE == 0 and rope.start % (2 * DISTANCE) == 0:  # Every published model; a gather is far slower.
        first, second = x.reshape(HEADS, BLOCK // (2 * DISTANCE), 2, DISTANCE).permute(0, 1, 3, 2).split()
        other = tl.join(second, first).permute(0, 1, 3, 2).reshape(HEADS, BLOCK)
    else:
        partners = tl.where(inside, rope.start + tl.where(leads, index + DISTANCE, index - DISTANCE), 0)
        other = tl.gather(x, tl.broadcast_to(partners, x.shape), 1)
    return tl.where(inside, (x * cos + other * tl.where(leads, -sin, sin)) * rope.magnitude, x)


@triton.jit
def _rms_norm(x, x_stride, norm, add, add_stride, scale, out, out_stride, BLOCK: tl.constexpr):
    gains = _gains(norm, BLOCK)
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)[None, :]
    mask = channels < norm.width
    values = tl.load(x + row * x_stride + channels, mask, 0.0).to(tl.float32)
    if add is not None:
        values += scale * tl.load(add + row * add_stride + channels, mask, 0.0).to(tl.float32)
    result = _normalized(values, norm, gains)
    if add is not None:
        tl.store(x + row * x_stride + channels, values, mask)
    tl.store(out + row * out_stride + channels, result, mask)


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, scale: float = 1.0) -> None:
    block = padded(norm.width, 32)
    launch(
        _rms_norm, (len(x),),
        x, x.stride(0), _norm(norm), add, 0 if add is None else add.stride(0), float(scale), out, out.stride(0),
        BLOCK=block, num_warps=_warps(block),
    )  # fmt: skip


@triton.jit
def _prepare(
    x, x_strides, norm, rope, slots, positions, out, out_strides, cache,
    NUM_HEADS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of heads). Normalise and rotate, into `out` or into `cache`."""
    gains = _gains(norm, BLOCK)
    frequencies = _frequencies(rope, BLOCK)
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
        values = _normalized(values, norm, gains)
    if rope is not None:
        values = _rotated(values, rope, frequencies, position)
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
        x, x.stride()[:2], _norm(norm), _rope(rope), rows.slots, rows.positions, *targets,
        NUM_HEADS=num_heads, WIDTH=width, HEADS=heads, BLOCK=block, num_warps=_warps(heads * block),
    )  # fmt: skip


def rotate(x: Tensor, rope: Rope, rows: Rows, out: Tensor, norm: Norm | None = None) -> None:
    _launch_prepare(x, norm, rope, rows, out)


def store(x: Tensor, cache: Paged, rows: Rows, norm: Norm | None = None, rope: Rope | None = None) -> None:
    _launch_prepare(x, norm, rope, rows, cache)


@triton.jit
def _load_either(takes_first, first, second, mask, other):
    """AMD's compiler cannot choose between pointers into different tensors, so this chooses between the values."""
    return tl.where(takes_first, tl.load(first, mask & takes_first, other), tl.load(second, mask & ~takes_first, other))


@triton.jit
def _keep_for_later_steps(raw, slot, position, own_row, BLOCK: tl.constexpr):
    if find_pages(raw, slot, position) >= 0:
        every = tl.arange(0, BLOCK)
        kept = locate(raw, raw.data, find_cells(raw, slot, position), raw.width)
        tl.store(kept + every, tl.load(own_row + every, every < raw.width), every < raw.width)


@triton.jit
def _compress(x, x_stride, raw, ape, norm, rope, cache, rows, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Grid: (rows). A running softmax over the pool, `STEP` positions at a time."""
    gains = _gains(norm, BLOCK)
    frequencies = _frequencies(rope, BLOCK)
    await_inputs()
    RATIO: tl.constexpr = cache.stride
    HALF: tl.constexpr = raw.width // 2
    POOL: tl.constexpr = RATIO * HALF // cache.width
    slots, positions, offsets = rows
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    stop = tl.load(positions + row) + 1
    offset = tl.load(offsets + row)
    if slot < 0:
        return
    own_row = x + row * x_stride
    _keep_for_later_steps(raw, slot, stop - 1, own_row, 4 * BLOCK)
    if stop % RATIO != 0:
        return
    channels = tl.arange(0, BLOCK)[None, :]
    top = tl.full((1, BLOCK), -1e30, tl.float32)
    mass = tl.zeros((1, BLOCK), tl.float32)
    pooled = tl.zeros((1, BLOCK), tl.float32)
    for start in range(0, POOL, STEP):
        members = start + tl.arange(0, STEP)[:, None]
        present = (members < POOL) & (stop - POOL + members >= 0)
        mask = present & (channels < cache.width)
        columns = members // RATIO * cache.width + channels
        back = POOL - 1 - members
        is_cached = back > offset
        cells = find_cells(raw, slot, stop - 1 - back, present & is_cached)
        cached = locate(raw, raw.data, cells, raw.width) + columns
        own = own_row - back * x_stride + columns
        u = _load_either(is_cached, cached, own, mask, 0.0)
        z = _load_either(is_cached, cached + HALF, own + HALF, mask, -float("inf"))
        z += tl.load(ape + members % RATIO * HALF + columns, mask, 0.0)
        new_top = tl.maximum(top, tl.max(z, 0)[None, :])
        shares = tl.exp(z - new_top)
        decay = tl.exp(top - new_top)
        pooled = pooled * decay + tl.sum(shares * u, 0)[None, :]
        mass = mass * decay + tl.sum(shares, 0)[None, :]
        top = new_top
    entry = _normalized(pooled / tl.where(channels < cache.width, mass, 1.0), norm, gains)
    entry = _rotated(entry, rope, frequencies, stop - RATIO)
    write(cache, find_cells(cache, slot, stop // RATIO - 1, slot >= 0), entry, channels, channels < cache.width)


def compress(x: Tensor, raw: Paged, ape: Tensor, norm: Norm, rope: Rope, cache: Paged, rows: Rows) -> None:
    launch(
        _compress, (len(rows),),
        x, x.stride(0), Cache.of(raw), ape, _norm(norm), _rope(rope), Cache.of(cache),
        (rows.slots, rows.positions, rows.offsets), BLOCK=padded(cache.width, 32), STEP=8,
    )  # fmt: skip


@triton.jit
def _pool_pairs(x, x_stride, raw, rows, out, out_stride, BLOCK: tl.constexpr):
    """Grid: (rows)."""
    await_inputs()
    WIDTH: tl.constexpr = raw.width // 2
    slots, positions, offsets = rows
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    own_row = x + row * x_stride
    if slot >= 0:
        _keep_for_later_steps(raw, slot, position, own_row, 2 * BLOCK)
    ends_pair = (slot >= 0) & (position % 2 == 1)
    is_cached = tl.load(offsets + row) == 0
    channels = tl.arange(0, BLOCK)
    mask = ends_pair & (channels < WIDTH)
    cached = locate(raw, raw.data, find_cells(raw, slot, position - 1, ends_pair & is_cached), raw.width) + channels
    before = own_row - x_stride + channels
    first_u = _load_either(is_cached, cached, before, mask, 0.0)
    first_z = _load_either(is_cached, cached + WIDTH, before + WIDTH, mask, 0.0)
    second_u = tl.load(own_row + channels, mask, 0.0)
    second_z = tl.load(own_row + WIDTH + channels, mask, 0.0)
    top = tl.maximum(first_z, second_z)
    first_share = tl.exp(first_z - top)
    second_share = tl.exp(second_z - top)
    pooled = (first_share * first_u + second_share * second_u) / (first_share + second_share)
    tl.store(out + row * out_stride + channels, pooled, channels < WIDTH)


def pool_pairs(x: Tensor, raw: Paged, rows: Rows, out: Tensor) -> None:
    launch(
        _pool_pairs, (len(rows),),
        x, x.stride(0), Cache.of(raw), (rows.slots, rows.positions, rows.offsets), out, out.stride(0),
        BLOCK=padded(out.shape[1], 32),
    )  # fmt: skip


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
