"""Launching few_rows.cu, the product of a few rows. Nothing here affects the bits."""

import math
from typing import NamedTuple

from torch import Tensor, float32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, layout
from lockstep.ops.cuda.launch import ceil_div
from lockstep.ops.types import Matrix, Norm

PREFETCH_RATE = 2000  # Bytes a cycle, for the whole card: just under what an H200's memory can do.
_PACED_BYTES = 4096


class Split(NamedTuple):
    """few_rows.cu's constants."""

    rows: int
    cluster: int
    teams: int
    fold: int = 1
    normed: bool = False

    def shared_bytes(self, matrix: Matrix) -> int:
        format = layout.format_of(matrix)
        all_units = layout.num_units(matrix)
        own_units = all_units // self.cluster
        operand_bytes = own_units * (layout.UNIT_BYTES[format] // self.fold + self.rows * layout.ROW_BYTES[format])
        num_terms = own_units if format == "fp8" else self.teams * self.fold
        message_bytes = self.rows * (num_terms * (64 // self.fold // self.cluster + 1) * 4 + 16)
        scale_bytes = (all_units if format == "fp8" else own_units) * max(layout.SCALE_BYTES[format], 16)
        norm_bytes = own_units * 4 * (128 + self.rows if self.normed else 1)
        other_bytes = 56 + 8 * self.teams  # Barriers and padding.
        return operand_bytes + (2 * self.cluster - 1) * message_bytes + scale_bytes + norm_bytes + other_bytes

    def grid(self, matrix: Matrix, num_rows: int) -> int:
        return (
            ceil_div(num_rows, self.rows)
            * layout.num_groups(matrix)
            * layout.num_blocks(matrix)
            * self.cluster
            * self.fold
        )


def launch(
    split: Split,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    limit: float | None = None,
    norm: Norm | None = None,
) -> None:
    """`x` and `out` are [rows, groups, width], and the rows of `x` start at multiples of 16 bytes."""
    num_rows, num_groups, width = x.shape
    grid = split.grid(weight, num_rows)
    shared_bytes = split.shared_bytes(weight)
    if split.cluster > 1 and grid > card.current().num_sms // 2:
        shared_bytes = max(shared_bytes, layout.EXCLUSIVE_BYTES)
    fields = (
        x, weight.data, weight.scales, bias, norm.weight if norm else None, out,
        x.stride(0) // 8, x.stride(1) // 8, width // 8, *out.stride()[:2],
        num_rows, num_groups, weight.n, layout.num_blocks(weight), grid * _PACED_BYTES // PREFETCH_RATE,
        float(scale), float(math.inf if limit is None else limit), float(norm.eps if norm else 0),
    )  # fmt: skip
    driver.launch(
        "few_rows", grid, 128 * split.teams + 32, shared_bytes, fields,
        FORMAT=layout.FORMATS.index(layout.format_of(weight)), GATED=weight.gated, FLOAT32=out.dtype == float32,
        ROWS=split.rows, CLUSTER=split.cluster, TEAMS=split.teams, NORMED=split.normed,
        UNITS=layout.num_units(weight) // (split.cluster * split.teams * split.fold), FOLD=split.fold,
        PACED_BYTES=_PACED_BYTES,
    )  # fmt: skip
