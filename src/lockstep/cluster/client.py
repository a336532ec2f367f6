"""The front end's handle on the worker process: start it, talk to it, notice when it dies or hangs."""

import asyncio
import logging
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from lockstep.cluster.process import WorkerHandle
from lockstep.cluster.spawn import describe_exit
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, LockstepError, SettingsError
from lockstep.protocol.messages import EngineInfo, EngineStats, Request, Update
from lockstep.protocol.settings import Settings

_READ_BYTES = 1 << 18
_EXIT_SECONDS = 5


class WorkerClient:
    """Belongs to one event loop. The callbacks run on it; `on_update` is also told when the step began."""

    info: EngineInfo
    stats: EngineStats  # As of the worker's last report.

    def __init__(
        self,
        on_update: Callable[[Update, float], None],
        on_failure: Callable[[LockstepError], None],
        watchdog_seconds: float,
    ) -> None:
        self._on_update, self._on_failure = on_update, on_failure
        self._watchdog_seconds = watchdog_seconds
        self._ready = asyncio.Event()
        self._ended = asyncio.Event()
        self._error: LockstepError | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._answers: deque[asyncio.Future[bool]] = deque()
        self._num_unfinished = 0
        self._heard_at = time.monotonic()

    async def start(self, worker: WorkerHandle, settings: Settings) -> None:
        """Take the worker over. If it is our child, it goes on to load the model."""
        self._process = worker.process
        reader, self._writer = await asyncio.open_unix_connection(sock=worker.connection, limit=_READ_BYTES)
        self._tasks = [asyncio.create_task(self._listen(reader)), asyncio.create_task(self._watch())]
        try:
            if self._process:
                self._send(wire.Start(settings, logging.getLogger("lockstep").getEffectiveLevel()))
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

    def submit(self, request: Request) -> None:
        self._expect_report()
        self._send(wire.Submit(request))
        self._num_unfinished += 1

    def abort(self, id: str) -> None:
        if not self._error:
            self._send(wire.Abort(id))

    async def ask(self, question: wire.Ping | wire.FlushCache) -> bool:
        self._expect_report()
        self._send(question)
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._answers.append(answer)
        return await answer

    @property
    def silent_seconds(self) -> float:
        """For how long the worker has owed a report and sent none."""
        return time.monotonic() - self._heard_at if self._num_unfinished or self._answers else 0.0

    async def close(self) -> None:
        """Fail whatever is still open, and wait until the worker has gone."""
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

    def _send(self, command: wire.Command) -> None:
        if self._error:
            raise EngineError(str(self._error))
        self._writer.write(wire.pack(command))

    def _expect_report(self) -> None:
        if not self._num_unfinished and not self._answers:
            self._heard_at = time.monotonic()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        unpacker = wire.Unpacker[wire.Report](wire.Report)
        try:
            while data := await reader.read(_READ_BYTES):
                self._heard_at = time.monotonic()
                for report in unpacker.feed(data):
                    self._handle(report)
        except ConnectionError:
            pass  # The worker died with commands unread; its exit status says more.
        except Exception as error:
            self._end(EngineError(f"the front end failed: {error!r}"))
            raise
        ending = describe_exit(await self._reap()) if self._process else "hung up"
        self._end(EngineError(f"the engine's process {ending}"))

    def _handle(self, report: wire.Report) -> None:
        if isinstance(report, wire.Failed):
            self._end(report.error())
        if isinstance(report, wire.Failed) or self._error:
            return
        self.stats = report.stats
        match report:
            case wire.Ready(info):
                self.info = info
                self._ready.set()
            case wire.Stepped(updates):
                for update in updates:
                    self._num_unfinished -= update.finish is not None
                    self._on_update(update, self._heard_at - report.seconds)
            case wire.Answer(ok):
                if not (answer := self._answers.popleft()).cancelled():
                    answer.set_result(ok)

    async def _watch(self) -> None:
        while (left := self._watchdog_seconds - self.silent_seconds) > 0:
            await asyncio.sleep(left)
        self._end(EngineError(f"the engine made no progress for {self._watchdog_seconds:g} s (--watchdog-timeout)"))
        if self._process:
            self._process.kill()

    async def _reap(self) -> int:
        assert self._process
        deadline = time.monotonic() + _EXIT_SECONDS
        while (status := self._process.poll()) is None:  # Polled: no thread can be started while Python exits.
            if time.monotonic() > deadline:
                self._process.kill()
            await asyncio.sleep(0.01)
        return status

    def _end(self, error: LockstepError) -> None:
        if self._error:
            return
        self._error = error
        self._ready.set()
        self._ended.set()
        for answer in self._answers:
            if not answer.cancelled():
                answer.set_exception(EngineError(str(error)))
        self._answers.clear()
        self._on_failure(error)
