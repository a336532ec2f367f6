"""The front end's handle on the worker process: start it, talk to it, notice when it dies or hangs."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from lockstep.cluster.process import Process, WorkerHandle, describe_exit
from lockstep.cluster.watchdog import TICK_SECONDS, StartWatchdog
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, LockstepError, SettingsError
from lockstep.protocol.messages import EngineInfo, EngineStats, Request, Update
from lockstep.protocol.rollouts import RolloutOperation, ServingState, WeightsLabel
from lockstep.protocol.settings import Settings
from lockstep.system.clock import RunningClock

_READ_BYTES = 1 << 18
_EXIT_SECONDS = 5
_FLUSH_SECONDS = 12
_WATCH_SECONDS = 0.1


class WorkerClient:
    """Belongs to one event loop. The callbacks run on it; `on_update` is also told when the step began."""

    info: EngineInfo
    stats: EngineStats  # As of the worker's last report.
    state: ServingState

    def __init__(
        self,
        on_update: Callable[[Update, float], None],
        on_failure: Callable[[LockstepError], None],
        watchdog_seconds: float,
    ) -> None:
        self.first_version = "default"  # Of the weights, until an update names another.
        self._on_update = on_update
        self._on_failure = on_failure
        self._watchdog_seconds = watchdog_seconds
        self._ready = asyncio.Event()
        self._ended = asyncio.Event()
        self._error: LockstepError | None = None
        self._process: Process | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._call_ids = itertools.count()
        self._open_calls: dict[int, asyncio.Future[wire.Reply]] = {}
        self._open_operations: set[int] = set()  # Of those calls, the ones that may take long.
        self._num_unfinished = 0
        self._clock = RunningClock(2 * _WATCH_SECONDS)  # While this process is paused, the worker most likely is too.
        self._heard_at = self._clock.read()

    async def start(self, worker: WorkerHandle, settings: Settings) -> None:
        """Take the worker over. If it is our child, it goes on to load the model."""
        self._process = worker.process
        reader, self._writer = await asyncio.open_unix_connection(sock=worker.connection, limit=_READ_BYTES)
        self._start_watchdog = StartWatchdog(settings, self._watchdog_seconds)
        self._tasks = [asyncio.create_task(self._listen(reader)), asyncio.create_task(self._watch())]
        if not self._process:
            return
        self._start_watchdog.watch(0, self._process.pid)
        log_level = logging.getLogger("lockstep").getEffectiveLevel()
        try:
            self._send(wire.Start(settings, log_level, self._watchdog_seconds))
        except OverflowError as error:
            raise SettingsError("a setting holds an integer of more than 64 bits") from error

    async def wait_ready(self) -> None:
        """Raises what the worker raised if it could not start."""
        await self._ready.wait()
        if self._error:
            raise self._error

    async def wait_ended(self) -> LockstepError:
        await self._ended.wait()
        assert self._error
        return self._error

    def submit(self, request: Request, other_ids: Sequence[str] = (), group: str | None = None) -> None:
        """The arguments are the fields of `wire.Submit`."""
        self._expect_report()
        self._send(wire.Submit(request, list(other_ids), group))
        self._num_unfinished += 1 + len(other_ids)

    def abort(self, id: str) -> None:
        if not self._error:
            self._send(wire.Abort(id))

    async def ask(self, operation: wire.Operation) -> bool:
        """Whether the operation succeeded on every rank."""
        reply = await self._open_calls[self._call(operation)]
        return reply.ok

    async def perform(self, operation: RolloutOperation) -> None:
        """Raises the error of the first rank on which the operation failed."""
        call_id = self._call(operation)
        self._open_operations.add(call_id)
        reply = await self._open_calls[call_id]
        if reply.error:
            raise reply.error.error()

    @property
    def weights(self) -> WeightsLabel:
        return WeightsLabel(self.state.version or self.first_version, self.state.fingerprint)

    @property
    def is_performing(self) -> bool:
        """The worker then sends heartbeats, but may answer no call for minutes."""
        return bool(self._open_operations) and not self._error

    @property
    def silent_seconds(self) -> float:
        """For how long the worker has owed a report and sent none."""
        return self._clock.read() - self._heard_at if self._owes_report else 0.0

    async def close(self) -> None:
        """Fail whatever is still open, and wait until the worker has gone."""
        await self._let_disk_catch_up()
        self._end(EngineError("the engine has been shut down"))
        for task in self._tasks:
            task.cancel()
        if self._process:
            assert self._process.stdin
            with suppress(BrokenPipeError, ValueError), self._process.stdin as pipe:  # It has died, or was closed.
                pipe.write(b".")  # A goodbye, which a front end that is killed cannot say.
        if self._tasks:
            self._writer.transport.abort()
        if self._process:
            await self._reap()

    async def _let_disk_catch_up(self) -> None:
        """A flush waits some seconds for the cache's pages that are still on their way to the disk."""
        is_serving = self._ready.is_set() and not self._error
        if is_serving and self.info.settings.hicache_storage_backend:
            with suppress(LockstepError, TimeoutError):
                await asyncio.wait_for(self.ask(wire.FlushCache()), _FLUSH_SECONDS)

    def _call(self, operation: wire.Operation) -> int:
        call = wire.Call(next(self._call_ids), operation)
        self._expect_report()
        self._send(call)
        self._open_calls[call.id] = asyncio.get_running_loop().create_future()
        return call.id

    def _send(self, command: wire.Command) -> None:
        if self._error:
            raise EngineError(str(self._error))
        self._writer.write(wire.pack(command))

    @property
    def _owes_report(self) -> bool:
        return bool(self._num_unfinished or self._open_calls)

    def _expect_report(self) -> None:
        if not self._owes_report:
            self._heard_at = self._clock.read()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        unpacker = wire.Unpacker[wire.Report](wire.Report)
        try:
            while data := await reader.read(_READ_BYTES):
                self._heard_at = self._clock.read()
                for report in unpacker.feed(data):
                    self._handle(report)
        except (ConnectionResetError, BrokenPipeError):
            pass  # The worker died with commands unread; its exit status says more.
        except Exception as error:
            self._end(EngineError(f"the front end failed: {error!r}"))
            raise
        ending = describe_exit(await self._reap()) if self._process else "hung up"
        self._end(EngineError(f"the engine's process {ending}"))

    def _handle(self, report: wire.Report) -> None:
        if self._error:
            return
        match report:
            case wire.Heartbeat():
                self._start_watchdog.note(0, report)
            case wire.Ready(info, stats):
                self.info = info
                self.stats = stats
                self.state = ServingState(fingerprint=info.fingerprint, model_path=info.settings.model_path)
                self._ready.set()
            case wire.Changed(state):
                self.state = state
                self.info = replace(self.info, fingerprint=state.fingerprint)
            case wire.Stepped(updates, stats, seconds):
                self.stats = stats
                for update in updates:
                    if update.finish:
                        self._num_unfinished -= 1
                    self._on_update(update, time.monotonic() - seconds)
            case wire.Reply(id, stats=stats):
                self.stats = stats or self.stats
                self._open_operations.discard(id)
                caller = self._open_calls.pop(id)
                if not caller.cancelled():
                    caller.set_result(report)
            case wire.Failed():
                self._end(report.error())

    async def _watch(self) -> None:
        error = await self._watch_start() or await self._watch_steps()
        self._end(error)
        if self._process:
            self._process.kill()

    async def _watch_start(self) -> EngineError | None:
        """The worker watches every rank's start. This notices when the worker itself can no longer do so."""
        while self._process and not self._ready.is_set():
            if error := self._start_watchdog.tick():
                return error
            await asyncio.sleep(TICK_SECONDS)
        return None

    async def _watch_steps(self) -> EngineError:
        while self.silent_seconds < self._watchdog_seconds:
            await asyncio.sleep(_WATCH_SECONDS)
        return EngineError(f"the engine made no progress for {self._watchdog_seconds:g} s (--watchdog-timeout)")

    async def _reap(self) -> int:
        assert self._process
        deadline = self._clock.read() + _EXIT_SECONDS
        while self._process.poll() is None:  # Polled: no thread can be started while Python exits.
            if self._clock.read() > deadline:
                self._process.kill()
            await asyncio.sleep(0.01)
        return self._process.returncode

    def _end(self, error: LockstepError) -> None:
        if self._error:
            return
        self._error = error
        self._ready.set()
        self._ended.set()
        for caller in self._open_calls.values():
            if not caller.cancelled():
                caller.set_exception(EngineError(str(error)))
        self._open_calls.clear()
        self._on_failure(error)
