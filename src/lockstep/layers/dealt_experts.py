"""A layer's experts under DP attention. Each DP rank holds some, and computes them for the rows of all."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.layers.mlp import StoredMlp
from lockstep.layers.step import Step
from lockstep.parallel.dealing import Deal, destinations, home_deal
from lockstep.parallel.exchange import RowShape
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan


class DealtExperts:
    """It is a `DealtLayer` too."""

    def __init__(self, plan: WeightPlan, mlps: Sequence[StoredMlp], num_chosen: int, num_shared: int) -> None:
        """The last `num_shared` of `mlps` are fused shared experts, which every rank holds for its own rows."""
        group = plan.layout.data
        assert plan.layout.exchange is not None
        self._exchange = plan.layout.exchange
        self._rank = group.rank
        self._num_shared = num_shared
        self._num_routed = len(mlps) - num_shared

        self.home = home_deal(self._num_routed, group.size, self._exchange.num_redundant_experts)
        held = [*self.home[group.rank].tolist(), *range(self._num_routed, len(mlps))]
        plan.leave_to_other_ranks(matrix for index, mlp in enumerate(mlps) if index not in held for matrix in mlp)
        self._experts = plan.experts([mlps[index] for index in held], may_move=self._exchange.is_balanced)
        down = mlps[0].down
        has_blocks = down.has_blocks or plan.has_block_experts(plan.expert_layers[-1])
        self.row_shape = RowShape(down.n, num_chosen + num_shared, has_float32_terms=has_blocks)
        self._table = plan.declare((), lambda loader: self._table_for(self.home, loader.ops.device))
        self._counts = plan.declare((), self._no_counts)
        plan.dealt_layers.append(self)

    def terms(self, step: Step, x: Tensor, ids: Tensor, limit: float | None) -> Tensor:
        """`Ops.expert_terms` over all of the layer's experts."""
        ops = step.ops
        link = self._exchange.link_for(x)
        if self._exchange.is_balanced:
            ops.run_torch(partial(self._count, ids))
        delivery = link.dispatch(ops, step.buffer, x, ids, self._table.value, self.row_shape.term_dtype(ops))
        ops.expert_terms(delivery.rows, self._experts.value, delivery.ids, delivery.terms, limit)
        return link.collect(ops, step.buffer, delivery)

    # For the balancer

    @property
    def counts(self) -> Tensor:
        return self._counts.value[1 : 1 + self._num_routed]

    def cell(self, index: int) -> Tensor:
        experts = self._experts.value
        assert isinstance(experts, HousedExperts)
        return experts.device[index]

    def follow(self, deal: Deal) -> None:
        self._table.value.copy_(self._table_for(deal, self._table.value.device))

    def _table_for(self, deal: Deal, device: torch.device) -> Tensor:
        table = torch.from_numpy(destinations(deal, self._rank, self._num_shared))
        return table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table

    def _no_counts(self, loader: Loader) -> Tensor:
        """By id, from -1 on."""
        return torch.zeros(1 + self._num_routed + self._num_shared, dtype=torch.int64, device=loader.ops.device)

    def _count(self, ids: Tensor) -> None:
        counts = self._counts.value
        counts.index_add_(0, ids.flatten() + 1, counts.new_ones(ids.numel()))
