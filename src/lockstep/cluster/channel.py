"""The connection between rank 0 and another rank, and the messages that only they exchange."""

import select
import socket
import threading
from collections import deque
from typing import Self

from msgspec import Struct

from lockstep.protocol import wire
from lockstep.protocol.step_plan import StepDrafts, StepMasks, StepOutcomes, StepPlan
from lockstep.protocol.transfers import Transfer, Transferred
from lockstep.system.progress import ProcessSampler

_READ_BYTES = 1 << 16

LOST_RANK_0 = "the connection to rank 0 was lost; see node 0's log"


class Welcome(Struct, frozen=True, tag=True):
    """Node 0 has accepted a rank of another node."""

    store_port: int


class ProcessState(Struct, frozen=True, tag=True):
    """A rank as its parent process sees it."""

    has_progressed: bool
    is_stopped: bool

    @classmethod
    def of(cls, process: ProcessSampler) -> Self:
        return cls(process.has_progressed(), process.is_stopped())


class Started(Struct, frozen=True, tag=True):
    """Start-up is over, and with it the heartbeats."""


class Stop(Struct, frozen=True, tag=True):
    """The server is shutting down in order."""


FromLeader = Welcome | Started | StepPlan | StepMasks | Transfer | wire.Call | Stop
ToLeader = wire.Heartbeat | ProcessState | Transferred | StepDrafts | StepOutcomes | wire.Reply
Message = FromLeader | ToLeader | wire.Failed


class Channel:
    """Blocking. Its methods raise `ConnectionError` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unpacker = wire.Unpacker[Message](Message)
        self._unread: deque[Message] = deque()
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """From any thread."""
        with self._sending:
            self.socket.sendall(wire.pack(message))

    def receive(self) -> Message:
        while not self._unread:
            self._unread.extend(self.receive_available())
        return self._unread.popleft()

    def receive_available(self) -> list[Message]:
        """The messages that one read completes, for a caller that has seen the socket become readable."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except OSError as error:  # A machine that vanishes shows as a timeout or as an unreachable host.
            raise ConnectionResetError(str(error)) from error
        if not data:
            raise ConnectionResetError("the other end hung up")
        return list(self._unpacker.feed(data))

    def hangs_up(self, within_seconds: float) -> bool:
        """Wait for the other end to go, without reading."""
        poller = select.poll()
        poller.register(self.socket, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(1000 * within_seconds))
