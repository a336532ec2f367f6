"""Continuous batching: first come, first served, and the youngest gives way when pages run out."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from lockstep.protocol.messages import EngineStats, Finish, Request, Update
from lockstep.protocol.step_plan import Admission, Drafting, Measurement, Outcome, Run, StepPlan
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.sequence import Residence, Sequence
from lockstep.speculation.policy.depth import DepthPolicy

MAX_IN_FLIGHT = 2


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
        return MAX_IN_FLIGHT * self.decode_rows


class Scheduler:
    """`plan` may run a step ahead of `commit`: it then reserves pages for the case that every draft is accepted."""

    def __init__(self, ledger: Ledger, limits: Limits, policy: DepthPolicy | None = None) -> None:
        self._policy = policy
        self.ledger = ledger
        self._limits = limits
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
        self._sequences[request.id] = sequence = Sequence(request, seed)
        self._waiting.append(sequence)

    def end(self, request_id: str, finish: Finish) -> Update:
        """End a request early. Results in flight for it are dropped."""
        sequence = self._sequences.pop(request_id)
        if sequence.residence is None:
            self._waiting.remove(sequence)
        else:
            self._vacate(sequence)
        return Update(
            id=request_id, cached_tokens=sequence.cached_tokens, num_retractions=sequence.num_retractions, finish=finish
        )

    def plan(self, caps: Mapping[str, int | None] = {}) -> StepPlan | None:
        """The next step, or None if nothing can run yet. `caps` bound some requests' depths; None sits one out."""
        drafting, observed = self._choose(), False
        runs: list[Run] = []
        budget, preemptions_before, index = self._limits.chunk_tokens, self._num_preemptions, 0
        decode_rows = self._limits.decode_rows
        while True:
            if index == len(self._running):
                admission = self._admit() if budget and self._num_preemptions == preemptions_before else None
                if admission is None:
                    break
                self._admissions[admission.slot] = admission
            sequence = self._running[index]
            stay = sequence.residence
            assert stay is not None
            run, cap = None, caps.get(sequence.request.id, self._limits.depth)
            if cap is not None and stay.num_unplanned:
                run = self._prefill(sequence, stay, min(budget, sequence.request.chunk_tokens or budget))
            elif cap is not None:
                run = self._decode(sequence, stay, cap)
            if run is not None:
                reach = run.num_known if stay.num_unplanned else decode_rows
                if not self.ledger.reserve(stay.holding, stay.max_length + reach):
                    self._preempt(self._running[-1])
                    continue
                observed = observed or stay.num_unplanned > 0 or sequence.request.depth != 0
                if stay.num_unplanned:
                    stay.num_unplanned -= run.num_known
                    budget -= run.num_known
                stay.send(run)
                runs.append(run)
            index += 1
        if not runs:
            return None
        self._num_steps += 1
        admissions, self._admissions = list(self._admissions.values()), {}
        return StepPlan(runs, admissions, self.ledger.take_writes(), drafting, observed)

    def commit(self, plan: StepPlan, outcomes: list[Outcome], seen: Measurement | None = None) -> list[Update]:
        """Take the results of the oldest plan in flight."""
        updates, decoded = [], []
        noted = bool(seen and self._policy and self._policy.wants_notes)
        mixed = plan.drafting and plan.drafting.looks_up and self._limits.draft_rows
        confidences = seen.proposals[0][:, 0].tolist() if mixed and seen and seen.proposals else None
        for run, outcome in zip(plan.runs, outcomes, strict=True):
            sequence = self._sequences.get(run.request_id)
            stay = sequence.residence if sequence else None
            if sequence is None or stay is None or not stay.receive(run):
                continue  # It ended, or was preempted, after this step was planned.
            in_prompt = stay.length < len(sequence.request.input_ids)
            decodes = run.samples and not in_prompt
            if noted and decodes:
                decoded.append((run.slot, run.depth, outcome.num_drafts, len(outcome.output) - 1))
            looked_up = confidences is not None and confidences[run.slot] < 0
            update = sequence.commit(run, outcome, verified=decodes and self._limits.depth > 0, looked_up=looked_up)
            if update.finish is None or update.finish.reason != "error":
                self.ledger.commit(stay.holding, sequence.tokens, stay.length)
            if in_prompt and update.output:
                self.ledger.mark(stay.holding)
            if update.finish is not None:
                self._vacate(self._sequences.pop(update.id))
            if update.output or update.prompt or update.finish:
                updates.append(update)
        if self._policy and plan.drafting and seen and decoded:
            only_decodes = len(decoded) == len(plan.runs) and not plan.admissions
            self._policy.learn(plan.drafting, decoded, seen if only_decodes else replace(seen, seconds=None))
        return updates

    def stats(self) -> EngineStats:
        ledger = self.ledger
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._waiting),
            used_tokens=(ledger.pages[0].num_pages - ledger.num_available) * ledger.page_tokens,
            evictable_tokens=ledger.tree.num_idle * ledger.page_tokens,
            num_steps=self._num_steps,
            num_preemptions=self._num_preemptions,
        )

    def _prefill(self, sequence: Sequence, stay: Residence, budget: int) -> Run | None:
        num_rows, start = min(stay.num_unplanned, budget), stay.max_length
        if not num_rows:
            return None
        request, unscored = sequence.request, sequence.unscored
        samples = start + num_rows == len(sequence.tokens) and sequence.num_wanted > 0
        return Run(
            request.id,
            stay.holding.slot,
            request.logprobs,
            num_rows,
            samples=samples,
            masked=samples and request.sampling.grammar is not None,
            scored_span=(max(unscored.start - start, 0), min(unscored.stop - start, num_rows)),
        )

    def _choose(self) -> Drafting | None:
        """None leaves the step to the drafter alone, as a request with a depth of its own needs."""
        if self._policy is None:
            return None
        slots = []
        for sequence in self._running:
            if (stay := sequence.residence) and not stay.num_unplanned:
                if sequence.request.depth is not None or sequence.owes_draft:
                    return None
                slots.append(stay.holding.slot)
        prefills = len(slots) < len(self._running) or bool(self._waiting and self._free_slots)
        return self._policy.choose(slots, beside_prefill=prefills) if slots else None

    def _decode(self, sequence: Sequence, stay: Residence, cap: int) -> Run | None:
        if stay.samples_in_flight >= sequence.num_wanted:
            return None  # What is in flight is sure to end it.
        request = sequence.request
        if self._policy and request.depth is None and not sequence.owes_draft:
            depth = min(self._policy.depths[stay.holding.slot], sequence.num_wanted - 1, cap)
        else:
            depth = min(self._limits.depth if request.depth is None else request.depth, cap)
        return Run(
            request.id,
            stay.holding.slot,
            request.logprobs,
            1,
            depth,
            masked=request.sampling.grammar is not None,
            wants_draft=sequence.owes_draft and depth > 0,
            cut_by=int(request.sampling.temperature > 0),
        )

    def _admit(self) -> Admission | None:
        if not self._waiting or not self._free_slots:
            return None
        sequence, ledger = self._waiting[0], self.ledger
        tokens = sequence.tokens
        # A resumed sequence's last token is left to a decoding step, so that even its drafts stay the same.
        end = max(len(sequence.request.input_ids), len(tokens) - 1)
        path = ledger.tree.match(tokens, sequence.unscored.start if sequence.unscored else end - 1)
        # Leave each running sequence a page to grow into, or this one would be preempted at once.
        needed = ledger.pools[0].pages_for(len(tokens) + self._limits.overshoot_tokens) - len(path) + len(self._running)
        if needed > ledger.num_available - ledger.tree.count_idle(path):
            return None
        length, slot = len(path) * ledger.page_tokens, self._free_slots.pop()
        sequence.residence = Residence(ledger.open(slot, path), length, end - length)
        if not sequence.num_retractions:
            sequence.cached_tokens = length
        self._running.append(self._waiting.popleft())
        if self._policy:
            self._policy.admit(slot, sampled=sequence.request.sampling.temperature > 0)
        return Admission(
            slot, sequence.request.sampling, sequence.seed, list(tokens), len(sequence.request.input_ids), length
        )

    def _preempt(self, sequence: Sequence) -> None:
        assert len(self._running) > 1, "the pools hold any one request"
        self._vacate(sequence)
        self._waiting.appendleft(sequence)
        sequence.num_retractions += 1
        self._num_preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.residence is not None
        self.ledger.close(sequence.residence.holding)
        self._free_slots.append(sequence.residence.holding.slot)
        self._running.remove(sequence)
        sequence.residence = None
