"""The mixture-of-experts layer. Placing and fusing experts is its own business, so drafters get both."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lockstep.layers.basic import Linear
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.layers.step import Step
from lockstep.ops.types import Placement, Routing
from lockstep.protocol.errors import SettingsError
from lockstep.weights.plan import Weight, WeightPlan


class Moe:
    def __init__(
        self,
        plan: WeightPlan,
        routed: Sequence[StoredMlp],
        routing: Routing,
        num_chosen: int,
        *,
        gate: str = "gate",
        shared: StoredMlp | None = None,
        bias: Weight[Tensor] | None = None,
        table: Weight[Tensor] | None = None,
        limit: float | None = None,
    ) -> None:
        layout, like = plan.layout, routed[0]
        if layout.ep_size > len(routed):
            raise SettingsError(f"--ep-size {layout.ep_size} is above the model's {len(routed)} experts")
        self._gate = Linear(plan, like.gate.k, {gate: len(routed)}, published="dense", float32=True)
        narrowed = plan.rounds_to("expert") == "mxfp4"  # Then the shared expert keeps 8 bits, and cannot be fused.
        own, self._width = layout.share_experts(len(routed), like.width, 32 if narrowed else like.unit)
        fused = _as_routed(shared, like) if shared and plan.fuse_shared_experts and not narrowed else []
        self._shared = Mlp(plan, shared, limit) if shared and not fused else None
        plan.leave_to_other_ranks(matrix for index, mlp in enumerate(routed) if index not in own.span for matrix in mlp)
        self._experts = plan.experts([mlp.cut(self._width.span) for mlp in (*routed[own.slice], *fused)])
        self._routing = replace(
            routing, placement=Placement(own.span.start, len(own), len(fused), layout.ep_size, layout.ep_rank)
        )
        self._num_terms = num_chosen + len(fused)
        self._bias, self._table, self._limit = bias, table, limit

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        out = step.buffer("moe", x.shape[1])
        choice, shared = step.both(
            lambda: self._choose(step, x) if self._width.counts else None,
            partial(self._shared.partial, step, x) if self._shared else None,
        )
        if choice:
            step.experts.compute(step.ops, x, self._experts.value, *choice, out, shared, self._limit)
        elif shared is not None:
            out = shared
        return step.layout.world.sum(step.ops, out, counts=self._width.counts or shared is not None)

    def _choose(self, step: Step, x: Tensor) -> tuple[Tensor, Tensor]:
        ids = step.buffer("moe.ids", self._num_terms, dtype=torch.int32)
        weights = step.buffer("moe.weights", self._num_terms, dtype=torch.float32)
        bias, table = (weight.value if weight else None for weight in (self._bias, self._table))
        step.ops.route(self._gate(step, x), replace(self._routing, bias=bias, table=table), step.rows, ids, weights)
        return ids, weights


def _as_routed(shared: StoredMlp, like: StoredMlp) -> list[StoredMlp]:
    """`shared` as experts shaped like `like`, or none if the formats differ."""
    same_formats = all(a.weight.dtype == b.weight.dtype for a, b in zip(shared, like, strict=True))
    same_grids = shared.width == like.width or all(like.width % size == 0 for size in like.down.block)
    if not (same_formats and same_grids):
        return []
    return [shared.cut(range(start, start + like.width)) for start in range(0, shared.width, like.width)]
