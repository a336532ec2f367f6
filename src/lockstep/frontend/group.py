"""The replies to one request, and waiting for them to grow."""

import asyncio
import time
from collections.abc import AsyncIterator

from lockstep.frontend.reply import Reply


class ReplyGroup:
    """One reply for each choice of each prompt, prompt by prompt.

    Replies grow whether or not anyone reads them, and a reader gets all that is new at once. A slow reader therefore
    holds up nothing, and costs no memory beyond its replies.
    """

    def __init__(self, num_choices: int, stream_interval: int | None) -> None:
        self.num_choices = num_choices
        self.arrived_at = time.monotonic()
        self.replies: list[Reply] = []
        self._stream_interval = stream_interval  # None if the replies are not streamed.
        self._due: dict[Reply, None] = {}  # An ordered set of the replies that are worth reading.
        self._has_due = asyncio.Event()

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

    def notify(self, reply: Reply) -> None:
        if reply.finish_reason or (self._stream_interval and reply.is_due(self._stream_interval)):
            self._due[reply] = None
            self._has_due.set()

    async def _next_due(self) -> Reply:
        while not self._due:
            self._has_due.clear()
            await self._has_due.wait()
        reply = next(iter(self._due))
        del self._due[reply]
        return reply
