"""DeepSeek-V4's forward pass."""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding
from lockstep.layers.step import Array, Step
from lockstep.models.base import ignore_unused_layers
from lockstep.models.deepseek_v4.blocks import (
    NUM_STREAMS,
    SCALE_STYLE,
    HyperBlock,
    Readout,
    compressed_rotary,
    run_hyper_blocks,
    window_rotary,
)
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.drafting import tap_buffer
from lockstep.weights.plan import WeightPlan


class DeepseekV4:
    def __init__(self, plan: WeightPlan, config: V4Config) -> None:
        plan.scale_style = SCALE_STYLE
        self.config = config
        window_rope = window_rotary(plan, config)
        compressed_rope = compressed_rotary(plan, config)
        self.embedding = Embedding(plan, "embed", config.vocab_size, config.hidden_size)
        self._blocks = []
        for index in range(config.num_hidden_layers):
            ratio = config.compress_ratios[index]
            rotary = compressed_rope if ratio else window_rope
            hashed = index < config.num_hash_layers
            self._blocks.append(HyperBlock(plan / "layers" / index, config, rotary, ratio=ratio, hashed=hashed))
        self._readout = Readout(plan, config)
        self._head = Embedding(plan, "head", config.vocab_size, config.hidden_size)
        self._taps: tuple[int, ...] = ()
        plan.ignore(lambda name: name.startswith("mtp."))
        ignore_unused_layers(plan, "layers.", config)

    def with_taps(self, layers: tuple[int, ...]) -> Self:
        """A tap is the mean of the streams after that layer."""
        tapped = copy(self)
        tapped._taps = layers
        return tapped

    def streams(self, step: Step) -> Tensor:
        """The float32 residual streams, [rows, 4, hidden]. After `forward` they are those of the last block."""
        return step.buffer("streams", NUM_STREAMS, self.config.hidden_size, dtype=torch.float32)

    def embed(self, step: Step) -> Tensor:
        embedded = self.embedding.look_up(step, step.buffer("embedded", self.config.hidden_size, dtype=torch.float32))
        return step.copy(embedded[:, None], self.streams(step))

    def forward(self, step: Step, out: Tensor) -> Tensor:
        streams = self.embed(step)
        num_done = 0
        for layer in sorted(self._taps):
            run_hyper_blocks(step, self._blocks[num_done : layer + 1], streams)
            tapped = tap_buffer(step, len(self._taps), self.config.hidden_size)
            _average(step, streams, tapped[:, self._taps.index(layer)])
            num_done = layer + 1
        run_hyper_blocks(step, self._blocks[num_done:], streams)
        return self._readout(step, streams, out)

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        return self._head.project(step, hidden, out)


def _average(step: Step, streams: Tensor, out: Tensor) -> None:
    def add_in_order(_: Array, streams: Array, out: Array) -> None:
        out[:] = (streams[:, 0] + streams[:, 1] + streams[:, 2] + streams[:, 3]) / NUM_STREAMS

    step.glue(add_in_order, streams, out)
