"""From a prompt or a conversation to a checked `Job`. The slow parts run on threads, off the event loop."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from lockstep.chat.formats import Conversation
from lockstep.chat.formats.markers import THINK, THINK_END
from lockstep.chat.parsers import ReasoningFormat
from lockstep.chat.stops import Stops
from lockstep.frontend import limits
from lockstep.frontend.context import reply_limit
from lockstep.frontend.encoding import EncodedPrompt, PromptEncoder
from lockstep.frontend.field_names import errors_naming
from lockstep.frontend.grammars import GrammarBuilder, same_grammar
from lockstep.frontend.job import Job, Parsing, Thinking
from lockstep.frontend.params import SamplingParams, as_list
from lockstep.frontend.query import ChatQuery, Query, ToolChoice
from lockstep.frontend.text import TextModel
from lockstep.frontend.token_cache import TokenCache
from lockstep.frontend.turns import Turns
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import (
    EngineInfo,
    Grammar,
    Request,
    SamplerFields,
    Sampling,
    ThinkingBudget,
    check_request,
)
from lockstep.protocol.seeds import SEED_BITS


class Preparer:
    def __init__(
        self, text: TextModel, info: EngineInfo, token_cache: TokenCache, turns: Turns, *, truncate: bool
    ) -> None:
        self._turns = turns
        self._text = text
        self._info = info
        self._truncate = truncate
        self._eos_ids = tuple(token for token in text.eos_ids if token < info.vocab_size)
        self._seeds = random.Random(info.settings.random_seed)
        self._encoder = PromptEncoder(text, info, token_cache)
        self._grammars = GrammarBuilder(text)

    def close(self) -> None:
        self._grammars.close()

    async def completions(
        self,
        prompts: Sequence[str | list[int]],
        queries: Sequence[Query],
        *,
        return_first_draft: bool = False,
        thinks: bool = False,
    ) -> list[Job]:
        """`completion` for a batch. A grammar that its prompts share is built once."""
        jobs: list[Job] = []
        for prompt, query in zip(prompts, queries, strict=True):
            grammar = jobs[0].request.sampling.grammar if jobs and same_grammar(query, queries[0]) else None
            jobs.append(
                await self.completion(
                    prompt, query, return_first_draft=return_first_draft, thinks=thinks, grammar=grammar
                )
            )
        return jobs

    async def completion(
        self,
        prompt: str | list[int],
        query: Query | SamplingParams,
        *,
        return_first_draft: bool = False,
        thinks: bool = False,
        grammar: Grammar | None = None,
    ) -> Job:
        """With `thinks`, the reply opens with reasoning, which is counted and which a grammar waits for.

        `grammar` is the query's, if it has been built already.
        """
        if isinstance(query, SamplingParams):
            query = Query(params=query)
        with errors_naming(query.field_names):
            query.check()
            seed = self._seed(query.params)
            encoded = await self._encoder.raw(prompt, query.cache_salt, truncate=self._truncate)
            max_new_tokens = reply_limit(self._info, len(encoded.ids), query.params, may_shorten=self._truncate)
            thinking = None
            if thinks or query.params.thinking_budget is not None:
                is_open = thinks or await asyncio.to_thread(self._encoder.think_state, encoded.ids) == "open"
                thinking = self._thinking(query.params, is_open=is_open, expected=True)
            grammar = grammar or await self._grammars.raw(query, thinks=thinks)
            sampling = self._sampling(query.params, max_new_tokens, seed, grammar, thinking)
            stops = await self._stops(query.params)
            return await asyncio.to_thread(self._job, query, encoded, sampling, stops, thinking, return_first_draft)

    async def scoring(self, prompt: str | list[int], continuation: str | list[int] | None, query: Query) -> Job:
        """A job that scores `continuation` or, without one, the prompt. Nothing is ever truncated.

        The two are tokenised apart, so that the continuation follows the tokens that generating would start from.
        """
        ids = (await self._encoder.raw(prompt, query.cache_salt, truncate=False)).ids
        if not ids:
            raise RequestError("the prompt is empty")
        start = 0
        if continuation is not None:
            start = len(ids) - 1
            ids = ids + await self._encoder.continuation(continuation, query.cache_salt)
        query = replace(query, logprobs=msgspec.structs.replace(query.logprobs, prompt_start=start))
        with errors_naming(query.field_names):
            query.check()
            reply_limit(self._info, len(ids), query.params, may_shorten=False)
            sampling = Sampling(max_new_tokens=0, seed=0)
            stops = await self._stops(query.params)
            return await asyncio.to_thread(self._job, query, EncodedPrompt(ids), sampling, stops, None)

    async def conversation(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, **options: Any
    ) -> Conversation:
        """`Dialect.read`, for messages and tools in OpenAI's shape."""
        limits.at_most("messages: the number of messages", len(messages), limits.MAX_MESSAGES)
        return await asyncio.to_thread(self._text.dialect.read, messages, tools, **options)

    async def chat_ids(self, conversation: Conversation, choice: ToolChoice, cache_salt: str) -> list[int]:
        """The prompt of a chat, whether or not it fits the context."""
        return await self._encoder.whole_chat(choice.as_shown(conversation), cache_salt)

    async def chat(self, query: ChatQuery) -> Job:
        dialect = self._text.dialect
        params = query.params
        conversation = query.tool_choice.as_shown(query.conversation)
        truncate = self._truncate if query.truncate is None else query.truncate
        with errors_naming(query.field_names):
            query.check()
            seed = self._seed(params)
            if query.input_ids is None:
                encoded = await self._encoder.chat(
                    conversation, query.cache_salt, truncate=truncate, reply_tokens=params.max_new_tokens
                )
            else:
                encoded = await self._encoder.rendered_chat(query.input_ids)
            max_new_tokens = reply_limit(self._info, len(encoded.ids), params, may_shorten=True)
            reasoning = dialect.reasoning or ReasoningFormat()  # Without a parser, only an open tag starts reasoning.
            thinks = reasoning.expects_reasoning(encoded.think_state)
            is_open = reasoning.starts_inside(encoded.think_state)
            thinking = None
            if dialect.reasoning or params.thinking_budget is not None:
                thinking = self._thinking(params, is_open=is_open, expected=thinks)
            grammar = await self._grammars.chat(query, conversation, query.tool_choice, thinks=thinks)
            sampling = self._sampling(params, max_new_tokens, seed, grammar, thinking)
            stops = await self._stops(params)
            job = await asyncio.to_thread(self._job, query, encoded, sampling, stops, thinking)

        may_call = bool(conversation.all_tools) and query.tool_choice.mode != "none"
        parsing = Parsing(
            reasoning=dialect.reasoning if query.separate_reasoning else None,
            think_state=encoded.think_state,
            tool_format=dialect.tools if may_call else None,
            tools=conversation.all_tools,
            allowed_tools=query.tool_choice.names,
            single_call=not query.tool_choice.parallel,
            answer_schema=query.strict_schema,
        )
        return replace(job, skipped=job.skipped - dialect.marker_ids, parsing=parsing)

    async def _stops(self, params: SamplingParams) -> Stops:
        build = partial(Stops, as_list(params.stop), as_list(params.stop_regex), keep=params.no_stop_trim)
        # RE2 holds the GIL while it compiles, so a thread would not keep it from the event loop.
        return await self._turns.call(build) if params.stop_regex else build()

    def _seed(self, params: SamplingParams) -> int:
        return self._seeds.getrandbits(SEED_BITS) if params.sampling_seed is None else params.sampling_seed

    def _thinking(self, params: SamplingParams, *, is_open: bool, expected: bool) -> Thinking | None:
        """None if the tokenizer has no token that ends reasoning. A budget for `expected` reasoning needs one."""
        end = self._text.tokenizer.token_id(THINK_END)
        if end is not None:
            return Thinking(self._text.tokenizer.token_id(THINK), end, is_open)
        if expected and params.thinking_budget is not None:
            raise RequestError(f"max_thinking_tokens cannot be enforced: {THINK_END} is not a single token")
        return None

    def _sampling(
        self, params: SamplingParams, max_new_tokens: int, seed: int, grammar: Grammar | None, thinking: Thinking | None
    ) -> Sampling:
        stop_token_ids = list(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids += self._eos_ids
        sampler_fields = {name: getattr(params, name) for name in SamplerFields.__struct_fields__}
        if params.top_k >= self._info.vocab_size:  # It may be too large a number to send to the worker.
            sampler_fields["top_k"] = -1
        budget = None
        if thinking and params.thinking_budget is not None and params.thinking_budget < max_new_tokens:
            budget = _budget(params.thinking_budget, thinking, grammar)
        return Sampling(
            **sampler_fields,
            max_new_tokens=max_new_tokens,
            min_new_tokens=params.min_new_tokens,
            stop_token_ids=tuple(dict.fromkeys(stop_token_ids)),
            grammar=grammar,
            thinking_budget=budget,
            seed=seed,
        )

    def _job(
        self,
        query: Query,
        prompt: EncodedPrompt,
        sampling: Sampling,
        stops: Stops,
        thinking: Thinking | None,
        return_first_draft: bool = False,
    ) -> Job:
        params = query.params
        routed_start = query.routed_experts_start
        request = Request(
            id="",  # Each choice gets one when it is submitted.
            input_ids=prompt.ids,
            sampling=sampling,
            logprobs=query.logprobs,
            return_first_draft=return_first_draft,
            routed_experts_start=len(prompt.ids) - 1 if routed_start == -1 else routed_start,
            priority=query.priority,
            routed_dp_rank=query.routed_dp_rank,
            cache_salt=query.cache_salt,
        )
        check_request(request, self._info)
        needs_text = bool(params.stop or params.stop_regex)
        tokenizer = self._text.tokenizer if needs_text else self._text.optional_tokenizer
        return Job(
            request=request,
            stops=stops,
            skipped=tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset(),
            thinking=thinking,
            truncation=prompt.truncation,
            routed_shape=None if routed_start is None else self._info.routed_shape,
            field_names=query.field_names,
        )


def _budget(max_tokens: int, thinking: Thinking, grammar: Grammar | None) -> ThinkingBudget | None:
    """None where there is no reasoning to limit: it cannot begin, or a grammar binds from the first token."""
    if grammar and grammar.after_token is None:
        return None
    if thinking.is_open:
        return ThinkingBudget(max_tokens, thinking.end)
    return None if thinking.start is None else ThinkingBudget(max_tokens, thinking.end, thinking.start)
