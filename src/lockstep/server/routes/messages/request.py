"""The body of `/v1/messages`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from lockstep.frontend.params import SamplingParams, as_list
from lockstep.frontend.query import AnswerFormat, ToolChoice
from lockstep.protocol.errors import RequestError
from lockstep.server.routes.blocks.request import BlockRequest, Effort

ROLES = ("user", "assistant", "system")

# `conversation.py` checks these objects. This only outlines them for the OpenAPI document.
_MESSAGE = {"required": ["role"], "properties": {"role": {"enum": list(ROLES)}, "content": {}}}
_TOOL = {"required": ["name"], "properties": {"name": {"type": "string"}, "input_schema": {"type": "object"}}}


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: dict[str, Any] | None = None


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class CountRequest(BlockRequest, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = {
        **BlockRequest.unbuilt,
        "container": "running code on the server",
        "mcp_servers": "calling MCP servers from the server",
        "thread": "storing a conversation on the server",
        "compaction": "compacting a conversation on the server",
    }

    messages: list[Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE)]]
    system: str | list[dict[str, Any]] | None = None
    tools: list[Annotated[dict[str, Any], Meta(extra_json_schema=_TOOL)]] = []  # noqa: RUF012
    tool_choice: ToolUseChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.

    @property
    def chosen_tools(self) -> ToolChoice:
        choice = self.tool_choice or ToolUseChoice("auto")
        if choice.type != "tool":
            mode = "required" if choice.type == "any" else choice.type
            return ToolChoice(mode, parallel=not choice.disable_parallel_tool_use)
        if choice.name is None:
            raise RequestError("tool_choice.name is required when tool_choice.type is tool")
        return ToolChoice("required", choice.name, parallel=False)


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] = []  # noqa: RUF012
    context_management: dict[str, Any] | None = None

    def answer_format(self) -> AnswerFormat | None:
        """This protocol has no lenient formats."""
        if self.output_config and self.output_config.format:
            return AnswerFormat(self.output_config.format.schema, strict=True, field="output_config.format")
        if self.output_format:
            return AnswerFormat(self.output_format.schema, strict=True, field="output_format")
        return None

    def field_names(self) -> dict[str, str]:
        return super().field_names() | ({"stop": "stop_sequences"} if self.stop_sequences else {})

    def sampling_params(self, max_tokens: int | None, defaults: Mapping[str, Any]) -> SamplingParams:
        params = super().sampling_params(max_tokens, defaults)
        return replace(params, stop=[*self.stop_sequences, *as_list(params.stop)])
