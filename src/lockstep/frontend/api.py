"""`lockstep.Engine`: the server's engine as a blocking Python API."""

import dataclasses
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self, overload

import msgspec

from lockstep.frontend.context import ContextOverflowError as ContextOverflowError
from lockstep.frontend.events import ReplyEvent, stream_events, whole_replies
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.loop_thread import LoopThread
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.query import ChatQuery, Query, ToolChoice, per_prompt
from lockstep.frontend.text import FrontendSettings
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.errors import EngineError, RequestError, SettingsError
from lockstep.protocol.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    name: str
    arguments: str  # JSON.


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A whole reply. `token_ids` includes the token that stopped it; `text` leaves out the stop."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # The model's own, one per token: before temperature, penalties and bias.
    finish_reason: Literal["stop", "length"]
    matched_stop: str | int | None
    prompt_tokens: int
    cached_tokens: int
    verify_passes: int
    accepted_drafts: int
    seed: int  # As `sampling_seed`, it gives this reply again.
    truncation: Truncation | None = None  # What `allow_auto_truncate` took out of the prompt.
    reasoning_tokens: int = 0
    reasoning: str = ""  # This and `tool_calls` are filled by `chat`, and are then not part of `text`.
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The next part of a streamed reply. The chunks add up to the `Completion`."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None  # Set on the last chunk.
    seed: int
    truncation: Truncation | None = None


class Engine:
    """Loads a model in a child process. Calls from several threads share its batches.

    `settings` are the fields behind the server's flags, such as `dtype="float32"` or `speculative_algorithm="NEXTN"`.
    """

    def __init__(self, model_path: str | os.PathLike[str], **settings: Any) -> None:
        self._frontend = Frontend(*_split_settings(settings | {"model_path": os.fspath(model_path)}))
        self._loop = LoopThread(on_stop=self._frontend.close)
        finalizer = weakref.finalize(self, self._loop.stop)
        finalizer.atexit = False  # At exit, the child notices by itself.
        try:
            self._loop.run(self._frontend.start())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child process. Calls in progress raise `EngineError`."""
        self._loop.stop()
        self._loop.join()

    @property
    def fingerprint(self) -> str:
        """Engines with the same fingerprint give the same tokens and logprobs for a greedy or seeded request."""
        return self._frontend.info.fingerprint

    @overload
    def generate(
        self,
        prompt: str | list[int],
        params: SamplingParams | None = None,
        *,
        priority: int | None = None,
        cache_salt: str = "",
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: list[str] | list[list[int]],
        params: SamplingParams | list[SamplingParams] | None = None,
        *,
        priority: int | None = None,
        cache_salt: str = "",
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Any,
        params: SamplingParams | list[SamplingParams] | None = None,
        *,
        priority: int | None = None,
        cache_salt: str = "",
    ) -> Completion | list[Completion]:
        """Continue a text or a list of token ids, or each of a list of those. `params` may then be a list too."""
        is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
        prompts = _checked(prompt if is_batch else [prompt], list[str | list[int]], "prompt")
        queries = [_query(entry, priority, cache_salt) for entry in per_prompt("params", params, len(prompts))]
        completions = self._loop.run(_generate(self._frontend, prompts, queries))
        return completions if is_batch else completions[0]

    def stream(
        self,
        prompt: str | list[int],
        params: SamplingParams | None = None,
        *,
        priority: int | None = None,
        cache_salt: str = "",
    ) -> Generator[Chunk, None, None]:
        """`generate`, as the tokens come. Closing the generator aborts the request."""
        query = _query(params, priority, cache_salt)
        chunks = _stream(self._frontend, _checked(prompt, str | list[int], "prompt"), query)
        try:
            while chunk := self._loop.run(_next(chunks)):
                yield chunk
        finally:
            with suppress(EngineError):
                self._loop.start(chunks.aclose())

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: Literal["auto", "none", "required"] = "auto",
        allowed_tools: Sequence[str] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        cache_salt: str = "",
    ) -> Completion:
        """Answer OpenAI-style messages. Without `params`, the model's sampling defaults apply, and no length limit."""
        text = self._frontend.text
        if params is None:
            params = SamplingParams(max_new_tokens=None, **text.chat_sampling)
        choice = ToolChoice(
            _checked(tool_choice, Literal["auto", "none", "required"], "tool_choice"),
            allowed=_checked(allowed_tools, tuple[str, ...] | None, "allowed_tools"),
            parallel=_checked(parallel_tool_calls, bool, "parallel_tool_calls"),
        )
        query = ChatQuery(
            conversation=text.dialect.read(list(messages), list(tools or ()), chat_template_kwargs),
            tool_choice=choice,
            **vars(_query(params, priority, cache_salt)),
        )
        return self._loop.run(_chat(self._frontend, query))


