"""Asking a server for text, whole or streamed, on any of three routes."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from lockstep.client.connection import Connection
from lockstep.client.errors import ServerError

Route = Literal["/v1/completions", "/v1/chat/completions", "/generate"]
COMPLETIONS: Route = "/v1/completions"
CHAT: Route = "/v1/chat/completions"
GENERATE: Route = "/generate"

Messages = tuple[dict[str, str], ...]
Prompt = str | list[int] | Messages  # Token ids are not for the chat route, and messages are for it alone.

_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}


@dataclass
class Generation:
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say.
    output_tokens: int = 0
    verify_passes: int = 0  # 0 without speculation, or if the server does not say.
    seconds: float = 0
    # For each event of a stream that brought output: seconds since the request was sent, and its number of tokens.
    arrivals: list[tuple[float, int]] = field(default_factory=list)

    @property
    def first_token_seconds(self) -> float:
        """Of a stream that brought output."""
        seconds, _ = self.arrivals[0]
        return seconds


def accept_length(replies: Iterable[tuple[int, int]]) -> float | None:
    """Tokens per verify pass, from (output tokens, verify passes). A reply's first token is the prefill's."""
    verified_tokens = 0
    verify_passes = 0
    for num_tokens, num_passes in replies:
        if num_passes:
            verified_tokens += num_tokens - 1
            verify_passes += num_passes
    return verified_tokens / verify_passes if verify_passes else None


async def generate(
    connection: Connection, route: Route, prompt: Prompt, params: dict[str, Any], *, stream: bool = False
) -> Generation:
    """One attempt. `params` have OpenAI's names. A reply that is cut off or aborted is an error."""
    body = _body(connection, route, prompt, params, stream)
    reply = Generation()
    began = time.perf_counter()
    kind: type[_OpenAIEvent | _SGLangEvent] = _SGLangEvent if route == GENERATE else _OpenAIEvent
    if stream:
        num_seen = 0
        async for event in connection.events(route, kind, body):
            has_text = event.add_to(reply)
            if isinstance(event, _OpenAIEvent) and not event.choices:  # It only closes the stream with its usage.
                continue
            num_tokens = reply.output_tokens - num_seen
            if has_text and not reply.output_tokens:  # The server does not count as it goes.
                num_tokens = 1
            if num_tokens > 0:
                reply.arrivals.append((time.perf_counter() - began, num_tokens))
                num_seen += num_tokens
    else:
        whole = await connection.fetch(route, kind, body)
        if isinstance(whole, _OpenAIEvent) and not whole.choices:
            raise ServerError(f"{route}: the reply has no choices")
        whole.add_to(reply)
    reply.seconds = time.perf_counter() - began
    if reply.finish_reason in ("abort", "error"):
        raise ServerError(f"{route}: the server aborted the request")
    if stream and reply.finish_reason is None:
        raise ServerError(f"{route}: the stream ended before the reply did")
    return reply


def _body(connection: Connection, route: Route, prompt: Prompt, params: dict[str, Any], stream: bool) -> dict[str, Any]:
    if route == GENERATE:
        sampling = {_SGLANG_NAMES.get(name, name): value for name, value in params.items()}
        return {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": sampling,
            "stream": stream,
        }
    served = connection.served
    body: dict[str, Any] = {"model": served.model}
    if route == CHAT:
        body["messages"] = prompt if isinstance(prompt, tuple) else [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = prompt
    # Strict servers refuse keys that OpenAI does not define.
    if served.speaks_sglang:
        body["return_spec_tokens_details"] = True
    if stream:
        body["stream"] = True
        body["stream_options"] = {"include_usage": True}
        if served.speaks_sglang or served.owner == "vllm":
            body["stream_options"]["continuous_usage_stats"] = True
    return body | params


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Counts(Struct):
    """OpenAI's `usage`, or SGLang's `meta_info`."""

    prompt_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None
    cached_tokens: int | None = None
    completion_tokens: int = 0
    spec_verify_ct: int = 0
    finish_reason: dict[str, Any] | None = None


class _Choice(Struct):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    meta_info: _Counts | None = None


class _Extensions(Struct):
    spec_tokens_details: _Counts | None = None


class _OpenAIEvent(Struct):
    choices: list[_Choice]
    usage: _Counts | None = None
    sglext: _Extensions | None = None

    def add_to(self, reply: Generation) -> bool:
        """Returns whether the event brought text."""
        if self.sglext and self.sglext.spec_tokens_details:
            reply.verify_passes = self.sglext.spec_tokens_details.spec_verify_ct
        if self.usage:
            reply.prompt_tokens = self.usage.prompt_tokens
            reply.output_tokens = self.usage.completion_tokens
            if self.usage.prompt_tokens_details:
                reply.cached_tokens = self.usage.prompt_tokens_details.cached_tokens
        if not self.choices:
            return False
        choice = self.choices[0]
        if choice.meta_info:
            reply.cached_tokens = choice.meta_info.cached_tokens
        message = choice.message or choice.delta or _Message(choice.text)
        text = message.content or ""
        reasoning = message.reasoning_content or message.reasoning or ""
        reply.text += text
        reply.reasoning += reasoning
        reply.finish_reason = choice.finish_reason or reply.finish_reason
        return bool(text or reasoning)


class _SGLangEvent(Struct):
    text: str
    meta_info: _Counts

    def add_to(self, reply: Generation) -> bool:
        meta = self.meta_info
        before = reply.text
        reply.text = self.text
        reply.verify_passes = meta.spec_verify_ct
        reply.prompt_tokens = meta.prompt_tokens
        reply.cached_tokens = meta.cached_tokens
        reply.output_tokens = meta.completion_tokens
        reply.finish_reason = meta.finish_reason.get("type") if meta.finish_reason else None
        return reply.text != before
