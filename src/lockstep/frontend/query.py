"""A chat request in no protocol's shape. Every chat route and `lockstep.Engine` builds one, and then runs it:

with frontend.admit(num_choices=n) as group:
    conversation = await frontend.prepare.conversation(messages, tools, reasoning_effort=...)
    chat = await frontend.prepare.chat(ChatQuery(conversation=conversation, params=...))
    frontend.submit(group, [chat.job])
    async for event in stream_events(group, chat): ...
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lockstep.chat.formats import Conversation
from lockstep.frontend.params import SamplingParams
from lockstep.protocol.messages import LogprobQuery


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"  # "none" also keeps the tools out of the prompt.
    allowed: tuple[str, ...] | None = None  # The names that a call may use. The prompt describes every tool even so.
    parallel: bool = True  # Otherwise the reply ends after its first call.

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        """Exactly one call, of this tool."""
        return cls("required", (name,), parallel=False)


@dataclass(frozen=True)
class AnswerFormat:
    """The JSON schema of the answer. It binds neither the reasoning nor tool calls."""

    schema: Mapping[str, Any]
    strict: bool = False  # Refuse a keyword that cannot be enforced, instead of enforcing the rest.


@dataclass(frozen=True, kw_only=True)
class ChatQuery:
    conversation: Conversation
    params: SamplingParams  # A `max_new_tokens` beyond what the context has left is lowered to that.
    tool_choice: ToolChoice = ToolChoice()
    answer_format: AnswerFormat | None = None
    logprobs: LogprobQuery = LogprobQuery()  # noqa: RUF009
    separate_reasoning: bool = True
    priority: int = 0
    cache_salt: str = ""
    # The client's names for the fields of this query and of `params`, where they differ. Errors use them.
    field_names: Mapping[str, str] = field(default_factory=dict)
