"""Token ids and routed experts over HTTP."""

import base64
import json
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from lockstep import SamplingParams
from lockstep.frontend.routed_experts import RoutedExperts
from lockstep.server.run import HttpServer, listen
from lockstep.server.service import ServerSettings, Service
from tests.agents.stand_in import StandIn, dsml
from tests.server.process import CODE, ENDLESS, STORY, SUM, wait_for

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
QUESTION = [{"role": "user", "content": SUM}]
SHORT = {"temperature": 0, "max_tokens": 12}
GREEDY = SamplingParams(temperature=0, max_new_tokens=12)


@pytest.fixture(scope="module")
def http(engine):
    """The routes, over the front end of `engine`."""
    settings = ServerSettings(port=0)
    service = Service(engine._frontend, settings, "toy")
    service.phase = "serving"
    server = HttpServer(service)
    with listen(settings) as listener:
        serving = engine._loop.start(server.serve([listener]))
        wait_for(lambda: server.started or serving.done())
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield client
        server.should_exit = True
        serving.result()


def post(http, path, **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def decoded(text):
    return np.frombuffer(base64.b64decode(text, validate=True), "<i4").tolist()


def test_base64_comes_in_parts_that_join():
    values = np.arange(40_000) % 1000
    experts = RoutedExperts((4, 2))
    experts.add(values.astype("<i2").tobytes())
    assert decoded(b"".join(experts.base64_parts())) == values.tolist()


@pytest.mark.parametrize("start", [0, 5, -1])
def test_generate_returns_experts_up_to_a_stop_string(engine, http, start):
    longer = engine.generate(CODE, GREEDY, return_routed_experts=True)
    body = {"return_routed_experts": True, "routed_experts_start_len": start, "return_prompt_token_ids": True}
    body |= {"text": CODE, "sampling_params": {"temperature": 0, "stop": "class"}}
    reply = post(http, "/generate", **body)
    num_tokens = longer.prompt_tokens + len(reply["output_ids"])
    expected = longer.routed_experts[longer.prompt_tokens - 1 if start == -1 else start : num_tokens - 1]
    assert decoded(reply["meta_info"]["routed_experts"]) == expected.flatten().tolist()
    assert reply["prompt_token_ids"] == longer.prompt_token_ids

    *others, last = post(http, "/generate", **body, stream=True)
    assert last["meta_info"]["routed_experts"] == reply["meta_info"]["routed_experts"]
    assert not any("routed_experts" in event["meta_info"] for event in others)


def test_an_aborted_reply_has_all_of_its_experts_or_none(engine, http):
    async def count_begun():
        return sum(bool(reply.tokens) for reply in engine._frontend.open_replies)

    body = {"text": [STORY] * 17, "sampling_params": ENDLESS, "return_routed_experts": True}  # One more than can run.
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(post, http, "/generate", **body)
        wait_for(lambda: engine._loop.run(count_begun()) == 16)
        http.post("/abort_request", json={"abort_all": True})
    *begun, waiting = (reply["meta_info"] for reply in replies.result())
    assert "routed_experts" not in waiting
    for meta in begun:
        num_positions = meta["prompt_tokens"] + meta["completion_tokens"] - 1
        assert len(decoded(meta["routed_experts"])) == num_positions * math.prod(engine._frontend.info.routed_shape)


def test_a_chat_returns_ids_and_experts(engine, http):
    expected = engine.chat(QUESTION, GREEDY, return_routed_experts=True)
    body = {"messages": QUESTION, **SHORT, "return_token_ids": True, "return_routed_experts": True}
    body |= {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    whole = post(http, CHAT, **body)
    (choice,) = whole["choices"]
    extensions = whole["sglext"]
    assert (
        whole["prompt_token_ids"] == choice["prompt_token_ids"] == extensions["input_ids"] == expected.prompt_token_ids
    )
    assert choice["token_ids"] == choice["response_token_ids"] == extensions["output_ids"][0] == expected.token_ids
    assert decoded(extensions["routed_experts"]) == expected.routed_experts.flatten().tolist()

    *chunks, last = post(http, CHAT, **body, stream=True)
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [expected.prompt_token_ids] + [None] * (
        len(chunks) - 1
    )
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])] == expected.token_ids
    assert last["sglext"] == extensions

    with_meta = post(http, CHAT, **body, return_meta_info=True)
    assert with_meta["choices"][0]["meta_info"]["routed_experts"] == extensions["routed_experts"]
    assert "routed_experts" not in with_meta["sglext"]


def test_each_choice_of_a_completion_has_its_ids_and_experts(engine, http):
    expected = engine.generate([CODE, STORY], GREEDY, return_routed_experts=True)
    body = {"prompt": [CODE, STORY], **SHORT, "return_token_ids": True, "return_routed_experts": True}
    whole = post(http, COMPLETIONS, **body)
    streamed = [choice for chunk in post(http, COMPLETIONS, **body, stream=True) for choice in chunk["choices"]]
    assert whole["sglext"] == whole["choices"][0]["sglext"]
    for choice, reply in zip(whole["choices"], expected, strict=True):
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (reply.prompt_token_ids, reply.token_ids)
        assert decoded(choice["sglext"]["routed_experts"]) == reply.routed_experts.flatten().tolist()
        parts = [part for part in streamed if part["index"] == choice["index"]]
        assert [token for part in parts for token in part["token_ids"]] == reply.token_ids
        assert (parts[0]["prompt_token_ids"], parts[-1]["sglext"]) == (reply.prompt_token_ids, choice["sglext"])


def test_a_chat_given_as_ids_is_the_same_chat(http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    options = {"chat_template_kwargs": {"thinking": True}, "return_token_ids": True}
    rendered = client.chat.completions.create(model="any", messages=QUESTION, temperature=0, extra_body=options)
    as_ids = {"input_ids": rendered.prompt_token_ids, "return_token_ids": True}
    for messages in ([], [{"role": "user", "content": "This is not read."}]):
        given = client.chat.completions.create(model="any", messages=messages, temperature=0, extra_body=as_ids)
        assert given.choices == rendered.choices
    assert rendered.choices[0].message.reasoning_content


@pytest.mark.parametrize(
    ("body", "cause"),
    [({"input_ids": []}, "empty"), ({"input_ids": [10**6]}, "input_ids holds token"), ({}, "messages")],
)
def test_bad_ids_are_refused(http, body, cause):
    response = http.post(CHAT, json=body)
    assert response.status_code == 400 and cause in response.json()["message"]


def test_ids_keep_their_tools_and_experts_need_their_flag():
    with StandIn() as server:
        server.play("Go on.</think>" + dsml(("look", {})))
        ids = server.encode("<｜User｜>Hi<｜Assistant｜><think>So far")
        reply = post(server.http, CHAT, input_ids=ids, tools=[{"type": "function", "function": {"name": "look"}}])
        message = reply["choices"][0]["message"]
        assert server.requests[-1].input_ids == ids
        assert (message["reasoning_content"], message["tool_calls"][0]["function"]["name"]) == ("Go on.", "look")

        refused = server.http.post("/generate", json={"text": "Hi", "return_routed_experts": True})
        assert refused.status_code == 400 and "--enable-return-routed-experts" in refused.text
