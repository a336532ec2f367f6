"""Launching few_experts.cu, the experts of a few rows. Nothing here affects the bits."""

import math
from typing import NamedTuple

from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, layout
from lockstep.ops.cuda.hopper.rounding import aligned
from lockstep.ops.cuda.launch import Workspace
from lockstep.ops.types import Experts, Matrix

MAX_ROWS = 8
_MAX_PAIRS = 80
_MAX_STAGES = 24
_TABLE_BYTES = 6 * 1024  # At least sizeof(Shared).
_OVERREAD_BYTES = 1024  # The tensor cores read eight rows, wherever the inputs end.


class Pipeline(NamedTuple):
    """How one of the two products streams its weights."""

    teams: int
    units: int  # In a stage.
    stages: int
    ahead: int  # Stages that each team asks L2 for, beyond its ring.
    cluster: int = 1
    residents: int = 1

    @property
    def threads(self) -> int:
        return self.teams * (128 + 32)


def _stage_bytes(matrix: Matrix, units: int) -> int:
    format = layout.format_of(matrix)
    return units * (layout.UNIT_BYTES[format] + layout.SCALE_BYTES[format])


def _other_bytes(matrix: Matrix, ids: Tensor) -> int:
    """All of a CUDA block's shared memory but the stages."""
    format = layout.format_of(matrix)
    height = len(ids) if matrix.gated else ids.numel()
    row_bytes = layout.num_units(matrix) * (layout.ROW_BYTES[format] + (4 if format == "fp8" else 0))
    term_bytes = 0 if matrix.gated else 64 * 2
    return _TABLE_BYTES + height * (row_bytes + term_bytes) + _OVERREAD_BYTES


def pipeline(matrix: Matrix, ids: Tensor) -> Pipeline | None:
    """None if the inputs leave too little shared memory for the weights."""
    teams = 4
    all_units = layout.num_units(matrix)
    units = max(count for count in range(1, 5) if all_units % count == 0 and _stage_bytes(matrix, count) < 18 * 1024)
    stages = 2 * teams
    if _other_bytes(matrix, ids) + stages * _stage_bytes(matrix, units) > driver.SHARED_BYTES:
        return None
    if matrix.gated:
        return Pipeline(teams, units, stages, 2)
    return Pipeline(teams, units, stages, 0, min(max(card.current().num_sms // layout.num_blocks(matrix), 1), 4))


def suits(experts: Experts, ids: Tensor) -> bool:
    if len(ids) > MAX_ROWS or ids.numel() > _MAX_PAIRS or not experts.gate_up[0].gated:
        return False
    for matrix in experts.gate_up[0], experts.down[0]:
        found = pipeline(matrix, ids) if matrix.tiled else None
        if found is None or len(experts.down) > found.threads:
            return False
    return True


def project_up(workspace: Workspace, x: Tensor, experts: Experts, ids: Tensor, limit: float | None) -> Tensor:
    """The inner values of each place, which `project_down` must take next."""
    (inner,) = workspace.take((x.dtype, (ids.numel(), experts.down[0].k)))
    _launch(aligned(workspace, x[:, None])[:, 0], experts, experts.gate_up[0], ids, inner, limit=limit)
    return inner


def project_down(
    inner: Tensor, experts: Experts, ids: Tensor, weights: Tensor, out: Tensor, add: Tensor | None
) -> None:
    _launch(inner, experts, experts.down[0], ids, out, weights=weights, add=add)


def _launch(
    x: Tensor,
    experts: Experts,
    matrix: Matrix,
    ids: Tensor,
    out: Tensor,
    *,
    weights: Tensor | None = None,
    add: Tensor | None = None,
    limit: float | None = None,
) -> None:
    plan = pipeline(matrix, ids)
    assert plan
    num_blocks = layout.num_blocks(matrix)
    strides = (0 if rows is None else rows.stride(0) for rows in (weights, add, out))
    fields = (
        x, ids, experts.addresses, weights, add, out, x.stride(0) // 8, matrix.k // 8, *strides,
        *ids.shape, len(experts.down), matrix.n, num_blocks, plan.stages, plan.ahead if experts.resident else 0,
        float(math.inf if limit is None else limit),
    )  # fmt: skip
    grid = min(ids.numel() * num_blocks, card.current().num_sms) if matrix.gated else num_blocks * plan.cluster
    shared_bytes = _other_bytes(matrix, ids) + plan.stages * _stage_bytes(matrix, plan.units)
    driver.launch(
        "few_experts", grid, plan.threads, shared_bytes, fields,
        FORMAT=layout.FORMATS.index(layout.format_of(matrix)), GATED=matrix.gated, TEAMS=plan.teams,
        THREADS=plan.threads, CLUSTER=plan.cluster, UNITS=plan.units, ALL_UNITS=layout.num_units(matrix),
        MAX_PAIRS=_MAX_PAIRS, MAX_STAGES=_MAX_STAGES, RESIDENTS=plan.residents,
    )  # fmt: skip
