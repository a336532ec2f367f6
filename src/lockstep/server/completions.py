"""`/v1/completions`."""

import asyncio
from collections.abc import AsyncIterator

from msgspec import Struct

from lockstep.chat.tokenizer import Detokenizer, Tokenizer
from lockstep.frontend.reply import FinishReason, Reply
from lockstep.protocol.messages import LogprobQuery, Scored
from lockstep.server.endpoint import Call
from lockstep.server.generate import read_prompts
from lockstep.server.openai import Envelope, Exchange, OpenAIRequest

_KIND = "text_completion"


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None


class Logprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    matched_stop: str | int | None


async def complete(call: Call, body: CompletionRequest) -> object:
    """Continue a text or token ids, in OpenAI's shape."""
    prompts, _ = read_prompts(body.prompt, "prompt")
    batch = call.admit(len(prompts), body.n, stream=body.stream)
    tokenizer, params = call.frontend.text.tokenizer, body.sampling_params(body.max_tokens, {})
    scores_prompt = body.echo and body.logprobs is not None
    query = LogprobQuery(prompt_start=0 if scores_prompt else None, num_top=body.logprobs or 0)
    jobs = [await call.frontend.prepare.completion(prompt, params, query) for prompt in prompts]

    def echo(prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return tokenizer.decode(prompt, skip_special_tokens=body.skip_special_tokens)

    echoes = [await asyncio.to_thread(echo, prompt) if body.echo else "" for prompt in prompts]
    exchange = Exchange(call, body, batch, jobs)
    views = [_View(r, tokenizer, echoes[r.index // body.n], body.logprobs is not None) for r in batch.replies]

    async def events() -> AsyncIterator[Envelope[CompletionChoice]]:
        async for reply in batch.changes():
            choice = views[reply.index].read()
            if choice.text or choice.logprobs or choice.finish_reason:
                yield exchange.event(_KIND, choice)
        for event in exchange.closing_events(_KIND):
            yield event

    if body.stream:
        return events()
    return exchange.whole(_KIND, await batch.render(lambda: [view.read() for view in views]))


class _View:
    """What is new in a reply, as a choice."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer, echo: str, with_logprobs: bool) -> None:
        self._reply, self._tokenizer, self._echo, self._with_logprobs = reply, tokenizer, echo, with_logprobs
        self._detokenizer = Detokenizer(tokenizer, reply.job.skipped)
        self._offset = 0

    def read(self) -> CompletionChoice:
        reply, delta = self._reply, self._reply.read()
        logprobs = Logprobs([], [], [], []) if self._with_logprobs else None
        if logprobs:
            if delta.is_first and reply.job.request.logprobs.prompt_start is not None:
                self._add(logprobs, reply.job.request.input_ids[0], None)
                for scored in reply.prompt_logprobs:
                    self._add(logprobs, scored.token, scored)
                self._offset = len(self._echo)
            for scored in delta.tokens:
                self._add(logprobs, scored.token, scored)
        text = self._echo + delta.text if delta.is_first else delta.text
        return CompletionChoice(reply.index, text, logprobs, reply.finish_reason, reply.matched_stop)

    def _add(self, logprobs: Logprobs, token: int, scored: Scored | None) -> None:
        top: dict[str, float] = {}
        for id, logprob in scored.top if scored else ():  # Parts of characters share a text; the likeliest keeps it.
            top.setdefault(self._tokenizer.token_text(id), logprob)
        logprobs.tokens.append(self._tokenizer.token_text(token))
        logprobs.token_logprobs.append(scored.logprob if scored else None)
        logprobs.top_logprobs.append(top if scored else None)
        logprobs.text_offset.append(self._offset)
        self._offset += len(self._detokenizer.push(token))
