"""Reply events as a sequence of blocks, each of which starts, grows and finishes before the next one starts."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol

import msgspec

from lockstep.frontend.events import ReplyEvent

BlockKind = Literal["reasoning", "text", "call"]
Event = dict[str, Any]  # One event of a streamed reply. Its "type" names it.


def frame_opening(event: Any) -> bytes:
    """What comes before the JSON of a server-sent event that bears its type as its name."""
    return f"event: {event['type']}\ndata: ".encode()


def named_frame(event: object) -> bytes:
    return frame_opening(event) + msgspec.json.encode(event) + b"\n\n"


class BlockWriter(Protocol):
    """Writes one block as the events of a protocol."""

    def start(self) -> Iterator[Event]: ...

    def add(self, text: str) -> Iterator[Event]: ...

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        """`is_cut` says that something other than the model ended the reply within this block."""


class BlockSequence:
    """`new_block` gets the kind of a block, and the name of its tool if it is a call.

    One reply event can hold the end of a call and the text after it, in no order. So text waits while a call is open,
    and no part of a call ever arrives after its block has finished.
    """

    def __init__(self, new_block: Callable[[BlockKind, str], BlockWriter]) -> None:
        self._new_block = new_block
        self._kind: BlockKind | None = None
        self._block: BlockWriter | None = None
        self._waiting_text = ""

    def write(self, event: ReplyEvent) -> Iterator[Event]:
        yield from self._add("reasoning", event.reasoning)
        self._waiting_text += event.content
        for call in event.calls:
            if call.name is not None:
                yield from self._release_text()
                yield from self._start("call", call.name)
            yield from self._add("call", call.arguments)
        if self._kind != "call":
            yield from self._release_text()
        if event.finish_reason:
            yield from self._finish(event)

    def _finish(self, last: ReplyEvent) -> Iterator[Event]:
        if self._kind == "call":
            yield from self._finish_block(is_cut=last.call_is_cut)
        yield from self._release_text()
        yield from self._finish_block(is_cut=last.finish_reason != "stop")

    def _release_text(self) -> Iterator[Event]:
        yield from self._add("text", self._waiting_text)
        self._waiting_text = ""

    def _add(self, kind: BlockKind, text: str) -> Iterator[Event]:
        if not text:
            return
        if kind != self._kind:
            yield from self._start(kind)
        assert self._block
        yield from self._block.add(text)

    def _start(self, kind: BlockKind, tool_name: str = "") -> Iterator[Event]:
        yield from self._finish_block(is_cut=False)
        self._kind = kind
        self._block = self._new_block(kind, tool_name)
        yield from self._block.start()

    def _finish_block(self, *, is_cut: bool) -> Iterator[Event]:
        if self._block:
            yield from self._block.finish(is_cut=is_cut)
        self._kind = None
        self._block = None
