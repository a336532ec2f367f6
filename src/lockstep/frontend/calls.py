"""What `lockstep.Engine` does for one prompt, on the front end's event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from lockstep.frontend import arguments
from lockstep.frontend.arguments import ChatOptions, GenerateOptions, Options, Params, Prompt, checked
from lockstep.frontend.events import stream_events, whole_replies
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.job import Job
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.results import Chunk, Completion, Score, chunk_of, completion_of, score_of
from lockstep.protocol.errors import EngineError

_ONLY_READS = SamplingParams(max_new_tokens=0)


@dataclass(frozen=True)
class Call:
    """One prompt, with arguments of the right types."""

    prepare: Callable[[], Awaitable[Job]]
    num_choices: int = 1
    batch_id: str | None = None  # See `ReplyGroup`.


class Calls:
    """Any thread may make a `Call`. The coroutines that run one belong to the front end's event loop."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._first_in_line = asyncio.Lock()
        self._place_freed = asyncio.Event()

    def generation(self, options: GenerateOptions, prompt: object, params: Params) -> Call:
        query = arguments.generate_query(params, options)
        prepare = partial(self._frontend.prepare.completion, checked(prompt, Prompt, "prompt"), query)
        return Call(prepare, query.params.n)

    def chat(self, options: ChatOptions, messages: object, params: Params) -> Call:
        query = arguments.chat_query(self._frontend.text, messages, params, options)
        return Call(partial(self._frontend.prepare.chat, query), query.params.n)

    def scoring(self, options: Options, prompt: object, continuation: object) -> Call:
        context = checked(prompt, Prompt, "prompt")
        scored = checked(continuation, Prompt | None, "continuation")
        query = arguments.generate_query(_ONLY_READS, GenerateOptions(prompt_logprobs=False, **options))
        return Call(partial(self._frontend.prepare.scoring, context, scored, query))

    async def complete(self, call: Call) -> Completion:
        async with self._submitted(call) as group:
            first, *others = await whole_replies(group, completion_of)
        return replace(first, other_choices=tuple(others)) if others else first

    async def score(self, call: Call) -> Score:
        async with self._submitted(call) as group:
            (score,) = await whole_replies(group, lambda event: score_of(event.reply, with_experts=True))
            if group.replies[0].finish_reason == "abort":  # A sum over some of the tokens would pass for a score.
                raise EngineError("the request was aborted before it was scored")
        return score

    async def stream(self, call: Call) -> AsyncGenerator[Chunk, None]:
        async with self._submitted(call, stream_interval=1) as group:
            async for event in stream_events(group):
                yield chunk_of(event)

    @asynccontextmanager
    async def _submitted(self, call: Call, stream_interval: int | None = None) -> AsyncIterator[ReplyGroup]:
        """Where the server would answer that its queue is full, this waits in line."""
        frontend = self._frontend
        async with self._first_in_line:
            while not frontend.has_room(1, call.num_choices):
                self._place_freed.clear()
                await self._place_freed.wait()
        try:
            with frontend.admit(1, call.num_choices, stream_interval) as group:
                group.batch_id = call.batch_id
                frontend.submit(group, [await call.prepare()])
                yield group
        finally:
            self._place_freed.set()
