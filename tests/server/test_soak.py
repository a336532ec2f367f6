"""Bursts of mixed requests against a small pool. The long run: `python -m tests.server.test_soak 22000 1400`."""

import asyncio
import json
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import psutil
import pytest

from tests.server.process import CHINESE, CODE, NEXTN, SMALL, STORY, SUM, V3, V4, Server

NUM_KINDS = 48
MODES = {"whole": 5, "stream": 3, "hang up": 1, "bad": 1}
TIGHT = {
    V3: ("--max-total-tokens", "384", "--page-size", "16", "--max-running-requests", "32"),
    V4: ("--max-total-tokens", "1024", "--chunked-prefill-size", "256", "--max-running-requests", "8"),
}
MAX_PREAMBLE_LINES = {V3: 6, V4: 40}  # Enough for a few pages.
DISK_BYTES = 20 * 10**6
# Choices that start together and outgrow the pool: there is preemption however slowly the other requests arrive.
CROWD = {"text": STORY, "sampling_params": {"n": 6, "max_new_tokens": 150, "ignore_eos": True, "sampling_seed": 0}}
V4_CROWD = {"text": STORY, "sampling_params": CROWD["sampling_params"] | {"n": 3, "max_new_tokens": 400}}


def make_request(model, number):
    rng = random.Random(number)
    params = {"max_new_tokens": rng.randint(0, 48), "temperature": rng.choice([0, 1]), "sampling_seed": number}
    params |= rng.choice([{}, {"stop": ["self", "the c"]}, {"frequency_penalty": 1}, {"regex": "[a-z ]+"}])
    preamble = "Question: Ada has 3 keys.\n" * rng.randint(0, MAX_PREAMBLE_LINES[model])
    text = preamble + rng.choice([CODE, STORY, CHINESE, SUM])
    return {"text": text, "sampling_params": params, "return_logprob": True}


def outcome(reply):
    return reply["text"], reply["meta_info"]["output_token_logprobs"], reply["meta_info"]["finish_reason"]


