"""Two replicas behind the real `sglang-router`."""

import importlib.util
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.server.process import NEXTN, SMALL, STORY, V3, Server, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("sglang_router"), reason="needs `pip install sglang-router`"),
]
NUM_SEEDS = 16


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextmanager
def router(*replicas):
    """A client of the router, once that has found every replica."""
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "power_of_two", "--api-key", "key"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *(replica.url for replica in replicas)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    headers = {"Authorization": "Bearer key"}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120, trust_env=False)
    with client as http, subprocess.Popen(command) as process:

        def has_every_replica():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"]) == len(replicas)

        try:
            wait_for(has_every_replica)
            yield http
        finally:
            process.kill()


def sample(http, seed):
    params = {"sampling_seed": seed, "temperature": 1, "max_new_tokens": 200, "ignore_eos": True}
    response = http.post("/generate", json={"text": STORY, "sampling_params": params, "return_logprob": True})
    assert response.status_code == 200, response.text
    return response.json()["meta_info"]["output_token_logprobs"]


@pytest.mark.parametrize(("ending", "layout"), [("kill", "--tp 2 --attn-dp-size 2"), ("terminate", "--tp 1")])
def test_losing_a_replica_under_load_fails_no_request_and_changes_no_reply(ending, layout):
    flags = (V3, *SMALL, "--api-key", "key")
    with Server(*flags, key="key") as survivor, Server(*flags, *NEXTN, *layout.split(), key="key") as victim:
        seeds = list(range(NUM_SEEDS))
        with router(survivor.ready(), victim.ready()) as http, ThreadPoolExecutor(NUM_SEEDS) as clients:
            expected = list(clients.map(lambda seed: sample(survivor.http, seed), seeds))
            assert expected[0] != expected[1]
            (worker,) = victim.workers
            worker.suspend()  # So that it still has requests when it ends.
            replies = clients.map(lambda seed: sample(http, seed), seeds * 4)
            wait_for(lambda: any(load["num_reqs"] for load in victim.http.get("/get_load").json()))
            getattr(victim.process, ending)()
            with suppress(psutil.NoSuchProcess):
                worker.resume()
            assert list(replies) == expected * 4
            victim.process.wait(120)
            assert list(clients.map(lambda seed: sample(http, seed), seeds)) == expected
