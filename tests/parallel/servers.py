"""What the tests of real rank processes share."""

import psutil
import pytest

from tests.engine.driving import golden
from tests.server.process import wait_for
from tests.server.test_lifecycle import is_gone

START_SECONDS = 600  # Eight imports of PyTorch may share two cores.


def ready(server):
    server.wait_for_log("ready to roll", START_SECONDS)
    return server


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def ranks_of(process):
    """The rank processes under `process`, by rank."""
    ranks = {}
    for child in descendants(process):
        command = child.cmdline()
        if "lockstep.engine.worker" in command:
            ranks[0] = child
        elif "lockstep.cluster.follower" in command:
            ranks[int(command[-1])] = child
    return ranks


def wait_gone(processes):
    wait_for(lambda: all(map(is_gone, processes)), 60)


def listening(processes):
    """The addresses of the sockets that anyone could send to."""
    sockets = [socket for process in processes for socket in process.net_connections("inet")]
    return [socket.laddr.ip for socket in sockets if not socket.raddr]


def ask(server, cases):
    return server.post(
        "/generate",
        input_ids=[case["input_ids"] for case in cases],
        sampling_params=[
            {"temperature": 0, "max_new_tokens": len(case["output_ids"]), "ignore_eos": True} for case in cases
        ],
        return_logprob=True,
    )


def logprobs(reply):
    return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]


def assert_float32_answers(server, toy):
    cases = golden(toy)[4:8]
    for case, reply in zip(cases, ask(server, cases), strict=True):
        assert reply["output_ids"] == case["output_ids"]
        assert logprobs(reply) == pytest.approx(case["logprobs"], abs=1e-3)


def assert_fails(server, events, cause):
    """The open stream, the health check, the exit status and the log all tell of the fault."""
    *_, last = events
    assert cause in last["error"]["message"], last
    assert server.http.get("/health").status_code == 503
    assert server.process.wait(60) == 1
    assert cause in server.log.splitlines()[-1]
    assert "Traceback" not in server.log
