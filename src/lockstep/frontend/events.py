"""Replies as events that belong to no protocol. Every HTTP route and `lockstep.Engine` is an adapter over them.

A streamed reply is a series of events, and a whole reply is a single one. An adapter that can write one event can
therefore serve both, and the two cannot disagree.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from lockstep.chat.parsers import CallDelta, Delta, ReplyParser
from lockstep.frontend.group import ReplyGroup
from lockstep.frontend.prepare import ChatJob
from lockstep.frontend.reply import FinishReason, Reply
from lockstep.protocol.messages import Scored

T = TypeVar("T")

_INLINE_ENTRIES = 4096  # Tokens and logprobs that can be formatted without holding up other requests.


@dataclass(frozen=True, kw_only=True)
class ReplyEvent:
    """What one reply has gained since its last event."""

    reply: Reply  # For its index and its totals. It goes on growing whenever the adapter awaits or yields.
    is_first: bool
    tokens: list[Scored]
    reasoning: str
    content: str  # All of the text, unless the request is a chat.
    calls: tuple[CallDelta, ...]
    has_calls: bool  # The reply has made a tool call, in this event or before.
    finish_reason: FinishReason | None  # Set in the last event.


async def stream_events(group: ReplyGroup, chat: ChatJob | None = None) -> AsyncIterator[ReplyEvent]:
    """The events of all the replies as they come. Raises the error of a reply that fails."""
    readers = [_EventReader(reply, chat) for reply in group.replies]
    async for reply in group.changes():
        yield readers[reply.index].read()


async def whole_replies(group: ReplyGroup, write: Callable[[ReplyEvent], T], chat: ChatJob | None = None) -> list[T]:
    """Wait for every reply to finish, and `write` each as one event. Long replies are written on a thread."""
    replies = await group.finished()

    def write_all() -> list[T]:
        return [write(_EventReader(reply, chat).read()) for reply in replies]

    if sum(map(_num_entries, replies)) > _INLINE_ENTRIES:
        return await asyncio.to_thread(write_all)
    return write_all()


class _EventReader:
    def __init__(self, reply: Reply, chat: ChatJob | None) -> None:
        self._reply = reply
        self._parser = ReplyParser(chat.reasoning, chat.tools, chat.think_state) if chat else None
        self._first_call_only = chat is not None and not chat.parallel_calls

    def read(self) -> ReplyEvent:
        unread = self._reply.read()
        if self._parser:
            parts = self._parser.feed(unread.text, final=unread.finish_reason is not None)
        else:
            parts = Delta(content=unread.text)
        calls = parts.calls
        if self._first_call_only:
            calls = tuple(call for call in calls if call.index == 0)
        return ReplyEvent(
            reply=self._reply,
            is_first=unread.is_first,
            tokens=unread.tokens,
            reasoning=parts.reasoning,
            content=parts.content,
            calls=calls,
            has_calls=self._parser is not None and self._parser.num_calls > 0,
            finish_reason=unread.finish_reason,
        )


def _num_entries(reply: Reply) -> int:
    num_positions = len(reply.tokens) + len(reply.prompt_logprobs)
    return num_positions * reply.job.request.logprobs.entries_per_position
