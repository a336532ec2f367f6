"""The SDKs and the agents' traffic, against the real engine. Grammars make the toys call tools."""

import json

import anthropic
import jsonschema
import pytest

from tests.agents import traffic
from tests.agents.wire import (
    assistant,
    built_message,
    built_response,
    chat,
    item_text,
    message,
    message_events,
    response,
    response_events,
    user,
)
from tests.server.process import SMALL, SUM, TOYS, Server

TRIP = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima", "北京"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
EMPTY = {"type": "object", "properties": {}, "additionalProperties": False}
MESSAGES_TOOLS = [{"name": "find", "input_schema": TRIP}, {"name": "done", "input_schema": EMPTY}]
RESPONSES_TOOLS = [
    {"type": "function", "name": "find", "parameters": TRIP},
    {"type": "function", "name": "done", "parameters": EMPTY},
]
BUDGET = 6


def serve(name):
    with Server(str(TOYS / name), *SMALL, "--enable-cache-report") as running:
        yield running.ready()
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def v4():
    yield from serve("deepseek-v4")


@pytest.fixture(scope="module")
def v32():
    yield from serve("deepseek-v32")


@pytest.fixture(params=["v32", "v4"])
def toy(request):
    return request.getfixturevalue(request.param)


def test_anthropics_sdk_completes_a_streamed_tool_loop(toy):
    messages = [user(SUM)]
    thinking = {"type": "enabled", "budget_tokens": BUDGET}
    with anthropic.Anthropic(base_url=toy.url, api_key="none", max_retries=0) as client:

        def take_turn(choice, max_tokens):
            fields = {"messages": messages, "tools": MESSAGES_TOOLS, "tool_choice": choice, "thinking": thinking}
            with client.messages.stream(model="toy", max_tokens=max_tokens, extra_body={"seed": 1}, **fields) as stream:
                return stream.get_final_message()

        for choice in ({"type": "tool", "name": "find"}, {"type": "any", "disable_parallel_tool_use": True}):
            reply = take_turn(choice, 400)
            thought, call = reply.content
            assert (thought.type, call.type, reply.stop_reason) == ("thinking", "tool_use", "tool_use")
            assert reply.usage.output_tokens_details.thinking_tokens <= BUDGET + 1
            jsonschema.validate(call.input, {"find": TRIP, "done": EMPTY}[call.name])
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."}
            messages += [assistant(reply.content), user([result])]
        last = take_turn({"type": "auto"}, 16)
    assert last.stop_reason in ("end_turn", "max_tokens")
    assert last.usage.cache_read_input_tokens > 0


def test_openais_sdk_completes_a_streamed_tool_loop(toy):
    items = [user(SUM)]

    def take_turn(choice, max_tokens):
        fields = {"input": items, "tools": RESPONSES_TOOLS, "tool_choice": choice, "reasoning": {"effort": "low"}}
        fields["extra_body"] = {"seed": 1, "max_thinking_tokens": BUDGET}
        with toy.openai.responses.stream(
            model="toy", max_output_tokens=max_tokens, parallel_tool_calls=False, **fields
        ) as stream:
            return list(stream)[-1].response

    only_done = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "done"}]}
    for choice, name, schema in (({"type": "function", "name": "find"}, "find", TRIP), (only_done, "done", EMPTY)):
        reply = take_turn(choice, 400)
        thought, call = reply.output
        assert (thought.type, call.name, reply.status) == ("reasoning", name, "completed")
        jsonschema.validate(json.loads(call.arguments), schema)
        items += [*reply.output, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}]
    last = take_turn("auto", 16)
    assert last.status in ("completed", "incomplete")
    assert last.usage.input_tokens_details.cached_tokens > 0


def test_openais_sdk_completes_a_streamed_tool_loop_in_chat_completions(toy):
    messages = [user(SUM)]
    tools = [{"type": "function", "function": {"name": "find", "parameters": TRIP, "strict": True}}]
    fields = {"model": "toy", "messages": messages, "tools": tools, "seed": 1, "parallel_tool_calls": False}
    for _ in range(2):
        with toy.openai.chat.completions.stream(tool_choice="required", **fields) as stream:
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        jsonschema.validate(call.function.parsed_arguments, TRIP)
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
    chunks = list(toy.openai.chat.completions.create(stream=True, max_tokens=8, **fields))
    assert chunks[-1].choices[0].finish_reason in ("stop", "length")


def test_the_seed_of_a_reply_replays_it_in_every_protocol(v4):
    messages = [user("Tell a story about the fox.")]
    first = message(v4, messages=messages, max_tokens=24)
    story = first["content"][0]["text"]
    seed = first["seed"]
    again = built_message(message_events(v4, messages=messages, max_tokens=24, seed=seed))
    assert again["content"][0]["text"] == story
    assert item_text(response(v4, input=messages, max_output_tokens=24, seed=seed)["output"][0]) == story
    assert chat(v4, messages, max_tokens=24, seed=seed)["choices"][0]["message"]["content"] == story


def test_a_structured_answer_fits_its_schema(v4):
    answer_format = {"type": "json_schema", "schema": TRIP}
    (block,) = message(v4, output_config={"format": answer_format}, seed=1)["content"]
    jsonschema.validate(json.loads(block["text"]), TRIP)
    (item,) = response(v4, text={"format": answer_format | {"name": "trip", "strict": True}}, seed=1)["output"]
    assert item_text(item) == block["text"]


@pytest.mark.parametrize(("syntax", "definition"), [("regex", "[0-9]{4}"), ("lark", "start: /[0-9]{4}/")])
def test_a_custom_tools_grammar_is_enforced(v4, syntax, definition):
    tool = {"type": "custom", "name": "dial", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    (call,) = response(v4, tools=[tool], tool_choice={"type": "custom", "name": "dial"}, seed=1)["output"]
    assert call["input"].isdigit()
    assert len(call["input"]) == 4


def messages_usage(server, body):
    usage = built_message(message_events(server, **body))["usage"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


def responses_usage(server, body):
    usage = built_response(response_events(server, **body))["usage"]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def chat_usage(server, body):
    usage = list(server.events("/v1/chat/completions", **body))[-1]["usage"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("agent", "usage_of"),
    [(traffic.claude_code, messages_usage), (traffic.codex, responses_usage), (traffic.opencode, chat_usage)],
)
def test_each_turn_reuses_all_of_the_last_prompt_but_two_pages(v4, agent, usage_of):
    page_tokens = v4.http.get("/server_info").json()["page_size"]
    num_last_prompt = 0
    for body in agent():
        num_prompt, num_cached = usage_of(v4, body)
        assert num_cached >= num_last_prompt - 2 * page_tokens
        num_last_prompt = num_prompt
    assert num_last_prompt > 20 * page_tokens
