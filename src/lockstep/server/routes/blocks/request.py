"""The request fields that `/v1/messages` and `/v1/responses` share, most of them as extensions."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from lockstep.chat.formats import EFFORTS, Conversation
from lockstep.frontend import limits
from lockstep.protocol.errors import RequestError
from lockstep.server.endpoint import RequestContext
from lockstep.server.routes.blocks.history import History, Json
from lockstep.server.routes.blocks.node import Node
from lockstep.server.routes.openai.request import GenerationBody

Effort = Annotated[str, Meta(examples=list(EFFORTS))] | int


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # These two are OpenRouter's.
    enabled: bool | None = None
    max_tokens: int | None = None


class BlockRequest(GenerationBody, kw_only=True):
    unbuilt: ClassVar[Mapping[str, str]] = {
        **GenerationBody.unbuilt,
        "response_format": "this field of /v1/chat/completions",
        "reasoning_effort": "this field of /v1/chat/completions",
    }

    stream: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    thinking: ThinkingConfig | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningConfig | None = None

    def model_name(self, context: RequestContext) -> str:
        limits.at_most("model: its length", len(self.model or ""), limits.MAX_NAME_CHARS)
        return self.model or context.service.model_name

    def thinking_budgets(self) -> dict[str, int | None]:
        template_kwargs = Node(self.chat_template_kwargs or {}, "chat_template_kwargs")
        return super().thinking_budgets() | {
            "thinking.budget_tokens": self.thinking.budget_tokens if self.thinking else None,
            "reasoning.max_tokens": self.reasoning.max_tokens if self.reasoning else None,
            "chat_template_kwargs.thinking_budget": template_kwargs.optional("thinking_budget", int),
        }

    def new_history(self) -> History:
        reasoning = self.reasoning or ReasoningConfig()
        history = History(drops_old_reasoning=reasoning.context == "current_turn")
        history.set_effort(reasoning.effort, "reasoning.effort")
        return history

    async def conversation(
        self, context: RequestContext, history: History, tools: list[Json], *, continues: bool = False
    ) -> Conversation:
        """With `continues`, the reply goes on from the assistant's last message."""
        try:
            return await context.frontend.prepare.conversation(
                history.messages(),
                tools,
                chat_template_kwargs=self.chat_template_kwargs,
                thinking={"type": self.thinking_type()},
                reasoning_effort=history.effort,
                continue_final_message=continues,
                note_new_images=True,  # An agent would send a refused turn again for ever.
            )
        except RequestError as error:
            raise RequestError(history.in_clients_words(str(error))) from error

    def thinking_type(self) -> str | None:
        """The thinking switch, as a chat's `thinking.type`. None leaves it to the effort, and then to the server."""
        if self.thinking:
            return self.thinking.type
        reasoning = self.reasoning or ReasoningConfig()
        for is_on in (self.enable_thinking, reasoning.enabled):
            if is_on is not None:
                return "enabled" if is_on else "disabled"
        return "enabled" if reasoning.max_tokens and reasoning.effort is None else None
