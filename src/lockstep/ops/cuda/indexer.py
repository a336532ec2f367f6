"""The indexer: score every visible entry, then keep each row's best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.paged import Cache, find_cells, read
from lockstep.ops.cuda.primitives import LOWEST, await_inputs, dot, ordered
from lockstep.ops.types import Paged, Rows
from lockstep.ops.workspace import SCORE_BYTES


@triton.jit
def _num_visible(slots, positions, row, STRIDE: tl.constexpr):
    return tl.where(tl.load(slots + row) < 0, 0, (tl.load(positions + row) + 1) // STRIDE)


@triton.jit(do_not_specialize=["first_row"])
def _score(
    q, q_strides, weights, weights_stride, keys, slots, positions, first_row, scores, scores_stride, count,
    NUM_HEADS: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, ENTRIES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, programs), which take turns at a row's blocks of entries. Scores are stored as ordered keys."""
    await_inputs()
    row = (first_row + tl.program_id(0)).to(tl.int64)
    slot = tl.load(slots + row)
    visible = _num_visible(slots, positions, row, keys.stride)
    if (visible <= count) | (visible <= tl.program_id(1) * ENTRIES):
        return
    heads = tl.arange(0, HEADS)[None, :]
    channels = tl.arange(0, CHANNELS)[:, None]
    mask = (heads < NUM_HEADS) & (channels < keys.width)
    queries = tl.load(q + row * q_strides[0] + heads * q_strides[1] + channels, mask, 0.0)
    shares = tl.load(weights + row * weights_stride + heads, heads < NUM_HEADS, 0.0)
    for start in tl.range(tl.program_id(1) * ENTRIES, visible, tl.num_programs(1) * ENTRIES, num_stages=STAGES):
        entries = start + tl.arange(0, ENTRIES)
        k = read(
            keys, find_cells(keys, slot, tl.minimum(entries, visible - 1)), 0, 0, keys.width, CHANNELS, queries.dtype
        )
        logits = dot(k, queries, None)
        total = tl.sum(tl.maximum(logits, 0.0) * shares, 1)
        tl.store(scores + tl.program_id(0) * scores_stride + entries, ordered(total), entries < visible)


@triton.jit
def _load_scores(scores, entries, visible):
    # The mask is rounded up so that the load is vectorised.
    return tl.where(entries < visible, tl.load(scores + entries, entries < (visible + 15) // 16 * 16), LOWEST)


@triton.jit(do_not_specialize=["first_row"])
def _keep(
    scores, scores_stride, slots, positions, first_row, out, count, STRIDE: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Grid: (rows). Find the score of the last place two bits at a time, then list the entries that reach it."""
    await_inputs()
    row = (first_row + tl.program_id(0)).to(tl.int64)
    visible = _num_visible(slots, positions, row, STRIDE)
    scores += tl.program_id(0) * scores_stride
    out += row * count
    if visible <= count:
        for start in range(0, count, BLOCK):
            entries = start + tl.arange(0, BLOCK)
            tl.store(out + entries, tl.where(entries < visible, entries, -1), entries < count)
        return

    # `reaching` >= count scores are at least `floor`, and `beyond` < count of them are at least floor + 4 * step.
    floor = tl.full((), LOWEST, tl.int32)
    step = 1 << 30
    reaching = visible
    beyond = 0
    while (step > 0) & (reaching > count):
        tallies = tl.zeros((BLOCK,), tl.int64)  # Three counts of 21 bits.
        for start in tl.range(0, visible, BLOCK, num_stages=4):
            keys = _load_scores(scores, start + tl.arange(0, BLOCK), visible)
            upper = tl.where(keys >= floor + step + step + step, 1 | 1 << 21 | 1 << 42, 1 | 1 << 21)
            tallies += tl.where(keys >= floor + step + step, upper, (keys >= floor + step).to(tl.int64))
        tally = tl.sum(tallies)
        for i in tl.static_range(3):
            number = ((tally >> (21 * i)) & (2**21 - 1)).to(tl.int32)
            floor += tl.where(number >= count, step, 0)
            reaching = tl.where(number >= count, number, reaching)
            beyond = tl.where(number >= count, beyond, tl.maximum(beyond, number))
        step >>= 2

    num_ties = tl.where(reaching == count, count, count - beyond)  # Places open to scores equal to `floor`.
    seen = tl.zeros((), tl.int64)  # Two counts: entries above `floor`, and in the high half those at it.
    for start in range(0, visible, BLOCK):
        entries = start + tl.arange(0, BLOCK)
        keys = _load_scores(scores, entries, visible)
        marks = (keys > floor).to(tl.int64) + ((keys == floor).to(tl.int64) << 32)
        running = seen + tl.cumsum(marks, 0)
        above = running.to(tl.int32)
        ties = (running >> 32).to(tl.int32)
        kept = (keys > floor) | ((keys == floor) & (ties <= num_ties))
        tl.store(out + above + tl.minimum(ties, num_ties) - 1, entries, kept)
        seen += tl.sum(marks)


def select(workspace: Workspace, q: Tensor, weights: Tensor, keys: Paged, rows: Rows, out: Tensor) -> None:
    num_rows, num_heads, width = q.shape
    count = out.shape[1]
    if keys.capacity >= 2**21:
        raise ValueError(f"the indexer ranks fewer than {2**21} entries, but a slot can hold {keys.capacity}")
    stride = ceil_div(keys.capacity, 16) * 16
    batch = min(num_rows, SCORE_BYTES // (4 * stride))
    (scores,) = workspace.take((torch.int32, (batch, stride)))
    gpu = card.current()
    entries, stages = (128, 3) if gpu.is_hopper and q.dtype != torch.float32 else (32, 1)
    for first_row in range(0, num_rows, batch):
        size = min(batch, num_rows - first_row)
        launch(
            _score, (size, min(ceil_div(4 * gpu.num_sms, size), ceil_div(stride, entries))),
            q, q.stride()[:2], weights, weights.stride(0), Cache.of(keys), rows.slots, rows.positions, first_row,
            scores, stride, count,
            NUM_HEADS=num_heads, HEADS=padded(num_heads, 16), CHANNELS=padded(width, 16), ENTRIES=entries,
            STAGES=stages,
        )  # fmt: skip
        if gpu.is_hopper and q.dtype == torch.bfloat16:
            threads = 1024 if padded(num_rows) <= 256 else 256
            rest = slice(first_row, None)
            fields = scores, rows.slots[rest], rows.positions[rest], out[rest], stride, count, keys.stride
            driver.launch("keep", size, threads, 8500, fields, THREADS=threads)
            continue
        launch(
            _keep, (size,), scores, stride, rows.slots, rows.positions, first_row, out, count,
            STRIDE=keys.stride, BLOCK=8192 if gpu.is_hopper else 2048, num_warps=16,
        )  # fmt: skip
