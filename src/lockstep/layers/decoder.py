"""The pre-norm residual stack of every family but V4."""

from collections.abc import Sequence

from torch import Tensor

from lockstep.layers.basic import RmsNorm
from lockstep.layers.step import Step
from lockstep.layers.sublayer import Sublayer, run_sublayer
from lockstep.ops.update import Update
from lockstep.weights.plan import WeightPlan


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
        return normed

    update = None
    for block in blocks:
        update = run_sublayer(step, block.attention, normalize(block.attention_norm, update, x))
        update = run_sublayer(step, block.mlp, normalize(block.mlp_norm, update, x))
    return step.spread(normalize(final_norm, update, out))
