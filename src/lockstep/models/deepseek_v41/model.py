"""DeepSeek-V4.1's forward pass, in two parts, of which most rows of a long prompt need only the first."""

from functools import partial

import torch
from torch import Tensor

from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.blocks import compressed_rotary, window_rotary, write_update
from lockstep.models.deepseek_v4.model import HyperModel, spread_taps, streams_buffer, tapped_means
from lockstep.models.deepseek_v41.attention import Attention, EntrySource
from lockstep.models.deepseek_v41.blocks import ShiftedBlock, plan_readout, pre_buffer
from lockstep.models.deepseek_v41.config import V41Config
from lockstep.models.deepseek_v41.engram import Engram, TokenHistory
from lockstep.ops.update import Update
from lockstep.weights.plan import WeightPlan

_VISION_TENSORS = "vision.", "aligner.", "image_start", "image_end", "image_newline"


class DeepseekV41(HyperModel):
    """The late layers all read the entries that the first of them makes from its input.

    So they carry a row's state forward through their windows alone, each by less than the window's size. That bounds
    the rows that they must run before any position, and the result is exact.
    """

    def __init__(self, plan: WeightPlan, config: V41Config) -> None:
        super().__init__(plan, config)
        plan.ignore(lambda name: name.startswith(_VISION_TENSORS))
        num_layers = config.num_hidden_layers
        self._first_late = num_layers - 1 if config.first_late_layer is None else config.first_late_layer
        self.skips_rows = plan.may_skip_rows
        tail_tokens = (config.sliding_window - 1) * (num_layers - self._first_late) if self.skips_rows else 0
        window_rope = window_rotary(plan, config)
        compressed_rope = compressed_rotary(plan, config)

        source = None
        self._blocks = []
        for layer, ratio in enumerate(config.compress_ratios[:num_layers]):
            layer_plan = plan / "layers" / layer
            if layer >= self._first_late:
                layer_plan.tail_tokens = tail_tokens
            rotary = compressed_rope if ratio else window_rope
            if layer in config.kv_source_layer_ids:
                source = EntrySource(layer_plan / "attn", config, rotary, ratio)
            attention = Attention(layer_plan / "attn", config, rotary, layer=layer, source=source if ratio else None)
            self._blocks.append(ShiftedBlock(layer_plan, config, attention))
        self._last_source = source
        self._engrams = _plan_engrams(plan, config)
        self._first_pre = plan.constant(torch.tensor([1.0, 0.0, 0.0, 0.0]))
        self._readout = plan_readout(plan, config)

    def embed(self, step: Step, streams: Tensor) -> None:
        """The first sublayer reads stream 0 alone."""
        super().embed(step, streams)
        pre = pre_buffer(step, "moe")
        if self._first_pre.value is not None:  # It is None while the memory is planned.
            step.ops.copy(self._first_pre.value.expand_as(pre), pre)

    def forward(self, step: Step, out: Tensor) -> Tensor:
        self.forward_early(step)
        return self.forward_late(step, out)

    def forward_early(self, step: Step) -> None:
        streams = step.kept(streams_buffer(step, self.config.hidden_size))
        self.embed(step, streams)
        recalled = self._engrams[0].recall(step) if 0 in self._engrams else None
        x = self._begin_layer(step, 0, streams, None, recalled)
        for layer in range(self._first_late):
            x = self._begin_layer(step, layer + 1, streams, *self._finish_layer(step, layer, streams))
        step.spread(x)
        if self._last_source:
            self._last_source(step, x)
        if self.skips_rows:  # The late layers may have fewer rows, of which this rank keeps others.
            step.spread(streams_buffer(step, self.config.hidden_size))
            spread_taps(step)

    def forward_late(self, step: Step, out: Tensor) -> Tensor:
        streams = step.kept(streams_buffer(step, self.config.hidden_size))
        for layer in range(self._first_late, len(self._blocks) - 1):
            self._begin_layer(step, layer + 1, streams, *self._finish_layer(step, layer, streams))
        write_update(step, streams, self._blocks[-1].finish(step, streams))
        spread_taps(step)
        return self._readout(step, streams, out)

    def _begin_layer(
        self, step: Step, layer: int, streams: Tensor, update: Update | None, recalled: Tensor | None
    ) -> Tensor:
        """Returns the input of the layer's attention, not yet spread."""
        if recalled is not None:
            write_update(step, streams, update)
            update = None
            self._engrams[layer].write(step, streams, recalled)
        x = self._blocks[layer].begin(step, streams, update)
        for tapped_layer, mean in tapped_means(step):
            if tapped_layer == layer:
                step.ops.hyper_mean(streams, mean)
        return x

    def _finish_layer(self, step: Step, layer: int, streams: Tensor) -> tuple[Update, Tensor | None]:
        """The layer's result, and what the next layer's Engram has recalled from host memory meanwhile."""
        engram = self._engrams.get(layer + 1)
        recall = partial(engram.recall, step) if engram else None
        if recall and not step.layout.data.is_alone:  # Both have collectives, which all ranks must run in one order.
            return self._blocks[layer].finish(step, streams), recall()
        return step.both(partial(self._blocks[layer].finish, step, streams), recall)


def _plan_engrams(plan: WeightPlan, config: V41Config) -> dict[int, Engram]:
    layers = [layer for layer in config.engram_layer_ids if layer < config.num_hidden_layers]
    if not layers:
        return {}
    history = TokenHistory(plan, config)
    return {layer: Engram(plan / "layers" / layer / "engram", config, layer, history) for layer in layers}
