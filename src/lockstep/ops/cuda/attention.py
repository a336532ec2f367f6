"""Grouped-query attention, and the latent and sparse attention that hopper/attention.py does not take, as one kernel.

A row's entries are cut into *segments* at fixed indices. Each segment has its own running softmax, and the segments
are merged in order. With few rows they are *spread* over programs and a second kernel merges them; with many, one
program walks them all with the same arithmetic. A segment or block that a row cannot see changes none of its bits, so
consecutive rows of a run can share a tile and read the cache once.

A *lane* is one head of one row. Lanes are the columns of every product, so 16 of them waste no tensor-core work.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.paged import Cache, find_cells, read
from lockstep.ops.cuda.primitives import await_inputs, dot
from lockstep.ops.types import Paged, Rows, Window
from lockstep.ops.workspace import SPREAD_BYTES, num_listed_entries

_LOG2E = tl.constexpr(math.log2(math.e))
_EMPTY = tl.constexpr(-1e30)  # The maximum of no logits. Being finite, it needs no special case.
_TIERS = tl.constexpr(7)
_SPREAD_ROWS = tl.constexpr(128)


class _Tile(NamedTuple):
    """Launch settings. None of them affects the bits."""

    lanes: int
    warps: int
    stages: int
    residents: int  # Programs that fit on an SM.


def _tile(dtype: torch.dtype, channels: int, group: int, num_rows: int, spread: bool) -> _Tile:
    if not card.current().is_hopper:
        return _Tile(16, 4, 1, 1)
    if dtype == torch.float32:
        return _Tile(16, 8, 1, 1)
    if channels > 128:
        return _Tile(16 if spread and group <= 16 else 32, 8, 3, 1)
    return _Tile(16, 4, 3, 3) if spread else _Tile(64, 4, 3, 2)


def _block_entries(dtype: torch.dtype) -> int:
    """This does affect the bits. Other cards have room for half of Hopper's block."""
    return (128 if card.current().is_hopper else 64) // dtype.itemsize


class _Heads(NamedTuple):
    """The queries' shape, as constants."""

    num_heads: tl.constexpr
    group: tl.constexpr  # Heads that share a key.
    width: tl.constexpr
    value_width: tl.constexpr
    body: tl.constexpr  # `value_width`, padded.
    tail: tl.constexpr  # The channels of a key beyond its value, padded; 0 if there are none.


class _Sources(NamedTuple):
    """What the rows attend to. The window, if there is one, is segment 0."""

    keys: Cache | None
    value_cache: Cache | None  # None if the value is the start of the key.
    selected: Tensor | None
    num_selected: tl.constexpr
    window: Cache | None
    window_size: tl.constexpr
    window_block: tl.constexpr


class _Partials(NamedTuple):
    """The softmax of each row, head and segment."""

    tops: Tensor
    masses: Tensor
    accs: Tensor
    num_segments: int


# Segments hold 128 entries up to index 1024, and double in length each time the index quadruples: short contexts
# spread widely, and long ones need few partial results. Each tier is a line, and the schedule is their envelope.


def _most_segments(num_entries: int) -> int:
    return min((4 << tier) - 4 + ceil_div(num_entries, 128 << tier) for tier in range(_TIERS.value))


@triton.jit
def _segment_start(segment):
    start = segment * 128
    for tier in tl.static_range(1, _TIERS):
        start = tl.maximum(start, (segment + 4 - (4 << tier)) * (128 << tier))
    return start


@triton.jit
def _num_entries(sources, positions):
    if sources.keys is None:
        count = positions * 0
    elif sources.selected is None:
        count = (positions + 1) // sources.keys.stride
    else:
        count = tl.minimum((positions + 1) // sources.keys.stride, sources.num_selected)
    return count


@triton.jit
def _num_segments(sources, positions):
    entries = _num_entries(sources, positions)
    count = (entries + 127) // 128
    for tier in tl.static_range(1, _TIERS):
        count = tl.minimum(count, (4 << tier) - 4 + (entries + (128 << tier) - 1) // (128 << tier))
    return tl.maximum(count, 1) if sources.window is None else count + 1


@triton.jit
def _empty(CHANNELS: tl.constexpr, LANES: tl.constexpr):
    """A softmax over nothing: each lane's largest logit, its sum of exp2(logit - top), and its weighted values."""
    return (
        tl.full((LANES,), _EMPTY, tl.float32),
        tl.zeros((LANES,), tl.float32),
        tl.zeros((CHANNELS, LANES), tl.float32),
    )


@triton.jit
def _merged(first, second):
    top = tl.maximum(first[0], second[0])
    a = tl.exp2(first[0] - top)
    b = tl.exp2(second[0] - top)
    return top, tl.fma(second[1], b, first[1] * a), tl.fma(second[2], b[None, :], first[2] * a[None, :])


@triton.jit
def _finished(softmax, sinks, heads, mask):
    top, mass, acc = softmax
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads, mask, 0.0) * _LOG2E - top)
    # Merging an empty segment turns -0 into 0, so do that always.
    return acc * (1.0 / tl.where(mass == 0.0, 1.0, mass))[None, :] + 0.0


