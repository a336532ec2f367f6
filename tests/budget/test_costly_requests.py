"""Costly requests against a real server, under caps on the front end's memory and on how long others wait for it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from lockstep.server.body import MAX_BODY_BYTES, MAX_COMMAS
from tests.server.process import ENDLESS, SMALL, STORY, V3, Server

MB = 1 << 20
# The front end's processor time while one small request waits. Unlike the wait itself, it does not grow with the load.
MAX_STALL_SECONDS = 1
COSTLY_PATTERNS = [f"(?s)[a-m ].{{900}}zq{number}" for number in range(32)]
FULL_SIZE = pytest.param(1, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def server():
    with Server(V3, *SMALL) as running:
        yield running.ready()
        assert "Traceback" not in running.log


@contextmanager
def capped(server, megabytes):
    """The front end must grow by less than `megabytes`, and go on answering others."""
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    sizes = [before]
    stalls = []
    done = threading.Event()

    def watch_memory():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    def watch_health():
        while not stalls or not done.wait(0.05):
            began = sum(process.cpu_times()[:2])
            assert server.http.get("/model_info").status_code == 200
            stalls.append(sum(process.cpu_times()[:2]) - began)

    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch_memory), pool.submit(watch_health)]
        try:
            yield
        finally:
            done.set()
    for watcher in watchers:
        watcher.result()
    print(f"grew by {(max(sizes) - before) // MB} MB, and stalled for {max(stalls):.2f} s at most")
    assert max(sizes) - before < megabytes * MB
    assert max(stalls) < MAX_STALL_SECONDS


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400
    return response.text


def count_in_reply(server, path, needle, **body):
    """How often one byte occurs in a reply that is too large to keep."""
    with server.http.stream("POST", path, json=body, timeout=900) as response:
        assert response.status_code == 200, response.read()
        return sum(chunk.count(needle) for chunk in response.iter_bytes())


def test_costly_patterns_are_refused_or_slow_only_their_own_reply(server):
    with capped(server, 50):
        params = {"stop_regex": COSTLY_PATTERNS}
        assert "16384 RE2 instructions" in refusal(server, "/generate", text=STORY, sampling_params=params)
        params = ENDLESS | {"max_new_tokens": 150, "n": 4}
        replies = server.generate(STORY, params | {"stop_regex": COSTLY_PATTERNS[:2]})
    assert [reply["text"] for reply in replies] == [reply["text"] for reply in server.generate(STORY, params)]


def test_too_many_output_logprobs_are_refused_before_any_step(server):
    steps = server.state()["num_steps"]
    asked = {"return_logprob": True, "top_logprobs_num": 128, "token_ids_logprob": [7] * 1024}
    many = {"n": 128, "max_tokens": 16_000}
    for path, body in {
        "/generate": {"text": STORY, "sampling_params": {"n": 128, "max_new_tokens": 16_000}, **asked},
        "/v1/completions": {"prompt": STORY, "logprobs": 128, **many},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "top_logprobs": 128, **many},
    }.items():
        assert "above the limit of 33554432" in refusal(server, path, **body)
    assert server.state()["num_steps"] == steps


@pytest.mark.parametrize("divisor", [16, FULL_SIZE])
def test_millions_of_logprobs_take_little_memory(server, divisor):
    num_tokens = 192 // divisor
    asked = {"return_logprob": True, "top_logprobs_num": 128, "token_ids_logprob": [7] * 1024}
    params = ENDLESS | {"n": 128, "max_new_tokens": num_tokens}
    with capped(server, 30 + 300 // divisor):
        num_lists = count_in_reply(server, "/generate", b"[", text=STORY, sampling_params=params, **asked)
    assert num_lists // (128 * num_tokens) == 1 + 128 + 1024 + 2


@pytest.mark.parametrize("divisor", [16, FULL_SIZE])
def test_so_do_those_of_the_openai_routes(server, divisor):
    body = {"n": 128, "max_tokens": 128 // divisor, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "top_logprobs": 128}
    scoring = {"prompt": [[5] * (500 // divisor)] * 64, "echo": True, "logprobs": 128, "max_tokens": 0}
    with capped(server, 30 + 100 // divisor):
        assert count_in_reply(server, "/v1/chat/completions", b"{", **body, **chat) > 128 * 128 * 128 // divisor
        assert count_in_reply(server, "/v1/completions", b"{", **scoring) > 64 * (500 // divisor - 1)


@pytest.mark.parametrize("divisor", [8, FULL_SIZE])
def test_a_cumulative_stream_sends_few_events_if_each_is_large(server, divisor):
    prompt = {"input_ids": [5, 6, 7, 8] * (2000 // divisor), "logprob_start_len": 0, "top_logprobs_num": 20}
    body = {**prompt, "return_logprob": True, "sampling_params": ENDLESS | {"max_new_tokens": 400 // divisor}}
    with capped(server, 60):
        events = list(server.events("/generate", **body))
    whole = server.post("/generate", **body)["meta_info"]
    assert 2 <= len(events) <= 4
    for event in events:
        assert event["meta_info"]["input_top_logprobs"] == whole["input_top_logprobs"]
        assert event["meta_info"]["input_token_logprobs"] == whole["input_token_logprobs"]
    assert events[-1]["meta_info"]["output_top_logprobs"] == whole["output_top_logprobs"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "unit", "end"),
    [
        (b'{"input_ids": [', b"1,", b"1]}"),
        (b'{"input_ids": [', b"300,", b"1]}"),
        (b'{"text": [', b'"ab",', b'""]}'),
        (b'{"text": "', "words🙂 ".encode(), b'"}'),
    ],
    ids=["small ids", "ids", "texts", "a text"],
)
def test_six_of_the_largest_bodies_are_decoded_one_at_a_time(server, start, unit, end):
    content = start + unit * ((MAX_BODY_BYTES - 100) // len(unit)) + end
    with capped(server, 800), ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: server.http.post("/generate", content=content), range(6)))
    assert [response.status_code for response in responses] == [400] * 6


@pytest.mark.parametrize("divisor", [16, FULL_SIZE])
def test_a_long_text_is_tokenised_counted_and_decoded_in_little_memory(server, divisor):
    text = "".join(f"{line:07} lanterns swung in the wind\n" for line in range(470_000 // divisor))
    chat = {"model": "toy", "messages": [{"role": "user", "content": text}]}
    with capped(server, 30 + 400 // divisor):
        tokens = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
        assert server.post("/v1/messages/count_tokens", **chat)["input_tokens"] > len(tokens)
        half = server.post("/detokenize", tokens=tokens[: len(tokens) // 2])["text"]
    assert text.startswith(half)
    assert len(half) > len(text) // 3


def test_only_prompts_may_have_millions_of_values(server):
    values = [1] * (MAX_COMMAS + 1)
    assert "commas" in refusal(server, "/generate", text="a", sampling_params={"json_schema": {"enum": values}})
    assert "prompt is too long" in refusal(server, "/generate", input_ids=values * 2)


def test_short_requests_for_a_vast_text_are_refused(server):
    assert "limit of 33554432" in refusal(server, "/detokenize", tokens=[0] * 1_700_000, skip_special_tokens=False)
    echoed = {"prompt": [0] * 16_000, "echo": True, "n": 128, "skip_special_tokens": False}
    assert "limit of 33554432" in refusal(server, "/v1/completions", **echoed)
    assert "cache_salt" in refusal(server, "/generate", text=["a"] * 4096, cache_salt="a" * MB, extra_key="b")
