"""The tool calls of V3, R1 and V3.1: a name and JSON between special tokens.

One reader takes both forms. It relies on the name and the JSON, and hardly on which token stands between them.
"""

import re
from collections.abc import Mapping
from typing import Any

from lockstep.chat.formats.markers import CALL, CALL_END, CALLS, CALLS_END, SEPARATOR
from lockstep.chat.formats.tools import TOOL_NAME
from lockstep.chat.parsers.call_reader import CallReader
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner, shared_length
from lockstep.chat.parsers.tags import Role, Tag, Vocabulary, closest_name, lex_stump
from lockstep.chat.parsers.tool_format import ToolFormat

_TOKENS = (CALLS, CALLS_END, CALL, CALL_END, SEPARATOR)
_VOCABULARY = Vocabulary(
    [
        Tag(Role.BLOCK, CALLS, is_marked=True),
        Tag(Role.BLOCK, CALLS_END, is_marked=True, closes=True),
        Tag(Role.CALL, CALL, is_marked=True),
        Tag(Role.CALL, CALL_END, is_marked=True, closes=True),
        Tag(Role.SEPARATOR, SEPARATOR, is_marked=True),
    ],
    starts=("<", "｜", "▁", "tool▁"),
)
_ROLES: Mapping[str, Role] = {
    "toolcallsbegin": Role.BLOCK,
    "toolcallsend": Role.BLOCK,
    "toolcallbegin": Role.CALL,
    "toolcallend": Role.CALL,
    "toolsep": Role.SEPARATOR,
    "toolseparator": Role.SEPARATOR,
}
_TAG_WINDOW = re.compile(r"""<?[\w▁｜|/ ="'-]{0,48}\n?""")
_FENCE = "```"
_FENCE_WINDOW = re.compile(r"`{0,4} ?[A-Za-z]{0,16}")  # With the name of a language.
_BACKTICKS = re.compile(r"`{0,4}")
_TYPE = "function"  # V3 and R1 write this before the separator, and the name after it.


def _lex(scanner: Scanner) -> Reading[Tag | None]:
    window, next_char = yield from scanner.window(_TAG_WINDOW)
    text = window + ">" if next_char == ">" else window.rstrip()
    name = closest_name(text, tuple(_ROLES)) if text.endswith((">", "｜")) else None
    if name:
        is_marked = text.startswith("<｜") or "▁" in text
        return Tag(_ROLES[name], scanner.take(len(text)), closes=name.endswith("end"), is_marked=is_marked)
    length = shared_length(window, _TOKENS)
    if length > 1 and not text.endswith("｜>"):  # Cut short, and not one of the model's other tokens.
        return Tag(Role.UNKNOWN, scanner.take(length), is_marked="▁" in window[:length], is_whole=False)
    return lex_stump(scanner, window + next_char, _TOKENS)


