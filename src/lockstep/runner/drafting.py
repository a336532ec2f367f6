"""Running a drafter: its proposals before the target's pass, and its catching up afterwards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lockstep.layers.sampler import Sampler
from lockstep.layers.step import Step, Tap
from lockstep.ops.transfer import Fence, download, upload
from lockstep.ops.types import Paged, Rows, SlotTable
from lockstep.protocol.step_plan import Drafting, Run, StepPlan
from lockstep.protocol.streams import Stream
from lockstep.runner.batch import Batch, allocate_rows
from lockstep.runner.readback import DraftDownload, Extras, FetchedDrafts, MaskedDrafts
from lockstep.runner.replay import Phase
from lockstep.runner.shape import Shape
from lockstep.speculation.drafters.base import Drafter, Drafts, Observation, Stage
from lockstep.speculation.policy import Cutter


class DraftRunner:
    """The drafter gets caches and scratch of its own, and of the target's memory only what it has finished with."""

    def __init__(
        self,
        drafter: Drafter,
        caches: Mapping[Stream, Paged],
        *,
        table: SlotTable,
        batch: Batch,
        shape: Shape,
        hidden: Tensor,
        logits: Tensor,
        sampler: Sampler,
        target_step: Callable[[Rows], Step],
        add_phase: Callable[[Callable[[int], None], int], Phase],
    ) -> None:
        """`hidden` and `logits` are the target's buffers. `add_phase` takes some work and the most rows that it has."""
        self.observes = True  # While false, the drafter falls behind on every row, and costs nothing.
        self._drafter = drafter
        self._caches = caches
        self._table = table
        self._batch = batch
        self._hidden = hidden
        self._target_step = target_step
        self._device = hidden.device
        self._cursors = allocate_rows(shape.num_slots, self._device)  # The drafter's copy.
        self._drafts = Drafts(
            table,
            batch.proposals,
            cursors=batch.cursors,
            run_slots=batch.runs.slots,
            last_rows=batch.runs.last_rows,
            carry_width=drafter.carry_width,
            logits=logits,
            sampler=sampler,
        )
        self._taps = {
            tap: hidden.new_empty((shape.max_rows, *tap.shape), dtype=tap.dtype or hidden.dtype) for tap in drafter.taps
        }
        target_scratch = target_step(batch.rows).scratch
        self._observing_scratch = target_scratch.for_another_owner(shape.max_rows)
        self._proposing_scratch = target_scratch.for_another_owner(shape.max_picks)

        # Only there does the host see proposals before they are verified, with no wait.
        sees_proposals = self._device.type == "cpu" and not shape.asynchronous
        self._cutter = Cutter(batch.proposals_on_host()) if sees_proposals else None

        self._observe = add_phase(self._run_observer, shape.max_rows) if drafter.observes else None
        # Only lookup makes proposals with no stage before it.
        self._begin = add_phase(self._run_begin, shape.num_slots) if drafter.lookup else self._run_begin

        def add_stages(drafts: Drafts) -> list[Phase]:
            """The first also begins the proposals, which saves the gap between two recordings."""
            keys = [(stage, index == 0) for index, stage in enumerate(drafter.stages())]
            work = {key: partial(self._run_stage, drafts, *key) for key in keys}
            phases = {key: add_phase(run, shape.num_slots) for key, run in work.items()}
            return [phases[key] for key in keys]

        self._stages = add_stages(self._drafts)
        self._truncating_stages = add_stages(self._drafts.truncating()) if sampler.is_sliced else self._stages
        self._look_up = add_phase(self._run_lookup, shape.num_slots) if drafter.lookup else None

    @property
    def buffer_bytes(self) -> int:
        return self._drafts.carried.nbytes + sum(buffer.nbytes for buffer in self._taps.values())

    def taps(self, num_rows: int) -> dict[Tap, Tensor]:
        """The buffers that the target's pass is to fill for the drafter."""
        return {tap: buffer[:num_rows] for tap, buffer in self._taps.items()}

    def propose(self, plan: StepPlan, extras: Extras, *, truncates: bool) -> int:
        """Returns the number of drafts to verify, or its upper bound where the host does not see them."""
        runs = [run for run in plan.runs if run.depth]
        num_drafting = plan.joint.num_drafting if plan.joint else len(runs)
        if not num_drafting:
            return 0
        drafting = plan.drafting
        if drafting is None:
            depth = plan.joint.depth if plan.joint else max(run.depth for run in runs)
            drafting = Drafting(depth, looks_up=not self._stages)

        def mark_time() -> None:
            if drafting.timed:
                extras.drafting_fences.append(Fence(self._device))

        mark_time()
        stages = self._truncating_stages if truncates else self._stages
        stages = stages[: drafting.num_stages]
        if not stages:
            self._begin(num_drafting)
        for stage in stages:
            stage(num_drafting)
        mark_time()
        if drafting.looks_up and self._look_up:
            self._look_up(num_drafting)
            extras.mixed = bool(self._stages)
        num_drafts = self._cutter.apply(runs, drafting.cut) if self._cutter else sum(run.depth for run in runs)
        mark_time()
        extras.proposed = True
        return num_drafts

    def fetch_shown_drafts(self, runs: Sequence[Run], extras: Extras) -> None:
        """Start to download the proposals that replies show."""
        indices = [index for index, run in enumerate(runs) if run.wants_draft]
        if not indices:
            return
        proposals = self._batch.proposals
        slots = upload([runs[index].slot for index in indices], torch.int64, self._device)
        tokens = self._download_tokens(slots)
        logprobs = download(proposals.logprobs[slots])
        confidences = download(proposals.confidences[slots])
        for place, index in enumerate(indices):
            extras.drafts[index] = FetchedDrafts(tokens[place], logprobs[place], confidences[place])

    def fetch_masked_drafts(self, runs: Sequence[Run]) -> MaskedDrafts:
        """Start to download what the masks of a step depend on."""
        slots = [run.slot for run in runs if run.masked]
        if not slots or not any(run.depth for run in runs):
            return MaskedDrafts(runs)
        tokens = self._download_tokens(upload(slots, torch.int64, self._device))
        counts = download(self._batch.proposals.counts)
        return MaskedDrafts(runs, DraftDownload(counts, tokens, Fence(self._device)))

    def observe(self, num_rows: int) -> None:
        if self._observe and self.observes:
            self._observe(num_rows)

    def _download_tokens(self, slots: Tensor) -> Tensor:
        """Each slot's proposal, to the full depth whatever its length."""
        offsets = torch.arange(self._batch.proposals.depth, device=self._device)
        positions = self._table.lengths[slots, None] + 1 + offsets
        return download(self._table.tokens[slots[:, None], positions])

    # The recorded phases

    def _proposing_step(self, num_slots: int) -> Step:
        step = self._target_step(self._cursors.head(num_slots))
        return replace(step, caches=self._caches, scratch=self._proposing_scratch)

    def _run_begin(self, num_slots: int) -> None:
        self._drafts.begin(self._proposing_step(num_slots))

    def _run_stage(self, drafts: Drafts, stage: Stage, begins: bool, num_slots: int) -> None:
        if begins:
            self._run_begin(num_slots)
        stage(self._proposing_step(num_slots), drafts)

    def _run_lookup(self, num_slots: int) -> None:
        assert self._drafter.lookup is not None
        self._drafts.look_up(self._proposing_step(num_slots), self._drafter.lookup)

    def _run_observer(self, num_rows: int) -> None:
        step = self._target_step(self._batch.rows.head(num_rows))
        step = replace(step, caches=self._caches, scratch=self._observing_scratch)
        next_tokens = step.buffer("observation.next_tokens", dtype=torch.int32)
        step.ops.next_tokens(self._table, step.rows, next_tokens)
        seen = Observation(self._hidden[:num_rows], self.taps(num_rows), next_tokens)
        self._drafter.observe(step, self._drafts, seen)
