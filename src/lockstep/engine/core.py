"""The step loop: requests in, updates out, with the next step planned while this one runs."""

import random
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from lockstep.cluster.channel import GrammarMasks
from lockstep.cluster.leader import Leader
from lockstep.engine.constraints import Constraints
from lockstep.ops.transfer import Fence
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import EngineStats, Finish, Request, Update, check_request
from lockstep.protocol.settings import Settings
from lockstep.protocol.step_plan import Run
from lockstep.runner.readback import Readback
from lockstep.sampling.grammar import Masks
from lockstep.startup.rendezvous import Join
from lockstep.startup.start import start


class Core:
    """Single-threaded. Each request gets exactly one update with a `finish`."""

    def __init__(self, settings: Settings, leader: Leader | None = None, join: Join | None = None) -> None:
        """With several ranks, `leader` holds the others. `join` stands in for them, to run one rank's shard alone."""
        assert leader or join or settings.world_size == 1
        parts = start(settings, leader.rendezvous if leader else join)
        self.info = replace(parts.info, tokenizer_checksum=parts.grammars.tokenizer_checksum)
        self.runner = parts.runner
        self.scheduler = parts.scheduler
        self._leader = leader
        self._offload = parts.offload
        self._constraints = Constraints(parts.grammars, self.info.vocab_size)
        self._seeds = random.Random(settings.random_seed)
        self._in_flight: Readback | None = None
        self._previous_step_end: Fence | None = None  # None after a pause.
        self._aborted: list[Update] = []  # To be returned by the next step.

    @property
    def busy(self) -> bool:
        return bool(len(self.scheduler) or self._in_flight or self._aborted)

    def submit(self, *choices: Request, group: str | None = None) -> None:
        """Take all the choices of one prompt, or none. See `wire.Submit`."""
        check_request(choices[0], self.info)
        for request in choices:
            if request.id in self.scheduler:
                raise RequestError(f"a request with the id {request.id!r} is already in flight")
        for request in choices:
            seed = request.sampling.seed
            if seed is None:
                seed = self._seeds.getrandbits(64)
            self.scheduler.add(request, seed)
            if request.sampling.grammar is not None:
                self._constraints.add(request)

    def abort(self, request_id: str) -> None:
        if request_id in self.scheduler:
            self._aborted.append(self._end(request_id, Finish("abort")))

    def step(self) -> list[Update]:
        """Launch a step, and return what has come back: that step's results or, with overlap, the previous one's."""
        updates = self._aborted
        self._aborted = []
        depth_caps: dict[str, int | None] = {}
        if self._constraints:
            updates += self._collect()  # A mask depends on every token before it, so steps cannot overlap.
            depth_caps, errors = self._constraints.wait_for_masks(idle=self._previous_step_end is None)
            updates += [self._end(request_id, Finish.of(error)) for request_id, error in errors.items()]
        plan = self.scheduler.plan(depth_caps)
        if plan and self._leader:
            self._leader.send(plan)
        with torch.inference_mode():
            launched = self.runner.launch(plan, self._masks) if plan else None
        updates += self._collect()
        self._in_flight = launched
        if self.info.settings.disable_overlap_schedule:
            updates += self._collect()
        if not plan or not len(self.scheduler):
            self._previous_step_end = None
        return updates

    def flush_cache(self) -> bool:
        if len(self.scheduler):
            return False
        self.scheduler.ledger.tree.clear()
        return True

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        return replace(stats, offload=self._offload.stats()) if self._offload else stats

    def _end(self, request_id: str, finish: Finish) -> Update:
        update = self.scheduler.end(request_id, finish)
        self._constraints.follow(update)
        return update

    def _masks(self, runs: Sequence[Run], drafts: list[list[int]]) -> Masks:
        masks = self._constraints.masks(runs, drafts)
        if self._leader:
            self._leader.send(GrammarMasks(masks.tobytes()))
        return masks

    def _collect(self) -> list[Update]:
        """Wait for the step in flight, if there is one, and commit its tokens."""
        readback = self._in_flight
        if readback is None:
            return []
        self._in_flight = None
        measurement = readback.measurement(self._previous_step_end)
        outcomes = readback.wait()
        self._previous_step_end = readback.fence
        if not self._constraints:
            return self.scheduler.commit(readback.plan, outcomes, measurement)
        outcomes = self._constraints.keep_legal(readback.plan.runs, outcomes)
        updates = self.scheduler.commit(readback.plan, outcomes, measurement)
        for update in updates:
            self._constraints.follow(update)
        return updates
