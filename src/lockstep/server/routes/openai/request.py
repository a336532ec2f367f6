"""The request fields that `/v1/completions` and `/v1/chat/completions` share, some with other protocols too."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lockstep.frontend import limits
from lockstep.frontend.params import SamplingParams
from lockstep.frontend.query import AnswerFormat, joint_salt
from lockstep.protocol.errors import RequestError
from lockstep.server.body import UNBUILT, RoutableBody
from lockstep.server.routes.openai.thinking import CustomParams, lowest_budget, without_budget_processor

# A body has every field of `SamplingParams` under the same name, except these, which each protocol has its own way.
_RENAMED = ("n", "max_new_tokens", "min_new_tokens", "sampling_seed", "structural_tag")
_SHARED_FIELDS = [field for field in msgspec.structs.fields(SamplingParams) if field.name not in _RENAMED]


def unbuilt_except(*built: str) -> dict[str, str]:
    """What a body refuses, if it has the `built` fields that other routes lack."""
    return {name: feature for name, feature in UNBUILT.items() if name not in built}


def _body_field(field: msgspec.structs.FieldInfo) -> tuple[str, Any, Any]:
    """A value defaults to None, so that the model's defaults can fill in what a client leaves out."""
    if field.type is bool:
        return field.name, bool, field.default
    return field.name, field.type | None, None


if TYPE_CHECKING:  # A type checker cannot follow a base class that is built at run time.
    _SamplingBody = RoutableBody
else:
    _SamplingBody = msgspec.defstruct(
        "SamplingBody", map(_body_field, _SHARED_FIELDS), bases=(RoutableBody,), kw_only=True
    )


class GenerationBody(_SamplingBody, kw_only=True):
    """The fields that every protocol but SGLang's own takes, as its own or as extensions."""

    model: str | None = None  # Not checked, and echoed back.
    rid: str | None = None
    min_tokens: int = 0
    seed: int | None = None
    priority: int | None = None
    cache_salt: str = ""
    extra_key: str = ""  # SGLang's second salt.
    max_thinking_tokens: int | None = None
    thinking_token_budget: int | None = None  # vLLM's name for it.
    thinking_budget: int | None = None  # Qwen's.
    custom_params: CustomParams | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return super().from_json(without_budget_processor(fields))

    @property
    def salt(self) -> str:
        return joint_salt(self.cache_salt, self.extra_key)

    def thinking_budgets(self) -> dict[str, int | None]:
        """By field. A protocol adds its own."""
        return {
            "max_thinking_tokens": self.max_thinking_tokens,
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget": self.thinking_budget,
            "custom_params.thinking_budget": self.custom_params.thinking_budget if self.custom_params else None,
        }

    def field_names(self) -> dict[str, str]:
        """This body's names for a `Query`'s errors. A protocol adds its own."""
        names = {
            "max_new_tokens": "max_tokens",
            "min_new_tokens": "min_tokens",
            "sampling_seed": "seed",
            "top_logprobs_num": "top_logprobs",
        }
        if budget := lowest_budget(self.thinking_budgets()):
            names["max_thinking_tokens"] = budget[0]
        return names

    def sampling_params(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingParams:
        values = {field.name: getattr(self, field.name) for field in _SHARED_FIELDS}
        if budget := lowest_budget(self.thinking_budgets()):
            values["max_thinking_tokens"] = budget[1]
        given = {name: value for name, value in values.items() if value is not None}
        return SamplingParams(
            max_new_tokens=max_tokens, min_new_tokens=self.min_tokens, sampling_seed=self.seed, **{**defaults, **given}
        )


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False
    include_obfuscation: bool | None = False


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = False


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # This and `strict` are the same, without the wrapper.
    strict: bool | None = False
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None


class OpenAIRequest(GenerationBody, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = unbuilt_except(
        "return_routed_experts", "return_token_ids", "return_prompt_token_ids"
    )

    n: int = 1
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_spec_tokens_details: bool = False
    return_cached_tokens_details: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    response_format: ResponseFormat | None = None

    @property
    def routed_experts_start(self) -> int | None:
        return self.routed_experts_start_len if self.return_routed_experts else None

    @property
    def returns_prompt_ids(self) -> bool:
        return self.return_token_ids or self.return_prompt_token_ids

    def check(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of: keeping the best of several choices is not supported")
        if self.stream_options and self.stream_options.include_obfuscation:
            raise RequestError("stream_options.include_obfuscation: padding events is not supported")
        limits.at_most("model: the length of model", len(self.model or ""), limits.MAX_NAME_CHARS)

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"structural_tag": "response_format"}

    def sampling_params(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingParams:
        params = super().sampling_params(max_tokens, defaults)
        given = self.response_format
        if given is None or given.type != "structural_tag":
            return params
        return replace(params, structural_tag={"structures": given.structures, "triggers": given.triggers})

    def answer_format(self) -> AnswerFormat | None:
        given = self.response_format
        if given is None or given.type in ("text", "structural_tag"):
            return None
        if given.type == "json_object":
            return AnswerFormat(given.schema or {"type": "object"}, strict=bool(given.strict))
        named = given.json_schema or NamedSchema(given.schema, given.strict)
        if named.schema is None:
            raise RequestError("response_format.json_schema.schema is missing")
        return AnswerFormat(named.schema, strict=bool(named.strict))
