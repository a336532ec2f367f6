"""DeepSeek-V4's attention: a window of recent entries, plus entries that each pool 4 or 128 positions."""

from functools import partial

import torch
from torch import Tensor

from lockstep.layers.basic import GroupedLinear, Linear, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4_config import V4Config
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
        overlap = ratio == _INDEXED_RATIO
        raw = 2 * width if overlap else width
        self._project = Linear(plan, config.hidden_size, {"wkv": raw, "wgate": raw}, published="dense", float32=True)
        self._ape = plan.floats(plan.source("ape", (ratio, raw), torch.float32))
        self._norm = RmsNorm(plan, "norm", width, config.rms_norm_eps)
        open_groups = Retention(ratio if overlap else 0, ratio, only_later_steps=True)
        self._raw = plan.stream(Stream(2 * raw, retention=open_groups, float32=True))
        self._entries = plan.stream(Stream(width, stride=ratio, fp8_channels=fp8_channels))
        self._rotary = rotary

    def __call__(self, step: Step, x: Tensor) -> Paged:
        raw, entries = step.caches[self._raw], step.caches[self._entries]
        rope = self._rotary.at(self._entries.width - self._rotary.width)
        step.ops.compress(self._project(step, x), raw, self._ape.value, self._norm.value, rope, entries, step.rows)
        return entries


class Indexer:
    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary) -> None:
        heads, width = config.index_n_heads, config.index_head_dim
        self.compressor = Compressor(plan / "compressor", config, rotary, _INDEXED_RATIO, width, fp8_channels=0)
        self._wq_b = Linear(plan, config.q_lora_rank, {"wq_b": heads * width})
        self._weights_proj = Linear(plan, config.hidden_size, {"weights_proj": heads}, published="dense", float32=True)
        self._rotary, self._width, self._count = rotary, width, config.index_topk

    def __call__(self, step: Step, x: Tensor, qr: Tensor, keys: Paged) -> Tensor:
        q = self._wq_b(step, qr).view(len(step.rows), -1, self._width)
        step.ops.rotate(q, self._rotary.at(self._width - self._rotary.width), step.rows, q)
        selected = step.buffer("selected", self._count, dtype=torch.int32)
        step.ops.select(q, self._weights_proj(step, x), keys, step.rows, selected)
        return selected


class Attention:
    """One vector per entry is both key and value for every head. With `block`, a run's rows all see one another."""

    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, block: int = 0) -> None:
        hidden, width, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        q_rank, nope, per_group = (
            config.q_lora_rank,
            width - rotary.width,
            config.num_attention_heads // config.o_groups,
        )
        self._groups = groups = plan.layout.heads.share(config.o_groups)
        heads = groups * per_group
        self._down = Linear(plan, hidden, {"wq_a": q_rank, "wkv": width})
        self._q_norm, self._kv_norm = RmsNorm(plan, "q_norm", q_rank, eps), RmsNorm(plan, "kv_norm", width, eps)
        self._wq_b = Linear(plan, q_rank, {"wq_b": heads * width})
        self._sinks = plan.floats(plan.source("attn_sink", (heads.total,), torch.float32), heads)
        self._wo_a = GroupedLinear(plan, "wo_a", config.o_lora_rank, per_group * width, groups)
        self._wo_b = Linear(plan, groups * config.o_lora_rank, {"wo_b": hidden})
        back = config.sliding_window if block else config.sliding_window - 1
        self._recent = plan.stream(Stream(width, retention=Retention(back), fp8_channels=nope))
        self._compressor = Compressor(plan / "compressor", config, rotary, ratio, width, nope) if ratio else None
        self._indexer = Indexer(plan / "indexer", config, rotary) if ratio == _INDEXED_RATIO else None
        self._config, self._rotary, self._nope, self._block = config, rotary, nope, block

    def remember(self, step: Step, x: Tensor) -> Tensor:
        """Write the rows' window entries. Returns the query's low-rank input, which the same product gives."""
        q, kv = self._down.split(step, x)
        step.ops.store(
            kv[:, None], step.caches[self._recent], step.rows, self._kv_norm.value, self._rotary.at(self._nope)
        )
        return q

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        ops, config, width = step.ops, self._config, self._config.head_dim
        queries, cache = step.both(
            partial(self._queries, step, x), partial(self._compressor, step, x) if self._compressor else None
        )
        own, q, selected = queries
        rows = own.rows
        out = own.buffer("attention", *q.shape[1:])
        window = Window(step.caches[self._recent], config.sliding_window, self._block)
        ops.sparse_attention(q, rows, width**-0.5, out, window, cache, selected, self._sinks.value)
        ops.rotate(turned := out[:, :, self._nope :], self._rotary.at(0, back=True), rows, turned)
        reduced = own.buffer("attention.reduced", len(self._groups), config.o_lora_rank)
        self._wo_a(own, out.view(len(rows), len(self._groups), -1), reduced)
        out = self._wo_b(own, reduced.flatten(1))
        return step.join_queries(own, out, counts=self._groups.counts)

    def _queries(self, step: Step, x: Tensor) -> tuple[Step, Tensor, Tensor | None]:
        """This rank's rows, their queries, and the entries that they select."""
        ops, indexer, width = step.ops, self._indexer, self._config.head_dim

        def reduce() -> tuple[Step, Tensor, Tensor]:
            q = self.remember(step, x)
            own, (own_x, q) = (step, [x, q]) if self._block else step.own_queries(x, q)  # A block's run stays whole.
            return own, own_x, self._q_norm(own, q)

        def expand() -> Tensor:
            q = self._wq_b(own, qr).view(len(own.rows), -1, width)
            ops.rotate(q, self._rotary.at(self._nope), own.rows, q, Norm(width, self._config.rms_norm_eps))
            return q

        reduced, keys = step.both(reduce, partial(indexer.compressor, step, x) if indexer else None)
        own, own_x, qr = reduced
        return own, *step.both(expand, partial(indexer, own, own_x, qr, keys) if indexer and keys else None)
