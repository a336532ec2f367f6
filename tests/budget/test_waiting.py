"""Requests under a small budget, over an engine that plays scripts: who waits, who passes, and what is returned."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import httpx
import pytest

from lockstep.chat import stops
from lockstep.chat.dialect import Dialect
from lockstep.frontend import demand, limits
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol import wire
from lockstep.server.body import MAX_BODY_BYTES
from tests.agents.stand_in import Script, StandIn
from tests.server import raw_http
from tests.server.process import wait_for

# Each of these two needs half of the budget.
LARGE_BODY = {"input_ids": [5], "padding": " " * (2 << 20)}
MANY_LOGPROBS = {
    "input_ids": [5],
    "return_logprob": True,
    "top_logprobs_num": 128,
    "sampling_params": {"n": 8, "max_new_tokens": 4096},
}


@pytest.fixture(scope="module")
def running():
    with StandIn(context_length=1 << 17, frontend=FrontendSettings(frontend_memory_gb=1 / 16)) as server:
        yield server


@pytest.fixture
def server(running):
    running.requests.clear()
    running.answer = lambda prompt: "Hello."
    yield running
    wait_for(lambda: not running.service.frontend.budget.used_bytes)


def waiting(server):
    return server.service.frontend.budget.num_waiting


@pytest.mark.parametrize("large", [LARGE_BODY, MANY_LOGPROBS], ids=["a body", "logprobs"])
def test_a_large_request_waits_for_another_while_small_ones_pass(server, large):
    gate = threading.Event()
    server.play(Script("Hello.", gate=gate))
    with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
        cleanup.callback(gate.set)
        first = pool.submit(server.http.post, "/generate", json=large)
        wait_for(lambda: server.requests)
        with pytest.raises(httpx.ReadTimeout):  # It waits, and hangs up.
            server.http.post("/generate", json=large | {"input_ids": [6]}, timeout=httpx.Timeout(60, read=0.3))
        wait_for(lambda: not waiting(server))
        second = pool.submit(server.http.post, "/generate", json=large)
        wait_for(lambda: waiting(server))
        assert server.http.post("/generate", json={"text": "Hi"}).json()["text"] == "Hello."
        assert not second.done()
    assert first.result().text.count("Hello.") == second.result().text.count("Hello.") > 0
    assert all(request.input_ids != [6] for request in server.requests)


def test_bodies_that_outweigh_the_budget_all_end(server):
    gate = threading.Event()
    server.answer = lambda prompt: Script("Hello.", gate=gate)
    body = LARGE_BODY | {"padding": " " * (5 << 20)}
    with ThreadPoolExecutor(8) as pool, ExitStack() as cleanup:
        cleanup.callback(gate.set)
        sent = []
        for _ in range(8):
            sent.append(pool.submit(server.http.post, "/generate", json=body))
            wait_for(lambda: sum(one.done() for one in sent) + 1 + waiting(server) >= len(sent))
        wait_for(lambda: server.requests)
        assert len(server.requests) == 1
    statuses = [future.result().status_code for future in sent]
    assert statuses.count(200) > 1
    assert set(statuses) <= {200, 429}


def test_bodies_that_are_announced_and_never_sent_hold_nothing(server):
    with ExitStack() as connections:
        for _ in range(50):
            connections.enter_context(raw_http.connect(server.url, raw_http.post_head("/generate", MAX_BODY_BYTES)))
        assert server.http.post("/generate", json=LARGE_BODY).status_code == 200


def test_an_abort_reaches_a_request_that_waits_for_memory(server):
    gate = threading.Event()
    server.play(Script("Hello.", gate=gate))
    with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
        cleanup.callback(gate.set)
        pool.submit(server.http.post, "/generate", json=MANY_LOGPROBS)
        wait_for(lambda: server.requests)
        second = pool.submit(server.http.post, "/generate", json=MANY_LOGPROBS | {"rid": "waits"})
        wait_for(lambda: waiting(server))
        server.http.post("/abort_request", json={"rid": "waits"})
        assert {reply["meta_info"]["finish_reason"]["type"] for reply in second.result().json()} == {"abort"}
    assert len(server.requests) == 8


def test_a_prompt_and_its_grammar_are_built_and_sent_once_for_all_choices(server):
    server.answer = lambda prompt: "{}"
    schema = {"type": "object", "description": "x" * 61_000}
    body = {"input_ids": [[300] * 2000] * 4, "sampling_params": {"n": 128, "json_schema": schema}}
    with (
        mock.patch.object(wire, "pack", wraps=wire.pack) as pack,
        mock.patch.object(Dialect, "grammar", autospec=True, side_effect=Dialect.grammar) as build,
    ):
        assert len(server.http.post("/generate", json=body).json()) == 512
    submitted = [call.args[0] for call in pack.call_args_list if isinstance(call.args[0], wire.Submit)]
    assert [len(message.choices()) for message in submitted] == [128] * 4
    assert len({message.group for message in submitted}) == 1
    assert build.call_count == 1


def test_a_long_prompt_is_held_once_for_all_choices(server):
    server.play(*["Hi"] * 128)
    body = {"input_ids": [300] * 131_000, "sampling_params": {"n": 128, "max_new_tokens": 4}}
    tracemalloc.start()
    try:
        assert len(server.http.post("/generate", json=body).json()) == 128
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30 << 20  # The client, the front end and the stand-in together. A copy takes 5 MB.


def test_a_reply_that_outgrows_the_limit_on_logprobs_fails_alone(server):
    body = MANY_LOGPROBS | {"sampling_params": {"max_new_tokens": 1000}}
    with mock.patch.object(demand, "EXPECTED_REPLY_TOKENS", 2), mock.patch.object(limits, "MAX_OUTPUT_LOGPROBS", 5000):
        server.play("The lantern. " * 3, "The lantern. " * 100)
        assert server.http.post("/generate", json=body).status_code == 200
        response = server.http.post("/generate", json=body)
    assert (response.status_code, "above the limit of 5000" in response.text) == (400, True)


def test_a_reply_whose_patterns_lag_behind_the_engine_ends_at_the_same_token(server):
    compiled = stops._compiled

    def slowly(pattern):
        threading.Event().wait(0.003)  # More than a turn.
        return compiled(pattern)

    server.answer = lambda prompt: "One lantern, then two lanterns, and 345 more that must not appear."
    body = {"text": "Hi", "sampling_params": {"stop_regex": r"\d{3}"}}
    quick = server.http.post("/generate", json=body).json()
    with mock.patch.object(stops, "_compiled", slowly):
        slow = server.http.post("/generate", json=body).json()
    assert slow["text"] == quick["text"] == "One lantern, then two lanterns, and 345"
    assert slow["output_ids"] == quick["output_ids"]
