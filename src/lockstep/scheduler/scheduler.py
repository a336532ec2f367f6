"""Continuous batching: planning each step's runs, and committing their results. See docs/scheduling.md."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from lockstep.protocol.messages import EngineStats, Finish, Request, Update
from lockstep.protocol.step_plan import Admission, Drafting, Outcome, Run, StepPlan
from lockstep.scheduler.admission import Admitter
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.cache.sizes import MAX_STEPS_IN_FLIGHT
from lockstep.scheduler.prefill import PrefillShares, StepBound
from lockstep.scheduler.priority import Priorities
from lockstep.scheduler.queue import WaitingQueue
from lockstep.scheduler.running import Running
from lockstep.scheduler.sequence import Group, Sequence, SlotState
from lockstep.speculation.policy import DepthPolicy, Measurement


@dataclass(frozen=True)
class Limits:
    num_slots: int
    chunk_tokens: int  # Prompt rows in one step, beside the decoding rows.
    depth: int = 0
    draft_rows: int = 0  # Positions, from a sequence's length on, that the drafter writes while it proposes.

    @property
    def decode_rows(self) -> int:
        """The most rows that a decoding sequence has in any pass."""
        return max(self.depth + 1, self.draft_rows)

    @property
    def overshoot_tokens(self) -> int:
        """How far past a request's last token its rows may reach. Pools and tables are this much larger."""
        return MAX_STEPS_IN_FLIGHT * self.decode_rows


class Selection(NamedTuple):
    """The sequences of the next step, whose pages are reserved."""

    decoding: dict[Sequence, SlotState]
    shares: dict[Sequence, int]  # The prompt rows of the others.
    admissions: list[Admission]


