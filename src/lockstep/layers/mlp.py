"""The gated MLP."""

from typing import NamedTuple, Self

from torch import Tensor

from lockstep.layers.step import Step
from lockstep.ops.types import Format
from lockstep.weights.plan import WeightPlan
from lockstep.weights.reshape import as_gated
from lockstep.weights.stored import StoredMatrix

MlpNames = tuple[str, str, str]
PROJ_NAMES: MlpNames = "gate_proj", "up_proj", "down_proj"


class StoredMlp(NamedTuple):
    gate: StoredMatrix
    up: StoredMatrix
    down: StoredMatrix

    @classmethod
    def of(
        cls, plan: WeightPlan, hidden: int, width: int, names: MlpNames = PROJ_NAMES, published: Format = "fp8"
    ) -> Self:
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return cls(*(plan.stored(name, *shape, published) for name, shape in zip(names, shapes, strict=True)))

    @property
    def width(self) -> int:
        return self.gate.n

    @property
    def unit(self) -> int:
        """The width can be cut at multiples of this: an MXFP4 group, or the narrowest FP8 block that kernels take."""
        return 32 if self.down.format == "mxfp4" else 16

    def cut(self, span: range) -> "StoredMlp":
        return StoredMlp(self.gate.cut(rows=span), self.up.cut(rows=span), self.down.cut(columns=span))


class Mlp:
    def __init__(self, plan: WeightPlan, stored: StoredMlp, limit: float | None = None) -> None:
        self._share = plan.layout.world.share(stored.width, stored.unit)
        gate, up, down = stored.cut(self._share.span)
        self._gate_up, self._down = plan.matrix(gate, up, groups=2, reshape=as_gated), plan.matrix(down)
        self._limit = limit

    def partial(self, step: Step, x: Tensor) -> Tensor | None:
        """This rank's term of the result, if it has one."""
        if not self._share.counts:
            return None
        inner, out = step.buffer("mlp.inner", len(self._share)), step.buffer("mlp", x.shape[1])
        step.ops.gated_linear(x, self._gate_up.value, inner, self._limit)
        step.ops.linear(inner, self._down.value, out)
        return out

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        self.partial(step, x)
        return step.layout.world.sum(step.ops, step.buffer("mlp", x.shape[1]), counts=self._share.counts)
