"""The parsers behind the real chat route, whole and streamed, on scripted tokens."""

import json

from tests.agents.stand_in import Script
from tests.formats.samples import FIND, assistant, call, result, tool, user, write_calls

BLOCK = write_calls("deepseekv4", [("find", {"city": "Oslo", "days": 3})])
OSLO = [("find", '{"city": "Oslo", "days": 3}')]


def chat(server, text, **fields):
    """The reasoning, content, calls and finish reason, which must be the same whole and streamed."""
    body = {"messages": [user("u")], "tools": [tool("find", FIND), tool("done")], **fields}
    server.play(text, Script(text, tokens_per_step=1))
    choice = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]
    message = choice["message"]
    calls = [(made["function"]["name"], made["function"]["arguments"]) for made in message["tool_calls"] or []]
    whole = (message["reasoning_content"] or "", message["content"] or "", calls, choice["finish_reason"])

    lines = server.http.post("/v1/chat/completions", json=body | {"stream": True}).text.splitlines()
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines if line.startswith("data: {")]
    deltas = [choice["delta"] for choice in choices]
    parts = [made["function"] for delta in deltas for made in delta.get("tool_calls") or []]
    assert "".join(delta.get("reasoning_content") or "" for delta in deltas) == whole[0]
    assert "".join(delta.get("content") or "" for delta in deltas) == whole[1]
    assert "".join(part["arguments"] for part in parts) == "".join(arguments for _, arguments in calls)
    assert choices[-1]["finish_reason"] == whole[3]
    return whole


def test_damaged_calls(server):
    assert chat(server, '<｜DSML｜invoke name="done"/>') == ("", "", [("done", "{}")], "tool_calls")
    assert chat(server, BLOCK.replace("</｜DSML｜parameter>", "", 1)) == ("", "", OSLO, "tool_calls")
    wrapped = write_calls("deepseekv4", [("find", {"arguments": {"city": "Oslo", "days": 3}})])
    assert chat(server, wrapped) == ("", "", OSLO, "tool_calls")


def test_a_call_before_the_reasoning_is_closed(server):
    reply = chat(server, "I need the tool." + BLOCK, reasoning_effort="low")
    assert reply == ("I need the tool.", "", OSLO, "tool_calls")


def test_a_cut_call_leaks_nothing_and_goes_back_into_the_prompt(server):
    for max_tokens in range(1, len(server.encode(BLOCK)), 9):
        _, content, calls, finish_reason = chat(server, BLOCK, max_tokens=max_tokens)
        assert (content.strip(), finish_reason) == ("", "length")
        for name, arguments in calls:
            history = [user("u"), assistant(tool_calls=[call("1", arguments, name)]), result("1", "x")]
            chat(server, "Sorry.", messages=history)
            assert arguments in server.prompt or (name, arguments) in OSLO


def test_a_strict_format_with_a_set(server):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": True}}
    assert chat(server, '{"a": [1, 2, 1]}', response_format=response_format)[1] == '{"a": [1, 2]}'
    assert chat(server, BLOCK, response_format=response_format)[2] == OSLO


def test_a_call_in_reasoning_keeps_to_the_tool_choice(server):
    only_done = {"type": "function", "function": {"name": "done"}}
    reply = chat(server, "I need the tool." + BLOCK, reasoning_effort="low", tool_choice=only_done)
    assert reply == ("I need the tool." + BLOCK, "", [], "stop")


def test_a_forced_tool_is_described_once_though_it_is_deferred(server):
    fields = {
        "tools": [tool("find", FIND) | {"defer_loading": True}, tool("done")],
        "tool_choice": {"type": "function", "function": {"name": "find"}},
    }
    chat(server, BLOCK, **fields)
    assert server.prompt.count('"name": "find"') == 1
    chat(server, BLOCK, messages=[user([{"type": "tool_reference", "tool_name": "find"}])], **fields)
    assert [part.count('"name": "find"') for part in server.prompt.split("<｜User｜>")] == [0, 1]