@triton.jit
def _exact_sum(shares):
    """Column sums of at most 64 values in [0, 1], each rounded to a multiple of 2^-23. Integers add in any order."""
    return tl.sum((shares + 1.0).to(tl.int32, bitcast=True) - 0x3F800000, 0).to(tl.float32) * 2.0**-23


@triton.jit
def _absorb(
    total, queries, shape, keys, values, selected, slot, shift, start, stop, limits, scale,
    WALK: tl.constexpr, ENTRIES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Merge entries start ... stop - 1 into `total`: as one segment, or if `WALK` as all segments from the first.

    Each lane sees the entries below its limit.
    """
    q_body, q_tail = queries
    top, mass, acc = _empty(shape.body, q_body.shape[1])
    nearest = tl.min(limits)
    segment = 1
    for block in tl.range(start, stop, ENTRIES, num_stages=STAGES):
        index = block + tl.arange(0, ENTRIES)
        entries = tl.minimum(index, stop - 1)  # Cells past the end may hold NaN, so the last entry stands in for them.
        if selected is not None:
            entries = tl.maximum(tl.load(selected + entries), 0)
        cells = find_cells(keys, slot, entries)
        k = read(keys, cells, shift, 0, shape.value_width, shape.body, q_body.dtype)
        logits = dot(k, q_body, None) * scale
        if shape.tail > 0:
            k_tail = read(keys, cells, shift, shape.value_width, shape.width, shape.tail, q_body.dtype)
            logits = tl.fma(dot(k_tail, q_tail, None), scale, logits)
        if values is None:
            v = k
        else:
            v = read(values, find_cells(values, slot, entries), shift, 0, shape.value_width, shape.body, q_body.dtype)
        if block + ENTRIES > nearest:  # The branch also keeps Triton from giving every warpgroup all of `logits`.
            logits = tl.where(index[:, None] < limits[None, :], logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 0))
        shares = tl.exp2(logits - new_top[None, :])
        decay = tl.exp2(top - new_top)
        mass = tl.fma(mass, decay, _exact_sum(shares))
        acc = dot(v.trans(), shares.to(v.dtype), acc * decay[None, :])
        top = new_top
        if WALK:  # noqa: SIM102
            if block + ENTRIES == _segment_start(segment):
                total = _merged(total, (top, mass, acc))
                top, mass, acc = _empty(shape.body, q_body.shape[1])
                segment += 1
    return _merged(total, (top, mass, acc)) if WALK else (top, mass, acc)


@triton.jit
def _attend_tile(
    q, q_strides, shape, sources, sinks, rows, num_rows, scale, out, out_strides, partials, leader, head_tile, segment,
    ROWS: tl.constexpr, HEADS: tl.constexpr, ENTRIES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A share of 0 does not hide a NaN or infinite value, so a tile that meets one is redone without its last row."""
    offsets = rows[2]
    height = 1
    offset = tl.load(offsets + leader)
    for i in tl.static_range(1, ROWS):
        height += (tl.load(offsets + leader + i, leader + i < num_rows, -1) == offset + i).to(tl.int32)
    while height > 0:
        sums = _attend_rows(
            q, q_strides, shape, sources, sinks, rows, height, scale, out, out_strides, partials,
            leader, head_tile, segment, ROWS, HEADS, ENTRIES, STAGES,
        )  # fmt: skip
        height -= 1
        if height > 0:
            height *= tl.max(tl.where(tl.abs(sums) < float("inf"), 0, 1))


@triton.jit
def _attend_rows(
    q, q_strides, shape, sources, sinks, rows, height, scale, out, out_strides, partials, leader, head_tile, segment,
    ROWS: tl.constexpr, HEADS: tl.constexpr, ENTRIES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One segment into `partials`, or if `segment` is None all of them into `out`. Returns the weighted values."""
    WALK: tl.constexpr = segment is None
    GROUP_TILES: tl.constexpr = (shape.group + HEADS - 1) // HEADS
    slots, positions, offsets = rows
    slot = tl.load(slots + leader)
    position = tl.load(positions + leader)
    offset = tl.load(offsets + leader)
    lanes = tl.arange(0, ROWS * HEADS)
    body = tl.arange(0, shape.body)[:, None]
    lane_rows = (leader + lanes // HEADS).to(tl.int64)
    members = head_tile % GROUP_TILES * HEADS + lanes % HEADS
    heads = head_tile // GROUP_TILES * shape.group + members
    live = (lanes // HEADS < height) & (members < shape.group)
    mask = live[None, :] & (body < shape.value_width)
    q_lanes = (q + lane_rows * q_strides[0] + heads * q_strides[1])[None, :]
    q_body = tl.load(q_lanes + body, mask, 0.0)
    q_tail = q_body
    if shape.tail > 0:
        tail = shape.value_width + tl.arange(0, shape.tail)[:, None]
        q_tail = tl.load(q_lanes + tail, live[None, :] & (tail < shape.width), 0.0)

    total = _empty(shape.body, ROWS * HEADS)
    if sources.window is not None:  # noqa: SIM102
        if WALK or segment == 0:
            end = position - offset + sources.window_block if sources.window_block > 0 else position + 1
            total = _absorb(
                total, (q_body, q_tail), shape, sources.window, None, None, slot, 0,
                tl.maximum(end - sources.window_block - sources.window_size, 0), end, end + lanes * 0, scale,
                False, ENTRIES, STAGES,
            )  # fmt: skip
    if sources.keys is not None:
        FIRST: tl.constexpr = 0 if sources.window is None else 1
        if WALK or segment >= FIRST:
            start = 0
            stop = _num_entries(sources, position + height - 1)
            if not WALK:
                start = _segment_start(segment - FIRST)
                stop = tl.minimum(_segment_start(segment - FIRST + 1), stop)
            total = _absorb(
                total, (q_body, q_tail), shape, sources.keys, sources.value_cache,
                None if sources.selected is None else sources.selected + leader * sources.num_selected,
                slot, head_tile // GROUP_TILES * shape.width, start, stop,
                _num_entries(sources, position + lanes // HEADS), scale,
                WALK, ENTRIES, STAGES + (STAGES > 1 and sources.selected is not None),
            )  # fmt: skip

    if WALK:
        out_lanes = (out + lane_rows * out_strides[0] + heads * out_strides[1])[None, :]
        tl.store(out_lanes + body, _finished(total, sinks, heads, live), mask)
    elif segment < partials.num_segments:
        cells = (lane_rows * shape.num_heads + heads) * partials.num_segments + segment
        tl.store(partials.tops + cells, total[0], live)
        tl.store(partials.masses + cells, total[1], live)
        tl.store(partials.accs + cells[None, :] * shape.body + body, total[2], live[None, :])
    return total[2]


@triton.jit(do_not_specialize=["num_rows"])
def _attend(
    q, q_strides, shape, sources, sinks, rows, num_rows, scale, out, out_strides, partials, HEAD_TILES: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, ENTRIES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Every `ROWS`-th row of a run leads a tile.

    Without `partials` the grid is (rows * tiles of heads). With them it is one wave of programs, which take turns at
    the segments that exist.
    """
    await_inputs()
    slots, positions, offsets = rows
    if partials is None:
        leader = num_rows - 1 - tl.program_id(0) // HEAD_TILES  # The longest first.
        if (tl.load(slots + leader) >= 0) & (tl.load(offsets + leader) % ROWS == 0):
            _attend_tile(
                q, q_strides, shape, sources, sinks, rows, num_rows, scale, out, out_strides, partials,
                leader, tl.program_id(0) % HEAD_TILES, None, ROWS, HEADS, ENTRIES, STAGES,
            )  # fmt: skip
    else:
        every = tl.arange(0, _SPREAD_ROWS)
        leads = tl.load(slots + every, every < num_rows, -1) >= 0
        leads &= tl.load(offsets + every, every < num_rows, 0) % ROWS == 0
        # A tile's later rows may reach one segment further than its leader.
        counts = tl.where(leads, _num_segments(sources, tl.load(positions + every, every < num_rows, 0) + ROWS - 1), 0)
        ends = tl.cumsum(counts, 0)
        for item in range(tl.program_id(0), tl.sum(counts) * HEAD_TILES, tl.num_programs(0)):
            unit = item // HEAD_TILES
            passed = tl.max(tl.where(ends <= unit, ends * 256 + every + 1, 0))  # The last row done, and where it ends.
            _attend_tile(
                q, q_strides, shape, sources, sinks, rows, num_rows, scale, out, out_strides, partials,
                passed % 256, item - unit * HEAD_TILES, unit - passed // 256, ROWS, HEADS, ENTRIES, STAGES,
            )  # fmt: skip


@triton.jit
def _merge(shape, sources, sinks, rows, out, out_strides, partials, CHANNELS: tl.constexpr, UNROLL: tl.constexpr):
    """Grid: (rows, heads, blocks of channels). `UNROLL` segments are loaded at once; missing ones count as empty."""
    await_inputs()
    slots, positions, _ = rows
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) + tl.arange(0, 1)
    count = tl.where(tl.load(slots + row) < 0, 0, _num_segments(sources, tl.load(positions + row)))
    channels = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    total = _empty(CHANNELS, 1)
    for start in range(0, count, UNROLL):
        segments = ()
        for i in tl.static_range(UNROLL):
            cell = (row * shape.num_heads + head) * partials.num_segments + start + i
            present = start + i < count
            top = tl.load(partials.tops + cell, present, _EMPTY)
            mass = tl.load(partials.masses + cell, present, 0.0)
            acc = tl.load(partials.accs + cell[None, :] * shape.body + channels, present, 0.0)
            segments += (top, mass, acc)  # type: ignore[assignment]
        for i in tl.static_range(UNROLL):
            total = _merged(total, (segments[3 * i], segments[3 * i + 1], segments[3 * i + 2]))
    result = _finished(total, sinks, head, head < shape.num_heads)
    pointers = out + row * out_strides[0] + head[None, :] * out_strides[1] + channels
    tl.store(pointers, result, channels < shape.value_width)


def _sources(keys: Paged | None, values: Paged | None, selected: Tensor | None, window: Window | None) -> _Sources:
    return _Sources(
        keys=None if keys is None else Cache.of(keys),
        value_cache=None if values is None else Cache.of(values),
        selected=selected,
        num_selected=tl.constexpr(0 if selected is None else selected.shape[1]),
        window=None if window is None else Cache.of(window.cache),
        window_size=tl.constexpr(0 if window is None else window.size),
        window_block=tl.constexpr(0 if window is None else window.block),
    )


def attend(
    workspace: Workspace,
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    *,
    keys: Paged | None,
    values: Paged | None = None,
    window: Window | None = None,
    selected: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    num_rows, num_heads, width = q.shape
    value_width = out.shape[2]
    group = num_heads if values is None else num_heads * width // values.width
    body = padded(value_width, 16)
    tail = padded(width - value_width, 16) if width > value_width else 0
    shape = _Heads(*map(tl.constexpr, (num_heads, group, width, value_width, body, tail)))
    sources = _sources(keys, values, selected, window)

    num_segments = _most_segments(num_listed_entries(keys, selected)) + (0 if window is None else 1)
    cells = num_rows, num_heads, num_segments
    partial_bytes_per_row = num_heads * num_segments * body * 4
    spread = padded(num_rows) <= min(_SPREAD_ROWS.value, SPREAD_BYTES // partial_bytes_per_row)
    tile = _tile(q.dtype, body, group, num_rows, spread)
    # Rows can share a tile only if they list the same entries.
    heads = min(padded(group), tile.lanes) if window is None and selected is None else tile.lanes
    head_tiles = num_heads // group * ceil_div(group, heads)
    num_programs = num_rows * head_tiles
    partials = None
    if spread:
        num_programs = min(num_programs * num_segments, card.current().num_sms * tile.residents)
        tops, masses, accs = workspace.take(
            (torch.float32, cells), (torch.float32, cells), (torch.float32, (*cells, body))
        )
        partials = _Partials(tops, masses, accs, num_segments)
    step = (rows.slots, rows.positions, rows.offsets)
    out_strides = out.stride()[:2]
    # Left alone, the compiler takes nearly all the registers that three residents could have.
    limits = {"maxnreg": 128} if tile.residents > 2 else {}
    launch(
        _attend, (num_programs,),
        q, q.stride()[:2], shape, sources, sinks, step, num_rows, scale * _LOG2E.value, out, out_strides, partials,
        HEAD_TILES=head_tiles, ROWS=tile.lanes // heads, HEADS=heads, ENTRIES=_block_entries(q.dtype),
        STAGES=tile.stages, num_warps=tile.warps, **limits,
    )  # fmt: skip
    if spread:
        channels = min(body, 128)
        launch(
            _merge, (num_rows, num_heads, body // channels), shape, sources, sinks, step, out, out_strides, partials,
            CHANNELS=channels, UNROLL=12, num_warps=1,
        )  # fmt: skip
