"""V4's compressors, which make its entries and its indexer's keys."""

import torch
from torch import Tensor

from lockstep.layers.basic import Input, Linear, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.ops.types import Paged
from lockstep.protocol.streams import Retention, Stream
from lockstep.weights.plan import WeightPlan

INDEXED_RATIO = 4  # Its groups overlap, and an indexer chooses among its entries.


class _Pooling:
    """Pools each group of `entries.stride` positions into one entry.

    The raw inputs that a later step will pool are a short stream of their own. So a rejected draft leaves nothing to
    undo: the entry that pooled it is invisible, and is written again when the group really ends.
    """

    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, entries: Stream) -> None:
        ratio = entries.stride
        overlaps = ratio == INDEXED_RATIO
        self.raw_width = 2 * entries.width if overlaps else entries.width  # Of `wkv`, and of `wgate`.
        self._ape = plan.floats(plan.source("ape", (ratio, self.raw_width), torch.float32))
        self._norm = RmsNorm(plan, "norm", entries.width, config.rms_norm_eps)
        open_groups = Retention(ratio if overlaps else 0, ratio, only_later_steps=True)
        self._raw = plan.stream(Stream(2 * self.raw_width, retention=open_groups, float32=True, replicated=True))
        self._entries = plan.stream(entries)
        self._rotary = rotary

    def __call__(self, step: Step, projected: Tensor) -> Paged:
        raw = step.caches[self._raw]
        entries = step.caches[self._entries]
        rope = self._rotary.at(self._entries.width - self._rotary.width)
        step.ops.compress(projected, raw, self._ape.value, self._norm.value, rope, entries, step.rows)
        return entries


class Compressor:
    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int) -> None:
        width = config.head_dim
        entries = Stream(width, stride=ratio, fp8_channels=width - rotary.width, replicated=True)
        self._pool = _Pooling(plan, config, rotary, entries)
        widths = dict.fromkeys(("wkv", "wgate"), self._pool.raw_width)
        self.project = Linear(plan, config.hidden_size, widths, published="dense", float32=True)

    def __call__(self, step: Step, x: Input) -> Paged:
        return self._pool(step, self.project(step, x))


class IndexKeys:
    """The indexer's own compressor. Its product also gives the weights of the indexer's heads."""

    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary) -> None:
        keys = Stream(config.index_head_dim, stride=INDEXED_RATIO, index_keys=True, replicated=True)
        self._pool = _Pooling(plan / "compressor", config, rotary, keys)
        widths = dict.fromkeys(("compressor.wkv", "compressor.wgate"), self._pool.raw_width)
        widths["weights_proj"] = config.index_n_heads
        self.project = Linear(plan, config.hidden_size, widths, published="dense", float32=True)

    def __call__(self, step: Step, x: Input) -> tuple[Paged, Tensor]:
        projected = self.project(step, x)
        num_pooled = 2 * self._pool.raw_width
        return self._pool(step, projected[:, :num_pooled]), projected[:, num_pooled:]
