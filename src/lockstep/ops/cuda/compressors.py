"""The compressors of V4 and V4.1, which pool a group of positions into one entry."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.norm_rope import load_frequencies, load_gains, norm_argument, normalized, rope_argument, rotated
from lockstep.ops.cuda.paged import Cache, find_cells, find_pages, locate, write
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.cuda.rowwise import store
from lockstep.ops.types import Norm, Paged, Rope, Rows

_SHORT_POOL = 8  # Positions. One program would take 25 us over V4's long pools, so several share their channels.
_LONG_POOL_CHANNELS = 64  # At a time,
_LONG_POOL_STEP = 64  # and so many positions.
_FEW_ROWS = 512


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
def _pooled(own_row, x_stride, raw, ape, cache, slot, stop, offset, channels, STEP: tl.constexpr):
    """Some `channels` of the group that ends before `stop`: a running softmax over `STEP` positions at a time."""
    RATIO: tl.constexpr = cache.stride
    HALF: tl.constexpr = raw.width // 2
    POOL: tl.constexpr = RATIO * HALF // cache.width
    top = tl.full(channels.shape, -1e30, tl.float32)
    mass = tl.zeros(channels.shape, tl.float32)
    pooled = tl.zeros(channels.shape, tl.float32)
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
    return pooled / tl.where(channels < cache.width, mass, 1.0)


@triton.jit
def _place_of(rows, row):
    """Its slot, the position after it, and its offset. The step's rows may be read before `await_inputs`."""
    slots, positions, offsets = rows
    return tl.load(slots + row), tl.load(positions + row) + 1, tl.load(offsets + row)


@triton.jit
def _compress(x, x_stride, raw, ape, norm, rope, cache, rows, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """Grid: (rows)."""
    gains = load_gains(norm, BLOCK)
    frequencies = load_frequencies(rope, BLOCK)
    row = tl.program_id(0).to(tl.int64)
    slot, stop, offset = _place_of(rows, row)
    ends_group = (slot >= 0) & (stop % cache.stride == 0)
    cell = find_cells(cache, slot, stop // cache.stride - 1, ends_group)
    await_inputs()
    own_row = x + row * x_stride
    if ends_group:
        channels = tl.arange(0, BLOCK)[None, :]
        entry = _pooled(own_row, x_stride, raw, ape, cache, slot, stop, offset, channels, STEP)
        entry = rotated(normalized(entry, norm, gains), rope, frequencies, stop - cache.stride)
        write(cache, cell, entry, channels, channels < cache.width)
    if slot >= 0:
        _keep_for_later_steps(raw, slot, stop - 1, own_row, 4 * BLOCK)


@triton.jit
def _pool(x, x_stride, raw, ape, cache, rows, out, BLOCK: tl.constexpr, STEP: tl.constexpr, RAW_BLOCK: tl.constexpr):
    """Grid: (rows, programs), which take turns at blocks of channels. `out` gets entries before their norm and rope."""
    row = tl.program_id(0).to(tl.int64)
    is_first = tl.program_id(1) == 0
    slot, stop, offset = _place_of(rows, row)
    ends_group = (slot >= 0) & (stop % cache.stride == 0)
    if ~is_first & ~ends_group:  # Most programs end here, and leave their SM to others without waiting.
        return
    await_inputs()
    own_row = x + row * x_stride
    if ends_group:
        for block in range(tl.program_id(1), (cache.width + BLOCK - 1) // BLOCK, tl.num_programs(1)):
            channels = block * BLOCK + tl.arange(0, BLOCK)[None, :]
            entry = _pooled(own_row, x_stride, raw, ape, cache, slot, stop, offset, channels, STEP)
            tl.store(out + row * cache.width + channels, entry, channels < cache.width)
    if is_first & (slot >= 0):
        _keep_for_later_steps(raw, slot, stop - 1, own_row, RAW_BLOCK)


def compress(
    workspace: Workspace, x: Tensor, raw: Paged, ape: Tensor, norm: Norm, rope: Rope, cache: Paged, rows: Rows
) -> None:
    inputs = x, x.stride(0), Cache.of(raw), ape
    step = rows.slots, rows.positions, rows.offsets
    if cache.stride <= _SHORT_POOL:
        launch(
            _compress, (len(rows),), *inputs, norm_argument(norm), rope_argument(rope), Cache.of(cache), step,
            BLOCK=padded(cache.width, 32), STEP=_SHORT_POOL,
        )  # fmt: skip
        return
    (pooled,) = workspace.take((torch.float32, (len(rows), 1, cache.width)))
    # Most of a prefill's rows end no group, and their programs would only have to be started.
    programs_per_row = ceil_div(cache.width, _LONG_POOL_CHANNELS) if len(rows) <= _FEW_ROWS else 2
    launch(
        _pool, (len(rows), programs_per_row), *inputs, Cache.of(cache), step, pooled,
        BLOCK=_LONG_POOL_CHANNELS, STEP=_LONG_POOL_STEP, RAW_BLOCK=padded(x.shape[1]),
    )  # fmt: skip
    store(pooled, cache, rows, norm, rope)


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
