"""What the attention of V4 and of V4.1 share: the heads with their window."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.layers.basic import GroupedLinear, Input, Linear, PendingNorm, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.ops.types import HeadRotation, Norm, Paged, Window
from lockstep.ops.update import Update
from lockstep.protocol.streams import Retention, Stream
from lockstep.weights.plan import WeightPlan


class OwnRows(NamedTuple):
    """The rows whose attention this rank computes."""

    step: Step
    q_latent: PendingNorm  # The queries' low-rank form.
    store: Callable[[], None]  # Writes the window's entries, which the queries need not wait for.


class Queries(NamedTuple):
    step: Step  # Of this rank's own rows.
    q: Tensor  # Not yet rotated.
    selected: Tensor | None = None  # The compressed entries that each row attends to. None for all of them.


class Heads:
    """One vector per entry is both key and value for every head.

    `entry` gives the format of the window's entries. With `block_rows`, each run has that many rows, which all see one
    another.
    """

    def __init__(
        self,
        plan: WeightPlan,
        config: V4Config,
        rotary: Rotary,
        entry: Stream,
        *,
        block_rows: int,
        normalizes_queries: bool,
    ) -> None:
        hidden = config.hidden_size
        width = config.head_dim
        q_rank = config.q_lora_rank
        heads_per_group = config.num_attention_heads // config.o_groups
        groups = plan.layout.attention.share(config.o_groups)
        heads = groups * heads_per_group

        self.down = Linear(plan, hidden, {"wq_a": q_rank, "wkv": width})
        self._q_norm = RmsNorm(plan, "q_norm", q_rank, config.rms_norm_eps)
        self._kv_norm = RmsNorm(plan, "kv_norm", width, config.rms_norm_eps)
        self._wq_b = Linear(plan, q_rank, {"wq_b": heads * width})
        self._sinks = plan.floats(plan.source("attn_sink", (heads.total,), torch.float32), heads)
        self._wo_a = GroupedLinear(plan, "wo_a", config.o_lora_rank, heads_per_group * width, groups)
        self._wo_b = Linear(plan, groups * config.o_lora_rank, {"wo_b": hidden})

        back = config.sliding_window if block_rows else config.sliding_window - 1
        self._recent = plan.stream(replace(entry, retention=Retention(back)))
        self._head_norm = Norm(width, config.rms_norm_eps) if normalizes_queries else None
        self._config = config
        self._rotary = rotary
        self._groups = groups
        self._nope = width - rotary.width
        self._block_rows = block_rows

    def remember(self, step: Step, x: Tensor) -> None:
        """Write the rows' window entries, and nothing else."""
        _, kv = self.down.split(step, x)
        self._store(step, kv)

    def project_down(self, step: Step, x: Input) -> OwnRows:
        q, kv = self.down.split(step, x)
        store = partial(self._store, step, kv)
        if not self._block_rows:  # A block's rows stay together.
            step, (q,) = step.own_queries(q)
        return OwnRows(step, PendingNorm(q, self._q_norm.value), store)

    def project_up(self, own: OwnRows, select: Callable[[], Tensor] | None = None) -> Queries:
        """`select` runs beside the projection and takes longer. Without it, the window's entries are written there."""
        step = own.step

        def project() -> Tensor:
            return self._wq_b(step, own.q_latent).view(len(step.rows), -1, self._config.head_dim)

        def project_and_store() -> Tensor:
            q = project()
            own.store()
            return q

        if select is None:
            _, q = step.both(own.store, project)  # What follows a join overlaps only the second branch.
            assert q is not None
            return Queries(step, q)
        q, selected = step.both(project_and_store, select)
        return Queries(step, q, selected)

    def attend(self, step: Step, queries: Queries, entries: Paged | None) -> Update:
        """The sublayer's result, from the window and the compressed `entries`."""
        own = queries.step
        out = own.buffer("attention", *queries.q.shape[1:])
        window = Window(step.caches[self._recent], self._config.sliding_window, self._block_rows)
        scale = self._config.head_dim**-0.5
        rotation = HeadRotation(self._rotary.at(self._nope), self._rotary.at(self._nope, back=True), self._head_norm)
        sinks = self._sinks.value
        own.ops.sparse_attention(queries.q, own.rows, scale, out, window, entries, queries.selected, sinks, rotation)
        return step.join_queries(own, self._project_out(own, out), counts=self._groups.counts)

    def _store(self, step: Step, kv: Tensor) -> None:
        rope = self._rotary.at(self._nope)
        step.ops.store(kv[:, None], step.caches[self._recent], step.rows, self._kv_norm.value, rope)

    def _project_out(self, step: Step, heads: Tensor) -> Tensor:
        num_groups = len(self._groups)
        reduced = step.buffer("attention.reduced", num_groups, self._config.o_lora_rank)
        self._wo_a(step, heads.view(len(step.rows), num_groups, -1), reduced)
        return self._wo_b(step, reduced.flatten(1))
