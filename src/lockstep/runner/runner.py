"""One step on the device: draft, run the target, verify, and let the drafter catch up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.experts.store import DeviceExperts, ExpertStore
from lockstep.layers.scratch import Scratch
from lockstep.layers.step import Step
from lockstep.models.base import Model
from lockstep.ops.interface import Ops
from lockstep.ops.transfer import Fence, download
from lockstep.ops.types import Rows
from lockstep.parallel.layout import Layout
from lockstep.protocol.step_plan import Run, StepPlan
from lockstep.protocol.streams import Stream
from lockstep.runner.batch import Batch
from lockstep.runner.caches import Caches
from lockstep.runner.drafting import DraftRunner
from lockstep.runner.logprobs import ExtraLogprobs
from lockstep.runner.readback import Extras, Readback
from lockstep.runner.replay import Phase
from lockstep.runner.shape import Shape
from lockstep.runner.slots import Slots
from lockstep.runner.verifier import Verifier
from lockstep.sampling.grammar import Masks, open_masks
from lockstep.speculation.drafters.base import Drafter

# From the runs and each one's drafts, a mask for every pick. Only a masked run's drafts are real tokens.
MaskSource = Callable[[Sequence[Run], list[list[int]]], Masks]


class Runner:
    """`launch` queues a whole step without reading anything back, unless a grammar has to see the drafts."""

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
        self._layout = layout
        self._model = model
        self._shape = shape
        self._experts = experts or DeviceExperts()
        self._slots = Slots(shape.num_slots, shape.max_positions, config.vocab_size, device)
        self._hidden = torch.empty((shape.max_rows, config.hidden_size), dtype=ops.activation_dtype, device=device)

        table = self._slots.table
        self._verifier = Verifier(model, table, self.batch, self._hidden, shape.logit_rows, self._step)
        self._logprobs = ExtraLogprobs(self._verifier, table, self.batch, self._hidden, shape.scored_rows)
        self._forward = self._add_phase(self._run_target, shape.max_rows)
        self._verify = self._add_phase(self._verifier.verify, shape.max_picks)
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
                target_step=self._step,
                add_phase=self._add_phase,
            )

    def launch(self, plan: StepPlan, masks_for: MaskSource) -> Readback:
        runs = plan.runs
        extras = Extras()
        num_recorded = self._num_recorded()
        self._experts.between_steps()
        self._slots.admit(plan.admissions)
        self.caches.write_tables(plan.table_writes)
        self.batch.load(runs)

        num_drafts = 0
        if self.drafting:
            num_drafts = self.drafting.propose(plan, extras)
            self.drafting.fetch_drafts(runs, extras)
        num_rows = sum(run.num_known for run in runs) + num_drafts
        if any(run.masked for run in runs):
            self._forward_and_verify_masked(runs, num_rows, extras, masks_for)
        else:
            self._forward(num_rows)
            self._logprobs.score_prompts(runs, extras)
            self._verify(sum(run.samples for run in runs) + num_drafts)
        self._logprobs.describe_picks(runs, extras)
        results = self.batch.download()
        if self.drafting:
            self.drafting.observe(num_rows)

        extras.recorded = num_recorded < self._num_recorded()
        return Readback(plan, results, extras, Fence(self.ops.device))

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
        buffers = [*self.scratch.memory, self._hidden, self._verifier.logits]
        drafting_bytes = self.drafting.buffer_bytes if self.drafting else 0
        return sum(buffer.nbytes for buffer in buffers) + drafting_bytes

    def run_largest_steps(self) -> Iterator[Phase]:
        """Run each phase once at its capacity, unrecorded, and yield it. After that no step needs a new buffer."""
        self._verifier.project(self._hidden[: self._shape.scored_rows])
        for phase in self.phases:
            phase.run_at_capacity()
            yield phase

    def warm_up(self) -> None:
        """Compile every kernel and record every graph, so that neither happens while serving."""
        masks = self._upload_masks(open_masks(1, self._model.config.vocab_size))

        def run_every_size() -> None:
            for phase in self.phases:
                phase.warm_up()
            self._verify(0)
            self._verifier.verify(1, masks)

        self.batch.load([])
        with self.through(self.ops):
            self.ops.compile(run_every_size)
        run_every_size()
        self._logprobs.warm_up()
        Fence(self.ops.device).wait()

    # The parts of a step

    def _add_phase(self, work: Callable[[int], None], capacity: int) -> Phase:
        phase = Phase(self.ops, work, capacity, self._shape.max_recorded_rows, padded=self._shape.asynchronous)
        self.phases.append(phase)
        return phase

    def _num_recorded(self) -> int:
        return sum(phase.num_recorded for phase in self.phases)

    def _step(self, rows: Rows) -> Step:
        return Step(self.ops, rows, self.caches.streams, self.scratch, self._layout, self._experts)

    def _run_target(self, num_rows: int) -> None:
        step = self._step(self.batch.rows.head(num_rows))
        if self.drafting:
            step = replace(step, taps=self.drafting.taps(num_rows))
        self.ops.lay_out(self.batch.runs, self._slots.table, self.batch.proposals.counts, step.rows)
        self._model.forward(step, self._hidden[:num_rows])

    def _forward_and_verify_masked(
        self, runs: Sequence[Run], num_rows: int, extras: Extras, masks_for: MaskSource
    ) -> None:
        """The host waits for the drafts alone, and works out their masks while the target runs."""
        draft_counts = download(self.batch.proposals.counts)
        drafted = Fence(self.ops.device)
        self._forward(num_rows)
        self._logprobs.score_prompts(runs, extras)
        drafted.wait()
        masks = masks_for(runs, _drafts_of(runs, draft_counts.tolist(), extras))
        self._verifier.verify(len(masks), self._upload_masks(masks))

    def _upload_masks(self, masks: Masks) -> Tensor:
        return torch.from_numpy(masks).to(self.ops.device)


def _drafts_of(runs: Sequence[Run], counts_by_slot: list[int], extras: Extras) -> list[list[int]]:
    """The drafts that each run verifies. Zeros stand in for those of a run without a grammar."""
    drafts = []
    for index, run in enumerate(runs):
        count = min(run.depth, counts_by_slot[run.slot])
        if run.masked and count:
            drafts.append(extras.drafts[index].tokens[:count].tolist())
        else:
            drafts.append([0] * count)
    return drafts
