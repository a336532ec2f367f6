"""Launching few_experts.cu, the MXFP4 experts of a few rows. Nothing here affects the bits."""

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
_MAX_WIDTH = 1024  # Of an expert on this rank.
_MAX_STAGES = 8
_UNIT_BYTES = layout.UNIT_BYTES["mxfp4"] + layout.SCALE_BYTES["mxfp4"]
_STAGES_AHEAD = 1  # That each team of the first product asks L2 for, beyond its ring.
_TABLE_BYTES = 6 * 1024  # At least sizeof(Shared).
_OVERREAD_BYTES = 1024  # The tensor cores read eight rows, wherever the inputs end.


class Pipeline(NamedTuple):
    """How one of the two products streams its weights."""

    teams: int
    units: int  # In a stage.
    stages: int

    @property
    def threads(self) -> int:
        return self.teams * (128 + 32)


def _other_bytes(matrix: Matrix, ids: Tensor) -> int:
    """All of a CUDA block's shared memory but the stages."""
    height = len(ids) if matrix.gated else ids.numel()
    row_bytes = layout.num_units(matrix) * layout.ROW_BYTES["mxfp4"]
    term_bytes = 0 if matrix.gated else 64 * 2
    return _TABLE_BYTES + height * (row_bytes + term_bytes) + _OVERREAD_BYTES


def _pipeline(matrix: Matrix, ids: Tensor) -> Pipeline | None:
    """None if the inputs leave too little shared memory for the weights."""
    units = max(count for count in range(1, 6) if layout.num_units(matrix) % count == 0)
    stages = min((driver.SHARED_BYTES - _other_bytes(matrix, ids)) // (units * _UNIT_BYTES), _MAX_STAGES)
    return Pipeline(4 if stages == _MAX_STAGES else 3, units, stages) if stages >= 6 else None


def suits(experts: Experts, ids: Tensor) -> bool:
    """With other formats or wider experts, the weights' bytes set the time, and product.cu streams them better."""
    gate_up = experts.gate_up[0]
    down = experts.down[0]
    if len(ids) > MAX_ROWS or ids.numel() > _MAX_PAIRS or down.k > _MAX_WIDTH or not gate_up.gated:
        return False
    for matrix in gate_up, down:
        plan = _pipeline(matrix, ids) if matrix.tiled and matrix.format == "mxfp4" else None
        if plan is None or len(experts.down) > plan.threads:
            return False
    return True


def experts(
    workspace: Workspace,
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    out: Tensor,
    add: Tensor | None,
    limit: float | None,
) -> None:
    (inner,) = workspace.take((x.dtype, (ids.numel(), experts.down[0].k)))
    _launch(aligned(workspace, x[:, None])[:, 0], experts, experts.gate_up[0], ids, inner, limit=limit)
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
    plan = _pipeline(matrix, ids)
    assert plan
    num_sms = card.current().num_sms
    num_blocks = layout.num_blocks(matrix)
    cluster = 1 if matrix.gated else min(max(num_sms // num_blocks, 1), 2)
    stages_ahead = _STAGES_AHEAD if matrix.gated and experts.resident else 0
    strides = (0 if rows is None else rows.stride(0) for rows in (weights, add, out))
    fields = (
        x, ids, experts.addresses, weights, add, out, x.stride(0) // 8, matrix.k // 8, *strides,
        *ids.shape, len(experts.down), matrix.n, num_blocks, plan.stages, stages_ahead,
        float(math.inf if limit is None else limit),
    )  # fmt: skip
    grid = min(ids.numel() * num_blocks, num_sms) if matrix.gated else num_blocks * cluster
    shared_bytes = _other_bytes(matrix, ids) + plan.stages * plan.units * _UNIT_BYTES
    if matrix.gated:
        shared_bytes = max(shared_bytes, layout.EXCLUSIVE_BYTES)
    driver.launch(
        "few_experts", grid, plan.threads, shared_bytes, fields,
        FORMAT=layout.FORMATS.index(layout.format_of(matrix)), GATED=matrix.gated, TEAMS=plan.teams,
        THREADS=plan.threads, CLUSTER=cluster, UNITS=plan.units, ALL_UNITS=layout.num_units(matrix),
        MAX_PAIRS=_MAX_PAIRS, MAX_STAGES=_MAX_STAGES,
    )  # fmt: skip
