"""Keep-alives, below HTTP."""

import asyncio
import itertools

from lockstep.frontend.turns import Turns
from lockstep.protocol.errors import RequestError
from lockstep.server.routes.openai.protocol import OPENAI
from lockstep.server.stream import EventStream, StreamWriter


class PingProtocol(type(OPENAI)):
    keep_alive = b"ping"

    def frame(self, event):
        return super().frame(event) if event else b""


def written(make_events, keep_alive_seconds, keep_alive=None):
    """`make_events` gets the list of what has been written so far."""
    bodies = []

    async def send(message):
        if "body" in message:
            bodies.append(message["body"])

    async def write():
        stream = EventStream(make_events(bodies), keep_alive)
        await StreamWriter(PingProtocol(), send, keep_alive_seconds, Turns()).write_all(stream)
        await asyncio.sleep(0.02)  # Nothing may follow the end.

    asyncio.run(asyncio.wait_for(write(), 60))
    return bodies


def test_a_silent_stream_gets_keep_alives_before_between_and_while_holding_back_events():
    async def events(bodies):
        while bodies.count(b"ping") < 2:
            await asyncio.sleep(0)
        yield "first"
        while bodies[-1] != b"ping":
            yield None  # It has no frame, so it is no sign of life.
            await asyncio.sleep(0)
        raise RequestError("late")

    *before, end = written(events, 0.001)
    assert before[:2] == [b"ping", b"ping"]
    assert before[-1] == b"ping"
    assert [body for body in before if body != b"ping"] == [b'data: "first"\n\n']
    assert b"late" in end
    assert end.endswith(b"data: [DONE]\n\n")


def test_a_stream_may_number_its_own_keep_alives():
    numbers = itertools.count(1)

    async def events(bodies):
        while len(bodies) < 2:
            await asyncio.sleep(0)
        yield next(numbers)

    *frames, _ = written(events, 0.001, lambda: next(numbers))
    assert len(frames) >= 3
    assert frames == [b"data: %d\n\n" % number for number in range(1, len(frames) + 1)]


def test_keep_alives_can_be_turned_off():
    async def events(bodies):
        await asyncio.sleep(0.02)
        yield "only"

    assert written(events, 0) == [b'data: "only"\n\n', b"data: [DONE]\n\n"]
