"""A request's tools, and the calls in its earlier turns."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.chat.formats.fields import check_choice, expect, optional, parse_json, to_json
from lockstep.protocol.errors import RequestError

# No tool-call format has a way to escape these characters in a name.
TOOL_NAME = re.compile(r'[^"<>\\\x00-\x1f\ud800-\udfff]{1,256}')

FREE_TEXT_KEY = "input"  # The model sees a tool that takes free text as a function of this one string.

_SERVER_OPTIONS = ("strict", "defer_loading", "text_grammar")  # The keys of a function that are not for the model.


@dataclass(frozen=True)
class Tool:
    name: str
    function: Mapping[str, Any]  # As the client wrote it: the key order shows in the prompt.
    strict: bool = False  # Its arguments must fit its schema.
    deferred: bool = False  # It is described where a message refers to it, and not with the other tools.
    text_grammar: str | None = None  # The Lark grammar of its one string, `FREE_TEXT_KEY`.

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON schema of the arguments."""
        return self.function.get("parameters") or {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Call:
    """A tool call in an earlier turn."""

    id: str | None
    name: str
    arguments: Mapping[str, Any]  # Text that is no JSON object stands under the one key `arguments`.
    arguments_json: str  # As the client sent it, and so not always JSON.


def read_tools(value: Any, where: str) -> tuple[Tool, ...]:
    return tuple(_read_tool(tool, f"{where}[{index}]") for index, tool in enumerate(optional(value, list, where) or []))


def read_call(call: Any, where: str) -> Call:
    """No arguments are refused: a client sends back what the model wrote, and does so on every later turn."""
    name, function = _read_function(call, where)
    given = function.get("arguments") or {}
    text = given if isinstance(given, str) else to_json(given)
    arguments = parse_json(text)
    if not isinstance(arguments, dict):
        arguments = {"arguments": text}
    return Call(optional(call.get("id"), str, f"{where}.id"), name, arguments, text)


def _read_tool(tool: Any, where: str) -> Tool:
    name, function = _read_function(tool, where)
    optional(function.get("description"), str, f"{where}.function.description")
    optional(function.get("parameters"), dict, f"{where}.function.parameters")

    def is_set(option: str) -> bool:
        inside = optional(function.get(option), bool, f"{where}.function.{option}")
        return bool(inside or optional(tool.get(option), bool, f"{where}.{option}"))

    shown = {key: value for key, value in function.items() if value is not None and key not in _SERVER_OPTIONS}
    text_grammar = optional(function.get("text_grammar"), str, f"{where}.function.text_grammar")
    return Tool(name, shown, strict=is_set("strict"), deferred=is_set("defer_loading"), text_grammar=text_grammar)


def _read_function(value: Any, where: str) -> tuple[str, dict[str, Any]]:
    check_choice(expect(value, dict, where).get("type"), ("function",), f"{where}.type")
    function = expect(value.get("function"), dict, f"{where}.function")
    name = expect(function.get("name"), str, f"{where}.function.name")
    if not TOOL_NAME.fullmatch(name):
        raise RequestError(f'{where}.function.name must be 1 to 256 printable characters other than " < > \\')
    return name, function
