"""The pre-norm residual stack of every family but V4."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lockstep.layers.basic import RmsNorm
from lockstep.layers.step import Step
from lockstep.ops.update import Update
from lockstep.weights.plan import WeightPlan

Sublayer = Callable[[Step, Tensor], Update]


class DecoderBlock:
    def __init__(self, plan: WeightPlan, hidden: int, eps: float, attention: Sublayer, mlp: Sublayer) -> None:
        self.attention_norm = RmsNorm(plan, "input_layernorm", hidden, eps)
        self.attention = attention
        self.mlp_norm = RmsNorm(plan, "post_attention_layernorm", hidden, eps)
        self.mlp = mlp


def run_blocks(
    step: Step, blocks: Sequence[DecoderBlock], final_norm: RmsNorm, residual: Tensor, out: Tensor, scale: float = 1.0
) -> Tensor:
    """Run `blocks` on the kept rows of the float32 `residual` in place, and normalise all its rows into `out`.

    Each sublayer's result, times `scale`, is added by the norm that follows it.
    """
    kept = step.kept(residual)
    x = step.buffer("sublayer.input", residual.shape[1])

    def normalize(norm: RmsNorm, update: Update | None, normed: Tensor) -> Tensor:
        norm(step, kept, step.kept(normed), update, scale)
        return step.spread(normed)

    update = None
    for block in blocks:
        update = block.attention(step, normalize(block.attention_norm, update, x))
        update = block.mlp(step, normalize(block.mlp_norm, update, x))
    return normalize(final_norm, update, out)
