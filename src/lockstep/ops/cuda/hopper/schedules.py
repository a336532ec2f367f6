"""How product.cu is launched for a number of rows. Nothing here affects the bits."""

from typing import NamedTuple

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import layout
from lockstep.ops.cuda.launch import ceil_div, padded
from lockstep.ops.types import Matrix

_UNIT_BYTES = {"dense": 8192, "fp8": 8192 + 32, "mxfp4": 4096 + 256}
_ROW_BYTES = {"dense": 128, "fp8": 128 + 4, "mxfp4": 256}


class Schedule(NamedTuple):
    """product.cu's constants, where `kilobytes` of shared memory stand for the stages that fit in them."""

    rows: int
    teams: int
    blocks: int
    units: int
    kilobytes: int
    loaders: int
    residents: int
    widths: int = 1
    narrowing: int = 0
    job_units: int = 16  # A job takes several tiles of features if one has fewer units than this.
    prefetch_kilobytes: int = 0  # Of each block.

    def stage_bytes(self, matrix: Matrix) -> int:
        format = matrix.format
        return self.units * (self.teams * self.blocks * _UNIT_BYTES[format] + self.rows * _ROW_BYTES[format]) + 128


def for_linear(matrix: Matrix, num_rows: int) -> Schedule:
    """It changes only above a power of two of rows."""
    rows, num_sms = padded(num_rows, 8), card.current().num_sms
    num_blocks = layout.num_blocks(matrix) * (1 if matrix.gated else matrix.groups)
    if rows >= 128 and rows // 128 * ceil_div(num_blocks, 4) >= num_sms * 3 // 4:
        return Schedule(128, 2, 2, 1, 227, 3, 1)
    if rows >= 128 and rows // 128 * ceil_div(num_blocks, 2) >= num_sms // 2:
        return Schedule(128, 2, 1, 1, 227, 3, 1)
    if rows >= 64:
        return Schedule(64, 1, 1, 2, 112, 3, 2)
    return Schedule(rows, 1, 1, 2, 112, 1 if rows <= 16 else 3, 2)


def for_experts(matrix: Matrix, num_rows: int, share: float) -> Schedule:
    """A tile holds the rows of a busy expert, when the average one gets `share` of them."""
    mean = share * padded(num_rows)
    busy = min(mean + 2.5 * mean**0.5, padded(num_rows))
    if busy <= 16:
        return Schedule(8 if busy <= 8 else 16, 1, 1, 2, 56, 1, 3)
    if busy <= 32:
        return Schedule(32, 2, 1, 2, 112, 3, 2, 2, 16)
    if busy <= 64:
        return Schedule(64, 2, 2, 1, 227, 3, 1, 3, 16)
    if matrix.format == "fp8" and busy > 128:
        return Schedule(160, 2, 1, 1, 227, 3, 1, 3, 16)
    return Schedule(128, 2, 2, 1, 227, 3, 1, 3, 16)
