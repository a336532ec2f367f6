"""From a prompt or a conversation to a checked `Job`. The slow parts run on threads, off the event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from lockstep.chat.formats import Conversation, Prompt, ThinkState
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.chat.grammar import grammar_text
from lockstep.chat.grammar_checker import GrammarChecker
from lockstep.chat.parsers import ReasoningFormat, ToolFormat
from lockstep.chat.stops import Stops
from lockstep.frontend import limits
from lockstep.frontend.context import ContextOverflowError
from lockstep.frontend.params import SamplingParams, as_list
from lockstep.frontend.query import ChatQuery
from lockstep.frontend.query import ToolChoice as ToolChoice
from lockstep.frontend.reply import Job, Thinking
from lockstep.frontend.text import TextModel
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import (
    EngineInfo,
    Grammar,
    LogprobQuery,
    Request,
    SamplerFields,
    Sampling,
    check_request,
)

T = TypeVar("T")

_LONG_TEXT_CHARS = 1 << 16
_NUM_LONG_TEXT_THREADS = 2
_NO_LOGPROBS = LogprobQuery()


@dataclass(frozen=True)
class ChatJob:
    """A job, and how to split its replies into reasoning, content and tool calls."""

    job: Job
    reasoning: ReasoningFormat | None
    tools: ToolFormat | None
    think_state: ThinkState
    parallel_calls: bool


class Preparer:
    def __init__(self, text: TextModel, info: EngineInfo, *, truncate: bool) -> None:
        self._text = text
        self._info = info
        self._truncate = truncate
        self._eos_ids = tuple(token for token in text.eos_ids if token < info.vocab_size)
        # Threads of their own, so that long texts cannot take all of those that short requests need.
        self._long_texts = ThreadPoolExecutor(_NUM_LONG_TEXT_THREADS, "lockstep-long-text")
        self._cleanup = ExitStack()
        self._cleanup.callback(self._long_texts.shutdown, wait=False, cancel_futures=True)

    def close(self) -> None:
        self._cleanup.close()

    async def on_thread(self, num_chars: int, work: Callable[[], T]) -> T:
        """Run work whose cost grows with a text of `num_chars` characters."""
        threads = self._long_texts if num_chars > _LONG_TEXT_CHARS else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def completion(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        logprobs: LogprobQuery = _NO_LOGPROBS,
        *,
        return_first_draft: bool = False,
        thinks: bool = False,
    ) -> Job:
        """With `thinks`, the reply opens with reasoning, which is counted and which a grammar waits for."""
        params.check_sizes()
        if isinstance(prompt, str):
            ids = await self.on_thread(len(prompt), lambda: self._encode(prompt))
        else:
            ids = prompt
        grammar = await self._grammar(params.grammars(), thinks)
        job = await asyncio.to_thread(self._job, ids, params, logprobs, grammar, return_first_draft=return_first_draft)
        if thinks:
            job = replace(job, thinking=self._thinking(is_open=True))
        return job

    async def conversation(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, **options: Any
    ) -> Conversation:
        """`Dialect.read`, for messages and tools in OpenAI's shape."""
        limits.at_most("the number of messages", len(messages), limits.MAX_MESSAGES)
        return await asyncio.to_thread(self._text.dialect.read, messages, tools, **options)

    async def chat_ids(self, conversation: Conversation, choice: ToolChoice) -> list[int]:
        """The prompt of a chat, whether or not it fits the context."""
        prompt = await asyncio.to_thread(self._text.dialect.render, _as_shown(conversation, choice))
        limits.at_most("the number of characters in the prompt", prompt.num_chars, limits.MAX_PROMPT_CHARS)
        return await self.on_thread(prompt.num_chars, lambda: self._text.dialect.tokenize(prompt))

    async def chat(self, query: Any, *older: Any) -> ChatJob:
        if older:
            query = ChatQuery(conversation=query, params=older[0], tool_choice=older[1])
        params = query.params
        choice = query.tool_choice
        conversation = _as_shown(query.conversation, choice)
        params.check_sizes()
        dialect = self._text.dialect
        grammars = params.grammars()
        if query.answer_format:
            grammars = {"json_schema": query.answer_format.schema}
        if choice.mode == "required":
            if grammars:
                raise RequestError(f"a forced tool_choice cannot be combined with {next(iter(grammars))}")
            grammars = {"tool_choice": await asyncio.to_thread(self._call_grammar, conversation, choice)}

        prompt = await asyncio.to_thread(dialect.render, conversation)
        ids = await self.on_thread(prompt.num_chars, lambda: self._encode_chat(prompt))
        thinks = prompt.think_state == "open"
        thinking = None
        if dialect.reasoning:
            thinks = dialect.reasoning.expects_reasoning(prompt.think_state)
            thinking = self._thinking(is_open=dialect.reasoning.starts_inside(prompt.think_state))
        grammar = await self._grammar(grammars, thinks)
        num_free_tokens = self._info.max_request_tokens - len(ids)
        if num_free_tokens < 1 and not self._truncate:
            raise ContextOverflowError(self._info, len(ids))
        if params.max_new_tokens is not None and params.max_new_tokens > num_free_tokens:
            params = msgspec.structs.replace(params, max_new_tokens=None)
        job = await asyncio.to_thread(self._job, ids, params, query.logprobs, grammar)

        may_call = bool(conversation.all_tools) and choice.mode != "none"
        return ChatJob(
            job=replace(job, skipped=job.skipped - dialect.marker_ids, thinking=thinking),
            reasoning=dialect.reasoning if query.separate_reasoning else None,
            tools=dialect.tools if may_call else None,
            think_state=prompt.think_state,
            parallel_calls=choice.parallel,
        )

    def _encode(self, text: str) -> list[int]:
        self._check_length(text)
        return self._text.tokenizer.encode(text)

    def _encode_chat(self, prompt: Prompt) -> list[int]:
        self._check_length(prompt.text)
        return self._text.dialect.tokenize(prompt)

    def _check_length(self, text: str) -> None:
        """Refuses a prompt that is far too long without tokenising all of it."""
        limits.at_most("the number of characters in the prompt", len(text), limits.MAX_PROMPT_CHARS)
        if self._truncate or len(text) <= _LONG_TEXT_CHARS:
            return
        if self._text.tokenizer.exceeds(text, self._info.max_request_tokens):
            raise RequestError(f"the prompt's {len(text)} characters cannot fit {self._info.describe_request_limit()}")

    @cached_property
    def _grammar_checker(self) -> GrammarChecker:
        tokenizer = self._text.tokenizer
        checker = GrammarChecker(tokenizer.source, [token for token in self._text.eos_ids if token < tokenizer.size])
        self._cleanup.callback(checker.close)
        return checker

    def _thinking(self, *, is_open: bool) -> Thinking | None:
        end = self._text.tokenizer.token_id(THINK_END)
        if end is None:
            return None
        return Thinking(self._text.tokenizer.token_id(THINK), end, is_open)

    def _call_grammar(self, conversation: Conversation, choice: ToolChoice) -> str:
        if not conversation.all_tools:
            raise RequestError("a forced tool_choice needs tools")
        tool_format = self._text.dialect.tools
        if tool_format is None:
            raise RequestError("a forced tool_choice needs a server started with --tool-call-parser")
        token_id = self._text.tokenizer.token_id
        name = choice.allowed[0] if choice.allowed else None
        return tool_format.grammar(conversation.all_tools, token_id, name=name, parallel=choice.parallel)

    async def _grammar(self, grammars: Mapping[str, str | dict[str, Any]], thinks: bool) -> Grammar | None:
        """`grammars` has at most one entry, under the name of the request's field."""
        if not grammars:
            return None
        kind, value = next(iter(grammars.items()))
        after_token = self._text.tokenizer.token_id(THINK_END) if thinks else None
        if thinks and after_token is None:
            raise RequestError(f"{kind} cannot wait for the reasoning to end: {THINK_END} is not a single token")
        return Grammar(await self._grammar_checker.compile(kind, grammar_text(kind, value)), after_token)

    def _job(
        self,
        ids: list[int],
        params: SamplingParams,
        logprobs: LogprobQuery,
        grammar: Grammar | None,
        *,
        return_first_draft: bool = False,
    ) -> Job:
        if self._truncate:
            ids = ids[: self._info.max_request_tokens - 1]
        request = Request(
            id="",  # Each choice gets one when it is submitted.
            input_ids=ids,
            sampling=self._sampling(params, len(ids), grammar),
            logprobs=logprobs,
            return_first_draft=return_first_draft,
        )
        check_request(request, self._info)
        needs_text = bool(params.stop or params.stop_regex)
        tokenizer = self._text.tokenizer if needs_text else self._text.optional_tokenizer
        return Job(
            request=request,
            stops=Stops(as_list(params.stop), as_list(params.stop_regex), keep=params.no_stop_trim),
            skipped=tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset(),
        )

    def _sampling(self, params: SamplingParams, num_prompt_tokens: int, grammar: Grammar | None) -> Sampling:
        if grammar and params.ignore_eos:
            raise RequestError("ignore_eos cannot be combined with a grammar, which ends the reply")
        num_free_tokens = self._info.max_request_tokens - num_prompt_tokens
        max_new_tokens = params.max_new_tokens
        if max_new_tokens is None or (self._truncate and max_new_tokens > num_free_tokens):
            max_new_tokens = max(num_free_tokens, 1)
        stop_token_ids = list(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids += self._eos_ids
        sampler_fields = {name: getattr(params, name) for name in SamplerFields.__struct_fields__}
        if params.top_k >= self._info.vocab_size:  # It may be too large a number to send to the worker.
            sampler_fields["top_k"] = -1
        return Sampling(
            **sampler_fields,
            max_new_tokens=max_new_tokens,
            min_new_tokens=params.min_new_tokens,
            stop_token_ids=tuple(dict.fromkeys(stop_token_ids)),
            grammar=grammar,
            seed=params.sampling_seed,
        )


def _as_shown(conversation: Conversation, choice: ToolChoice) -> Conversation:
    """A model that is shown tools calls them."""
    return replace(conversation, tools=()) if choice.mode == "none" else conversation
