"""What the HTTP benchmarks send and count. Times are tested on made-up arrivals, never on a clock."""

import json
import random
import re
import threading
from collections import Counter
from pathlib import Path

import pytest

from lockstep.bench import serving, workloads
from lockstep.bench.serving_report import ticks
from lockstep.cli import main
from lockstep.client.generation import Generation
from tests.client.mock import OPENAI_KEYS, Raw, sse
from tests.server.process import CODE, NEXTN, SMALL, V3, Server

RANDOM = "--random-input-len 20 --random-output-len 12 --random-range-ratio 1"
AGENTS = "--dataset-name agent --agent-turns 3 --agent-system-len 130 --agent-input-len 70 --agent-output-len 4"
TOKEN = {"choices": [{"text": "a"}]}
ENDING = ({"choices": [{"text": "", "finish_reason": "length"}]}, {"choices": [], "usage": {"completion_tokens": 2}})


@pytest.fixture(scope="module")
def server():
    with Server(V3, *SMALL, *NEXTN) as running:
        yield running.ready()


def bench(server, folder, flags):
    path = Path(folder, "out.json")
    status = main(["bench", "serving", "--base-url", server.url, "--output-file", str(path), *flags.split()])
    return status, json.loads(path.read_text())["points"]


def test_the_statistics_of_known_arrivals():
    drafted = Generation(
        output_tokens=6, prompt_tokens=10, verify_passes=2, seconds=2, arrivals=[(1, 1), (1.4, 4), (2, 1)]
    )
    single = Generation(output_tokens=1, prompt_tokens=30, seconds=3, arrivals=[(3, 1)])
    answered = [(workloads.BenchRequest("", 6, "code"), drafted), (workloads.BenchRequest("", 1, "prose"), single)]
    point = serving.summarise(serving.Load(None, 2), 4.0, answered, Counter(["lost"]))
    assert (point.request_throughput, point.input_throughput, point.output_throughput) == (0.5, 10, 1.75)
    assert (point.concurrency, point.user_speed, point.errors) == (1.25, 5, {"lost": 1})
    assert (point.accept_length, point.accept_length_by_category) == (2.5, {"code": 2.5})
    ms = point.milliseconds
    assert (ms["ttft"].median, ms["ttft"].p90, ms["tpot"].p99) == pytest.approx((2000, 2800, 200))
    assert (ms["itl"].median, ms["itl"].mean, ms["itl"].max) == pytest.approx((100, 200, 600))


def test_arrivals_have_the_rate_asked_for():
    assert list(serving.arrival_times(random.Random(0), 3, None)) == [0, 0, 0]
    assert list(serving.arrival_times(random.Random(0), 4000, 8))[-1] == pytest.approx(500, rel=0.05)


@pytest.mark.parametrize("largest", [0.03, 1, 52.2, 8700])
def test_an_axis_covers_its_points(largest):
    assert ticks(largest)[0] == 0 < largest < ticks(largest)[-1] < 2 * largest


@pytest.mark.parametrize("backend", ["openai", "sglang", "sglang-oai-chat"])
def test_a_sweep_counts_as_the_server_does(server, tmp_path, capsys, backend):
    flags = f"{RANDOM} --backend {backend} --num-prompts 6 --max-concurrency 1,2 4 --request-rate 500 --flush-cache"
    status, points = bench(server, tmp_path, flags)
    assert (status, [point["load"]["max_concurrency"] for point in points]) == (0, [1, 2, 4])
    assert [point["total_output_tokens"] for point in points] == [72] * 3
    assert backend.endswith("chat") or points[0]["total_input_tokens"] == 120
    assert points[-1]["accept_length"] == pytest.approx(server.state()["avg_spec_accept_length"])
    assert len(re.findall(r"P99 (TTFT|TPOT|ITL) \(ms\): +\d", capsys.readouterr().out)) == 9
    assert (tmp_path / "out.html").read_text().count("<circle") == 3


@pytest.mark.parametrize("backend", ["", "--backend sglang"])
def test_agents_hit_the_cache_with_all_of_their_history(server, tmp_path, capsys, backend):
    status, (point,) = bench(server, tmp_path, f"{AGENTS} {backend} --num-prompts 2 --max-concurrency 1 --flush-cache")
    first, second, third = point["turns"]
    assert (status, point["completed"], first["completed"]) == (0, 6, 2)
    assert 0 < first["cache_hit_rate"] < 0.5  # Only the second conversation finds the system prompt.
    page_tokens = server.http.get("/server_info").json()["page_size"]
    for before, turn in ((first, second), (second, third)):
        cached_tokens = turn["cache_hit_rate"] * turn["mean_input_tokens"]
        assert before["mean_input_tokens"] - page_tokens - 2 <= cached_tokens < turn["mean_input_tokens"]
        assert turn["ttft_ms"]["median"] > 0
    assert re.search(r"^ +3 +2 +\d+ +\d+\.\d% +[\d.]+ +[\d.]+$", capsys.readouterr().out, re.MULTILINE)
    assert "By turn: 1 at once" in (tmp_path / "out.html").read_text()


