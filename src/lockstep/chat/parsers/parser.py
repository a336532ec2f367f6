"""Splits a model's output into reasoning, content and tool calls."""

from collections.abc import Mapping, Sequence

from lockstep.chat.formats import ThinkState, Tool
from lockstep.chat.parsers import deepseek_v3, dsml, qwen
from lockstep.chat.parsers.reasoning import ReasoningFormat
from lockstep.chat.parsers.reply import Delta, Writer
from lockstep.chat.parsers.scanner import Reading, Scanner
from lockstep.chat.parsers.tool_format import ToolFormat

# By `--tool-call-parser` name.
TOOL_CALL_PARSERS: Mapping[str, ToolFormat] = {
    "deepseekv3": deepseek_v3.V3,
    "deepseekv31": deepseek_v3.V31,
    "deepseekv32": dsml.V32,
    "deepseekv4": dsml.V4,
    "qwen": qwen.QWEN,
    "qwen25": qwen.QWEN,
}


class ReplyParser:
    """Parses one choice of one request. Without `reasoning` or `tools`, that kind of markup stays in the content.

    The deltas add up to the same reply however the text is split. No text raises, and only markup is dropped: what
    turns out not to be a call is content, and a call that is cut short keeps the arguments that it got to.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        think_state: ThinkState,
        tools: Sequence[Tool] = (),
        *,
        single_call: bool = False,
    ) -> None:
        self._scanner = Scanner()
        self._out = Writer()
        self._reading = _read(self._scanner, self._out, reasoning, tool_format, think_state)
        next(self._reading)

    @property
    def num_calls(self) -> int:
        return self._out.num_calls

    @property
    def num_closed_calls(self) -> int:
        return self._out.num_closed_calls

    @property
    def in_reasoning(self) -> bool:
        """Whether the text that comes next belongs to the reasoning."""
        return self._out.in_reasoning

    def feed(self, text: str, *, final: bool = False, cut_short: bool = False) -> Delta:
        """Take the next text. The last feed is `final`, and a whole reply is one final feed."""
        self._scanner.extend(text, ended=final)
        next(self._reading, None)
        return self._out.take()


def _read(
    scanner: Scanner, out: Writer, reasoning: ReasoningFormat | None, tools: ToolFormat | None, think_state: ThinkState
) -> Reading[None]:
    if reasoning:
        yield from reasoning.read(scanner, out, think_state)
    if tools:
        yield from tools.read(scanner, out)
    else:
        yield from scanner.until(out.content)
