"""Latent and sparse attention at the published widths: entries of 512 or 576 channels, whose first 512 are the value.

A row's entries are cut into *segments* at fixed indices. Each has its own running softmax, whose result is rounded to
bfloat16, and the results are merged in order. With few rows the segments are *spread* over the card and a second kernel
merges them. With many, one CUDA block takes all of a tile's and merges them itself, with the same arithmetic.
"""

import math

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, sources
from lockstep.ops.cuda.launch import Workspace, ceil_div, padded
from lockstep.ops.types import Paged, Rows, Window
from lockstep.ops.workspace import SPREAD_BYTES, num_listed_entries

_BLOCK_ENTRIES = 64
_TILE_LANES = 64  # A lane is one head of one row.
_THREADS = 512
_GROWTH = 3  # After this many segments, they get one block longer. This affects the bits.
_SPREAD_LANES = 8192
_NARROW_TILES = 16


def _first_blocks(num_heads: int, window: Window | None, selected: Tensor | None) -> int:
    """This affects the bits. Short segments cut a lone row's latency, but each costs a full tile 4 us."""
    if num_heads <= 16 or window is not None:
        return 2
    if num_heads <= 64 or selected is not None:
        return 4
    return 32


def _schedule(num_heads: int, keys: Paged | None, window: Window | None, selected: Tensor | None) -> dict[str, int]:
    """The constants of segments.cuh. A window is the first segment, and selected entries count by their place."""
    first_blocks = _first_blocks(num_heads, window, selected)
    num_segments = 0
    num_entries_left = num_listed_entries(keys, selected)
    while num_entries_left > 0:
        num_entries_left -= (first_blocks + num_segments // _GROWTH) * _BLOCK_ENTRIES
        num_segments += 1
    return {
        **sources.extent(keys, window, selected),
        "HEADS": num_heads,
        "FIRST_BLOCKS": first_blocks,
        "GROWTH": _GROWTH,
        "MAX_SEGMENTS": num_segments + (0 if window is None else 1),
    }


def attend(
    workspace: Workspace,
    q: Tensor,
    rows: Rows,
    scale: float,
    out: Tensor,
    *,
    keys: Paged | None,
    window: Window | None = None,
    selected: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    num_rows, num_heads, width = q.shape
    sources.check_alignment(q, out)
    schedule = _schedule(num_heads, keys, window, selected)
    num_segments = schedule["MAX_SEGMENTS"]
    num_lanes = padded(num_rows) * num_heads
    if window is None and selected is None and schedule["STRIDE"] == 1:
        # Rows can share a tile, since each sees one entry more than the one before.
        tile_heads = min(padded(num_heads, 8), _TILE_LANES)
        tile_rows = _TILE_LANES // tile_heads
    else:  # With SMs to spare, narrow tiles each move fewer queries and results.
        tile_rows = 1
        tile_heads = min(max(padded(num_lanes) // _NARROW_TILES, 16), _TILE_LANES)
    head_tiles = ceil_div(num_heads, tile_heads)
    num_sms = card.current().num_sms
    octet_bytes = 2 * (4096 * num_segments + 128 * ceil_div(num_segments, 4))  # Two of segments.cuh's `Partial`.
    # Rows that select are all about as long, so they fill the card evenly as soon as each SM has a tile.
    spread_lanes = min(_SPREAD_LANES if selected is None else _SPREAD_LANES // 2, 8 * SPREAD_BYTES // octet_bytes)
    spread = num_segments > 1 and num_rows <= _THREADS and num_lanes <= spread_lanes
    grid = num_sms // head_tiles * head_tiles if spread else min(num_sms, num_rows * head_tiles)
    num_octets = num_rows * ceil_div(num_heads, 8) if spread else grid * _TILE_LANES // 8
    (partials,) = workspace.take((torch.uint8, (num_octets, octet_bytes)))
    driver.launch(
        "attention", grid, _THREADS, driver.SHARED_BYTES,
        (
            *sources.arguments(keys, window), q, rows.slots, rows.positions, rows.offsets, selected, sinks, out,
            partials, workspace.arrivals, *q.stride()[:2], *out.stride()[:2], num_rows, scale * math.log2(math.e),
        ),
        **schedule, **sources.constants(keys, window),
        THREADS=_THREADS, SPREAD=spread, TILE_ROWS=tile_rows, TILE_HEADS=tile_heads, WIDTH=width,
    )  # fmt: skip
    if spread:
        args = partials, rows.slots, rows.positions, sinks, out, *out.stride()[:2]
        driver.launch("merge", 4 * num_octets, 128, 0, args, **schedule)
