"""`/v1/messages`, over scripted tokens."""

import re
import threading

import anthropic
import pytest
from pydantic import BaseModel

from lockstep.chat.formats.content import FILE_NOTE, IMAGE_NOTE
from lockstep.protocol.messages import Finish
from lockstep.server.service import ServerSettings
from tests.agents.stand_in import Script, StandIn, dsml
from tests.agents.wire import (
    MESSAGES_FIND,
    assistant,
    built_message,
    message,
    message_events,
    messages_body,
    named_events,
    post,
    text,
    user,
    without_ids,
)

THINKING = {"type": "adaptive", "display": "omitted"}
TWO_CALLS = "Two cities.</think>Looking." + dsml(("find", {"city": "Oslo", "days": 3}), ("find", {"city": "北京"}))
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def tool_use(call_id, city="Oslo", name="find"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"city": city}}


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def prompt_of(server, **fields):
    message(server, **fields)
    return server.prompt


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
def test_a_stream_builds_the_whole_reply(server, tokens_per_step):
    script = Script(TWO_CALLS, tokens_per_step, cached_tokens=64)
    server.play(script, script)
    whole = message(server, tools=[MESSAGES_FIND], thinking=THINKING)
    events = message_events(server, tools=[MESSAGES_FIND], thinking=THINKING)
    built = built_message(events)

    assert without_ids(whole["content"]) == [
        {"type": "thinking", "thinking": "Two cities.", "signature": "unsigned"},
        text("Looking."),
        {"type": "tool_use", "name": "find", "input": {"city": "Oslo", "days": 3}},
        {"type": "tool_use", "name": "find", "input": {"city": "北京"}},
    ]
    assert without_ids(built["content"]) == without_ids(whole["content"])
    assert whole["content"][2]["id"] != whole["content"][3]["id"]
    assert whole["stop_reason"] == built["stop_reason"] == "tool_use"
    num_uncached = len(server.requests[-1].input_ids) - 64
    assert whole["usage"] == {
        "input_tokens": num_uncached,
        "cache_read_input_tokens": 64,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(server.encode(TWO_CALLS)) + 1,
        "output_tokens_details": {"thinking_tokens": len(server.encode("Two cities.</think>"))},
    }
    assert built["usage"] == whole["usage"]
    assert events[0]["message"]["usage"]["input_tokens"] == num_uncached


def test_a_long_argument_is_streamed_as_it_is_written(server):
    server.play(Script(dsml(("find", {"days": 1, "city": "the fox " * 40})), tokens_per_step=1))
    events = message_events(server, tools=[MESSAGES_FIND])
    assert sum(event.get("delta", {}).get("type") == "input_json_delta" for event in events) > 10


@pytest.mark.parametrize("tokens_per_step", [1, 4, 9, 16])
def test_text_between_calls_never_takes_a_calls_deltas(server, tokens_per_step):
    written = "A." + dsml(("find", {"city": "Oslo"})) + "B." + dsml(("find", {"city": "Lima"})) + "C."
    server.play(Script(written, tokens_per_step), written)
    built = built_message(message_events(server, tools=[MESSAGES_FIND]))["content"]
    whole = message(server, tools=[MESSAGES_FIND])["content"]
    assert [block["input"]["city"] for block in built if "input" in block] == ["Oslo", "Lima"]
    streamed_prompt, whole_prompt = (
        prompt_of(server, messages=[user("Hi"), assistant(content), user("And?")]) for content in (built, whole)
    )
    assert streamed_prompt == whole_prompt
    assert "A.B.C." in whole_prompt


