"""The gated MLP."""

from typing import NamedTuple, Self

from torch import Tensor

from lockstep.layers.step import Step
from lockstep.ops.types import MICROSCALED_INPUTS, Format
from lockstep.ops.update import Update
from lockstep.weights.formats import FORMATS
from lockstep.weights.plan import WeightPlan
from lockstep.weights.stored import StoredMatrix

MlpNames = tuple[str, str, str]
PROJ_NAMES: MlpNames = "gate_proj", "up_proj", "down_proj"
_DENSE_CUT_UNIT = 16


class StoredMlp(NamedTuple):
    gate: StoredMatrix
    up: StoredMatrix
    down: StoredMatrix

    @classmethod
    def of(
        cls, plan: WeightPlan, hidden: int, width: int, names: MlpNames = PROJ_NAMES, published: Format = "fp8"
    ) -> Self:
        gate_name, up_name, down_name = names
        return cls(
            gate=plan.stored(gate_name, width, hidden, published),
            up=plan.stored(up_name, width, hidden, published),
            down=plan.stored(down_name, hidden, width, published),
        )

    @property
    def width(self) -> int:
        return self.gate.n

    @property
    def cut_unit(self) -> int:
        """The width can be cut between ranks at multiples of this."""
        if self.down.has_blocks:
            return self.down.block[1]
        if self.down.is_microscaled:
            return MICROSCALED_INPUTS
        return _DENSE_CUT_UNIT if self.down.format == "dense" else FORMATS[self.down.format].cut_unit

    def cut(self, span: range) -> "StoredMlp":
        return StoredMlp(self.gate.cut(rows=span), self.up.cut(rows=span), self.down.cut(columns=span))


class Mlp:
    def __init__(self, plan: WeightPlan, stored: StoredMlp, limit: float | None = None) -> None:
        self._share = plan.layout.experts.share(stored.width, stored.cut_unit)
        own = stored.cut(self._share.span)
        self._gate_up = plan.gated(own.gate, own.up)
        self._down = plan.matrix(own.down)
        self._limit = limit

    def partial(self, step: Step, x: Tensor) -> Tensor | None:
        """This rank's term of the result, if it has one."""
        if not self._share.counts:
            return None
        inner = step.buffer("mlp.inner", len(self._share))
        out = step.buffer("mlp", x.shape[1])
        step.ops.gated_linear(x, self._gate_up.value, inner, self._limit)
        step.ops.linear(inner, self._down.value, out)
        return out

    def __call__(self, step: Step, x: Tensor) -> Update:
        self.partial(step, x)
        return step.reduce(step.layout.experts, step.buffer("mlp", x.shape[1]), counts=self._share.counts)
