"""The step loop: requests in, updates out, with the next step planned while this one runs."""

import random
from collections.abc import Callable

import torch
from msgspec.structs import replace

from lockstep.cluster.leader import Leader
from lockstep.engine.constraints import Constraints
from lockstep.engine.data_parallel import DataParallelSteps, JointReadback
from lockstep.ops.transfer import Fence
from lockstep.protocol.errors import LockstepError, RequestError
from lockstep.protocol.messages import EngineStats, Finish, Request, Update, check_request
from lockstep.protocol.settings import Settings
from lockstep.protocol.step_plan import StepMasks, StepPlan
from lockstep.runner.readback import MaskedRun, Readback
from lockstep.scheduler.data_parallel import DataParallelScheduler
from lockstep.scheduler.scheduler import Scheduler
from lockstep.startup.rendezvous import Join
from lockstep.startup.start import start
from lockstep.startup.tiers import LowerTiers


class Core:
    """Single-threaded. Each request gets exactly one update with a `finish`."""

    def __init__(self, settings: Settings, leader: Leader | None = None, join: Join | None = None) -> None:
        """With several ranks, `leader` holds the others. `join` stands in for them, to run one rank's shard alone."""
        assert leader or join or settings.world_size == 1
        parts = start(settings, leader.rendezvous if leader else join)
        self.info = replace(parts.info, tokenizer_checksum=parts.grammars.tokenizer_checksum)
        if parts.runner.routed_experts:
            self.info = replace(self.info, routed_shape=parts.runner.routed_experts.shape)
        self.rank = parts
        self.runner = parts.runner
        self._dp_steps = None
        if leader and settings.attn_dp_size > 1:
            self._dp_steps = DataParallelSteps(leader, parts.runner, parts.memory.shape.max_picks)
        self.scheduler = self.new_scheduler(parts.lower_tiers)
        if leader and parts.lower_tiers:
            leader.carry_transfers(parts.lower_tiers.ranks)
        self._leader = leader
        self._offload = parts.offload
        self._constraints = Constraints(parts.grammars, self.info)
        self._seeds = random.Random(settings.random_seed)
        self._in_flight: Readback | JointReadback | None = None
        self._previous_step_end: Fence | None = None  # None after a pause.
        self._updates: list[Update] = []  # For `step` to return.

    @property
    def busy(self) -> bool:
        return bool(len(self.scheduler) or self._in_flight or self._updates or self.scheduler.ledger.is_copying)

    def new_scheduler(self, lower_tiers: LowerTiers | None = None) -> Scheduler | DataParallelScheduler:
        """With an empty cache. Only one scheduler may be in use at a time."""
        if self._dp_steps:
            return self.rank.new_data_parallel_scheduler(lower_tiers)
        return self.rank.new_scheduler(lower_tiers)

    def submit(self, *choices: Request, group: str | None = None) -> None:
        """Take all the choices of one prompt, or none. See `wire.Submit`."""
        check_request(choices[0], self.info)
        for request in choices:
            if request.id in self.scheduler:
                raise RequestError(f"a request with the id {request.id!r} is already in flight")
        group_key = object() if group is None else group
        for request in choices:
            seed = request.sampling.seed
            if seed is None:
                seed = self._seeds.getrandbits(64)
            self.scheduler.add(request, seed, group_key)
            self._constraints.add(request, group_key)

    def abort(self, request_id: str, error: LockstepError | None = None) -> None:
        if request_id in self.scheduler:
            self._end(request_id, Finish.of(error) if error else Finish("abort"))

    def step(self) -> list[Update]:
        """Launch a step, and return what has come back: that step's results or, with overlap, the previous one's."""
        is_idle = self._previous_step_end is None and self._in_flight is None
        self.scheduler.ledger.advance(is_idle=is_idle)
        depth_caps, errors = self._constraints.prepare(idle=is_idle)
        for request_id, error in errors.items():
            self._end(request_id, Finish.of(error))
        plan = self.scheduler.plan(depth_caps)
        launched = self._launch(plan) if plan else None
        self._collect()
        self._in_flight = launched
        if self.info.settings.disable_overlap_schedule:
            self._collect()
        if not plan or not len(self.scheduler):
            self._previous_step_end = None
        return self._take_updates()

    def settle(self) -> list[Update]:
        """As `step`, but it launches nothing. No step is in flight afterwards."""
        self._collect()
        self._previous_step_end = None
        self.scheduler.ledger.advance(is_idle=False)
        return self._take_updates()

    def flush_cache(self) -> bool:
        if len(self.scheduler):
            return False
        self.scheduler.ledger.flush()
        return True

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        return replace(stats, offload=self._offload.stats()) if self._offload else stats

    def _take_updates(self) -> list[Update]:
        updates = self._updates
        self._updates = []
        return updates

    def _end(self, request_id: str, finish: Finish) -> None:
        self._report([self.scheduler.end(request_id, finish)])

    def _report(self, updates: list[Update]) -> None:
        self._constraints.follow(updates)
        self._updates += updates

    def _launch(self, plan: StepPlan) -> Readback | JointReadback:
        with torch.inference_mode():
            if self._dp_steps:
                return self._dp_steps.launch(plan, self._find_masks)
            self._send_to_ranks(plan)
            begun = self.runner.begin(plan)
            masks = StepMasks()
            if plan.is_masked:
                masks = self._find_masks(begun.masked_drafts.wait)
                self._send_to_ranks(masks)
            return self.runner.finish(begun, masks)

    def _find_masks(self, wait_for_drafts: Callable[[], list[MaskedRun]]) -> StepMasks:
        self._collect()  # A mask depends on every token before it. The device is busy with this step meanwhile.
        return self._constraints.masks(wait_for_drafts())

    def _send_to_ranks(self, message: StepPlan | StepMasks) -> None:
        if self._leader:
            self._leader.send(message)

    def _collect(self) -> None:
        """Wait for the step in flight, if there is one, and commit its tokens."""
        readback = self._in_flight
        if readback is None:
            return
        self._in_flight = None
        measurement = readback.measurement(self._previous_step_end)
        outcomes = self._constraints.keep_legal(readback.wait())
        if self._offload:
            self._offload.check()
        if self._constraints and self._previous_step_end:
            self._constraints.note_step(readback.fence.seconds_since(self._previous_step_end))
        self._previous_step_end = readback.fence
        self._report(self.scheduler.commit(readback.plan, outcomes, measurement))
