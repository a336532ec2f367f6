"""Launch settings of the block types' Triton kernels. They were reasoned, not measured, and none affects the bits."""

from typing import Literal, NamedTuple

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.cuda import card
from lockstep.ops.cuda.ampere import schedules
from lockstep.ops.cuda.launch import padded
from lockstep.ops.types import Matrix


class BlockTile(NamedTuple):
    method: Literal["lanes", "tensor cores", "floats"]
    rows: int
    columns: int  # Of the kernel's result: its rows, and then lanes that keep no total.
    features: int
    warps: int = 4


_MOST_LANE_ROWS = 32  # Above this, a dense product is faster on tensor cores.
_FEW_ROWS = 8
_MANY_ROWS = 64
_EXPERT_ROWS_FOR_TENSOR_CORES = 16


def is_integer(matrix: Matrix) -> bool:
    return matrix.format in BLOCK_TYPES and matrix.rounds_inputs


def linear_rows(num_rows: int) -> int:
    """The rows of a dense product's tile."""
    return _FEW_ROWS if num_rows <= _MOST_LANE_ROWS else _MANY_ROWS


def expert_rows(num_rows: int, share: float) -> int:
    """The rows of an expert's tile, when the average expert gets `share` of all rows."""
    if card.current().is_nvidia:
        return schedules.expert_rows(num_rows, share)
    likely_rows = share * padded(num_rows)
    if likely_rows < _EXPERT_ROWS_FOR_TENSOR_CORES:
        return _FEW_ROWS
    return _MANY_ROWS // 2 if likely_rows < _MANY_ROWS // 2 else _MANY_ROWS


def tile_for(matrix: Matrix, rows: int) -> BlockTile:
    """A float sum may depend on its tile, so that has one shape."""
    if not is_integer(matrix):
        return BlockTile("floats", rows, _MANY_ROWS, features=32)
    if rows > _FEW_ROWS:
        return BlockTile("tensor cores", rows, rows, features=64, warps=8 if rows == _MANY_ROWS else 4)
    num_lanes = min(padded(matrix.k // 32, least=8), 32)  # Whole segments, within one warp.
    return BlockTile("lanes", rows, num_lanes, features=128 // num_lanes)