class _V3Reader(CallReader):
    def __init__(self, scanner: Scanner, out: Writer) -> None:
        super().__init__(scanner, out, _VOCABULARY, _lex)

    def _read_call(self, tag: Tag) -> Reading[None]:
        if (yield from self._tags.peek()):
            return
        text, end = yield from self._read_name()
        name = self._tool_name(tag, text, end)
        read: list[Tag | str] = [text, end]
        is_named = end.role is Role.SEPARATOR
        if name == _TYPE and end.role not in (Role.SYMBOL, Role.END) and (yield from self._name_follows()):
            separator = end
            text, end = yield from self._read_name()
            name = self._tool_name(separator, text, end)
            read += [text, end]
            is_named = True

        is_opened = not tag.closes and any(other.is_marked for other in self._run) and " " not in text
        ends_within_name = end.role is Role.END or (name == _TYPE and (yield from self._is_cut_off()))
        if ends_within_name and (is_opened or is_named):
            self._drop_run()
            return
        has_body = end.role is not Role.END
        if end.text == "\n":
            has_body = (yield from self._tags.peek_char()) in ("{", "`")
        if not TOOL_NAME.fullmatch(name) or not (is_named or (has_body and (is_opened or name in self._out.tools))):
            self._tags.give_back(*(_as_read(item) for item in read))
            return
        self._begin_call(name)
        yield from self._read_arguments(end)

    def _read_name(self) -> Reading[tuple[str, Tag]]:
        parts: list[str] = []
        end = yield from self._tags.next(parts.append, symbols=("\n", "{", "`"))
        return "".join(parts), end

    def _name_follows(self) -> Reading[bool]:
        while (following := (yield from self._tags.peek())) and following.role is Role.SEPARATOR:
            self._tags.skip()
        return (yield from self._tags.peek_char()) not in ("", "{", "`")

    def _tool_name(self, before: Tag, text: str, after: Tag) -> str:
        """Where a token is lost or damaged, the name runs together with what is left of it."""
        name = text.strip()
        if name in self._out.tools:
            return name
        name = name.strip("<>\"': ")
        readings = [name, name.removeprefix(_TYPE).lstrip("<: ")]
        if not before.is_whole:
            readings += [before.text[-length:] + name for length in range(1, len(before.text))]
        # A character may stand in place of a token's bracket.
        if before.is_marked and not before.text.endswith(">"):
            readings.append(name[1:])
        if after.is_marked and not after.text.startswith("<"):
            readings.append(name[:-1])
        return next((reading for reading in readings if reading in self._out.tools or reading == _TYPE), name)

    def _read_arguments(self, after_name: Tag) -> Reading[None]:
        if after_name.text == "{":
            self._tags.give_back("{")
        else:
            yield from self._skip_to_arguments(after_name)
        following = yield from self._tags.peek()
        if following or (after_name.closes and (yield from self._tags.peek_char()) != "{"):
            if not (yield from self._is_cut_off()):
                self._out.arguments("{}")
                self._out.close_call()
            return
        end = yield from self._tags.next(self._out.arguments, in_json=True, symbols=("`",))
        if end.role is Role.SYMBOL:
            yield from self._skip_window(_BACKTICKS)
        else:
            self._tags.give_back(end)
        if end.role is Role.SYMBOL or not (yield from self._is_cut_off()):
            self._out.close_call()

    def _skip_to_arguments(self, after_name: Tag) -> Reading[None]:
        """Skips separators, fences and white space."""
        if after_name.text == "`":
            yield from self._skip_window(_FENCE_WINDOW)
        yield from self._tags.skip_doubled_bracket()
        while not after_name.closes:
            following = yield from self._tags.peek()
            if following and following.role is not Role.SEPARATOR:
                return
            is_fence = (yield from self._tags.peek_char()) == "`"
            self._tags.skip()
            if is_fence:
                yield from self._skip_window(_FENCE_WINDOW)
            elif following is None:
                return

    def _skip_window(self, pattern: re.Pattern[str]) -> Reading[None]:
        window, _ = yield from self._scanner.window(pattern)
        self._scanner.take(len(window))


def _as_read(item: Tag | str) -> Tag | str:
    """Symbols are text to everyone but the reader that asked for them."""
    return item.gap + item.text if isinstance(item, Tag) and item.role is Role.SYMBOL else item


def _v3_rule(lark: LarkBuilder, name: str, schema: Mapping[str, Any] | None) -> str:
    head = lark.text(f"{CALL}{_TYPE}{SEPARATOR}{name}\n{_FENCE}json\n")
    return " ".join([head, lark.arguments(schema), lark.text(f"\n{_FENCE}{CALL_END}")])


def _v31_rule(lark: LarkBuilder, name: str, schema: Mapping[str, Any] | None) -> str:
    return " ".join([lark.text(CALL + name + SEPARATOR), lark.arguments(schema), lark.text(CALL_END)])


_SHARED: dict[str, Any] = {
    "tokens": _TOKENS,
    "openers": (CALLS, CALL),
    "block": CALLS,
    "block_end": CALLS_END,
    "reader": _V3Reader,
}
V3 = ToolFormat(**_SHARED, separator=("\n",), call_rule=_v3_rule)
V31 = ToolFormat(**_SHARED, separator=(), call_rule=_v31_rule)
