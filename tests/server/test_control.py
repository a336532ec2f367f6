import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lockstep.server.access import TRAINER_PATHS
from lockstep.server.app import endpoints
from tests.server.process import CODE, ENDLESS, V3

DASHBOARD = """
    e2e_request_latency_seconds_bucket time_to_first_token_seconds_bucket inter_token_latency_seconds_bucket
    queue_time_seconds_bucket num_running_reqs num_queue_reqs gen_throughput cache_hit_rate spec_accept_length
    spec_accept_rate token_usage num_used_tokens max_total_num_tokens prompt_tokens_total generation_tokens_total
    cached_tokens_total num_requests_total num_aborted_requests_total spec_verify_calls_total
"""
ROUTES = [(m, path) for e in endpoints(with_metrics=True) for path in e.paths for m in e.methods]


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.labels["model_name"] == V3 for sample in samples)
    return {s.name.removeprefix("sglang:") + s.labels.get("position", ""): s.value for s in samples}


@pytest.mark.parametrize("path", ["/health", "/health_generate", "/ready", "/liveness"])
def test_health(server, path):
    response = server.http.get(path)
    assert (response.status_code, response.content) == (200, b"")


def test_model_info(server, v4):
    info = server.http.get("/get_model_info").json()
    assert info == server.http.get("/model_info").json()
    assert (info["model_path"], info["tokenizer_path"], info["served_model_name"]) == (V3, V3, V3)
    assert (info["model_type"], info["is_generation"]) == ("deepseek_v3", True)
    info = v4.http.get("/model_info").json()
    assert (info["reasoning_parser"], info["tool_call_parser"]) == ("deepseek-v4", "deepseekv4")


def test_server_info_has_the_current_accept_length_until_a_flush(server, plain):
    assert server.http.post("/flush_cache?timeout=60").status_code == 200
    assert "avg_spec_accept_length" not in server.state()
    meta = server.generate(CODE)["meta_info"]
    info = server.http.get("/get_server_info").json()
    (state,) = info["internal_states"]
    expected = pytest.approx((meta["completion_tokens"] - 1) / meta["spec_verify_ct"])
    assert info["avg_spec_accept_length"] == state["avg_spec_accept_length"] == expected
    assert state["last_gen_throughput"] > 0
    assert (info["speculative_num_steps"], info["speculative_num_draft_tokens"]) == (3, 4)
    assert info["kernel_backend"] in ("reference", "cpu")
    assert meta["cached_tokens"] == 0
    assert plain.http.get("/server_info").json()["speculative_algorithm"] is None
    assert server.http.get("/flush_cache?timeout=soon").status_code == 400


def test_the_load_counts_running_and_waiting_requests_and_their_tokens(plain):
    plain.wait_idle()
    idle = {"dp_rank": 0, "num_reqs": 0, "num_waiting_reqs": 0, "num_tokens": 0}
    assert plain.http.get("/get_load").json() == [idle]
    events = plain.events("/generate", input_ids=[5] * 100, sampling_params=ENDLESS | {"n": 3})
    next(events)
    (brief,) = plain.http.get("/get_load").json()
    (load,) = plain.http.get("/v1/loads?include=core").json()["loads"]
    events.close()
    assert (brief["num_reqs"], brief["num_waiting_reqs"]) == (3, 2)
    assert (load["num_running_reqs"], load["num_waiting_reqs"], load["max_running_requests"]) == (1, 2, 1)
    assert load["num_total_tokens"] >= brief["num_tokens"] > 300
    assert load["token_usage"] == load["num_used_tokens"] / load["max_total_num_tokens"] > 0
    assert plain.http.get("/v1/loads?format=prometheus").status_code == 400
    plain.wait_idle()


def test_tokenize_and_detokenize(server):
    reply = server.post("/tokenize", prompt="北京 is 🙂")
    assert (reply["tokens"][0], reply["count"]) == (0, len(reply["tokens"]))
    assert server.post("/v1/tokenize", prompt="北京 is 🙂", add_special_tokens=False)["tokens"] == reply["tokens"][1:]
    assert server.post("/detokenize", tokens=[reply["tokens"], []]) == {"text": ["北京 is 🙂", ""]}
    assert server.post("/detokenize", tokens=[0], skip_special_tokens=False) == {"text": "<｜begin▁of▁sentence｜>"}


def test_metrics_count_what_the_reply_says(server):
    server.generate(CODE)
    before = scrape(server)
    meta = server.generate(CODE, {"stop": "get_size"})["meta_info"]
    after = scrape(server)
    assert set(DASHBOARD.split()) <= after.keys()
    grown = {name: value - before[name] for name, value in after.items()}
    assert grown["num_requests_total"] == grown["time_to_first_token_seconds_count"] == 1
    assert grown["prompt_tokens_total"] == meta["prompt_tokens"]
    assert (
        grown["generation_tokens_total"] == grown["inter_token_latency_seconds_count"] + 1 == meta["completion_tokens"]
    )
    assert grown["spec_verify_calls_total"] == grown["spec_proposed_drafts_total3"] == meta["spec_verify_ct"]
    histogram = meta["spec_correct_drafts_histogram"]
    assert [grown[f"spec_accepted_drafts_total{k}"] for k in (1, 2, 3)] == [sum(histogram[k:]) for k in (1, 2, 3)]


@pytest.mark.parametrize(("method", "path"), [*ROUTES, ("GET", "/nothing"), ("GET", "/health/x"), ("GET", "/healthz")])
def test_every_route_needs_the_key_unless_it_is_listed(v4, method, path):
    is_open = path in ("/", "/health", "/health_generate", "/ready", "/liveness", "/metrics")
    right, other = "user-key", "admin-key"
    empties = path in ("/flush_cache", "/hicache/storage-backend/clear", "/clear_hicache_storage_backend")
    if empties or path == "/abort_request" or path in TRAINER_PATHS:
        right, other = other, right
    with httpx.Client(base_url=v4.url, trust_env=False, verify=False) as http:
        for header in (None, "Bearer wrong", f"Bearer {other}", right, f"Basic {right}"):
            response = http.request(method, path, headers={"Authorization": header} if header else {})
            assert response.status_code == (200 if is_open else 401)
            if path.startswith(("/v1/messages", "/v1/responses")):  # These protocols have their own errors.
                assert "key" in response.json()["error"]["message"]
            elif not is_open:
                assert response.json() == {"error": "Unauthorized"}
        if path not in TRAINER_PATHS:  # They would stop the server that other tests share.
            assert http.request(method, path, headers={"Authorization": f"Bearer {right}"}).status_code != 401


def test_keys_are_never_shown(v4):
    shown = v4.http.get("/server_info").text + v4.log
    assert "user-key" not in shown
    assert "admin-key" not in shown
