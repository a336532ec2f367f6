"""Engram: hashing n-grams, reading their rows from pinned host memory, and the gated write to the residual streams."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.fp8 import decode, readable
from lockstep.ops.cuda.launch import launch, padded
from lockstep.ops.cuda.paged import Cache, find_cells, locate
from lockstep.ops.cuda.primitives import await_inputs, power_of_two, repeat
from lockstep.ops.types import TABLE_GROUP, HostTable, NgramHashes, Paged, Rows

_GROUP = tl.constexpr(TABLE_GROUP)


@triton.jit
def _hash_ngrams(
    folded, vocab_size, pad_token, multipliers, moduli, first_rows, history, rows, out,
    NUM_HASHES: tl.constexpr, LONGEST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (rows). Tokens of the row's own run come from the rows, so no program reads what another writes."""
    await_inputs()
    slots, positions, tokens, offsets = rows
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    offset = tl.load(offsets + row)
    hashes = tl.arange(0, BLOCK)
    exists = hashes < NUM_HASHES
    if slot < 0:
        tl.store(out + row * NUM_HASHES + hashes, -1, exists)
        return
    total = tl.zeros((BLOCK,), tl.int64)
    for back in tl.static_range(LONGEST):
        is_cached = (back > offset) & (back <= position)
        cell = find_cells(history, slot, position - back, is_cached)
        cached = tl.load(locate(history, history.data, cell, 1), is_cached, 0.0).to(tl.int32)
        token = tl.where(is_cached, cached, tl.load(tokens + row - back, back <= offset, pad_token))
        number = tl.load(folded + tl.minimum(tl.maximum(token, 0), vocab_size - 1)).to(tl.int64)
        total ^= number * tl.load(multipliers + hashes * LONGEST + back, exists, 0)
    within = total % tl.load(moduli + hashes, exists, 1).to(tl.int64)
    tl.store(out + row * NUM_HASHES + hashes, tl.load(first_rows + hashes, exists) + within.to(tl.int32), exists)
    own_cell = find_cells(history, slot, position)
    tl.store(locate(history, history.data, own_cell, 1), tl.load(tokens + row).to(tl.float32))


def hash_ngrams(hashes: NgramHashes, history: Paged, rows: Rows, out: Tensor) -> None:
    num_hashes, longest = hashes.multipliers.shape
    launch(
        _hash_ngrams, (len(rows),),
        hashes.folded, len(hashes.folded), hashes.pad_token, hashes.multipliers, hashes.moduli, hashes.first_rows,
        Cache.of(history), (rows.slots, rows.positions, rows.tokens, rows.offsets), out,
        NUM_HASHES=num_hashes, LONGEST=longest, BLOCK=padded(num_hashes, 32), num_warps=1,
    )  # fmt: skip


@triton.jit
def _fetch_rows(codes, scales, indices, out, out_strides, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (rows, hashes). A warp for each row of the table, so that all wait for the bus at once."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices + row * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    channels = tl.arange(0, BLOCK)[None, :]
    groups = tl.arange(0, BLOCK // _GROUP)[None, :]
    exponents = tl.load(scales + index * (WIDTH // _GROUP) + groups, (index >= 0) & (groups < WIDTH // _GROUP), 0)
    values = decode(tl.load(codes + index * WIDTH + channels, (index >= 0) & (channels < WIDTH), 0.0))
    cells = out + row * out_strides[0] + tl.program_id(1) * out_strides[1] + channels
    tl.store(cells, values * repeat(power_of_two(exponents), _GROUP), channels < WIDTH)


def fetch_rows(table: HostTable, indices: Tensor, out: Tensor) -> None:
    width = out.shape[2]
    launch(
        _fetch_rows, tuple(indices.shape), readable(table.codes), table.scales, indices, out, out.stride()[:2],
        WIDTH=width, BLOCK=padded(width), num_warps=1,
    )  # fmt: skip


@triton.jit
def _engram_write(streams, strides, memory, memory_strides, weights, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (rows, streams)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    stream = tl.program_id(1)
    channels = tl.arange(0, BLOCK)
    inside = channels < HIDDEN
    cells = streams + row * strides[0] + stream * strides[1] + channels
    memory += row * memory_strides[0]
    x = tl.load(cells, inside, 0.0)
    key = tl.load(memory + stream * memory_strides[1] + channels, inside, 0.0).to(tl.float32)
    value = tl.load(memory + 4 * memory_strides[1] + channels, inside, 0.0).to(tl.float32)
    score = tl.sum(x * tl.load(weights + stream * HIDDEN + channels, inside, 0.0) * key)
    score *= tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * tl.rsqrt(tl.sum(key * key) / HIDDEN + eps) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6, tl.PropagateNan.ALL))
    gate = 1.0 / (1.0 + tl.exp(tl.where(score < 0.0, root, -root)))
    tl.store(cells, x + gate * value, inside)


def engram_write(streams: Tensor, memory: Tensor, weights: Tensor, eps: float) -> None:
    num_rows, num_streams, hidden = streams.shape
    launch(
        _engram_write, (num_rows, num_streams),
        streams, streams.stride()[:2], memory, memory.stride()[:2], weights, float(eps),
        HIDDEN=hidden, BLOCK=padded(hidden), num_warps=8,
    )  # fmt: skip
