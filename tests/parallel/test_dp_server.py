"""DP attention as a client sees it."""

import pytest

import lockstep
from tests.engine.driving import golden, request, run, start
from tests.parallel.servers import ask, logprobs, ready
from tests.server.process import NEXTN, SMALL, V3, Server
from tests.server.test_lifecycle import endless_stream

pytestmark = pytest.mark.slow
SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 1}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def server():
    with Server(V3, *SMALL, *NEXTN, "--tp", "2", "--dp", "2", "--enable-dp-attention", "--enable-metrics") as started:
        yield ready(started)


def test_the_server_and_the_python_api_give_a_single_ranks_replies(server):
    cases = golden("deepseek-v3")[4:8]
    served = ask(server, cases)
    assert {reply["meta_info"]["dp_rank"] for reply in served} == {0, 1}
    dtype = server.http.get("/server_info").json()["dtype"]
    alone = start("deepseek-v3", dtype=dtype)
    requests = [
        request(index, case["input_ids"], max_new_tokens=len(case["output_ids"])) for index, case in enumerate(cases)
    ]
    for reply, expected in zip(served, run(alone, requests), strict=True):
        assert (reply["output_ids"], logprobs(reply)) == (expected.tokens, [each.logprob for each in expected.output])
        assert reply["meta_info"]["system_fingerprint"] == alone.info.fingerprint

    with lockstep.Engine(V3, tp_size=2, attn_dp_size=2, device="cpu", dtype=dtype, max_total_tokens=4096) as engine:
        params = lockstep.SamplingParams(temperature=0, max_new_tokens=8)
        reply = engine.generate(cases[0]["input_ids"], params, routed_dp_rank=1)
    assert (reply.token_ids, reply.logprobs) == (served[0]["output_ids"][:8], logprobs(served[0])[:8])


def test_a_request_may_name_its_dp_rank(server):
    def dp_rank(headers=None, **fields):
        return server.http.post("/generate", json=SHORT | fields, headers=headers).json()["meta_info"]["dp_rank"]

    for wanted in (1, 1, 0, 0):
        assert dp_rank(routed_dp_rank=wanted) == dp_rank(data_parallel_rank=wanted) == wanted
        assert dp_rank({"X-Data-Parallel-Rank": str(wanted)}, routed_dp_rank=1 - wanted) == wanted


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", SHORT),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "Hi"}),
    ],
)
def test_every_route_refuses_a_dp_rank_that_does_not_exist(server, path, body):
    for fields, headers, cause in [
        ({"routed_dp_rank": 2}, {}, "routed_dp_rank must be in [0, 1], not 2"),
        ({}, {"X-Data-Parallel-Rank": "-1"}, "routed_dp_rank must be in [0, 1], not -1"),
        ({}, {"X-Data-Parallel-Rank": "first"}, "X-Data-Parallel-Rank must be an integer"),
    ]:
        reply = server.http.post(path, json=body | fields, headers=headers)
        assert (reply.status_code, cause in reply.text) == (400, True)


def test_loads_are_reported_for_each_dp_rank(server):
    server.http.headers["X-Data-Parallel-Rank"] = "1"
    events = endless_stream(server)
    del server.http.headers["X-Data-Parallel-Rank"]
    assert [(load["dp_rank"], load["num_reqs"]) for load in server.http.get("/get_load").json()] == [(0, 0), (1, 1)]
    (load,) = server.http.get("/v1/loads?dp_rank=1").json()["loads"]
    assert (load["dp_rank"], load["num_running_reqs"]) == (1, 1)
    assert load["num_used_tokens"] > 0
    assert server.http.get("/v1/loads?dp_rank=2").status_code == 400
    info = server.http.get("/server_info").json()
    assert (info["dp_size"], info["max_running_requests"]) == (2, 2 * load["max_running_requests"])
    assert [state["num_running"] for state in info["internal_states"]] == [0, 1]
    assert 'sglang:dp_rank_running_reqs{dp_rank="1",model_name="' + V3 + '"} 1.0' in server.http.get("/metrics").text
    server.http.post("/abort_request", json={"abort_all": True})
    *_, last = events
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