async def post(port, body, hang_up):
    """HTTP/1.0 by hand: client libraries spend longer on a thousand connections than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = json.dumps(body).encode()
    writer.write(b"POST /generate HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content))
    response = await (reader.read(1) if hang_up else reader.read())
    writer.close()
    head, _, payload = response.partition(b"\r\n\r\n")
    return head[9:12], payload


class Soak:
    """Compares every reply with that of `plain`, a server with no drafter and no cache."""

    def __init__(self, model, plain):
        self.model = model
        self.expected = [outcome(plain.post("/generate", **make_request(model, kind))) for kind in range(NUM_KINDS)]
        self.rng = random.Random(0)
        self.modes = Counter()
        self.cached_tokens = Counter()  # By tier.
        self.salts = [""]
        self.last_before_kill = deque(maxlen=32)  # Each with its kind.

    def start_server(self, *flags):
        return Server(self.model, *SMALL, *NEXTN, *TIGHT[self.model], *flags)

    async def send_one(self, port):
        rng = self.rng
        kind = rng.randrange(NUM_KINDS)
        (mode,) = rng.choices(list(MODES), MODES.values())
        body = make_request(self.model, kind)
        body |= {"stream": mode != "whole", "priority": rng.choice([0, 0, 1, 5]), "cache_salt": rng.choice(self.salts)}
        status, payload = await post(port, body | {"input_ids": [1]} if mode == "bad" else body, mode == "hang up")
        if mode != "hang up":
            assert status == (b"400" if mode == "bad" else b"200"), payload
        if mode in ("whole", "stream"):
            reply = json.loads(re.findall(rb"^data: (.*)", payload, re.MULTILINE)[-2] if mode == "stream" else payload)
            assert outcome(reply) == self.expected[kind]
            self.cached_tokens.update(reply["meta_info"]["cached_tokens_details"])
        self.modes[mode] += 1

    async def send_burst(self, server, size):
        """The crowd starts first. Behind the burst its choices would take turns, and never outgrow the pool."""
        port = server.http.base_url.port
        crowd = asyncio.create_task(post(port, V4_CROWD if self.model == V4 else CROWD, hang_up=False))
        while not crowd.done() and not server.state()["used_tokens"]:
            await asyncio.sleep(0.005)
        await asyncio.gather(*(self.send_one(port) for _ in range(size)))
        assert (await crowd)[0] == b"200"

    def run(self, server, num_requests, burst):
        """Returns the memory of the front end and of the worker, in MiB, after each burst."""
        processes = psutil.Process(server.ready().process.pid), *server.workers
        memory = []
        for num_sent in range(0, num_requests, burst):
            asyncio.run(self.send_burst(server, min(num_requests - num_sent, burst)))
            server.wait_idle()
            memory.append([process.memory_info().rss >> 20 for process in processes])
        state = server.state()
        assert set(self.modes) == set(MODES)
        assert state["num_preemptions"] > 0
        assert state["avg_spec_accept_length"] > 1
        assert server.http.post("/flush_cache").status_code == 200
        assert server.state()["used_tokens"] == server.state()["evictable_tokens"] == 0
        assert "Traceback" not in server.log
        return memory

    async def kill_while_writing(self, server, folder):
        """Under new salts every page is new. The worker dies once some are on the disk and one is half written."""
        (worker,) = server.workers
        known = set(folder.rglob("*.page"))

        def watch():
            while len(set(folder.rglob("*.page")) - known) < 20:
                time.sleep(0.01)
            while True:
                worker.suspend()
                if any(folder.rglob("*.part")):
                    worker.kill()
                    return
                worker.resume()
                time.sleep(0.001)

        async def keep_writing():
            while True:
                kind = self.rng.randrange(NUM_KINDS)
                body = make_request(self.model, kind) | {"cache_salt": str(self.rng.random())}
                self.last_before_kill.append((kind, body))
                await post(server.http.base_url.port, body | {"sampling_params": {"max_new_tokens": 1}}, hang_up=False)

        writing = asyncio.create_task(keep_writing())
        await asyncio.to_thread(watch)
        writing.cancel()
        await asyncio.gather(writing, return_exceptions=True)

    def repeat_last_before_kill(self, server):
        replies = [server.post("/generate", **body) for _, body in self.last_before_kill]
        assert list(map(outcome, replies)) == [self.expected[kind] for kind, _ in self.last_before_kill]
        assert any(reply["meta_info"]["cached_tokens_details"]["storage"] for reply in replies)


def soak_with_tiers(model, plain, num_requests, burst):
    """Three servers in turn on one folder, of which the first two are killed."""
    soak = Soak(model, plain)
    soak.salts += ["a", "b", "c"]
    memory = []
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--enable-hierarchical-cache", "--hicache-ratio", "2", "--hicache-storage-backend", "file"]
        flags += ["--hicache-storage-path", folder, "--hicache-storage-size", str(DISK_BYTES / 1e9)]
        for is_killed in (True, True, False):
            with soak.start_server(*flags) as server:
                if soak.last_before_kill:
                    soak.repeat_last_before_kill(server.ready())
                memory += soak.run(server, num_requests // 3, burst)
                assert not any(Path(folder).rglob("*.part"))
                assert "damaged" not in server.log
                if is_killed:
                    asyncio.run(soak.kill_while_writing(server, Path(folder)))
                    assert server.process.wait(60) == 1
                assert sum(path.stat().st_size for path in Path(folder).rglob("*.page")) <= DISK_BYTES
    assert all(soak.cached_tokens[tier] for tier in ("device", "host", "storage"))
    return memory


def test_no_reply_differs_from_its_plain_run_and_every_page_returns(plain):
    soak = Soak(V3, plain)
    with soak.start_server() as server:
        assert len(soak.run(server, 300, 150)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", [V3, V4], ids=["v3", "v4"])
def test_no_reply_differs_with_tiers_and_servers_that_are_killed_while_they_write(model):
    with Server(model, *SMALL, "--disable-radix-cache") as plain:
        assert len(soak_with_tiers(model, plain.ready(), 450, 150)) == 3


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with Server(V3, *SMALL, "--disable-radix-cache") as reference:
        print("MiB after each burst:", soak_with_tiers(V3, reference.ready(), *map(int, sys.argv[1:])))
