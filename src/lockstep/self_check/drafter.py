"""The drafter as the runner runs it, against an unfused, unsharded one in plain PyTorch on the same target features.

Output cannot show a drafter's fault, and the accept length may hardly move, so logits are compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.layers.sampler import Sampler
from lockstep.layers.scratch import Scratch
from lockstep.layers.step import Step, Tap
from lockstep.models import plan_model
from lockstep.models.base import Model
from lockstep.ops.interface import Ops
from lockstep.ops.types import Matrix, Rows
from lockstep.parallel.group import Group
from lockstep.protocol.errors import SelfCheckError
from lockstep.protocol.messages import LogprobQuery, Sampling
from lockstep.protocol.step_plan import Admission, Run, StepPlan
from lockstep.protocol.streams import Stream
from lockstep.runner.batch import view_as_draft_table
from lockstep.runner.caches import CacheFormat, CacheLayout, Caches
from lockstep.runner.runner import Runner
from lockstep.runner.shape import Shape
from lockstep.runner.slots import Slots
from lockstep.self_check.on_demand import NUM_TOKENS, OnDemandOps, OnDemandPlan
from lockstep.self_check.reference import DecodingLoader, relative_errors
from lockstep.self_check.watcher import ROUNDING_ERROR, Watcher, fixed_token
from lockstep.self_check.weights import takes_bfloat16_inputs
from lockstep.speculation.drafters.base import Drafter, Drafts, Observation
from lockstep.speculation.proposals import Proposals
from lockstep.weights.plan import WeightPlan

_LENGTHS = (3, 4, 5, 6)  # Unequal, so that rows dealt to the wrong rank get the wrong positions.
_NUM_SLOTS = len(_LENGTHS)
_NUM_DRAFTS = 2  # Every later draft is made as the second is.

PlanDrafter = Callable[[WeightPlan, Model], Drafter | None]


@dataclass(frozen=True)
class _Tolerance:
    error: float  # Of the logits, relative to their spread.
    num_outliers: int  # Sequences that may exceed it: rounding is unlucky for some, but a fault hits them alike.


_FLOAT32 = _Tolerance(0.01, 1)
_HALF = _Tolerance(0.05, _NUM_SLOTS - 1)
_FP8_INPUTS = _Tolerance(ROUNDING_ERROR, _NUM_SLOTS - 1)  # They put a sublayer off by about 0.05.
_REQUANTIZED = _Tolerance(0.3, _NUM_SLOTS - 1)  # Shards that are quantised at load are rounded in other blocks.


@dataclass(frozen=True)
class _Reference:
    drafter: Drafter
    plan: WeightPlan


class _UnwatchedTarget:
    """A model that runs on `ops` whatever the step's, and keeps what its first pass leaves for a drafter."""

    def __init__(self, model: Model, ops: Ops) -> None:
        self.config = model.config
        self.hidden: Tensor | None = None
        self.taps: dict[Tap, Tensor] = {}
        self._model = model
        self._ops = ops

    def forward(self, step: Step, out: Tensor) -> Tensor:
        self._model.forward(replace(step, ops=self._ops), out)
        if self.hidden is None:
            self.hidden = out.clone()
            self.taps = {tap: values.clone() for tap, values in step.taps.items()}
        return out

    def logits(self, step: Step, hidden: Tensor, out: Tensor) -> Tensor:
        return self._model.logits(step, hidden, out)


