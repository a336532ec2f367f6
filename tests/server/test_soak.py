"""Bursts of mixed requests against a small pool. The long run: `python -m tests.server.test_soak 22000 1400`."""

import asyncio
import json
import random
import re
import resource
import sys
from collections import Counter

import psutil

from tests.server.process import CHINESE, CODE, NEXTN, SMALL, STORY, SUM, V3, Server

NUM_KINDS = 48
TIGHT = ("--max-total-tokens", "384", "--page-size", "16", "--max-running-requests", "32")
# Choices that start together and outgrow the pool: there is preemption however slowly the other requests arrive.
CROWD = {"text": STORY, "sampling_params": {"n": 6, "max_new_tokens": 150, "ignore_eos": True, "sampling_seed": 0}}


def make_request(number):
    rng = random.Random(number)
    params = {"max_new_tokens": rng.randint(0, 48), "temperature": rng.choice([0, 1]), "sampling_seed": number}
    params |= rng.choice([{}, {"stop": ["self", "the c"]}, {"frequency_penalty": 1}, {"regex": "[a-z ]+"}])
    text = "Question: Ada has 3 keys.\n" * rng.randint(0, 6) + rng.choice([CODE, STORY, CHINESE, SUM])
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


async def send_one(port, rng, expected):
    number, mode = rng.randrange(NUM_KINDS), rng.choices(["whole", "stream", "hang up", "bad"], [5, 3, 1, 1])[0]
    body = make_request(number) | {"stream": mode != "whole"}
    status, payload = await post(port, body | {"input_ids": [1]} if mode == "bad" else body, mode == "hang up")
    if mode != "hang up":
        assert status == (b"400" if mode == "bad" else b"200"), payload
    if mode in ("whole", "stream"):
        last = re.findall(rb"^data: (.*)", payload, re.MULTILINE)[-2] if mode == "stream" else payload
        assert outcome(json.loads(last)) == expected[number]
    return mode


def soak(plain, num_requests, burst):
    """Returns the memory of the front end and of the worker, in MiB, after each burst."""
    expected = [outcome(plain.post("/generate", **make_request(number))) for number in range(NUM_KINDS)]
    rng, modes, memory = random.Random(0), Counter(), []

    async def send_burst(port, size):
        crowd = asyncio.create_task(post(port, CROWD, hang_up=False))
        sent = await asyncio.gather(*(send_one(port, rng, expected) for _ in range(size)))
        assert (await crowd)[0] == b"200"
        return sent

    with Server(V3, *SMALL, *NEXTN, *TIGHT) as server:
        processes = psutil.Process(server.ready().process.pid), *server.workers
        while left := num_requests - modes.total():
            modes.update(asyncio.run(send_burst(server.http.base_url.port, min(left, burst))))
            server.wait_idle()
            memory.append([process.memory_info().rss >> 20 for process in processes])
        state = server.state()
        assert len(modes) == 4
        assert state["num_preemptions"] > 0
        assert state["avg_spec_accept_length"] > 1
        assert server.http.post("/flush_cache").status_code == 200
        assert server.state()["used_tokens"] == server.state()["evictable_tokens"] == 0
        assert "Traceback" not in server.log
    return memory


def test_no_reply_differs_from_its_plain_run_and_every_page_returns(plain):
    assert len(soak(plain, 300, 150)) == 2


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with Server(V3, *SMALL, "--disable-radix-cache") as reference:
        print("MiB after each burst:", soak(reference.ready(), *map(int, sys.argv[1:])))
