"""Writing a reply as a response object, or as the events that build one."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend.events import ReplyEvent
from lockstep.frontend.reply import Reply
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.errors import LockstepError
from lockstep.server.routes.blocks.sequence import BlockKind, BlockSequence, BlockWriter, Event
from lockstep.server.routes.responses import items
from lockstep.server.routes.responses.logprobs import TextLogprobs
from lockstep.server.routes.responses.protocol import error_object
from lockstep.server.routes.responses.request import ResponsesRequest, TextConfig
from lockstep.server.routes.responses.tools import Toolbox


class ResponseUsage(Struct, kw_only=True):
    input_tokens: int  # With those that were read from the cache.
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    incomplete_details: dict[str, str | None] | None = None
    error: dict[str, Any] | None = None
    model: str
    output: list[items.Item] = []
    usage: ResponseUsage | None = None
    # These repeat the request, as the server carries it out.
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    reasoning: dict[str, Any]
    text: TextConfig
    temperature: float
    top_p: float
    max_output_tokens: int | None
    truncation: Literal["auto", "disabled"]
    metadata: dict[str, Any]
    store: bool = False
    previous_response_id: None = None
    # The rest are Lockstep's own.
    seed: int | None = None
    system_fingerprint: str
    weight_version: str
    unenforced_grammars: list[str] | UnsetType = UNSET  # The tools whose Lark grammar the model is only shown.
    truncation_details: Truncation | UnsetType = UNSET


class ResponseWriter:
    """Fills `response` in. Each event must be encoded before the next one is asked for."""

    def __init__(
        self, response: ResponseObject, body: ResponsesRequest, toolbox: Toolbox, tokenizer: Tokenizer
    ) -> None:
        self._response = response
        self._body = body
        self._toolbox = toolbox
        self._logprobs = TextLogprobs(tokenizer)
        self._blocks = BlockSequence(self._new_item)
        self._sequence_numbers = itertools.count()

    def whole(self, event: ReplyEvent) -> ResponseObject:
        for _ in self.events(event):
            pass
        return self._response

    def opening(self) -> Iterator[Event]:
        yield self._numbered({"type": "response.created", "response": self._response})
        yield self.keep_alive()

    def keep_alive(self) -> Event:
        """An event and not a comment, since Codex's idle timer counts only events."""
        so_far = replace(self._response, status="in_progress", output=self._finished_items())
        return self._numbered({"type": "response.in_progress", "response": so_far})

    def events(self, event: ReplyEvent) -> Iterator[Event]:
        if self._body.wants_logprobs:
            self._logprobs.add_tokens(event)
        yield from map(self._numbered, self._blocks.write(event))
        if not event.finish_reason:
            return
        response = self._response
        response.usage = _usage(event.reply)
        response.system_fingerprint = event.reply.provenance.weights.fingerprint
        response.weight_version = event.reply.provenance.weights.version
        if event.finish_reason == "stop" and not event.call_is_cut:
            response.status = "completed"
            response.completed_at = int(time.time())
        else:  # The protocol has no name for an abort, nor for a stop string within a call.
            response.status = "incomplete"
            response.incomplete_details = {"reason": "max_output_tokens" if event.finish_reason == "length" else None}
        yield self._last_event()

    def failure(self, error: LockstepError) -> Event:
        """The open item is not finished, since Codex would run a call that the failure cut short."""
        response = self._response
        response.status = "failed"
        response.output = self._finished_items()
        response.error = error_object(error)
        response.error["code"] = response.error["code"] or "invalid_prompt"
        return self._last_event()

    def _finished_items(self) -> list[items.Item]:
        return [item for item in self._response.output if item.status != "in_progress"]

    def _last_event(self) -> Event:
        return self._numbered({"type": f"response.{self._response.status}", "response": self._response})

    def _numbered(self, event: Event) -> Event:
        event["sequence_number"] = next(self._sequence_numbers)
        return event

    def _new_item(self, kind: BlockKind, tool_name: str) -> BlockWriter:
        output = self._response.output
        writer = self._item_writer(len(output), kind, tool_name)
        output.append(writer.item)
        return writer

    def _item_writer(self, index: int, kind: BlockKind, tool_name: str) -> items.ItemWriter:
        if kind == "reasoning":
            return items.ReasoningWriter(index, packs=self._body.wants_packed_reasoning)
        if kind == "text":
            return items.TextWriter(index, self._logprobs)
        tool = self._toolbox.address(tool_name)
        if tool.kind == "custom":
            return items.CustomCallWriter(index, tool)
        if tool.kind == "tool_search":
            return items.ToolSearchWriter(index)
        return items.FunctionCallWriter(index, tool)


def _usage(reply: Reply) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=reply.prompt_tokens,
        input_tokens_details={"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        output_tokens=len(reply.tokens),
        output_tokens_details={"reasoning_tokens": reply.reasoning_tokens},
        total_tokens=reply.prompt_tokens + len(reply.tokens),
    )
