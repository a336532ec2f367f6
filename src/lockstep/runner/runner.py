"""One step on the device: draft, run the target, verify, and let the drafter catch up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from lockstep.experts.store import DeviceExperts, ExpertStore
from lockstep.layers.step import Scratch, Step
from lockstep.models.base import Model
from lockstep.ops.interface import Ops
from lockstep.ops.transfer import Fence, download, upload
from lockstep.ops.types import Rows
from lockstep.parallel.layout import Layout
from lockstep.protocol.messages import LogprobQuery
from lockstep.protocol.step_plan import Drafting, Run, StepPlan
from lockstep.protocol.streams import Stream
from lockstep.runner.batch import Batch
from lockstep.runner.caches import Caches
from lockstep.runner.readback import Details, Extras, Readback
from lockstep.runner.replay import Phase, buckets
from lockstep.runner.shape import Shape
from lockstep.runner.slots import Slots
from lockstep.sampling.grammar import Masks, open_masks
from lockstep.sampling.logprobs import describe
from lockstep.speculation.drafters.base import Drafter, Drafts, Observation, Stage
from lockstep.speculation.policy import Cutter

DESCRIBED_ROWS = 64  # At a time: ranking takes several 64-bit copies of each row's logits.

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
        config, device, depth = model.config, ops.device, drafter.depth if drafter else 0
        self.ops, self._model, self._drafter, self._shape = ops, model, drafter, shape
        self.caches = caches
        self._layout = layout
        self._experts = experts or DeviceExperts()
        self._draft_caches = {stream: caches.streams[stream] for stream in draft_streams}
        self.scratch = Scratch(shape.max_rows, device)
        self._slots = Slots(shape.num_slots, shape.max_positions, config.vocab_size, device)
        self._table = self._slots.table
        self.batch = Batch(shape.num_slots, shape.max_rows, shape.max_picks, depth, device)
        self._hidden = torch.empty((shape.max_rows, config.hidden_size), dtype=ops.activation_dtype, device=device)
        self._logits = torch.empty((shape.logit_rows, config.vocab_size), device=device)
        self._normalizers = torch.empty(shape.logit_rows, device=device)
        carry_width = drafter.carry_width if drafter else 0
        self._drafts = Drafts(self._table, depth, carry_width, self._logits, self.batch.proposals)
        sees_proposals = device.type == "cpu" and not shape.asynchronous  # Before they are verified, with no wait.
        self._cutter = Cutter(self.batch.proposals_on_host()) if sees_proposals else None

        def phase(work: Callable[[int], None], capacity: int) -> Phase:
            self.phases.append(Phase(ops, work, capacity, shape.max_recorded_rows, padded=shape.asynchronous))
            return self.phases[-1]

        self.phases: list[Phase] = []
        self._forward = phase(self._run_target, shape.max_rows)
        self._verify = phase(self._run_verifier, shape.max_picks)
        self._observe = phase(self._run_observer, shape.max_rows) if drafter and drafter.observes else None

        def drafting_phase(stage: Stage) -> Phase:
            return phase(partial(self._run_stage, stage), shape.num_slots)

        self._begin_proposals = drafting_phase(lambda step, drafts: drafts.begin(step)) if drafter else None
        stages = drafter.stages() if drafter else []
        distinct = {stage: drafting_phase(stage) for stage in dict.fromkeys(stages)}
        self._stages = [distinct[stage] for stage in stages]
        self._look_up = drafting_phase(drafter.lookup) if drafter and drafter.lookup else None

    @property
    def buffer_bytes(self) -> int:
        """Of all that the steps so far have written their results to."""
        buffers = [*self.scratch.buffers.values(), self._hidden, self._logits, self._drafts.carried]
        return sum(buffer.nbytes for buffer in buffers)

    def run_largest_steps(self) -> Iterator[Phase]:
        """Run each phase once at its capacity, unrecorded, and yield it. After that no step needs a new buffer."""
        self._project(self._hidden[: self._shape.scored_rows])
        for phase in self.phases:
            phase.run_at_capacity()
            yield phase

    def warm_up(self) -> None:
        """Compile every kernel and record every graph, so that neither happens while serving."""
        masks = torch.from_numpy(open_masks(1, self._logits.shape[1])).to(self.ops.device)

        def run_every_size() -> None:
            for phase in self.phases:
                phase.warm_up()
            self._verify(0)
            self._run_verifier(1, masks)

        self.batch.load([])
        with self.through(self.ops):
            self.ops.compile(run_every_size)
        run_every_size()
        for size in buckets(self._shape.scored_rows):
            self._score_rows(self.batch.runs.row_starts[:1].repeat(size), LogprobQuery(num_top=1, token_ids=(0,)))
        Fence(self.ops.device).wait()

    def launch(self, plan: StepPlan, masks_for: MaskSource) -> Readback:
        runs, batch, extras = plan.runs, self.batch, Extras()
        num_recorded = self._num_recorded()
        self._experts.between_steps()
        self._slots.admit(plan.admissions)
        self.caches.write_tables(plan.table_writes)
        batch.load(runs)
        num_drafts = self._propose(plan, extras)
        self._fetch_drafts([index for index, run in enumerate(runs) if run.wants_draft or run.masked], runs, extras)
        drafted = (download(self._drafts.counts), Fence(self.ops.device)) if any(run.masked for run in runs) else None

        num_rows = sum(run.num_known for run in runs) + num_drafts
        self._forward(num_rows)
        self._score_prompts(runs, extras)
        if drafted:  # The masks are worked out while the target runs.
            drafted[1].wait()
            masks = masks_for(runs, _drafts_of(runs, drafted[0].tolist(), extras))
            self._run_verifier(len(masks), torch.from_numpy(masks).to(self.ops.device))
        else:
            self._verify(sum(run.samples for run in runs) + num_drafts)
        self._describe_picks(runs, extras)
        results = batch.download()
        if self._observe and plan.observed:
            self._observe(num_rows)
        extras.recorded = num_recorded < self._num_recorded()
        return Readback(plan, results, extras, Fence(self.ops.device))

    @contextmanager
    def through(self, ops: Ops) -> Iterator[None]:
        """Run steps op by op, with no recordings, through `ops`: the runner's own, or a wrapper that watches them."""
        own, self.ops = self.ops, ops
        for phase in self.phases:
            phase.replaying = False
        try:
            yield
        finally:
            self.ops = own
            for phase in self.phases:
                phase.replaying = True

    # The recorded phases

    def _num_recorded(self) -> int:
        return sum(phase.num_recorded for phase in self.phases)

    def _step(self, rows: Rows, *, drafting: bool = False) -> Step:
        caches = self._draft_caches if drafting else self.caches.streams
        return Step(self.ops, rows, caches, self.scratch, self._layout, self._experts)

    def _run_stage(self, stage: Stage, num_slots: int) -> None:
        stage(self._step(self.batch.cursors.head(num_slots), drafting=True), self._drafts)

    def _run_target(self, num_rows: int) -> None:
        rows = self.batch.rows.head(num_rows)
        self.ops.lay_out(self.batch.runs, self._table, self._drafts.counts, rows)
        self._model.forward(self._step(rows), self._hidden[:num_rows])

    def _run_verifier(self, num_picks: int, masks: Tensor | None = None) -> None:
        ops, batch = self.ops, self.batch
        if num_picks:
            step, drawn = self._step(batch.picks.head(num_picks)), batch.drawn[:num_picks]
            picked = step.buffer("picked", self._hidden.shape[1])
            ops.pick(batch.runs, batch.rows.head(len(self._hidden)), self._hidden, step.rows, picked)
            logits = self._model.logits(step, picked, self._logits[:num_picks])
            ops.sample(logits, self._table, step.rows, drawn, masks)
            ops.score(logits, drawn, batch.logprobs[:num_picks], self._normalizers[:num_picks])
        ops.accept(batch.runs, self._table, batch.drawn)

    def _run_observer(self, num_rows: int) -> None:
        assert self._drafter is not None
        runs = self.batch.runs
        seen = Observation(self._hidden[:num_rows], runs.slots[:num_rows], runs.last_rows[:num_rows])
        self._drafter.observe(self._step(self.batch.rows.head(num_rows), drafting=True), self._drafts, seen)

    def _propose(self, plan: StepPlan, extras: Extras) -> int:
        """Returns the number of drafts to verify, or its upper bound where the host does not see them."""
        runs = [run for run in plan.runs if run.depth]
        if not runs:
            return 0
        assert self._begin_proposals is not None
        drafting = plan.drafting or Drafting(max(run.depth for run in runs), looks_up=not self._stages)

        def mark_time() -> None:
            if drafting.timed:
                extras.drafting_fences.append(Fence(self.ops.device))

        mark_time()
        self._begin_proposals(len(runs))
        for stage in self._stages[: drafting.num_stages]:
            stage(len(runs))
        mark_time()
        if drafting.looks_up and self._look_up:
            self._look_up(len(runs))
            extras.mixed = bool(self._stages)
        num_drafts = self._cutter.apply(runs, drafting.cut) if self._cutter else sum(run.depth for run in runs)
        mark_time()
        extras.proposed = True
        return num_drafts

    # What only some requests need

    def _fetch_drafts(self, indices: list[int], runs: Sequence[Run], extras: Extras) -> None:
        if not indices:
            return
        table, drafts = self._table, self._drafts
        slots = upload([runs[index].slot for index in indices], torch.int64, self.ops.device)
        positions = table.lengths[slots, None] + 1 + torch.arange(drafts.logprobs.shape[1], device=slots.device)
        parts = table.tokens[slots[:, None], positions], drafts.logprobs[slots], drafts.confidences[slots]
        extras.drafts.update(zip(indices, zip(*map(download, parts), strict=True), strict=True))

    def _score_prompts(self, runs: Sequence[Run], extras: Extras) -> None:
        stride = self._shape.scored_rows
        for index, run in enumerate(runs):
            for start in range(run.scored.start, run.scored.stop, stride):
                offsets = torch.arange(start, min(start + stride, run.scored.stop), device=self.ops.device)
                scored = self._score_rows(self.batch.runs.row_starts[index] + offsets, run.logprobs)
                extras.prompts.setdefault(index, []).append(scored)

    def _score_rows(self, where: Tensor, query: LogprobQuery) -> tuple[Tensor, Tensor, Details | None]:
        """Score the token that follows each of the rows `where`."""
        rows, size = self.batch.rows, len(where)
        tokens = self._table.tokens[rows.slots[where], rows.positions[where] + 1]
        logits = self._project(self._hidden[where])
        logprobs = torch.empty(size, device=logits.device)
        self.ops.score(logits, tokens, logprobs, self._normalizers[:size])
        details = self._describe(torch.arange(size, device=logits.device), query) if query.is_detailed else None
        return download(tokens), download(logprobs), details

    def _project(self, hidden: Tensor) -> Tensor:
        """The logits of some of the step's final states."""
        num_rows = len(hidden)
        return self._model.logits(self._step(self.batch.rows.head(num_rows)), hidden, self._logits[:num_rows])

    def _describe_picks(self, runs: Sequence[Run], extras: Extras) -> None:
        alike: dict[LogprobQuery, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            if run.samples and run.logprobs.is_detailed:
                alike[run.logprobs].append(index)
        for query, indices in alike.items():
            size, device = 1 + max(runs[index].depth for index in indices), self.ops.device
            starts = self.batch.runs.pick_starts[upload(indices, torch.int64, device), None]
            where = starts + torch.arange(size, device=device)
            tokens, logprobs = self._describe(where.flatten().clamp_(max=len(self._logits) - 1), query)
            extras.details.update(zip(indices, zip(tokens.split(size), logprobs.split(size), strict=True), strict=True))

    def _describe(self, where: Tensor, query: LogprobQuery) -> Details:
        asked = upload(query.token_ids, torch.int64, self.ops.device)
        parts = [
            describe(self._logits[some], self._normalizers[some], query.num_top, asked)
            for some in where.split(DESCRIBED_ROWS)
        ]
        tokens, logprobs = (download(torch.cat(column)) for column in zip(*parts, strict=True))
        return tokens, logprobs


def _drafts_of(runs: Sequence[Run], counts: list[int], extras: Extras) -> list[list[int]]:
    return [
        (extras.drafts[index][0].tolist() if run.masked else [0] * run.depth)[: min(run.depth, counts[run.slot])]
        for index, run in enumerate(runs)
    ]
