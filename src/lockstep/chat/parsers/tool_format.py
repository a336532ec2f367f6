"""A tool-call format: its markers, its reader, and its grammar."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lockstep.chat.parsers.call_reader import CallReader
from lockstep.chat.parsers.lark import LarkBuilder
from lockstep.chat.parsers.reply import Writer
from lockstep.chat.parsers.scanner import Scanner


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    tokens: tuple[str, ...]  # The markers that are single tokens, which the detokeniser must keep.
    openers: tuple[str, ...]  # The texts by which calls are noticed within reasoning or free text.
    block: str  # Opens the calls. It holds the first of `tokens`.
    block_end: str = ""
    padding: str = ""  # What the model writes just inside `block` and `block_end`.
    separator: tuple[str, ...]  # What it writes between calls, in parts.
    reader: Callable[[Scanner, Writer], CallReader]
    # The Lark expression of one call, from the tool's name and schema. Without a schema, it allows any arguments.
    call_rule: Callable[[LarkBuilder, str, Mapping[str, Any] | None], str]
    # The same from a tool's name and the Lark grammar of its one text, if the format writes that unescaped.
    text_call_rule: Callable[[LarkBuilder, str, str], str] | None = None
    # Where a reply may open with a call as a JSON object and no marker: its text up to the arguments, by tool name.
    unmarked_head: Callable[[str], str] | None = None
