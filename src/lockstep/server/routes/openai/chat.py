"""`/v1/chat/completions`."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from lockstep.chat.parsers import CallDelta
from lockstep.frontend.events import ReplyEvent, stream_events, whole_replies
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.messages import Scored
from lockstep.server.endpoint import RequestContext
from lockstep.server.long_json import long_list
from lockstep.server.meta_info import MetaInfo, meta_info
from lockstep.server.routes.openai.chat_request import ChatRequest
from lockstep.server.routes.openai.envelope import EnvelopeWriter, Extensions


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
    seed: int | UnsetType = UNSET  # With several choices: the seed that replays this one alone.
    truncation_details: Truncation | UnsetType = UNSET
    meta_info: MetaInfo | UnsetType = UNSET
    sglext: Extensions | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET  # vLLM's name. In a stream, the new ones.
    response_token_ids: list[int] | UnsetType = UNSET  # This and the next are SGLang's, and only in a whole reply.
    prompt_token_ids: list[int] | UnsetType = UNSET


async def chat(context: RequestContext, body: ChatRequest) -> object:
    """Answer a conversation."""
    body.check()
    frontend = context.frontend
    group = context.admit(1, body.n, stream=body.stream)
    job = await frontend.prepare.chat(await body.query(context))
    envelopes = EnvelopeWriter(context, body, group, "chat.completion.chunk" if body.stream else "chat.completion")
    frontend.submit(group, [job], envelopes.rids(1))
    writer = _ChoiceWriter(context, body, envelopes)

    async def choices() -> AsyncIterator[ChatChoice]:
        async for event in stream_events(group):
            for choice in writer.deltas(event):
                yield choice

    if body.stream:
        return envelopes.stream(choices())
    return envelopes.whole(await whole_replies(group, writer.whole))


class _ChoiceWriter:
    """Writes reply events as choices."""

    def __init__(self, context: RequestContext, body: ChatRequest, envelopes: EnvelopeWriter) -> None:
        self._body = body
        self._envelopes = envelopes
        self._tokenizer = context.frontend.text.tokenizer
        self._held_reasoning: dict[int, str] = {}  # By choice, if the reasoning is to come in one piece.

    def whole(self, event: ReplyEvent) -> ChatChoice:
        message = Message(
            role="assistant",
            content=None if event.calls and not event.content else event.content,
            reasoning_content=self._reasoning(event) or None,
            tool_calls=[_tool_call(call) for call in event.calls] or None,
        )
        choice = ChatChoice(index=event.reply.index, message=message, logprobs=self._logprobs(event.tokens))
        choice.token_ids = self._token_ids(event.tokens)
        choice.response_token_ids = self._token_ids(event.tokens)
        if self._body.returns_prompt_ids:
            choice.prompt_token_ids = long_list(event.reply.job.request.input_ids)
        return self._with_finish(choice, event)

    def deltas(self, event: ReplyEvent) -> Iterator[ChatChoice]:
        index = event.reply.index
        if event.is_first:
            yield ChatChoice(index=index, delta=Message(role="assistant", content=""))
        messages = self._delta_messages(event)
        logprobs = self._logprobs(event.tokens) if event.tokens else None
        token_ids = self._token_ids(event.tokens) if event.tokens else UNSET
        if (logprobs or token_ids) and not messages:  # Markup has tokens but no text.
            messages = [Message()]
        if messages:
            yield ChatChoice(index=index, delta=messages[0], logprobs=logprobs, token_ids=token_ids)
        for message in messages[1:]:
            yield ChatChoice(index=index, delta=message)
        if event.finish_reason:
            yield self._with_finish(ChatChoice(index=index, delta=Message()), event)

    def _delta_messages(self, event: ReplyEvent) -> list[Message]:
        """Each message holds one kind of part, since many clients look no further than the first that they find."""
        messages = []
        reasoning = self._held_reasoning.pop(event.reply.index, "") + self._reasoning(event)
        reasoning_is_over = bool(event.content or event.calls or event.finish_reason)
        if not self._body.stream_reasoning and not reasoning_is_over:
            self._held_reasoning[event.reply.index] = reasoning
        elif reasoning:
            messages.append(Message(reasoning_content=reasoning))
        if event.content:
            messages.append(Message(content=event.content))
        messages += [Message(tool_calls=[_tool_call(call)]) for call in event.calls]
        return messages

    def _reasoning(self, event: ReplyEvent) -> str:
        return event.reasoning if self._body.shows_reasoning else ""

    def _with_finish(self, choice: ChatChoice, event: ReplyEvent) -> ChatChoice:
        if event.finish_reason == "stop" and event.has_calls and not event.call_is_cut:
            choice.finish_reason = "tool_calls"
        else:
            choice.finish_reason = event.finish_reason
            choice.matched_stop = event.reply.matched_stop
        choice.seed = self._envelopes.own_seed(event.reply)
        choice.sglext = self._envelopes.own_extensions(event.reply)
        choice.truncation_details = event.reply.job.truncation or UNSET
        if self._body.return_meta_info:
            choice.meta_info = meta_info(event)
        return choice

    def _token_ids(self, tokens: Sequence[Scored]) -> list[int] | UnsetType:
        return long_list(scored.token for scored in tokens) if self._body.return_token_ids else UNSET

    def _logprobs(self, tokens: Sequence[Scored]) -> ChatLogprobs | None:
        if not (self._body.logprobs or self._body.top_logprobs):
            return None
        return ChatLogprobs(long_list(map(self._position, tokens), 1 + self._body.top_logprobs))

    def _position(self, scored: Scored) -> TokenLogprob:
        entry = self._token_logprob(scored.token, scored.logprob)
        entry.top_logprobs = [self._token_logprob(token, logprob) for token, logprob in scored.top]
        return entry

    def _token_logprob(self, token: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(self._tokenizer.token_text(token), list(self._tokenizer.token_bytes(token)), logprob)


def _tool_call(call: CallDelta) -> ToolCall:
    if call.name is None:
        return ToolCall(call.index, Function(call.arguments))
    return ToolCall(call.index, Function(call.arguments, call.name), f"call_{secrets.token_hex(12)}", "function")
