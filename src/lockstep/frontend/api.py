"""`lockstep.Engine`: the server's engine as a Python API. docs/python.md is its manual."""

import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

from lockstep.frontend import arguments
from lockstep.frontend.arguments import ChatOptions, EachParams, GenerateOptions, Messages, Options, Params, Prompt
from lockstep.frontend.batches import BatchRun
from lockstep.frontend.calls import Call, Calls
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.loop_thread import LoopThread
from lockstep.frontend.results import Chunk, Completion, Score
from lockstep.frontend.trainer_api import TrainerApi
from lockstep.protocol.errors import EngineError, LockstepError

Prompts = list[str] | list[list[int]] | list[Prompt]


class Engine(TrainerApi):
    """Loads a model in a child process. Calls from several threads and tasks share its batches.

    `settings` are the fields behind the server's flags, such as `dtype="float32"` or `speculative_algorithm="NEXTN"`.

    One prompt gives one result, a list gives a list, and an iterator gives an iterator that reads it as it goes. A list
    with bad prompts raises `BatchError` once the others have run. With `return_exceptions`, each error is a result.
    """

    def __init__(self, model_path: str | os.PathLike[str], **settings: Any) -> None:
        self._frontend = Frontend(*arguments.split_settings(settings | {"model_path": os.fspath(model_path)}))
        self._calls = Calls(self._frontend)
        self._loop = LoopThread(on_stop=self._frontend.close)
        finalizer = weakref.finalize(self._calls, self._loop.stop)  # An iterator of results may outlive the engine.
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
    def generate(self, prompt: Prompt, params: Params = None, **options: Unpack[GenerateOptions]) -> Completion: ...

    @overload
    def generate(
        self, prompt: Prompts, params: EachParams = None, **options: Unpack[GenerateOptions]
    ) -> list[Completion]: ...

    @overload
    def generate(
        self, prompt: Iterator[Prompt], params: EachParams = None, **options: Unpack[GenerateOptions]
    ) -> Generator[Completion, None, None]: ...

    @overload
    def generate(
        self,
        prompt: Iterable[Prompt],
        params: EachParams = None,
        *,
        return_exceptions: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> Iterable[Completion | LockstepError]: ...

    def generate(self, prompt: Any, params: Any = None, *, return_exceptions: bool = False, **options: Any) -> Any:
        """Continue a text or a list of token ids, or each of many."""
        return self._generation(prompt, params, options).blocking(return_exceptions)

    @overload
    def chat(self, messages: Messages, params: Params = None, **options: Unpack[ChatOptions]) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], params: EachParams = None, **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...

    @overload
    def chat(
        self, messages: Iterator[Messages], params: EachParams = None, **options: Unpack[ChatOptions]
    ) -> Generator[Completion, None, None]: ...

    @overload
    def chat(
        self,
        messages: Iterable[Messages],
        params: EachParams = None,
        *,
        return_exceptions: Literal[True],
        **options: Unpack[ChatOptions],
    ) -> Iterable[Completion | LockstepError]: ...

    def chat(self, messages: Any, params: Any = None, *, return_exceptions: bool = False, **options: Any) -> Any:
        """Answer OpenAI-style messages. Without `params`, the model's sampling defaults apply, and no length limit."""
        return self._chat(messages, params, options).blocking(return_exceptions)

    @overload
    def score(self, prompt: Prompt, continuation: Prompt | None = None, **options: Unpack[Options]) -> Score: ...

    @overload
    def score(self, prompt: Prompt, continuation: Prompts, **options: Unpack[Options]) -> list[Score]: ...

    @overload
    def score(
        self, prompt: Prompts, continuation: Prompt | Iterable[Prompt] | None = None, **options: Unpack[Options]
    ) -> list[Score]: ...

    @overload
    def score(
        self,
        prompt: Iterator[Prompt],
        continuation: Prompt | Iterable[Prompt] | None = None,
        **options: Unpack[Options],
    ) -> Generator[Score, None, None]: ...

    @overload
    def score(
        self,
        prompt: Iterable[Prompt],
        continuation: Prompt | Iterable[Prompt] | None = None,
        *,
        return_exceptions: Literal[True],
        **options: Unpack[Options],
    ) -> Iterable[Score | LockstepError]: ...

    def score(self, prompt: Any, continuation: Any = None, *, return_exceptions: bool = False, **options: Any) -> Any:
        """The logprobs of `continuation` after `prompt`. Without one, those of the prompt from its second token on."""
        return self._scoring(prompt, continuation, options).blocking(return_exceptions)

    def stream(
        self, prompt: Prompt, params: Params = None, **options: Unpack[GenerateOptions]
    ) -> Generator[Chunk, None, None]:
        """`generate` for one prompt, as the tokens come. Closing the generator aborts the request."""
        return self._chunks(self._calls.generation(arguments.checked_options(options, GenerateOptions), prompt, params))

    def stream_chat(
        self, messages: Messages, params: Params = None, **options: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        """`chat` for one conversation, as the tokens come."""
        return self._chunks(self._calls.chat(arguments.checked_options(options, ChatOptions), messages, params))

    # The same for asyncio, on any event loop. Cancelling a task aborts its requests.

    @overload
    async def async_generate(
        self, prompt: Prompt, params: Params = None, **options: Unpack[GenerateOptions]
    ) -> Completion: ...

    @overload
    async def async_generate(
        self, prompt: Prompts, params: EachParams = None, **options: Unpack[GenerateOptions]
    ) -> list[Completion]: ...

    @overload
    async def async_generate(
        self,
        prompt: Iterable[Prompt],
        params: EachParams = None,
        *,
        return_exceptions: Literal[True],
        **options: Unpack[GenerateOptions],
    ) -> list[Completion | LockstepError]: ...

    async def async_generate(
        self, prompt: Any, params: Any = None, *, return_exceptions: bool = False, **options: Any
    ) -> Any:
        return await self._generation(prompt, params, options).awaited(return_exceptions)

    @overload
    async def async_chat(
        self, messages: Messages, params: Params = None, **options: Unpack[ChatOptions]
    ) -> Completion: ...

    @overload
    async def async_chat(
        self, messages: Sequence[Messages], params: EachParams = None, **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...

    @overload
    async def async_chat(
        self,
        messages: Iterable[Messages],
        params: EachParams = None,
        *,
        return_exceptions: Literal[True],
        **options: Unpack[ChatOptions],
    ) -> list[Completion | LockstepError]: ...

    async def async_chat(
        self, messages: Any, params: Any = None, *, return_exceptions: bool = False, **options: Any
    ) -> Any:
        return await self._chat(messages, params, options).awaited(return_exceptions)

    @overload
    async def async_score(
        self, prompt: Prompt, continuation: Prompt | None = None, **options: Unpack[Options]
    ) -> Score: ...

    @overload
    async def async_score(self, prompt: Prompt, continuation: Prompts, **options: Unpack[Options]) -> list[Score]: ...

    @overload
    async def async_score(
        self, prompt: Prompts, continuation: Prompt | Iterable[Prompt] | None = None, **options: Unpack[Options]
    ) -> list[Score]: ...

    @overload
    async def async_score(
        self,
        prompt: Iterable[Prompt],
        continuation: Prompt | Iterable[Prompt] | None = None,
        *,
        return_exceptions: Literal[True],
        **options: Unpack[Options],
    ) -> list[Score | LockstepError]: ...

    async def async_score(
        self, prompt: Any, continuation: Any = None, *, return_exceptions: bool = False, **options: Any
    ) -> Any:
        return await self._scoring(prompt, continuation, options).awaited(return_exceptions)

    def async_stream(
        self, prompt: Prompt, params: Params = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[Chunk, None]:
        return self._async_chunks(
            self._calls.generation(arguments.checked_options(options, GenerateOptions), prompt, params)
        )

    def async_stream_chat(
        self, messages: Messages, params: Params = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Chunk, None]:
        return self._async_chunks(self._calls.chat(arguments.checked_options(options, ChatOptions), messages, params))

    # Both forms run these.

    def _generation(self, prompt: object, params: object, given: dict[str, Any]) -> BatchRun[Completion]:
        options = arguments.checked_options(given, GenerateOptions)
        batch = arguments.paired(arguments.prompt_batch(prompt), arguments.params_batch(params), "params")
        make_call = partial(self._calls.generation, options)
        return BatchRun(self._frontend, self._loop, batch, make_call, self._calls.complete, options.get("use_tqdm"))

    def _chat(self, messages: object, params: object, given: dict[str, Any]) -> BatchRun[Completion]:
        options = arguments.checked_options(given, ChatOptions)
        batch = arguments.paired(arguments.conversation_batch(messages), arguments.params_batch(params), "params")
        make_call = partial(self._calls.chat, options)
        return BatchRun(self._frontend, self._loop, batch, make_call, self._calls.complete, options.get("use_tqdm"))

    def _scoring(self, prompt: object, continuation: object, given: dict[str, Any]) -> BatchRun[Score]:
        options = arguments.checked_options(given, Options)
        batch = arguments.with_continuations(arguments.prompt_batch(prompt), arguments.prompt_batch(continuation))
        make_call = partial(self._calls.scoring, options)
        return BatchRun(self._frontend, self._loop, batch, make_call, self._calls.score, options.get("use_tqdm"))

    def _chunks(self, call: Call) -> Generator[Chunk, None, None]:
        chunks = self._calls.stream(call)
        try:
            while chunk := self._loop.run(_next(chunks)):
                yield chunk
        finally:
            with suppress(EngineError):
                self._loop.start(chunks.aclose())

    async def _async_chunks(self, call: Call) -> AsyncGenerator[Chunk, None]:
        chunks = self._calls.stream(call)
        try:
            while chunk := await self._loop.async_result(self._loop.start(_next(chunks))):
                yield chunk
        finally:
            with suppress(EngineError):
                self._loop.start(chunks.aclose())


async def _next(chunks: AsyncGenerator[Chunk, None]) -> Chunk | None:
    return await anext(chunks, None)
