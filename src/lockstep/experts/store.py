"""Who computes a layer's routed experts."""

from typing import Protocol

from torch import Tensor

from lockstep.ops.interface import Ops
from lockstep.ops.types import Experts


class ExpertStore(Protocol):
    def compute(
        self,
        ops: Ops,
        x: Tensor,
        experts: Experts,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None,
        limit: float | None,
    ) -> None:
        """`Ops.experts`, with the same bits wherever the experts lie."""

    def between_steps(self) -> None:
        """Called before each step is queued, which is when experts may move."""


class DeviceExperts:
    """Every expert is in the device's own memory."""

    def compute(
        self,
        ops: Ops,
        x: Tensor,
        experts: Experts,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None,
        limit: float | None,
    ) -> None:
        ops.experts(x, experts, ids, weights, out, add, limit)

    def between_steps(self) -> None:
        """Nothing moves."""