class Scheduler:
    """`plan` may run a step ahead of `commit`: it then reserves pages for the case that every draft is accepted."""

    def __init__(
        self,
        ledger: Ledger,
        limits: Limits,
        policy: DepthPolicy | None = None,
        priorities: Priorities | None = None,
        bound: StepBound | None = None,
        dp_rank: int = 0,
    ) -> None:
        self.ledger = ledger
        self._limits = limits
        self._decode_rows = limits.decode_rows
        self._policy = policy
        self._first_policy_slot = dp_rank * limits.num_slots  # DP ranks share one policy.
        self._priorities = priorities or Priorities()
        self._sequences: dict[str, Sequence] = {}
        self._groups: dict[tuple[Hashable, int], Group] = {}
        self._arrivals = itertools.count()
        self._queue = WaitingQueue()
        self._running = Running(ledger, self._queue, limits.num_slots)
        self._admitter = Admitter(
            ledger,
            self._queue,
            self._running,
            chunk_tokens=limits.chunk_tokens,
            overshoot_tokens=limits.overshoot_tokens,
            preemption_threshold=self._priorities.preemption_threshold,
        )
        self._shares = PrefillShares(limits.chunk_tokens, bound or StepBound())
        self._num_steps = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._sequences

    def add(self, request: Request, seed: int, group_key: Hashable | None = None) -> None:
        """Sequences with the same `group_key` belong to one client request."""
        assert request.id not in self._sequences
        arrival = next(self._arrivals)
        key = object() if group_key is None else group_key
        priority = self._priorities.resolve(request.priority)
        if (key, priority) not in self._groups:
            self._groups[key, priority] = Group(key=key, priority=priority, arrival=arrival)
        group = self._groups[key, priority]
        group.num_sequences += 1
        sequence = Sequence(request, seed, group, arrival)
        self._sequences[request.id] = sequence
        self._queue.add(sequence)

    def end(self, request_id: str, finish: Finish) -> Update:
        """End a request early. Results in flight for it are dropped."""
        return self._remove(request_id).last_update(finish)

    @property
    def request_ids(self) -> list[str]:
        return list(self._sequences)

    @property
    def running_ids(self) -> list[str]:
        """Of the requests that hold pages."""
        return [sequence.request.id for sequence in self._running.states]

    def retract_all(self) -> None:
        """Put every running sequence back into the queue."""
        for sequence in reversed(list(self._running.states)):
            self._running.preempt(sequence)

    def plan(self, caps: Mapping[str, int | None] = {}) -> StepPlan | None:
        """The next step, or None if nothing can run yet. `caps` bound some requests' depths; None sits one out."""
        selection = self.select(caps)
        if selection is None:
            return None
        slots = self.policy_slots(selection)
        drafting = self._policy.choose(slots) if self._policy and slots else None
        return self.plan_runs(selection, drafting, caps)

    def select(self, caps: Mapping[str, int | None]) -> Selection | None:
        """The first half of `plan`."""
        held = {request_id for request_id, cap in caps.items() if cap is None}
        self._admitter.admit(held)
        decoding, prompts = self._ready_sequences(held)
        shares = self._shares.share(prompts, decoding, self._admitter.num_deferred) if prompts else {}

        # Reserving may preempt any sequence, so the runs are made only afterwards.
        for sequence, state in decoding.items():
            self._running.reserve(sequence, state.max_length + self._decode_rows)
        for sequence, num_rows in shares.items():
            self._running.reserve(sequence, prompts[sequence].max_length + num_rows)
        decoding = {sequence: state for sequence, state in decoding.items() if sequence.state}
        shares = {sequence: num_rows for sequence, num_rows in shares.items() if sequence.state}
        if not decoding and not shares:
            return None

        admissions = self._running.take_admissions()
        if self._policy:
            for admission in admissions:
                is_sampled = admission.sampling.temperature > 0
                self._policy.admit(self._first_policy_slot + admission.slot, sampled=is_sampled)
        return Selection(decoding, shares, admissions)

    def policy_slots(self, selection: Selection) -> list[int] | None:
        """The slots that the policy is to choose depths for. None leaves the step to the drafter alone."""
        if self._policy is None:
            return None
        if any(sequence.request.depth is not None or sequence.owes_draft for sequence in selection.decoding):
            return None
        return [self._first_policy_slot + state.page_table.slot for state in selection.decoding.values()]

    def plan_runs(self, selection: Selection, drafting: Drafting | None, caps: Mapping[str, int | None]) -> StepPlan:
        """The second half of `plan`, once the policy has chosen."""
        runs = [self._decode_run(sequence, state, caps) for sequence, state in selection.decoding.items()]
        prefill_runs = [self._prefill_run(sequence, num_rows) for sequence, num_rows in selection.shares.items()]
        runs += sorted(prefill_runs, key=lambda run: run.early_only)
        self._num_steps += 1
        return StepPlan(runs, selection.admissions, self.ledger.take_writes(), drafting)

    def commit(self, plan: StepPlan, outcomes: list[Outcome], measurement: Measurement | None = None) -> list[Update]:
        """Take the results of the oldest plan in flight."""
        updates, decoded = self.commit_runs(plan, outcomes)
        if self._policy and measurement:
            teach_policy(self._policy, plan, decoded, measurement)
        return updates

    def commit_runs(self, plan: StepPlan, outcomes: list[Outcome]) -> tuple[list[Update], list[tuple[Run, Outcome]]]:
        """As `commit`, but it leaves the runs that decoded for the caller to show to the policy."""
        updates = []
        decoded = []
        speculates = self._limits.depth > 0
        for run, outcome in zip(plan.runs, outcomes, strict=True):
            sequence = self._sequences.get(run.request_id)
            state = sequence.state if sequence else None
            if sequence is None or state is None or not state.receive(run):
                continue  # It ended, or was preempted, after this step was planned.

            decodes = run.samples and state.length >= len(sequence.request.input_ids)
            update = sequence.commit(run, outcome, verified=decodes and speculates, looked_up=outcome.looked_up)
            if decodes and update.output:
                decoded.append((run, outcome))
            if update.output or update.prompt or update.routed_experts or update.finish:
                updates.append(update)

            if update.finish is None or update.finish.reason != "error":
                self.ledger.commit(state.page_table, sequence.tokens, state.length)
            if update.finish is not None:
                self._remove(update.id)
        return updates, decoded

    def stats(self) -> EngineStats:
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._sequences) - len(self._running),
            used_tokens=self.ledger.used_tokens,
            evictable_tokens=self.ledger.evictable_tokens,
            num_steps=self._num_steps,
            num_preemptions=self._running.num_preemptions,
            tiers=self.ledger.tier_stats(),
        )

    def _remove(self, request_id: str) -> Sequence:
        sequence = self._sequences.pop(request_id)
        if sequence.state is None:
            self._admitter.withdraw(sequence)
        else:
            self._running.vacate(sequence)
        group = sequence.group
        group.num_sequences -= 1
        if not group.num_sequences:
            del self._groups[group.key, group.priority]
        return sequence

    # Runs

    def _ready_sequences(self, held: set[str]) -> tuple[dict[Sequence, SlotState], dict[Sequence, SlotState]]:
        """Those that can decode in the next step, and those that have prompt rows for it."""
        decoding = {}
        prompts = {}
        for sequence, state in self._running.states.items():
            if sequence.request.id in held:
                continue
            if state.num_unplanned:
                if self.ledger.is_ready(state.page_table):
                    prompts[sequence] = state
            elif state.samples_in_flight < sequence.num_wanted:  # Or what is in flight is sure to end it.
                decoding[sequence] = state
        return decoding, prompts

    def _prefill_run(self, sequence: Sequence, num_rows: int) -> Run:
        request = sequence.request
        state = self._running.states[sequence]
        start = state.max_length
        end = start + num_rows
        samples = end == len(sequence.tokens) and sequence.num_wanted > 0
        unscored = sequence.unscored
        run = Run(
            request.id,
            state.page_table.slot,
            request.logprobs,
            num_known=num_rows,
            samples=samples,
            masked=samples and sequence.is_masked_up_to(end),
            scored_span=(max(unscored.start - start, 0), min(unscored.stop - start, num_rows)),
            early_only=start < state.page_table.late_from,
            routed_span=sequence.routed.span(start if state.in_flight else 0, end),  # The first brings the cached ones.
        )
        state.num_unplanned -= num_rows
        state.served_at = self._admitter.now
        state.send(run)
        return run

    def _decode_run(self, sequence: Sequence, state: SlotState, caps: Mapping[str, int | None]) -> Run:
        request = sequence.request
        slot = state.page_table.slot
        if request.depth is not None:
            depth = request.depth
        elif self._policy is None or sequence.owes_draft:
            depth = self._limits.depth
        else:
            depth = min(self._policy.depths[self._first_policy_slot + slot], sequence.num_wanted - 1)
        cap = caps.get(request.id)
        if cap is not None:
            depth = min(depth, cap)
        run = Run(
            request.id,
            slot,
            request.logprobs,
            1,
            depth,
            masked=sequence.is_masked_up_to(state.max_length + 1 + depth),
            wants_draft=sequence.owes_draft and depth > 0,
            greedy=request.sampling.temperature == 0,
            routed_span=sequence.routed.span(state.prefill.stop - 1, state.max_length + 1 + depth),
        )
        state.send(run)
        return run


def teach_policy(
    policy: DepthPolicy, plan: StepPlan, decoded: list[tuple[Run, Outcome]], measurement: Measurement
) -> None:
    if plan.drafting is None or not decoded:
        return
    if plan.admissions or len(decoded) < len(plan.runs):  # Its time is not that of a decoding step.
        measurement = replace(measurement, seconds=None)
    policy.learn(plan.drafting, decoded, measurement)
