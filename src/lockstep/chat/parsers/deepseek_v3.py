"""The tool calls of V3, R1 and V3.1: a name and JSON between special tokens."""

from lockstep.chat.formats import Tool
from lockstep.chat.formats.markers import CALL, CALL_END, CALLS, CALLS_END, SEPARATOR
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.chat.parsers.tool_format import ToolFormat, hold_next, start_call

_FENCE = "```"


def _read_v3(scanner: Scanner, out: Writer) -> Reading[bool]:
    if not (yield from hold_next(scanner, out, "function" + SEPARATOR)):
        return False
    if not (yield from start_call(scanner, out, "\n")):
        return False
    if (yield from hold_next(scanner, out, _FENCE)):
        yield from scanner.accept("json")
    marker = yield from _read_arguments(scanner, out, "\n" + _FENCE, _FENCE)
    if marker.endswith(_FENCE) and (yield from hold_next(scanner, out, CALL_END)):
        out.drop()
    return True


def _read_v31(scanner: Scanner, out: Writer) -> Reading[bool]:
    if not (yield from start_call(scanner, out, SEPARATOR)):
        return False
    yield from _read_arguments(scanner, out)
    return True


def _read_arguments(scanner: Scanner, out: Writer, *other_ends: str) -> Reading[str]:
    ends = (CALL_END, CALLS_END, *other_ends)
    marker = yield from hold_next(scanner, out, *ends)
    out.drop()
    if marker:
        out.arguments("{}")
        return marker
    return (yield from scanner.json_until(out.arguments, *ends))


def _v3_rule(lark: LarkBuilder, tool: Tool) -> str:
    head = lark.text(f"{CALL}function{SEPARATOR}{tool.name}\n{_FENCE}json\n")
    return " ".join([head, lark.arguments(tool), lark.text(f"\n{_FENCE}{CALL_END}")])


def _v31_rule(lark: LarkBuilder, tool: Tool) -> str:
    return " ".join([lark.text(CALL + tool.name + SEPARATOR), lark.arguments(tool), lark.text(CALL_END)])


_TOKENS = (CALLS, CALLS_END, CALL, CALL_END, SEPARATOR)

V3 = ToolFormat(
    tokens=_TOKENS, block=CALLS, block_end=CALLS_END, call=CALL, separator="\n", read_call=_read_v3, call_rule=_v3_rule
)
V31 = ToolFormat(
    tokens=_TOKENS, block=CALLS, block_end=CALLS_END, call=CALL, separator="", read_call=_read_v31, call_rule=_v31_rule
)
