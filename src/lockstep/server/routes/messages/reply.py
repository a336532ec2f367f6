"""Writing a reply as a Messages object, or as the events that build one."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from lockstep.frontend.events import ReplyEvent
from lockstep.frontend.reply import Reply
from lockstep.frontend.truncation import Truncation
from lockstep.server.routes.blocks.arguments import ObjectArguments
from lockstep.server.routes.blocks.request import new_id
from lockstep.server.routes.blocks.sequence import BlockKind, BlockSequence, BlockWriter, Event
from lockstep.server.routes.messages.protocol import PING

StopReason = Literal["end_turn", "tool_use", "max_tokens", "stop_sequence", "pause_turn"]

_SIGNATURE = "unsigned"  # Nothing checks it, but a client may drop a thinking block that has none.


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class TextBlock(Struct, tag="text"):
    text: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Block = ThinkingBlock | TextBlock | ToolUseBlock


class MessageUsage(Struct, kw_only=True):
    input_tokens: int  # Without those that were read from the cache.
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int
    output_tokens_details: dict[str, int]


class AssistantMessage(Struct, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Block] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage
    context_management: dict[str, Any] | UnsetType = UNSET
    # The rest are Lockstep's own.
    seed: int
    system_fingerprint: str = ""
    weight_version: str = ""
    skipped_tools: list[str] | UnsetType = UNSET
    truncation_details: Truncation | UnsetType = UNSET


def usage_of(reply: Reply, *, with_output: bool) -> MessageUsage:
    return MessageUsage(
        input_tokens=reply.prompt_tokens - reply.cached_tokens,
        cache_read_input_tokens=reply.cached_tokens,
        output_tokens=len(reply.tokens) if with_output else 0,
        output_tokens_details={"thinking_tokens": reply.reasoning_tokens if with_output else 0},
    )


class MessageWriter:
    """Fills `message` in. Each event must be encoded before the next one is asked for."""

    def __init__(self, message: AssistantMessage, reply: Reply) -> None:
        self._message = message
        self._reply = reply
        self._blocks = BlockSequence(self._new_block)
        self._has_started = False

    def whole(self, event: ReplyEvent) -> AssistantMessage:
        for _ in self.events(event):
            pass
        return self._message

    def events(self, event: ReplyEvent) -> Iterator[Event]:
        if not self._has_started:
            yield self._start()
        yield from self._blocks.write(event)
        if event.finish_reason:
            yield from self._finish(event)

    def keep_alive(self) -> Event:
        """`message_start` waits for the first token, which tells how much was cached, unless that takes too long."""
        return PING if self._has_started else self._start()

    def _start(self) -> Event:
        self._has_started = True
        self._message.usage = usage_of(self._reply, with_output=False)
        self._name_weights()
        return {"type": "message_start", "message": self._message}

    def _finish(self, event: ReplyEvent) -> Iterator[Event]:
        self._name_weights()
        message = self._message
        message.usage = usage_of(self._reply, with_output=True)
        if event.finish_reason == "length":
            message.stop_reason = "max_tokens"
        elif event.finish_reason == "abort":
            message.stop_reason = "pause_turn"
        elif event.has_calls and not event.call_is_cut:
            message.stop_reason = "tool_use"
        elif isinstance(self._reply.matched_stop, str):
            message.stop_reason = "stop_sequence"
            message.stop_sequence = self._reply.matched_stop
        else:
            message.stop_reason = "end_turn"
        delta = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        yield {"type": "message_delta", "delta": delta, "usage": message.usage}
        yield {"type": "message_stop"}

    def _name_weights(self) -> None:
        weights = self._reply.provenance.weights
        self._message.system_fingerprint = weights.fingerprint
        self._message.weight_version = weights.version

    def _new_block(self, kind: BlockKind, tool_name: str) -> BlockWriter:
        content = self._message.content
        writer: _ThinkingWriter | _TextWriter | _ToolUseWriter
        if kind == "reasoning":
            writer = _ThinkingWriter(len(content))
        elif kind == "text":
            writer = _TextWriter(len(content))
        else:
            writer = _ToolUseWriter(len(content), tool_name)
        content.append(writer.block)
        return writer


class _ThinkingWriter:
    def __init__(self, index: int) -> None:
        self.block = ThinkingBlock(thinking="", signature="")
        self._index = index
        self._pieces: list[str] = []

    def start(self) -> Iterator[Event]:
        yield _block_start(self._index, self.block)

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield _block_delta(self._index, type="thinking_delta", thinking=text)

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        self.block.thinking = "".join(self._pieces)
        self.block.signature = _SIGNATURE
        yield _block_delta(self._index, type="signature_delta", signature=_SIGNATURE)
        yield _block_stop(self._index)


class _TextWriter:
    def __init__(self, index: int) -> None:
        self.block = TextBlock(text="")
        self._index = index
        self._pieces: list[str] = []

    def start(self) -> Iterator[Event]:
        yield _block_start(self._index, self.block)

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield _block_delta(self._index, type="text_delta", text=text)

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        self.block.text = "".join(self._pieces)
        yield _block_stop(self._index)


class _ToolUseWriter:
    def __init__(self, index: int, name: str) -> None:
        self.block = ToolUseBlock(id=new_id("toolu"), name=name, input={})
        self._index = index
        self._arguments = ObjectArguments()

    def start(self) -> Iterator[Event]:
        yield _block_start(self._index, self.block)

    def add(self, text: str) -> Iterator[Event]:
        yield from self._delta(self._arguments.add(text))

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        yield from self._delta(self._arguments.finish(is_cut=is_cut))
        self.block.input = self._arguments.value
        yield _block_stop(self._index)

    def _delta(self, json_text: str) -> Iterator[Event]:
        if json_text:
            yield _block_delta(self._index, type="input_json_delta", partial_json=json_text)


def _block_start(index: int, block: Block) -> Event:
    return {"type": "content_block_start", "index": index, "content_block": block}


def _block_delta(index: int, **delta: str) -> Event:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _block_stop(index: int) -> Event:
    return {"type": "content_block_stop", "index": index}
