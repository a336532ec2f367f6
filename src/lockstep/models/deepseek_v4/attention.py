"""DeepSeek-V4's attention: a window of recent entries, plus entries that each pool 4 or 128 positions."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.layers.basic import GroupedLinear, Linear, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.ops.types import Norm, Paged, Window
from lockstep.protocol.streams import Retention, Stream
from lockstep.weights.plan import WeightPlan

_INDEXED_RATIO = 4  # Its groups overlap, and an indexer chooses among its entries.


class Compressor:
    """Pools each group of `ratio` positions into one entry.

    The raw inputs that a later step will pool are a short stream of their own. So a rejected draft leaves nothing to
    undo: the entry that pooled it is invisible, and is written again when the group really ends.
    """

    def __init__(
        self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, width: int, fp8_channels: int
    ) -> None:
        overlaps = ratio == _INDEXED_RATIO
        raw_width = 2 * width if overlaps else width
        widths = {"wkv": raw_width, "wgate": raw_width}
        self._project = Linear(plan, config.hidden_size, widths, published="dense", float32=True)
        self._ape = plan.floats(plan.source("ape", (ratio, raw_width), torch.float32))
        self._norm = RmsNorm(plan, "norm", width, config.rms_norm_eps)
        open_groups = Retention(ratio if overlaps else 0, ratio, only_later_steps=True)
        self._raw = plan.stream(Stream(2 * raw_width, retention=open_groups, float32=True, replicated=True))
        self._entries = plan.stream(Stream(width, stride=ratio, fp8_channels=fp8_channels, replicated=True))
        self._rotary = rotary

    def __call__(self, step: Step, x: Tensor) -> Paged:
        raw = step.caches[self._raw]
        entries = step.caches[self._entries]
        rope = self._rotary.at(self._entries.width - self._rotary.width)
        step.ops.compress(self._project(step, x), raw, self._ape.value, self._norm.value, rope, entries, step.rows)
        return entries


class OwnRows(NamedTuple):
    """The rows whose attention this rank computes."""

    step: Step
    x: Tensor
    q_latent: Tensor  # The queries' normalised low-rank form.


class Queries(NamedTuple):
    step: Step  # Of this rank's own rows.
    q: Tensor
    selected: Tensor | None = None  # The compressed entries that each row attends to. None for all of them.


class Indexer:
    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary) -> None:
        num_heads = config.index_n_heads
        width = config.index_head_dim
        self.compressor = Compressor(plan / "compressor", config, rotary, _INDEXED_RATIO, width, fp8_channels=0)
        self._wq_b = Linear(plan, config.q_lora_rank, {"wq_b": num_heads * width})
        self._weights_proj = Linear(
            plan, config.hidden_size, {"weights_proj": num_heads}, published="dense", float32=True
        )
        self._config = config
        self._rotary = rotary

    def __call__(self, own: OwnRows, keys: Paged) -> Tensor:
        step = own.step
        width = self._config.index_head_dim
        q = self._wq_b(step, own.q_latent).view(len(step.rows), -1, width)
        step.ops.rotate(q, self._rotary.at(width - self._rotary.width), step.rows, q)
        selected = step.buffer("selected", self._config.index_topk, dtype=torch.int32)
        step.ops.select(q, self._weights_proj(step, own.x), keys, step.rows, selected)
        return selected


class Attention:
    """One vector per entry is both key and value for every head.

    With `block_rows`, each run has that many rows, which all see one another.
    """

    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, block_rows: int = 0) -> None:
        hidden = config.hidden_size
        width = config.head_dim
        q_rank = config.q_lora_rank
        nope = width - rotary.width
        heads_per_group = config.num_attention_heads // config.o_groups
        groups = plan.layout.attention.share(config.o_groups)
        heads = groups * heads_per_group

        self._down = Linear(plan, hidden, {"wq_a": q_rank, "wkv": width})
        self._q_norm = RmsNorm(plan, "q_norm", q_rank, config.rms_norm_eps)
        self._kv_norm = RmsNorm(plan, "kv_norm", width, config.rms_norm_eps)
        self._wq_b = Linear(plan, q_rank, {"wq_b": heads * width})
        self._sinks = plan.floats(plan.source("attn_sink", (heads.total,), torch.float32), heads)
        self._wo_a = GroupedLinear(plan, "wo_a", config.o_lora_rank, heads_per_group * width, groups)
        self._wo_b = Linear(plan, groups * config.o_lora_rank, {"wo_b": hidden})

        back = config.sliding_window if block_rows else config.sliding_window - 1
        self._recent = plan.stream(Stream(width, retention=Retention(back), fp8_channels=nope, replicated=True))
        self._compressor = Compressor(plan / "compressor", config, rotary, ratio, width, nope) if ratio else None
        self._indexer = Indexer(plan / "indexer", config, rotary) if ratio == _INDEXED_RATIO else None
        self._config = config
        self._rotary = rotary
        self._groups = groups
        self._nope = nope
        self._block_rows = block_rows

    def remember(self, step: Step, x: Tensor) -> Tensor:
        """Write the rows' window entries. Returns the queries' low-rank input, which the same product gives."""
        q, kv = self._down.split(step, x)
        rope = self._rotary.at(self._nope)
        step.ops.store(kv[:, None], step.caches[self._recent], step.rows, self._kv_norm.value, rope)
        return q

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        compress = partial(self._compressor, step, x) if self._compressor else None
        queries, entries = step.both(partial(self._queries, step, x), compress)

        own = queries.step
        out = own.buffer("attention", *queries.q.shape[1:])
        window = Window(step.caches[self._recent], self._config.sliding_window, self._block_rows)
        scale = self._config.head_dim**-0.5
        own.ops.sparse_attention(queries.q, own.rows, scale, out, window, entries, queries.selected, self._sinks.value)
        return step.join_queries(own, self._project_out(own, out), counts=self._groups.counts)

    def _queries(self, step: Step, x: Tensor) -> Queries:
        """The indexer's keys and its choice each run beside one half of the queries' projection."""
        if self._indexer is None:
            own = self._project_down(step, x)
            return Queries(own.step, self._project_up(own))
        own, keys = step.both(partial(self._project_down, step, x), partial(self._indexer.compressor, step, x))
        assert keys is not None
        q, selected = step.both(partial(self._project_up, own), partial(self._indexer, own, keys))
        return Queries(own.step, q, selected)

    def _project_down(self, step: Step, x: Tensor) -> OwnRows:
        q = self.remember(step, x)
        if not self._block_rows:  # A block's rows stay together.
            step, (x, q) = step.own_queries(x, q)
        return OwnRows(step, x, self._q_norm(step, q))

    def _project_up(self, own: OwnRows) -> Tensor:
        step = own.step
        width = self._config.head_dim
        q = self._wq_b(step, own.q_latent).view(len(step.rows), -1, width)
        step.ops.rotate(q, self._rotary.at(self._nope), step.rows, q, Norm(width, self._config.rms_norm_eps))
        return q

    def _project_out(self, step: Step, heads: Tensor) -> Tensor:
        """The values were rotated as keys, so the heads' results are first rotated back by the query's position."""
        rotated = heads[:, :, self._nope :]
        step.ops.rotate(rotated, self._rotary.at(0, back=True), step.rows, rotated)
        num_groups = len(self._groups)
        reduced = step.buffer("attention.reduced", num_groups, self._config.o_lora_rank)
        self._wo_a(step, heads.view(len(step.rows), num_groups, -1), reduced)
        return self._wo_b(step, reduced.flatten(1))
