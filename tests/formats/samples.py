"""Conversations, replies and paths that the tests of formats and parsers share."""

import json
from pathlib import Path

from lockstep.chat.formats import TOOL_STYLES, Call
from lockstep.chat.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS, Delta, ReplyParser

TOYS = Path(__file__).parents[1] / "toy-models"
TOOL_FORMATS = ["deepseekv3", "deepseekv31", "deepseekv32", "deepseekv4", "qwen25"]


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


def parser(tools=None, reasoning=None, state="closed"):
    return ReplyParser(REASONING_PARSERS.get(reasoning), TOOL_CALL_PARSERS.get(tools), state)


def parse(chunks, tools=None, reasoning=None, state="closed"):
    """Parse a whole text, or a list of chunks."""
    reader = parser(tools, reasoning, state)
    if isinstance(chunks, str):
        return reader.feed(chunks, final=True)
    return Delta.join([*map(reader.feed, chunks), reader.feed("", final=True)])


def calls_of(reply):
    return [(made.name, json.loads(made.arguments)) for made in reply.calls]
