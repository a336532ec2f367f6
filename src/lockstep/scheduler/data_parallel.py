"""DP attention's schedulers, one for each DP rank, behind the face of one. They all run on rank 0."""

from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import astuple, replace

from lockstep.protocol.messages import EngineStats, Finish, Request, TierStats, Update
from lockstep.protocol.step_plan import Drafting, JointStep, Outcome, StepPlan
from lockstep.scheduler.cache.ledger import Ledger
from lockstep.scheduler.router import Router
from lockstep.scheduler.scheduler import Scheduler, Selection, teach_policy
from lockstep.speculation.policy import DepthPolicy, Measurement


class Ledgers:
    """What the step loop asks of a `Ledger`, asked of several."""

    def __init__(self, ledgers: Sequence[Ledger]) -> None:
        self._ledgers = ledgers

    @property
    def is_copying(self) -> bool:
        return any(ledger.is_copying for ledger in self._ledgers)

    def advance(self, *, is_idle: bool) -> None:
        for ledger in self._ledgers:
            ledger.advance(is_idle=is_idle)

    def flush(self, namespace: str | None = None) -> None:
        for ledger in self._ledgers:
            ledger.flush(namespace)

    def rename(self, namespace: str) -> None:
        for ledger in self._ledgers:
            ledger.rename(namespace)

    def erase_storage(self) -> bool:
        results = [ledger.erase_storage() for ledger in self._ledgers]
        return all(results)


class DataParallelScheduler:
    """Its methods are `Scheduler`'s. The DP ranks take each step together, so one policy chooses all their depths."""

    def __init__(
        self, schedulers: Sequence[Scheduler], policy: DepthPolicy | None, num_slots: int, cache_tokens: int
    ) -> None:
        """The sizes are those of each DP rank."""
        ledgers = [scheduler.ledger for scheduler in schedulers]
        self.ledger = Ledgers(ledgers)
        self._schedulers = schedulers
        self._policy = policy
        self._num_slots = num_slots
        self._router = Router(ledgers, num_slots, cache_tokens)
        self._num_steps = 0

    def __len__(self) -> int:
        return sum(map(len, self._schedulers))

    def __contains__(self, request_id: str) -> bool:
        return any(request_id in scheduler for scheduler in self._schedulers)

    def add(self, request: Request, seed: int, group_key: Hashable | None = None) -> None:
        self._schedulers[self._router.assign(request)].add(request, seed, group_key)

    def end(self, request_id: str, finish: Finish) -> Update:
        dp_rank = self._router.release(request_id)
        return replace(self._schedulers[dp_rank].end(request_id, finish), dp_rank=dp_rank)

    @property
    def request_ids(self) -> list[str]:
        return [request_id for scheduler in self._schedulers for request_id in scheduler.request_ids]

    @property
    def running_ids(self) -> list[str]:
        return [request_id for scheduler in self._schedulers for request_id in scheduler.running_ids]

    def retract_all(self) -> None:
        for scheduler in self._schedulers:
            scheduler.retract_all()

    def plan(self, caps: Mapping[str, int | None] = {}) -> StepPlan | None:
        """A DP rank that has nothing to run gets a part without runs, since the others need its experts."""
        selections = [scheduler.select(caps) for scheduler in self._schedulers]
        if not any(selections):
            return None
        drafting = self._choose_drafting(selections)
        parts = [
            scheduler.plan_runs(selection, drafting, caps) if selection else StepPlan([], drafting=drafting)
            for scheduler, selection in zip(self._schedulers, selections, strict=True)
        ]
        joint = JointStep.of([part.runs for part in parts])
        self._num_steps += 1
        return StepPlan(
            runs=[run for part in parts for run in part.runs],
            admissions=[admission for part in parts for admission in part.admissions],
            drafting=drafting,
            joint=joint,
            parts=[replace(part, joint=joint) for part in parts],
        )

    def commit(self, plan: StepPlan, outcomes: list[Outcome], measurement: Measurement | None = None) -> list[Update]:
        all_updates = []
        all_decoded = []
        first_run = 0
        for dp_rank, (scheduler, part) in enumerate(zip(self._schedulers, plan.parts, strict=True)):
            updates, decoded = scheduler.commit_runs(part, outcomes[first_run : first_run + len(part.runs)])
            first_run += len(part.runs)
            all_updates += [replace(update, dp_rank=dp_rank) for update in updates]
            if measurement:
                first_slot = dp_rank * self._num_slots
                all_decoded += [(replace(run, slot=first_slot + run.slot), outcome) for run, outcome in decoded]
        for update in all_updates:
            if update.finish:
                self._router.release(update.id)
        if self._policy and measurement:
            teach_policy(self._policy, plan, all_decoded, measurement)
        return all_updates

    def stats(self) -> EngineStats:
        each = [scheduler.stats() for scheduler in self._schedulers]
        return EngineStats(
            num_running=sum(stats.num_running for stats in each),
            num_waiting=sum(stats.num_waiting for stats in each),
            used_tokens=sum(stats.used_tokens for stats in each),
            evictable_tokens=sum(stats.evictable_tokens for stats in each),
            num_steps=self._num_steps,
            num_preemptions=sum(stats.num_preemptions for stats in each),
            tiers=_add_tier_stats([stats.tiers for stats in each if stats.tiers]),
            dp_ranks=each,
        )

    def _choose_drafting(self, selections: Sequence[Selection | None]) -> Drafting | None:
        all_slots = []
        for scheduler, selection in zip(self._schedulers, selections, strict=True):
            slots = scheduler.policy_slots(selection) if selection else []
            if slots is None:
                return None
            all_slots += slots
        return self._policy.choose(all_slots) if self._policy and all_slots else None


def _add_tier_stats(each: Sequence[TierStats]) -> TierStats | None:
    if not each:
        return None
    totals = map(sum, zip(*map(astuple, each), strict=True))
    return TierStats(**dict(zip(TierStats.__struct_fields__, totals, strict=True)))
