"""The pre-norm residual stack of every family but V4."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lockstep.layers.basic import RmsNorm
from lockstep.layers.step import Step
from lockstep.weights.plan import WeightPlan

Sublayer = Callable[[Step, Tensor], Tensor]


class DecoderBlock:
    def __init__(self, plan: WeightPlan, hidden: int, eps: float, attention: Sublayer, mlp: Sublayer) -> None:
        self.attention_norm = RmsNorm(plan, "input_layernorm", hidden, eps)
        self.attention = attention
        self.mlp_norm = RmsNorm(plan, "post_attention_layernorm", hidden, eps)
        self.mlp = mlp


def run_blocks(
    step: Step, blocks: Sequence[DecoderBlock], final_norm: RmsNorm, residual: Tensor, out: Tensor, scale: float = 1.0
) -> Tensor:
    """Run `blocks` on the float32 `residual` in place, and normalise it into `out`.

    Each sublayer's result, times `scale`, is added by the norm that follows it.
    """
    update = None
    for block in blocks:
        update = block.attention(step, block.attention_norm(step, residual, add=update, scale=scale))
        update = block.mlp(step, block.mlp_norm(step, residual, add=update, scale=scale))
    return final_norm(step, residual, out, update, scale)
