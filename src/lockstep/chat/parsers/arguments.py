"""Mends a call's arguments where the tool's schema shows what was meant."""

import re
from collections.abc import Mapping
from typing import Any

from lockstep.chat import schemas
from lockstep.chat.formats import Tool
from lockstep.chat.formats.fields import parse_json, to_json

_WRAPPERS = ("arguments", "input", "parameters", "params", "args", "kwargs")
_MAX_HEAD_CHARS = 64
_HEAD = re.compile(r'\s*(?:\{\s*(?:"(?P<key>\w*))?)?')  # Up to the end of the first key.


class ArgumentsFilter:
    """Passes arguments on as they arrive, unless they may need mending. Those come out whole at the end.

    Models sometimes put all arguments inside one named `arguments` or the like, or write them as a JSON string.
    """

    def __init__(self, tool: Tool | None, declared: Mapping[str, Any]) -> None:
        self._tool = tool
        self._declared = declared
        self._held: list[str] = []
        self._drops_repeats = tool is not None and tool.strict and schemas.has_sets(tool.parameters)
        self._holds_all = self._drops_repeats
        self._passes_all = tool is None

    def push(self, text: str) -> str:
        """The text that can be passed on now."""
        if self._passes_all:
            return text
        self._held.append(text)
        if self._holds_all:
            return ""
        held = "".join(self._held)
        start = held[:_MAX_HEAD_CHARS]
        head = _HEAD.match(start)
        assert head is not None
        if head.end() == len(held):
            return ""
        key = head["key"]
        self._holds_all = start.lstrip().startswith('"') or (key in (*_WRAPPERS, "name") and key not in self._declared)
        if self._holds_all:
            return ""
        self._passes_all = True
        self._held.clear()
        return held

    def finish(self) -> str:
        text = "".join(self._held)
        if self._tool is None or not self._holds_all:
            return text
        written = parse_json(text)
        meant = self._unwrapped(written, self._tool.name)
        if self._drops_repeats:
            meant = schemas.without_repeats(meant, self._tool.parameters)
        return text if meant == written else to_json(meant)

    def _unwrapped(self, written: Any, tool_name: str) -> Any:
        """Wrappers come off only if what is inside looks like this tool's arguments."""
        inner = _decoded(written)
        while isinstance(inner, dict):
            if not inner or inner.keys() & self._declared.keys():
                return {key: value for key, value in inner.items() if not self._is_empty_wrapper(key, value)}
            keys = [key for key in inner if (key, inner[key]) != ("name", tool_name)]
            if len(keys) != 1 or keys[0] not in _WRAPPERS:
                break
            inner = _decoded(inner[keys[0]])
        return written

    def _is_empty_wrapper(self, key: str, value: Any) -> bool:
        """What is left of a DSML parameter that enclosed the others."""
        return key in _WRAPPERS and key not in self._declared and value == ""


def _decoded(value: Any) -> Any:
    return parse_json(value) if isinstance(value, str) else value