@pytest.mark.parametrize(
    ("script", "fields", "said", "reason", "sequence"),
    [
        ("The fox.", {}, "The fox.", "end_turn", None),
        ("The fox. END more", {"stop_sequences": ["END", "x!"]}, "The fox. ", "stop_sequence", "END"),
        ("END</think>Fox END", {"stop_sequences": ["END"], "thinking": THINKING}, "Fox ", "stop_sequence", "END"),
        ("The fox.", {"max_tokens": 0}, "", "max_tokens", None),
        (Script("The fox.", ending=Finish("abort")), {}, "The fox.", "pause_turn", None),
    ],
)
def test_stop_reasons(server, script, fields, said, reason, sequence):
    server.play(script, script)
    for reply in (message(server, **fields), built_message(message_events(server, **fields))):
        assert "".join(block.get("text", "") for block in reply["content"]) == said
        assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_a_reply_is_shortened_to_the_context_and_a_full_context_has_claude_codes_words():
    with StandIn(context_length=64) as server:
        server.play("the fox " * 100)
        reply = message(server, max_tokens=32000)
        assert reply["stop_reason"] == "max_tokens"
        assert reply["usage"]["input_tokens"] + reply["usage"]["output_tokens"] == 64

        body = messages_body(messages=[user("the fox " * 100)], stream=True)
        error = post(server, "/v1/messages", body, 400)
        counted = post(server, "/v1/messages/count_tokens", body)["input_tokens"]
        assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")
        assert error["error"]["message"].startswith(f"prompt is too long: {counted} tokens > 63 maximum")


def test_count_tokens_counts_the_prompt(server):
    fields = {"system": "Be brief.", "tools": [MESSAGES_FIND], "thinking": THINKING, "messages": [user("Hi")]}
    counted = post(server, "/v1/messages/count_tokens?beta=true", fields)
    assert counted == {"input_tokens": message(server, **fields)["usage"]["input_tokens"]}


def test_the_thinking_switch_wins_over_an_effort(server):
    high = {"effort": "high"}
    assert "Reasoning Effort" in prompt_of(server, thinking=THINKING, output_config=high)
    assert server.prompt.endswith("<think>")
    assert "Reasoning Effort" not in prompt_of(server, thinking={"type": "disabled"}, output_config=high)
    assert server.prompt.endswith("</think>")
    later = {"role": "system", "output_config": {"effort": "max"}}
    assert "Beyond maximum" in prompt_of(server, output_config=high, messages=[user("Hi"), later])


def test_settings_reach_the_engine(server):
    thinking = {"type": "enabled", "budget_tokens": 40}
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 11, "priority": 3, "cache_salt": "team"}
    assert message(server, thinking=thinking, **fields)["seed"] == 11
    request = server.requests[-1]
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.seed) == (0.5, 0.9, 7, 11)
    assert (sampling.thinking_budget.max_tokens, request.priority, request.cache_salt) == (40, 3, "team")
    assert message_events(server)[0]["message"]["seed"] == server.requests[-1].sampling.seed


def test_what_changes_between_claude_codes_requests_leaves_the_prompt_alone(server):
    marked = {"cache_control": {"type": "ephemeral"}}
    plain = prompt_of(
        server,
        system="Be brief.",
        messages=[user("Hi"), assistant([tool_use("a")]), user([tool_result("a", "Cold.")])],
    )
    dressed = prompt_of(
        server,
        system=[text("x-anthropic-billing-header: cc_version=2.1.358.a1f;"), text("Be brief.") | marked],
        messages=[
            user([text("Hi") | marked]),
            assistant([{"type": "redacted_thinking", "data": "x"}, tool_use("a") | marked]),
            user([tool_result("a", [text("Cold.")], is_error=False) | marked]),
        ],
        metadata={"user_id": "someone"},
        a_field_of_next_week={"on": True},
    )
    assert dressed == plain


def test_context_edits_are_reported_as_not_applied(server):
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert message(server, context_management=edits)["context_management"] == {"applied_edits": []}


def test_system_messages_stay_where_they_are_and_the_prompt_still_opens_a_reply(server):
    first = [user("Hi"), {"role": "system", "content": "Nine steps remain."}]
    opening = prompt_of(server, messages=first, tools=[MESSAGES_FIND])
    assert opening.endswith("<｜Assistant｜></think>")
    second = [
        *first,
        assistant([tool_use("a")]),
        {"role": "system", "content": [text("Eight steps remain.")]},
        user([tool_result("a", "Cold.")]),
    ]
    prompt = prompt_of(server, messages=second, tools=[MESSAGES_FIND])
    assert prompt.startswith(opening)
    assert prompt.index("Cold.") < prompt.index("Eight steps")


