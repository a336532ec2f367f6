"""The request fields that `/v1/completions` and `/v1/chat/completions` share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from lockstep.frontend.params import SamplingParams
from lockstep.protocol.errors import RequestError
from lockstep.server.body import Body

# A body has every field of `SamplingParams` under the same name, except these, which OpenAI spells differently.
_RENAMED = ("max_new_tokens", "min_new_tokens", "sampling_seed", "structural_tag")
_SHARED_FIELDS = [field for field in msgspec.structs.fields(SamplingParams) if field.name not in _RENAMED]


def _body_field(field: msgspec.structs.FieldInfo) -> tuple[str, Any, Any]:
    """A value defaults to None, so that the model's defaults can fill in what a client leaves out."""
    if field.type is bool:
        return field.name, bool, field.default
    return field.name, field.type | None, None


if TYPE_CHECKING:  # A type checker cannot follow a base class that is built at run time.
    _SamplingBody = Body
else:
    _SamplingBody = msgspec.defstruct("SamplingBody", map(_body_field, _SHARED_FIELDS), bases=(Body,), kw_only=True)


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
                schema = self.json_schema.schema if self.json_schema else self.schema
                if schema is None:
                    raise RequestError("response_format.json_schema.schema is missing")
                return {"json_schema": schema}
            case "structural_tag":
                return {"structural_tag": {"structures": self.structures, "triggers": self.triggers}}
        return {}


class OpenAIRequest(_SamplingBody, kw_only=True):
    model: str | None = None  # Not checked, and echoed back.
    rid: str | None = None
    n: int = 1
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_spec_tokens_details: bool = False

    min_tokens: int = 0
    seed: int | None = None
    response_format: ResponseFormat | None = None

    def sampling_params(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of: keeping the best of several choices is not supported")
        values = {field.name: getattr(self, field.name) for field in _SHARED_FIELDS}
        given = {name: value for name, value in values.items() if value is not None}
        grammar = self.response_format.grammar() if self.response_format else {}
        if grammar and given.get("json_schema"):
            raise RequestError("response_format and json_schema cannot be combined")
        return SamplingParams(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            sampling_seed=self.seed,
            **{**defaults, **given, **grammar},
        )
