"""Streaming a call's arguments as the object or text that a protocol wants, whatever the model has written."""

import re
from typing import Any

import msgspec

from lockstep.chat.formats.tools import FREE_TEXT_KEY
from lockstep.server.body import MAX_NESTING

UNREADABLE_KEY = "arguments"  # Holds arguments that are not a JSON object, as it does in a prompt.

_MAX_DEPTH = MAX_NESTING - 8  # The client sends the object back, some levels down in a body.
_SPACE = r"[ \t\r\n]*+"
_ESCAPE = r'\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4})|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})'
_CHARACTERS = re.compile(rf'(?:[^"\\\x00-\x1f]++|{_ESCAPE})*+')  # Whole characters of a JSON string.
_SIMPLE_VALUE = rf"(?:true|false|null|-?(?:0|[1-9][0-9]{{0,17}}))(?={_SPACE}[,}}])"
_MEMBER = rf'{_SPACE}"{_CHARACTERS.pattern}"{_SPACE}:{_SPACE}(?:(?P<quote>")|{_SIMPLE_VALUE})'
_FIRST_MEMBER = re.compile(rf"{_SPACE}\{{{_MEMBER}")
_NEXT_MEMBER = re.compile(rf"{_SPACE},{_MEMBER}")
_FREE_TEXT_START = re.compile(rf'{_SPACE}\{{{_SPACE}"{FREE_TEXT_KEY}"{_SPACE}:{_SPACE}"')


class ObjectArguments:
    """Passes on only what can begin a JSON object, since SDKs parse each piece and raise on anything else.

    Strings, which are the long values, pass as they come. From the first value that is not simple, the rest waits for
    the end of the call.
    """

    def __init__(self) -> None:
        self.value: dict[str, Any] = {}  # After `finish`: the members that a client finds in what was passed on.
        self._passed: list[str] = []
        self._num_settled_pieces = 0  # Those of `_passed` that make up whole members.
        self._held = ""

    def add(self, text: str) -> str:
        """Returns the text that can be passed on now."""
        self._held += text
        first_new = len(self._passed)
        while self._pass_next():
            pass
        return "".join(self._passed[first_new:])

    def finish(self, *, is_cut: bool) -> str:
        """Returns the rest. A call that was cut short stays unclosed, so that it cannot pass for a whole one."""
        written = "".join(self._passed) + self._held
        value = json_object(written)
        if value is not None:
            self.value = value
            return self._held
        if self._num_settled_pieces:
            self.value = msgspec.json.decode("".join(self._passed[: self._num_settled_pieces]) + "}")
        if is_cut or self._is_in_string or not written.strip():
            return ""
        self.value[UNREADABLE_KEY] = written
        unreadable = msgspec.json.encode({UNREADABLE_KEY: written}).decode()
        return ", " + unreadable.removeprefix("{") if self._passed else unreadable

    @property
    def _is_in_string(self) -> bool:
        return len(self._passed) > self._num_settled_pieces

    def _pass_next(self) -> bool:
        """Pass on the start of a member or more of a string. Returns whether more might follow at once."""
        if self._is_in_string:
            self._pass(_count_string_chars(self._held))
            if not self._held.startswith('"'):
                return False
            self._pass(1)
        else:
            member = (_NEXT_MEMBER if self._passed else _FIRST_MEMBER).match(self._held)
            if not member:
                return False
            self._pass(member.end())
            if member["quote"]:
                return True
        self._num_settled_pieces = len(self._passed)
        return True

    def _pass(self, num_chars: int) -> None:
        self._passed.append(self._held[:num_chars])
        self._held = self._held[num_chars:]


class FreeTextArgument:
    """Takes the text out of `{"input": "..."}` as it comes."""

    def __init__(self) -> None:
        self._held = ""
        self._has_started = False

    def add(self, text: str) -> str:
        """Returns the text that can be passed on now."""
        self._held += text
        if not self._has_started:
            start = _FREE_TEXT_START.match(self._held)
            if not start:
                return ""
            self._has_started = True
            self._held = self._held[start.end() :]
        end = _count_string_chars(self._held)
        decoded = msgspec.json.decode(f'"{self._held[:end]}"', type=str)
        self._held = self._held[end:]
        return decoded

    def finish(self, *, is_cut: bool) -> str:
        """Returns the rest. What is not one JSON string goes to the tool as it was written."""
        if self._has_started:
            is_broken = not is_cut and not self._held.startswith('"')
            return self._held.removesuffix('"}') if is_broken else ""
        arguments = json_object(self._held)
        if arguments is None:
            return "" if is_cut else self._held
        match list(arguments.values()):
            case []:
                return ""
            case [str(text)]:  # The model chose another name for it.
                return text
        return self._held


def json_object(text: str) -> dict[str, Any] | None:
    """The object that `text` spells, if it spells one that a client could send back."""
    try:
        value = msgspec.json.decode(text, type=dict[str, Any])
        return value if _depth(value) <= _MAX_DEPTH else None
    except (msgspec.DecodeError, RecursionError):
        return None


def _count_string_chars(text: str) -> int:
    """How much of `text` continues a JSON string, without closing it or ending inside an escape."""
    characters = _CHARACTERS.match(text)
    assert characters
    return characters.end()


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
