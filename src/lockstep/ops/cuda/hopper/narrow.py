"""Attention to a window or to selected entries, in narrow tiles of 16 heads, with the rotations before and after it.

Each block of 64 entries has its own softmax. Its sums are rounded to bfloat16, and merged in order in float32. With few
rows the blocks are *spread* over the card and a second kernel merges them. With many, one CUDA block takes all of a
tile's and merges them in registers, with the same arithmetic.
"""

import math

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, sources
from lockstep.ops.cuda.launch import Workspace, ceil_div
from lockstep.ops.types import HeadRotation, Paged, Rows, Window
from lockstep.ops.workspace import NARROW_PARTIAL_BYTES, NARROW_SPREAD_TILES, num_listed_entries

_WIDTH = 512
_ROTATED_PAIRS = 32
_BLOCK_ENTRIES = 64
_TILE_HEADS = 16
_THREADS = 256
_RESIDENT_BYTES = 113 * 1024
_OTHER_SHARED_BYTES = 37 * 1024
_RESIDENTS = 2  # CUDA blocks on an SM.
_MERGE_THREADS = 128
_TILE_PIECES = _TILE_HEADS * _WIDTH // 4


def suits(
    q: Tensor,
    out: Tensor,
    window: Window | None,
    keys: Paged | None,
    rotation: HeadRotation | None,
) -> bool:
    """This depends on the model and the card alone, so a row always gets the same kernel."""
    _, num_heads, width = q.shape
    if rotation is not None and not (width == _WIDTH and _is_published(rotation)):
        return False
    if window is None or not window.cache.num_coded:
        return False
    return num_heads <= _TILE_HEADS and sources.are_readable(q, out, keys, window)


def _is_published(rotation: HeadRotation) -> bool:
    norm = rotation.norm
    if norm is not None and (norm.width != _WIDTH or norm.weight is not None or norm.bias is not None):
        return False
    shape = _WIDTH - 2 * _ROTATED_PAIRS, _ROTATED_PAIRS, True, rotation.queries.magnitude
    return all(
        (rope.start, len(rope.frequencies), rope.interleaved, rope.magnitude) == shape
        for rope in (rotation.queries, rotation.results)
    )


def _stage_bytes(width: int, storage: dict[str, int]) -> int:
    """The size of narrow_operands.cuh's `Stage`."""
    line_bytes = 2 * width - storage["CODED"] + 16
    num_groups = 32 if storage["FP4"] else _WIDTH // storage["GROUP"]
    return _BLOCK_ENTRIES * (line_bytes + 2 * num_groups)


def attend(
    workspace: Workspace,
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    window: Window | None,
    keys: Paged | None,
    selected: Tensor | None,
    sinks: Tensor | None,
    rotation: HeadRotation | None,
) -> None:
    sources.check_alignment(q, out)
    num_rows, num_heads, width = q.shape
    num_tiles = num_rows * ceil_div(num_heads, _TILE_HEADS)
    window_blocks = 0 if window is None else ceil_div(window.size + window.block, _BLOCK_ENTRIES)
    max_blocks = window_blocks + ceil_div(num_listed_entries(keys, selected), _BLOCK_ENTRIES)
    spread = num_tiles <= NARROW_SPREAD_TILES
    num_parts = 1
    storage = sources.constants(keys, window)
    stage_bytes = _stage_bytes(width, storage)
    num_stages = 2 if 2 * stage_bytes + _OTHER_SHARED_BYTES <= _RESIDENT_BYTES else 1
    shared_bytes = num_stages * stage_bytes + _OTHER_SHARED_BYTES
    partials = None
    if spread:
        num_parts = min(max_blocks, _RESIDENTS * card.current().num_sms // num_tiles)
        (partials,) = workspace.take((torch.uint8, (num_tiles, max_blocks, NARROW_PARTIAL_BYTES)))

    norm = None if rotation is None else rotation.norm
    magnitude = 1.0 if rotation is None else float(rotation.queries.magnitude)
    output = out, None if rotation is None else rotation.results.frequencies, *out.stride()[:2]
    row_fields = rows.slots, rows.positions, rows.offsets
    shared = {
        **sources.extent(keys, window, selected),
        "HEADS": num_heads,
        "MAX_BLOCKS": max_blocks,
        "ROTATES": rotation is not None,
    }
    driver.launch(
        "narrow", num_tiles * num_parts, _THREADS, shared_bytes,
        (
            *sources.arguments(keys, window), *output, q, None if rotation is None else rotation.queries.frequencies,
            *row_fields, selected, sinks, partials, *q.stride()[:2], num_rows, num_parts, scale * math.log2(math.e),
            0.0 if norm is None else float(norm.eps), magnitude,
        ),
        **shared, **storage, WIDTH=width, STAGES=num_stages, SPREAD=spread, NORMALIZES=norm is not None,
    )  # fmt: skip
    if spread:
        args = *output, partials, *row_fields, sinks, magnitude
        driver.launch(
            "narrow_merge",
            num_tiles * _TILE_PIECES // _MERGE_THREADS,
            _MERGE_THREADS,
            0,
            args,
            **shared,
            CODED=storage["CODED"],
        )