def test_a_system_message_can_end_at_the_next_user_message(server):
    turn = [user("Hi"), {"role": "system", "content": "Just this once.", "clear_at": "next_user_message"}]
    assert "Just this once." in prompt_of(server, messages=turn)
    assert "Just this once." not in prompt_of(server, messages=[*turn, assistant("Hello."), user("And?")])


def test_results_follow_the_order_of_their_calls_and_precede_the_users_text(server):
    turn = user([text("Hurry."), tool_result("b", "Warm."), tool_result("a", "No city.", is_error=True)])
    prompt = prompt_of(server, messages=[user("Hi"), assistant([tool_use("a"), tool_use("b", "Lima")]), turn])
    assert re.search(r"Error: No city\..*Warm\..*Hurry\.", prompt, re.DOTALL)


def test_v32_keeps_its_reasoning_through_a_turn_of_results():
    thought = {"type": "thinking", "thinking": "Oslo first.", "signature": ""}
    messages = [user("Hi"), assistant([thought]), assistant([tool_use("a")]), user([tool_result("a", "Cold.")])]
    with StandIn("deepseek-v32") as server:
        prompt = prompt_of(server, messages=messages, tools=[MESSAGES_FIND], thinking=THINKING)
    assert "<think>Oslo first.</think>" in prompt
    assert prompt.count("<｜Assistant｜>") == 1


def test_a_deferred_tool_is_described_at_its_reference_and_can_be_called(server):
    search = {"name": "ToolSearch", "input_schema": {"type": "object"}}
    placeholder = {"name": "Placeholder", "input_schema": {"type": "object"}, "defer_loading": True}
    opening = prompt_of(server, tools=[search, placeholder])
    assert "Placeholder" not in opening

    found = tool_result("a", [{"type": "tool_reference", "tool_name": "find"}])
    messages = [user("Hi"), assistant([tool_use("a", name="ToolSearch")]), user([found])]
    server.play(dsml(("find", {"city": "Oslo"})))
    reply = message(server, tools=[MESSAGES_FIND | {"defer_loading": True}, search, placeholder], messages=messages)
    assert server.prompt.startswith(opening)
    assert "Looks a city up." in server.prompt.removeprefix(opening)
    assert reply["content"][0]["name"] == "find"


def test_hosted_tools_are_skipped_and_named(server):
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
        MESSAGES_FIND | {"defer_loading": True, "input_examples": [{"city": "Nairobi"}]},
        {"name": "no_schema"},
    ]
    assert message(server, tools=tools)["skipped_tools"] == ["web_search", "tool_search_tool_regex"]
    assert "web_search" not in server.prompt
    assert all(shown in server.prompt for shown in ("Looks a city up.", "Nairobi", "no_schema"))


