"""Running attention or an MLP on an input of which this rank has only the rows that it keeps."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from lockstep.layers.basic import Input, Linear, Projected
from lockstep.layers.step import Step
from lockstep.ops.update import Update

Sublayer = Callable[[Step, Tensor], Update]

MIN_PROJECTED_ROWS = 1024  # With fewer, a product is bound by its weights, so fewer rows would not shorten it.


@runtime_checkable
class ProjectingSublayer(Protocol):
    """One that may read its input only through `input_projections`, which every rank holds whole."""

    @property
    def input_projections(self) -> Sequence[Linear]:
        """Empty if it needs the input itself."""

    def __call__(self, step: Step, x: Input) -> Update: ...


def run_sublayer(step: Step, sublayer: Sublayer, x: Tensor) -> Update:
    """In a large step, each rank projects only its kept rows if it can, and the results are spread in place of `x`."""
    is_large = step.is_sliced and len(step.rows) >= MIN_PROJECTED_ROWS
    if not (is_large and isinstance(sublayer, ProjectingSublayer) and sublayer.input_projections):
        return sublayer(step, step.spread(x))
    results = {}
    for linear in sublayer.input_projections:
        out = linear.buffer(step)
        linear(step, step.kept(x), step.kept(out))
        results[linear] = step.spread(out)
    return sublayer(step, Projected(results))
