"""DeepSeek-V4.1's blocks. Each sublayer's input is summed with the weights, `pre`, that the sublayer before made."""

from typing import Literal

import torch
from torch import Tensor

from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.blocks import NUM_STREAMS, Connected, Readout, plan_moe
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v41.attention import Attention
from lockstep.ops.update import Update
from lockstep.weights.plan import WeightPlan


def pre_buffer(step: Step, made_by: Literal["attention", "moe"]) -> Tensor:
    return step.kept(step.buffer(f"hc.pre.{made_by}", NUM_STREAMS, dtype=torch.float32))


class ShiftedBlock:
    def __init__(self, plan: WeightPlan, config: V4Config, attention: Attention) -> None:
        moe = plan_moe(plan / "ffn", config)
        self._attention = Connected(plan, "attn", config, attention)
        self._moe = Connected(plan, "ffn", config, moe)
        self.heads = attention.heads
        plan.leave_unread(plan.source("ffn.gate.bias_vl", (config.n_routed_experts,), torch.float32))  # For images.

    def __call__(self, step: Step, streams: Tensor, update: Update | None) -> Update:
        self.begin(step, streams, update)
        return self.finish(step, streams)

    def begin(self, step: Step, streams: Tensor, update: Update | None) -> Tensor:
        """As far as the attention's input, which is returned, not yet spread, and also left for `finish`."""
        return self._attention.read(step, streams, update, pre_buffer(step, "moe"))

    def finish(self, step: Step, streams: Tensor) -> Update:
        update = self._attention.run(step, streams, pre_buffer(step, "attention"))
        self._moe.read(step, streams, update, pre_buffer(step, "attention"))
        return self._moe.run(step, streams, pre_buffer(step, "moe"))


def plan_readout(plan: WeightPlan, config: V4Config) -> Readout:
    """The last sublayer's `pre` sums the streams."""
    return Readout(plan, config, lambda step: pre_buffer(step, "moe"))
