"""`lockstep.Engine`: the server's engine as a blocking Python API."""

import asyncio
import concurrent.futures
import dataclasses
import os
import threading
import uuid
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar, overload

import msgspec

from lockstep.frontend.frontend import Frontend
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.prepare import ChatReader, ToolChoice
from lockstep.frontend.reply import Reply
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol.errors import EngineError, RequestError, SettingsError
from lockstep.protocol.settings import Settings

T = TypeVar("T")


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
    reasoning: str = ""  # This and `tool_calls` are filled by `chat`, and are then not part of `text`.
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The next part of a streamed reply. The chunks add up to the `Completion`."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None  # Set on the last chunk.


class Engine:
    """Loads a model in a child process. Calls from several threads share its batches.

    `settings` are the fields behind the server's flags, such as `dtype="float32"` or `speculative_algorithm="NEXTN"`.
    """

    def __init__(self, model_path: str | os.PathLike[str], **settings: Any) -> None:
        self._frontend = Frontend(*_split(settings | {"model_path": os.fspath(model_path)}))
        self._loop = _LoopThread(self._frontend)
        weakref.finalize(self, self._loop.stop).atexit = False  # At exit, the child notices by itself.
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
    def generate(self, prompt: str | list[int], params: SamplingParams | None = None) -> Completion: ...

    @overload
    def generate(
        self, prompt: list[str] | list[list[int]], params: SamplingParams | None = None
    ) -> list[Completion]: ...

    def generate(self, prompt: Any, params: SamplingParams | None = None) -> Completion | list[Completion]:
        """Continue a text or a list of token ids, or each of a list of those."""
        is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
        prompts = _checked(prompt if is_batch else [prompt], list[str | list[int]], "prompt")
        completions = self._loop.run(_generate(self._frontend, prompts, _checked_params(params)))
        return completions if is_batch else completions[0]

    def stream(self, prompt: str | list[int], params: SamplingParams | None = None) -> Generator[Chunk, None, None]:
        """`generate`, as the tokens come. Closing the generator aborts the request."""
        chunks = _stream(self._frontend, _checked(prompt, str | list[int], "prompt"), _checked_params(params))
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
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Completion:
        """Answer OpenAI-style messages. Without `params`, the model's sampling defaults apply, and no length limit."""
        text = self._frontend.text
        conversation = text.dialect.read(list(messages), list(tools or ()), chat_template_kwargs)
        params = _checked_params(params or SamplingParams(max_new_tokens=None, **text.chat_sampling))

        async def answer(frontend: Frontend) -> Completion:
            with frontend.admit() as batch:
                chat = await frontend.prepare.chat(conversation, params, ToolChoice())
                frontend.submit(batch, [chat.job], [uuid.uuid4().hex])
                (reply,) = await batch.finished()
            parts = ChatReader(chat).feed(reply.text, final=True)
            calls = tuple(ToolCall(name=call.name or "", arguments=call.arguments) for call in parts.calls)
            return dataclasses.replace(
                _completion(reply), text=parts.content, reasoning=parts.reasoning, tool_calls=calls
            )

        return self._loop.run(answer(self._frontend))


class _LoopThread:
    """The event loop that the front end lives on, and closes on."""

    def __init__(self, frontend: Frontend) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.RLock()  # Re-entrant, because the garbage collector may call `stop` or `start`.
        self._thread = threading.Thread(target=self._main, args=(frontend,), name="lockstep-engine", daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._stopped:
                coroutine.close()
                raise EngineError("the engine has been shut down")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.start(coroutine)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise EngineError("the engine has been shut down") from None
        finally:
            future.cancel()  # After Ctrl-C, this aborts the request.

    def stop(self) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        self._thread.join()

    def _main(self, frontend: Frontend) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
            runner.run(frontend.close())


async def _generate(frontend: Frontend, prompts: list[str | list[int]], params: SamplingParams) -> list[Completion]:
    with frontend.admit(len(prompts)) as batch:
        jobs = [await frontend.prepare.completion(prompt, params) for prompt in prompts]
        frontend.submit(batch, jobs, [uuid.uuid4().hex] * len(jobs))
        return list(map(_completion, await batch.finished()))


async def _stream(frontend: Frontend, prompt: str | list[int], params: SamplingParams) -> AsyncGenerator[Chunk, None]:
    with frontend.admit(stream_interval=1) as batch:
        frontend.submit(batch, [await frontend.prepare.completion(prompt, params)], [uuid.uuid4().hex])
        async for reply in batch.changes():
            assert reply.finish_reason != "abort"  # Nobody else knows its rid, and a failure raises.
            delta = reply.read()
            yield Chunk(
                text=delta.text,
                token_ids=[scored.token for scored in delta.tokens],
                logprobs=[scored.logprob for scored in delta.tokens],
                finish_reason=reply.finish_reason,
            )


async def _next(chunks: AsyncGenerator[Chunk, None]) -> Chunk | None:
    return await anext(chunks, None)


def _completion(reply: Reply) -> Completion:
    assert reply.finish_reason == "stop" or reply.finish_reason == "length"
    return Completion(
        text=reply.text,
        token_ids=reply.token_ids,
        logprobs=[scored.logprob for scored in reply.tokens],
        finish_reason=reply.finish_reason,
        matched_stop=reply.matched_stop,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        verify_passes=reply.acceptance.num_passes,
        accepted_drafts=reply.acceptance.num_accepted,
    )


def _split(given: dict[str, Any]) -> tuple[Settings, FrontendSettings]:
    core, front = ({field.name for field in dataclasses.fields(kind)} for kind in (Settings, FrontendSettings))
    if unknown := sorted(given.keys() - core - front):
        raise SettingsError(f"unknown settings: {', '.join(unknown)}")
    try:
        values = msgspec.to_builtins(given, enc_hook=os.fspath)
        return msgspec.convert(values, Settings), msgspec.convert(values, FrontendSettings)
    except (TypeError, msgspec.ValidationError) as error:
        raise SettingsError(f"invalid settings: {error}") from error


def _checked_params(params: SamplingParams | None) -> SamplingParams:
    checked: SamplingParams = _checked(params or SamplingParams(), SamplingParams, "params")
    return checked


def _checked(value: object, kind: Any, name: str) -> Any:
    """A copy of `value`, of the right type all the way down: the worker takes nothing else."""
    try:
        return msgspec.convert(msgspec.to_builtins(value), kind)
    except (TypeError, msgspec.ValidationError) as error:
        raise RequestError(f"{name} is invalid: {error}") from error
