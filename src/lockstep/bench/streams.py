"""The clients of `served`: for each `Order` on standard input, it prints the seconds that a step takes."""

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


class Order(Struct):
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


async def _step_seconds(order: Order) -> float:
    """The median over the streams. They all stay open until each has had its timed steps."""
    started: set[str] = set()
    seconds: dict[str, float] = {}

    async def stream(server: Connection, request: Request) -> None:
        sampling = request.sampling
        params = {"temperature": sampling.temperature, "sampling_seed": sampling.seed, "ignore_eos": True}
        body = {"input_ids": request.input_ids, "stream": True}
        body["sampling_params"] = params | {"logit_bias": sampling.logit_bias, "max_new_tokens": order.max_new_tokens}
        marks: list[tuple[int, float]] = []  # When all streams had begun, and when this one had settled.
        async with aclosing(server.events("/generate", _Event, body)) as events:
            async for event in events:
                steps, now = event.meta_info.spec_verify_ct or event.meta_info.completion_tokens - 1, time.monotonic()
                started.add(request.id)
                if len(started) < len(order.requests):
                    continue
                if not marks or (len(marks) == 1 and steps >= marks[0][0] + order.num_settling_steps):
                    marks.append((steps, now))
                elif len(marks) == 2 and steps >= marks[1][0] + order.num_steps:
                    seconds.setdefault(request.id, (now - marks[1][1]) / (steps - marks[1][0]))
                if len(seconds) == len(order.requests):
                    return
        raise ServerError("a stream ended before all were timed")

    async with connect(Address(url=order.url, ready_timeout_seconds=_READY_SECONDS)) as server:
        await asyncio.gather(*(stream(server, request) for request in order.requests))
    return statistics.median(seconds.values())


if __name__ == "__main__":
    for line in sys.stdin:
        print(asyncio.run(_step_seconds(msgspec.json.decode(line, type=Order))), flush=True)
