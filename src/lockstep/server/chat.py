"""`/v1/chat/completions`."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from lockstep.chat.formats import EFFORTS, Conversation
from lockstep.chat.formats.conversation import ROLES
from lockstep.chat.parsers import CallDelta
from lockstep.chat.tokenizer import Tokenizer
from lockstep.frontend import limits
from lockstep.frontend.prepare import ChatJob, ChatReader, ToolChoice
from lockstep.frontend.reply import Reply
from lockstep.protocol.messages import LogprobQuery, Scored
from lockstep.server.body import UNBUILT
from lockstep.server.endpoint import Call
from lockstep.server.meta_info import MetaInfo, meta_info
from lockstep.server.openai import Envelope, Exchange, OpenAIRequest

_CHUNK = "chat.completion.chunk"


def _documented(required: str, **properties: dict[str, Any]) -> Meta:
    """`read_conversation` checks these objects; this only outlines them for the OpenAPI document."""
    return Meta(extra_json_schema={"required": required.split(), "properties": properties})


_MESSAGE = _documented("role", role={"enum": list(ROLES)}, content={"type": ["string", "array", "null"]})
_FUNCTION = {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}}
_TOOL = _documented("function", type={"const": "function"}, function=_FUNCTION)
MessageJson = Annotated[dict[str, Any], _MESSAGE]
ToolJson = Annotated[dict[str, Any], _TOOL]


class FunctionName(Struct):
    name: str


class NamedChoice(Struct):
    function: FunctionName


class ChatRequest(OpenAIRequest, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = UNBUILT | {"input_ids": "a chat prompt given as ids (use /generate)"}

    messages: list[MessageJson]
    tools: list[ToolJson] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Meta(examples=list(EFFORTS))] | None = None
    task: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    return_meta_info: bool = False

    async def conversation(self, call: Call) -> Conversation:
        messages = self.messages
        limits.at_most("the number of messages", len(messages), limits.MAX_MESSAGES)
        if self.task and messages:
            messages = [*messages[:-1], messages[-1] | {"task": self.task}]
        return await asyncio.to_thread(
            call.frontend.text.dialect.read,
            messages,
            None if self.tool_choice == "none" else self.tools,  # A model that is shown tools calls them.
            self.chat_template_kwargs,
            thinking=self.thinking,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )

    @property
    def choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedChoice):  # Exactly one call, as with OpenAI.
            return ToolChoice("required", self.tool_choice.function.name, parallel=False)
        return ToolChoice(self.tool_choice, None, self.parallel_tool_calls)


class Function(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCall(Struct, omit_defaults=True):
    """In a stream, only the first part of a call has its id, type and name."""

    index: int
    function: Function
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class TokenLogprob(Struct):
    token: str
    bytes: list[int]
    logprob: float
    top_logprobs: "list[TokenLogprob] | UnsetType" = UNSET


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatChoice(Struct, kw_only=True):
    index: int
    message: Message | UnsetType = UNSET
    delta: Message | UnsetType = UNSET  # In a stream, in place of `message`.
    logprobs: ChatLogprobs | None = None
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None = None
    matched_stop: str | int | None = None
    meta_info: MetaInfo | UnsetType = UNSET


async def chat(call: Call, body: ChatRequest) -> object:
    """Answer a conversation."""
    batch = call.admit(1, body.n, stream=body.stream)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    chat_job = await call.frontend.prepare.chat(
        await body.conversation(call),
        body.sampling_params(max_tokens, call.frontend.text.chat_sampling),
        body.choice,
        LogprobQuery(num_top=body.top_logprobs),
        separate_reasoning=body.separate_reasoning,
    )
    exchange = Exchange(call, body, batch, [chat_job.job])
    views = [_View(call, body, chat_job, reply) for reply in batch.replies]

    async def events() -> AsyncIterator[Envelope[ChatChoice]]:
        async for reply in batch.changes():
            for choice in views[reply.index].deltas():
                yield exchange.event(_CHUNK, choice)
        for event in exchange.closing_events(_CHUNK):
            yield event

    if body.stream:
        return events()
    return exchange.whole("chat.completion", await batch.render(lambda: [view.whole() for view in views]))


class _View:
    """A reply as one choice, or as the choices of a stream."""

    def __init__(self, call: Call, body: ChatRequest, chat_job: ChatJob, reply: Reply) -> None:
        self._call, self._body, self._reply = call, body, reply
        self._reader = ChatReader(chat_job)
        self._unsent_reasoning = ""

    def whole(self) -> ChatChoice:
        reply = self._reply
        parts = self._reader.feed(reply.text, final=True)
        content = parts.content or (None if parts.calls else "")
        message = Message("assistant", content, parts.reasoning or None, _tool_calls(parts.calls))
        return self._finish(ChatChoice(index=reply.index, message=message, logprobs=self._logprobs(reply.tokens)))

    def deltas(self) -> Iterator[ChatChoice]:
        # Read before the first yield: the reply goes on growing while an event is being sent.
        index, delta, is_last = self._reply.index, self._reply.read(), self._reply.finish_reason is not None
        parts = self._reader.feed(delta.text, final=is_last)
        reasoning, self._unsent_reasoning = self._unsent_reasoning + parts.reasoning, ""
        if not (self._body.stream_reasoning or parts.content or parts.calls or is_last):
            reasoning, self._unsent_reasoning = "", reasoning
        # One kind per event: many clients look no further than the first that they find.
        messages = [
            message
            for message in (
                Message(reasoning_content=reasoning or None),
                Message(content=parts.content or None),
                *(Message(tool_calls=_tool_calls([call])) for call in parts.calls),
            )
            if message != Message()
        ]
        logprobs = self._logprobs(delta.tokens) if delta.tokens else None
        if delta.is_first:
            yield ChatChoice(index=index, delta=Message("assistant", ""))
        for message in messages or ([Message()] if logprobs else []):
            yield ChatChoice(index=index, delta=message, logprobs=logprobs)
            logprobs = None
        if is_last:
            yield self._finish(ChatChoice(index=index, delta=Message()))

    def _finish(self, choice: ChatChoice) -> ChatChoice:
        if self._reply.finish_reason == "stop" and self._reader.has_calls:
            choice.finish_reason = "tool_calls"
        else:
            choice.finish_reason, choice.matched_stop = self._reply.finish_reason, self._reply.matched_stop
        if self._body.return_meta_info:
            choice.meta_info = meta_info(self._reply, self._call.service.settings.weight_version)
        return choice

    def _logprobs(self, tokens: Sequence[Scored]) -> ChatLogprobs | None:
        if not (self._body.logprobs or self._body.top_logprobs):
            return None
        tokenizer = self._call.frontend.text.tokenizer
        content = [_token_logprob(tokenizer, scored.token, scored.logprob) for scored in tokens]
        for entry, scored in zip(content, tokens, strict=True):
            entry.top_logprobs = [_token_logprob(tokenizer, *pair) for pair in scored.top]
        return ChatLogprobs(content)


def _token_logprob(tokenizer: Tokenizer, token: int, logprob: float) -> TokenLogprob:
    return TokenLogprob(tokenizer.token_text(token), list(tokenizer.token_bytes(token)), logprob)


def _tool_calls(calls: Sequence[CallDelta]) -> list[ToolCall] | None:
    return [
        ToolCall(call.index, Function(call.arguments))
        if call.name is None
        else ToolCall(call.index, Function(call.arguments, call.name), f"call_{secrets.token_hex(12)}", "function")
        for call in calls
    ] or None
