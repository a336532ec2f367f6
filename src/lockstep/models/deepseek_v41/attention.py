"""DeepSeek-V4.1's attention. A few layers make entries, a few more choose among them, and the rest reuse both."""

from functools import partial

import torch
from torch import Tensor

from lockstep.layers.basic import Input, Linear, RmsNorm
from lockstep.layers.indexer import Indexer, selection_buffer
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.heads import Heads, OwnRows
from lockstep.models.deepseek_v41.config import ROUNDED_CHANNELS, V41Config
from lockstep.ops.types import Candidates
from lockstep.ops.update import Update
from lockstep.protocol.streams import Fp4Rounding, Retention, Stream
from lockstep.weights.plan import WeightPlan

_ENTRY_ROUNDING = Fp4Rounding(group=16, fp8_scales=True)
_KEY_ROUNDING = Fp4Rounding(group=32, fp8_scales=False)


def _entry_stream(config: V41Config, stride: int = 1, fp4: Fp4Rounding | None = None) -> Stream:
    """Unlike V4's, these entries are rounded in their rope channels too."""
    width = config.head_dim
    return Stream(width, stride, fp8_channels=width, fp8_group=ROUNDED_CHANNELS, fp4=fp4, replicated=True)


class EntrySource:
    """Makes an entry and an indexer's key for each position, or for each pair of positions."""

    def __init__(self, plan: WeightPlan, config: V41Config, rotary: Rotary, ratio: int) -> None:
        width = config.head_dim
        key_width = config.index_head_dim
        widths = {"wkv": width, "wgate": width} if ratio == 2 else {"wkv": width}
        self.project = Linear(plan / "compressor", config.hidden_size, widths, published="dense", float32=True)
        self._norm = RmsNorm(plan, "compressor.norm", width, config.rms_norm_eps)
        self._wk = Linear(plan / "indexer", width, {"wk": key_width}, published="dense", float32=True)
        self._k_norm = RmsNorm(plan, "indexer.k_norm", key_width, config.rms_norm_eps)
        self.entries = plan.stream(_entry_stream(config, ratio, _ENTRY_ROUNDING))
        self.keys = plan.stream(Stream(key_width, ratio, fp4=_KEY_ROUNDING, replicated=True))
        self._raw = None
        if ratio == 2:
            open_pair = Retention(0, ratio, only_later_steps=True)
            self._raw = plan.stream(Stream(2 * width, retention=open_pair, float32=True, replicated=True))
        self._rotary = rotary

    def __call__(self, step: Step, x: Input) -> None:
        latent = self.project(step, x)
        if self._raw:
            pooled = step.buffer("compressor.pooled", self.entries.width, dtype=torch.float32)
            step.ops.pool_pairs(latent, step.caches[self._raw], step.rows, pooled)
            latent = pooled
        self._store(step, latent, self.entries, self._norm)
        self._store(step, self._wk(step, self._norm(step, latent)), self.keys, self._k_norm)

    def _store(self, step: Step, values: Tensor, stream: Stream, norm: RmsNorm) -> None:
        rope = self._rotary.at(stream.width - self._rotary.width)
        step.ops.store(values[:, None], step.caches[stream], step.rows, norm.value, rope)


class Attention:
    """Attends to its window, and to the entries of `source` that the latest indexer chose.

    A drafter's stage has no `layer` and no `source`.
    """

    def __init__(
        self,
        plan: WeightPlan,
        config: V41Config,
        rotary: Rotary,
        *,
        layer: int | None = None,
        source: EntrySource | None = None,
        block_rows: int = 0,
    ) -> None:
        self.heads = Heads(plan, config, rotary, _entry_stream(config), block_rows=block_rows, normalizes_queries=False)
        self._indexer = None
        if layer in config.index_source_layer_ids:
            self._indexer = Indexer(plan / "indexer", config, config.q_lora_rank)
            widths = {"weights_proj": config.index_n_heads}
            self._index_weights = Linear(plan / "indexer", config.hidden_size, widths, published="dense", float32=True)
            self._index_rope = partial(rotary.at, config.index_head_dim - rotary.width)
        # The first late layer's entries are needed of rows that skip its attention, so the model makes those.
        self._makes_entries = layer in config.kv_source_layer_ids and layer != config.first_late_layer
        self._source = source
        self._config = config
        self._layer = layer
        self.input_projections = [self.heads.down]
        if source and self._makes_entries:
            self.input_projections.append(source.project)
        if self._indexer:
            self.input_projections.append(self._index_weights)

    def __call__(self, step: Step, x: Input) -> Update:
        source = self._source
        has_side_work = self._makes_entries or self._indexer is not None
        side_work = partial(self._entries_and_weights, step, x) if has_side_work else None
        own, weights = step.both(partial(self.heads.project_down, step, x), side_work)
        if source is None:
            return self.heads.attend(step, self.heads.project_up(own), None)
        select = None
        if weights is not None:
            _, (own_weights,) = step.own_queries(weights)
            select = partial(self._select, own, source, own_weights)
        queries = self.heads.project_up(own, select)
        queries = queries._replace(selected=selection_buffer(own.step, self._config))
        return self.heads.attend(step, queries, step.caches[source.entries])

    def _entries_and_weights(self, step: Step, x: Input) -> Tensor | None:
        """Make the entries, if this layer does. Returns the weights of its indexer's heads, if it has one."""
        if self._source and self._makes_entries:
            self._source(step, x)
        return self._index_weights(step, x) if self._indexer else None

    def _select(self, own: OwnRows, source: EntrySource, weights: Tensor) -> Tensor:
        assert self._indexer is not None and self._layer is not None
        config = self._config
        keys = own.step.caches[source.keys]
        select = partial(self._indexer, own.step, own.q_latent, weights, keys, self._index_rope())
        nominating_layer = config.candidate_source_layer_id
        if nominating_layer is None or self._layer < nominating_layer:
            return select()
        blocks = own.step.buffer("candidates", config.candidate_topk_blocks, dtype=torch.int32)
        candidates = Candidates(blocks, config.candidate_block_size)
        if self._layer == nominating_layer:
            return select(nominate=candidates)
        return select(among=candidates)
