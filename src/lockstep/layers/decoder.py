"""The pre-norm residual stack of every family but V4."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lockstep.layers.basic import RmsNorm
from lockstep.layers.step import Step
from lockstep.weights.plan import WeightPlan

Sublayer = Callable[[Step, Tensor], Tensor]


class Block:
    def __init__(self, plan: WeightPlan, hidden: int, eps: float, attention: Sublayer, mlp: Sublayer) -> None:
        self.sublayers = (
            (RmsNorm(plan, "input_layernorm", hidden, eps), attention),
            (RmsNorm(plan, "post_attention_layernorm", hidden, eps), mlp),
        )


def run_blocks(
    step: Step, blocks: Sequence[Block], final_norm: RmsNorm, residual: Tensor, out: Tensor, scale: float = 1.0
) -> Tensor:
    """Run `blocks` on the float32 `residual` in place, and normalise it into `out`.

    Each sublayer's result, times `scale`, is added by the norm that follows it.
    """
    update = None
    for block in blocks:
        for norm, sublayer in block.sublayers:
            update = sublayer(step, norm(step, residual, add=update, scale=scale))
    return final_norm(step, residual, out, update, scale)
