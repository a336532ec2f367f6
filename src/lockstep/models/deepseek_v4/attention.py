"""DeepSeek-V4's attention: a window of recent entries, plus entries that each pool 4 or 128 positions."""

from functools import partial

import torch
from torch import Tensor

from lockstep.layers.basic import Linear, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.heads import Heads, Indexer, Queries
from lockstep.ops.types import Paged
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


class Attention:
    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, block_rows: int = 0) -> None:
        width = config.head_dim
        nope = width - rotary.width
        entry = Stream(width, fp8_channels=nope, replicated=True)
        self.heads = Heads(plan, config, rotary, entry, block_rows=block_rows, normalizes_queries=True)
        self._compressor = Compressor(plan / "compressor", config, rotary, ratio, width, nope) if ratio else None
        self._indexer = None
        if ratio == _INDEXED_RATIO:
            index_width = config.index_head_dim
            self._make_keys = Compressor(
                plan / "indexer.compressor", config, rotary, ratio, index_width, fp8_channels=0
            )
            self._indexer = Indexer(plan / "indexer", config, rotary)

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        compress = partial(self._compressor, step, x) if self._compressor else None
        queries, entries = step.both(partial(self._queries, step, x), compress)
        return self.heads.attend(step, queries, entries)

    def _queries(self, step: Step, x: Tensor) -> Queries:
        """The indexer's keys and its choice each run beside one half of the queries' projection."""
        if self._indexer is None:
            return self.heads.project_up(self.heads.project_down(step, x))
        own, keys = step.both(partial(self.heads.project_down, step, x), partial(self._make_keys, step, x))
        assert keys is not None
        return self.heads.project_up(own, partial(self._indexer, own, keys))
