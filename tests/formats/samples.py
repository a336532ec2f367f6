"""Conversations, replies and paths that the tests of formats and parsers share."""

import json
from pathlib import Path

import pytest

from lockstep.chat.formats import TOOL_STYLES, Call
from lockstep.chat.formats.tools import read_tools
from lockstep.chat.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS, Delta, ReplyParser

TOYS = Path(__file__).parents[1] / "toy-models"
TOOL_FORMATS = ["deepseekv3", "deepseekv31", "deepseekv32", "deepseekv4", "deepseekv41", "qwen25", "llama3", "granite"]
DSML_FORMATS = ["deepseekv32", "deepseekv4", "deepseekv41"]
# V3.2's tags differ from V4's in one word, and V4.1's in a space.
_REPEATS = ("deepseekv32", "deepseekv41")
each_format = pytest.mark.parametrize(
    "tools", [pytest.param(name, marks=[pytest.mark.slow] if name in _REPEATS else []) for name in TOOL_FORMATS]
)


def tool(name="f", parameters=None):
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


def system(content):
    return {"role": "system", "content": content}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content=None, reasoning=None, **fields):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, **fields}


def call(call_id, arguments="{}", name="f"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def write_calls(tool_format, calls):
    """The text in which a model makes the calls, given as (name, arguments)."""
    made = [Call(None, name, arguments, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    return "".join(piece.text for piece in TOOL_STYLES[tool_format].calls(made))


def declare(**schemas):
    return read_tools([tool(name, schema) for name, schema in schemas.items()], "tools")


FIND = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
DECLARED = declare(find=FIND, done=None, note={"properties": {"text": {"type": "string"}, "tags": {"type": "array"}}})


def parser(tools=None, reasoning=None, state="closed", declared=(), **options):
    return ReplyParser(REASONING_PARSERS.get(reasoning), TOOL_CALL_PARSERS.get(tools), state, declared, **options)


def parse(chunks, *arguments, cut_short=False, **options):
    """Parse a whole text, or a list of chunks."""
    reader = parser(*arguments, **options)
    if isinstance(chunks, str):
        return reader.feed(chunks, final=True, cut_short=cut_short)
    return Delta.join([*map(reader.feed, chunks), reader.feed("", final=True, cut_short=cut_short)])


def read(text, tools, reasoning=None, state="closed", declared=DECLARED, **options):
    """The reply to a request with tools, which must be the same whole and a character at a time."""
    reply = parse(text, tools, reasoning, state, declared, **options)
    assert parse(list(text), tools, reasoning, state, declared, **options) == reply, text
    return reply


def calls_of(reply):
    return [(made.name, json.loads(made.arguments)) for made in reply.calls]
