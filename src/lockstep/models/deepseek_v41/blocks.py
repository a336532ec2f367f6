"""DeepSeek-V4.1's blocks. Each sublayer's input is summed with the weights, `pre`, that the sublayer before made."""

from typing import Literal

import torch
from torch import Tensor

from lockstep.layers.step import Step
from lockstep.models.deepseek_v4.blocks import NUM_STREAMS, Readout, SublayerInput, input_buffer, plan_moe
from lockstep.models.deepseek_v4.config import V4Config
from lockstep.models.deepseek_v41.attention import Attention
from lockstep.ops.types import HyperShift
from lockstep.weights.plan import WeightPlan


def pre_buffer(step: Step, made_by: Literal["attention", "moe"]) -> Tensor:
    return step.buffer(f"hc.pre.{made_by}", NUM_STREAMS, dtype=torch.float32)


def kept_pre(step: Step, made_by: Literal["attention", "moe"]) -> Tensor:
    return step.kept(pre_buffer(step, made_by))


class ShiftedBlock:
    def __init__(self, plan: WeightPlan, config: V4Config, attention: Attention) -> None:
        self._attention = attention
        self._moe = plan_moe(plan / "ffn", config)
        self._attention_input = SublayerInput(plan, "attn", config)
        self._moe_input = SublayerInput(plan, "ffn", config)
        self.heads = attention.heads
        plan.leave_unread(plan.source("ffn.gate.bias_vl", (config.n_routed_experts,), torch.float32))  # For images.

    def __call__(self, step: Step, streams: Tensor, update: Tensor | None) -> Tensor:
        self.begin(step, streams, update)
        return self.finish(step, streams)

    def begin(self, step: Step, streams: Tensor, update: Tensor | None) -> Tensor:
        """As far as the attention's input, which is returned and also left for `finish`."""
        shift = HyperShift(earlier=kept_pre(step, "moe"), own=kept_pre(step, "attention"))
        return self._attention_input(step, streams, update, shift)

    def finish(self, step: Step, streams: Tensor) -> Tensor:
        update = self._attention(step, input_buffer(step, streams))
        shift = HyperShift(earlier=kept_pre(step, "attention"), own=kept_pre(step, "moe"))
        return self._moe(step, self._moe_input(step, streams, update, shift))


def plan_readout(plan: WeightPlan, config: V4Config) -> Readout:
    """The last sublayer's `pre` sums the streams."""
    return Readout(plan, config, lambda step, streams, out: step.ops.hyper_mean(streams, out, kept_pre(step, "moe")))