def test_agents_take_turns_on_any_server_and_end_at_a_failure(mock, capsys):
    replies = iter([sse(TOKEN, *ENDING)] * 3 + [Raw(b"too long", 400), sse(TOKEN, *ENDING)])
    mock.answer = lambda prompt: next(replies)
    status, (point,) = bench(mock, ".", f"{AGENTS} --num-prompts 2 --max-concurrency 1 --warmup-requests 0")
    assert (status, [turn["completed"] for turn in point["turns"]]) == (1, [2, 1, 1])
    histories = [body["messages"] for body in mock.bodies]
    assert [len(history) for history in histories] == [2, 2, 4, 4, 6]
    assert histories[4][:4] == histories[2]
    assert histories[2][:3] == [*histories[0], {"role": "assistant", "content": "a"}]
    assert histories[0][0] == histories[1][0]
    assert histories[0][1] != histories[1][1]
    assert set(mock.bodies[0]) <= OPENAI_KEYS | {"stream_options", "ignore_eos"}
    assert point["cache_hit_rate"] is None
    assert "No hit rate" in capsys.readouterr().err


def test_the_hit_rate_comes_from_openais_usage(mock):
    def reply(details):
        usage = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": details}
        return sse(TOKEN, ENDING[0], {"choices": [], "usage": usage})

    replies = iter([reply(None), reply({"cached_tokens": 60}), reply({"cached_tokens": 90})])
    mock.answer = lambda prompt: next(replies)
    _, (point,) = bench(mock, ".", f"{AGENTS} --num-prompts 1 --warmup-requests 0")
    assert [turn["cache_hit_rate"] for turn in point["turns"]] == [0, 0.6, 0.9]
    assert point["cache_hit_rate"] == 0.5


def test_accept_length_by_category(server, tmp_path):
    rows = {"code": "Write a class User with fields price, size.", "<b>prose": "Tell a story about the fox."}
    (tmp_path / "rows.json").write_text(json.dumps([{"category": name, "prompt": text} for name, text in rows.items()]))
    flags = f"--dataset-path {tmp_path}/rows.json --backend openai-chat --disable-ignore-eos --num-prompts 2"
    lengths = bench(server, tmp_path, flags)[1][0]["accept_length_by_category"]
    assert lengths["code"] > lengths["<b>prose"] > 1
    assert "<b>" not in (tmp_path / "out.html").read_text()


def test_sharegpt_rows(tmp_path):
    turns = [[], ["alone"], ["long " * 30, "reply"], ["hello", "r" * 40, "more"]]
    (path := tmp_path / "a.json").write_text(json.dumps([{"conversations": [{"value": v} for v in t]} for t in turns]))
    assert workloads.file_items(path, None, 100) == [workloads.BenchRequest("hello", 10)]


def test_exactly_the_concurrency_is_in_flight(mock):
    together, seats = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def answer(prompt):
        assert seats.acquire(blocking=False)
        together.wait()
        seats.release()
        return sse(TOKEN, TOKEN, *ENDING)

    mock.answer = answer
    status, (point,) = bench(mock, ".", f"{RANDOM} --max-concurrency 3 --num-prompts 9 --warmup-requests 0")
    assert (status, point["completed"], point["total_output_tokens"]) == (0, 9, 18)
    assert len(set(map(tuple, mock.prompts))) == 9


def test_failures_are_counted_apart_and_not_retried(mock, capsys):
    broken = [Raw(b"busy", 503), sse(TOKEN), sse(TOKEN, {"error": {"message": "fell over"}}), sse(TOKEN, ENDING[0])]
    replies = iter([*broken, sse(TOKEN, TOKEN, *ENDING)])
    mock.answer = lambda prompt: next(replies)
    status, (point,) = bench(mock, ".", f"{RANDOM} --max-concurrency 1 --num-prompts 5 --warmup-requests 0")
    assert (status, point["completed"], point["total_output_tokens"]) == (1, 1, 2)
    for error, cause in zip(point["errors"], ("busy", "ended before", "fell over", "no token count"), strict=True):
        assert cause in error
    assert "FAILED" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--stream", "--batch-size", "2"]])
def test_send_one(server, capsys, flags):
    assert main(["bench", "send-one", "--base-url", server.url, "--prompt", CODE, *flags]) == 0
    out, whole = capsys.readouterr().out, server.generate(CODE, {"max_new_tokens": 512})
    assert out.startswith(whole["text"])
    heads, values = (re.split(r" *\| *", line)[1:-1] for line in out.splitlines() if line.startswith("|"))
    assert heads == ["Latency (s)", "Tokens", "Acc Length", "Speed (token/s)"]
    assert values[1:3] == [
        str(whole["meta_info"]["completion_tokens"]),
        f"{whole['meta_info']['spec_accept_length']:.3f}",
    ]


def test_send_one_to_a_plain_server_prints_no_escape_codes(mock, capsys):
    mock.answer = lambda prompt: "one \x1b[2Jtwo"
    assert main(["bench", "send-one", "--base-url", mock.url]) == 0
    assert re.match(r"one \\x1b\[2Jtwo\n.*\| +2 +\| +1.000 +\|", capsys.readouterr().out, re.DOTALL)
