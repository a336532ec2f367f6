import json
import socket

import pytest

from lockstep.server.body import MAX_BODY_BYTES, MAX_BRACKETS, MAX_NESTING
from tests.server.process import CODE, ENDLESS, STORY

COMPLETE = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"text": None}, "text or input_ids"),
        ({"input_ids": [1]}, "text or input_ids"),
        ({"text": None, "input_ids": [1, 768]}, "outside the vocabulary"),
        ({"text": None, "input_ids": [-1]}, "outside the vocabulary"),
        ({"text": None, "input_ids": [1, [2]]}, "must not mix"),
        ({"text": None, "input_ids": [5] * 16384}, "context length"),
        ({"text": "word " * 1_000_000}, "characters cannot fit"),
        ({"text": "q" * 100_000}, "tokens > 16383 maximum"),
        ({"rid": "x" * 2000}, "length of rid"),
        ({"text": ["a"] * 5000}, "number of prompts"),
        ({"text": ["a", "b"], "rid": ["x"]}, "rid has 1 entries"),
        ({"image_data": "cat.png"}, "image_data"),
        ({"lora_path": "adapter"}, "lora_path"),
        ({"return_logprob": True, "top_logprobs_num": 10**6}, "top logprobs"),
        ({"return_logprob": True, "logprob_start_len": 99}, "logprob_start_len"),
        ({"sampling_params": {"typo": 1}}, "typo"),
        ({"sampling_params": {"temperature": "hot"}}, "temperature"),
        ({"sampling_params": {"temperature": "nan"}}, "temperature"),
        ({"sampling_params": {"top_k": 0}}, "top_k"),
        ({"sampling_params": {"n": 0}}, "n must be"),
        ({"sampling_params": {"n": 10**7}}, "n is"),
        ({"sampling_params": {"max_new_tokens": 10**30}}, "context length"),
        ({"sampling_params": {"sampling_seed": 2**64}}, "seed"),
        ({"sampling_params": {"logit_bias": {"999": 1}}}, "logit_bias"),
        ({"sampling_params": {"stop": [""]}}, "empty"),
        ({"sampling_params": {"stop": ["x"] * 257}}, "stop strings"),
        ({"sampling_params": {"stop_regex": "("}}, "stop_regex"),
        ({"sampling_params": {"custom_params": {"a": 1}}}, "custom_params"),
        ({"sampling_params": {"regex": "("}}, "regex is invalid"),
        ({"sampling_params": {"regex": "a" * 300_000}}, "above the limit"),
        ({"sampling_params": {"regex": "a", "ebnf": "b"}}, "cannot be combined"),
        ({"sampling_params": {"regex": "a", "ignore_eos": True}}, "ignore_eos"),
        ({"sampling_params": {"ebnf": "root ::= missing"}}, "ebnf is invalid"),
        ({"sampling_params": {"json_schema": "{"}}, "json_schema is invalid"),
        ({"sampling_params": {"json_schema": '{"type": "colour"}'}}, "json_schema is invalid"),
        ({"sampling_params": {"structural_tag": "[]"}}, "structural_tag is invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_generate_names_a_bad_value(server, body, cause, stream):
    response = server.http.post("/generate", json={"text": "Beijing is", "stream": stream} | body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_generate_reports_a_wrong_type_as_text(server):
    response = server.http.post("/generate", json={"text": 5})
    assert response.status_code == 400
    assert "$.text" in response.json()["error"]


@pytest.mark.parametrize(
    ("path", "body", "param", "cause"),
    [
        (COMPLETE, {}, "prompt", "missing"),
        (COMPLETE, {"prompt": []}, None, "empty"),
        (COMPLETE, {"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        (COMPLETE, {"prompt": "a", "best_of": 3}, "best_of", "not supported"),
        (COMPLETE, {"prompt": [5] * 16000, "echo": True, "logprobs": 128, "n": 3}, None, "prompt logprobs"),
        (COMPLETE, {"prompt": "a", "model": "x" * 2000}, "model", "length of model"),
        (CHAT, {"messages": HELLO * 70_000}, "messages", "number of messages"),
        (CHAT, {"messages": []}, "messages", "empty"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "x"}]}]}, "messages[0].content[0].type", "text"),
        (CHAT, {"messages": HELLO, "reasoning_effort": "huge"}, "reasoning_effort", "one of"),
        (CHAT, {"messages": HELLO, "tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "'g'"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ("/tokenize", {}, None, "prompt or messages"),
        ("/detokenize", {"tokens": [2**40]}, None, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_routes_give_flat_errors(server, path, body, param, cause):
    response = server.http.post(path, json=body)
    error = response.json()
    assert cause in error.pop("message")
    assert (response.status_code, error) == (
        400,
        {"object": "error", "type": "BadRequestError", "param": param, "code": 400},
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid JSON"),
        (b'{"text": "\\ud800 "}', "not valid JSON"),
        (b'{"text": "a", "x": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"x": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "nested"),
        (b'{"x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested"),
        (b'{"x": [' + b"[]," * MAX_BRACKETS + b"0]}", "brackets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_a_flat_400(server, content, cause):
    response = server.http.post("/generate", content=content)
    assert (response.status_code, response.json()["object"]) == (400, "error")
    assert cause in response.json()["message"]


def test_a_huge_body_is_refused_whether_or_not_it_states_its_length(server):
    megabyte = b" " * 2**20
    chunked = server.http.post("/generate", content=iter([megabyte] * (MAX_BODY_BYTES // len(megabyte) + 1)))
    assert chunked.status_code == 413
    with connect(server) as connection:
        connection.sendall(post_head(MAX_BODY_BYTES + 1))
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    "grammar",
    [
        {"ebnf": "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(15000)) + 'r15000: "a"'},
        {"regex": "a?" * 100_000},
    ],
    ids=["overflows the stack", "takes too much time or memory"],
)
def test_a_grammar_that_defeats_its_compiler_harms_nobody(server, grammar):
    response = server.http.post("/generate", json={"text": CODE, "sampling_params": grammar})
    assert response.status_code == 400
    assert next(iter(grammar)) in response.json()["error"]["message"]
    assert server.generate(CODE, {"regex": next(iter(grammar))})["text"] == next(iter(grammar))


def test_unknown_routes_and_methods(server, plain):
    assert server.http.get("/nothing").json()["code"] == 404
    assert server.http.get("/generate").json()["code"] == 405
    assert plain.http.get("/metrics").status_code == 404


def test_a_client_that_never_reads_holds_up_nobody(server):
    params = ENDLESS | {"max_new_tokens": 600, "n": 4}
    body = {"text": STORY, "sampling_params": params, "stream": True, "return_logprob": True, "top_logprobs_num": 50}
    content, expected = json.dumps(body).encode(), server.generate(CODE)["text"]
    with connect(server) as connection:
        connection.sendall(post_head(len(content)) + content)
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert server.generate(CODE)["text"] == expected
        server.wait_idle()  # Its own replies finish too, far ahead of what it has read.


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def post_head(length):
    return f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()
