"""How a product is launched for a number of rows. Nothing here affects the bits."""

import math
from itertools import product
from typing import NamedTuple

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, few_rows, layout, wide
from lockstep.ops.cuda.launch import ceil_div, padded
from lockstep.ops.types import Matrix

# To multiply a row by a unit. wide.cu takes 2 for each 128 bytes of the row.
_CYCLES = {"dense": 2.2, "fp8": 2.6, "mxfp4": 5, "mxfp8": 5, "w8a16": 5}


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
        weight_bytes = layout.UNIT_BYTES[format] + layout.SCALE_BYTES[format]
        row_bytes = layout.ROW_BYTES[format] + (4 if format == "fp8" else 0)
        return self.units * (self.tile_blocks * weight_bytes + self.rows * row_bytes) + 128

    def stages(self, matrix: Matrix) -> int:
        return min(self.kilobytes * 1024 // self.stage_bytes(matrix), 16)

    def fitted(self, matrix: Matrix, num_parts: int) -> "Schedule":
        """With as many units in a stage as divide those of a part and leave a ring worth the name."""
        fitted = self._replace(units=math.gcd(self.units, layout.num_units(matrix) // num_parts))
        while fitted.units > 1 and fitted.stages(matrix) < (4 if matrix.format == "dense" else 3):
            fitted = fitted._replace(units=fitted.units // 2)
        return fitted._replace(ordered=self.ordered and layout.format_of(matrix) == "fp8")


_TALL = [
    Schedule(16, 1),
    Schedule(32, 1),
    Schedule(64, 1, units=2),
    Schedule(64, 2, ordered=True),
    Schedule(96, 2, ordered=True),
    Schedule(128, 2, ordered=True),
    Schedule(128, 3, ordered=True),
    Schedule(128, 2, 2, ordered=True),
]


def for_linear(matrix: Matrix, num_rows: int, *, may_be_wide: bool) -> Schedule | wide.Tiling | few_rows.Split:
    """It changes only above the sizes at which the engine warms up: powers of two, and halfway between."""
    rows = padded(num_rows, 8)
    num_blocks = layout.num_blocks(matrix)
    num_groups = layout.num_groups(matrix)
    if split := for_few_rows(matrix, num_rows):
        return split
    if rows == 32 and 2 * num_blocks * num_groups <= card.current().num_sms:
        return Schedule(16, 1)  # Twice as many SMs work, and each takes in fewer bytes.
    if rows <= 32:
        return _streaming(matrix, rows, num_blocks * num_groups)
    rows = rows * 3 // 4 if num_rows <= rows * 3 // 4 else rows

    def num_waves(num_tiles: int) -> int:
        return ceil_div(num_tiles, card.current().num_sms)

    def cycles(schedule: Schedule) -> float:
        """For one unit of each wave of tiles. An SM takes in about 64 bytes a cycle."""
        num_tiles = ceil_div(rows, schedule.rows) * num_groups * ceil_div(num_blocks, schedule.tile_blocks)
        multiplying = schedule.rows * schedule.tile_blocks * _CYCLES[layout.format_of(matrix)]
        return num_waves(num_tiles) * (max(multiplying, schedule._replace(units=1).stage_bytes(matrix) / 64) + 32)

    def wide_cycles(tiling: wide.Tiling) -> float:
        num_lines = layout.ROW_BYTES[layout.format_of(matrix)] // 128
        return num_waves(tiling.num_tiles(matrix, rows)) * num_lines * (2 * wide.ROWS * tiling.blocks + 32)

    if layout.num_parts(matrix) == 1:
        tall = min(_TALL, key=cycles)
        widths = [2, 4] if matrix.gated else [2, 3, 4]
    else:  # The sums take twice the registers.
        tall = min((schedule for schedule in _TALL if schedule.tile_blocks <= 2), key=cycles)
        widths = [2] if matrix.gated else [2, 3]
    tiling = min((wide.Tiling(blocks, cluster) for blocks in widths for cluster in (2, 1)), key=wide_cycles)
    return tiling if may_be_wide and wide_cycles(tiling) < cycles(tall) else tall


def for_few_rows(matrix: Matrix, num_rows: int, *, normed: bool = False) -> few_rows.Split | None:
    """The split among the most SMs that fits on the card at once, if there is one. A norm needs whole rows."""
    rows = padded(num_rows, 8)
    if rows > 8 and layout.format_of(matrix) == "fp8":
        return None
    fitting = []
    for cluster, fold in product((1,) if normed else (1, 2, 4, 8), (1, 2)):
        teams = _num_teams(matrix, cluster * fold)
        split = few_rows.Split(min(rows, 32), cluster, teams, fold, normed)
        pays = rows == 8 or cluster > 1  # With more rows, only sharing the inputs beats product.cu.
        if teams and pays and _fits_at_once(split, matrix, rows):
            fitting.append(split)
    # Without a cluster, a CUDA block can leave room for the kernel before it. Folding costs each one more inputs.
    return max(fitting, key=lambda split: (split.grid(matrix, rows), split.cluster == 1, -split.fold), default=None)


def _num_teams(matrix: Matrix, num_sms: int) -> int:
    """For each of `num_sms` that share a block of features. It is 0 if so many cannot share one."""
    if layout.format_of(matrix) != "fp8":
        num_own_parts, left_over = divmod(layout.num_parts(matrix), num_sms)
        return 0 if left_over or num_own_parts > 4 else num_own_parts
    num_own_units, left_over = divmod(layout.num_units(matrix), num_sms)
    if left_over or (num_sms > 1 and num_own_units < 4):
        return 0
    # A shared expert's products are small enough to run beside the routed ones.
    return math.gcd(num_own_units, 2 if num_own_units <= 4 or matrix.gated else 4)


def _fits_at_once(split: few_rows.Split, matrix: Matrix, rows: int) -> bool:
    """A cluster lies within one group of SMs, so large ones leave some SMs unused."""
    num_sms = card.current().num_sms
    usable_sms = num_sms if split.cluster <= 2 else num_sms * 7 // 8
    return split.shared_bytes(matrix) <= driver.SHARED_BYTES and split.grid(matrix, rows) <= usable_sms


def for_experts(matrix: Matrix, num_rows: int, num_chosen: int, num_experts: int) -> Schedule:
    """A tile holds the rows of a busy expert. Its height does not depend on `matrix`'s shape."""
    rows = padded(num_rows)
    mean = rows * num_chosen / num_experts
    busy = min(mean + 2.5 * mean**0.5, rows)
    if busy <= 32:
        return _streaming(
            matrix, padded(math.ceil(busy), 8), min(rows * num_chosen, num_experts) * layout.num_blocks(matrix)
        )
    if busy <= 64 and layout.format_of(matrix) == "fp8" and min(matrix.n, matrix.k) >= 2048:
        # A rank has few experts that are this large, so smaller jobs leave fewer SMs idle at the end.
        return Schedule(64, 3, widths=3, narrowing=16, ordered=True)
    if busy <= 64 and matrix.format == "mxfp4":  # More warps hide the decoding better.
        return Schedule(64, 4, widths=3, narrowing=16)
    if busy <= 64:
        return Schedule(64, 2, 2, widths=3, narrowing=16, ordered=True)
    if layout.format_of(matrix) == "fp8" and busy > 128:
        return Schedule(144, 2, widths=2, narrowing=16, ordered=True)
    return Schedule(128, 2, 2, widths=3, narrowing=16 if busy <= 128 else 32, ordered=True)


def _streaming(matrix: Matrix, rows: int, num_blocks: int) -> Schedule:
    """For rows so few that only the weights' bytes count."""
    teams = ceil_div(num_blocks, card.current().num_sms)
    loaders = 1 if rows <= 16 else 3
    if matrix.format == "mxfp4" and rows == 16:  # Most experts then get eight rows at most.
        if teams >= 4:
            return Schedule(rows, 2, 2, loaders=loaders, widths=2, narrowing=8)
        return Schedule(rows, teams, loaders=loaders, widths=2, narrowing=8)
    if layout.format_of(matrix) not in layout.DECODED_FORMATS and rows <= 16 and layout.num_units(matrix) >= 16:
        teams = 1  # That keeps up, and small tiles leave short tails.
    return Schedule(rows, min(teams, 4), loaders=loaders)
