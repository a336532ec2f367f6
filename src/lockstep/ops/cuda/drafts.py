"""Writing each slot's drafts."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.types import DraftTable, Rows, SlotTable

_BLOCK = 128


@triton.jit(do_not_specialize=["num_slots", "depth", "num_cursors"])
def _begin_drafts(
    tokens, stride, lengths, counts, matches, sources, num_slots, depth, slots, positions, cursor_tokens, offsets,
    num_cursors, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of indices). An index stands for a cell of `sources`, for a slot and for a cursor."""
    await_inputs(early=False)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    zeros = tl.zeros_like(index)
    tl.store(counts + index, zeros, index < num_slots)
    tl.store(matches + index, zeros, index < num_slots)
    tl.store(sources + index, zeros, index < num_slots * depth)

    exists = index < num_cursors
    slot = tl.load(slots + index, exists, -1).to(tl.int64)
    length = tl.load(lengths + slot, slot >= 0, 0)
    tl.store(positions + index, length, exists)
    tl.store(cursor_tokens + index, tl.load(tokens + slot * stride + length, slot >= 0, 0), exists)
    tl.store(offsets + index, zeros, exists)


def begin_drafts(table: SlotTable, drafts: DraftTable, cursors: Rows) -> None:
    num_indices = max(drafts.sources.numel(), len(cursors))
    launch(
        _begin_drafts, (ceil_div(num_indices, _BLOCK),), table.tokens, table.tokens.stride(0), table.lengths,
        drafts.counts, drafts.matches, drafts.sources, len(drafts.counts), drafts.depth, cursors.slots,
        cursors.positions, cursors.tokens, cursors.offsets, len(cursors), BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["depth", "num_cursors"])
def _append_draft(
    tokens, stride, lengths, counts, confidences, draft_logprobs, depth, slots, positions, drawn, logprobs,
    confidence_logits, num_cursors, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of cursors)."""
    await_inputs(early=False)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + rows, rows < num_cursors, -1).to(tl.int64)
    count = tl.load(counts + slot, slot >= 0, 0)
    appends = (slot >= 0) & (count < depth)
    position = tl.load(lengths + slot, appends, 0) + 1 + count
    logprob = tl.load(logprobs + rows, appends, 0.0)
    if confidence_logits is None:
        confidence = tl.exp(logprob)
    else:
        confidence = 1.0 / (1.0 + tl.exp(-tl.load(confidence_logits + rows, appends, 0.0)))
    tl.debug_barrier()  # Several threads may hold one cursor, and each has to read its count before one writes it.
    tl.store(tokens + slot * stride + position, tl.load(drawn + rows, appends, 0), appends)
    tl.store(draft_logprobs + slot * depth + count, logprob, appends)
    tl.store(confidences + slot * depth + count, confidence, appends)
    tl.store(counts + slot, count + 1, appends)
    tl.store(positions + rows, position, appends)


def append_draft(
    table: SlotTable, drafts: DraftTable, cursors: Rows, logprobs: Tensor, confidence_logits: Tensor | None = None
) -> None:
    launch(
        _append_draft, (ceil_div(len(cursors), _BLOCK),), table.tokens, table.tokens.stride(0), table.lengths,
        drafts.counts, drafts.confidences, drafts.logprobs, drafts.depth, cursors.slots, cursors.positions,
        cursors.tokens, logprobs, confidence_logits, len(cursors), BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["depth", "min_match", "max_match"])
def _append_lookup(
    tokens, stride, lengths, counts, matches, sources, confidences, depth, slots, ends, sizes, min_match, max_match,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """Grid: (slots)."""
    await_inputs(early=False)
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    size = tl.load(sizes + row)
    if (slot < 0) | (size < min_match):
        return
    end = tl.load(ends + row)
    length = tl.load(lengths + slot)
    count = tl.load(counts + slot)
    index = tl.arange(0, DEPTH)
    history = tokens + slot * stride
    cells = slot * depth + index
    continuation = tl.load(history + end + 1 + index % (length - end))
    confidence = 1.0 - tl.div_rn(tl.full((DEPTH,), 1.0, tl.float32), (size + index + 1).to(tl.float32))

    drafted = index < count
    differs = tl.load(history + length + 1 + index, drafted, -1) != continuation
    num_agreed = tl.min(tl.where(differs, index, count))
    drafter_is_surer = tl.load(confidences + cells, drafted, 0.0) > confidence
    drafter_prevails = drafted & (index == num_agreed) & (drafter_is_surer | (size < max_match))
    stands = tl.max(drafter_prevails.to(tl.int32)) == 0

    looked_up = (index >= num_agreed) & (index < depth) & stands
    tl.debug_barrier()  # Several threads may hold one draft, and each has to read it before one writes it.
    tl.store(history + length + 1 + index, continuation, looked_up)
    tl.store(confidences + cells, confidence, looked_up)
    tl.store(sources + cells, tl.full((DEPTH,), 1, tl.int32), looked_up)
    tl.store(counts + slot, tl.where(stands, depth, count))
    tl.store(matches + slot, size)


def append_lookup(
    table: SlotTable, drafts: DraftTable, slots: Tensor, ends: Tensor, sizes: Tensor, min_match: int, max_match: int
) -> None:
    launch(
        _append_lookup, (len(slots),), table.tokens, table.tokens.stride(0), table.lengths, drafts.counts,
        drafts.matches, drafts.sources, drafts.confidences, drafts.depth, slots, ends, sizes, max(min_match, 1),
        max_match, DEPTH=padded(drafts.depth, 32), num_warps=1,
    )  # fmt: skip
