"""Attention with a window and coded entries, in narrow tiles of 16 heads, with the rotations before and after it.

Each block of 64 entries has its own softmax. Its sums are rounded to bfloat16, and merged in order in float32. With few
rows the blocks are *spread* over the card and a second kernel merges them. With many, one CUDA block *walks* through
all of a tile's and merges them in registers, with the same arithmetic.

Other NVIDIA cards get a *portable* kernel for both schedules. Having no wide tiles, they use it for any head count.
"""

import math

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.ampere.pipeline import variant_of
from lockstep.ops.cuda.hopper import driver, sources
from lockstep.ops.cuda.launch import Workspace, ceil_div
from lockstep.ops.types import HeadRotation, Paged, Rows, Window
from lockstep.ops.workspace import NARROW_PARTIAL_BYTES, NARROW_SPREAD_TILES, num_listed_entries

_WIDTH = 512
_ROTATED_PAIRS = 32
_BLOCK_ENTRIES = 64
_TILE_HEADS = 16
_MOST_HEADS = 16  # On Hopper.
_TEAM_THREADS = 256
_FEEDING_THREADS = 128
_MERGING_THREADS = 128
_TILE_PIECES = _TILE_HEADS * _WIDTH // 4
_SPREAD_RESIDENTS = 2  # CUDA blocks on an SM,
_SPREAD_SHARED_BYTES = 113 * 1024  # and the shared memory of each.
_PORTABLE_SHARED_BYTES = 76 * 1024


def suits(q: Tensor, out: Tensor, window: Window, keys: Paged | None, rotation: HeadRotation | None) -> bool:
    """This depends on the model and the card alone, so a row always gets the same kernel."""
    _, num_heads, width = q.shape
    has_kernel = num_heads <= _MOST_HEADS if card.current().is_hopper else card.current().is_nvidia
    return (
        has_kernel
        and width == _WIDTH
        and window.cache.num_coded >= _WIDTH - 2 * _ROTATED_PAIRS
        and sources.are_readable(q, out, keys, window)
        and (rotation is None or _is_published(rotation))
    )


def _is_published(rotation: HeadRotation) -> bool:
    norm = rotation.norm
    if norm is not None and (norm.width != _WIDTH or norm.weight is not None or norm.bias is not None):
        return False
    shape = _WIDTH - 2 * _ROTATED_PAIRS, _ROTATED_PAIRS, True, rotation.queries.magnitude
    return all(
        (rope.start, len(rope.frequencies), rope.interleaved, rope.magnitude) == shape
        for rope in (rotation.queries, rotation.results)
    )


def attend(
    workspace: Workspace,
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    window: Window,
    keys: Paged | None,
    selected: Tensor | None,
    sinks: Tensor | None,
    rotation: HeadRotation | None,
) -> None:
    sources.check_alignment(q, out)
    num_rows, num_heads, _ = q.shape
    num_tiles = num_rows * ceil_div(num_heads, _TILE_HEADS)
    num_sms = card.current().num_sms
    is_portable = not card.current().is_hopper
    window_blocks = ceil_div(window.size + window.block, _BLOCK_ENTRIES)
    max_blocks = window_blocks + ceil_div(num_listed_entries(keys, selected), _BLOCK_ENTRIES)
    norm = None if rotation is None else rotation.norm
    magnitude = 1.0 if rotation is None else float(rotation.queries.magnitude)
    output = out, None if rotation is None else rotation.results.frequencies, *out.stride()[:2]
    row_fields = rows.slots, rows.positions, rows.offsets
    constants = {
        **sources.extent(keys, window, selected),
        **sources.constants(keys, window),
        "HEADS": num_heads,
        "MAX_BLOCKS": max_blocks,
        "ROTATES": rotation is not None,
        "NORMALIZES": norm is not None,
        "PORTABLE": is_portable,
    }

    def arguments(partials: Tensor | None, num_parts: int) -> tuple[Tensor | float | None, ...]:
        """narrow_block.cuh's `Args`."""
        return (
            *sources.arguments(keys, window), *output, q, None if rotation is None else rotation.queries.frequencies,
            *row_fields, selected, sinks, partials, *q.stride()[:2], num_rows, num_parts, scale * math.log2(math.e),
            0.0 if norm is None else float(norm.eps), magnitude,
        )  # fmt: skip

    def launch(
        name: str, grid: int, threads: int, shared_bytes: int, args: tuple[Tensor | float | None, ...], **more: int
    ) -> None:
        driver.launch_variant(variant_of(name, constants | more), grid, threads, shared_bytes, args)

    if num_tiles > NARROW_SPREAD_TILES:
        args = arguments(None, 1)
        if is_portable:
            launch("narrow_portable", num_tiles, _TEAM_THREADS, _PORTABLE_SHARED_BYTES, args, SPREAD=False)
        else:
            launch("narrow_walk", min(num_tiles, num_sms), _TEAM_THREADS + _FEEDING_THREADS, driver.SHARED_BYTES, args)
        return

    num_residents = 1 if is_portable else _SPREAD_RESIDENTS
    fitting_parts = max(num_residents * num_sms // num_tiles, 1)
    num_parts = min(max_blocks, fitting_parts)
    (partials,) = workspace.take((torch.uint8, (num_tiles, max_blocks, NARROW_PARTIAL_BYTES)))
    grid = num_tiles * num_parts
    args = arguments(partials, num_parts)
    if is_portable:
        launch("narrow_portable", grid, _TEAM_THREADS, _PORTABLE_SHARED_BYTES, args, SPREAD=True)
    else:
        launch("narrow_spread", grid, _TEAM_THREADS, _SPREAD_SHARED_BYTES, args)
    grid = num_tiles * _TILE_PIECES // _MERGING_THREADS
    launch("narrow_merge", grid, _MERGING_THREADS, 0, (*output, partials, *row_fields, sinks, magnitude))
