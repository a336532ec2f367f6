"""Launching wide.cu, the product of many rows. Nothing here affects the bits."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, bfloat16, float32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, layout
from lockstep.ops.cuda.hopper.driver import TensorMap
from lockstep.ops.cuda.hopper.rounding import Operand
from lockstep.ops.cuda.launch import Workspace, ceil_div
from lockstep.ops.types import Matrix
from lockstep.ops.workspace import EXPANDED_ABOVE_ROWS, EXPANDED_BYTES

ROWS = 128
_THREADS = 384
_DENSE_UNIT_BYTES = layout.UNIT_BYTES["dense"]
_STRIPS = 2
_STRIP_BYTES = ROWS * 128  # For all warps.


class Tiling(NamedTuple):
    """wide.cu's constants."""

    blocks: int
    cluster: int

    def num_tiles(self, matrix: Matrix, num_rows: int) -> int:
        row_tiles = ceil_div(num_rows, self.cluster * ROWS) * self.cluster
        return row_tiles * layout.num_groups(matrix) * ceil_div(layout.num_blocks(matrix), self.blocks)


def suits(matrix: Matrix, out: Tensor) -> bool:
    """The copy engine needs rows of `out` that start and end on 16 bytes. Decoding first pays only for many rows."""
    is_aligned = layout.alignment(out, matrix) * out.element_size() % 16 == 0
    may_expand = len(out) > EXPANDED_ABOVE_ROWS and _num_expanded_units(matrix) * _DENSE_UNIT_BYTES <= EXPANDED_BYTES
    if layout.format_of(matrix) in layout.DECODED_FORMATS and not may_expand:
        return False
    return is_aligned and not (matrix.gated and out.dtype == float32)


def _num_expanded_units(matrix: Matrix) -> int:
    return layout.num_groups(matrix) * layout.num_blocks(matrix) * layout.num_units(matrix) * 2


def _expanded(workspace: Workspace, weight: Matrix) -> Matrix:
    """A dense matrix in the workspace."""
    num_units = _num_expanded_units(weight)
    data = workspace.take_more(bfloat16, (num_units * _DENSE_UNIT_BYTES // 2,))
    format = layout.FORMATS.index(layout.format_of(weight))
    driver.launch("expand", num_units, 128, _DENSE_UNIT_BYTES, (weight.data, weight.scales, data), FORMAT=format)
    return replace(weight, format="dense", data=data, scales=None, microscaled=False)


def launch(workspace: Workspace, tiling: Tiling, x: Operand, weight: Matrix, out: Tensor, limit: float | None) -> None:
    num_parts = layout.num_parts(weight)
    is_expanded = layout.format_of(weight) in layout.DECODED_FORMATS
    if is_expanded:
        weight = _expanded(workspace, weight)
    num_rows, num_groups, _ = x.values.shape
    stage_bytes = ROWS * (128 + 4) + tiling.blocks * (8192 + 32) + 16
    stages = (driver.SHARED_BYTES - _STRIPS * _STRIP_BYTES - 16) // stage_bytes
    num_sms = max(card.current().num_sms // tiling.cluster, 1) * tiling.cluster
    values = x.values if x.values.stride(1) else x.values[:, :1]
    fields = (
        x.scales, weight.data, weight.scales,
        num_rows, num_groups, values.shape[1], layout.num_blocks(weight), layout.num_units(weight),
        float(math.inf if limit is None else limit),
    )  # fmt: skip
    driver.launch(
        "wide", min(tiling.num_tiles(weight, num_rows), num_sms), _THREADS, driver.SHARED_BYTES,
        fields, TensorMap.of(values, ROWS), TensorMap.of(out, 16),
        FORMAT=layout.FORMATS.index(weight.format), GATED=weight.gated, FLOAT32=out.dtype == float32,
        BLOCKS=tiling.blocks, CLUSTER=tiling.cluster, STAGES=stages, STRIPS=_STRIPS, PARTS=num_parts,
        SPAN=64 if layout.scale_height(weight) % 64 == 0 else 16, EXPANDED=is_expanded,
    )  # fmt: skip
