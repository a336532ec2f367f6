"""A reference model that holds no matrix: each is decoded from the checkpoint when an op reads it, and then dropped."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lockstep.ops.reference import ReferenceOps
from lockstep.ops.types import Experts, Matrix
from lockstep.weights.checkpoint import Source
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.stored import StoredMatrix
from lockstep.weights.weight import Weight

T = TypeVar("T")

NUM_TOKENS = 4096  # The reference has logits for this many of the vocabulary's first tokens.


@dataclass(frozen=True)
class _Unloaded:
    """In place of a `Weight`."""

    build: Callable[[Loader], Any]
    loader: Loader

    @property
    def value(self) -> Any:
        return self.build(self.loader)


@dataclass(frozen=True, kw_only=True)
class _Vocabulary(Matrix):
    """Its first rows. A drafter may embed any token of its own accord, as DSpark does its noise token."""

    read_row: Callable[[int], Matrix]


class OnDemandPlan(WeightPlan):
    """Unsharded and unfused. Nothing needs loading."""

    def __init__(self, loader: Loader, quantization: str) -> None:
        super().__init__(loader.checkpoint, fuse_shared_experts=False, quantization=quantization)
        self._loader = loader

    def declare(self, sources: Iterable[Source], build: Callable[[Loader], T]) -> Weight[T]:
        return cast(Weight[T], _Unloaded(build, self._loader))

    def matrix(self, *parts: StoredMatrix, **how: Any) -> Weight[Matrix]:
        if how.get("role") != "vocabulary":
            return super().matrix(*parts, **how)
        (whole,) = parts
        declare_matrix = super().matrix

        def read(start: int, count: int = 1) -> Matrix:
            return declare_matrix(whole.cut(rows=range(start, start + count)), **how).value

        first_rows = read(0, min(whole.n, NUM_TOKENS))
        kept: Matrix = _Vocabulary(**vars(first_rows), read_row=read)
        return self.declare((), lambda loader: kept)

    def experts(
        self, mlps: Sequence[tuple[StoredMatrix, StoredMatrix, StoredMatrix]], *, may_move: bool = False
    ) -> Weight[Experts]:
        """The value is what `OnDemandOps.experts` takes: a function from an expert's number to that expert alone."""
        declare_some = super().experts
        return self.declare((), lambda loader: cast(Experts, lambda index: declare_some([mlps[index]]).value))


class OnDemandOps(ReferenceOps):
    @staticmethod
    def embed(table: Any, tokens: Tensor, out: Tensor, scale: float = 1.0, first_token: int | None = None) -> None:
        assert first_token is None, "the reference is unsharded"
        ReferenceOps.embed(table, tokens.clamp(max=table.n - 1), out, scale)
        for token in set(tokens[tokens >= table.n].tolist()):
            row = torch.empty_like(out[:1])
            ReferenceOps.embed(table.read_row(token), tokens.new_zeros(1), row, scale)
            out[tokens == token] = row

    @staticmethod
    def linear(x: Tensor, weight: Matrix, out: Tensor, bias: Tensor | None = None, scale: float = 1.0) -> None:
        ReferenceOps.linear(x, weight, out[..., : weight.n], bias, scale)

    @staticmethod
    def experts(
        x: Tensor,
        experts: Any,
        ids: Tensor,
        weights: Tensor,
        out: Tensor,
        add: Tensor | None = None,
        limit: float | None = None,
    ) -> None:
        total = torch.zeros_like(out, dtype=torch.float32)
        term = torch.zeros_like(total)
        for index in sorted(set(ids.flatten().tolist()) - {-1}):
            ReferenceOps.experts(x, experts(index), torch.where(ids == index, 0, -1), weights, term, None, limit)
            total += term
        out.copy_(total if add is None else total + add)
