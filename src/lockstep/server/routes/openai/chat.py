"""`/v1/chat/completions`."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from lockstep.chat.formats import EFFORTS, Conversation
from lockstep.chat.formats.conversation import ROLES
from lockstep.chat.parsers import CallDelta
from lockstep.frontend import limits
from lockstep.frontend.events import ReplyEvent, stream_events, whole_replies
from lockstep.frontend.query import ChatQuery, ToolChoice
from lockstep.protocol.messages import LogprobQuery, Scored
from lockstep.server.body import UNBUILT
from lockstep.server.endpoint import RequestContext
from lockstep.server.meta_info import MetaInfo, meta_info
from lockstep.server.routes.openai.envelope import EnvelopeWriter
from lockstep.server.routes.openai.request import OpenAIRequest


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

    async def conversation(self, context: RequestContext) -> Conversation:
        messages = self.messages
        limits.at_most("the number of messages", len(messages), limits.MAX_MESSAGES)
        if self.task and messages:
            messages = [*messages[:-1], messages[-1] | {"task": self.task}]
        return await asyncio.to_thread(
            context.frontend.text.dialect.read,
            messages,
            None if self.tool_choice == "none" else self.tools,  # A model that is shown tools calls them.
            self.chat_template_kwargs,
            thinking=self.thinking,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )

    @property
    def chosen_tools(self) -> ToolChoice:
        if isinstance(self.tool_choice, NamedChoice):  # Exactly one call, as with OpenAI.
            return ToolChoice.named(self.tool_choice.function.name)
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


async def chat(context: RequestContext, body: ChatRequest) -> object:
    """Answer a conversation."""
    frontend = context.frontend
    group = context.admit(1, body.n, stream=body.stream)
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    query = ChatQuery(
        conversation=await body.conversation(context),
        params=body.sampling_params(max_tokens, defaults=frontend.text.chat_sampling),
        tool_choice=body.chosen_tools,
        logprobs=LogprobQuery(num_top=body.top_logprobs),
        separate_reasoning=body.separate_reasoning,
    )
    chat_job = await frontend.prepare.chat(query)
    envelopes = EnvelopeWriter(context, body, group, "chat.completion.chunk" if body.stream else "chat.completion")
    frontend.submit(group, [chat_job.job], envelopes.rids(1))
    writer = _ChoiceWriter(context, body)

    async def choices() -> AsyncIterator[ChatChoice]:
        async for event in stream_events(group, chat_job):
            for choice in writer.deltas(event):
                yield choice

    if body.stream:
        return envelopes.stream(choices())
    return envelopes.whole(await whole_replies(group, writer.whole, chat_job))


class _ChoiceWriter:
    """Writes reply events as choices."""

    def __init__(self, context: RequestContext, body: ChatRequest) -> None:
        self._body = body
        self._tokenizer = context.frontend.text.tokenizer
        self._weight_version = context.service.settings.weight_version
        self._held_reasoning: dict[int, str] = {}  # By choice, if the reasoning is to come in one piece.

    def whole(self, event: ReplyEvent) -> ChatChoice:
        message = Message(
            role="assistant",
            content=None if event.calls and not event.content else event.content,
            reasoning_content=event.reasoning or None,
            tool_calls=[_tool_call(call) for call in event.calls] or None,
        )
        choice = ChatChoice(index=event.reply.index, message=message, logprobs=self._logprobs(event.tokens))
        return self._with_finish(choice, event)

    def deltas(self, event: ReplyEvent) -> Iterator[ChatChoice]:
        index = event.reply.index
        if event.is_first:
            yield ChatChoice(index=index, delta=Message(role="assistant", content=""))
        messages = self._delta_messages(event)
        logprobs = self._logprobs(event.tokens) if event.tokens else None
        if logprobs and not messages:  # Markup has logprobs but no text.
            messages = [Message()]
        for position, message in enumerate(messages):
            yield ChatChoice(index=index, delta=message, logprobs=logprobs if position == 0 else None)
        if event.finish_reason:
            yield self._with_finish(ChatChoice(index=index, delta=Message()), event)

    def _delta_messages(self, event: ReplyEvent) -> list[Message]:
        """Each message holds one kind of part, since many clients look no further than the first that they find."""
        messages = []
        reasoning = self._held_reasoning.pop(event.reply.index, "") + event.reasoning
        reasoning_is_over = bool(event.content or event.calls or event.finish_reason)
        if not self._body.stream_reasoning and not reasoning_is_over:
            self._held_reasoning[event.reply.index] = reasoning
        elif reasoning:
            messages.append(Message(reasoning_content=reasoning))
        if event.content:
            messages.append(Message(content=event.content))
        messages += [Message(tool_calls=[_tool_call(call)]) for call in event.calls]
        return messages

    def _with_finish(self, choice: ChatChoice, event: ReplyEvent) -> ChatChoice:
        if event.finish_reason == "stop" and event.has_calls:
            choice.finish_reason = "tool_calls"
        else:
            choice.finish_reason = event.finish_reason
            choice.matched_stop = event.reply.matched_stop
        if self._body.return_meta_info:
            choice.meta_info = meta_info(event, self._weight_version)
        return choice

    def _logprobs(self, tokens: Sequence[Scored]) -> ChatLogprobs | None:
        if not (self._body.logprobs or self._body.top_logprobs):
            return None
        content = []
        for scored in tokens:
            entry = self._token_logprob(scored.token, scored.logprob)
            entry.top_logprobs = [self._token_logprob(token, logprob) for token, logprob in scored.top]
            content.append(entry)
        return ChatLogprobs(content)

    def _token_logprob(self, token: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(self._tokenizer.token_text(token), list(self._tokenizer.token_bytes(token)), logprob)


def _tool_call(call: CallDelta) -> ToolCall:
    if call.name is None:
        return ToolCall(call.index, Function(call.arguments))
    return ToolCall(call.index, Function(call.arguments, call.name), f"call_{secrets.token_hex(12)}", "function")
