"""How a product is launched for a number of rows. Nothing here affects the bits."""

import math
from typing import NamedTuple

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import layout, wide
from lockstep.ops.cuda.launch import ceil_div, padded
from lockstep.ops.types import Matrix

_UNIT_BYTES = {"dense": 8192, "fp8": 8192 + 32, "mxfp4": 4096 + 256, "mxfp8": 8192 + 256}
_ROW_BYTES = {"dense": 128, "fp8": 128 + 4, "mxfp4": 256, "mxfp8": 256}
_CYCLES = {"dense": 2.2, "fp8": 2.6, "mxfp4": 4, "mxfp8": 4}  # To multiply a row by a unit. wide.cu takes 2.


class Schedule(NamedTuple):
    """product.cu's constants, where `kilobytes` of shared memory stand for the stages that fit in them."""

    rows: int
    teams: int
    blocks: int = 1
    units: int = 4  # At most.
    kilobytes: int = 227
    loaders: int = 3
    widths: int = 1
    narrowing: int = 0
    ordered: bool = False

    @property
    def tile_blocks(self) -> int:
        return self.blocks * self.teams

    def stage_bytes(self, matrix: Matrix) -> int:
        format = layout.format_of(matrix)
        return self.units * (self.tile_blocks * _UNIT_BYTES[format] + self.rows * _ROW_BYTES[format]) + 128

    def stages(self, matrix: Matrix) -> int:
        return min(self.kilobytes * 1024 // self.stage_bytes(matrix), 16)

    def fitted(self, matrix: Matrix) -> "Schedule":
        """With as many units in a stage as divide the matrix's and leave a ring worth the name."""
        fitted = self._replace(units=math.gcd(self.units, layout.num_units(matrix)))
        while fitted.units > 1 and fitted.stages(matrix) < (4 if matrix.format == "dense" else 3):
            fitted = fitted._replace(units=fitted.units // 2)
        return fitted._replace(ordered=self.ordered and layout.format_of(matrix) == "fp8")


_TALL = [
    Schedule(32, 1),
    Schedule(64, 1),
    Schedule(64, 2, ordered=True),
    Schedule(96, 2, ordered=True),
    Schedule(128, 2, ordered=True),
    Schedule(128, 3, ordered=True),
    Schedule(128, 2, 2, ordered=True),
]


def for_linear(matrix: Matrix, num_rows: int, *, may_be_wide: bool) -> Schedule | wide.Tiling:
    """It changes only above the sizes at which the engine warms up: powers of two, and halfway between."""
    rows = padded(num_rows, 8)
    num_blocks = layout.num_blocks(matrix)
    num_groups = layout.num_groups(matrix)
    if rows <= 32:
        return _narrow(matrix, rows, num_blocks * num_groups)
    rows = rows * 3 // 4 if num_rows <= rows * 3 // 4 else rows

    def num_waves(num_tiles: int) -> int:
        return ceil_div(num_tiles, card.current().num_sms)

    def cycles(schedule: Schedule) -> float:
        """For one unit of each wave of tiles. An SM takes in about 64 bytes a cycle."""
        num_tiles = ceil_div(rows, schedule.rows) * num_groups * ceil_div(num_blocks, schedule.tile_blocks)
        multiplying = schedule.rows * schedule.tile_blocks * _CYCLES[layout.format_of(matrix)]
        return num_waves(num_tiles) * (max(multiplying, schedule._replace(units=1).stage_bytes(matrix) / 64) + 32)

    def wide_cycles(tiling: wide.Tiling) -> float:
        return num_waves(tiling.num_tiles(matrix, rows)) * (2 * wide.ROWS * tiling.blocks + 32)

    tall = min(_TALL, key=cycles)
    widths = (2, 4) if matrix.gated else (2, 3, 4)
    tiling = min((wide.Tiling(blocks, cluster) for blocks in widths for cluster in (2, 1)), key=wide_cycles)
    return tiling if may_be_wide and wide_cycles(tiling) < cycles(tall) else tall


def for_experts(matrix: Matrix, num_rows: int, num_chosen: int, num_experts: int) -> Schedule:
    """A tile holds the rows of a busy expert. Its height does not depend on `matrix`'s shape."""
    rows = padded(num_rows)
    mean = rows * num_chosen / num_experts
    busy = min(mean + 2.5 * mean**0.5, rows)
    if busy <= 32:
        return _narrow(
            matrix, padded(math.ceil(busy), 8), min(rows * num_chosen, num_experts) * layout.num_blocks(matrix)
        )
    if busy <= 64:
        return Schedule(64, 2, 2, widths=3, narrowing=16, ordered=True)
    if layout.format_of(matrix) == "fp8" and busy > 128:
        return Schedule(144, 2, widths=2, narrowing=16, ordered=True)
    return Schedule(128, 2, 2, widths=3, narrowing=16 if busy <= 128 else 32, ordered=True)


def _narrow(matrix: Matrix, rows: int, num_blocks: int) -> Schedule:
    """For rows so few that only the weights' bytes count. Half of an SM's memory lets the next kernel start early."""
    teams = ceil_div(num_blocks, card.current().num_sms)
    loaders = 1 if rows <= 16 else 3
    if matrix.format == "mxfp4" and rows == 8:  # It takes three teams to decode as fast as weights arrive.
        return Schedule(rows, min(teams, 3), kilobytes=112, loaders=loaders)
    if layout.format_of(matrix) not in layout.DECODED_FORMATS and rows <= 16 and layout.num_units(matrix) >= 16:
        teams = 1  # That keeps up, and small tiles leave short tails.
    return Schedule(rows, min(teams, 4), loaders=loaders)
