"""`/v1/completions`."""

from collections.abc import AsyncIterator, Iterator
from itertools import chain

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from lockstep.chat.tokenizer import Detokenizer, Tokenizer
from lockstep.frontend.decoding import TextDecoder
from lockstep.frontend.events import ReplyEvent, stream_events, whole_replies
from lockstep.frontend.job import Job
from lockstep.frontend.query import Query, per_prompt
from lockstep.frontend.reply import FinishReason, Reply
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.messages import LogprobQuery, Scored
from lockstep.server.body import read_prompts
from lockstep.server.endpoint import RequestContext
from lockstep.server.long_json import long_list
from lockstep.server.routes.openai.envelope import EnvelopeWriter, Extensions
from lockstep.server.routes.openai.request import OpenAIRequest


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    # A list has an entry for each prompt.
    seed: int | list[int] | None = None  # type: ignore[assignment]
    cache_salt: str | list[str] = ""  # type: ignore[assignment]
    extra_key: str | list[str] = ""  # type: ignore[assignment]

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"input_ids": "prompt", "top_logprobs_num": "logprobs"}

    def queries(self, num_prompts: int) -> list[Query]:
        scores_prompt = self.echo and self.logprobs is not None
        logprobs = LogprobQuery(prompt_start=0 if scores_prompt else None, num_top=self.logprobs or 0)
        queries = []
        for seed, cache_salt, extra_key in zip(
            per_prompt("seed", self.seed, num_prompts),
            per_prompt("cache_salt", self.cache_salt, num_prompts),
            per_prompt("extra_key", self.extra_key, num_prompts),
            strict=True,
        ):
            body = replace(self, seed=seed, cache_salt=cache_salt, extra_key=extra_key)
            query = Query(
                params=body.sampling_params(self.max_tokens, defaults={}),
                answer_format=self.answer_format(),
                logprobs=logprobs,
                routed_experts_start=self.routed_experts_start,
                priority=self.priority,
                routed_dp_rank=self.dp_rank,
                cache_salt=body.salt,
                field_names=body.field_names(),
            )
            queries.append(query)
        return queries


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
    seed: int | UnsetType = UNSET  # With several choices or prompts: the seed that replays this choice alone.
    truncation_details: Truncation | UnsetType = UNSET
    sglext: Extensions | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET  # In a stream, the new ones.
    prompt_token_ids: list[int] | UnsetType = UNSET  # In a stream, in a choice's first event.


async def complete(context: RequestContext, body: CompletionRequest) -> object:
    """Continue a text or token ids, in OpenAI's shape."""
    body.check()
    prompts, _ = read_prompts(body.prompt, "prompt")
    group = context.admit(len(prompts), body.n, stream=body.stream)
    tokenizer = context.frontend.text.tokenizer
    jobs = await context.frontend.prepare.completions(prompts, body.queries(len(prompts)))
    decoder = TextDecoder(tokenizer, "echo", num_copies=body.n)
    echoes = [await _echo(prompt, job, decoder) if body.echo else "" for prompt, job in zip(prompts, jobs, strict=True)]

    envelopes = EnvelopeWriter(context, body, group, "text_completion")
    context.frontend.submit(group, jobs, envelopes.rids(len(jobs)))
    with_logprobs = body.logprobs is not None
    writers = [
        _ChoiceWriter(reply, tokenizer, echoes[group.prompt_index(reply)], with_logprobs) for reply in group.replies
    ]

    def write(event: ReplyEvent) -> CompletionChoice:
        choice = writers[event.reply.index].write(event)
        if body.return_token_ids:
            choice.token_ids = long_list(scored.token for scored in event.tokens)
        if body.returns_prompt_ids and event.is_first:
            choice.prompt_token_ids = long_list(event.reply.job.request.input_ids)
        if event.finish_reason:
            choice.sglext = envelopes.own_extensions(event.reply)
            choice.seed = envelopes.own_seed(event.reply)
            choice.truncation_details = event.reply.job.truncation or UNSET
        return choice

    async def choices() -> AsyncIterator[CompletionChoice]:
        async for event in stream_events(group):
            choice = write(event)
            if choice.text or choice.logprobs or choice.token_ids or choice.prompt_token_ids or choice.finish_reason:
                yield choice

    if body.stream:
        return envelopes.stream(choices())
    return envelopes.whole(await whole_replies(group, write))


async def _echo(prompt: str | list[int], job: Job, decoder: TextDecoder) -> str:
    """The prompt, as far as the model read it."""
    if isinstance(prompt, str) and not job.truncation:
        return decoder.counted(prompt)
    return await decoder.decode(job.request.input_ids, skip_special_tokens=bool(job.skipped))


class _ChoiceWriter:
    """Writes one reply's events as choices. The first begins with `echo`."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer, echo: str, with_logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._echo = echo
        self._with_logprobs = with_logprobs
        self._detokenizer = Detokenizer(tokenizer, reply.job.skipped)
        self._text_offset = 0

    def write(self, event: ReplyEvent) -> CompletionChoice:
        return CompletionChoice(
            index=event.reply.index,
            text=self._echo + event.content if event.is_first else event.content,
            logprobs=self._logprobs(event) if self._with_logprobs else None,
            finish_reason=event.finish_reason,
            matched_stop=event.reply.matched_stop,
        )

    def _logprobs(self, event: ReplyEvent) -> Logprobs:
        request = event.reply.job.request
        has_prompt = event.is_first and request.logprobs.prompt_start is not None
        prompt_ids = request.input_ids[: 1 + len(event.reply.prompt_logprobs)] if has_prompt else []
        output_ids = [scored.token for scored in event.tokens]
        unscored = [None] if has_prompt else []  # Nothing predicts the first token.
        positions = event.reply.prompt_logprobs + event.tokens if has_prompt else event.tokens
        return Logprobs(
            tokens=long_list(map(self._tokenizer.token_text, chain(prompt_ids, output_ids))),
            token_logprobs=long_list(chain(unscored, (scored.logprob for scored in positions))),
            top_logprobs=long_list(chain(unscored, map(self._top, positions)), request.logprobs.num_top),
            text_offset=long_list(self._text_offsets(prompt_ids, output_ids)),
        )

    def _text_offsets(self, prompt_ids: list[int], output_ids: list[int]) -> Iterator[int]:
        """It goes on from where the event before it ended, which has been sent by the time that this is read."""
        yield from map(self._advance, prompt_ids)
        if prompt_ids:
            self._text_offset = len(self._echo)
        yield from map(self._advance, output_ids)

    def _advance(self, token: int) -> int:
        offset = self._text_offset
        self._text_offset += len(self._detokenizer.push(token))
        return offset

    def _top(self, scored: Scored) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in scored.top:  # Parts of characters share a text, and the likeliest keeps it.
            top.setdefault(self._tokenizer.token_text(token), logprob)
        return top
