"""The indexer of V3.2, V4 and V4.1, which chooses the entries that each row attends to."""

import math
from dataclasses import fields, replace
from typing import Protocol

import torch
from torch import Tensor

from lockstep.layers.basic import Linear, PendingNorm
from lockstep.layers.step import Step
from lockstep.ops.types import Candidates, Paged, Rope, Rows, RowSplit
from lockstep.weights.plan import WeightPlan

KEY_WIDTHS = (16, 32, 64, 128)  # Those for which the Hadamard matrix and one FP8 scale are implemented.
MAX_UNSHARED_ROWS = 512  # Up to here, a message between ranks often takes longer than the scores that it saves.


class IndexerConfig(Protocol):
    @property
    def index_n_heads(self) -> int: ...
    @property
    def index_head_dim(self) -> int: ...
    @property
    def index_topk(self) -> int: ...


def selection_buffer(step: Step, config: IndexerConfig) -> Tensor:
    """It holds the choice of the latest indexer."""
    return step.buffer("selected", config.index_topk, dtype=torch.int32)


class Indexer:
    """Every rank has all of its heads. In a large step, the ranks therefore each choose for a share of the rows.

    The keys and the heads' weights depend on the layer's input alone, so the model makes them beside `q_latent`.
    """

    def __init__(self, plan: WeightPlan, config: IndexerConfig, q_rank: int) -> None:
        self._wq_b = Linear(plan, q_rank, {"wq_b": config.index_n_heads * config.index_head_dim})
        self._config = config

    def __call__(
        self,
        step: Step,
        q_latent: PendingNorm,
        weights: Tensor,
        keys: Paged,
        rope: Rope,
        among: Candidates | None = None,
        nominate: Candidates | None = None,
    ) -> Tensor:
        """Candidates stay with the rank that chose them, which has the same rows in later layers."""

        def choose(own: Step, q_latent: PendingNorm, weights: Tensor, out: Tensor) -> None:
            q = self._wq_b(own, q_latent).view(len(out), self._config.index_n_heads, -1)
            own.ops.select(q, weights, keys, own.rows, out, _head(among, len(out)), _head(nominate, len(out)), rope)

        selected = selection_buffer(step, self._config)
        group = step.layout.attention
        if group.size == 1 or len(step.rows) <= MAX_UNSHARED_ROWS:
            choose(step, q_latent, weights, selected)
            return selected

        split = _split_rows(step)
        own = replace(step, rows=split.rows)
        own_latent = PendingNorm(_own_rows(own, split, "indexer.own_latent", q_latent.x), q_latent.norm)
        own_weights = _own_rows(own, split, "indexer.own_weights", weights)
        own_selected = selected[: len(own.rows)]
        choose(own, own_latent, own_weights, own_selected)
        shares = group.gather(step.ops, own_selected).flatten(0, 1)
        # `copy` takes only floats, whose bits it keeps.
        step.ops.copy(shares.view(torch.float32), selected.view(torch.float32), sources=split.places)
        return selected


def _split_rows(step: Step) -> RowSplit:
    """Each rank gets an early block of rows and a late one, so that all score about equally many entries."""
    group = step.layout.attention
    num_own_rows = 2 * math.ceil(len(step.rows) / (2 * group.size))

    def take(name: str) -> Tensor:
        return step.buffer(f"indexer.split.{name}", dtype=torch.int32)

    split = RowSplit(
        rank=group.rank,
        num_ranks=group.size,
        interleaved=False,
        rows=Rows(*(take(field.name) for field in fields(Rows))).head(num_own_rows),
        sources=take("sources")[:num_own_rows],
        places=take("places"),
    )
    step.ops.split_rows(step.rows, split)
    return split


def _own_rows(own: Step, split: RowSplit, name: str, tensor: Tensor) -> Tensor:
    out = own.buffer(name, tensor.shape[1], dtype=tensor.dtype)
    own.ops.copy(tensor, out, sources=split.sources)
    return out


def _head(candidates: Candidates | None, num_rows: int) -> Candidates | None:
    return None if candidates is None else replace(candidates, blocks=candidates.blocks[:num_rows])
