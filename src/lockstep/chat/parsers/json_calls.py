"""The tool calls of Qwen, Llama 3 and Granite: each is a JSON object of a name and arguments.

Qwen puts tags around each object. Granite writes a marker and a list, and Llama 3 a marker and objects with semicolons
between them. Both often leave the marker out. One reader takes all three: it relies on the object, and needs a tag
only to tell a call from JSON that is the answer.
"""

import ast
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from lockstep.chat.formats.fields import NOT_JSON, parse_json, to_json
from lockstep.chat.formats.markers import GRANITE_CALLS, LLAMA_CALLS, QWEN_CALL, QWEN_CALL_END
from lockstep.chat.formats.tools import TOOL_NAME
from lockstep.chat.parsers.call_reader import CallReader
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner, Sink, shared_length
from lockstep.chat.parsers.tags import Role, Tag, Vocabulary, closest_name, lex_stump
from lockstep.chat.parsers.tool_format import ToolFormat

_TAGS = (QWEN_CALL, QWEN_CALL_END, LLAMA_CALLS, GRANITE_CALLS)
_VOCABULARY = Vocabulary(
    [Tag(Role.CALL, tag, closes=tag == QWEN_CALL_END, is_marked=tag.startswith("<|")) for tag in _TAGS],
    starts=("<", "[", "{", "|<", "tool_call|>", *(tag.removeprefix("<") for tag in _TAGS)),
)
_TAG_NAMES = ("toolcall", "functioncall", "pythontag")
_TAG_WINDOW = re.compile(r"""<?[\w/| ="'-]{0,48}\n?""")
_ARGUMENTS_KEYS = ("arguments", "parameters", "input")

# An object may be a call if it has one of a call's keys first.
_OBJECT_WINDOW = re.compile(r"""\[?\s{0,16}(?:\{\s{0,16}(?:["']\w{0,12})?)?""")
_FIRST_KEYS = ("name", "type", "id", *_ARGUMENTS_KEYS)
_HEAD_WINDOW = re.compile(r"[^{}<]{0,320}")
_NAME = rf'\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"({TOOL_NAME.pattern})"'
_HEAD = re.compile(rf'{_NAME}\s*,\s*"(?:{"|".join(_ARGUMENTS_KEYS)})"\s*:\s*')
_PUNCTUATION = ("}", "]", ",", ";")


class _WrittenCall(NamedTuple):
    name: str
    arguments: str


def _lex(scanner: Scanner) -> Reading[Tag | None]:
    if (yield from scanner.next_char()) in ("[", "{"):
        return (yield from _lex_object(scanner))
    window, next_char = yield from scanner.window(_TAG_WINDOW)
    if next_char == ">" and closest_name(window, _TAG_NAMES):
        text = scanner.take(len(window) + 1)
        return Tag(Role.CALL, text, closes="/" in window[:4], is_marked=text.startswith("<|"))
    if window.startswith("<") and window.endswith("\n") and closest_name(window, _TAG_NAMES):
        return Tag(Role.UNKNOWN, scanner.take(len(window) - 1), is_whole=False)
    ahead = window + next_char
    length = shared_length(ahead, _TAGS)
    if length and ahead[length : length + 1] in ("[", "{"):
        return Tag(Role.UNKNOWN, scanner.take(length), is_whole=False)
    return lex_stump(scanner, ahead, _TAGS)


def _lex_object(scanner: Scanner) -> Reading[Tag | None]:
    """The opening brace of what may be a call, with the bracket of a list before it."""
    window, next_char = yield from scanner.window(_OBJECT_WINDOW)
    opening, brace, rest = window.partition("{")
    key = rest.strip()[1:]
    if key in _FIRST_KEYS or (not next_char and any(known.startswith(key) for known in _FIRST_KEYS)):
        return Tag(Role.SYMBOL, scanner.take(len(opening + brace)))
    return None


