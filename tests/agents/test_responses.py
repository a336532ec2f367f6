"""`/v1/responses`, over scripted tokens."""

import json
import re
import threading

import openai
import pytest
from pydantic import BaseModel

from lockstep.chat.formats.content import FILE_NOTE, IMAGE_NOTE
from lockstep.protocol.messages import Finish
from lockstep.server.service import ServerSettings
from tests.agents.stand_in import Script, StandIn, dsml
from tests.agents.wire import (
    RESPONSES_FIND,
    assistant,
    built_response,
    item_text,
    named_events,
    post,
    response,
    response_events,
    responses_body,
    text,
    user,
    without_ids,
)

LOW = {"effort": "low", "summary": "auto"}
PATCH = 'Begin\n+say("é\\n🙂")\nEnd'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "Begin" /(.|\\n)*/'}
APPLY_PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR}
ATLAS = {"type": "namespace", "name": "atlas", "description": "Maps of the world.", "tools": [RESPONSES_FIND]}
TOOL_SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def call(call_id, arguments='{"city": "Oslo"}'):
    return {"type": "function_call", "call_id": call_id, "name": "find", "arguments": arguments}


def output(call_id, value, item_type="function_call_output"):
    return {"type": item_type, "call_id": call_id, "output": value}


def prompt_of(server, **fields):
    response(server, **fields)
    return server.prompt


def both(server, script, **fields):
    """The whole response and the streamed one."""
    server.play(script, script)
    return response(server, **fields), built_response(response_events(server, **fields))


@pytest.mark.parametrize("tokens_per_step", [1, 7, 1000])
def test_a_stream_builds_the_whole_reply(server, tokens_per_step):
    written = "Two steps.</think>Working." + dsml(("atlas.find", {"city": "北京"}), ("apply_patch", {"input": PATCH}))
    script = Script(written, tokens_per_step, cached_tokens=64)
    whole, built = both(server, script, tools=[ATLAS, APPLY_PATCH, {"type": "web_search"}], reasoning=LOW)

    said = text("Working.", "output_text") | {"annotations": [], "logprobs": []}
    expected = [
        {"type": "reasoning", "summary": [], "content": [text("Two steps.", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [said]},
        {"type": "function_call", "namespace": "atlas", "name": "find", "arguments": '{"city": "北京"}'},
        {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH},
    ]
    num_input = len(server.requests[-1].input_ids)
    num_output = len(server.encode(written)) + 1
    for reply in (whole, built):
        assert without_ids(reply["output"]) == [item | {"status": "completed"} for item in expected]
        assert (reply["status"], reply["store"], reply["tools"]) == ("completed", False, [ATLAS, APPLY_PATCH])
        assert reply["usage"] == {
            "input_tokens": num_input,
            "input_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 0},
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": len(server.encode("Two steps.</think>"))},
            "total_tokens": num_input + num_output,
        }
    for shown in ("atlas.find", "Maps of the world.", "Edits files.", json.dumps(GRAMMAR["definition"])[1:-1]):
        assert shown in server.prompt
    assert "web_search" not in server.prompt


def test_a_reply_sent_back_is_the_text_that_the_model_wrote(server):
    written = "Two steps.</think>Working." + dsml(("atlas.find", {"city": "Oslo"}), ("apply_patch", {"input": PATCH}))
    fields = {"tools": [ATLAS, APPLY_PATCH], "reasoning": LOW, "include": ["reasoning.encrypted_content"]}
    server.play(written)
    items = response(server, **fields)["output"]
    opening = server.prompt
    results = [
        output(items[3]["call_id"], [text("Patched.", "input_text")], "custom_tool_call_output"),
        output(items[2]["call_id"], "Cold."),
    ]
    prompt = prompt_of(server, input=[user("Hi"), *items, *results], **fields)
    assert prompt.startswith(opening + written + "<｜end▁of▁sentence｜>")
    assert prompt.index("Cold.") < prompt.index("Patched.")

    bare = [{key: value for key, value in item.items() if key not in ("status", "id")} for item in items]
    for thought in (
        bare[0] | {"encrypted_content": None},
        bare[0] | {"content": None},
        {"type": "reasoning", "summary": [text("Two steps.", "summary_text")], "encrypted_content": "gAAAA"},
    ):
        assert prompt_of(server, input=[user("Hi"), thought, *bare[1:], *results], **fields) == prompt


def test_a_call_without_its_namespace_reaches_the_only_tool_of_that_name(server):
    server.play(*[dsml(("find", {"city": "Oslo"}))] * 2)
    assert response(server, tools=[ATLAS])["output"][0]["namespace"] == "atlas"
    assert "namespace" not in response(server, tools=[ATLAS, ATLAS | {"name": "globe"}])["output"][0]


def test_a_clients_search_loads_tools_without_changing_the_prompts_start(server):
    for reply in both(server, dsml(("tool_search", {"query": "cities"})), tools=[TOOL_SEARCH]):
        (search,) = reply["output"]
        assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "cities"})
    opening = server.prompt

    found = {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client", "tools": [ATLAS]}
    server.play(dsml(("atlas.find", {"city": "Oslo"})))
    (made,) = response(server, tools=[TOOL_SEARCH], input=[user("Hi"), search, found])["output"]
    assert (made["namespace"], made["name"]) == ("atlas", "find")
    assert server.prompt.startswith(opening)
    assert "Looks a city up." in server.prompt.removeprefix(opening)


def test_a_deferred_tool_is_hidden_only_if_the_client_can_search_for_it(server):
    deferred = RESPONSES_FIND | {"defer_loading": True}
    assert "Looks a city up." not in prompt_of(server, tools=[deferred, TOOL_SEARCH])
    forced = {"type": "function", "name": "find"}
    assert "Looks a city up." in prompt_of(server, tools=[deferred, TOOL_SEARCH], tool_choice=forced)
    assert "Looks a city up." in prompt_of(server, tools=[deferred, APPLY_PATCH, {"type": "tool_search"}])


def test_tools_in_the_input(server):
    added = {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_FIND]}
    assert prompt_of(server, input=[added, user("Hi")]) == prompt_of(server, tools=[RESPONSES_FIND])
    opening = prompt_of(server, tools=[APPLY_PATCH])
    prompt = prompt_of(server, tools=[APPLY_PATCH], input=[user("Hi"), assistant("Hello."), user("And?"), added])
    assert "Looks a city up." in prompt.removeprefix(opening)
    assert prompt.startswith(opening)


