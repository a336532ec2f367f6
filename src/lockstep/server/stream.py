"""Writing a streamed reply: its events, its end, and signs of life while there is nothing to say."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from starlette.types import Send

from lockstep.frontend.turns import Turns
from lockstep.server.errors import presentable
from lockstep.server.long_json import in_turns
from lockstep.server.protocol import ApiProtocol

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


@dataclass(frozen=True)
class EventStream:
    """Events for a protocol to frame. `keep_alive` makes an event to send in place of the protocol's fixed frame."""

    events: AsyncIterator[object]
    keep_alive: Callable[[], object] | None = None


class StreamWriter:
    """Sends a keep-alive whenever it has sent nothing for `keep_alive_seconds`, unless that is 0."""

    def __init__(self, protocol: ApiProtocol, send: Send, keep_alive_seconds: float, turns: Turns) -> None:
        self._protocol = protocol
        self._send = send
        self._turns = turns
        self._writing = asyncio.Lock()
        self._keep_alive_seconds = keep_alive_seconds
        self._last_write_at = time.monotonic()

    async def write_all(self, stream: EventStream) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        keeping_alive = asyncio.create_task(self._keep_alive(stream))
        ending = self._protocol.end_of_stream
        try:
            async for event in stream.events:
                if frame := self._protocol.frame(event):
                    await self._write(frame)
        except Exception as error:
            ending = self._protocol.frame_error(presentable(error)) + ending
        finally:
            keeping_alive.cancel()
        await self._write(ending, is_last=True)

    async def _keep_alive(self, stream: EventStream) -> None:
        """A keep-alive never lands inside an event, since one frame is written at a time."""
        while self._keep_alive_seconds:
            seconds_left = self._last_write_at + self._keep_alive_seconds - time.monotonic()
            if seconds_left > 0:
                await asyncio.sleep(seconds_left)
            elif stream.keep_alive:
                await self._write(self._protocol.frame(stream.keep_alive()))
            else:
                await self._write(self._protocol.keep_alive)

    async def _write(self, frame: bytes | Iterator[bytes], *, is_last: bool = False) -> None:
        async with self._writing:
            if isinstance(frame, bytes):
                await self._send_bytes(frame, is_last=is_last)
                return
            async for chunk in in_turns(frame, self._turns):
                await self._send_bytes(chunk, is_last=False)

    async def _send_bytes(self, data: bytes, *, is_last: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
        self._last_write_at = time.monotonic()
