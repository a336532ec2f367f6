"""The body of `/v1/chat/completions`, and the `ChatQuery` that it stands for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct

from lockstep.chat.formats import EFFORTS, Conversation
from lockstep.chat.formats.conversation import ROLES
from lockstep.frontend.field_names import errors_naming
from lockstep.frontend.query import ChatQuery, ToolChoice
from lockstep.protocol.errors import RequestError
from lockstep.protocol.messages import LogprobQuery
from lockstep.server.endpoint import RequestContext
from lockstep.server.routes.openai.request import OpenAIRequest
from lockstep.server.routes.openai.thinking import Reasoning

# OpenAI's features that an empty object is enough to ask for.
_UNBUILT_OPTIONS = {"web_search_options": "searching the web", "moderation": "moderation"}
_UNSEEN_MESSAGES = [{"role": "user", "content": ""}]  # With `input_ids`, a conversation only carries the tools.


def _documented(required: str, **properties: dict[str, Any]) -> Meta:
    """`read_conversation` checks these objects; this only outlines them for the OpenAPI document."""
    return Meta(extra_json_schema={"required": required.split(), "properties": properties})


_MESSAGE = _documented("role", role={"enum": list(ROLES)}, content={"type": ["string", "array", "null"]})
_FUNCTION = {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}}
_TOOL = _documented("function", type={"const": "function"}, function=_FUNCTION)
MessageJson = Annotated[dict[str, Any], _MESSAGE]
ToolJson = Annotated[dict[str, Any], _TOOL]


class FunctionName(Struct):
    name: str


class NamedFunction(Struct):
    function: FunctionName
    type: Literal["function"] | None = None


class AllowedTools(Struct):
    tools: list[NamedFunction]
    mode: Literal["auto", "required"] = "auto"


class ChosenTools(Struct):
    """One function, or `allowed_tools`."""

    type: Literal["function", "allowed_tools"] | None = None
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(OpenAIRequest, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = {**OpenAIRequest.unbuilt, **_UNBUILT_OPTIONS}

    messages: list[MessageJson] = []  # noqa: RUF012
    input_ids: list[int] | None = None  # The prompt, in place of what `messages` would be rendered as.
    tools: list[ToolJson] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    task: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    enable_thinking: bool | None = None
    thinking: dict[str, Any] | None = None
    reasoning: Reasoning | None = None
    reasoning_effort: Annotated[str, Meta(examples=list(EFFORTS))] | int | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    return_meta_info: bool = False
    return_input_ids_in_sglext: bool = False
    return_output_ids_in_sglext: bool = False
    modalities: list[str] = []  # noqa: RUF012
    verbosity: str = "medium"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        for name, feature in _UNBUILT_OPTIONS.items():
            if fields.get(name) is not None:
                raise RequestError(f"{name}: {feature} is not supported")
        return super().from_json(fields)

    def check(self) -> None:
        super().check()
        if set(self.modalities) - {"text"}:
            raise RequestError("modalities: output other than text is not supported")
        if self.verbosity != "medium":
            raise RequestError("verbosity: the model has no such setting, so ask for it in a message")

    async def query(self, context: RequestContext) -> ChatQuery:
        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return ChatQuery(
            conversation=await self.conversation(context),
            input_ids=self.input_ids,
            params=self.sampling_params(max_tokens, defaults=context.frontend.text.chat_sampling),
            tool_choice=self.chosen_tools,
            answer_format=self.answer_format(),
            logprobs=LogprobQuery(num_top=self.top_logprobs),
            separate_reasoning=self.separate_reasoning or not self.shows_reasoning,
            routed_experts_start=self.routed_experts_start,
            priority=self.priority,
            routed_dp_rank=self.dp_rank,
            cache_salt=self.salt,
            field_names=self.field_names(),
        )

    async def conversation(self, context: RequestContext) -> Conversation:
        messages = self.messages
        if self.input_ids is not None and not messages:
            messages = _UNSEEN_MESSAGES
        if self.task and messages:
            messages = [*messages[:-1], messages[-1] | {"task": self.task}]
        effort_field, effort = self._effort()
        with errors_naming({"reasoning_effort": effort_field}):
            return await context.frontend.prepare.conversation(
                messages,
                self.tools,
                chat_template_kwargs=self.chat_template_kwargs,
                thinking=self._thinking_switch(effort),
                reasoning_effort=effort,
                continue_final_message=self.continue_final_message,
                add_generation_prompt=self.add_generation_prompt,
            )

    @property
    def chosen_tools(self) -> ToolChoice:
        match self.tool_choice:
            case str(mode):
                return ToolChoice(mode, parallel=self.parallel_tool_calls)
            case ChosenTools(type="function" | None, function=FunctionName(name=name)):
                return ToolChoice("required", name, parallel=False)  # Exactly one call, as with OpenAI.
            case ChosenTools(type="allowed_tools" | None, allowed_tools=AllowedTools(mode=mode, tools=tools)):
                names = tuple(tool.function.name for tool in tools)
                return ToolChoice(mode, parallel=self.parallel_tool_calls, allowed=names)
        raise RequestError("tool_choice must have the field that its type names: function or allowed_tools")

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def thinking_budgets(self) -> dict[str, int | None]:
        budgets = super().thinking_budgets()
        budgets["reasoning.max_tokens"] = self.reasoning.max_tokens if self.reasoning else None
        untyped = {
            "thinking.budget_tokens": (self.thinking or {}).get("budget_tokens"),
            "chat_template_kwargs.thinking_budget": (self.chat_template_kwargs or {}).get("thinking_budget"),
        }
        for field, budget in untyped.items():
            if budget is not None and type(budget) is not int:
                raise RequestError(f"{field} must be an integer")
        return budgets | untyped

    def field_names(self) -> dict[str, str]:
        names = super().field_names()
        if self.max_completion_tokens is not None:
            names["max_new_tokens"] = "max_completion_tokens"
        return names

    def _effort(self) -> tuple[str, Any]:
        """The field that gives the effort, in SGLang's order, and its value."""
        if self.thinking and self.thinking.get("effort") is not None:
            return "thinking.effort", self.thinking["effort"]
        if self.reasoning and self.reasoning.effort is not None:
            return "reasoning.effort", self.reasoning.effort
        return "reasoning_effort", self.reasoning_effort

    def _thinking_switch(self, effort: Any) -> dict[str, Any] | None:
        """Every switch but those in `chat_template_kwargs`, as the `thinking` object."""
        thinking = self.thinking or {}
        reasoning = self.reasoning or Reasoning()
        if thinking.get("type") is not None:
            return thinking
        for is_on in (self.enable_thinking, reasoning.enabled):
            if is_on is not None:
                return {"type": "enabled" if is_on else "disabled"}
        # In these two objects, a budget asks for thinking. The other budgets only limit it.
        if effort is None and (thinking.get("budget_tokens") or reasoning.max_tokens):
            return {"type": "enabled"}
        return None
