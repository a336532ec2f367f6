"""One step on the device: draft, run the target, verify, and let the drafter catch up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from lockstep.experts.store import DeviceExperts, ExpertStore
from lockstep.layers.sampler import Sampler
from lockstep.layers.scratch import Scratch
from lockstep.layers.step import Step
from lockstep.models.base import Model, SplitModel
from lockstep.ops.interface import Ops
from lockstep.ops.transfer import Fence
from lockstep.ops.types import Rows
from lockstep.parallel.balancer import Balancer
from lockstep.parallel.layout import Layout
from lockstep.protocol.step_plan import StepMasks, StepPlan
from lockstep.protocol.streams import Stream
from lockstep.runner.batch import Batch
from lockstep.runner.caches import Caches
from lockstep.runner.drafting import DraftRunner
from lockstep.runner.logprobs import DESCRIBED_ROWS, ExtraLogprobs
from lockstep.runner.masks import MaskBuffer
from lockstep.runner.readback import Extras, MaskedDrafts, Readback
from lockstep.runner.replay import Phase
from lockstep.runner.routed_experts import RoutedExperts
from lockstep.runner.shape import Shape
from lockstep.runner.slots import Slots
from lockstep.runner.verifier import Verifier
from lockstep.sampling.masks import mask_of
from lockstep.speculation.drafters.base import Drafter


@dataclass(frozen=True)
class BegunStep:
    """A step that is queued up to the end of the target's pass."""

    plan: StepPlan
    masked_drafts: MaskedDrafts
    extras: Extras
    num_rows: int  # This and the next are upper bounds where the host does not see the drafts.
    num_picks: int
    num_recorded_before: int


class _Sampling(NamedTuple):
    """What a step's draws need. Each combination has a Verify phase of its own."""

    is_masked: bool = False
    truncates: bool = False  # Under top-k, top-p or min-p, with a vocabulary that is cut over ranks.


