"""Launch settings of the matrix kernels. Only `split_inputs` affects the bits, and it never sees the rows."""

from typing import NamedTuple

import torch

from lockstep.ops.cuda import card
from lockstep.ops.cuda.launch import ceil_div, padded
from lockstep.ops.types import Matrix


class Tile(NamedTuple):
    rows: int
    features: int
    inputs: int
    warps: int
    stages: int


SPLIT_UNIT = 512  # Every tile's `inputs` divides it.
SPREAD_ROWS = 128  # Up to here the parts of a split sum go to separate programs.

_FLOAT32 = Tile(16, 64, 128, 4, 2)
# Only on wgmma are different tiles known to give the same bits, so other cards have one for any number of rows.
_PORTABLE = Tile(32, 64, 128, 4, 2)

# From the most rows to the fewest. Each has at least 16 rows and 64 features, which keeps it on wgmma.
_LINEAR = {
    "dense": [Tile(256, 128, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 64, 64, 4, 4), Tile(32, 64, 128, 4, 5)],
    "fp8": [Tile(256, 128, 64, 8, 4), Tile(128, 128, 64, 8, 4), Tile(64, 64, 256, 4, 3), Tile(32, 64, 256, 4, 3)],
    "mxfp4": [Tile(128, 128, 128, 8, 3), Tile(32, 64, 256, 4, 3)],
}
_LINEAR_FEW = {"dense": Tile(16, 64, 128, 4, 5), "fp8": Tile(16, 64, 256, 4, 4), "mxfp4": Tile(16, 64, 256, 4, 3)}

# By the rows that an expert is likely to get.
_EXPERTS = {
    "dense": [Tile(16, 64, 128, 4, 4), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 4, 3)],
    "fp8": [Tile(16, 64, 256, 4, 3), Tile(32, 128, 128, 4, 3), Tile(64, 128, 128, 8, 3), Tile(128, 128, 64, 4, 3)],
    "mxfp4": [Tile(16, 64, 256, 4, 3), Tile(32, 128, 128, 4, 3), Tile(64, 128, 128, 8, 3), Tile(128, 256, 128, 8, 3)],
}
_LINEAR["int8"] = _LINEAR["fp8"]
_LINEAR_FEW["int8"] = _LINEAR_FEW["fp8"]
_EXPERTS["int8"] = _EXPERTS["fp8"]


def split_inputs(weight: Matrix) -> int:
    """The length of the parts in which each output is summed, so that a narrow matrix still occupies every SM.

    Splitting slows many rows, so it is kept for where few rows gain most.
    """
    num_tiles = ceil_div(weight.groups * weight.n, 64)
    worthwhile = weight.k >= 4096 or num_tiles <= 8 or weight.format != "dense"
    num_parts = min(max(card.current().num_sms // num_tiles, 1), 8) if worthwhile else 1
    return ceil_div(weight.k, SPLIT_UNIT * num_parts) * SPLIT_UNIT


def linear_tile(weight: Matrix, dtype: torch.dtype, num_rows: int) -> Tile:
    """The largest tile that keeps most SMs busy. It changes only above a power of two of rows."""
    if dtype == torch.float32:
        return _FLOAT32
    if not card.current().is_hopper:
        return _PORTABLE
    if num_rows <= 16:
        return _LINEAR_FEW[weight.format]
    rows = padded(num_rows)
    num_parts = ceil_div(weight.k, split_inputs(weight))
    for tile in _LINEAR[weight.format]:
        num_programs = rows // tile.rows * ceil_div(weight.groups * weight.n, tile.features)
        fits = num_parts == 1 or tile.rows * tile.features <= 128 * 128  # A split sum takes twice the registers.
        if rows <= SPREAD_ROWS:
            num_programs *= num_parts
        if fits and num_programs >= card.current().num_sms * 3 // 4:
            break
    return tile


def expert_tile(weight: Matrix, dtype: torch.dtype, num_rows: int, share: float) -> Tile:
    """The smallest tile that holds the rows of a busy expert, when the average one gets `share` of them."""
    if dtype == torch.float32:
        return _FLOAT32
    if not card.current().is_hopper:
        return _PORTABLE
    table = _EXPERTS[weight.format]
    return next((tile for tile in table if tile.rows >= 1.3 * share * padded(num_rows)), table[-1])
