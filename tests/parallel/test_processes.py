"""Ranks as real processes on one machine: how they start, fail and end."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import lockstep
from lockstep.cli import main
from tests.engine.driving import golden
from tests.parallel.servers import (
    assert_fails,
    assert_float32_answers,
    descendants,
    listening,
    ranks_of,
    ready,
    wait_gone,
)
from tests.server.process import CODE, NEXTN, SMALL, V3, Server, wait_for
from tests.server.test_lifecycle import endless_stream

slow = pytest.mark.slow


def test_ranks_answer_on_loopback_and_drain_before_they_end():
    with Server(V3, *SMALL, *NEXTN, "--tp", "2") as server:
        processes, ranks = descendants(ready(server).process), ranks_of(server.process)
        assert set(listening([psutil.Process(server.process.pid), *processes])) == {"127.0.0.1"}
        assert_float32_answers(server, "deepseek-v3")

        events = endless_stream(server, max_new_tokens=200)
        ranks[1].suspend()
        for process in (server.process, *ranks.values()):  # As a service manager does.
            process.send_signal(signal.SIGTERM)
        server.wait_for_log("draining 1")
        assert server.http.get("/health").status_code == 503
        ranks[1].resume()
        *_, last = events
        assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 200}
        assert server.process.wait(60) == 0
        wait_gone(processes)
        assert "ERROR" not in server.log


@pytest.mark.parametrize(
    ("tp_size", "rank", "fault", "cause"),
    [
        (2, 1, "kill", "rank 1 was killed by signal 9"),
        pytest.param(2, 1, "suspend", "--watchdog-timeout", marks=slow),
        pytest.param(4, 2, "kill", "rank 2 was killed by signal 9", marks=slow),
        pytest.param(2, 0, "kill", "killed by signal 9", marks=slow),
        pytest.param(2, 0, "suspend", "--watchdog-timeout", marks=slow),
    ],
)
def test_a_dead_or_stuck_rank_fails_its_requests_and_the_server(tp_size, rank, fault, cause):
    watchdog = ("--watchdog-timeout", "5") if fault == "suspend" else ()
    with Server(V3, *SMALL, "--tp", str(tp_size), *watchdog) as server:
        events, processes = endless_stream(ready(server)), descendants(server.process)
        getattr(ranks_of(server.process)[rank], fault)()
        assert_fails(server, events, cause)
        wait_gone(processes)


@slow
@pytest.mark.parametrize(
    ("serving", "fault", "cause"), [(1, "kill", "rank 1 was killed by signal 9"), (0, "suspend", "--watchdog-timeout")]
)
def test_a_dead_or_stuck_dp_rank_fails_the_server_even_if_it_had_no_request(serving, fault, cause):
    with Server(V3, *SMALL, "--tp", "2", "--attn-dp-size", "2", "--watchdog-timeout", "10") as server:
        ready(server).http.headers["X-Data-Parallel-Rank"] = str(serving)
        events, processes = endless_stream(server), descendants(server.process)
        getattr(ranks_of(server.process)[1], fault)()
        assert_fails(server, events, cause)
        wait_gone(processes)


@slow
def test_a_rank_that_dies_while_idle_is_noticed():
    with Server(V3, *SMALL, "--tp", "2") as server:
        processes = descendants(ready(server).process)
        ranks_of(server.process)[1].kill()
        assert server.process.wait(60) == 1
        assert "rank 1 was killed" in server.log.splitlines()[-1]
        wait_gone(processes)


@slow
def test_a_health_check_reaches_a_rank_that_is_stuck_while_idle():
    with Server(V3, *SMALL, "--tp", "2", "--watchdog-timeout", "5") as server:
        assert ready(server).http.get("/health").status_code == 200
        assert server.http.post("/flush_cache").status_code == 200
        ranks_of(server.process)[1].suspend()
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(60) == 1
        assert "--watchdog-timeout" in server.log.splitlines()[-1]


@slow
def test_even_a_stuck_rank_ends_with_a_killed_front_end():
    with Server(V3, *SMALL, "--tp", "2") as server:
        events, processes = endless_stream(ready(server)), descendants(server.process)
        ranks_of(server.process)[1].suspend()
        server.process.kill()
        wait_gone(processes)
        events.close()


@slow
@pytest.mark.parametrize(("victim", "status"), [("rank", 1), ("server", 0)])
def test_a_start_that_is_cut_short_leaves_no_process(victim, status):
    with Server(V3, *SMALL, "--tp", "2") as server:
        wait_for(lambda: 1 in ranks_of(server.process))
        processes = descendants(server.process)
        if victim == "rank":
            ranks_of(server.process)[1].kill()
        else:
            server.process.terminate()
        assert server.process.wait(60) == status
        wait_gone(processes)
        assert "Traceback" not in server.log


@slow
def test_a_start_up_error_on_every_rank_is_one_line(tmp_path):
    broken = shutil.copytree(V3, tmp_path / "model", ignore=shutil.ignore_patterns("model-00002*"))
    with Server(str(broken), *SMALL, "--tp", "4") as server:
        wait_for(lambda: len(ranks_of(server.process)) == 4)
        processes = descendants(server.process)
        assert server.process.wait(300) == 1
        wait_gone(processes)
        (line,) = (line for line in server.log.splitlines() if " INFO " not in line)
        assert "model-00002" in line


@slow
def test_the_python_api_starts_and_ends_its_ranks():
    case, before = golden("deepseek-v3")[0], set(descendants(psutil.Process()))
    with lockstep.Engine(V3, tp_size=2, device="cpu", dtype="float32", max_total_tokens=4096) as engine:
        processes = set(descendants(psutil.Process())) - before
        params = lockstep.SamplingParams(temperature=0, max_new_tokens=len(case["output_ids"]))
        assert engine.generate(case["input_ids"], params).token_ids == case["output_ids"]
        assert "-tp2ep1cp1-" in engine.fingerprint
    assert len(processes) >= 2
    wait_gone(processes)


@slow
def test_generate_gives_the_same_text_on_two_ranks():
    command = [sys.executable, "-m", "lockstep", "generate", "--model-path", V3, *SMALL, CODE]
    alone, shared = (subprocess.check_output([*command, "--tp", size], text=True) for size in "12")
    assert "class User" in alone
    assert shared == alone


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ("--dp-size 2", "behind sglang-router. See docs/deployment.md"),
        ("--pp-size 2", "--pp-size 2: pipeline parallelism"),
        ("--attn-dp-size 2 --enable-dp-attention --dp-size 8", "--dp-size 8 and --attn-dp-size 2 disagree"),
    ],
)
def test_other_kinds_of_parallelism_are_refused(flags, refusal, capsys):
    assert main(["serve", V3, "--tp", "8", *flags.split()]) == 2
    assert refusal in capsys.readouterr().err
