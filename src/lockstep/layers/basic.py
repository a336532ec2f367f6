"""Projections, norms and embeddings. Where a size is a `Share`, the rank holds that part of the weight."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.layers.step import Step
from lockstep.ops.types import Format, Matrix, Norm
from lockstep.parallel.group import Group
from lockstep.parallel.share import Share
from lockstep.protocol.errors import SettingsError
from lockstep.weights.loader import Loader
from lockstep.weights.plan import WeightPlan


def _buffer_name(plan: WeightPlan, name: str) -> str:
    """The path within a layer, so that all layers share the buffer."""
    return re.split(r"\d+\.", plan.prefix)[-1] + name


class Linear:
    """Projections of one input, fused: `widths` maps each one's name to its output width.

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
        inputs, outputs = Share.whole(k), {name: Share.whole(width) for name, width in widths.items()}
        parts = [plan.stored(name, n, k, published) for name, n in outputs.items()]
        self._weight = plan.matrix(*parts, role="exact" if published == "dense" else "projection")
        biases = {plan.source(f"{name}.bias", (n.total,)): n for name, n in outputs.items() if bias}

        def load_bias(loader: Loader) -> Tensor | None:
            parts = [loader.read(source)[share.slice].float() for source, share in biases.items()]
            return torch.cat(parts) if parts and inputs.span.start == 0 else None

        self._bias = plan.declare(biases, load_bias)
        self._name = _buffer_name(plan, "+".join(widths))
        self._widths = [len(share) for share in outputs.values()]
        self._dtype = torch.float32 if float32 else None

    def __call__(self, step: Step, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = step.buffer(self._name, sum(self._widths), dtype=self._dtype)
        step.ops.linear(x, self._weight.value, out, self._bias.value)
        return out

    def split(self, step: Step, x: Tensor) -> tuple[Tensor, ...]:
        """Each projection's result."""
        return torch.split(self(step, x), self._widths, dim=1)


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
        reshape: Callable[[Matrix], Matrix] = lambda m: m,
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
        self._name, self._width, self._eps = name, width, eps

    @property
    def value(self) -> Norm:
        return Norm(self._width, self._eps, self._weight.value, self._bias.value if self._bias else None)

    def __call__(
        self, step: Step, x: Tensor, out: Tensor | None = None, add: Tensor | None = None, scale: float = 1.0
    ) -> Tensor:
        """The norm of `x`, after `scale * add` has been added to it in place."""
        if out is None:
            out = step.buffer(self._name, self._width)
        step.ops.rms_norm(x, self.value, out, add, scale)
        return out


class Embedding:
    """A [vocabulary, width] matrix, as a lookup table or as an output head. Tied weights use one for both."""

    def __init__(self, plan: WeightPlan, name: str, vocab_size: int, width: int, *, replicated: bool = False) -> None:
        self._ranks = Group() if replicated else plan.layout.world
        self._tokens_per_rank = -(-vocab_size // self._ranks.size)
        if self._tokens_per_rank * (self._ranks.size - 1) >= vocab_size:
            raise SettingsError(f"a vocabulary of {vocab_size} is too small for --tp-size {self._ranks.size}")
        self._tokens = self._ranks.share(vocab_size, self._tokens_per_rank)
        self._weight = plan.matrix(plan.stored(name, self._tokens, width, "dense"), role="vocabulary")
        self.width = width

    def look_up(self, step: Step, out: Tensor, scale: float = 1.0) -> Tensor:
        if self._ranks.is_alone:
            step.ops.embed(self._weight.value, step.rows.tokens, out, scale)
            return out
        tokens, span, local = step.rows.tokens, self._tokens.span, step.buffer("embed.local", dtype=torch.int32)

        def localize() -> None:
            torch.sub(tokens, span.start, out=local).clamp_(0, len(span) - 1)

        def keep_own() -> None:
            out.masked_fill_((local + span.start != tokens)[:, None], 0)

        step.ops.glue(localize)
        step.ops.embed(self._weight.value, local, out, scale)
        step.ops.glue(keep_own)
        return self._ranks.sum(step.ops, out)

    def project(self, step: Step, x: Tensor, out: Tensor, scale: float = 1.0) -> Tensor:
        if self._ranks.is_alone:
            step.ops.linear(x, self._weight.value, out, scale=scale)
            return out
        own = self._ranks.outgoing(out.dtype, out.device, len(x), self._tokens_per_rank)
        step.ops.linear(x, self._weight.value, own[:, : len(self._tokens)], scale=scale)
        parts = self._ranks.gather(step.ops, own)
        whole = (len(parts) - 1) * self._tokens_per_rank
        step.copy(parts[:-1].transpose(0, 1), out[:, :whole].view(len(x), len(parts) - 1, self._tokens_per_rank))
        step.copy(parts[-1, :, : out.shape[1] - whole], out[:, whole:])
        return out
