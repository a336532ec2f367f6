"""Latent and sparse attention at the published widths: entries of 512 or 576 channels, whose first 512 are the value.

A row's entries are cut into *segments* by its position alone. Each has its own running softmax, whose result is rounded
to bfloat16, and the results are merged in order. With few rows the segments are *spread* over the card and a second
kernel merges them. With many, one CUDA block takes all of a tile's and merges them itself, with the same arithmetic.

Where segments are long, a few short rows would leave most SMs idle. Such a step is *phased*: the logits are spread
block by block, and the sums of values by channels. That too is the same arithmetic.
"""

import math
from functools import cache

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, sources
from lockstep.ops.cuda.launch import Workspace, ceil_div, padded
from lockstep.ops.types import Paged, Rows, Window
from lockstep.ops.workspace import PHASED_BYTES, SPREAD_BYTES, num_listed_entries

_BLOCK_ENTRIES = 64
_TILE_LANES = 64  # A lane is one head of one row.
_THREADS = 512
_VALUES_THREADS = 384
# These affect the bits. A row of n blocks has segments of `_base_blocks` + sqrt(n / _GROWTH), and at most _MOST_CUTS.
_GROWTH = 7
_MOST_CUTS = 64
_LONG_BLOCKS = 29
_SPAN_POSITIONS = 1024  # Each row counts as the last of its span does, so that neighbours can share a tile.
_SPREAD_LANES = 8192
_NARROW_TILES = 16
_PHASED_ROWS = 16
_LOGITS_BYTES = 4 * _TILE_LANES * _BLOCK_ENTRIES


def _base_blocks(num_heads: int, window: Window | None, selected: Tensor | None) -> int:
    """This affects the bits. Short segments cut a lone row's latency, but each costs a full tile 4 us."""
    if num_heads <= 16:
        return 1
    if num_heads <= 64 or window is not None or selected is not None:
        return 3
    return _LONG_BLOCKS


def _schedule(num_heads: int, keys: Paged | None, window: Window | None, selected: Tensor | None) -> dict[str, int]:
    """The constants of segments.cuh. A window is the first segment, and selected entries count by their place."""
    base_blocks = _base_blocks(num_heads, window, selected)
    most_blocks = ceil_div(num_listed_entries(keys, selected), _BLOCK_ENTRIES)
    return {
        **sources.extent(keys, window, selected),
        "HEADS": num_heads,
        "SPAN": _SPAN_POSITIONS,
        "BASE_BLOCKS": base_blocks,
        "GROWTH": _GROWTH,
        "MOST_CUTS": _MOST_CUTS,
        "MAX_SEGMENTS": _most_segments(base_blocks, most_blocks) + (0 if window is None else 1),
    }


@cache
def _most_segments(base_blocks: int, most_blocks: int) -> int:
    """Besides the window. A row's segments are at least as long as its own number of blocks would make them."""
    counts = (ceil_div(n, base_blocks + math.isqrt(n // _GROWTH)) for n in range(most_blocks + 1))
    return min(max(counts), _MOST_CUTS)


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
    storage = sources.constants(keys, window)
    # Only the kernels know the rows' lengths, so they decide whether the step is within `phased_blocks`.
    has_long_segments = schedule["BASE_BLOCKS"] == _LONG_BLOCKS
    may_phase = spread and has_long_segments and num_rows <= _PHASED_ROWS and tile_heads == _TILE_LANES
    phased_blocks = PHASED_BYTES // (head_tiles * _LOGITS_BYTES) if may_phase and not storage["CODED"] else 0
    partials, logits = workspace.take(
        (torch.uint8, (num_octets, octet_bytes)), (torch.uint8, (phased_blocks, head_tiles, _LOGITS_BYTES))
    )
    base_2_scale = scale * math.log2(math.e)
    constants = schedule | storage | {"WIDTH": width, "PHASED_BLOCKS": phased_blocks}
    driver.launch(
        "attention", grid, _THREADS, driver.SHARED_BYTES,
        (
            *sources.arguments(keys, window), q, rows.slots, rows.positions, rows.offsets, selected, sinks, out,
            partials, logits, workspace.arrivals, *q.stride()[:2], *out.stride()[:2], num_rows, base_2_scale,
        ),
        **constants, THREADS=_THREADS, SPREAD=spread, TILE_ROWS=tile_rows, TILE_HEADS=tile_heads,
    )  # fmt: skip
    if phased_blocks:
        driver.launch(
            "values", num_sms, _VALUES_THREADS, driver.SHARED_BYTES,
            (*sources.arguments(keys, window), rows.slots, rows.positions, logits, partials, num_rows, base_2_scale),
            **constants, THREADS=_VALUES_THREADS,
        )  # fmt: skip
    if spread:
        args = partials, rows.slots, rows.positions, sinks, out, *out.stride()[:2]
        driver.launch("merge", 4 * num_octets, 128, 0, args, **schedule)
