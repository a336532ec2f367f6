"""Finding where a request's last tokens occurred before.

A *match* is one int64: its size above the position where it ends. So the largest is the longest, and then the latest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import Workspace, launch
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.types import SlotTable
from lockstep.ops.workspace import LOOKUP_PARTS

_BLOCK = 1024


@triton.jit(do_not_specialize=["longest"])
def _search(tokens, stride, lengths, slots, longest, matches, BLOCK: tl.constexpr):
    """Grid: (slots, parts). The parts take a history's blocks in turn, and each leaves its best match."""
    await_inputs()
    row = tl.program_id(0)
    part = tl.program_id(1)
    num_parts = tl.num_programs(1)
    slot = tl.load(slots + row).to(tl.int64)
    length = tl.load(lengths + slot, slot >= 0, 0)
    tokens += slot * stride
    best = tl.zeros((BLOCK,), tl.int64)
    for start in range(part * BLOCK, length, num_parts * BLOCK):
        ends = start + tl.arange(0, BLOCK)
        agrees = ends < length
        sizes = tl.zeros((BLOCK,), tl.int64)
        for back in range(tl.minimum(longest, length)):
            earlier = tl.load(tokens + ends - back, agrees & (ends >= back), -1)
            agrees &= earlier == tl.load(tokens + length - back)
            sizes += agrees.to(tl.int64)
        best = tl.maximum(best, tl.where(sizes > 0, (sizes << 32) + ends, 0))
    tl.store(matches + row * num_parts + part, tl.max(best))


@triton.jit
def _take_best(matches, ends, sizes, PARTS: tl.constexpr):
    """Grid: (slots)."""
    await_inputs()
    row = tl.program_id(0)
    match = tl.max(tl.load(matches + row * PARTS + tl.arange(0, PARTS)))
    tl.store(ends + row, match.to(tl.int32))
    tl.store(sizes + row, (match >> 32).to(tl.int32))


def match_ngram(
    workspace: Workspace, table: SlotTable, slots: Tensor, longest: int, ends: Tensor, sizes: Tensor
) -> None:
    grid = len(slots), LOOKUP_PARTS
    (matches,) = workspace.take((torch.int64, grid))
    launch(_search, grid, table.tokens, table.tokens.stride(0), table.lengths, slots, longest, matches, BLOCK=_BLOCK)
    launch(_take_best, (len(slots),), matches, ends, sizes, PARTS=LOOKUP_PARTS, num_warps=1)
