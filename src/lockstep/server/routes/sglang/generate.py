"""`/generate`, SGLang's own route."""

import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar, Self, cast

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from lockstep.frontend import limits
from lockstep.frontend.events import ReplyEvent, stream_events, whole_replies
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.query import Query, joint_salt, per_prompt
from lockstep.frontend.reply import Reply
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import MAX_TOKEN_IDS_LOGPROB, LogprobQuery
from lockstep.server.body import UNBUILT, RoutableBody, read_prompts, refuse_unbuilt
from lockstep.server.endpoint import RequestContext
from lockstep.server.errors import SchemaViolation
from lockstep.server.long_json import LongList, long_list
from lockstep.server.meta_info import LogprobLists, MetaInfo, meta_info
from lockstep.server.routes.openai.request import unbuilt_except
from lockstep.server.routes.openai.thinking import CustomParams, lowest_budget, without_budget_processor

_REPEATED_LOGPROBS_PER_TOKEN = 1024


class GenerateParams(SamplingParams, frozen=True, kw_only=True):
    spaces_between_special_tokens: bool = True  # No effect, here or in SGLang: it belongs to Python tokenizers.
    custom_params: CustomParams | None = None

    def with_budget(self, max_thinking_tokens: int | None) -> Self:
        """With the lowest of its own thinking budgets and the request's."""
        custom = self.custom_params.thinking_budget if self.custom_params else None
        budget = lowest_budget({"request": max_thinking_tokens, "own": self.max_thinking_tokens, "custom": custom})
        return replace(self, max_thinking_tokens=budget[1]) if budget else self


class GenerateRequest(RoutableBody, kw_only=True):
    """Give `text` or `input_ids`. For a batch, give a list of them; other fields may then be lists too."""

    unbuilt: ClassVar[Mapping[str, str]] = unbuilt_except("return_routed_experts", "return_prompt_token_ids")

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: GenerateParams | list[GenerateParams] = GenerateParams()
    stream: bool = False
    rid: str | list[str] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = []  # noqa: RUF012
    return_text_in_logprobs: bool = False
    return_first_draft: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    return_prompt_token_ids: bool = False
    require_reasoning: bool = False
    max_thinking_tokens: int | None = None
    priority: int | None = None
    cache_salt: str | list[str] = ""
    extra_key: str | list[str] = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        params = _without_unused(fields.get("sampling_params"))
        try:
            return super().from_json(without_budget_processor(fields) | {"sampling_params": params})
        except SchemaViolation as error:
            if "`$.sampling_params" in str(error):  # To SGLang these are values, and their errors have that shape.
                raise RequestError(str(error)) from error
            raise


