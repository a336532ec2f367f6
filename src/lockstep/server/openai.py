"""What `/v1/completions` and `/v1/chat/completions` share."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from lockstep.frontend import limits
from lockstep.frontend.frontend import Batch
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.reply import Job
from lockstep.protocol.errors import RequestError
from lockstep.server.body import Body
from lockstep.server.endpoint import Call
from lockstep.server.meta_info import SpecDetails, spec_details

C = TypeVar("C")

_SAME_NAME = (
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias stop stop_regex "
    "stop_token_ids no_stop_trim ignore_eos skip_special_tokens json_schema regex ebnf"
)


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # The same, without the wrapper.
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def grammar(self) -> dict[str, Any]:
        """As a field of `SamplingParams`."""
        match self.type:
            case "json_object":
                return {"json_schema": self.schema or {"type": "object"}}
            case "json_schema":
                if (schema := self.json_schema.schema if self.json_schema else self.schema) is None:
                    raise RequestError("response_format.json_schema.schema is missing")
                return {"json_schema": schema}
            case "structural_tag":
                return {"structural_tag": {"structures": self.structures, "triggers": self.triggers}}
        return {}


class OpenAIRequest(Body, kw_only=True):
    model: str | None = None  # Not checked, and echoed back.
    rid: str | None = None
    n: int = 1
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_spec_tokens_details: bool = False

    min_tokens: int = 0
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None

    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    response_format: ResponseFormat | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def sampling_params(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of: keeping the best of several choices is not supported")
        given = {name: value for name in _SAME_NAME.split() if (value := getattr(self, name)) is not None}
        grammar = self.response_format.grammar() if self.response_format else {}
        if grammar and self.json_schema:
            raise RequestError("response_format and json_schema cannot be combined")
        return SamplingParams(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            sampling_seed=self.seed,
            **{**defaults, **given, **grammar},
        )


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    reasoning_tokens: int
    prompt_tokens_details: dict[str, int] | None


class Extensions(Struct):
    spec_tokens_details: SpecDetails | list[SpecDetails | None] | None


class Envelope(Struct, Generic[C], kw_only=True):
    """A whole reply, or one event of a stream."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[C]
    usage: Usage | None = None
    metadata: dict[str, str] | UnsetType = UNSET
    sglext: Extensions | UnsetType = UNSET


class Exchange:
    """Submits a request's jobs, and wraps its choices in envelopes."""

    def __init__(self, call: Call, body: OpenAIRequest, batch: Batch, jobs: Sequence[Job]) -> None:
        self._service, self._body, self._batch = call.service, body, batch
        self._options = body.stream_options or StreamOptions()
        self._id, self._created = body.rid or uuid.uuid4().hex, int(time.time())
        limits.at_most("the length of model", len(body.model or ""), limits.MAX_NAME_CHARS)
        call.frontend.submit(batch, jobs, [self._id] * (len(jobs) * batch.num_choices))

    def whole(self, kind: str, choices: list[C]) -> Envelope[C]:
        envelope = self._envelope(kind, choices, self._usage())
        envelope.metadata = {"weight_version": self._service.settings.weight_version}
        envelope.sglext = self._extensions()
        return envelope

    def event(self, kind: str, choice: C) -> Envelope[C]:
        return self._envelope(kind, [choice], self._usage() if self._options.continuous_usage_stats else None)

    def closing_events(self, kind: str) -> list[Envelope[Any]]:
        """One event without choices, if the client asked for anything that goes in it."""
        envelope: Envelope[Any] = self._envelope(kind, [], self._usage() if self._options.include_usage else None)
        envelope.sglext = self._extensions()
        return [envelope] if envelope.usage or envelope.sglext else []

    def _envelope(self, kind: str, choices: list[C], usage: Usage | None) -> Envelope[C]:
        return Envelope(
            id=self._id,
            object=kind,
            created=self._created,
            model=self._body.model or self._service.model_name,
            system_fingerprint=self._service.frontend.info.fingerprint,
            choices=choices,
            usage=usage,
        )

    def _usage(self) -> Usage:
        replies = self._batch.replies
        prompts = replies[:: self._batch.num_choices]
        num_prompt, num_output = sum(r.prompt_tokens for r in prompts), sum(len(r.tokens) for r in replies)
        cached = {"cached_tokens": sum(reply.cached_tokens for reply in prompts)}
        return Usage(
            num_prompt,
            num_output,
            num_prompt + num_output,
            sum(reply.reasoning_tokens for reply in replies),
            cached if self._service.settings.enable_cache_report else None,
        )

    def _extensions(self) -> Extensions | UnsetType:
        if not self._body.return_spec_tokens_details:
            return UNSET
        details = list(map(spec_details, self._batch.replies))
        return Extensions(details[0] if len(details) == 1 else details)
