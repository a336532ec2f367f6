"""A request that is ready to run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.chat.formats import ThinkState, Tool
from lockstep.chat.parsers import ReasoningFormat, ReplyParser, ToolFormat
from lockstep.chat.stops import Stops
from lockstep.frontend.field_names import FieldNames
from lockstep.frontend.truncation import Truncation
from lockstep.protocol.messages import Request
from lockstep.protocol.seeds import seed_of_choice


@dataclass(frozen=True)
class Thinking:
    """The tokens around a reply's reasoning."""

    start: int | None
    end: int
    is_open: bool  # The reply begins inside the block.


@dataclass(frozen=True, kw_only=True)
class Parsing:
    """How to split a chat's reply into reasoning, content and tool calls."""

    reasoning: ReasoningFormat | None
    think_state: ThinkState
    tool_format: ToolFormat | None = None
    tools: tuple[Tool, ...] = ()
    allowed_tools: tuple[str, ...] | None = None  # None allows all.
    single_call: bool = False  # The reply ends with its first call.
    answer_schema: Mapping[str, Any] | None = None

    def new_parser(self) -> ReplyParser:
        return ReplyParser(
            self.reasoning,
            self.tool_format,
            self.think_state,
            self.tools,
            allowed=self.allowed_tools,
            single_call=self.single_call,
            answer_schema=self.answer_schema,
        )


@dataclass(frozen=True, kw_only=True)
class Job:
    """A checked request, and how to turn its tokens into text."""

    request: Request
    stops: Stops
    skipped: frozenset[int]  # Tokens that leave no text.
    thinking: Thinking | None = None
    parsing: Parsing | None = None
    truncation: Truncation | None = None
    routed_shape: tuple[int, int] | None = None  # Of a position's routed experts, if the request asks for them.
    field_names: FieldNames = field(default_factory=dict)  # For the errors that the engine finds later.

    @property
    def seed(self) -> int:
        """A request with this seed gets this job's reply as its first choice."""
        sampling = self.request.sampling
        assert sampling.seed is not None
        return seed_of_choice(sampling.seed, sampling.choice)
