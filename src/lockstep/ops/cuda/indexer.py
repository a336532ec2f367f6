"""The indexer: score every visible entry, then keep each row's best."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card, fp8
from lockstep.ops.cuda.hopper import indexer as hopper
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.norm_rope import load_frequencies, rope_argument, rotated
from lockstep.ops.cuda.paged import Cache, find_cells, hadamard, read, rounded_like
from lockstep.ops.cuda.primitives import LOWEST, await_inputs, dot, ordered, power_of_two
from lockstep.ops.types import Candidates, Paged, Rope, Rows
from lockstep.ops.workspace import SCORE_BYTES, score_widths

_HIGHEST = tl.constexpr(2**31 - 1)
_SCORED_BLOCKS = 256  # At a time.
_PREPARED_HEADS = 16
_ALIGNED_ROWS = 16  # Batches start at multiples of this, since Triton compiles a kernel for each alignment.


class _Listed(NamedTuple):
    """`Candidates` as a kernel argument. A row's entries are then scored and chosen by their *place* in its blocks."""

    blocks: Tensor
    lasts: Tensor  # Gets each row's last place.
    num_blocks: tl.constexpr
    block_entries: tl.constexpr

    @classmethod
    def of(cls, candidates: Candidates, batch: slice, lasts: Tensor) -> "_Listed":
        blocks = candidates.blocks[batch]
        return cls(blocks, lasts, tl.constexpr(blocks.shape[1]), tl.constexpr(candidates.block_entries))


