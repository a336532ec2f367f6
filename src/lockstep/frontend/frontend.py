"""The engine as coroutines see it: admit a request, submit its sequences, read their replies."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

import msgspec

from lockstep.cluster.client import WorkerClient
from lockstep.cluster.process import WorkerHandle, spawn_worker
from lockstep.frontend import limits
from lockstep.frontend.collapse import CollapseAlarm
from lockstep.frontend.prepare import Preparer
from lockstep.frontend.reply import Acceptance, Block, Job, Reply
from lockstep.frontend.text import FrontendSettings, TextModel, load_text_model
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, LockstepError, OverloadError, RequestError
from lockstep.protocol.messages import EngineInfo, EngineStats, Update
from lockstep.protocol.settings import Settings

T = TypeVar("T")

_RATE_WINDOW_SECONDS = 1.0
_INLINE_ENTRIES = 4096  # Tokens and logprobs that can be formatted without holding up other streams.


class Observer(Protocol):
    def on_block(self, reply: Reply, block: Block) -> None: ...

    def on_finish(self, reply: Reply) -> None: ...


class Totals:
    """Figures over all replies."""

    def __init__(self) -> None:
        self.acceptance = Acceptance()  # Since the cache was last flushed.
        self.collapse = CollapseAlarm()
        self.tokens_per_second = 0.0  # Over the last second or so in which there was work.
        self._window_start = 0.0
        self._window_tokens = 0

    def start_window(self) -> None:
        self._window_start, self._window_tokens = time.monotonic(), 0

    def close_window(self) -> None:
        if self._window_tokens:
            self.tokens_per_second = self._window_tokens / max(time.monotonic() - self._window_start, 1e-6)
        self.start_window()

    def add(self, block: Block) -> None:
        if block.verified:
            self.acceptance.add(block.num_drafts, block.num_accepted)
            if not block.looked_up:
                self.collapse.add(block.num_drafts, block.num_accepted)
        self._window_tokens += block.num_tokens
        if time.monotonic() - self._window_start >= _RATE_WINDOW_SECONDS:
            self.close_window()


class Batch:
    """The replies to one request.

    Replies grow whether or not anyone reads them, and a reader gets all that is new at once. A slow reader therefore
    holds up nothing, and costs no memory beyond its replies.
    """

    def __init__(self, num_choices: int, stream_interval: int | None) -> None:
        self.num_choices = num_choices
        self.arrived_at = time.monotonic()
        self.replies: list[Reply] = []
        self._stream_interval = stream_interval
        self._due: dict[Reply, None] = {}  # An ordered set.
        self._wake = asyncio.Event()

    async def changes(self) -> AsyncIterator[Reply]:
        """A reply each time that it is worth reading, the last time when it has finished. Raises if one fails."""
        num_open = len(self.replies)
        while num_open:
            while not self._due:
                self._wake.clear()
                await self._wake.wait()
            reply = next(iter(self._due))
            del self._due[reply]
            if reply.error:
                raise reply.error
            num_open -= reply.finish_reason is not None
            yield reply

    async def finished(self) -> list[Reply]:
        async for _ in self.changes():
            pass
        return self.replies

    async def render(self, read: Callable[[], T]) -> T:
        """`read()`, once every reply has finished. It runs on a thread if the replies are long."""
        size = 0
        for reply in await self.finished():
            query = reply.job.request.logprobs
            size += (len(reply.tokens) + len(reply.prompt_logprobs)) * (1 + query.num_top + len(query.token_ids))
        return await asyncio.to_thread(read) if size > _INLINE_ENTRIES else read()

    def notify(self, reply: Reply) -> None:
        if reply.finish_reason or (self._stream_interval and reply.is_due(self._stream_interval)):
            self._due[reply] = None
            self._wake.set()


class Frontend:
    """Belongs to one event loop. Call `start` first, and `close` in any case."""

    text: TextModel
    prepare: Preparer

    def __init__(
        self, settings: Settings, frontend_settings: FrontendSettings, worker: WorkerHandle | None = None
    ) -> None:
        """It starts a worker, unless it is given one."""
        self.settings = frontend_settings
        self.totals = Totals()
        self.observers: list[Observer] = []
        self.num_admitted = 0  # Sequences between admission and their last byte.
        self._asked, self._given = settings, worker
        self._worker = WorkerClient(self._on_update, self._on_failure, frontend_settings.watchdog_timeout)
        self._running: dict[str, tuple[Reply, Batch]] = {}
        self._by_rid: dict[str, set[str]] = {}
        self._early_aborts: dict[Batch, set[str | None]] = {}  # For each batch that is admitted but not submitted.
        self._ids = itertools.count()
        self._cleanup = ExitStack()

    async def start(self) -> None:
        await self._worker.start(self._given or spawn_worker(), self._asked)
        self.text = await asyncio.to_thread(load_text_model, self._asked, self.settings)  # While the weights load.
        await self._worker.wait_ready()
        self.text.check_same_tokenizer(self.info.tokenizer_checksum)
        self.prepare = Preparer(self.text, self.info, truncate=self.settings.allow_auto_truncate)
        self._cleanup.callback(self.prepare.close)

    async def close(self) -> None:
        await self._worker.close()
        self._cleanup.close()

    async def wait_failed(self) -> LockstepError:
        return await self._worker.wait_ended()

    @property
    def info(self) -> EngineInfo:
        return self._worker.info

    @property
    def stats(self) -> EngineStats:
        return self._worker.stats

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @contextmanager
    def admit(self, num_prompts: int = 1, num_choices: int = 1, stream_interval: int | None = None) -> Iterator[Batch]:
        """Hold a place in the queue, before any work is spent on a request. Leaving aborts what has not finished."""
        if num_prompts < 1 or num_choices < 1:
            raise RequestError("the batch is empty" if num_prompts < 1 else f"n must be at least 1, not {num_choices}")
        num_sequences = num_prompts * num_choices
        room = (self.info.settings.max_running_requests or 0) + self.settings.max_queued_requests
        limits.at_most("n", num_choices, limits.MAX_CHOICES)
        limits.at_most("the number of prompts times n", num_sequences, min(limits.MAX_SEQUENCES, room))
        if self.num_admitted + num_sequences > room:
            raise OverloadError(f"the queue is full: {self.num_admitted} requests are open (--max-queued-requests)")
        batch = Batch(num_choices, stream_interval)
        self.num_admitted += num_sequences
        self._early_aborts[batch] = set()
        try:
            yield batch
        finally:
            self.num_admitted -= num_sequences
            self._early_aborts.pop(batch, None)
            for reply in batch.replies:
                self._abort(reply)

    def submit(self, batch: Batch, jobs: Sequence[Job], rids: Sequence[str]) -> None:
        """Start every choice of every job. `rids` holds the name of each, by which a client can abort it."""
        limits.at_most("the length of rid", max(map(len, rids)), limits.MAX_NAME_CHARS)
        if taken := next((rid for rid in rids if rid in self._by_rid), None):
            raise RequestError(f"the rid {taken!r} belongs to a request that is still running")
        _check_totals(jobs, batch.num_choices)
        if not self._running:
            self.totals.start_window()
        for (job, choice), rid in zip(itertools.product(jobs, range(batch.num_choices)), rids, strict=True):
            sampling = msgspec.structs.replace(job.request.sampling, choice=choice)
            request = msgspec.structs.replace(job.request, id=str(next(self._ids)), sampling=sampling)
            self._worker.submit(request)
            reply = Reply(
                replace(job, request=request),
                self.text.optional_tokenizer,
                rid=rid,
                index=len(batch.replies),
                arrived_at=batch.arrived_at,
            )
            batch.replies.append(reply)
            self._running[request.id] = reply, batch
            self._by_rid.setdefault(rid, set()).add(request.id)
        aborted = self._early_aborts.pop(batch)
        for reply in batch.replies:
            if aborted & {reply.rid, None}:
                self._abort(reply)

    def abort(self, rid: str | None) -> None:
        """Abort the sequences named `rid`, or all. Those that are still being prepared end as they are submitted."""
        for aborted in self._early_aborts.values():
            aborted.add(rid)
        for id in list(self._running if rid is None else self._by_rid.get(rid, ())):
            self._abort(self._running[id][0])

    async def flush_cache(self) -> bool:
        """Empty the prefix cache and reset the acceptance figures. False while requests are running."""
        if flushed := await self._worker.ask(wire.FlushCache()):
            self.totals.acceptance = Acceptance()
        return flushed

    async def is_responsive(self, seconds: float) -> bool:
        """Whether the step loop, busy or idle, has been silent for less than `seconds`."""
        if self._running:
            return self._worker.silent_seconds < seconds
        try:
            return await asyncio.wait_for(self._worker.ask(wire.Ping()), seconds - self._worker.silent_seconds)
        except (TimeoutError, EngineError):
            return False

    def _on_update(self, update: Update, step_began_at: float) -> None:
        if update.id not in self._running:  # It stopped here, and the core has not heard yet.
            return
        reply, batch = self._running[update.id]
        block = reply.apply(update, step_began_at)
        if block.num_tokens:
            self.totals.add(block)
            for observer in self.observers:
                observer.on_block(reply, block)
        if not reply.finish_reason:
            batch.notify(reply)
            return
        if not update.finish:
            self._worker.abort(update.id)
        self._retire(reply)

    def _on_failure(self, error: LockstepError) -> None:
        for reply, _ in list(self._running.values()):
            self._abort(reply, EngineError(str(error)))

    def _abort(self, reply: Reply, error: LockstepError | None = None) -> None:
        if not reply.finish_reason:
            reply.abort(error)
            self._worker.abort(reply.job.request.id)
            self._retire(reply)

    def _retire(self, reply: Reply) -> None:
        id = reply.job.request.id
        _, batch = self._running.pop(id)
        self._by_rid[reply.rid].remove(id)
        if not self._by_rid[reply.rid]:
            del self._by_rid[reply.rid]
        if not self._running:
            self.totals.close_window()
        for observer in self.observers:
            observer.on_finish(reply)
        batch.notify(reply)


def _check_totals(jobs: Sequence[Job], num_choices: int) -> None:
    num_tokens = num_logprobs = 0
    for job in jobs:
        length, query = len(job.request.input_ids), job.request.logprobs
        num_tokens += length
        if query.prompt_start is not None:
            num_logprobs += (length - query.prompt_start) * (1 + query.num_top + len(query.token_ids))
    limits.at_most("the number of prompt tokens times n", num_tokens * num_choices, limits.MAX_PROMPT_TOKENS)
    limits.at_most("the number of prompt logprobs", num_logprobs * num_choices, limits.MAX_PROMPT_LOGPROBS)
