"""The replies to one request, and waiting for them to grow."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from lockstep.frontend.demand import Demand
from lockstep.frontend.provenance import Provenance
from lockstep.frontend.reply import Reply
from lockstep.frontend.turns import SLICE_SECONDS, Backlog


class ReplyGroup:
    """One reply for each choice of each prompt, prompt by prompt.

    Replies grow whether or not anyone reads them, and a reader gets all that is new at once. A slow reader therefore
    holds up nothing, and costs no memory beyond its replies.
    """

    def __init__(self, num_choices: int, stream_interval: int | None, demand: Demand, backlog: Backlog) -> None:
        self.num_choices = num_choices
        self.demand = demand
        self.backlog = backlog
        # A route whose events grow with the reply sets this, so that the larger they are the fewer there are.
        self.min_event_tokens: Callable[[Reply], int] = lambda reply: 1
        self.batch_id: str | None = None  # Groups that share one are a single client request to the scheduler.
        self.arrived_at = time.monotonic()
        self.replies: list[Reply] = []
        self.provenance = Provenance()  # Of all the replies together.
        self._stream_interval = stream_interval  # None if the replies are not streamed.
        self._due: dict[Reply, None] = {}  # An ordered set of the replies that are worth reading.
        self._has_due = asyncio.Event()
        self._resumed_at = self.arrived_at  # When the reader last let other requests run.

    def prompt_index(self, reply: Reply) -> int:
        return reply.index // self.num_choices

    async def changes(self) -> AsyncIterator[Reply]:
        """Yields a reply whenever it is worth reading, and for the last time when it has finished.

        If a reply fails, this yields it for the tokens that came before the failure, and then raises its error.
        """
        num_open = len(self.replies)
        while num_open:
            reply = await self._next_due()
            if reply.error:
                if reply.num_unread_tokens:
                    yield reply
                raise reply.error
            if reply.finish_reason:
                num_open -= 1
            yield reply

    async def finished(self) -> list[Reply]:
        async for _ in self.changes():
            pass
        return self.replies

    def close(self) -> None:
        """Break the cycles through the replies, so that their memory is free when the budget says that it is."""
        self.backlog.close()
        for reply in self.replies:
            if reply.error:
                reply.error.__traceback__ = None

    def notify(self, reply: Reply) -> None:
        interval = self._stream_interval and max(self._stream_interval, self.min_event_tokens(reply))
        if reply.finish_reason or (interval and reply.is_due(interval)):
            self._due[reply] = None
            self._has_due.set()

    async def _next_due(self) -> Reply:
        if self._due and time.monotonic() - self._resumed_at > SLICE_SECONDS:  # Thousands may be due at once.
            await asyncio.sleep(0)
            self._resumed_at = time.monotonic()
        while not self._due:
            self._has_due.clear()
            await self._has_due.wait()
            self._resumed_at = time.monotonic()
        reply = next(iter(self._due))
        del self._due[reply]
        return reply
