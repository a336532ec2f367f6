"""V4's compressed entries: the compressor that makes them, and the indexer that chooses among them."""

import torch
from torch import Tensor

from lockstep.layers.basic import Linear, RmsNorm
from lockstep.layers.rope import Rotary
from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v4.heads import OwnRows
from lockstep.ops.types import Candidates, Paged
from lockstep.protocol.streams import Retention, Stream
from lockstep.weights.plan import WeightPlan

INDEXED_RATIO = 4  # Its groups overlap, and an indexer chooses among its entries.


class Compressor:
    """Pools each group of `ratio` positions into one entry.

    The raw inputs that a later step will pool are a short stream of their own. So a rejected draft leaves nothing to
    undo: the entry that pooled it is invisible, and is written again when the group really ends.
    """

    def __init__(
        self, plan: WeightPlan, config: V4Config, rotary: Rotary, ratio: int, width: int, fp8_channels: int
    ) -> None:
        overlaps = ratio == INDEXED_RATIO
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


class Indexer:
    """Chooses the compressed entries that each row attends to."""

    def __init__(self, plan: WeightPlan, config: V4Config, rotary: Rotary) -> None:
        num_heads = config.index_n_heads
        self._wq_b = Linear(plan, config.q_lora_rank, {"wq_b": num_heads * config.index_head_dim})
        self._weights_proj = Linear(
            plan, config.hidden_size, {"weights_proj": num_heads}, published="dense", float32=True
        )
        self._config = config
        self._rotary = rotary

    def __call__(
        self, own: OwnRows, keys: Paged, among: Candidates | None = None, nominate: Candidates | None = None
    ) -> Tensor:
        step = own.step
        width = self._config.index_head_dim
        q = self._wq_b(step, own.q_latent).view(len(step.rows), -1, width)
        step.ops.rotate(q, self._rotary.at(width - self._rotary.width), step.rows, q)
        selected = selection_buffer(step, self._config)
        step.ops.select(q, self._weights_proj(step, own.x), keys, step.rows, selected, among, nominate)
        return selected


def selection_buffer(step: Step, config: V4Config) -> Tensor:
    """It holds the choice of the latest indexer."""
    return step.buffer("selected", config.index_topk, dtype=torch.int32)