class Runner:
    """Queues steps on the device, and never waits for it."""

    def __init__(
        self,
        ops: Ops,
        layout: Layout,
        model: Model,
        drafter: Drafter | None,
        caches: Caches,
        draft_streams: Sequence[Stream],
        shape: Shape,
        experts: ExpertStore | None = None,
    ) -> None:
        config = model.config
        device = ops.device
        self.ops = ops
        self.caches = caches
        self.scratch = Scratch(shape.max_rows, device)
        self.batch = Batch(shape, drafter.depth if drafter else 0, device)
        self.phases: list[Phase] = []
        self.balancer: Balancer | None = None
        self.routed_experts = RoutedExperts.find(caches.streams, shape.max_rows)
        self._layout = layout
        self._model = model
        self._shape = shape
        self._experts = experts or DeviceExperts()
        self._slots = Slots(shape.num_slots, shape.max_positions, config.vocab_size, device)
        self._hidden = torch.empty((shape.max_rows, config.hidden_size), dtype=ops.activation_dtype, device=device)

        table = self._slots.table
        self._sampler = Sampler(layout.vocabulary, config.vocab_size, table)
        self._verifier = Verifier(model, self._sampler, table, self.batch, self._hidden, shape.logit_rows, self._step)
        self._logprobs = ExtraLogprobs(self._verifier, table, self.batch, self._hidden, shape.scored_rows)
        self._forward = self._add_phase(self._run_target, shape.max_rows)
        self._forward_late = None
        if isinstance(model, SplitModel) and model.skips_rows:
            self._forward_late = self._add_phase(partial(self._run_late_layers, model), shape.max_rows)
        self._masks = MaskBuffer(shape.max_picks, config.vocab_size, device)
        self._verify: dict[_Sampling, Phase] = {}
        for is_masked, truncates in product((False, True), (False, True) if self._sampler.is_sliced else (False,)):
            verify = partial(self._verifier.verify, masks=self._masks.words if is_masked else None, truncates=truncates)
            self._verify[_Sampling(is_masked, truncates)] = self._add_phase(verify, shape.max_picks)
        self.drafting: DraftRunner | None = None
        if drafter:
            self.drafting = DraftRunner(
                drafter,
                {stream: caches.streams[stream] for stream in draft_streams},
                table=table,
                batch=self.batch,
                shape=shape,
                hidden=self._hidden,
                logits=self._verifier.logits,
                sampler=self._sampler,
                target_step=self._step,
                add_phase=self._add_phase,
            )

    def launch(self, plan: StepPlan) -> Readback:
        """A whole step without masks."""
        return self.finish(self.begin(plan), StepMasks())

    def begin(self, plan: StepPlan) -> BegunStep:
        """Queue the drafting and the target's pass. The host can work out the step's masks while they run."""
        runs = plan.runs
        extras = Extras()
        num_recorded = self._num_recorded()
        self._experts.between_steps()
        if self.balancer:
            self.balancer.between_steps()
        self._slots.admit(plan.admissions)
        self.caches.write_tables(plan.table_writes)
        self.batch.load(runs)

        num_drafts = 0
        masked_drafts = MaskedDrafts(runs)
        if self.drafting:
            num_drafts = self.drafting.propose(plan, extras, truncates=self._truncates(plan))
            self.drafting.fetch_shown_drafts(runs, extras)
            masked_drafts = self.drafting.fetch_masked_drafts(runs)
        num_rows = sum(run.num_known for run in runs) + num_drafts
        num_picks = sum(run.samples for run in runs) + num_drafts
        # The runs that stop early come last. Where padding takes in some of their rows, nothing reads the results.
        num_late_rows = num_rows - sum(run.num_known for run in runs if run.early_only)
        if plan.joint:
            num_rows = plan.joint.num_rows
            num_late_rows = plan.joint.num_late_rows
        self._forward(num_rows)
        if self._forward_late and num_late_rows:
            self._forward_late(num_late_rows)
        self._logprobs.score_prompts(runs, extras)
        if self.routed_experts and self._layout.tensor.rank == 0:
            extras.choices = self.routed_experts.fetch(runs)
        return BegunStep(plan, masked_drafts, extras, num_rows, num_picks, num_recorded)

    def finish(self, step: BegunStep, masks: StepMasks) -> Readback:
        """Queue the rest of the step. No other may have begun meanwhile."""
        extras = step.extras
        truncates = self._truncates(step.plan)
        if masks.mask_indices:
            with self._masks.filled(masks):
                self._verify[_Sampling(is_masked=True, truncates=truncates)](step.num_picks)
        else:
            self._verify[_Sampling(truncates=truncates)](step.num_picks)
        if masks.max_tokens:
            self._verifier.take_back(masks.max_tokens)
        self._logprobs.describe_picks(step.plan.runs, extras)
        results = self.batch.download()
        if self.drafting:
            self.drafting.observe(step.num_rows)

        extras.recorded = step.num_recorded_before < self._num_recorded()
        return Readback(step.plan, results, extras, Fence(self.ops.device))

    @contextmanager
    def through(self, ops: Ops) -> Iterator[None]:
        """Run steps op by op, with no recordings, through `ops`: the runner's own, or a wrapper that watches them."""
        own_ops = self.ops
        self.ops = ops
        for phase in self.phases:
            phase.replaying = False
        try:
            yield
        finally:
            self.ops = own_ops
            for phase in self.phases:
                phase.replaying = True

    # Start-up

    @property
    def buffer_bytes(self) -> int:
        """Of all that the steps so far have written their results to."""
        buffers = [*self.scratch.memory, self._hidden, self._verifier.logits, self._masks.words]
        drafting_bytes = self.drafting.buffer_bytes if self.drafting else 0
        return sum(buffer.nbytes for buffer in buffers) + drafting_bytes

    def run_largest_steps(self) -> Iterator[Phase]:
        """Run each phase once at its capacity, unrecorded, and yield it."""
        scored = slice(self._shape.scored_rows)
        self._verifier.score(self._hidden[scored], self.batch.rows.tokens[scored], self._verifier.normalizers[scored])
        self._verifier.whole_logits(slice(DESCRIBED_ROWS))
        for phase in self.phases:
            phase.run_unrecorded(phase.capacity)
            yield phase

    def warm_up(self) -> None:
        """Compile every kernel and record every graph, so that neither happens while serving."""

        def run_every_size(*, runs_each: bool = True) -> None:
            for phase in self.phases:
                phase.warm_up(runs_each=runs_each)
            self._verify[_Sampling()](0)

        self.batch.load([])
        with self.through(self.ops):
            self.ops.compile(run_every_size)
        # Compiling reaches all but `run_torch`, whose work depends on the size only for host experts and DP attention.
        is_plain = isinstance(self._experts, DeviceExperts) and self._layout.data.is_alone
        may_record_unrun = is_plain and self.ops.name == "cuda"
        run_every_size(runs_each=not may_record_unrun)
        self._logprobs.warm_up()
        with self._masks.filled(StepMasks([mask_of([0], self._model.config.vocab_size)], {0: 0})):
            self._verifier.take_back({0: 1})  # Every run is padding, so nothing changes.
        Fence(self.ops.device).wait()

    # The parts of a step

    def _add_phase(self, work: Callable[[int], None], capacity: int) -> Phase:
        phase = Phase(self.ops, work, capacity, self._shape.max_recorded_rows, padded=self._shape.asynchronous)
        self.phases.append(phase)
        return phase

    def _truncates(self, plan: StepPlan) -> bool:
        """Whether the step needs the phases that put whole rows of logits together."""
        return self._sampler.is_sliced and self._slots.any_truncates(plan.runs)

    def _num_recorded(self) -> int:
        return sum(phase.num_recorded for phase in self.phases)

    def _step(self, rows: Rows) -> Step:
        return Step(self.ops, rows, self.caches.streams, self.scratch, self._layout, self._experts)

    def _target_step(self, num_rows: int) -> Step:
        step = self._step(self.batch.rows.head(num_rows))
        if self.routed_experts:
            step = replace(step, choices=self.routed_experts.new_log(step.rows, self.scratch))
        return replace(step, taps=self.drafting.taps(num_rows)) if self.drafting else step

    def _run_target(self, num_rows: int) -> None:
        """All of the target's layers, or if rows may skip its late ones, those before them."""
        step = self._target_step(num_rows)
        self.ops.lay_out(self.batch.runs, self._slots.table, self.batch.proposals.counts, step.rows)
        if self._forward_late:
            assert isinstance(self._model, SplitModel)
            self._model.forward_early(step)
        else:
            self._model.forward(step, self._hidden[:num_rows])

    def _run_late_layers(self, model: SplitModel, num_rows: int) -> None:
        model.forward_late(self._target_step(num_rows), self._hidden[:num_rows])
