"""The tool calls of V3.2 and V4: a tag per parameter, turned into JSON as it arrives."""

import json
import re

from lockstep.chat.formats.fields import to_json
from lockstep.chat.formats.markers import DSML, INVOKE, INVOKE_END, JSON_VALUE, PARAMETER, PARAMETER_END, RAW_VALUE
from lockstep.chat.parsers.dsml_grammar import invoke_rule
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.chat.parsers.tool_format import ToolFormat, hold_next, hold_until, start_call

_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def _dsml_format(tag: str) -> ToolFormat:
    block_end = f"</{DSML}{tag}>"
    return ToolFormat(
        tokens=(DSML,),
        block=f"<{DSML}{tag}>",
        block_end=block_end,
        call=INVOKE,
        padding="\n",
        separator="\n",
        read_call=lambda scanner, out: _read_invoke(scanner, out, (INVOKE_END, block_end)),
        call_rule=invoke_rule,
    )


def _read_invoke(scanner: Scanner, out: Writer, ends: tuple[str, ...]) -> Reading[bool]:
    if not (yield from start_call(scanner, out, '">')):
        return False
    out.arguments("{")
    marker = yield from hold_next(scanner, out, "{", PARAMETER, *ends)
    if marker == "{":  # The models sometimes write one JSON object in place of the parameters.
        out.drop()
        yield from scanner.json_until(out.arguments, *ends, *("\n" + end for end in ends))
        return True

    comma = ""
    while marker not in ends:
        if marker == PARAMETER and (yield from _read_parameter(scanner, out, comma)):
            comma = ", "
            marker = yield from hold_next(scanner, out, PARAMETER, *ends)
            continue
        out.release()
        marker = yield from scanner.until(out.content, PARAMETER, *ends)
        if not marker:
            return True  # The object stays open: a call that was cut short must not pass for a whole one.
        out.hold(marker)
    out.drop()
    out.arguments("}")
    return True


def _read_parameter(scanner: Scanner, out: Writer, comma: str) -> Reading[bool]:
    key, kind = yield from hold_until(scanner, out, RAW_VALUE, JSON_VALUE, '">', "\n")
    if kind in ("\n", ""):
        return False
    out.drop()
    out.arguments(f"{comma}{to_json(key)}: ")
    if kind == JSON_VALUE:
        yield from _read_json(scanner, out)
    else:
        yield from _read_raw(scanner, out)
    return True


def _read_raw(scanner: Scanner, out: Writer) -> Reading[None]:
    out.arguments('"')
    if (yield from scanner.until(lambda text: out.arguments(to_json(text)[1:-1]), PARAMETER_END)):
        out.arguments('"')


def _read_json(scanner: Scanner, out: Writer) -> Reading[None]:
    parts: list[str] = []
    yield from scanner.spaces(parts.append)
    opener = yield from scanner.accept("{", "[", '"')
    parts.append(opener)
    if opener in ("{", "["):
        out.arguments(opener)
        yield from scanner.json_until(out.arguments, PARAMETER_END)
        return
    if opener:
        yield from scanner.json_string(parts.append)
    closed = yield from scanner.until(parts.append, PARAMETER_END)
    value = "".join(parts)
    # A scalar is short enough to check first. Text that was wrongly marked as JSON becomes a string.
    out.arguments(value if not closed or _is_scalar(value) else to_json(value))


def _is_scalar(text: str) -> bool:
    text = text.strip(" \t\r\n")
    if not text.startswith('"'):
        return bool(_SCALAR.fullmatch(text))
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


V32 = _dsml_format("function_calls")
V4 = _dsml_format("tool_calls")