@triton.jit
def _entries_at(among, row, places):
    blocks = tl.load(among.blocks + row * among.num_blocks + places // among.block_entries)
    return blocks * among.block_entries + places % among.block_entries


@triton.jit
def _num_visible(slots, positions, row, STRIDE: tl.constexpr):
    return tl.where(tl.load(slots + row) < 0, 0, (tl.load(positions + row) + 1) // STRIDE)


@triton.jit
def _prepare_queries(
    q, q_strides, rope, keys, positions, most_unscored, weights, weights_stride, codes, scaled_weights,
    NUM_HEADS: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, blocks of heads). Rotate the queries and round them as the keys are: in place, or into `codes`."""
    frequencies = load_frequencies(rope, CHANNELS)
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)  # The step's rows may be read before the wait.
    await_inputs()
    if (position + 1) // keys.stride <= most_unscored:
        return
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channels = tl.arange(0, CHANNELS)[None, :]
    mask = (heads < NUM_HEADS) & (channels < keys.width)
    cells = q + row * q_strides[0] + heads * q_strides[1] + channels
    queries = tl.load(cells, mask, 0.0).to(tl.float32)
    if codes is not None:
        shares = tl.load(weights + row * weights_stride + heads)
    if rope is not None:
        queries = rotated(queries, rope, frequencies, position)
    if keys.is_fp4:
        queries = rounded_like(keys, queries)
    if keys.hadamard:
        queries = hadamard(queries)
    if keys.hadamard or codes is not None:  # FP4 values keep all their bits.
        CODE: tl.constexpr = keys.codes.dtype.element_ty if codes is None else codes.dtype.element_ty
        exponents = fp8.covering_exponent(tl.max(tl.abs(queries), 1))[:, None]
        rounded = fp8.encode(queries * power_of_two(254 - exponents), CODE)
        queries = fp8.decode(rounded) * power_of_two(exponents)
    if codes is None:
        tl.debug_barrier()
        tl.store(cells, queries, mask)
    else:
        tl.store(codes + (row * NUM_HEADS + heads) * CHANNELS + channels, rounded)
        tl.store(scaled_weights + row * NUM_HEADS + heads, shares * power_of_two(exponents))


@triton.jit
def _score(
    q, q_strides, weights, weights_stride, keys, slots, positions, scores, scores_stride, count, among,
    NUM_HEADS: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, ENTRIES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, programs), which take turns at a row's blocks of entries. Scores are stored as ordered keys."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    visible = _num_visible(slots, positions, row, keys.stride)
    if among is not None:  # The last block is the newest, and may be short.
        in_last_block = (visible + among.block_entries - 1) % among.block_entries + 1
        visible = tl.minimum(visible, (among.num_blocks - 1) * among.block_entries + in_last_block)
        tl.store(among.lasts + row, visible - 1, tl.program_id(1) == 0)
    if (visible <= count) | (visible <= tl.program_id(1) * ENTRIES):
        return
    heads = tl.arange(0, HEADS)[None, :]
    channels = tl.arange(0, CHANNELS)[:, None]
    mask = (heads < NUM_HEADS) & (channels < keys.width)
    queries = tl.load(q + row * q_strides[0] + heads * q_strides[1] + channels, mask, 0.0)
    shares = tl.load(weights + row * weights_stride + heads, heads < NUM_HEADS, 0.0)
    for start in tl.range(tl.program_id(1) * ENTRIES, visible, tl.num_programs(1) * ENTRIES, num_stages=STAGES):
        entries = start + tl.arange(0, ENTRIES)
        wanted = tl.minimum(entries, visible - 1)
        if among is not None:
            wanted = _entries_at(among, row, wanted)
        k = read(keys, find_cells(keys, slot, wanted), 0, 0, keys.width, CHANNELS, queries.dtype)
        logits = dot(k, queries, None)
        total = tl.sum(tl.maximum(logits, 0.0) * shares, 1)
        tl.store(scores + row * scores_stride + entries, ordered(total), entries < visible)


@triton.jit
def _load_scores(scores, entries, visible):
    # The mask is rounded up so that the load is vectorised.
    return tl.where(entries < visible, tl.load(scores + entries, entries < (visible + 15) // 16 * 16), LOWEST)


@triton.jit
def _keep(
    scores, scores_stride, slots, positions, out, count, STRIDE: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """Grid: (rows). Find the score of the last place two bits at a time, then list the entries that reach it."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    visible = _num_visible(slots, positions, row, STRIDE)
    scores += row * scores_stride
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


@triton.jit
def _score_blocks(
    scores, scores_stride, slots, positions, block_scores, block_stride, lasts, count,
    STRIDE: tl.constexpr, BLOCK_ENTRIES: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, programs). A block gets the score of its best entry, and the newest one a score above all."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    newest = (_num_visible(slots, positions, row, STRIDE) + BLOCK_ENTRIES - 1) // BLOCK_ENTRIES - 1
    tl.store(lasts + row, newest, tl.program_id(1) == 0)
    if newest < count:
        return
    scores += row * scores_stride
    for start in range(tl.program_id(1) * BLOCKS, newest + 1, tl.num_programs(1) * BLOCKS):
        blocks = start + tl.arange(0, BLOCKS)
        entries = blocks[:, None] * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)[None, :]
        best = tl.minimum(tl.max(tl.load(scores + entries, blocks[:, None] < newest, 0), 1), _HIGHEST - 1)
        cells = block_scores + row * block_stride + blocks
        tl.store(cells, tl.where(blocks == newest, _HIGHEST, best), blocks <= newest)


@triton.jit
def _places_to_entries(out, count, among, BLOCK: tl.constexpr):
    """Grid: (rows)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    places = tl.load(out + row * count + index, index < count, -1)
    tl.store(out + row * count + index, _entries_at(among, row, tl.maximum(places, 0)), places >= 0)


def select(
    workspace: Workspace,
    q: Tensor,
    weights: Tensor,
    keys: Paged,
    rows: Rows,
    out: Tensor,
    among: Candidates | None,
    nominate: Candidates | None,
    rope: Rope | None,
) -> None:
    """Rows are taken in batches, whose scores fit in the workspace."""
    if keys.capacity >= 2**21:
        raise ValueError(f"the indexer ranks fewer than {2**21} entries, but a slot can hold {keys.capacity}")
    num_rows = len(q)
    stride, block_stride = score_widths(keys, among, nominate)
    batch_rows = SCORE_BYTES // (4 * (stride + block_stride))
    if batch_rows > _ALIGNED_ROWS:
        batch_rows -= batch_rows % _ALIGNED_ROWS
    batch_rows = min(batch_rows, num_rows)
    scores, block_scores, lasts = workspace.take(
        (torch.int32, (batch_rows, stride)), (torch.int32, (batch_rows, block_stride)), (torch.int32, (batch_rows,))
    )
    in_fp8 = hopper.scores_in_fp8(q, keys) and among is None
    most_unscored = min(out.shape[1], nominate.capacity) if nominate else out.shape[1]
    queries, weights = _prepare(workspace, q, weights, keys, rows, rope, most_unscored, in_fp8=in_fp8)

    for first_row in range(0, num_rows, batch_rows):
        batch = slice(first_row, first_row + batch_rows)
        own = Rows(rows.slots[batch], rows.positions[batch], rows.tokens[batch], rows.offsets[batch])
        keep = partial(_keep_best, q, own.slots)
        listed = _Listed.of(among, batch, lasts) if among else None
        if in_fp8:
            hopper.score(queries[batch], weights[batch], keys, own, most_unscored, scores)
        else:
            _launch_score(queries[batch], weights[batch], keys, own, most_unscored, scores, listed)
        if listed:
            keep(scores, lasts, 1, out[batch])
            launch(_places_to_entries, (len(own),), out[batch], out.shape[1], listed, BLOCK=padded(out.shape[1]))
        else:
            keep(scores, own.positions, keys.stride, out[batch])
        if nominate:
            launch(
                _score_blocks, _grid(len(own), ceil_div(block_stride, _SCORED_BLOCKS)),
                scores, stride, own.slots, own.positions, block_scores, block_stride, lasts, nominate.blocks.shape[1],
                STRIDE=keys.stride, BLOCK_ENTRIES=nominate.block_entries, BLOCKS=_SCORED_BLOCKS,
            )  # fmt: skip
            keep(block_scores, lasts, 1, nominate.blocks[batch])


def _prepare(
    workspace: Workspace,
    q: Tensor,
    weights: Tensor,
    keys: Paged,
    rows: Rows,
    rope: Rope | None,
    most_unscored: int,
    *,
    in_fp8: bool,
) -> tuple[Tensor, Tensor]:
    """The queries and the weights to score with."""
    if rope is None and not keys.rounds_queries:
        return q, weights
    num_rows, num_heads, width = q.shape
    codes = workspace.take_more(torch.float8_e4m3fn, tuple(q.shape)) if in_fp8 else None
    scaled_weights = workspace.take_more(torch.float32, (num_rows, num_heads)) if in_fp8 else None
    launch(
        _prepare_queries, (num_rows, ceil_div(num_heads, _PREPARED_HEADS)),
        q, q.stride()[:2], rope_argument(rope), Cache.of(keys), rows.positions, most_unscored,
        weights, weights.stride(0), codes, scaled_weights,
        NUM_HEADS=num_heads, HEADS=_PREPARED_HEADS, CHANNELS=padded(width, 16),
    )  # fmt: skip
    return (q, weights) if codes is None or scaled_weights is None else (codes, scaled_weights)


def _grid(num_rows: int, most_per_row: int) -> tuple[int, int]:
    """Few rows get enough programs each to fill the card."""
    return num_rows, min(ceil_div(4 * card.current().num_sms, num_rows), most_per_row)


def _launch_score(
    q: Tensor, weights: Tensor, keys: Paged, rows: Rows, most_unscored: int, scores: Tensor, among: _Listed | None
) -> None:
    num_rows, num_heads, width = q.shape
    entries, stages = (128, 3) if card.current().is_hopper and q.dtype != torch.float32 else (32, 1)
    launch(
        _score, _grid(num_rows, ceil_div(scores.shape[1], entries)),
        q, q.stride()[:2], weights, weights.stride(0), Cache.of(keys), rows.slots, rows.positions,
        scores, scores.stride(0), most_unscored, among,
        NUM_HEADS=num_heads, HEADS=padded(num_heads, 16), CHANNELS=padded(width, 16), ENTRIES=entries, STAGES=stages,
    )  # fmt: skip


def _keep_best(q: Tensor, slots: Tensor, scores: Tensor, positions: Tensor, stride: int, out: Tensor) -> None:
    """List the best of the first (position + 1) // `stride` scores, for each row of a batch of `q`."""
    if hopper.has_kernels(q):
        hopper.keep(scores, slots, positions, stride, out, len(q))
        return
    launch(
        _keep, (len(out),), scores, scores.stride(0), slots, positions, out, out.shape[1],
        STRIDE=stride, BLOCK=8192 if card.current().is_hopper else 2048, num_warps=16,
    )  # fmt: skip
