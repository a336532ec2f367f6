"""The mixture-of-experts layer. Placing and fusing experts is its own business, so drafters get both."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.layers.basic import Linear
from lockstep.layers.dealt_experts import DealtExperts
from lockstep.layers.mlp import Mlp, StoredMlp
from lockstep.layers.step import Step
from lockstep.ops.types import Placement, Routing
from lockstep.ops.update import Update
from lockstep.protocol.errors import SettingsError
from lockstep.weights.formats import FORMATS
from lockstep.weights.plan import WeightPlan
from lockstep.weights.weight import Weight


class _Choice(NamedTuple):
    """Each row's experts, and their weights."""

    ids: Tensor
    weights: Tensor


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
        layout = plan.layout
        first = routed[0]
        if layout.ep_size > len(routed):
            raise SettingsError(f"--ep-size {layout.ep_size} is above the model's {len(routed)} experts")
        self._gate = Linear(plan, first.gate.k, {gate: len(routed)}, published="dense", float32=True)
        self._bias = bias
        self._table = table
        self._limit = limit

        # When routed experts are rounded to 4 bits at load, the shared expert keeps 8, and cannot be fused with them.
        rounds_to_mxfp4 = plan.rounds_to("expert") == "mxfp4"
        may_fuse = plan.fuse_shared_experts and not rounds_to_mxfp4
        fused = _as_routed(shared, first) if shared and may_fuse else []
        cut_unit = FORMATS["mxfp4"].cut_unit if rounds_to_mxfp4 else first.cut_unit
        own, self._width = layout.share_experts(len(routed), first.width, cut_unit)
        self._shared = Mlp(plan, shared, limit) if shared and not fused else None

        others = [mlp for index, mlp in enumerate(routed) if index not in own.span]
        plan.leave_to_other_ranks(matrix for mlp in others for matrix in mlp)
        mlps = [mlp.cut(self._width.span) for mlp in (*routed[own.slice], *fused)]
        self._experts = DealtExperts(plan, mlps, num_chosen, len(fused)) if layout.exchange else plan.experts(mlps)
        placement = Placement(own.span.start, len(own), len(fused), layout.ep_size, layout.ep_rank)
        self._routing = replace(routing, placement=placement)
        self._num_terms = num_chosen + len(fused)

    def __call__(self, step: Step, x: Tensor) -> Update:
        out = step.buffer("moe", x.shape[1])
        run_shared = partial(self._shared.partial, step, x) if self._shared else None
        if not self._width.counts:  # This rank only holds a copy of another's part of the routed experts.
            term = run_shared() if run_shared else None
            return step.reduce(step.layout.experts, out if term is None else term, counts=term is not None)
        if isinstance(self._experts, DealtExperts):
            # The shared expert runs while the rows travel.
            run_routed = partial(self._dealt_terms, step, x, self._experts)
            routed, shared = step.both(run_routed, run_shared, second_can_wait=True)
            terms, choice = routed
            step.ops.add_terms(terms, choice.ids, choice.weights, out, shared)
        else:
            choice, shared = step.both(partial(self._choose, step, x), run_shared)
            step.experts.compute(step.ops, x, self._experts.value, choice.ids, choice.weights, out, shared, self._limit)
        return step.reduce(step.layout.experts, out)

    def _dealt_terms(self, step: Step, x: Tensor, experts: DealtExperts) -> tuple[Tensor, _Choice]:
        choice = self._choose(step, x)
        return experts.terms(step, x, choice.ids, self._limit), choice

    def _choose(self, step: Step, x: Tensor) -> _Choice:
        ids = step.buffer("moe.ids", self._num_terms, dtype=torch.int32)
        weights = step.buffer("moe.weights", self._num_terms, dtype=torch.float32)
        routing = replace(
            self._routing,
            bias=self._bias.value if self._bias else None,
            table=self._table.value if self._table else None,
        )
        logits = self._gate(step, x)
        if step.choices:
            step.choices.add(step.ops, logits, routing)
        step.ops.route(logits, routing, step.rows, ids, weights)
        return _Choice(ids, weights)


def _as_routed(shared: StoredMlp, routed: StoredMlp) -> list[StoredMlp]:
    """`shared` as experts shaped like `routed`, or none if the formats differ."""
    width = routed.width
    same_formats = all(ours.stored_type == theirs.stored_type for ours, theirs in zip(shared, routed, strict=True))
    same_grids = shared.width == width or all(width % size == 0 for size in routed.down.block)
    if not (same_formats and same_grids):
        return []
    return [shared.cut(range(start, start + width)) for start in range(0, shared.width, width)]
