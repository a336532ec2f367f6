"""Chat requests and replies in a few words, for a real server or a stand-in."""

import json
from dataclasses import dataclass

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"


def tool(name, properties=None, **function):
    parameters = {"type": "object", "properties": properties or {}}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **function}}


FIND = tool("find", {"city": {"type": "string"}, "days": {"type": "integer"}})
DONE = tool("done")


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def call_and_result(arguments, result, id="a", content=""):
    call = {"id": id, "type": "function", "function": {"name": "find", "arguments": arguments}}
    return [assistant(content) | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": id, "content": result}]


def post(server, path=CHAT, **body):
    """The response to a request that asks "Hi" unless it says otherwise."""
    prompts = {CHAT: {"messages": [user("Hi")]}, COMPLETE: {"prompt": "Hi"}, "/generate": {"text": "Hi"}}
    return server.http.post(path, json=prompts[path] | body)


def ask(server, path=CHAT, **body):
    response = post(server, path, **body)
    assert response.status_code == 200, response.text
    return response.json()


def chunks(server, path=CHAT, **body):
    response = post(server, path, **body, stream=True)
    assert response.status_code == 200, response.text
    events = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    assert events.pop() == "[DONE]"
    return [json.loads(event) for event in events]


def refusal(server, path=CHAT, **body):
    response = post(server, path, **body)
    assert response.status_code == 400, response.text
    return response.json()


@dataclass
class Said:
    """A chat's reply, however it was sent. A call is a name and the text of its arguments."""

    reasoning: str
    content: str
    calls: list
    finish_reason: str
    num_tokens: int

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def said(server, *, stream, **body):
    if stream:
        *parts, last = chunks(server, **body, stream_options={"include_usage": True})
        choices = [part["choices"][0] for part in parts]
    else:
        last = ask(server, **body)
        choices = last["choices"]
    messages = [choice["delta" if stream else "message"] for choice in choices]
    calls = {}
    for call in (call for message in messages for call in message["tool_calls"] or ()):
        name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
        calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    return Said(
        reasoning="".join(message["reasoning_content"] or "" for message in messages),
        content="".join(message["content"] or "" for message in messages),
        calls=list(calls.values()),
        finish_reason=choices[-1]["finish_reason"],
        num_tokens=last["usage"]["completion_tokens"],
    )
