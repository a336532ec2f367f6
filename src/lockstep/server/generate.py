"""`/generate`, SGLang's own route."""

import uuid
from collections.abc import AsyncIterator
from typing import Any, Self, TypeVar

from msgspec import UNSET, Struct, UnsetType

from lockstep.frontend.frontend import Batch
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.reply import Reply
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import LogprobQuery
from lockstep.server.body import UNBUILT, Body, SchemaViolation, refuse_unbuilt
from lockstep.server.endpoint import Call
from lockstep.server.meta_info import LogprobLists, MetaInfo, meta_info

T = TypeVar("T")


class GenerateParams(SamplingParams, frozen=True, kw_only=True):
    n: int = 1
    spaces_between_special_tokens: bool = True  # No effect, here or in SGLang: it belongs to Python tokenizers.


class GenerateRequest(Body, kw_only=True):
    """Give `text` or `input_ids`. For a batch, give a list of them; other fields may then be lists too."""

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
    require_reasoning: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        params = fields.get("sampling_params")
        cleaned = list(map(_without_unused, params)) if isinstance(params, list) else _without_unused(params)
        try:
            return super().from_json(fields | {"sampling_params": cleaned})
        except SchemaViolation as error:
            if "`$.sampling_params" in str(error):  # To SGLang these are values, and their errors have that shape.
                raise RequestError(str(error)) from error
            raise


class GenerateReply(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET  # In the events of a streamed batch.


async def generate(call: Call, body: GenerateRequest) -> object:
    """Continue a text or token ids."""
    if bool(body.text) == bool(body.input_ids):
        raise RequestError("give either text or input_ids, and not an empty one")
    prompts, is_batch = read_prompts(body.text or body.input_ids, "input_ids")

    def each(name: str, value: T | list[T]) -> list[T]:
        if not isinstance(value, list):
            return [value] * len(prompts)
        if len(value) != len(prompts):
            raise RequestError(f"{name} has {len(value)} entries for {len(prompts)} prompts")
        return value

    params = each("sampling_params", body.sampling_params)
    if len({p.n for p in params}) > 1:
        raise RequestError("n must be the same for every prompt of a batch")
    batch = call.admit(len(prompts), params[0].n, stream=body.stream)
    wanted = each("return_logprob", body.return_logprob)
    queries = [
        LogprobQuery(prompt_start=None if start == -1 else start, num_top=num_top, token_ids=ids)
        for start, num_top, ids in zip(
            each("logprob_start_len", body.logprob_start_len),
            each("top_logprobs_num", body.top_logprobs_num),
            each("token_ids_logprob", _asked_ids(body.token_ids_logprob)),
            strict=True,
        )
    ]
    jobs = [
        await call.frontend.prepare.completion(
            prompt,
            params[i],
            queries[i] if wanted[i] else LogprobQuery(),
            return_first_draft=body.return_first_draft,
            thinks=body.require_reasoning,
        )
        for i, prompt in enumerate(prompts)
    ]
    rids = each("rid", body.rid or "")
    call.frontend.submit(batch, jobs, [rid or uuid.uuid4().hex for rid in rids for _ in range(batch.num_choices)])

    is_list = is_batch or batch.num_choices > 1
    views = [_View(call, body, reply, wanted[reply.index // batch.num_choices]) for reply in batch.replies]
    if body.stream:
        return _events(batch, views, is_list)
    replies = await batch.render(lambda: [view.read() for view in views])
    return replies if is_list else replies[0]


def read_prompts(value: Any, name: str) -> tuple[list[str | list[int]], bool]:
    """The prompts in a text, a list of ids, or a list of either; and whether it was such a list."""
    if isinstance(value, str):
        return [value], False
    kinds = set(map(type, value))
    if len(kinds) > 1:
        raise RequestError(f"{name} must not mix token ids, texts and lists")
    return ([value], False) if kinds <= {int} else (value, True)


class _View:
    """A reply in `/generate`'s shape: all of it so far, or with --incremental-streaming-output what is new."""

    def __init__(self, call: Call, body: GenerateRequest, reply: Reply, with_logprobs: bool) -> None:
        self._reply, self._with_logprobs = reply, with_logprobs
        self._settings = call.service.settings
        self._tokenizer = call.frontend.text.tokenizer if body.return_text_in_logprobs else None
        self._reset()

    def _reset(self) -> None:
        self._text = ""
        self._ids: list[int] = []
        self._input, self._output = LogprobLists(self._tokenizer), LogprobLists(self._tokenizer)

    def read(self) -> GenerateReply:
        if self._settings.incremental_streaming_output:
            self._reset()
        reply, delta = self._reply, self._reply.read()
        self._text += delta.text
        self._ids += (scored.token for scored in delta.tokens)
        meta = meta_info(reply, self._settings.weight_version)
        if self._with_logprobs:
            ids, query = reply.job.request.input_ids, reply.job.request.logprobs
            if delta.is_first and query.prompt_start is not None and query.prompt_start < len(ids):
                self._input.add_unscored(ids[query.prompt_start])
                self._input.add(reply.prompt_logprobs)
            self._output.add(delta.tokens)
            meta["input_token_logprobs"], meta["output_token_logprobs"] = self._input.chosen, self._output.chosen
            if query.num_top:
                meta["input_top_logprobs"], meta["output_top_logprobs"] = self._input.top, self._output.top
            if query.token_ids:
                meta["input_token_ids_logprobs"] = self._input.asked
                meta["output_token_ids_logprobs"] = self._output.asked
        return GenerateReply(self._text, self._ids, meta)


async def _events(batch: Batch, views: list[_View], is_list: bool) -> AsyncIterator[GenerateReply]:
    async for reply in batch.changes():
        event = views[reply.index].read()
        event.index = reply.index if is_list else UNSET
        yield event


def _asked_ids(value: list[Any]) -> tuple[int, ...] | list[tuple[int, ...]]:
    is_id = [isinstance(item, int) for item in value]
    if all(is_id):
        return tuple(value)
    if any(is_id):
        raise RequestError("token_ids_logprob must not mix token ids and lists")
    return [tuple(ids or ()) for ids in value]


def _without_unused(params: Any) -> Any:
    """Clients send nulls and empty lists for what they do not use. A null `max_new_tokens` alone means no limit."""
    if not isinstance(params, dict):
        return params
    refuse_unbuilt(params)
    return {
        name: value
        for name, value in params.items()
        if name == "max_new_tokens" or (value not in (None, []) and name not in UNBUILT)
    }
