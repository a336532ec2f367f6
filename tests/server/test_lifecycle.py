import json
import shutil
import signal
import time

import psutil
import pytest

from tests.server.process import CODE, ENDLESS, SMALL, STORY, V3, Server, wait_for
from tests.server.raw_http import read_reply, request_large_reply


def endless_stream(server, **params):
    events = server.events("/generate", text=STORY, sampling_params=ENDLESS | params)
    next(events)
    return events


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_is_unavailable_then_full_then_drains():
    flags = ("--model-path", V3, *SMALL, "--max-running-requests", "1", "--max-queued-requests", "1")
    with Server(*flags, module=["lockstep.launch_server"]) as server:
        wait_for(lambda: server.workers)
        (worker,) = server.workers
        worker.suspend()
        assert [server.http.get(path).status_code for path in ("/health", "/v1/models")] == [503, 503]
        assert server.http.get("/liveness").status_code == 200
        worker.resume()
        server.ready()

        slow_reader = request_large_reply(server.url)
        events = endless_stream(server, n=2, max_new_tokens=300)
        worker.suspend()
        full = server.http.post("/generate", json={"text": CODE})
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")

        for process in (server.process, worker):  # As a service manager does.
            process.send_signal(signal.SIGTERM)
        server.wait_for_log("draining 2")
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/generate", json={"text": CODE}).status_code == 503
        worker.resume()
        finished = [reason for event in events if (reason := event["meta_info"]["finish_reason"])]
        assert finished == [{"type": "length", "length": 300}] * 2

        time.sleep(0.5)  # The engine is idle, but one client has yet to read its reply.
        assert server.http.get("/liveness").status_code == 200
        assert json.loads(read_reply(slow_reader))["text"].endswith("sentence｜>")
        assert server.process.wait(60) == 0
        assert is_gone(worker)
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("fault", "cause"), [("kill", "killed by signal 9"), ("suspend", "--watchdog-timeout")])
def test_a_dead_or_stuck_engine_fails_its_requests_and_the_server(fault, cause):
    with Server(V3, *SMALL, "--watchdog-timeout", "2") as server:
        events = endless_stream(server.ready())
        getattr(server.workers[0], fault)()
        *_, last = events
        assert (cause in last["error"]["message"], last["error"]["code"]) == (True, 500)
        assert server.http.get("/health").status_code == 503
        assert server.process.wait(60) == 1
        assert cause in server.log.splitlines()[-1]


def test_a_pause_of_every_process_is_no_fault_and_the_drain_has_an_end():
    with Server(V3, *SMALL, "--watchdog-timeout", "3", "--drain-timeout", "0.1") as server:
        events = endless_stream(server.ready())
        (worker,) = server.workers
        worker.suspend()
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(4)
        server.process.send_signal(signal.SIGCONT)
        assert server.http.get("/health").status_code == 200  # The front end has woken first.
        worker.resume()
        assert server.generate(CODE, {"max_new_tokens": 2})["meta_info"]["completion_tokens"] == 2
        events.close()

        with request_large_reply(server.url):  # It is never read.
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert "cutting off 1 replies" in server.log
        assert "Traceback" not in server.log


def test_the_worker_ends_with_a_killed_front_end_that_never_loaded_torch():
    with Server(V3, *SMALL) as server:
        events = endless_stream(server.ready())
        if psutil.LINUX:
            assert not any("libtorch" in mapped.path for mapped in psutil.Process(server.process.pid).memory_maps())
        (worker,) = server.workers
        server.process.kill()
        wait_for(lambda: is_gone(worker))
        events.close()


def test_a_start_up_error_is_one_line(tmp_path):
    broken = shutil.copytree(V3, tmp_path / "model", ignore=shutil.ignore_patterns("model-00002*"))
    with Server(str(broken), *SMALL) as server:
        assert server.process.wait(120) == 1
        assert "model-00002" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
