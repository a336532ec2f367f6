"""Qwen's tool calls: a JSON object of name and arguments between tags."""

import json
import re

from lockstep.chat.formats import Tool
from lockstep.chat.formats.markers import QWEN_CALL, QWEN_CALL_END
from lockstep.chat.formats.tools import TOOL_NAME
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.chat.parsers.tool_format import ToolFormat, hold_next

_HEAD = re.compile(rf'\s*"name"\s*:\s*"({TOOL_NAME.pattern})"\s*,\s*"arguments"\s*:\s*')


def _read(scanner: Scanner, out: Writer) -> Reading[bool]:
    if not (yield from hold_next(scanner, out, "{")):
        return False
    parts: list[str] = []
    marker = yield from scanner.json_until(parts.append, "{", QWEN_CALL_END)
    if marker == "{":
        head = _HEAD.fullmatch("".join(parts))
        if head:
            out.call(head[1])
            yield from _read_arguments(scanner, out)
            return True
        parts.append(marker)
        marker = yield from scanner.json_until(parts.append, QWEN_CALL_END)

    # The keys are not in the usual order, so nothing could be sent before the object's end.
    body = "".join(parts)
    out.hold(body + marker)
    return _write_whole_call("{" + body, out)


def _write_whole_call(call_json: str, out: Writer) -> bool:
    """Returns False unless the text is an object with a name, arguments and nothing else."""
    try:
        call = json.loads(call_json)
        name = call.pop("name", None)
        arguments = call.pop("arguments", {})
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        text = json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        return False
    if call or not isinstance(name, str) or not TOOL_NAME.fullmatch(name) or not isinstance(arguments, dict):
        return False
    out.call(name)
    out.arguments(text)
    return True


def _read_arguments(scanner: Scanner, out: Writer) -> Reading[None]:
    out.arguments("{")
    depth = 1
    while depth:
        marker = yield from scanner.json_until(out.arguments, "{", "}", QWEN_CALL_END)
        if marker not in ("{", "}"):
            return
        out.arguments(marker)
        depth += 1 if marker == "{" else -1
    for closer in ("}", QWEN_CALL_END):
        if (yield from hold_next(scanner, out, closer)):
            out.drop()


def _rule(lark: LarkBuilder, tool: Tool) -> str:
    head = lark.text(f'{QWEN_CALL}\n{{"name": "{tool.name}", "arguments": ')
    return " ".join([head, lark.arguments(tool), lark.text(f"}}\n{QWEN_CALL_END}")])


QWEN = ToolFormat(tokens=(QWEN_CALL, QWEN_CALL_END), call=QWEN_CALL, separator="\n", read_call=_read, call_rule=_rule)