class _JsonCallReader(CallReader):
    def __init__(self, scanner: Scanner, out: Writer, *, needs_a_tag: bool) -> None:
        super().__init__(scanner, out, _VOCABULARY, _lex)
        self._needs_a_tag = needs_a_tag

    def _read_call(self, tag: Tag) -> Reading[None]:
        if tag.role is not Role.SYMBOL:
            return
        window, next_char = yield from self._scanner.window(_HEAD_WINDOW)
        named = re.match(_NAME, window)
        is_declared = named is not None and named[1] in self._out.tools
        is_tagged = self._run_has_call or any(other.role is Role.CALL for other in self._run)
        opens_reply = not self._needs_a_tag and not self._out.has_content
        if not is_tagged and (self._out.is_in_code or (named and not is_declared)):
            return
        head = _HEAD.fullmatch(window)
        if head and next_char == "{" and (is_tagged or opens_reply):
            self._scanner.take(len(window))
            self._begin_call(head[1])
            is_closed = yield from self._read_object(self._out.arguments, depth=0)
            if is_closed or not (yield from self._is_cut_off()):
                self._out.close_call()
            yield from self._skip_punctuation()
        else:
            yield from self._read_whole_call(is_tagged=is_tagged, opens_reply=opens_reply)

    def _read_whole_call(self, *, is_tagged: bool, opens_reply: bool) -> Reading[None]:
        """The keys are not in the usual order, or only what follows can show that this is a call."""
        parts: list[str] = []
        is_closed = yield from self._read_object(parts.append, depth=1)
        body = "".join(parts)
        is_cut_off = not is_closed and (yield from self._is_cut_off())
        if is_cut_off and (is_tagged or (opens_reply and self._may_begin_call(body))):
            self._drop_run()
            return
        call = _parse_call("{" + body, needs_arguments=not is_tagged)
        if call is None or not (is_tagged or call.name in self._out.tools):
            self._tags.give_back(body)
            return
        punctuation = yield from self._skip_punctuation()
        following = yield from self._tags.peek()
        is_confirmed = following is not None and (following.role is Role.CALL or not self._needs_a_tag)
        if not (is_tagged or opens_reply or is_confirmed):
            self._tags.give_back(body + punctuation)
            return
        self._begin_call(call.name)
        self._out.arguments(call.arguments)
        self._out.close_call()

    def _may_begin_call(self, body: str) -> bool:
        start = "{" + body.lstrip()
        return any(_head(name, key).startswith(start) for name in self._out.tools for key in _ARGUMENTS_KEYS)

    def _read_object(self, sink: Sink, depth: int) -> Reading[bool]:
        """Reads to the brace that closes the object. Returns False if a tag or the end comes first."""
        while True:
            tag = yield from self._tags.next(sink, in_json=True, symbols=("{", "}"))
            if tag.role is not Role.SYMBOL:
                self._tags.give_back(tag)
                return False
            sink(tag.gap + tag.text)
            depth += tag.text.count("{") - tag.text.count("}")
            if depth == 0:
                return True

    def _skip_punctuation(self) -> Reading[str]:
        """Skips and returns what closes a call's object or list, or separates it from the next."""
        skipped: list[str] = []
        while (yield from self._tags.peek_char()) in _PUNCTUATION:
            tag = yield from self._tags.next(skipped.append, symbols=_PUNCTUATION)
            skipped.append(tag.gap + tag.text)
        return "".join(skipped)


def _parse_call(text: str, *, needs_arguments: bool) -> _WrittenCall | None:
    """The call, if the text is an object with a name, arguments and nothing else of substance."""
    call = parse_json(text)
    if call is NOT_JSON:
        call = _parse_python(text)
    if not isinstance(call, dict) or not call.keys() <= set(_FIRST_KEYS):
        return None
    name = call.get("name")
    given = [call[key] for key in _ARGUMENTS_KEYS if key in call]
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name) or len(given) > 1 or (needs_arguments and not given):
        return None
    arguments = given[0] if given and given[0] else {}
    return _WrittenCall(name, arguments if isinstance(arguments, str) else to_json(arguments))


def _parse_python(text: str) -> Any:
    """An object in Python's quotes and constants, as small models sometimes write it."""
    try:
        return parse_json(to_json(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return NOT_JSON


def _head(name: str, key: str = "arguments") -> str:
    return f'{{"name": "{name}", "{key}": '


def _rule(lark: LarkBuilder, name: str, schema: Mapping[str, Any] | None, key: str = "arguments") -> str:
    return " ".join([lark.text(_head(name, key)), lark.arguments(schema), lark.text("}")])


QWEN = ToolFormat(
    tokens=(QWEN_CALL, QWEN_CALL_END),
    openers=(QWEN_CALL,),
    block=QWEN_CALL,
    block_end=QWEN_CALL_END,
    padding="\n",
    separator=("\n", QWEN_CALL_END, "\n", QWEN_CALL, "\n"),
    reader=partial(_JsonCallReader, needs_a_tag=True),
    call_rule=_rule,
)
LLAMA = ToolFormat(
    tokens=(LLAMA_CALLS,),
    openers=(LLAMA_CALLS,),
    block=LLAMA_CALLS,
    separator=("; ",),
    reader=partial(_JsonCallReader, needs_a_tag=False),
    call_rule=partial(_rule, key="parameters"),
    unmarked_head=partial(_head, key="parameters"),
)
GRANITE = ToolFormat(
    tokens=(GRANITE_CALLS,),
    openers=(GRANITE_CALLS, QWEN_CALL),  # Granite 3.1 writes the second, though its prompt asks for the first.
    block=GRANITE_CALLS + "[",
    block_end="]",
    separator=(", ",),
    reader=partial(_JsonCallReader, needs_a_tag=False),
    call_rule=_rule,
    unmarked_head=lambda name: "[" + _head(name),
)
