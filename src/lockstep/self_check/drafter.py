"""The drafter as the runner runs it, against an unfused, unsharded one in plain PyTorch on the same target features.

Output cannot show a drafter's fault, and the accept length may hardly move, so logits are compared.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from lockstep.layers.step import Scratch, Step
from lockstep.models import plan_model
from lockstep.models.base import Model
from lockstep.ops.interface import Ops
from lockstep.ops.observed import ObservedOps
from lockstep.ops.types import HyperWeights, Matrix, Norm, Routing, Rows
from lockstep.protocol.errors import SelfCheckError
from lockstep.protocol.messages import LogprobQuery, Sampling
from lockstep.protocol.step_plan import Admission, Run, StepPlan
from lockstep.protocol.streams import Stream
from lockstep.runner.caches import CacheFormat, CacheLayout, Caches
from lockstep.runner.runner import Runner
from lockstep.runner.shape import Shape
from lockstep.runner.slots import Slots
from lockstep.sampling.grammar import Masks
from lockstep.self_check.on_demand import NUM_TOKENS, OnDemandOps, OnDemandPlan
from lockstep.self_check.reference import DecodingLoader, relative_errors
from lockstep.speculation.drafters.base import Drafter, Drafts, Observation
from lockstep.weights.plan import WeightPlan

_LENGTHS = (3, 4, 5, 6)  # Unequal, so that rows dealt to the wrong rank get the wrong positions.
_NUM_DRAFTS = 2  # Every later draft is made as the second is.
_ROUNDING_ERROR = 0.1  # Up to here, two routers' logits differ by rounding.


@dataclass(frozen=True)
class _Tolerance:
    error: float  # Of the logits, relative to their spread.
    num_outliers: int  # Sequences that may exceed it: rounding is unlucky for some, but a fault hits them alike.


_FLOAT32, _HALF = _Tolerance(0.01, 1), _Tolerance(0.05, len(_LENGTHS) - 1)
_FP8_INPUTS = _Tolerance(_ROUNDING_ERROR, len(_LENGTHS) - 1)  # They put a sublayer off by about 0.05.
_REQUANTIZED = _Tolerance(0.3, len(_LENGTHS) - 1)  # Shards that are quantised at load are rounded in other blocks.


class _Watched:
    """Its `ops` keep every norm's result and all logits that are drawn from, and always draw the same tokens.

    Where their own differ as little as rounding does, they go on with the `routers` and `norms` of another run:
    rounding often tips a choice among hundreds of experts, and attention amplifies FP8's, which would move the logits
    as far as a fault does. The residual is never replaced, so whatever a fault adds to it stays.
    """

    def __init__(
        self,
        ops: Ops,
        num_tokens: int,
        num_drawn: int = 0,
        routers: Iterable[Tensor] = (),
        norms: Iterable[Tensor] = (),
    ) -> None:
        self._ops, self._num_tokens, self._num_drawn = ops, num_tokens, num_drawn
        self._routers, self._norms = iter(routers), iter(norms)
        self.routers: list[Tensor] = []
        self.norms: list[tuple[Norm, Tensor]] = []
        self.logits: list[Tensor] = []
        self.ops = ObservedOps(ops, self._observe)

    def _observe(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        watchers: dict[str, Callable[..., None]] = {
            "rms_norm": self._rms_norm,
            "hyper_step": self._hyper_step,
            "route": self._route,
            "sample": self._sample,
        }
        watcher: Callable[..., Any] = watchers.get(name, op)
        return watcher(*args, **kwargs)

    def _rms_norm(self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, scale: float = 1.0) -> None:
        self._ops.rms_norm(x, norm, out, add, scale)
        self._note(norm, out)

    def _hyper_step(
        self, streams: Tensor, update: Tensor | None, weights: HyperWeights, norm: Norm, out: Tensor, mix: Tensor
    ) -> None:
        self._ops.hyper_step(streams, update, weights, norm, out, mix)
        self._note(norm, out)

    def _note(self, norm: Norm, out: Tensor) -> None:
        self.norms.append((norm, out.clone()))
        if (other := next(self._norms, None)) is not None and other.shape == out.shape:
            out.copy_(_rounded_like(other, out))

    def _route(self, logits: Tensor, routing: Routing, rows: Rows, ids: Tensor, weights: Tensor) -> None:
        self.routers.append(logits.clone())
        if (other := next(self._routers, None)) is not None:
            logits = _rounded_like(other, logits)
        self._ops.route(logits, routing, rows, ids, weights)

    def _sample(self, logits: Tensor, table: object, rows: Rows, out: Tensor, masks: object = None) -> None:
        out.fill_(_drawn(self._num_drawn + len(self.logits), self._num_tokens))
        self.logits.append(logits[:, : self._num_tokens].clone())


class _Tapped:
    """A target that runs unwatched, and keeps what its first pass leaves for a drafter: final states and scratch."""

    def __init__(self, model: Model, ops: Ops) -> None:
        self.config, self.logits, self._model, self._ops = model.config, model.logits, model, ops
        self.passes: list[tuple[Tensor, dict[Any, Tensor]]] = []

    def forward(self, step: Step, out: Tensor) -> Tensor:
        self._model.forward(replace(step, ops=self._ops), out)
        if not self.passes:
            self.passes.append((out.clone(), {key: buffer.clone() for key, buffer in step.scratch.buffers.items()}))
        return out


class DrafterCheck:
    """Has a runner and caches of its own, so the served ones see nothing of it."""

    def __init__(
        self, target: WeightPlan, model: Model, draft: WeightPlan, drafter: Drafter, ops: Ops, cache_format: CacheFormat
    ) -> None:
        self._target, self._model, self._draft, self._drafter = target, model, draft, drafter
        self._ops, self._cache_format = ops, cache_format
        self._num_tokens = min(model.config.vocab_size, NUM_TOKENS)
        self._depth = min(drafter.depth, _NUM_DRAFTS)
        generator = torch.Generator().manual_seed(0)
        self._prompts = [torch.randint(self._num_tokens, (size,), generator=generator).tolist() for size in _LENGTHS]
        decode_rows = max(drafter.depth + 1, drafter.num_rows)
        self._shape = Shape(
            num_slots=len(_LENGTHS),
            max_positions=max(_LENGTHS) + 2 * decode_rows,
            chunk_tokens=sum(_LENGTHS),
            decode_rows=decode_rows,
            max_recorded_rows=0,
            asynchronous=False,
        )

    def run(self, plan_drafter: Callable[[WeightPlan, Model], Drafter | None]) -> None:
        """Every rank calls this at once. `plan_drafter` declares the same drafter again, for the reference."""
        self._ops.compile(self._compile)
        served, tapped = self._run_served()
        if self._target.layout.world.rank:  # The logits are the same on every rank.
            return
        tolerance, norms = _FLOAT32 if self._ops.activation_dtype == torch.float32 else _HALF, []
        matrices = (weight.value for weight in self._draft.weights if isinstance(weight.value, Matrix))
        if any(matrix.format == "fp8" and matrix.rounds_inputs for matrix in matrices):
            tolerance, norms = _FP8_INPUTS, [out for _, out in served.norms]
        reference = self._run_reference(plan_drafter, served.routers, norms, *tapped.passes[0])
        if self._draft.quantization != "none" and not self._target.layout.world.is_alone:
            tolerance = _REQUANTIZED
        for index in range(self._depth):
            got, expected = (
                x - x.mean(dim=1, keepdim=True) for x in (served.logits[1 + index], reference.logits[index])
            )
            errors = relative_errors(got, expected)
            if not errors.isfinite().all() or (errors > tolerance.error).sum() > tolerance.num_outliers:
                raise SelfCheckError(
                    f"self-check: the drafter's logits for draft {index + 1} are off by {float(errors.max()):.2g} of "
                    f"an unfused, unsharded reference's; {self._locate(served, reference, tolerance)}"
                )

    def _compile(self) -> None:
        self._run_served()

    def _run_served(self) -> tuple[_Watched, _Tapped]:
        """A prefill, then a step with drafts."""
        ops, model = _Watched(self._ops, self._num_tokens), _Tapped(self._model, self._ops)
        caches = self._caches(self._target.streams + self._draft.streams)
        layout, streams = self._target.layout, self._draft.streams
        runner = Runner(ops.ops, layout, cast(Model, model), self._drafter, caches, streams, self._shape)
        prefill = [Run("", slot, LogprobQuery(), size) for slot, size in enumerate(_LENGTHS)]
        decode = [Run("", slot, LogprobQuery(), 1, self._depth) for slot in range(len(_LENGTHS))]
        runner.launch(StepPlan(prefill, self._admissions()), _no_masks)
        runner.launch(StepPlan(decode), _no_masks)
        return ops, model

    def _run_reference(
        self,
        plan_drafter: Callable[[WeightPlan, Model], Drafter | None],
        routers: list[Tensor],
        norms: list[Tensor],
        hidden: Tensor,
        buffers: dict[Any, Tensor],
    ) -> _Watched:
        """The same prompts and tokens, in rows that are laid out here and not by the runner."""
        device, shape, vocab_size = self._ops.device, self._shape, self._model.config.vocab_size
        ops = OnDemandOps(device, self._ops.activation_dtype)
        target, draft = (
            OnDemandPlan(DecodingLoader(plan.checkpoint, ops, self._cache_format.dtype), plan.quantization)
            for plan in (self._target, self._draft)
        )
        drafter = plan_drafter(draft, plan_model(target))
        assert drafter is not None

        def integers(*columns: Sequence[int]) -> list[Tensor]:
            return [torch.tensor(column, dtype=torch.int32, device=device) for column in columns]

        slots, every = Slots(shape.num_slots, shape.max_positions, vocab_size, device), range(shape.num_slots)
        first = _drawn(0, self._num_tokens)
        slots.admit([Admission(s, Sampling(), 0, [*p, first], len(p), len(p)) for s, p in enumerate(self._prompts)])
        logits = torch.zeros((shape.logit_rows, vocab_size), device=device)
        drafts = Drafts(slots.table, drafter.depth, drafter.carry_width, logits)
        scratch, watched = (
            Scratch(shape.max_rows, device),
            _Watched(ops, self._num_tokens, num_drawn=1, routers=routers, norms=norms),
        )
        scratch.buffers.update(buffers)

        cells = [(slot, at, token, at) for slot, prompt in enumerate(self._prompts) for at, token in enumerate(prompt)]
        rows = Rows(*integers(*zip(*cells, strict=True)))
        step = Step(watched.ops, rows, self._caches(draft.streams).streams, scratch, draft.layout)
        drafter.observe(step, drafts, Observation(hidden, *integers(every, [end - 1 for end in accumulate(_LENGTHS)])))
        step = replace(step, rows=Rows(*integers(every, _LENGTHS, [first] * len(every), [0] * len(every))))
        for stage in drafter.stages():
            if len(watched.logits) < self._depth:
                stage(step, drafts)
        return watched

    def _locate(self, served: _Watched, reference: _Watched, tolerance: _Tolerance) -> str:
        """Norms see whole rows on every rank, and stand before each sublayer."""
        names = {id(weight.value): weight.sources[0].name for weight in self._draft.weights if weight.sources}
        before = "its input"
        for (norm, got), (_, expected) in zip(served.norms, reference.norms, strict=False):
            name = names[id(norm.weight)].removesuffix(".weight")
            if got.shape == expected.shape:  # Context parallelism divides the rows of some.
                if relative_errors(got, expected).mean() > tolerance.error:
                    return f"they part between {before} and {name}"
                before = name
        return f"they part after {before}"

    def _admissions(self) -> list[Admission]:
        return [Admission(slot, Sampling(), 0, prompt, len(prompt), 0) for slot, prompt in enumerate(self._prompts)]

    def _caches(self, streams: Sequence[Stream]) -> Caches:
        """Each slot has its own pages from the start."""
        layout = CacheLayout.of(streams, self._cache_format)
        num_slots = self._shape.num_slots
        entries = [
            (index, slot, page)
            for index, pool in enumerate(layout.pools)
            for slot in range(num_slots)
            for page in range(pool.pages_for(self._shape.max_positions))
        ]
        caches = Caches(layout, len(entries), num_slots, self._shape.max_positions, self._ops.device)
        caches.write_tables({entry: page for page, entry in enumerate(entries)})
        return caches


def _rounded_like(other: Tensor, own: Tensor) -> Tensor:
    return torch.where((relative_errors(other, own) <= _ROUNDING_ERROR)[:, None], other, own)


def _drawn(index: int, num_tokens: int) -> int:
    return (101 + 37 * index) % num_tokens


def _no_masks(runs: Sequence[Run], drafts: list[list[int]]) -> Masks:
    raise AssertionError("no run has a grammar")
