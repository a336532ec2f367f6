"""DeepSeek-V4's attention: a window of recent entries, plus entries that each pool 4 or 128 positions."""

from functools import partial

from lockstep.layers.basic import Input
from lockstep.layers.indexer import Indexer
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.entries import INDEXED_RATIO, Compressor, IndexKeys
from lockstep.models.deepseek_v4.heads import Heads, Queries
from lockstep.ops.update import Update
from lockstep.protocol.streams import Stream
from lockstep.weights.plan import WeightPlan

# The first of two branches fetches its weights early. Up to so many rows, the queries gain more from that than the
# compressor does.
_MAX_ROWS_FOR_QUERIES_FIRST = 64


class Attention:
    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, block_rows: int = 0) -> None:
        width = config.head_dim
        nope = width - rotary.width
        entry = Stream(width, fp8_channels=nope, replicated=True)
        self.heads = Heads(plan, config, rotary, entry, block_rows=block_rows, normalizes_queries=True)
        self._compressor = Compressor(plan / "compressor", config, rotary, ratio) if ratio else None
        self.input_projections = [self.heads.down]
        if self._compressor:
            self.input_projections.append(self._compressor.project)
        self._indexer = None
        if ratio == INDEXED_RATIO:
            self._index_keys = IndexKeys(plan / "indexer", config, rotary)
            self.input_projections.append(self._index_keys.project)
            self._indexer = Indexer(plan / "indexer", config, config.q_lora_rank)
            self._index_rope = partial(rotary.at, config.index_head_dim - rotary.width)

    def __call__(self, step: Step, x: Input) -> Update:
        if self._compressor is None:
            return self.heads.attend(step, self._queries(step, x), None)
        compress = partial(self._compressor, step, x)
        project = partial(self._queries, step, x)
        if len(step.rows) <= _MAX_ROWS_FOR_QUERIES_FIRST:
            queries, entries = step.both(project, compress, second_can_wait=True)
            return self.heads.attend(step, queries, entries)
        entries, later_queries = step.both(compress, project)
        assert later_queries is not None
        return self.heads.attend(step, later_queries, entries)

    def _queries(self, step: Step, x: Input) -> Queries:
        """The indexer's keys and its choice each run beside one half of the queries' projection."""
        if self._indexer is None:
            return self.heads.project_up(self.heads.project_down(step, x))
        own, index_inputs = step.both(partial(self.heads.project_down, step, x), partial(self._index_keys, step, x))
        assert index_inputs is not None
        keys, weights = index_inputs
        _, (weights,) = step.own_queries(weights)
        select = partial(self._indexer, own.step, own.q_latent, weights, keys, self._index_rope())
        return self.heads.project_up(own, select)
