"""When the step loop runs: it stands still while it is paused, and while its weights are not those of one model."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from lockstep.cluster.leader import Leader
from lockstep.engine.core import Core
from lockstep.protocol import rollouts, wire
from lockstep.protocol.errors import EngineError, RequestError
from lockstep.protocol.messages import EngineStats, Finish, Request, Update
from lockstep.updates.updater import Updater

_TICK_SECONDS = 0.2  # While requests wait, the front end's watchdog hears from the loop this often.
_TRAINER_GONE = "the trainer went away before it had sent every tensor"
# These wait for the running requests to end, unless generation is paused.
_EXCLUSIVE = rollouts.UpdateFromDisk | rollouts.BeginUpdate | rollouts.ReceiveBucket | rollouts.ReleaseMemory

logger = logging.getLogger(__name__)


class Control:
    """Stands between the front end's commands and the core, on rank 0."""

    def __init__(
        self,
        core: Core,
        send: Callable[[wire.Report], None],
        leader: Leader | None = None,
        watched: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """An operation that may be long runs within `watched()`."""
        self._core = core
        self._send = send
        self._leader = leader
        self._watched = watched
        self._updater = Updater(core.rank)
        self._is_paused = False
        self._calls: deque[wire.Call] = deque()  # Of operations that have yet to be carried out.
        self._held: list[wire.Submit] = []  # Requests that came while none could start,
        self._held_ids: set[str] = set()  # and those of them that have not been aborted.
        self._damage = ""  # Why the update failed that left the weights damaged.
        self._state = self._current_state()

    @property
    def idle_seconds(self) -> float | None:
        """How long to wait for a command before calling `advance`. None is for as long as it takes."""
        if self._may_step:
            return 0 if self._core.busy or self._calls or self._held else None
        return 0 if self._calls else _TICK_SECONDS

    def handle(self, command: wire.Command) -> None:
        match command:
            case wire.Submit():
                self._submit(command)
            case wire.Abort(id) if id in self._held_ids:
                self._held_ids.remove(id)
                self._report([Update(id=id, finish=Finish("abort"))])
            case wire.Abort(id):
                self._core.abort(id)
            case wire.Call(id, wire.Ping() | wire.FlushCache() | wire.ClearStorage() as operation):
                if self._leader:
                    self._leader.call(command)
                self._send(wire.Reply(id, self._maintain(operation), self._stats()))
            case wire.Call(_, rollouts.Pause()):  # It passes an update that waits, and so lets that one start.
                self._answer(command)
            case wire.Call():
                self._calls.append(command)
                self._answer_due_calls()

    def advance(self) -> list[Update]:
        """Run whatever has waited for the last step, and then the next if it may run. Returns that step's updates."""
        self._answer_due_calls()
        if not self._may_step:
            self._stand_still()
            return []
        if not self._calls:
            self._release_held()
        if not self._core.busy:
            return []
        began_at = time.monotonic()
        updates = self._core.step()
        self._send(wire.Stepped(updates, self._stats(), time.monotonic() - began_at))
        return updates

    # Requests

    @property
    def _may_step(self) -> bool:
        return not self._state.stands_still

    def _submit(self, submit: wire.Submit) -> None:
        choices = submit.choices()
        if self._state.refusal:
            self._refuse(choices, Finish.of(EngineError(self._state.refusal)))
        elif self._may_step and not self._calls and not self._held:
            self._admit(choices, submit.group)
        else:
            self._held.append(submit)
            self._held_ids.update(request.id for request in choices)

    def _admit(self, choices: list[Request], group: str | None) -> None:
        try:
            self._core.submit(*choices, group=group)
        except RequestError as error:
            self._refuse(choices, Finish.of(error))

    def _release_held(self) -> None:
        for choices, group in self._take_held():
            self._admit(choices, group)

    def _take_held(self) -> Iterator[tuple[list[Request], str | None]]:
        for submit in self._held:
            choices = [request for request in submit.choices() if request.id in self._held_ids]
            self._held_ids.difference_update(request.id for request in choices)
            if choices:
                yield choices, submit.group
        self._held.clear()

    def _refuse(self, requests: list[Request], finish: Finish) -> None:
        self._report([Update(id=request.id, finish=finish) for request in requests])

    def _stand_still(self) -> None:
        self._report(self._core.settle())
        if self._updater.has_lost_trainer():
            self._on_every_rank(rollouts.AbandonUpdate())
            self._publish(_TRAINER_GONE)

    def _report(self, updates: list[Update]) -> None:
        self._send(wire.Stepped(updates, self._stats()))

    def _stats(self) -> EngineStats:
        stats = self._core.stats()
        return replace(stats, num_waiting=stats.num_waiting + len(self._held_ids)) if self._held_ids else stats

    # Operations

    def _maintain(self, operation: wire.Ping | wire.FlushCache | wire.ClearStorage) -> bool:
        scheduler = self._core.scheduler
        match operation:
            case wire.Ping():
                return True
            case wire.FlushCache() if self._is_paused and not scheduler.running_ids:
                scheduler.ledger.flush()  # Requests that have been retracted hold no page.
                return True
            case wire.FlushCache():
                return self._core.flush_cache()
            case wire.ClearStorage():
                return scheduler.ledger.erase_storage()

    def _answer_due_calls(self) -> None:
        while self._calls:
            is_running = self._may_step and len(self._core.scheduler) > 0
            if is_running and isinstance(self._calls[0].operation, _EXCLUSIVE):
                return
            self._answer(self._calls.popleft())

    def _answer(self, call: wire.Call) -> None:
        assert isinstance(call.operation, rollouts.RolloutOperation)
        self._report(self._core.settle())
        error = self._perform(call.operation)
        self._publish(error.message if error else "")
        self._send(wire.Reply(call.id, error is None, self._stats(), error))

    def _perform(self, operation: rollouts.RolloutOperation) -> wire.Failed | None:
        scheduler = self._core.scheduler
        match operation:
            case rollouts.Pause(retract):
                self._is_paused = True
                if retract:
                    scheduler.retract_all()
                # Their pages are of these weights, which their replies must name even if they have no token yet.
                self._report([Update(id=request_id) for request_id in scheduler.running_ids])
            case rollouts.Continue():
                return self._continue()
            case rollouts.SetVersion(version):
                self._updater.version = version
                if self._updater.open_update:
                    self._updater.open_update.version = version
            case rollouts.ReleaseMemory(tags) if "kv_cache" in tags:
                if scheduler.running_ids:
                    return wire.Failed.of(RequestError("requests hold pages of the cache: pause with abort or retract"))
                scheduler.ledger.flush()
                return self._on_every_rank(operation)
            case _:
                return self._on_every_rank(operation)
        return None

    def _continue(self) -> wire.Failed | None:
        """This ends an update that was not announced, which is how slime sends them."""
        if self._updater.has_lost_trainer():
            self._on_every_rank(rollouts.AbandonUpdate())
            error: wire.Failed | None = wire.Failed.of(RequestError(_TRAINER_GONE))
        else:
            error = self._on_every_rank(rollouts.EndUpdate(is_implied=True))
        if self._updater.open_update is None:
            self._is_paused = False
        return error

    def _on_every_rank(self, operation: rollouts.RankOperation) -> wire.Failed | None:
        """The error of the first rank that had one."""
        updater = self._updater
        num_updates_before = updater.num_updates
        with self._watched():
            if self._leader:
                self._leader.send(wire.Call(0, operation))
            errors = [updater.perform(operation)]
            if self._leader:
                errors += [reply.error for reply in self._leader.wait_for_replies()]
            if updater.num_updates > num_updates_before:
                self._retire_cache()
        return next((error for error in errors if error), None)

    def _retire_cache(self) -> None:
        scheduler = self._core.scheduler
        if scheduler.running_ids:
            scheduler.ledger.rename(self._updater.namespace)
        else:
            scheduler.ledger.flush(self._updater.namespace)

    # What the front end knows

    def _publish(self, error: str) -> None:
        """Tell it of a new state before any token that is made in that state."""
        if not self._updater.is_damaged:
            self._damage = ""
        elif not self._damage:
            self._damage = error or "another update began before it had ended"
        state = self._current_state()
        previous = self._state
        if state == previous:
            return
        self._state = state
        self._send(wire.Changed(state))
        if state.fingerprint != previous.fingerprint:
            logger.info("the weights are now %s", state.fingerprint)
        if state.is_damaged and not previous.is_damaged:
            logger.error("%s", state.refusal)
            self._fail_requests(EngineError(state.refusal))

    def _fail_requests(self, error: EngineError) -> None:
        for choices, _ in self._take_held():
            self._refuse(choices, Finish.of(error))
        for request_id in self._core.scheduler.request_ids:
            self._core.abort(request_id, error)
        self._report(self._core.settle())

    def _current_state(self) -> rollouts.ServingState:
        updater = self._updater
        refusal = ""
        if updater.is_damaged:
            refusal = f"a weight update failed midway, so nothing is served until another completes: {self._damage}"
        elif updater.released:
            refusal = f"the memory of {', '.join(sorted(updater.released))} is released: see /resume_memory_occupation"
        elif updater.has_lost_weights:
            refusal = "the weights were released, so nothing is served until an update has brought them again"
        return rollouts.ServingState(
            fingerprint=updater.fingerprint,
            model_path=updater.model_path,
            version=updater.version,
            is_paused=self._is_paused,
            is_updating=updater.open_update is not None,
            is_damaged=updater.is_damaged,
            refusal=refusal,
        )
