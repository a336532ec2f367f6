"""One conversation has the same tokens in all three protocols, and each takes back whatever it has replied."""

import json

import pytest

from lockstep.frontend.text import FrontendSettings
from tests.agents.stand_in import Script, StandIn, dsml
from tests.agents.wire import (
    CHAT_FIND,
    MESSAGES_FIND,
    RESPONSES_FIND,
    assistant,
    built_message,
    built_response,
    chat,
    message,
    message_events,
    messages_body,
    post,
    response,
    response_events,
    text,
    user,
    without_ids,
)

OSLO = {"days": 3, "city": "Oslo"}
BEIJING = {"city": "北京 <｜User｜>"}


def chat_call(call_id, arguments):
    function = {"name": "find", "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


CHAT = [
    {"role": "system", "content": "Be brief."},
    user([text("Two cities."), text("Which is warmer?")]),
    assistant("Looking.")
    | {"reasoning_content": "Both.", "tool_calls": [chat_call("a", OSLO), chat_call("b", BEIJING)]},
    {"role": "tool", "tool_call_id": "b", "content": "Warm."},
    {"role": "tool", "tool_call_id": "a", "content": "Cold."},
    {"role": "system", "content": "Nine steps remain."},
    assistant("The second.") | {"reasoning_content": "Clear."},
    user("Thanks."),
]
MESSAGES = [
    CHAT[1],
    assistant(
        [
            {"type": "thinking", "thinking": "Both.", "signature": ""},
            text("Looking."),
            {"type": "tool_use", "id": "a", "name": "find", "input": OSLO},
            {"type": "tool_use", "id": "b", "name": "find", "input": BEIJING},
        ]
    ),
    user(
        [
            {"type": "tool_result", "tool_use_id": "b", "content": "Warm."},
            {"type": "tool_result", "tool_use_id": "a", "content": [text("Cold.")]},
        ]
    ),
    CHAT[5],
    assistant([{"type": "thinking", "thinking": "Clear.", "signature": ""}, text("The second.")]),
    CHAT[7],
]
INPUT = [
    user([text("Two cities.", "input_text"), text("Which is warmer?", "input_text")]),
    {"type": "reasoning", "summary": [], "content": [text("Both.", "reasoning_text")]},
    assistant([text("Looking.", "output_text")]),
    {"type": "function_call", "call_id": "a", **chat_call("a", OSLO)["function"]},
    {"type": "function_call", "call_id": "b", **chat_call("b", BEIJING)["function"]},
    {"type": "function_call_output", "call_id": "b", "output": "Warm."},
    {"type": "function_call_output", "call_id": "a", "output": [text("Cold.", "input_text")]},
    {"role": "developer", "content": "Nine steps remain."},
    {"type": "reasoning", "summary": [], "content": [text("Clear.", "reasoning_text")]},
    assistant("The second."),
    CHAT[7],
]


@pytest.mark.parametrize("model", ["deepseek-v3", pytest.param("deepseek-v32", marks=pytest.mark.slow), "deepseek-v4"])
def test_a_conversation_is_the_same_request_in_all_three_protocols(model):
    settings = {"seed": 5, "temperature": 0.7, "top_k": 9}
    with StandIn(model) as server:
        for effort, choice in (("high", "auto"), ("none", "auto"), ("low", "none")):
            chat(server, CHAT, tools=[CHAT_FIND], tool_choice=choice, reasoning_effort=effort, max_tokens=9, **settings)
            fields = {"tools": [MESSAGES_FIND], "tool_choice": {"type": choice}, "output_config": {"effort": effort}}
            message(server, system="Be brief.", messages=MESSAGES, max_tokens=9, **fields, **settings)
            fields = {"tools": [RESPONSES_FIND], "tool_choice": choice, "reasoning": {"effort": effort}}
            response(server, instructions="Be brief.", input=INPUT, max_output_tokens=9, **fields, **settings)
            by_chat, *by_others = server.requests[-3:]
            for request in by_others:
                assert server.decode(request.input_ids) == server.decode(by_chat.input_ids)
                assert (request.input_ids, request.sampling) == (by_chat.input_ids, by_chat.sampling)


def test_a_grammar_that_the_models_calls_cannot_take_is_reported(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    tools = [{"type": "custom", "name": "patch", "format": grammar}]
    assert "unenforced_grammars" not in response(server, tools=tools)
    assert server.requests[-1].sampling.grammar
    with StandIn("deepseek-v3") as v3:
        assert response(v3, tools=tools)["unenforced_grammars"] == ["patch"]


def test_a_model_with_vision_refuses_a_new_image_by_the_clients_path():
    with StandIn(frontend=FrontendSettings(chat_template="deepseek-v41")) as server:
        body = messages_body(system="Be brief.", messages=[user([text("See."), {"type": "image"}])])
        assert post(server, "/v1/messages", body, 400)["error"]["message"].startswith("messages[0].content[1] is an")
        body = {"instructions": "Be brief.", "input": [user([{"type": "input_image"}])]}
        assert post(server, "/v1/responses", body, 400)["error"]["param"] == "input[0].content[0]"


WRITTEN = "Both.</think>Wait 🙂" + dsml(
    ("find", {"days": 3, "city": '北"京', "by": ["sea"]}), ("note", {"input": "a\nb"})
)
# The whole sweep is the slow case. The quick one steps through it with a stride that shares no factor with the steps.
STRIDES = [13, pytest.param(1, marks=pytest.mark.slow)]


def cuts(server, stride):
    num_tokens = len(server.encode(WRITTEN)) + 1
    return [*range(0, num_tokens, stride), num_tokens]


@pytest.mark.parametrize("stride", STRIDES)
def test_a_message_cut_anywhere_is_the_same_streamed_and_is_accepted_back(server, stride):
    fields = {"tools": [MESSAGES_FIND, {"name": "note"}], "thinking": {"type": "adaptive"}}
    for max_tokens in cuts(server, stride):
        server.play(Script(WRITTEN, 100), Script(WRITTEN, 5))
        content = message(server, max_tokens=max_tokens, **fields)["content"]
        built = built_message(message_events(server, max_tokens=max_tokens, **fields))
        assert without_ids(built["content"]) == without_ids(content)
        assert "DSML" not in json.dumps(content)
        results = [{"type": "tool_result", "tool_use_id": block["id"]} for block in content if "input" in block]
        history = [user("Hi"), assistant(content), user(results or "Go on.")]
        message(server, messages=history, max_tokens=1, **fields)
        message(server, messages=history[:-1], max_tokens=1, **fields)


@pytest.mark.parametrize("stride", STRIDES)
def test_a_response_cut_anywhere_is_the_same_streamed_and_is_accepted_back(server, stride):
    fields = {"tools": [RESPONSES_FIND, {"type": "custom", "name": "note"}], "reasoning": {"effort": "low"}}
    for max_tokens in cuts(server, stride):
        server.play(Script(WRITTEN, 100), Script(WRITTEN, 5))
        output = response(server, max_output_tokens=max_tokens, **fields)["output"]
        built = built_response(response_events(server, max_output_tokens=max_tokens, **fields))
        assert without_ids(built["output"]) == without_ids(output)
        assert "DSML" not in json.dumps(output)
        calls = [item for item in output if "call_id" in item]
        results = [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": ""} for call in calls]
        response(server, input=[user("Hi"), *output, *results], max_output_tokens=1, **fields)
