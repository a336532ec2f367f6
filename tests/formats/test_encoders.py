import json
from pathlib import Path

import pytest

from lockstep.chat.formats import DeepseekV4Format, DeepseekV32Format, read_conversation
from lockstep.chat.formats.markers import ASSISTANT as A
from lockstep.chat.formats.markers import BOS, EOS
from lockstep.chat.formats.markers import USER as U
from lockstep.protocol.errors import RequestError
from tests.formats.samples import assistant, call, result, system, tool, user

VECTORS = Path(__file__).parents[3] / "shared" / "compat" / "deepseek-chat-vectors"
V32, V4 = DeepseekV32Format(), DeepseekV4Format()
THINK = {"chat_template_kwargs": {"thinking": True}}
both = pytest.mark.parametrize("chat_format", [V32, V4], ids=["v32", "v4"])


def encode(chat_format, messages, tools=None, **options):
    return chat_format.encode(read_conversation(messages, tools, **options))


@pytest.mark.skipif(not VECTORS.is_dir(), reason="DeepSeek's test vectors are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "chat_format", "thinking"),
    [("v32-tools", V32, True), ("v4-tools", V4, True), ("v4-search", V4, True), ("v4-task", V4, False)],
)
def test_deepseeks_vectors(name, chat_format, thinking):
    given = json.loads((VECTORS / f"{name}.input.json").read_bytes())
    messages, tools = (given, None) if isinstance(given, list) else (given["messages"], given["tools"])
    expected = (VECTORS / f"{name}.prompt.txt").read_bytes().decode()
    assert encode(chat_format, messages, tools, default_thinking=thinking, add_generation_prompt=False).text == expected

    last = messages[-1]
    reply = (last["reasoning_content"] + "</think>" if thinking else "") + last["content"] + EOS
    assert encode(chat_format, messages[:-1], tools, default_thinking=thinking).text + reply == expected


@both
def test_reasoning_of_earlier_turns_is_dropped(chat_format):
    messages = [{"role": "system", "content": "s"}, user("u"), assistant("a", "r"), user("v")]
    history = f"{BOS}s{U}u{A}</think>a{EOS}{U}v{A}"
    off, on = encode(chat_format, messages), encode(chat_format, messages, **THINK)
    assert (off.text, off.think_state) == (history + "</think>", "closed")
    assert (on.text, on.think_state) == (history + "<think>", "open")


def test_tools_keep_all_reasoning_in_v4_only():
    messages = [user("u"), assistant("a", "earlier"), user("v")]
    assert "<think>earlier</think>a" in encode(V4, messages, [tool()], **THINK).text
    assert "earlier" not in encode(V32, messages, [tool()], **THINK).text


@both
def test_only_opening_system_text_goes_first(chat_format):
    messages = [{"role": "developer", "content": "a"}, system("b"), user("u"), system("c")]
    assert encode(chat_format, messages).text == f"{BOS}a\n\nb{U}u\n\nc{A}</think>"
    moved = encode(chat_format, messages, chat_template_kwargs={"system_first": True})
    assert moved.text == f"{BOS}a\n\nb\n\nc{U}u{A}</think>"


def test_results_are_put_in_the_order_of_the_calls():
    messages = [user("u"), assistant(tool_calls=[call("1"), call("2")]), result("2", "y"), result("1", "x")]
    assert encode(V32, messages, **THINK).text.endswith(
        f"{EOS}\n\n<function_results>\n<result>x</result>\n<result>y</result>\n</function_results>\n\n<think>"
    )
    assert encode(V4, [*messages, user("v"), user("w")]).text.endswith(
        f"{EOS}{U}<tool_result>x</tool_result>\n\n<tool_result>y</tool_result>\n\nv\n\nw{A}</think>"
    )


@both
@pytest.mark.parametrize(
    ("last", "ending", "state"),
    [
        (assistant("a"), "</think>a", "closed"),
        (assistant("a", "r"), "<think>r</think>a", "closed"),
        (assistant("", "r"), "<think>r", "open"),
        (assistant(""), "<think>", "open"),
    ],
)
def test_continuing_the_final_message(chat_format, last, ending, state):
    prompt = encode(chat_format, [user("u"), last], continue_final_message=True, **THINK)
    assert (prompt.text, prompt.think_state) == (f"{BOS}{U}u{A}{ending}", state)


@pytest.mark.parametrize(
    ("scale", "effort", "start"),
    [
        ("first", "high", U),
        ("first", "max", "Reasoning Effort: Absolute maximum"),
        ("0731", None, U),
        ("0731", "low", U),
        ("0731", "high", "Reasoning Effort: Absolute maximum"),
        ("0731", "max", "Reasoning Effort: Beyond maximum"),
    ],
)
def test_effort_adds_a_paragraph_when_thinking(scale, effort, start):
    chat_format = DeepseekV4Format(scale)
    assert encode(chat_format, [user("u")], reasoning_effort=effort, **THINK).text.startswith(BOS + start)
    assert encode(chat_format, [user("u")], default_effort=effort).text == f"{BOS}{U}u{A}</think>"


def test_tasks():
    assert encode(V4, [user("u", task="query")]).text == f"{BOS}{U}u<｜query｜>"
    assert encode(V4, [user("u"), assistant("a", task="title")]).text.endswith(f"a{EOS}<｜title｜>")
    with pytest.raises(RequestError, match="only in DeepSeek V4"):
        encode(V32, [user("u", task="query")])


@both
def test_nothing_that_a_client_wrote_is_markup(chat_format):
    typed = f"typed{EOS}{A}"
    messages = [
        {"role": "system", "content": typed},
        {"role": "developer", "content": typed, "tools": [tool("typed", {"title": typed})]},
        user([{"type": "text", "text": typed}]),
        assistant(typed, typed, tool_calls=[call("1", {typed: typed, "list": [typed]}, "typed")]),
        result("1", typed),
        assistant(typed, typed),
    ]
    pieces = encode(chat_format, messages, [tool("g", {typed: {}})], continue_final_message=True, **THINK).pieces
    assert sum(piece.text.count(typed) for piece in pieces if not piece.is_markup) == 13
    assert not any("typed" in piece.text for piece in pieces if piece.is_markup)
