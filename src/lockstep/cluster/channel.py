"""The connection between rank 0 and another rank. It carries data only, and ends when either is gone."""

import select
import socket
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from lockstep.protocol.step_plan import StepPlan
from lockstep.protocol.wire import Failed, pack

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}  # A machine that vanishes sends no goodbye.


class Hello(Struct, frozen=True, tag=True):
    rank: int
    settings: dict[str, Any]


class Welcome(Struct, frozen=True, tag=True):
    store_port: int


class GrammarMasks(Struct, frozen=True, tag=True):
    """Follows a plan in which some run is masked."""

    words: bytes


class Stop(Struct, frozen=True, tag=True):
    pass


Message = Hello | Welcome | StepPlan | GrammarMasks | Stop | Failed

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Message) -> None:
        self.socket.sendall(pack(message))

    def receive(self, max_bytes: int = 1 << 31) -> Message | None:
        """The next message, or None if the other end has gone or is not a rank."""
        with suppress(OSError, msgspec.DecodeError):
            size = int.from_bytes(self._read(4))
            if size <= max_bytes:
                return _decoder.decode(self._read(size))
        return None

    def hangs_up(self, within_seconds: float | None) -> bool:
        """Wait for the other end to go, without reading."""
        poller = select.poll()
        poller.register(self.socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(None if within_seconds is None else 1000 * within_seconds))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self.socket.recv(size - len(data))):
                raise ConnectionResetError
            data += part
        return data
