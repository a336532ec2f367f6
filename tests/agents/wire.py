"""Requests to the three chat protocols. Every reply is checked against the types of the protocol's own SDK."""

import json
from functools import cache

from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

FIND_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
MESSAGES_FIND = {"name": "find", "description": "Looks a city up.", "input_schema": FIND_SCHEMA}
RESPONSES_FIND = {"type": "function", "name": "find", "description": "Looks a city up.", "parameters": FIND_SCHEMA}
CHAT_FIND = {
    "type": "function",
    "function": {key: RESPONSES_FIND[key] for key in ("name", "description", "parameters")},
}

_adapter = cache(TypeAdapter)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(value, block_type="text"):
    return {"type": block_type, "text": value}


def messages_body(**fields):
    return {"model": "any", "max_tokens": 2000, "messages": [user("Hi")], **fields}


def responses_body(**fields):
    return {"model": "any", "input": "Hi", **fields}


def post(server, path, body, status=200):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()


def named_events(lines):
    """The data of each event, whose name must be its type."""
    lines = (line for line in lines if line)
    for name in lines:
        event = json.loads(next(lines).removeprefix("data: "))
        assert name == f"event: {event['type']}"
        yield event


def stream(server, path, body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return list(named_events(response.text.split("\n")))


def message(server, **fields):
    reply = post(server, "/v1/messages?beta=true", messages_body(**fields))
    Message.model_validate(reply)
    return reply


def message_events(server, **fields):
    return stream(server, "/v1/messages", messages_body(**fields))


def built_message(events):
    """What Anthropic's SDK makes of a stream, in which each block must be over before the next one starts."""
    snapshot = None
    buffers = {}
    open_index = None
    for event in events:
        if event["type"] == "content_block_start":
            assert open_index is None
            assert event["index"] == len(snapshot.content)
            open_index = event["index"]
        assert event.get("index") == open_index
        if event["type"] == "content_block_stop":
            open_index = None
        typed = _adapter(RawMessageStreamEvent).validate_python(event)
        snapshot = accumulate_event(event=typed, current_snapshot=snapshot, json_bufs=buffers)
    assert [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"]
    return snapshot.to_dict(mode="json")


def response(server, **fields):
    reply = post(server, "/v1/responses", responses_body(**fields))
    Response.model_validate(reply)
    return reply


def response_events(server, **fields):
    return stream(server, "/v1/responses", responses_body(**fields))


def built_response(events):
    """The response of a stream's last event. OpenAI's SDK must follow the stream, and its deltas must add up."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(_adapter(ResponseStreamEvent).validate_python(event))
    last = events[-1]["response"]
    assert events[-1]["type"] == f"response.{last['status']}"
    for index, item in enumerate(last["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id", item["id"]) for event in own} == {item["id"]}
        assert own[0]["type"] == "response.output_item.added"
        assert own[-1].get("item") == item or item["status"] == "incomplete"
        if item["type"] != "tool_search_call":
            assert "".join(event.get("delta", "") for event in own) == item_text(item)
    return last


def item_text(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item["input"] if "input" in item else item["arguments"]


def without_ids(blocks):
    """A reply's blocks or items, without what is random or null."""
    return [{k: v for k, v in block.items() if k not in ("id", "call_id") and v is not None} for block in blocks]


def chat(server, messages, **fields):
    return post(server, "/v1/chat/completions", {"model": "any", "messages": messages, **fields})
