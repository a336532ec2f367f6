"""Launching wide.cu, the product of many rows. Nothing here affects the bits."""

import math
from typing import NamedTuple

from torch import Tensor, float32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, layout
from lockstep.ops.cuda.hopper.driver import TensorMap
from lockstep.ops.cuda.hopper.rounding import Operand
from lockstep.ops.cuda.launch import ceil_div
from lockstep.ops.types import Matrix

ROWS = 128
_THREADS = 384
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
    """The copy engine needs rows of `out` that start and end on 16 bytes."""
    is_aligned = layout.alignment(out, matrix) * out.element_size() % 16 == 0
    is_decoded = layout.format_of(matrix) in layout.DECODED_FORMATS
    return is_aligned and not is_decoded and not (matrix.gated and out.dtype == float32)


def launch(tiling: Tiling, x: Operand, weight: Matrix, out: Tensor, limit: float | None) -> None:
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
        BLOCKS=tiling.blocks, CLUSTER=tiling.cluster, STAGES=stages, STRIPS=_STRIPS,
        SPAN=64 if layout.scale_height(weight) % 64 == 0 else 16,
    )  # fmt: skip