class GenerateReply(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET  # In the events of a streamed batch.
    prompt_token_ids: list[int] | UnsetType = UNSET  # In a stream, in a reply's first event.


async def generate(context: RequestContext, body: GenerateRequest) -> object:
    """Continue a text or token ids."""
    if bool(body.text) == bool(body.input_ids):
        raise RequestError("give either text or input_ids, and not an empty one")
    prompts, is_batch = read_prompts(body.text or body.input_ids, "input_ids")

    params = per_prompt("sampling_params", body.sampling_params, len(prompts))
    if len({entry.n for entry in params}) > 1:
        raise RequestError("n must be the same for every prompt of a batch")
    group = context.admit(len(prompts), params[0].n, stream=body.stream)

    queries = _logprob_queries(body, len(prompts))
    jobs = await context.frontend.prepare.completions(
        prompts,
        _queries(body, params, queries),
        return_first_draft=body.return_first_draft,
        thinks=body.require_reasoning,
    )
    is_cumulative = body.stream and not context.service.settings.incremental_streaming_output
    if is_cumulative and any(queries):
        group.demand.repeats_logprobs = True
        group.min_event_tokens = _tokens_worth_an_event
    context.frontend.submit(group, jobs, _rids(body, len(prompts), group.num_choices))

    writers = [
        _ReplyWriter(context, body, queries[group.prompt_index(reply)], is_cumulative) for reply in group.replies
    ]
    is_list = is_batch or group.num_choices > 1

    def write(event: ReplyEvent) -> GenerateReply:
        return writers[event.reply.index].write(event)

    async def stream() -> AsyncIterator[GenerateReply]:
        async for event in stream_events(group):
            written = write(event)
            if is_list:
                written.index = event.reply.index
            yield written

    if body.stream:
        return stream()
    replies = await whole_replies(group, write)
    return replies if is_list else replies[0]


class _ReplyWriter:
    """Writes one reply's events: all of the reply so far, or with --incremental-streaming-output what is new."""

    def __init__(
        self, context: RequestContext, body: GenerateRequest, query: LogprobQuery | None, is_cumulative: bool
    ) -> None:
        self._query = query
        self._settings = context.service.settings
        self._tokenizer = context.frontend.text.tokenizer if body.return_text_in_logprobs else None
        self._is_cumulative = is_cumulative
        self._with_prompt_ids = body.return_prompt_token_ids

    def write(self, event: ReplyEvent) -> GenerateReply:
        if event.is_first or not self._is_cumulative:
            self._reset()
        self._text += event.content
        self._ids.extend(scored.token for scored in event.tokens)
        meta = meta_info(event)
        if self._query is not None:
            self._add_logprobs(meta, event, self._query)
        written = GenerateReply(self._text, cast(list[int], self._ids), meta)
        if self._with_prompt_ids and event.is_first:
            written.prompt_token_ids = long_list(event.reply.job.request.input_ids)
        return written

    def _reset(self) -> None:
        self._text = ""
        self._ids = LongList(kept=self._is_cumulative)
        if self._query is not None:
            self._input = LogprobLists(self._query, self._tokenizer, repeated=self._is_cumulative)
            self._output = LogprobLists(self._query, self._tokenizer, repeated=self._is_cumulative)

    def _add_logprobs(self, meta: MetaInfo, event: ReplyEvent, query: LogprobQuery) -> None:
        input_ids = event.reply.job.request.input_ids
        if event.is_first and query.prompt_start is not None and query.prompt_start < len(input_ids):
            self._input.add_unscored(input_ids[query.prompt_start])
            self._input.add(event.reply.prompt_logprobs)
        self._output.add(event.tokens)
        meta.update(self._input.fields("input"))
        meta.update(self._output.fields("output"))


def _tokens_worth_an_event(reply: Reply) -> int:
    """An event of a cumulative stream repeats every logprob before it, so the more there are, the longer it waits."""
    num_positions = len(reply.prompt_logprobs) + len(reply.tokens)
    return num_positions * reply.job.request.logprobs.entries_per_position // _REPEATED_LOGPROBS_PER_TOKEN


def _queries(body: GenerateRequest, params: list[GenerateParams], logprobs: list[LogprobQuery | None]) -> list[Query]:
    cache_salts = per_prompt("cache_salt", body.cache_salt, len(params))
    extra_keys = per_prompt("extra_key", body.extra_key, len(params))
    return [
        Query(
            params=entry.with_budget(body.max_thinking_tokens),
            logprobs=logprob_query or LogprobQuery(),
            routed_experts_start=body.routed_experts_start_len if body.return_routed_experts else None,
            priority=body.priority,
            routed_dp_rank=body.dp_rank,
            cache_salt=joint_salt(cache_salt, extra_key),
        )
        for entry, logprob_query, cache_salt, extra_key in zip(params, logprobs, cache_salts, extra_keys, strict=True)
    ]


def _rids(body: GenerateRequest, num_prompts: int, num_choices: int) -> list[str]:
    """One for each sequence. The choices of a prompt share a rid only if the client gave it."""
    rids = []
    for given in per_prompt("rid", body.rid or "", num_prompts):
        rids += [given or uuid.uuid4().hex for _ in range(num_choices)]
    return rids


def _logprob_queries(body: GenerateRequest, num_prompts: int) -> list[LogprobQuery | None]:
    """Each prompt's query, or None if it asks for no logprobs."""
    queries = []
    for is_wanted, start, num_top, token_ids in zip(
        per_prompt("return_logprob", body.return_logprob, num_prompts),
        per_prompt("logprob_start_len", body.logprob_start_len, num_prompts),
        per_prompt("top_logprobs_num", body.top_logprobs_num, num_prompts),
        per_prompt("token_ids_logprob", _asked_ids(body.token_ids_logprob), num_prompts),
        strict=True,
    ):
        query = LogprobQuery(prompt_start=None if start == -1 else start, num_top=num_top, token_ids=token_ids)
        queries.append(query if is_wanted else None)
    return queries


def _asked_ids(value: list[Any]) -> tuple[int, ...] | list[tuple[int, ...]]:
    """One tuple of ids for all prompts, or a list with a tuple for each."""
    is_flat = bool(value) and isinstance(value[0], int)
    limits.at_most(
        "token_ids_logprob: its length", len(value), MAX_TOKEN_IDS_LOGPROB if is_flat else limits.MAX_SEQUENCES
    )
    is_id = [isinstance(item, int) for item in value]
    if all(is_id):
        return tuple(value)
    if any(is_id):
        raise RequestError("token_ids_logprob must not mix token ids and lists")
    return [tuple(ids or ()) for ids in value]


def _without_unused(params: Any) -> Any:
    """Clients send nulls and empty lists for what they do not use. A null `max_new_tokens` alone means no limit."""
    if isinstance(params, list):
        limits.at_most("sampling_params: the number of prompts", len(params), limits.MAX_SEQUENCES)
        return [_without_unused(entry) for entry in params]
    if not isinstance(params, dict):
        return params
    refuse_unbuilt(params)
    return {
        name: value
        for name, value in params.items()
        if name == "max_new_tokens" or (value not in (None, []) and name not in UNBUILT)
    }
