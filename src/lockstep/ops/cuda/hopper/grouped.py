"""Grouped-query attention with heads of 128 channels, which the R1 distils have.

A row's entries are cut into *segments* at fixed indices. Each has its own running softmax, and they are merged in order
in float32. With few rows the segments are *spread* over the card and a second kernel merges them. With many, one CUDA
block takes all of a tile's and merges them itself, with the same arithmetic.
"""

import math

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import Workspace, ceil_div, padded
from lockstep.ops.cuda.paged import page_bytes
from lockstep.ops.types import Paged, Rows
from lockstep.ops.workspace import SPREAD_BYTES

_WIDTH = 128
_BLOCK_ENTRIES = 128
_TILE_LANES = 128  # A lane is one head of one row.
_THREADS = 384
_TIERS = 7  # So many lengths of segment, each twice the one before. This affects the bits.
_SPREAD_ROWS = 128


def suits(q: Tensor, keys: Paged, values: Paged) -> bool:
    """This depends on the model and the card alone, so a row always gets the same kernel."""
    return (
        card.current().is_hopper
        and {q.dtype, keys.data.dtype, values.data.dtype} == {torch.bfloat16}
        and keys.num_coded == values.num_coded == 0
        and q.shape[2] == _WIDTH
        and _group(q, keys) <= _TILE_LANES
    )


def _group(q: Tensor, keys: Paged) -> int:
    """How many heads share a key."""
    return q.shape[1] * _WIDTH // keys.width


def _most_segments(num_entries: int) -> int:
    """As grouped.cuh counts them."""
    num_blocks = ceil_div(num_entries, _BLOCK_ENTRIES)
    return min((4 << tier) - 4 + ceil_div(num_blocks, 1 << tier) for tier in range(_TIERS))


def attend(workspace: Workspace, q: Tensor, keys: Paged, values: Paged, rows: Rows, scale: float, out: Tensor) -> None:
    num_rows, num_heads, _ = q.shape
    q_strides = q.stride(0), q.stride(1)
    out_strides = out.stride(0), out.stride(1)
    if any(size % 8 for size in (q.storage_offset(), out.storage_offset(), *q_strides, *out_strides)):
        raise ValueError("each head's query and output must start at a multiple of 16 bytes")
    group = _group(q, keys)
    num_segments = _most_segments(keys.capacity)
    partial_bytes_per_row = num_heads * num_segments * _WIDTH * 4
    spread = padded(num_rows) <= min(_SPREAD_ROWS, SPREAD_BYTES // partial_bytes_per_row)
    cells = (num_rows if spread else 0), num_heads, num_segments
    softmaxes, sums = workspace.take((torch.float32, (*cells, 2)), (torch.float32, (*cells, _WIDTH)))
    most_jobs = num_rows * (num_heads // group) * (num_segments if spread else 1)
    box_lines = math.gcd(keys.page_entries, 32)
    key_map, value_map = (driver.TensorMap.of(cache.data.transpose(0, 1), box_lines) for cache in (keys, values))
    schedule = {"HEADS": num_heads, "TIERS": _TIERS, "MAX_SEGMENTS": num_segments}
    driver.launch(
        "grouped", min(card.current().num_sms, most_jobs), _THREADS, driver.SHARED_BYTES,
        (
            keys.data, keys.table, keys.table.stride(0), values.data, values.table, values.table.stride(0),
            rows.slots, rows.positions, rows.offsets, num_rows, q, out, softmaxes, sums, workspace.arrivals,
            *q_strides, *out_strides, scale * math.log2(math.e),
        ),
        key_map, value_map,
        **schedule, BOX_LINES=box_lines, THREADS=_THREADS, SPREAD=spread, GROUP=group, TILE_ROWS=_TILE_LANES // group,
        PAGE=keys.page_entries, PAGE_BYTES=page_bytes(keys, values),
    )  # fmt: skip
    if spread:
        args = softmaxes, sums, rows.slots, rows.positions, out, *out_strides
        driver.launch("grouped_merge", num_rows * num_heads, 32, 0, args, **schedule)
