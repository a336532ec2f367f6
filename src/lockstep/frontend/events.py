"""Replies as events that belong to no protocol. Every HTTP route and `lockstep.Engine` is an adapter over them.

A streamed reply is a series of events, and a whole reply is a single one. An adapter that can write one event can
therefore serve both, and the two cannot disagree.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

from lockstep.chat.parsers import CallDelta, Delta
from lockstep.frontend.group import ReplyGroup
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
    call_is_cut: bool  # The reply has ended within a call, whose arguments are therefore incomplete.
    finish_reason: FinishReason | None  # Set in the last event.


async def stream_events(group: ReplyGroup) -> AsyncIterator[ReplyEvent]:
    """The events of all the replies as they come. Raises the error of a reply that fails."""
    readers = [_EventReader(reply) for reply in group.replies]
    async for reply in group.changes():
        yield readers[reply.index].read()


async def whole_replies(group: ReplyGroup, write: Callable[[ReplyEvent], T]) -> list[T]:
    """Wait for every reply to finish, and `write` each as one event. Long replies are written on a thread."""
    replies = await group.finished()

    def write_all() -> list[T]:
        return [write(_EventReader(reply).read()) for reply in replies]

    if sum(map(_num_entries, replies)) > _INLINE_ENTRIES:
        return await asyncio.to_thread(write_all)
    return write_all()


class _EventReader:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._parser = reply.job.parsing.new_parser() if reply.job.parsing else None

    def read(self) -> ReplyEvent:
        unread = self._reply.read()
        is_last = unread.finish_reason is not None
        is_cut_short = is_last and self._reply.is_cut_short
        parts = Delta(content=unread.text)
        num_calls = 0
        num_closed_calls = 0
        if self._parser:
            parts = self._parser.feed(unread.text, final=is_last, cut_short=is_cut_short)
            num_calls = self._parser.num_calls
            num_closed_calls = self._parser.num_closed_calls
        return ReplyEvent(
            reply=self._reply,
            is_first=unread.is_first,
            tokens=unread.tokens,
            reasoning=parts.reasoning,
            content=parts.content,
            calls=parts.calls,
            has_calls=num_calls > 0,
            call_is_cut=is_cut_short and num_closed_calls < num_calls,
            finish_reason=unread.finish_reason,
        )


def _num_entries(reply: Reply) -> int:
    num_positions = len(reply.tokens) + len(reply.prompt_logprobs)
    return num_positions * reply.job.request.logprobs.entries_per_position