def test_every_kind_of_history_reaches_the_prompt(server):
    items = [
        {"type": "message", "role": "developer", "content": [text("Be brief.", "input_text")]},
        user([{"type": "input_image", "image_url": "data:,"}, {"type": "input_file", "file_data": ""}]),
        {"type": "web_search_call", "status": "completed"},
        assistant([{"type": "refusal", "refusal": "I will not."}]),
        user([]),
        assistant([]),
        call("a", '{"city": "Os'),
        call("b", ""),
        user("Hurry."),
        output("b", []),
        output("a", "Not JSON."),
        {"type": "agent_message", "author": "/root", "content": [text("Report.", "input_text")]},
    ]
    prompt = prompt_of(server, instructions="You travel.", input=items, tools=[RESPONSES_FIND])
    in_order = ["You travel.", "Be brief.", IMAGE_NOTE, FILE_NOTE, "[web_search_call omitted]", "I will not."]
    in_order += ['{"city": "Os', "Not JSON.", "Hurry.", "/root", "Report."]
    assert re.search(".*".join(map(re.escape, in_order)), prompt, re.DOTALL)


def test_reasoning_settings(server):
    assert prompt_of(server, reasoning={"summary": "auto"}).endswith("</think>")
    assert prompt_of(server, reasoning={"effort": "none"}).endswith("</think>")
    assert prompt_of(server, thinking={"type": "enabled"}).endswith("<think>")
    assert prompt_of(server, enable_thinking=False, reasoning=LOW).endswith("</think>")
    assert built_response(response_events(server, reasoning={"effort": "max"}))["reasoning"]["effort"] == "max"
    assert "Beyond maximum" in server.prompt
    update = {"type": "configuration_update", "reasoning": {"effort": "max"}}
    assert "Beyond maximum" in prompt_of(server, reasoning=LOW, input=[update, user("Hi")])

    thought = {"type": "reasoning", "content": [text("Long ago.", "reasoning_text")]}
    fields = {"input": [user("Hi"), thought, assistant("Hello."), user("And?")], "tools": [RESPONSES_FIND]}
    assert "Long ago." in prompt_of(server, reasoning=LOW, **fields)
    assert "Long ago." not in prompt_of(server, reasoning=LOW | {"context": "current_turn"}, **fields)


