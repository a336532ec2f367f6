"""DeepSeek-V4's attention: a window of recent entries, plus entries that each pool 4 or 128 positions."""

from functools import partial

from torch import Tensor

from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.entries import INDEXED_RATIO, Compressor, Indexer
from lockstep.models.deepseek_v4.heads import Heads, Queries
from lockstep.ops.update import Update
from lockstep.protocol.streams import Stream
from lockstep.weights.plan import WeightPlan


class Attention:
    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, block_rows: int = 0) -> None:
        width = config.head_dim
        nope = width - rotary.width
        entry = Stream(width, fp8_channels=nope, replicated=True)
        self.heads = Heads(plan, config, rotary, entry, block_rows=block_rows, normalizes_queries=True)
        self._compressor = Compressor(plan / "compressor", config, rotary, ratio, width, nope) if ratio else None
        self._indexer = None
        if ratio == INDEXED_RATIO:
            index_width = config.index_head_dim
            self._make_keys = Compressor(
                plan / "indexer.compressor", config, rotary, ratio, index_width, fp8_channels=0
            )
            self._indexer = Indexer(plan / "indexer", config, rotary)

    def __call__(self, step: Step, x: Tensor) -> Update:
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