class DrafterCheck:
    """Has a runner and caches of its own, so the served ones see nothing of it."""

    def __init__(
        self, target: WeightPlan, model: Model, draft: WeightPlan, drafter: Drafter, ops: Ops, cache_format: CacheFormat
    ) -> None:
        self._target = target
        self._model = model
        self._draft = draft
        self._drafter = drafter
        self._ops = ops
        self._cache_format = cache_format
        self._num_tokens = min(model.config.vocab_size, NUM_TOKENS)
        self._depth = min(drafter.depth, _NUM_DRAFTS)
        generator = torch.Generator().manual_seed(0)
        self._prompts = [torch.randint(self._num_tokens, (size,), generator=generator).tolist() for size in _LENGTHS]
        self._first_token = fixed_token(0, self._num_tokens)  # What the target draws after each prompt.
        decode_rows = max(drafter.depth + 1, drafter.num_rows)
        self._shape = Shape(
            num_slots=_NUM_SLOTS,
            max_positions=max(_LENGTHS) + 2 * decode_rows,
            chunk_tokens=sum(_LENGTHS),
            decode_rows=decode_rows,
            max_recorded_rows=0,
            asynchronous=False,
        )

    def run(self, plan_drafter: PlanDrafter) -> None:
        """Every rank calls this at once. `plan_drafter` declares the same drafter again, for the reference."""
        self._ops.compile(self._compile)
        target = _UnwatchedTarget(self._model, self._ops)
        served = self._run_served(target)
        if self._target.layout.world.rank:  # The first rank has the logits of the first tokens.
            return
        reference = Watcher(
            OnDemandOps(self._ops.device, self._ops.activation_dtype),
            self._num_tokens,
            num_draws_before=1,
            routers=served.routers,
            norms=served.norms if self._has_fp8_inputs() else (),
        )
        self._run_reference(self._plan_reference(plan_drafter), reference.ops, target)
        self._compare(served, reference)

    # The served drafter

    def _compile(self) -> None:
        self._run_served(_UnwatchedTarget(self._model, self._ops))

    def _run_served(self, target: Model) -> Watcher:
        """A prefill, then a step with drafts."""
        watcher = Watcher(self._ops, self._num_tokens)
        caches = self._caches(self._target.streams + self._draft.streams)
        layout = self._target.layout
        runner = Runner(watcher.ops, layout, target, self._drafter, caches, self._draft.streams, self._shape)
        admissions = [
            Admission(slot, Sampling(), seed=0, tokens=prompt, prompt_length=len(prompt), length=0)
            for slot, prompt in enumerate(self._prompts)
        ]
        prefill = [Run("", slot, LogprobQuery(), num_known=length) for slot, length in enumerate(_LENGTHS)]
        decode = [Run("", slot, LogprobQuery(), num_known=1, depth=self._depth) for slot in range(_NUM_SLOTS)]
        runner.launch(StepPlan(prefill, admissions))
        runner.launch(StepPlan(decode))
        return watcher

    def _caches(self, streams: Sequence[Stream]) -> Caches:
        """Each slot has its own pages from the start."""
        layout = CacheLayout.of(streams, self._cache_format)
        max_positions = self._shape.max_positions
        entries = [
            (pool_index, slot, page_index)
            for pool_index, pool in enumerate(layout.pools)
            for slot in range(_NUM_SLOTS)
            for page_index in range(pool.pages_for(max_positions))
        ]
        caches = Caches(layout, len(entries), _NUM_SLOTS, max_positions, self._ops.device)
        caches.write_tables({entry: page for page, entry in enumerate(entries)})
        return caches

    # The reference. It gets the same prompts and tokens, in rows that are laid out here and not by the runner.

    def _plan_reference(self, plan_drafter: PlanDrafter) -> _Reference:
        ops = OnDemandOps(self._ops.device, self._ops.activation_dtype)

        def on_demand(plan: WeightPlan) -> WeightPlan:
            return OnDemandPlan(DecodingLoader(plan.checkpoint, ops, self._cache_format.dtype), plan.quantization)

        plan = on_demand(self._draft)
        drafter = plan_drafter(plan, plan_model(on_demand(self._target)))
        assert drafter is not None
        return _Reference(drafter, plan)

    def _run_reference(self, reference: _Reference, ops: Ops, target: _UnwatchedTarget) -> None:
        assert target.hidden is not None
        drafter = reference.drafter
        drafts = self._reference_drafts(drafter)
        caches = self._caches(reference.plan.streams).streams
        step = Step(ops, self._prompt_rows(), caches, Scratch(self._shape.max_rows, ops.device), reference.plan.layout)
        next_tokens = [token for prompt in self._prompts for token in (*prompt[1:], self._first_token)]
        drafter.observe(step, drafts, Observation(target.hidden, target.taps, self._integers(next_tokens)))
        step = replace(step, rows=self._cursors())
        for stage in drafter.stages()[: self._depth]:
            stage(step, drafts)

    def _reference_drafts(self, drafter: Drafter) -> Drafts:
        device = self._ops.device
        vocab_size = self._model.config.vocab_size
        slots = Slots(_NUM_SLOTS, self._shape.max_positions, vocab_size, device)
        for slot, prompt in enumerate(self._prompts):
            tokens = [*prompt, self._first_token]
            slots.admit([Admission(slot, Sampling(), 0, tokens, prompt_length=len(prompt), length=len(prompt))])
        proposals = self._integers([0] * Proposals.buffer_size(_NUM_SLOTS, drafter.depth))
        return Drafts(
            slots.table,
            view_as_draft_table(proposals, _NUM_SLOTS, drafter.depth),
            cursors=self._cursors(),
            run_slots=self._integers(range(_NUM_SLOTS)),
            last_rows=self._integers([end - 1 for end in accumulate(_LENGTHS)]),
            carry_width=drafter.carry_width,
            logits=torch.zeros((self._shape.logit_rows, vocab_size), device=device),
            sampler=Sampler(Group(), vocab_size, slots.table),
        )

    def _prompt_rows(self) -> Rows:
        positions = [position for length in _LENGTHS for position in range(length)]
        return Rows(
            slots=self._integers([slot for slot, length in enumerate(_LENGTHS) for _ in range(length)]),
            positions=self._integers(positions),
            tokens=self._integers([token for prompt in self._prompts for token in prompt]),
            offsets=self._integers(positions),
        )

    def _cursors(self) -> Rows:
        return Rows(
            slots=self._integers(range(_NUM_SLOTS)),
            positions=self._integers(_LENGTHS),
            tokens=self._integers([self._first_token] * _NUM_SLOTS),
            offsets=self._integers([0] * _NUM_SLOTS),
        )

    def _integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._ops.device)

    # The comparison

    def _compare(self, served: Watcher, reference: Watcher) -> None:
        tolerance = self._tolerance()
        served_logits = served.logits[1:]  # The first are the target's, from the prefill.
        for index in range(self._depth):
            own_tokens = slice(served_logits[index].shape[1])
            errors = relative_errors(_centered(served_logits[index]), _centered(reference.logits[index][:, own_tokens]))
            if not errors.isfinite().all() or (errors > tolerance.error).sum() > tolerance.num_outliers:
                raise SelfCheckError(
                    f"self-check: the drafter's logits for draft {index + 1} are off by {float(errors.max()):.2g} of "
                    f"an unfused, unsharded reference's; {self._locate(served, reference, tolerance)}"
                )

    def _tolerance(self) -> _Tolerance:
        if self._draft.quantization != "none" and not self._target.layout.world.is_alone:
            return _REQUANTIZED
        if self._has_fp8_inputs():
            return _FP8_INPUTS
        has_blocks = any(source.block_type for plan in (self._target, self._draft) for source in plan.sources)
        has_blocks |= self._draft.integer_experts
        if has_blocks and self._cache_format.dtype != torch.float32:  # Their inputs are rounded to 8 bits.
            return _HALF
        if any(takes_bfloat16_inputs(weight.value) for plan in (self._target, self._draft) for weight in plan.weights):
            return _HALF
        return _FLOAT32 if self._ops.activation_dtype == torch.float32 else _HALF

    def _has_fp8_inputs(self) -> bool:
        matrices = (weight.value for weight in self._draft.weights if isinstance(weight.value, Matrix))
        return any(matrix.format == "fp8" and matrix.rounds_inputs for matrix in matrices)

    def _locate(self, served: Watcher, reference: Watcher, tolerance: _Tolerance) -> str:
        """Norms see whole rows on every rank, and stand before each sublayer."""
        names = {id(weight.value): weight.sources[0].name for weight in self._draft.weights if weight.sources}
        last_agreed = "its input"
        for got, expected in zip(served.norms, reference.norms, strict=False):
            if got.out.shape != expected.out.shape:  # Context parallelism divides the rows of some.
                continue
            name = names[id(got.norm.weight)].removesuffix(".weight")
            if relative_errors(got.out, expected.out).mean() > tolerance.error:
                return f"they part between {last_agreed} and {name}"
            last_agreed = name
        return f"they part after {last_agreed}"


def _centered(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)
