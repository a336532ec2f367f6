"""Parsers of a model's output, as pure text, and the grammar of each format's calls.

At start:

    selection = select(config, template, reasoning_parser=..., tool_call_parser=...)
    reasoning = REASONING_PARSERS[selection.reasoning_parser]   # Either name may be None.
    tools = TOOL_CALL_PARSERS[selection.tool_call_parser]

The detokeniser must keep `reasoning.tokens` and `tools.tokens` even where it skips special tokens. For each choice:

    parser = ReplyParser(reasoning, tools, prompt.think_state, conversation.all_tools)
    delta = parser.feed(text, final=is_last)   # `Delta.join` adds deltas up.

A reply is read in four layers. The `Scanner` hides how the text was split. The `TagReader` finds tags however they are
spelt. A format's `CallReader` decides what they mean. The `Writer` mends and checks its calls, and collects the deltas.

Any grammar starts after `reasoning.end_token` if `reasoning.expects_reasoning(prompt.think_state)`, else at once.
"""

from lockstep.chat.parsers.parser import TOOL_CALL_PARSERS, ReplyParser
from lockstep.chat.parsers.reasoning import REASONING_PARSERS, ReasoningFormat
from lockstep.chat.parsers.reply import CallDelta, Delta
from lockstep.chat.parsers.selection import Selection, select
from lockstep.chat.parsers.tool_format import ToolFormat

__all__ = [
    "REASONING_PARSERS",
    "TOOL_CALL_PARSERS",
    "CallDelta",
    "Delta",
    "ReasoningFormat",
    "ReplyParser",
    "Selection",
    "ToolFormat",
    "select",
]
