"""The items of a response's output, and the events that build each kind."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from lockstep.protocol.messages import Scored
from lockstep.server.routes.blocks.arguments import FreeTextArgument, ObjectArguments
from lockstep.server.routes.blocks.request import new_id
from lockstep.server.routes.blocks.sequence import Event
from lockstep.server.routes.responses import packed_reasoning
from lockstep.server.routes.responses.logprobs import Logprob, TextLogprobs
from lockstep.server.routes.responses.tools import ToolAddress


class _Item(Struct, kw_only=True):
    id: str
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"


class ReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


class ReasoningItem(_Item, tag="reasoning", kw_only=True):
    summary: list[Any] = []
    content: list[ReasoningText] = []
    encrypted_content: str | None = None


class OutputText(Struct, tag="output_text"):
    text: str = ""
    annotations: list[Any] = []
    logprobs: list[Logprob] = []


class MessageItem(_Item, tag="message", kw_only=True):
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class FunctionCallItem(_Item, tag="function_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    arguments: str = ""


class CustomCallItem(_Item, tag="custom_tool_call", kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    input: str = ""


class ToolSearchItem(_Item, tag="tool_search_call", kw_only=True):
    call_id: str
    execution: Literal["client"] = "client"
    arguments: dict[str, Any] = {}


Item = ReasoningItem | MessageItem | FunctionCallItem | CustomCallItem | ToolSearchItem


class _ItemEvents:
    """Makes the events of the item at `index` in the output."""

    def __init__(self, item: Item, index: int) -> None:
        self._item = item
        self._index = index

    def added(self) -> Event:
        return {"type": "response.output_item.added", "output_index": self._index, "item": self._item}

    def within(self, event_name: str, **fields: Any) -> Event:
        return {"type": f"response.{event_name}", "item_id": self._item.id, "output_index": self._index, **fields}

    def done(self, *, is_cut: bool) -> Event:
        self._item.status = "incomplete" if is_cut else "completed"
        return {"type": "response.output_item.done", "output_index": self._index, "item": self._item}


class ReasoningWriter:
    def __init__(self, index: int, *, packs: bool) -> None:
        self.item = ReasoningItem(id=new_id("rs"))
        self._events = _ItemEvents(self.item, index)
        self._packs = packs
        self._pieces: list[str] = []

    def start(self) -> Iterator[Event]:
        yield self._events.added()
        yield self._events.within("content_part.added", content_index=0, part=ReasoningText())

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield self._events.within("reasoning_text.delta", content_index=0, delta=text)

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        part = ReasoningText("".join(self._pieces))
        self.item.content = [part]
        if self._packs:
            self.item.encrypted_content = packed_reasoning.pack(part.text)
        yield self._events.within("reasoning_text.done", content_index=0, text=part.text)
        yield self._events.within("content_part.done", content_index=0, part=part)
        yield self._events.done(is_cut=is_cut)


class TextWriter:
    def __init__(self, index: int, logprobs: TextLogprobs) -> None:
        self.item = MessageItem(id=new_id("msg"))
        self._events = _ItemEvents(self.item, index)
        self._logprobs = logprobs
        self._pieces: list[str] = []
        self._tokens: list[Scored] = []

    def start(self) -> Iterator[Event]:
        yield self._events.added()
        yield self._events.within("content_part.added", content_index=0, part=OutputText())

    def add(self, text: str) -> Iterator[Event]:
        tokens = self._logprobs.take(text)
        self._pieces.append(text)
        self._tokens += tokens
        logprobs = self._logprobs.as_json(tokens)
        yield self._events.within("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        self._tokens += self._logprobs.take("", is_last=True)
        part = OutputText("".join(self._pieces), logprobs=self._logprobs.as_json(self._tokens))
        self.item.content = [part]
        yield self._events.within("output_text.done", content_index=0, text=part.text, logprobs=part.logprobs)
        yield self._events.within("content_part.done", content_index=0, part=part)
        yield self._events.done(is_cut=is_cut)


class FunctionCallWriter:
    """Broken arguments go out as they were written, so that the client can tell the model what is wrong."""

    def __init__(self, index: int, tool: ToolAddress) -> None:
        namespace = tool.namespace or UNSET
        self.item = FunctionCallItem(id=new_id("fc"), call_id=new_id("call"), name=tool.name, namespace=namespace)
        self._events = _ItemEvents(self.item, index)
        self._pieces: list[str] = []

    def start(self) -> Iterator[Event]:
        yield self._events.added()

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield self._events.within("function_call_arguments.delta", delta=text)

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        self.item.arguments = "".join(self._pieces)
        yield self._events.within("function_call_arguments.done", name=self.item.name, arguments=self.item.arguments)
        yield self._events.done(is_cut=is_cut)


class CustomCallWriter:
    def __init__(self, index: int, tool: ToolAddress) -> None:
        namespace = tool.namespace or UNSET
        self.item = CustomCallItem(id=new_id("ctc"), call_id=new_id("call"), name=tool.name, namespace=namespace)
        self._events = _ItemEvents(self.item, index)
        self._argument = FreeTextArgument()
        self._pieces: list[str] = []

    def start(self) -> Iterator[Event]:
        yield self._events.added()

    def add(self, text: str) -> Iterator[Event]:
        yield from self._delta(self._argument.add(text))

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        """Half of a text looks like a whole one, and Codex runs every finished item. So a cut one is never finished."""
        yield from self._delta(self._argument.finish(is_cut=is_cut))
        self.item.input = "".join(self._pieces)
        if is_cut:
            self.item.status = "incomplete"
            return
        yield self._events.within("custom_tool_call_input.done", input=self.item.input)
        yield self._events.done(is_cut=False)

    def _delta(self, text: str) -> Iterator[Event]:
        if text:
            self._pieces.append(text)
            yield self._events.within("custom_tool_call_input.delta", delta=text)


class ToolSearchWriter:
    """The protocol has no events for a search's arguments, so they come with the finished item."""

    def __init__(self, index: int) -> None:
        self.item = ToolSearchItem(id=new_id("tsc"), call_id=new_id("call"))
        self._events = _ItemEvents(self.item, index)
        self._arguments = ObjectArguments()

    def start(self) -> Iterator[Event]:
        yield self._events.added()

    def add(self, text: str) -> Iterator[Event]:
        self._arguments.add(text)
        return iter(())

    def finish(self, *, is_cut: bool) -> Iterator[Event]:
        self._arguments.finish(is_cut=is_cut)
        self.item.arguments = self._arguments.value
        yield self._events.done(is_cut=is_cut)


ItemWriter = ReasoningWriter | TextWriter | FunctionCallWriter | CustomCallWriter | ToolSearchWriter
