"""From a prompt or a conversation to a checked `Job`. The slow parts run on threads, off the event loop."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from lockstep.chat.formats import Conversation, Prompt, ThinkState
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.chat.grammar import grammar_text
from lockstep.chat.grammar_checker import GrammarChecker
from lockstep.chat.parsers import Delta, ReasoningFormat, ReplyParser, ToolFormat
from lockstep.chat.stops import Stops
from lockstep.frontend import limits
from lockstep.frontend.params import SamplingParams, as_list
from lockstep.frontend.reply import Job, Thinking
from lockstep.frontend.text import TextModel
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import EngineInfo, Grammar, LogprobQuery, Request, Sampling, check_request

T = TypeVar("T")

_GREEDY_BELOW = 1e-6
_LONG_TEXT_CHARS = 1 << 16
_NUM_LONG_TEXT_THREADS = 2
_NO_LOGPROBS = LogprobQuery()


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # Or "none" or "required".
    name: str | None = None  # The one tool that a required call must use.
    parallel: bool = True


@dataclass(frozen=True)
class ChatJob:
    job: Job
    reasoning: ReasoningFormat | None
    tools: ToolFormat | None
    think_state: ThinkState
    parallel_calls: bool


class ChatReader:
    """Splits the text of one choice into reasoning, content and tool calls."""

    def __init__(self, chat: ChatJob) -> None:
        self._parser = ReplyParser(chat.reasoning, chat.tools, chat.think_state)
        self._parallel_calls = chat.parallel_calls

    @property
    def has_calls(self) -> bool:
        return self._parser.num_calls > 0

    def feed(self, text: str, *, final: bool) -> Delta:
        delta = self._parser.feed(text, final=final)
        return delta if self._parallel_calls else replace(delta, calls=tuple(c for c in delta.calls if not c.index))


class Preparer:
    def __init__(self, text: TextModel, info: EngineInfo, *, truncate: bool) -> None:
        self._text, self._info, self._truncate = text, info, truncate
        self._eos_ids = tuple(id for id in text.eos_ids if id < info.vocab_size)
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
        ids = await self.on_thread(len(prompt), lambda: self._encode(prompt)) if isinstance(prompt, str) else prompt
        grammar = await self._grammar(params.grammars(), thinks)
        job = await asyncio.to_thread(self._job, ids, params, logprobs, grammar, return_first_draft)
        return replace(job, thinking=self._thinking(is_open=True)) if thinks else job

    async def chat(
        self,
        conversation: Conversation,
        params: SamplingParams,
        choice: ToolChoice,
        logprobs: LogprobQuery = _NO_LOGPROBS,
        *,
        separate_reasoning: bool = True,
    ) -> ChatJob:
        params.check_sizes()
        dialect, grammars = self._text.dialect, params.grammars()
        if choice.mode == "required":
            if grammars:
                raise RequestError(f"a forced tool_choice cannot be combined with {next(iter(grammars))}")
            grammars = {"tool_choice": await asyncio.to_thread(self._call_grammar, conversation, choice)}
        prompt = await asyncio.to_thread(dialect.render, conversation)
        ids, state = await self.on_thread(prompt.num_chars, lambda: self._encode_chat(prompt)), prompt.think_state
        reasoning = dialect.reasoning
        thinks = reasoning.expects_reasoning(state) if reasoning else state == "open"
        job = await asyncio.to_thread(self._job, ids, params, logprobs, await self._grammar(grammars, thinks), False)
        is_open = state == "open" or bool(thinks and reasoning and reasoning.may_omit_tag)
        thinking = self._thinking(is_open) if reasoning else None
        return ChatJob(
            replace(job, skipped=job.skipped - dialect.marker_ids, thinking=thinking),
            reasoning if separate_reasoning else None,
            dialect.tools if conversation.all_tools and choice.mode != "none" else None,
            state,
            choice.parallel,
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
        limit = self._info.max_request_tokens
        if not self._truncate and len(text) > _LONG_TEXT_CHARS and self._text.tokenizer.exceeds(text, limit):
            pooled = limit != self._info.settings.context_length
            room = "the cache pool (--max-total-tokens)" if pooled else "the context length"
            raise RequestError(f"the prompt's {len(text)} characters cannot fit {room} of {limit} tokens")

    @cached_property
    def _grammars(self) -> GrammarChecker:
        tokenizer = self._text.tokenizer
        checker = GrammarChecker(tokenizer.source, [id for id in self._text.eos_ids if id < tokenizer.size])
        self._cleanup.callback(checker.close)
        return checker

    def _thinking(self, is_open: bool) -> Thinking | None:
        start, end = map(self._text.tokenizer.token_id, (THINK, THINK_END))
        return None if end is None else Thinking(start, end, is_open)

    def _call_grammar(self, conversation: Conversation, choice: ToolChoice) -> str:
        if not conversation.all_tools:
            raise RequestError("a forced tool_choice needs tools")
        if not (tools := self._text.dialect.tools):
            raise RequestError("a forced tool_choice needs a server started with --tool-call-parser")
        token_id = self._text.tokenizer.token_id
        return tools.grammar(conversation.all_tools, token_id, name=choice.name, parallel=choice.parallel)

    async def _grammar(self, asked: Mapping[str, str | dict[str, Any]], thinks: bool) -> Grammar | None:
        if not asked:
            return None
        ((kind, value),) = asked.items()
        after_token = self._text.tokenizer.token_id(THINK_END) if thinks else None
        if thinks and after_token is None:
            raise RequestError(f"{kind} cannot wait for the reasoning to end: {THINK_END} is not a single token")
        return Grammar(await self._grammars.compile(kind, grammar_text(kind, value)), after_token)

    def _job(
        self, ids: list[int], params: SamplingParams, logprobs: LogprobQuery, grammar: Grammar | None, first_draft: bool
    ) -> Job:
        if grammar and params.ignore_eos:
            raise RequestError("ignore_eos cannot be combined with a grammar, which ends the reply")
        limit, max_new_tokens = self._info.max_request_tokens, params.max_new_tokens
        if self._truncate:
            ids = ids[: limit - 1]
        if max_new_tokens is None or (self._truncate and len(ids) + max_new_tokens > limit):
            max_new_tokens = max(limit - len(ids), 1)
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            min_new_tokens=params.min_new_tokens,
            temperature=0.0 if 0 < params.temperature < _GREEDY_BELOW else params.temperature,
            top_k=-1 if params.top_k >= self._info.vocab_size else params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias,
            stop_token_ids=tuple(
                dict.fromkeys((*params.stop_token_ids, *(() if params.ignore_eos else self._eos_ids)))
            ),
            grammar=grammar,
            seed=params.sampling_seed,
        )
        request = Request(id="", input_ids=ids, sampling=sampling, logprobs=logprobs, return_first_draft=first_draft)
        check_request(request, self._info)
        tokenizer = self._text.tokenizer if params.stop or params.stop_regex else self._text.optional_tokenizer
        return Job(
            request=request,
            stops=Stops(as_list(params.stop), as_list(params.stop_regex), keep=params.no_stop_trim),
            skipped=tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset(),
        )
