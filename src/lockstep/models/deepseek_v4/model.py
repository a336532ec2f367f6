"""DeepSeek-V4's forward pass."""

from operator import itemgetter

import torch
from torch import Tensor

from lockstep.layers.basic import Embedding
from lockstep.layers.step import Step, Tap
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
from lockstep.weights.plan import WeightPlan


class HyperModel:
    """The two ends of a model with four residual streams."""

    def __init__(self, plan: WeightPlan, config: V4Config) -> None:
        plan.scale_style = SCALE_STYLE
        self.config = config
        self.embedding = Embedding(plan, "embed", config.vocab_size, config.hidden_size)
        self._head = Embedding(plan, "head", config.vocab_size, config.hidden_size)
        plan.ignore(lambda name: name.startswith("mtp."))
        ignore_unused_layers(plan, "layers.", config)

    def means_tap(self, layers: tuple[int, ...]) -> Tap:
        """The mean of the streams at each of `layers`: after it in V4, and before it in V4.1."""
        return Tap("means", (len(layers), self.config.hidden_size), layers=layers)

    def embed(self, step: Step, streams: Tensor) -> None:
        """Start every stream of the kept rows from the row's embedding."""
        embedded = self.embedding.look_up(step, step.buffer("embedded", self.config.hidden_size, dtype=torch.float32))
        step.ops.copy(step.kept(embedded)[:, None].expand_as(streams), streams)

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        return self._head.project(step, hidden, out)


class DeepseekV4(HyperModel):
    def __init__(self, plan: WeightPlan, config: V4Config) -> None:
        super().__init__(plan, config)
        window_rope = window_rotary(plan, config)
        compressed_rope = compressed_rotary(plan, config)
        self._blocks = []
        for index in range(config.num_hidden_layers):
            ratio = config.compress_ratios[index]
            rotary = compressed_rope if ratio else window_rope
            hashed = index < config.num_hash_layers
            self._blocks.append(HyperBlock(plan / "layers" / index, config, rotary, ratio=ratio, hashed=hashed))
        self._readout = Readout.with_own_connection(plan, config)

    @property
    def streams_tap(self) -> Tap:
        """The residual streams after the last block."""
        return Tap("streams", (NUM_STREAMS, self.config.hidden_size), torch.float32)

    def forward(self, step: Step, out: Tensor) -> Tensor:
        tapped = step.taps.get(self.streams_tap)
        streams = step.kept(streams_buffer(step, self.config.hidden_size) if tapped is None else tapped)
        self.embed(step, streams)
        num_done = 0
        for layer, mean in tapped_means(step):
            run_hyper_blocks(step, self._blocks[num_done : layer + 1], streams)
            step.ops.hyper_mean(streams, mean)
            num_done = layer + 1
        run_hyper_blocks(step, self._blocks[num_done:], streams)
        spread_taps(step)
        return self._readout(step, streams, out)


def streams_buffer(step: Step, hidden_size: int) -> Tensor:
    """The float32 residual streams, [rows, 4, hidden]."""
    return step.buffer("streams", NUM_STREAMS, hidden_size, dtype=torch.float32)


def tapped_means(step: Step) -> list[tuple[int, Tensor]]:
    """Each tapped layer, in rising order, and where the mean of its kept rows goes."""
    kept = {tap: step.kept(out) for tap, out in step.taps.items()}
    means = [(layer, out[:, index]) for tap, out in kept.items() for index, layer in enumerate(tap.layers)]
    return sorted(means, key=itemgetter(0))


def spread_taps(step: Step) -> None:
    """A drafter reads every row of its taps."""
    for out in step.taps.values():
        step.spread(out)
