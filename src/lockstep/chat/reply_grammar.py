"""The grammar of a chat's reply, from the request's tools, its tool choice and the format of its answer.

The front end works out what must be constrained, as a `ReplySpec`. Turning that into a grammar means trying the
client's schemas on llguidance, so that happens where grammars are checked.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from llguidance import LLMatcher

from lockstep.chat.enforceable import grammar_problem, make_enforceable
from lockstep.chat.formats import Conversation, Tool
from lockstep.chat.formats.fields import to_json
from lockstep.chat.parsers import TOOL_CALL_PARSERS, ToolFormat
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.protocol.errors import RequestError

_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # Or "none" or "required".
    name: str | None = None  # The one tool that a required call must use.
    parallel: bool = True
    allowed: tuple[str, ...] | None = None  # The only tools that may be called. The prompt still shows them all.

    @property
    def names(self) -> tuple[str, ...] | None:
        """Those of the only tools that may be called, or None for all."""
        return self.allowed if self.name is None else (self.name,)

    def as_shown(self, conversation: Conversation) -> Conversation:
        """A model that is shown tools calls them, and one that must call a tool has to be shown it."""
        if self.mode == "none":
            return replace(conversation, tools=(), deferred_tools=())
        if self.mode == "required" and self.names:
            return conversation.describing(self.names)
        return conversation

    def callable_among(self, tools: Sequence[Tool]) -> list[Tool]:
        """The tools that a reply may call. Raises RequestError if the choice cannot be met."""
        if self.mode == "none":
            return []
        if self.mode == "required" and not tools:
            raise RequestError("tool_choice forces a call, which needs tools")
        names = self.names
        if names is None:
            return list(tools)
        unknown = set(names) - {tool.name for tool in tools}
        if unknown:
            raise RequestError(f"tool_choice names {min(unknown)!r}, which is not in tools")
        if self.mode == "required" and not names:
            raise RequestError("tool_choice forces a call, but allows no tool")
        chosen = set(names)
        return [tool for tool in tools if tool.name in chosen]


@dataclass(frozen=True)
class AnswerFormat:
    """The JSON that a reply must be, unless it calls tools."""

    schema: Mapping[str, Any] | str  # A JSON schema, or its text.
    strict: bool = True  # A keyword that cannot be enforced is an error. Otherwise it is left out.
    field: str = "response_format"  # The request's field, for errors.


class ToolSpec(NamedTuple):
    name: str
    schema: Any  # None leaves the arguments free.
    strict: bool
    text_grammar: str | None = None  # Binds the call in place of `schema`.


class AnswerSpec(NamedTuple):
    schema: Any  # A JSON schema, or its text.
    strict: bool
    field: str
    drops_repeats: bool  # The reply's parser drops the repeats in this answer's sets.

    def enforceable_schema(self) -> Any:
        try:
            schema = json.loads(self.schema) if isinstance(self.schema, str) else self.schema
        except ValueError as error:
            raise RequestError(f"{self.field} is invalid: {error}") from None
        if isinstance(schema, dict):
            make_enforceable(schema, self.field, strict=self.strict, drops_repeats=self.drops_repeats)
        return schema


class ReplySpec(NamedTuple):
    """What a reply may be: calls if they are forced, or else an answer, which calls may replace or follow."""

    parser: str | None  # The tool format, as a key of TOOL_CALL_PARSERS. None if calls are not constrained.
    token_ids: Mapping[str, int]  # Of those of the format's markers that are tokens.
    tools: Sequence[ToolSpec]
    forces_call: bool
    parallel: bool
    answer: AnswerSpec | None  # None is free text.

    @classmethod
    def from_json(cls, text: str) -> Self:
        spec = cls(*json.loads(text))
        tools = [ToolSpec(*tool) for tool in spec.tools]
        return spec._replace(tools=tools, answer=AnswerSpec(*spec.answer) if spec.answer else None)

    def lark(self) -> str:
        assert self.parser is not None
        lark = LarkBuilder(self.token_ids)
        calls = _CallRules(lark, TOOL_CALL_PARSERS[self.parser], self.tools, self.parallel)
        if self.answer:
            schema = self.answer.enforceable_schema()
            answer = lark.json(schema if isinstance(schema, dict) else {"allOf": [schema]})
            # The lexer could not tell unmarked calls from the answer, so here the marker is needed.
            return lark.source(f"{calls.marked()} | {answer}")
        if self.forces_call:
            return lark.source(" | ".join([calls.marked(), *calls.unmarked()]))
        return lark.source(calls.after_free_text())


def takes_text_grammars(parser: str | None, token_id: Callable[[str], int | None]) -> bool:
    """A tool's own grammar can bind only text that is written unescaped, and that a token ends."""
    tool_format = TOOL_CALL_PARSERS.get(parser or "")
    return bool(tool_format and tool_format.text_call_rule and token_id(tool_format.tokens[0]) is not None)