def test_settings_reach_the_engine(server):
    fields = {"temperature": 0.5, "top_p": 0.9, "seed": 11, "max_output_tokens": 99, "metadata": {"run": "7"}}
    codex = {"store": False, "prompt_cache_key": "k", "client_metadata": {"x": "y"}, "previous_response_id": None}
    reply = response(server, reasoning={"max_tokens": 40}, priority=3, cache_salt="team", **fields, **codex)
    assert {name: reply[name] for name in fields} == fields
    assert server.prompt.endswith("<think>")
    request = server.requests[-1]
    sampling = request.sampling
    assert (sampling.temperature, sampling.top_p, sampling.max_new_tokens, sampling.seed) == (0.5, 0.9, 99, 11)
    assert (sampling.thinking_budget.max_tokens, request.priority, request.cache_salt) == (40, 3, "team")
    assert response_events(server)[0]["response"]["seed"] == server.requests[-1].sampling.seed
    assert response(server, prompt_cache_options={"prewarm": True})["usage"]["output_tokens"] == 0


def test_without_parallel_calls_a_reply_ends_after_one(server):
    written = dsml(("find", {"city": "Oslo"}), ("find", {"city": "Lima"}))
    for reply in both(server, written, tools=[RESPONSES_FIND], parallel_tool_calls=False):
        assert [item_text(item) for item in reply["output"]] == ['{"city": "Oslo"}']
        assert reply["status"] == "completed"


@pytest.mark.parametrize("tokens_per_step", [1, 5])
def test_logprobs_cover_the_text_alone(server, tokens_per_step):
    script = Script("The fox.</think>The fox 北京🙂." + dsml(("find", {"city": "Oslo"})), tokens_per_step)
    for reply in both(server, script, tools=[RESPONSES_FIND], reasoning=LOW, top_logprobs=2):
        logprobs = reply["output"][1]["content"][0]["logprobs"]
        assert b"".join(bytes(entry["bytes"]) for entry in logprobs).decode().rstrip() == "The fox 北京🙂."
        assert {len(entry["top_logprobs"]) for entry in logprobs} == {2}
    assert reply["output"][1]["content"][0]["logprobs"] == logprobs_of_deltas(server, script)


def logprobs_of_deltas(server, script):
    server.play(script)
    events = response_events(server, tools=[RESPONSES_FIND], reasoning=LOW, top_logprobs=2)
    return [entry for event in events if event["type"] == "response.output_text.delta" for entry in event["logprobs"]]


@pytest.mark.parametrize(
    ("script", "fields", "reason"),
    [
        ("the fox " * 9, {"max_output_tokens": 5}, "max_output_tokens"),
        (Script("the fox", ending=Finish("abort")), {}, None),
        (dsml(("find", {"city": "Oslo END"})), {"stop": "END", "tools": [RESPONSES_FIND]}, None),
    ],
)
def test_a_cut_reply_is_incomplete(server, script, fields, reason):
    for reply in both(server, script, **fields):
        assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": reason})
        assert reply["output"][-1]["status"] == "incomplete"


def test_half_of_a_custom_tools_input_is_never_a_finished_item(server):
    half = dsml(("apply_patch", {"input": "rm -r build/old"})).partition("/old")[0]
    server.play(Script(half, ending=Finish("length")))
    events = response_events(server, tools=[APPLY_PATCH])
    assert not any(event["type"].endswith(".done") for event in events)
    assert built_response(events)["output"][0]["status"] == "incomplete"


