"""The body of `/v1/responses`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from lockstep.frontend.query import AnswerFormat
from lockstep.protocol.errors import RequestError
from lockstep.server.routes.blocks.request import BlockRequest

ROLES = ("user", "assistant", "system", "developer")

# `conversation.py` and `tools.py` check these objects. This only outlines them for the OpenAPI document.
_ITEM = {"properties": {"type": {"type": "string"}, "role": {"enum": list(ROLES)}, "content": {}}}
_TOOL = {"required": ["type"], "properties": {"type": {"type": "string"}, "name": {"type": "string"}}}


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesRequest(BlockRequest, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = {
        **BlockRequest.unbuilt,
        "previous_response_id": "continuing a stored response (send the whole conversation as input)",
        "conversation": "storing a conversation on the server (send all of it as input)",
        "store": "storing a response on the server (send false)",
        "background": "storing a response to fetch later",
        "prompt": "a stored prompt (send its text as instructions)",
        "context_management": "compacting a conversation on the server",
        "moderation": "moderation",
        "max_tokens": "this name for max_output_tokens",
    }

    input: str | list[Annotated[dict[str, Any], Meta(extra_json_schema=_ITEM)]]
    instructions: str | None = None
    tools: list[Annotated[dict[str, Any], Meta(extra_json_schema=_TOOL)]] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] = []  # noqa: RUF012
    top_logprobs: int = 0
    prompt_cache_options: CacheOptions | None = None
    metadata: dict[str, Any] | None = None  # Echoed back.

    @property
    def max_new_tokens(self) -> int | None:
        only_fills_cache = self.prompt_cache_options and self.prompt_cache_options.prewarm
        return 0 if only_fills_cache else self.max_output_tokens

    @property
    def text_format(self) -> TextFormat:
        return self.text.format if self.text and self.text.format else TextFormat("text")

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def wants_packed_reasoning(self) -> bool:
        return "reasoning.encrypted_content" in self.include

    def answer_format(self) -> AnswerFormat | None:
        text_format = self.text_format
        if text_format.type == "text":
            return None
        schema = {"type": "object"} if text_format.type == "json_object" else text_format.schema
        if schema is None:
            raise RequestError("text.format.schema is required when text.format.type is json_schema")
        return AnswerFormat(schema, strict=bool(text_format.strict), field="text.format")

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"max_new_tokens": "max_output_tokens"}