async def _generate(frontend: Frontend, prompts: list[str | list[int]], queries: list[Query]) -> list[Completion]:
    with frontend.admit(len(prompts)) as group:
        jobs = await frontend.prepare.completions(prompts, queries)
        frontend.submit(group, jobs)
        return await whole_replies(group, _completion)


async def _chat(frontend: Frontend, query: ChatQuery) -> Completion:
    with frontend.admit() as group:
        frontend.submit(group, [await frontend.prepare.chat(query)])
        (completion,) = await whole_replies(group, _completion)
        return completion


async def _stream(frontend: Frontend, prompt: str | list[int], query: Query) -> AsyncGenerator[Chunk, None]:
    with frontend.admit(stream_interval=1) as group:
        frontend.submit(group, [await frontend.prepare.completion(prompt, query)])
        async for event in stream_events(group):
            assert event.finish_reason != "abort"  # Nobody else knows its rid, and a failure raises.
            yield Chunk(
                text=event.content,
                token_ids=[scored.token for scored in event.tokens],
                logprobs=[scored.logprob for scored in event.tokens],
                finish_reason=event.finish_reason,
                seed=event.reply.seed,
                truncation=event.reply.job.truncation,
            )


async def _next(chunks: AsyncGenerator[Chunk, None]) -> Chunk | None:
    return await anext(chunks, None)


def _completion(event: ReplyEvent) -> Completion:
    assert event.finish_reason == "stop" or event.finish_reason == "length"
    reply = event.reply
    return Completion(
        text=event.content,
        token_ids=reply.token_ids,
        logprobs=[scored.logprob for scored in event.tokens],
        finish_reason=event.finish_reason,
        matched_stop=reply.matched_stop,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        verify_passes=reply.acceptance.num_passes,
        accepted_drafts=reply.acceptance.num_accepted,
        seed=reply.seed,
        truncation=reply.job.truncation,
        reasoning_tokens=reply.reasoning_tokens,
        reasoning=event.reasoning,
        tool_calls=tuple(ToolCall(name=call.name or "", arguments=call.arguments) for call in event.calls),
    )


def _split_settings(given: dict[str, Any]) -> tuple[Settings, FrontendSettings]:
    known = {field.name for kind in (Settings, FrontendSettings) for field in dataclasses.fields(kind)}
    unknown = sorted(given.keys() - known)
    if unknown:
        raise SettingsError(f"unknown settings: {', '.join(unknown)}")
    try:
        values = msgspec.to_builtins(given, enc_hook=os.fspath)
        return msgspec.convert(values, Settings), msgspec.convert(values, FrontendSettings)
    except (TypeError, msgspec.ValidationError) as error:
        raise SettingsError(f"invalid settings: {error}") from error


def _query(params: SamplingParams | None, priority: int | None, cache_salt: str) -> Query:
    return Query(
        params=_checked(params or SamplingParams(), SamplingParams, "params"),
        priority=_checked(priority, int | None, "priority"),
        cache_salt=_checked(cache_salt, str, "cache_salt"),
    )


def _checked(value: object, kind: Any, name: str) -> Any:
    """A copy of `value`, of the right type all the way down: the worker takes nothing else."""
    try:
        return msgspec.convert(msgspec.to_builtins(value), kind)
    except (TypeError, msgspec.ValidationError) as error:
        raise RequestError(f"{name} is invalid: {error}") from error
