"""Continuous batching: first come, first served, and the youngest gives way when pages run out."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from lockstep.protocol.messages import EngineStats, Finish, Request, Update
from lockstep.protocol.step_plan import Admission, Drafting, Outcome, Run, StepPlan
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.cache.sizes import MAX_STEPS_IN_FLIGHT
from lockstep.scheduler.sequence import Sequence, SlotState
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


@dataclass(slots=True)
class _NextStep:
    """A step while it is being planned."""

    runs: list[Run]
    prefill_budget: int  # The prompt rows that it can still take.
    preempted: bool = False


class Scheduler:
    """`plan` may run a step ahead of `commit`: it then reserves pages for the case that every draft is accepted."""

    def __init__(self, ledger: Ledger, limits: Limits, policy: DepthPolicy | None = None) -> None:
        self.ledger = ledger
        self._limits = limits
        self._decode_rows = limits.decode_rows
        self._policy = policy
        self._sequences: dict[str, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._admissions: dict[int, Admission] = {}  # By slot, until a plan carries them.
        self._num_steps = 0
        self._num_preemptions = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._sequences

    def add(self, request: Request, seed: int) -> None:
        assert request.id not in self._sequences
        sequence = Sequence(request, seed)
        self._sequences[request.id] = sequence
        self._waiting.append(sequence)

    def end(self, request_id: str, finish: Finish) -> Update:
        """End a request early. Results in flight for it are dropped."""
        sequence = self._sequences.pop(request_id)
        if sequence.state is None:
            self._waiting.remove(sequence)
        else:
            self._vacate(sequence)
        return Update(
            id=request_id, cached_tokens=sequence.cached_tokens, num_retractions=sequence.num_retractions, finish=finish
        )

    def plan(self, caps: Mapping[str, int | None] = {}) -> StepPlan | None:
        """The next step, or None if nothing can run yet. `caps` bound some requests' depths; None sits one out."""
        drafting = self._choose_drafting()
        step = _NextStep([], self._limits.chunk_tokens)
        for sequence in self._running_then_admitted(step, caps):
            state = sequence.state
            assert state is not None
            max_depth = caps.get(sequence.request.id, self._limits.depth)
            if max_depth is None:
                continue
            if state.num_unplanned:
                self._plan_prefill(step, sequence, state)
            else:
                self._plan_decode(step, sequence, state, max_depth)
        if not step.runs:
            return None
        self._num_steps += 1
        admissions = list(self._admissions.values())
        self._admissions.clear()
        return StepPlan(step.runs, admissions, self.ledger.take_writes(), drafting)

    def commit(self, plan: StepPlan, outcomes: list[Outcome], measurement: Measurement | None = None) -> list[Update]:
        """Take the results of the oldest plan in flight."""
        updates = []
        decoded = []
        speculates = self._limits.depth > 0
        for run, outcome in zip(plan.runs, outcomes, strict=True):
            sequence = self._sequences.get(run.request_id)
            state = sequence.state if sequence else None
            if sequence is None or state is None or not state.receive(run):
                continue  # It ended, or was preempted, after this step was planned.

            in_prompt = state.length < len(sequence.request.input_ids)
            decodes = run.samples and not in_prompt
            update = sequence.commit(run, outcome, verified=decodes and speculates, looked_up=outcome.looked_up)
            if decodes and update.output:
                decoded.append((run, outcome))
            if update.output or update.prompt or update.finish:
                updates.append(update)

            if update.finish is None or update.finish.reason != "error":
                self.ledger.commit(state.page_table, sequence.tokens, state.length)
            if in_prompt and update.output:  # The prompt has just ended, and a later request may branch here.
                self.ledger.mark(state.page_table)
            if update.finish is not None:
                self._vacate(self._sequences.pop(update.id))
        if measurement and decoded:
            self._teach_policy(plan, decoded, measurement)
        return updates

    def stats(self) -> EngineStats:
        ledger = self.ledger
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._waiting),
            used_tokens=ledger.used_tokens,
            evictable_tokens=ledger.tree.num_idle * ledger.page_tokens,
            num_steps=self._num_steps,
            num_preemptions=self._num_preemptions,
        )

    # Runs

    def _plan_prefill(self, step: _NextStep, sequence: Sequence, state: SlotState) -> None:
        request = sequence.request
        num_rows = min(state.num_unplanned, step.prefill_budget)
        if request.chunk_tokens:
            num_rows = min(num_rows, request.chunk_tokens)
        if not num_rows:
            return
        start = state.max_length
        end = start + num_rows
        if not self.ledger.reserve(state.page_table, end) and not self._preempt_for(step, sequence, end):
            return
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
        )
        state.num_unplanned -= num_rows
        state.send(run)
        step.runs.append(run)
        step.prefill_budget -= num_rows

    def _plan_decode(self, step: _NextStep, sequence: Sequence, state: SlotState, max_depth: int) -> None:
        if state.samples_in_flight >= sequence.num_wanted:
            return  # What is in flight is sure to end it.
        end = state.max_length + self._decode_rows
        if not self.ledger.reserve(state.page_table, end) and not self._preempt_for(step, sequence, end):
            return
        request = sequence.request
        slot = state.page_table.slot
        if request.depth is not None:
            depth = min(request.depth, max_depth)
        elif self._policy is None or sequence.owes_draft:
            depth = min(self._limits.depth, max_depth)
        else:
            depth = min(self._policy.depths[slot], sequence.num_wanted - 1, max_depth)
        run = Run(
            request.id,
            slot,
            request.logprobs,
            1,
            depth,
            masked=sequence.is_masked_up_to(state.max_length + 1 + depth),
            wants_draft=sequence.owes_draft and depth > 0,
            greedy=request.sampling.temperature == 0,
        )
        state.send(run)
        step.runs.append(run)

    # Admission and preemption

    def _running_then_admitted(self, step: _NextStep, caps: Mapping[str, int | None]) -> Iterator[Sequence]:
        """The running sequences, oldest first, and then as many waiting ones as `step` has room for."""
        yield from self._running  # Preemption shortens the list meanwhile, but only from its end.
        while step.prefill_budget and not step.preempted and self._admit_next(caps):
            yield self._running[-1]

    def _admit_next(self, caps: Mapping[str, int | None]) -> bool:
        """Move the first waiting sequence into a slot, if there is one and the pages suffice."""
        sequence = next((waiting for waiting in self._waiting if caps.get(waiting.request.id, 0) is not None), None)
        if sequence is None or not self._free_slots:
            return False
        ledger = self.ledger
        request = sequence.request
        tokens = sequence.tokens
        # A resumed sequence's last token is left to a decoding step, so that even its drafts stay the same.
        prefill_end = max(len(request.input_ids), len(tokens) - 1)
        # The cache holds no logits, so a row that is scored or sampled from must run.
        max_cached = sequence.unscored.start if sequence.unscored else prefill_end - 1
        path = ledger.tree.match(tokens, max_cached)
        num_new_pages = ledger.pools[0].pages_for(len(tokens) + self._limits.overshoot_tokens) - len(path)
        # Leave each running sequence a page to grow into, or this one would be preempted at once.
        if num_new_pages + len(self._running) > ledger.num_available - ledger.tree.count_idle(path):
            return False

        slot = self._free_slots.pop()
        length = len(path) * ledger.page_tokens
        sequence.state = SlotState(ledger.open(slot, path), length, prefill_end - length)
        if not sequence.num_retractions:
            sequence.cached_tokens = length
        self._waiting.remove(sequence)
        self._running.append(sequence)
        self._admissions[slot] = Admission(
            slot, request.sampling, sequence.seed, list(tokens), len(request.input_ids), length
        )
        if self._policy:
            self._policy.admit(slot, sampled=request.sampling.temperature > 0)
        return True

    def _preempt_for(self, step: _NextStep, sequence: Sequence, end: int) -> bool:
        """Preempt the youngest until `sequence` has its pages up to `end`. False if it had to give way itself."""
        step.preempted = True
        while True:
            self._preempt_youngest()
            if sequence.state is None:
                return False
            if self.ledger.reserve(sequence.state.page_table, end):
                return True

    def _preempt_youngest(self) -> None:
        assert len(self._running) > 1, "the pools hold any one request"
        sequence = self._running[-1]
        self._vacate(sequence)
        self._waiting.appendleft(sequence)
        sequence.num_retractions += 1
        self._num_preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.state is not None
        self.ledger.close(sequence.state.page_table)
        self._free_slots.append(sequence.state.page_table.slot)
        self._running.remove(sequence)
        sequence.state = None

    # The depth policy

    def _choose_drafting(self) -> Drafting | None:
        """None leaves the step to the drafter alone, as a request with a depth of its own needs."""
        if self._policy is None:
            return None
        decoding_slots = []
        for sequence in self._running:
            state = sequence.state
            assert state is not None
            if state.num_unplanned:
                continue
            if sequence.request.depth is not None or sequence.owes_draft:
                return None
            decoding_slots.append(state.page_table.slot)
        if not decoding_slots:
            return None
        return self._policy.choose(decoding_slots)

    def _teach_policy(self, plan: StepPlan, decoded: list[tuple[Run, Outcome]], measurement: Measurement) -> None:
        if self._policy is None or plan.drafting is None:
            return
        if plan.admissions or len(decoded) < len(plan.runs):  # Its time is not that of a decoding step.
            measurement = replace(measurement, seconds=None)
        self._policy.learn(plan.drafting, decoded, measurement)