def test_a_failure_ends_the_stream_with_response_failed(server):
    half = "Looking." + dsml(("find", {"city": "Oslo"})).partition("lo<")[0]
    server.play(*[Script(half, ending=Finish("error", "a logit is not finite"))] * 2)
    error = {"message": "a logit is not finite", "type": "server_error", "param": None, "code": "server_error"}
    assert post(server, "/v1/responses", responses_body(tools=[RESPONSES_FIND]), 500) == {"error": error}
    failed = built_response(response_events(server, tools=[RESPONSES_FIND]))
    assert (failed["status"], failed["error"]) == ("failed", error)
    assert [item["type"] for item in failed["output"]] == ["message"]


def test_a_full_context_has_codexs_code_unless_truncation_is_auto():
    items = [user("the fox " * 100), assistant("Yes."), user("And the river?")]
    with StandIn(context_length=64) as server:
        error = post(server, "/v1/responses", responses_body(input=items), 400)["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
        first, *_, last = response_events(server, input=items)
        assert (first["type"], last["type"]) == ("response.created", "response.failed")
        assert last["response"]["error"] == error

        counted = post(server, "/v1/responses/input_tokens", responses_body(input=items))["input_tokens"]
        reply = response(server, input=items, truncation="auto")
        assert reply["truncation_details"]["dropped_tokens"] == counted - reply["usage"]["input_tokens"]
        assert server.prompt.endswith("And the river?<｜Assistant｜></think>")


def test_the_sdk_parses_structured_output_and_arguments(server):
    class City(BaseModel):
        name: str

    server.play(*['Easy.</think>{"name": "Oslo"}'] * 2, dsml(("City", {"name": "Lima"})))
    fields = responses_body(text_format=City, reasoning=LOW)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        assert client.responses.parse(**fields).output_parsed == City(name="Oslo")
        with client.responses.stream(**fields) as stream:
            assert stream.get_final_response().output_parsed == City(name="Oslo")
        assert server.requests[-1].sampling.grammar
        reply = client.responses.parse(**responses_body(tools=[openai.pydantic_function_tool(City)]))
        assert reply.output[0].parsed_arguments == City(name="Lima")
        with pytest.raises(openai.NotFoundError, match="stored responses are not supported"):
            client.responses.retrieve(reply.id)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"input": [user("x"), {"type": "item_reference", "id": "m"}]}, "input[1].type"),
        ({"input": [{"id": "m"}]}, "input[0].type"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
        ({"instructions": "x", "input": [user([{"type": "input_text"}])]}, "input[0].content[0].text"),
        ({"input": [user("x"), output("lost", "x")]}, "input[1].call_id"),
        ({"input": [{"type": "reasoning", "encrypted_content": "lockstep-v1:?"}]}, "input[0].encrypted_content"),
        ({"tools": [ATLAS | {"tools": [{"type": "function"}]}]}, "tools[0].tools[0].name"),
        ({"tools": [ATLAS, RESPONSES_FIND | {"name": "atlas.find"}]}, "tools[1].name"),
        ({"tool_choice": {"type": "function", "name": "lost"}, "tools": [ATLAS]}, "tool_choice.name"),
        ({"tool_choice": {"type": "web_search"}, "tools": [{"type": "web_search"}]}, "tool_choice.type"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "fox"}}}}, "text.format"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"top_logprobs": 10**6}, "top_logprobs"),
        ({"temperature": "warm"}, "temperature"),
    ],
)
def test_an_error_names_the_clients_field(server, fields, param):
    error = post(server, "/v1/responses", responses_body(stream=True, **fields), 400)["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


def test_a_waiting_stream_repeats_that_it_is_in_progress():
    gate = threading.Event()
    with StandIn(server=ServerSettings(port=0, stream_keep_alive=0.01, api_key="key")) as server:
        refused = server.http.post("/v1/responses", json=responses_body(), headers={"Authorization": "Bearer other"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")

        server.play(Script("The fox.", gate=gate))
        with server.http.stream("POST", "/v1/responses", json=responses_body(stream=True)) as reply:
            events = named_events(reply.iter_lines())
            early = [next(events) for _ in range(4)]
            gate.set()
            later = list(events)
    assert [event["type"] for event in early] == ["response.created", *["response.in_progress"] * 3]
    assert item_text(built_response(early + later)["output"][0]) == "The fox."