def plan_reply(
    tools: Sequence[Tool],
    choice: ToolChoice,
    answer: AnswerSpec | None,
    parser: str | None,
    token_id: Callable[[str], int | None],
) -> ReplySpec | None:
    """None if nothing constrains the reply. `parser` names the tool format, and `token_id` looks its markers up."""
    allowed = choice.callable_among(tools)
    forces_call = choice.mode == "required"
    is_restricted = choice.mode != "none" and len(allowed) < len(tools)
    has_strict_tool = any(tool.strict for tool in allowed)
    text_grammars = {tool.name: tool.text_grammar for tool in allowed if takes_text_grammars(parser, token_id)}
    if parser is None and (forces_call or is_restricted or has_strict_tool):
        what = "tool_choice" if forces_call or is_restricted else "tools: a strict tool"
        raise RequestError(f"{what} needs a server started with --tool-call-parser")
    if answer and not forces_call and not (parser and allowed):
        return ReplySpec(None, {}, [], forces_call=False, parallel=False, answer=answer)
    if not (parser and (forces_call or answer or is_restricted or has_strict_tool or any(text_grammars.values()))):
        return None

    # Where the whole reply is constrained anyway, so is every tool. After free text, only the strict ones are.
    binds_all = forces_call or answer is not None
    by_name = {tool.name: tool for tool in allowed}
    specs = [
        ToolSpec(name, tool.parameters if binds_all or tool.strict else None, tool.strict, text_grammars.get(name))
        for name, tool in by_name.items()
    ]
    found = {marker: token_id(marker) for marker in TOOL_CALL_PARSERS[parser].tokens}
    token_ids = {marker: id for marker, id in found.items() if id is not None}
    return ReplySpec(parser, token_ids, specs, forces_call, choice.parallel, None if forces_call else answer)


class _CallRules:
    """Lark expressions for one or more calls."""

    def __init__(self, lark: LarkBuilder, tool_format: ToolFormat, tools: Sequence[ToolSpec], parallel: bool) -> None:
        self._lark = lark
        self._format = tool_format
        self._schemas = {tool.name: _arguments_schema(tool) for tool in tools}
        self._text_grammars = {tool.name: _text_grammar(tool) for tool in tools}
        self._parallel = parallel

    @cached_property
    def _call(self) -> str:
        return self._lark.rule(" | ".join(map(self._call_of, self._schemas)))

    def _call_of(self, name: str) -> str:
        if self._format.text_call_rule and (grammar := self._text_grammars[name]):
            return self._format.text_call_rule(self._lark, name, grammar)
        return self._format.call_rule(self._lark, name, self._schemas[name])

    @cached_property
    def _after_first_call(self) -> str:
        # As one literal, a separator or an ending would take the start of the other with it: the lexer never backs up.
        text = self._lark.text
        more = f"({' '.join(map(text, self._format.separator))} {self._call})*" if self._parallel else ""
        return f"{more} {text(self._format.padding)} {text(self._format.block_end)}"

    def marked(self) -> str:
        """A reply of calls alone."""
        opening = self._lark.text(self._format.block + self._format.padding)
        return rf"/\n\n?/? {opening} {self._call} {self._after_first_call}"

    def unmarked(self) -> list[str]:
        """The same without the marker, for each tool that may come first, if the format allows that."""
        head = self._format.unmarked_head
        if head is None:
            return []
        return [
            f'{self._lark.text(head(name))} {self._lark.arguments(schema)} "}}" {self._after_first_call}'
            for name, schema in self._schemas.items()
        ]

    def after_free_text(self) -> str:
        """Any text, in which the marker can only open calls."""
        lark = self._lark
        marker = self._format.tokens[0]
        marker_id = lark.token_ids.get(marker)
        head = self._format.unmarked_head
        if marker_id is not None and head is None:
            text = f"<[^{','.join(map(str, lark.token_ids.values()))}]>*"  # Token by token, so that any bytes may come.
            return f"{text} (<[{marker_id}]> {self._after_marker()})?" if self._schemas else text

        # A text that begins as an unmarked call does is no longer free.
        beginnings = [to_json(head(name)) for name in self._schemas] if head else []
        not_a_call = f" & ~(({' | '.join(beginnings)}) {_ANY_TEXT})" if beginnings else ""
        spellings = " | ".join(map(to_json, self._format.openers if head else [marker]))
        text = lark.lexeme(f"{_ANY_TEXT} & ~({_ANY_TEXT} ({spellings}) {_ANY_TEXT}){not_a_call}")
        if not self._schemas:
            return f"{text}?"
        openings = [lark.lexeme(f"{text} ({spellings})")]
        if marker_id is not None:
            openings.append(f"{text}? <[{marker_id}]>")
        return " | ".join([f"{text}?", f"({' | '.join(openings)}) {self._after_marker()}", *self.unmarked()])

    def _after_marker(self) -> str:
        opening = self._format.block.partition(self._format.tokens[0])[2] + self._format.padding
        return f"{self._lark.text(opening)} {self._call} {self._after_first_call}"


def _text_grammar(tool: ToolSpec) -> str | None:
    if tool.text_grammar and (problem := grammar_problem(LLMatcher.grammar_from_lark(tool.text_grammar))):
        raise RequestError(f"tools: the grammar of {tool.name!r} is invalid: {problem}")
    return tool.text_grammar


def _arguments_schema(tool: ToolSpec) -> dict[str, Any] | None:
    if tool.schema is None:
        return None
    schema: dict[str, Any] = tool.schema
    subject = f"tools: the schema of {tool.name!r}"
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(f"{subject} must be of type object")
    make_enforceable(schema, subject, strict=tool.strict, drops_repeats=True)
    return schema
