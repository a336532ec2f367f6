"""The engine as coroutines see it: admit a request, submit its sequences, read their replies."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol

import msgspec

from lockstep.cluster.client import WorkerClient
from lockstep.cluster.process import WorkerHandle, spawn_worker
from lockstep.frontend import limits
from lockstep.frontend.acceptance import Acceptance
from lockstep.frontend.budget import Account, Budget, capacity_bytes
from lockstep.frontend.demand import Demand
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.job import Job
from lockstep.frontend.prepare import Preparer
from lockstep.frontend.reply import Reply, ReplyStep
from lockstep.frontend.rollouts import Rollouts
from lockstep.frontend.text import FrontendSettings, TextModel, load_text_model
from lockstep.frontend.threads import Lanes
from lockstep.frontend.token_cache import TokenCache
from lockstep.frontend.totals import Totals
from lockstep.frontend.turns import Backlog, Turns
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, LockstepError, OverloadError, RequestError
from lockstep.protocol.messages import EngineInfo, EngineStats, Update
from lockstep.protocol.rollouts import WeightsLabel
from lockstep.protocol.settings import Settings

_TOKEN_CACHE_SHARE = 8  # The cache may be an eighth as large as the budget.

logger = logging.getLogger(__name__)


class Observer(Protocol):
    def on_step(self, reply: Reply, step: ReplyStep) -> None: ...

    def on_finish(self, reply: Reply) -> None: ...


class Frontend:
    """Belongs to one event loop. Call `start` first, and `close` in any case."""

    text: TextModel
    prepare: Preparer
    token_cache: TokenCache

    def __init__(
        self, settings: Settings, frontend_settings: FrontendSettings, worker: WorkerHandle | None = None
    ) -> None:
        """It starts a worker, unless it is given one."""
        self.settings = frontend_settings
        self.totals = Totals()
        self.budget = Budget(capacity_bytes(frontend_settings.frontend_memory_gb, pool_tokens=0))
        self.turns = Turns()
        self.observers: list[Observer] = []
        self.num_admitted = 0  # Sequences between admission and their last byte.
        self._engine_settings = settings
        self._given_worker = worker
        self._worker = WorkerClient(self._on_update, self._on_failure, frontend_settings.watchdog_timeout)
        self.rollouts = Rollouts(self._worker, abort_all=partial(self.abort, None))
        self._running: dict[str, tuple[Reply, ReplyGroup]] = {}  # By the id that the worker knows.
        self._ids_by_rid: dict[str, set[str]] = {}
        # For each request that is admitted but not yet submitted, the rids aborted meanwhile. None stands for all.
        self._early_aborts: dict[ReplyGroup, set[str | None]] = {}
        self._ids = itertools.count()
        self._cleanup = ExitStack()
        self._has_stopped = False

    async def start(self) -> None:
        asyncio.get_running_loop().set_default_executor(Lanes())
        await self._worker.start(self._given_worker or spawn_worker(), self._engine_settings)
        # The tokenizer loads while the weights do.
        self.text = await asyncio.to_thread(load_text_model, self._engine_settings, self.settings)
        await self._worker.wait_ready()
        self.text.check_same_tokenizer(self.info.tokenizer_checksum)
        pool_tokens = (self.info.settings.max_total_tokens or 0) * self.info.settings.attn_dp_size
        self.budget.capacity_bytes = capacity_bytes(self.settings.frontend_memory_gb, pool_tokens)
        self.token_cache = TokenCache(self.text, self.budget.capacity_bytes // _TOKEN_CACHE_SHARE)
        self.prepare = Preparer(
            self.text, self.info, self.token_cache, self.turns, truncate=self.settings.allow_auto_truncate
        )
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

    @property
    def has_stopped(self) -> bool:
        return self._has_stopped

    @property
    def open_replies(self) -> list[Reply]:
        return [reply for reply, _ in self._running.values()]

    @contextmanager
    def admit(
        self,
        num_prompts: int = 1,
        num_choices: int = 1,
        stream_interval: int | None = None,
        account: Account | None = None,
    ) -> Iterator[ReplyGroup]:
        """Hold a place in the queue, before any work is spent on a request. Leaving aborts what has not finished.

        `account` is the request's share of the budget, if it has one already.
        """
        if not self.has_room(num_prompts, num_choices):
            raise OverloadError(f"the queue is full: {self.num_admitted} requests are open (--max-queued-requests)")
        num_sequences = num_prompts * num_choices
        with nullcontext(account) if account else self.budget.account() as share:
            backlog = Backlog(self.turns, on_error=lambda error: self._fail_group(group, error))
            group = ReplyGroup(num_choices, stream_interval, Demand(share), backlog)
            self.num_admitted += num_sequences
            self._early_aborts[group] = set()
            try:
                yield group
            finally:
                self.num_admitted -= num_sequences
                self._early_aborts.pop(group, None)
                self._abort_group(group)
                group.close()

    def submit(self, group: ReplyGroup, jobs: Sequence[Job], rids: Sequence[str] | None = None) -> None:
        """Start every choice of every job. `rids` names each of those sequences, so that a client can abort it.

        The replies exist at once. Their prompts go to the worker when the budget has room for what they will need.
        """
        if rids is None:
            rids = [uuid.uuid4().hex] * (len(jobs) * group.num_choices)
        self._check_rids(rids)
        reserved = group.demand.reserve(jobs, group.num_choices)
        if not self._running:
            self.totals.start_window()
        group.provenance.expect(self._worker.weights)
        unused_rids = iter(rids)
        for job in jobs:
            self._open_prompt(group, job, unused_rids)
        aborted = self._early_aborts.pop(group)
        for reply in group.replies:
            if reply.rid in aborted or None in aborted:
                self._abort(reply)
        if reserved.done() and len(jobs) == 1:
            self._send_prompt(group, group.replies)
        else:
            reserved.add_done_callback(lambda _: self._send_prompts_in_turns(group))

    def abort(self, rid: str | None) -> None:
        """Abort the sequences named `rid`, or all. Those that are still being prepared end as they are submitted."""
        for aborted in self._early_aborts.values():
            aborted.add(rid)
        request_ids = self._running if rid is None else self._ids_by_rid.get(rid, ())
        for request_id in list(request_ids):
            reply, _ = self._running[request_id]
            self._abort(reply)

    async def flush_cache(self) -> bool:
        """Empty the prefix and token caches, and reset the acceptance figures. False while requests are running."""
        flushed = await self._worker.ask(wire.FlushCache())
        if flushed:
            self.totals.acceptance = Acceptance()
            self.token_cache.clear()
        return flushed

    async def clear_storage(self) -> bool:
        """Empty the prefix cache's disk tier. False if there is none."""
        return await self._worker.ask(wire.ClearStorage())

    async def is_responsive(self, seconds: float) -> bool:
        """Whether the step loop, busy or idle, has been silent for less than `seconds`."""
        if self._running or self._worker.is_performing:
            return self._worker.silent_seconds < seconds
        try:
            return await asyncio.wait_for(self._worker.ask(wire.Ping()), seconds - self._worker.silent_seconds)
        except (TimeoutError, EngineError):
            return False

    def has_room(self, num_prompts: int, num_choices: int) -> bool:
        """Whether the queue can take a request now. Raises `RequestError` if it never could."""
        if num_prompts < 1:
            raise RequestError("the batch is empty")
        if num_choices < 1:
            raise RequestError(f"n must be at least 1, not {num_choices}")
        num_sequences = num_prompts * num_choices
        capacity = (self.info.settings.max_running_requests or 0) + self.settings.max_queued_requests
        limits.at_most("n", num_choices, limits.MAX_CHOICES)
        limits.at_most("the number of prompts times n", num_sequences, min(limits.MAX_SEQUENCES, capacity))
        return self.num_admitted + num_sequences <= capacity

    def _check_rids(self, rids: Sequence[str]) -> None:
        for rid in rids:
            limits.at_most("the length of rid", len(rid), limits.MAX_NAME_CHARS)
            if rid in self._ids_by_rid:
                raise RequestError(f"the rid {rid!r} belongs to a request that is still running")

    def _open_prompt(self, group: ReplyGroup, job: Job, rids: Iterator[str]) -> None:
        """Make a reply for each choice."""
        ids = [str(next(self._ids)) for _ in range(group.num_choices)]
        first_choice = msgspec.structs.replace(job.request, id=ids[0])
        for request in wire.Submit(first_choice, ids[1:]).choices():
            reply = Reply(
                replace(job, request=request),
                self.text.optional_tokenizer,
                rid=next(rids),
                index=len(group.replies),
                arrived_at=group.arrived_at,
            )
            reply.provenance.expect(self._worker.weights)
            group.replies.append(reply)
            self._running[request.id] = (reply, group)
            self._ids_by_rid.setdefault(reply.rid, set()).add(request.id)

    def _send_prompts_in_turns(self, group: ReplyGroup) -> None:
        for start in range(0, len(group.replies), group.num_choices):
            group.backlog.add(partial(self._send_prompt, group, group.replies[start : start + group.num_choices]))

    def _send_prompt(self, group: ReplyGroup, choices: list[Reply]) -> None:
        aborted = [reply for reply in choices if reply.finish_reason]
        if len(aborted) == len(choices):
            return
        first, *others = (reply.job.request for reply in choices)
        client_request = group.batch_id or group.replies[0].job.request.id
        self._worker.submit(first, [request.id for request in others], group=client_request)
        for reply in aborted:
            self._worker.abort(reply.job.request.id)

    def _on_update(self, update: Update, step_began_at: float) -> None:
        if update.id not in self._running:  # It stopped here, and the core has not heard yet.
            return
        reply, group = self._running[update.id]
        try:
            group.demand.count_output(reply.job, len(update.output))
            group.demand.count_experts(update.routed_experts)
        except RequestError as error:
            self._abort_group(group, error)
            return
        weights = self._worker.weights
        if reply.job.stops.patterns:  # They may take milliseconds a token. The reply then lags, and ends the same.
            group.backlog.add(partial(self._apply, reply, group, update, weights, step_began_at))
        else:
            self._apply(reply, group, update, weights, step_began_at)

    def _apply(
        self, reply: Reply, group: ReplyGroup, update: Update, weights: WeightsLabel, step_began_at: float
    ) -> None:
        if reply.finish_reason:
            return
        group.provenance.note(weights)
        reply.provenance.note(weights, len(reply.tokens))
        step = reply.apply(update, step_began_at)
        if step:
            self.totals.add(step)
            for observer in self.observers:
                observer.on_step(reply, step)
        if not reply.finish_reason:
            group.notify(reply)
            return
        if not update.finish:  # A stop string ended it, and the core knows only tokens.
            self._worker.abort(update.id)
        self._retire(reply)

    def _on_failure(self, error: LockstepError) -> None:
        self._has_stopped = True
        for reply, _ in list(self._running.values()):
            self._abort(reply, EngineError(str(error)))

    def _fail_group(self, group: ReplyGroup, error: Exception) -> None:
        if not isinstance(error, LockstepError):
            logger.error("a request failed", exc_info=error)
            error = EngineError(f"the front end failed: {error!r}")
        self._abort_group(group, error)

    def _abort_group(self, group: ReplyGroup, error: LockstepError | None = None) -> None:
        for reply in group.replies:
            self._abort(reply, error)

    def _abort(self, reply: Reply, error: LockstepError | None = None) -> None:
        if not reply.finish_reason:
            reply.abort(error)
            self._worker.abort(reply.job.request.id)
            self._retire(reply)

    def _retire(self, reply: Reply) -> None:
        request_id = reply.job.request.id
        _, group = self._running.pop(request_id)
        self._ids_by_rid[reply.rid].remove(request_id)
        if not self._ids_by_rid[reply.rid]:
            del self._ids_by_rid[reply.rid]
        if not self._running:
            self.totals.close_window()
        for observer in self.observers:
            observer.on_finish(reply)
        group.notify(reply)
