"""Projections, norms and embeddings. Where a size is a `Share`, the rank holds that part of the weight."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.layers.sampler import tokens_per_rank
from lockstep.layers.step import Step
from lockstep.ops.types import Format, Matrix, Norm
from lockstep.ops.update import Update
from lockstep.parallel.group import Group
from lockstep.parallel.share import Share
from lockstep.protocol.errors import SettingsError
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan
from lockstep.weights.quantize import Role
from lockstep.weights.stored import StoredMatrix
from lockstep.weights.weight import Weight


class _Product(NamedTuple):
    weight: Weight[Matrix]
    bias: Weight[Tensor | None] | None
    columns: slice  # Of the result.


class PendingNorm(NamedTuple):
    """Rows that a `Linear` normalises as it reads them."""

    x: Tensor
    norm: Norm


class Projected(NamedTuple):
    """Stands for an input that this rank lacks: the result of each `Linear` that reads it."""

    results: Mapping["Linear", Tensor]


Input = Tensor | Projected


class Linear:
    """Projections of one input: `widths` maps each one's name to its output width. Neighbours of one type are fused.

    With a share of `k` the result is partial, and the bias is in the first rank's.
    """

    def __init__(
        self,
        plan: WeightPlan,
        k: int | Share,
        widths: Mapping[str, int | Share],
        *,
        published: Format = "fp8",
        bias: bool = False,
        float32: bool = False,
    ) -> None:
        outputs = {name: Share.whole(width) for name, width in widths.items()}
        parts = {name: plan.stored(name, share, k, published) for name, share in outputs.items()}
        role: Role = "exact" if published == "dense" else "projection"
        self._products: list[_Product] = []
        start = 0
        for names in _fused_together(parts):
            weight = plan.matrix(*(parts[name] for name in names), role=role)
            shares = {name: outputs[name] for name in names}
            fused_bias = _declare_bias(plan, shares, Share.whole(k)) if bias else None
            stop = start + sum(map(len, shares.values()))
            self._products.append(_Product(weight, fused_bias, slice(start, stop)))
            start = stop
        self._buffer_name = _path_within_layer(plan) + "+".join(widths)
        self._widths = [len(share) for share in outputs.values()]
        self._dtype = torch.float32 if float32 else None

    def __call__(self, step: Step, x: Input | PendingNorm, out: Tensor | None = None) -> Tensor:
        if isinstance(x, Projected):
            assert out is None
            return x.results[self]
        if out is None:
            out = self.buffer(step)
        for weight, bias, columns in self._products:
            if isinstance(x, PendingNorm):
                assert bias is None
                normed = step.buffer(f"{self._buffer_name}.normed", x.norm.width)
                step.ops.normed_linear(x.x, x.norm, normed, weight.value, out[:, columns])
            else:
                step.ops.linear(x, weight.value, out[:, columns], bias.value if bias else None)
        return out

    def buffer(self, step: Step) -> Tensor:
        """Where the result goes by default."""
        return step.buffer(self._buffer_name, sum(self._widths), dtype=self._dtype)

    def split(self, step: Step, x: Input) -> tuple[Tensor, ...]:
        """Each projection's result."""
        return torch.split(self(step, x), self._widths, dim=1)


def _fused_together(parts: Mapping[str, StoredMatrix]) -> list[list[str]]:
    if not all(part.mixes_freely for part in parts.values()):
        return [list(parts)]
    return [list(names) for _, names in groupby(parts, lambda name: parts[name].stored_type)]


def _path_within_layer(plan: WeightPlan) -> str:
    """A buffer that is named by it is shared by all layers."""
    return re.split(r"\d+\.", plan.prefix)[-1]


def _declare_bias(plan: WeightPlan, outputs: Mapping[str, Share], inputs: Share) -> Weight[Tensor | None]:
    shares = {plan.source(f"{name}.bias", (share.total,)): share for name, share in outputs.items()}

    def build(loader: Loader) -> Tensor | None:
        if inputs.span.start > 0:
            return None
        return torch.cat([loader.read_floats(source, share.slice) for source, share in shares.items()])

    return plan.declare(shares, build)


class GroupedLinear:
    """One matrix for each head or group of heads: [rows, groups, k] to [rows, groups, n].

    DeepSeek's own code runs these products in bfloat16 though the weights are FP8, so the inputs are never rounded.
    """

    def __init__(
        self,
        plan: WeightPlan,
        name: str,
        n: int,
        k: int,
        groups: Share,
        reshape: Callable[[Matrix], Matrix] = lambda matrix: matrix,
    ) -> None:
        def arrange(matrix: Matrix) -> Matrix:
            return replace(reshape(matrix), needs_wide_inputs=True)

        self._weight = plan.matrix(plan.stored(name, groups * n, k), groups=len(groups), reshape=arrange)

    def __call__(self, step: Step, x: Tensor, out: Tensor) -> Tensor:
        step.ops.linear(x, self._weight.value, out)
        return out


class RmsNorm:
    def __init__(self, plan: WeightPlan, name: str, width: int, eps: float, *, bias: bool = False) -> None:
        """With `bias` it is a LayerNorm, which only the ops that take a `Norm` can apply."""
        self._weight = plan.floats(plan.source(f"{name}.weight", (width,), fill="constant", magnitude=1.0))
        self._bias = plan.floats(plan.source(f"{name}.bias", (width,))) if bias else None
        self._name = name
        self._width = width
        self._eps = eps

    @property
    def value(self) -> Norm:
        return Norm(self._width, self._eps, self._weight.value, self._bias.value if self._bias else None)

    def __call__(
        self, step: Step, x: Tensor, out: Tensor | None = None, add: Update | None = None, scale: float = 1.0
    ) -> Tensor:
        """The norm of `x`, after `scale * add` has been added to it in place."""
        if out is None:
            out = step.buffer(self._name, self._width)
        step.ops.rms_norm(x, self.value, out, add, scale)
        return out


class Embedding:
    """A [vocabulary, width] matrix, as a lookup table or as an output head. Tied weights use one for both."""

    def __init__(self, plan: WeightPlan, name: str, vocab_size: int, width: int, *, replicated: bool = False) -> None:
        self._ranks = Group() if replicated else plan.layout.vocabulary
        slice_tokens = tokens_per_rank(vocab_size, self._ranks.size)
        if slice_tokens * (self._ranks.size - 1) >= vocab_size:
            raise SettingsError(f"a vocabulary of {vocab_size} is too small for --tp-size {self._ranks.size}")
        self._tokens = self._ranks.share(vocab_size, slice_tokens)
        self._weight = plan.matrix(plan.stored(name, self._tokens, width, "dense"), role="vocabulary")
        self.width = width

    def look_up(self, step: Step, out: Tensor, scale: float = 1.0) -> Tensor:
        if self._ranks.is_alone:
            step.ops.embed(self._weight.value, step.rows.tokens, out, scale)
            return out
        step.ops.embed(self._weight.value, step.rows.tokens, out, scale, self._tokens.span.start)
        return self._ranks.sum(step.ops, out)

    def project(self, step: Step, x: Tensor, out: Tensor, scale: float = 1.0) -> Tensor:
        """The logits of this rank's slice of the vocabulary. `out` is `tokens_per_rank` wide."""
        step.ops.linear(x, self._weight.value, out[:, : len(self._tokens)], scale=scale)
        return out
