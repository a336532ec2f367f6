"""Deriving rows from a step's rows.

Attention reads its rows before it waits for the kernel before it. So rows that are written here must be followed by
`embed` or `copy`, which start nothing until the writer has ended.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.types import Rows, RowSplit, SlotTable

_BLOCK = 128


@triton.jit(do_not_specialize=["num_rows", "run_length", "shift", "filler"])
def _expand_rows(
    slots, positions, tokens, out_slots, out_positions, out_tokens, out_offsets, num_rows, run_length, shift, filler,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of the rows that are written)."""
    await_inputs(early=False)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = rows < num_rows
    sources = rows // run_length
    offsets = rows % run_length
    slot = tl.load(slots + sources, exists, -1)
    live = slot >= 0
    start = tl.maximum(tl.load(positions + sources, live, 0) + shift, 0)
    token = tl.where(offsets == 0, tl.load(tokens + sources, live, 0), filler)
    tl.store(out_slots + rows, slot, exists)
    tl.store(out_positions + rows, tl.where(live, start + offsets, 0), exists)
    tl.store(out_tokens + rows, tl.where(live, token, 0), exists)
    tl.store(out_offsets + rows, tl.where(live, offsets, 0), exists)


def expand_rows(rows: Rows, out: Rows, shift: int = 0, filler: int = 0) -> None:
    launch(
        _expand_rows, (ceil_div(len(out), _BLOCK),), rows.slots, rows.positions, rows.tokens, out.slots, out.positions,
        out.tokens, out.offsets, len(out), len(out) // len(rows), shift, filler, BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows", "share", "rank", "num_ranks"])
def _split_rows(
    slots, positions, tokens, offsets, own_slots, own_positions, own_tokens, own_offsets, sources, places, num_rows,
    share, rank, num_ranks, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of all ranks' rows, their padding included)."""
    await_inputs(early=False)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if INTERLEAVED:
        owner = rows % num_ranks
        within = tl.zeros_like(rows)
        place = rows // num_ranks
    else:
        half = share // 2
        block = rows // half
        owner = tl.minimum(block, 2 * num_ranks - 1 - block)
        within = rows % half
        place = block // num_ranks * half + within
    exists = rows < num_rows
    tl.store(places + rows, owner * share + place, exists)

    is_own = (owner == rank) & (rows < share * num_ranks)
    tl.store(sources + place, tl.where(exists, rows, 0), is_own)
    tl.store(own_slots + place, tl.load(slots + rows, exists, -1), is_own)
    tl.store(own_positions + place, tl.load(positions + rows, exists, 0), is_own)
    tl.store(own_tokens + place, tl.load(tokens + rows, exists, 0), is_own)
    tl.store(own_offsets + place, tl.minimum(tl.load(offsets + rows, exists, 0), within), is_own)


def split_rows(rows: Rows, split: RowSplit) -> None:
    own = split.rows
    launch(
        _split_rows, (ceil_div(len(own) * split.num_ranks, _BLOCK),), rows.slots, rows.positions, rows.tokens,
        rows.offsets, own.slots, own.positions, own.tokens, own.offsets, split.sources, split.places, len(rows),
        len(own), split.rank, split.num_ranks, INTERLEAVED=split.interleaved, BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _next_tokens(tokens, stride, slots, positions, out, num_rows, BLOCK: tl.constexpr):
    """Grid: (blocks of rows)."""
    await_inputs(early=False)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = rows < num_rows
    slot = tl.load(slots + rows, exists, -1).to(tl.int64)
    position = tl.load(positions + rows, exists, 0)
    tl.store(out + rows, tl.load(tokens + slot * stride + position + 1, slot >= 0, 0), exists)


def next_tokens(table: SlotTable, rows: Rows, out: Tensor) -> None:
    launch(
        _next_tokens, (ceil_div(len(rows), _BLOCK),), table.tokens, table.tokens.stride(0), rows.slots, rows.positions,
        out, len(rows), BLOCK=_BLOCK,
    )  # fmt: skip
