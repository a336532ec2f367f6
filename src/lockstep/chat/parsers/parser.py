"""Splits a model's output into reasoning, content and tool calls."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lockstep.chat import schemas
from lockstep.chat.formats import ThinkState, Tool
from lockstep.chat.formats.fields import NOT_JSON, parse_json, to_json
from lockstep.chat.formats.markers import THINK_END
from lockstep.chat.parsers import deepseek_v3, dsml, json_calls
from lockstep.chat.parsers.reasoning import ReasoningFormat
from lockstep.chat.parsers.reply import Delta, Writer
from lockstep.chat.parsers.scanner import Reading, Scanner, Sink
from lockstep.chat.parsers.tool_format import ToolFormat

# By `--tool-call-parser` name.
TOOL_CALL_PARSERS: Mapping[str, ToolFormat] = {
    "deepseekv3": deepseek_v3.V3,
    "deepseekv31": deepseek_v3.V31,
    "deepseekv32": dsml.V32,
    "deepseekv4": dsml.V4,
    "deepseekv41": dsml.V41,
    "granite": json_calls.GRANITE,
    "llama3": json_calls.LLAMA,
    "qwen": json_calls.QWEN,
    "qwen25": json_calls.QWEN,
}

# A call within reasoning is held back until it is known to be a draft. This much text after it settles that.
_MAX_CHARS_AFTER_CALL = 200


class ReplyParser:
    """Parses one choice of one request. Without `reasoning` or `tool_format`, that markup stays in the content.

    The deltas add up to the same reply however the text is split, and no text raises. The schemas of `tools` settle
    what damaged markup leaves open. `allowed` names the only tools that may be called. With `single_call`, the reply
    ends with its first call. `answer_schema` is the strict schema that the content was made to fit: the repeats in its
    sets are dropped, since no grammar can.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        think_state: ThinkState,
        tools: Sequence[Tool] = (),
        *,
        allowed: Collection[str] | None = None,
        single_call: bool = False,
        answer_schema: Mapping[str, Any] | None = None,
    ) -> None:
        self._tool_format = tool_format
        self._tools = tools
        self._allowed = allowed
        self._scanner = Scanner()
        marker = tool_format.tokens[0] if tool_format else ""
        self._out = Writer(tools, marker, allowed=allowed, single_call=single_call)
        self._schema_with_sets = answer_schema if answer_schema and schemas.has_sets(answer_schema) else None
        self._held_answer: list[str] = []
        # Whether the text that comes next belongs to the reasoning.
        self.in_reasoning = reasoning is not None and reasoning.starts_inside(think_state)
        self._reading = self._read(reasoning, think_state)

    @property
    def num_calls(self) -> int:
        return self._out.num_calls

    @property
    def num_closed_calls(self) -> int:
        return self._out.num_closed_calls

    def feed(self, text: str, *, final: bool = False, cut_short: bool = False) -> Delta:
        """Take the next text. The last feed is `final`, and a whole reply is one final feed.

        `cut_short` says that the model did not end the reply itself. What is open then stays open.
        """
        self._scanner.extend(text, ended=final, cut_short=cut_short)
        next(self._reading, None)
        delta = self._out.take()
        if self._schema_with_sets is None:
            return delta
        self._held_answer.append(delta.content)
        answer = _without_repeats("".join(self._held_answer), self._schema_with_sets) if final else ""
        return replace(delta, content=answer)

    def _read(self, reasoning: ReasoningFormat | None, think_state: ThinkState) -> Reading[None]:
        if reasoning and (yield from reasoning.read_opening(self._scanner, think_state)):
            self.in_reasoning = True
            yield from self._read_reasoning(self._out.reasoning)
            self.in_reasoning = False
            yield from reasoning.skip_padding(self._scanner)
        elif think_state == "open":  # The reasoning stays in the content, but its drafts are still no calls.
            self._out.content((yield from self._read_reasoning(self._out.content)))
        if self._tool_format:
            yield from self._tool_format.reader(self._scanner, self._out).read()
            self._out.flush()
        else:
            yield from self._scanner.until(self._out.content)

    def _read_reasoning(self, sink: Sink) -> Reading[str]:
        """Reads to the closing tag and returns it, or else to the calls that end the reply, or to its end."""
        openers = self._tool_format.openers if self._tool_format else ()
        openers = tuple(gap + opener for opener in openers for gap in ("\n\n", "\n", ""))
        marker = yield from self._scanner.until(sink, THINK_END, *openers)
        while marker in openers:
            marker = yield from self._read_possible_calls(sink, marker, openers)
        return marker

    def _read_possible_calls(self, sink: Sink, opener: str, openers: tuple[str, ...]) -> Reading[str]:
        """Calls within reasoning are drafts, unless the model ends its reply with them.

        Another parser reads them on trial. Real calls are put back, and drafts go to `sink`. Returns the closing tag
        or the next opener, or "" where the reasoning ends without a tag.
        """
        trial = ReplyParser(None, self._tool_format, "closed", self._tools, allowed=self._allowed)
        trial._out.marker_binds = False
        held = [opener]
        trial.feed(opener)
        num_other_chars = 0
        while True:
            # Word by word, so that the outcome cannot depend on how the text arrives.
            parts: list[str] = []
            marker = yield from self._scanner.until(parts.append, THINK_END, " ", *openers)
            word = "".join(parts)
            held.append(word)
            num_other_chars += len(trial.feed(word + marker, final=not marker).content.strip())
            if not marker and trial.num_calls and not self._scanner.is_cut_short:
                self._scanner.put_back("".join(held))
                self._out.marker_binds = False
                return ""
            if marker in ("", THINK_END) or (marker in openers and num_other_chars):
                sink("".join(held))
                return marker
            held.append(marker)
            if num_other_chars > _MAX_CHARS_AFTER_CALL:
                sink("".join(held))
                return (yield from self._scanner.until(sink, THINK_END, *openers))


def _without_repeats(answer: str, schema: Mapping[str, Any]) -> str:
    written = parse_json(answer)
    meant = written if written is NOT_JSON else schemas.without_repeats(written, schema)
    return answer if meant == written else to_json(meant)
