"""The clients of `http_driver`: for each `ClientJob` on standard input, it prints the seconds that a step takes."""

import asyncio
import statistics
import sys
import time
from contextlib import aclosing

import msgspec
from msgspec import Struct

from lockstep.client.connection import Address, Connection, connect
from lockstep.client.errors import ServerError
from lockstep.protocol.messages import Request

_READY_SECONDS = 60


class ClientJob(Struct):
    url: str
    requests: list[Request]
    max_new_tokens: int
    num_settling_steps: int  # Between the last stream's first token and the timed steps.
    num_steps: int


class _Progress(Struct):
    completion_tokens: int
    spec_verify_ct: int = 0


class _Event(Struct):
    meta_info: _Progress


async def _step_seconds(job: ClientJob) -> float:
    """The median over the streams. They all stay open until each has had its timed steps."""
    started: set[str] = set()
    seconds: dict[str, float] = {}

    async def stream(server: Connection, request: Request) -> None:
        sampling = request.sampling
        params = {"temperature": sampling.temperature, "sampling_seed": sampling.seed, "ignore_eos": True}
        body = {"input_ids": request.input_ids, "stream": True}
        body["sampling_params"] = params | {"logit_bias": sampling.logit_bias, "max_new_tokens": job.max_new_tokens}
        settled_step = None  # The step from which this stream is timed.
        first_timed: tuple[int, float] | None = None  # The first step that was seen from there on, and its time.
        async with aclosing(server.events("/generate", _Event, body)) as events:
            async for event in events:
                step = event.meta_info.spec_verify_ct or event.meta_info.completion_tokens - 1
                now = time.monotonic()
                started.add(request.id)
                if len(started) < len(job.requests):
                    continue
                if settled_step is None:
                    settled_step = step + job.num_settling_steps
                elif first_timed is None:
                    if step >= settled_step:
                        first_timed = (step, now)
                else:
                    first_step, began = first_timed
                    if step - first_step >= job.num_steps:
                        seconds.setdefault(request.id, (now - began) / (step - first_step))
                if len(seconds) == len(job.requests):
                    return
        raise ServerError("a stream ended before all were timed")

    async with connect(Address(url=job.url, ready_timeout_seconds=_READY_SECONDS)) as server:
        await asyncio.gather(*(stream(server, request) for request in job.requests))
    return statistics.median(seconds.values())


if __name__ == "__main__":
    for line in sys.stdin:
        print(asyncio.run(_step_seconds(msgspec.json.decode(line, type=ClientJob))), flush=True)