def test_blocks_that_are_not_text_become_text_or_a_note(server):
    letter = {"type": "document", "title": "Letter", "source": {"type": "text", "data": "Dear fox"}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    hit = {"type": "search_result", "source": "atlas", "title": "Oslo", "content": [text("A port.")]}
    searched = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    messages = [user([letter, pdf, hit]), assistant([searched, tool_use("a")]), user([tool_result("a", [IMAGE])])]
    prompt = prompt_of(server, messages=messages)
    for shown in ("Letter", "Dear fox", FILE_NOTE, "atlas", "A port.", "[server_tool_use omitted]", IMAGE_NOTE):
        assert shown in prompt
    assert IMAGE_NOTE in prompt_of(server, messages=[user([IMAGE, text("What is this?")])])


def test_a_last_assistant_message_is_continued(server):
    server.play(" is Oslo.")
    reply = message(server, messages=[user("Hi"), assistant("The city")])
    assert server.prompt.endswith("</think>The city")
    assert reply["content"] == [text(" is Oslo.")]


def test_tool_choice(server):
    fields = {"tools": [MESSAGES_FIND], "thinking": THINKING}
    server.play(TWO_CALLS)
    single = message(server, tool_choice={"type": "auto", "disable_parallel_tool_use": True}, **fields)
    assert [block["type"] for block in single["content"]] == ["thinking", "text", "tool_use"]
    assert single["stop_reason"] == "tool_use"
    assert "Looks a city up." not in prompt_of(server, tool_choice={"type": "none"}, **fields)


def test_the_sdk_parses_structured_output(server):
    class City(BaseModel):
        name: str

    server.play(*['Easy.</think>{"name": "Oslo"}'] * 2)
    fields = messages_body(output_format=City, thinking=THINKING)
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        assert client.messages.parse(**fields).parsed_output == City(name="Oslo")
        with client.messages.stream(**fields) as stream:
            assert stream.get_final_message().parsed_output == City(name="Oslo")
    assert server.requests[-1].sampling.grammar


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens must"),
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"system": "x", "messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        ({"messages": [user([text("x"), {"type": "hologram"}])]}, "messages[0].content[1].type is 'hologram'"),
        ({"messages": [user([tool_result("lost", "x")])]}, "messages[0].content[0].tool_use_id is 'lost'"),
        ({"messages": [user("x"), assistant([tool_use("a", name="<b>")])]}, "messages[1].content[0].name"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"tools": [MESSAGES_FIND, {"name": "f", "input_schema": []}]}, "tools[1].input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "tool", "name": "lost"}, "tools": [MESSAGES_FIND]}, "tool_choice"),
        ({"tool_choice": {"type": "tool", "name": "w"}, "tools": [{"type": "web_search", "name": "w"}]}, "built-in"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"output_config": {"effort": "heroic"}}, "output_config.effort"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "fox"}}}}, "output_config.format"),
        ({"stop_sequences": ["x"] * 1000}, "stop_sequences"),
        ({"seed": 2**70}, "seed"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
    ],
)
def test_an_error_names_the_clients_field(server, fields, named):
    error = post(server, "/v1/messages", messages_body(**fields), 400)
    assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")
    assert named in error["error"]["message"]


def test_a_failure_is_an_error_and_never_a_finished_message(server):
    failing = Script("The fox", ending=Finish("error", "a logit is not finite"))
    server.play(failing, failing)
    error = {"type": "error", "error": {"type": "api_error", "message": "a logit is not finite"}}
    assert post(server, "/v1/messages", messages_body(), 500) == error
    *before, last = message_events(server)
    assert last == error
    assert "".join(event["delta"]["text"] for event in before if "delta" in event) == "The fox"


def test_the_key_may_come_in_either_header():
    with StandIn(server=ServerSettings(port=0, api_key="key")) as server:
        del server.http.headers["Authorization"]

        def send(**headers):
            return server.http.post("/v1/messages", json=messages_body(), headers=headers)

        assert send(**{"x-api-key": "key"}).status_code == 200
        assert send(authorization="Bearer key").status_code == 200
        assert send(**{"x-api-key": "other", "authorization": "Bearer key"}).status_code == 200
        refused = send(**{"x-api-key": "other"})
        assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")


def test_a_waiting_stream_starts_its_message_and_then_pings():
    gate = threading.Event()
    with StandIn(server=ServerSettings(port=0, stream_keep_alive=0.01)) as server:
        server.play(Script("The fox.", gate=gate, cached_tokens=2))
        with server.http.stream("POST", "/v1/messages", json=messages_body(stream=True)) as response:
            events = named_events(response.iter_lines())
            early = [next(events) for _ in range(3)]
            gate.set()
            later = list(events)
    assert [event["type"] for event in early] == ["message_start", "ping", "ping"]
    built = built_message([event for event in early + later if event["type"] != "ping"])
    assert built["usage"]["cache_read_input_tokens"] == 2


def test_built_in_tools_that_the_client_runs_are_described(server):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "computer_20250124", "name": "computer"},
    ]
    server.play(dsml(("bash", {"command": "ls"})))
    reply = message(server, tools=tools, tool_choice={"type": "tool", "name": "bash"})
    assert (reply["content"][0]["input"], reply["skipped_tools"]) == ({"command": "ls"}, ["computer"])
    for parameter in ("restart", "insert_text", "old_path"):
        assert f'"{parameter}": {{"type"' in server.prompt
