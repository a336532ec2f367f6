"""Rank 0, the front end's child, which runs the step loop: `python -m lockstep.engine.worker SOCKET_FD 0`."""

import gc
import logging
import os
import selectors
import socket
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, NoReturn

from lockstep.cluster.watchdog import StartWatchdog
from lockstep.protocol import wire
from lockstep.protocol.errors import LockstepError
from lockstep.system.logs import start_logging
from lockstep.system.processes import frozen_heap, ignore_stop_signals

if TYPE_CHECKING:
    from lockstep.cluster.leader import Leader
    from lockstep.engine.core import Core

_READ_BYTES = 1 << 18

logger = logging.getLogger("lockstep.engine.worker")


class Link:
    """The worker's end of the socket. Sending never blocks: what the front end has not read yet waits here."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unpacker = wire.Unpacker[wire.Command](wire.Command)
        self._unsent = bytearray()
        self._sending = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)

    def send(self, report: wire.Report) -> None:
        with self._sending:
            self._unsent += wire.pack(report)
        self._write()

    def send_last(self, report: wire.Report) -> None:
        """From any thread. Nothing is sent after it."""
        self._sending.acquire()
        self._socket.setblocking(True)
        self._socket.sendall(self._unsent + wire.pack(report))

    def receive(self, *, block: bool, seconds: float | None = None) -> list[wire.Command]:
        """Every command that has arrived. Raises `ConnectionError` once the front end has hung up.

        With `block` it waits for one, though with `seconds` only about that long.
        """
        commands = self._read()
        while block and not commands:
            events = selectors.EVENT_READ
            if self._unsent:
                events |= selectors.EVENT_WRITE
            self._selector.modify(self._socket, events)
            self._selector.select(seconds)
            self._write()
            commands = self._read()
            block = seconds is None
        return commands

    def _read(self) -> list[wire.Command]:
        commands: list[wire.Command] = []
        try:
            while data := self._socket.recv(_READ_BYTES):
                commands += self._unpacker.feed(data)
        except BlockingIOError:
            return commands
        raise ConnectionResetError("the front end hung up")

    def _write(self) -> None:
        with self._sending, suppress(BlockingIOError):
            while self._unsent:
                num_sent = self._socket.send(self._unsent)
                del self._unsent[:num_sent]


class Worker:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._leader: Leader | None = None

    def run(self) -> NoReturn:
        threading.Thread(target=self._exit_with_parent, daemon=True).start()
        try:
            self._serve(self._start())
        except Exception as error:
            if self._leader and not isinstance(error, LockstepError):
                time.sleep(wire.CAUSE_SECONDS)
            if isinstance(error, BrokenPipeError | ConnectionResetError):
                self._exit(in_order=False)
            if not isinstance(error, LockstepError):
                logger.exception("the engine failed")
            self._fail(error)

    def _start(self) -> "Core":
        gc.disable()  # Collections take a tenth of the time of importing torch, and find almost nothing.
        from lockstep.cluster.leader import Leader
        from lockstep.engine.core import Core  # Imports torch, which must never reach the front end's process.
        from lockstep.self_check.decoding import check_decoding
        from lockstep.startup.device import prepare_rank_process

        gc.freeze()
        gc.enable()
        (start,) = self._link.receive(block=True)
        assert isinstance(start, wire.Start)
        start_logging(start.log_level)
        settings = start.settings
        self._watchdog = StartWatchdog(settings, start.watchdog_seconds)
        with self._watched("start-up"):
            prepare_rank_process(settings)
            if settings.world_size > 1:
                self._leader = Leader(settings, self._fail, self._watchdog)
            core = Core(settings, self._leader)
            check_decoding(core)
            if self._leader:
                self._leader.finish_start()
        return core

    def _watched(self, activity: str = "a weight update") -> AbstractContextManager[None]:
        """What runs within this may take any time, as long as some rank makes progress."""
        return self._watchdog.running(on_hang=self._fail, on_tick=self._reassure_front_end, activity=activity)

    def _reassure_front_end(self) -> None:
        """The front end needs to know only that the watchdog here still runs."""
        self._link.send(wire.Heartbeat(has_progressed=True))

    def _serve(self, core: "Core") -> NoReturn:
        from lockstep.engine.control import Control

        link = self._link
        control = Control(core, link.send, self._leader, self._watched)
        with frozen_heap(), core.rank.models.target.layout.naming_silent_ranks():
            link.send(wire.Ready(core.info, core.stats()))
            while True:
                idle_seconds = control.idle_seconds
                for command in link.receive(block=idle_seconds != 0, seconds=idle_seconds):
                    control.handle(command)
                control.advance()

    def _exit_with_parent(self) -> None:
        """Standard input is a pipe that only the parent holds. This ends a load or a hung step too."""
        goodbye = os.read(0, 1)
        self._exit(in_order=bool(goodbye))

    def _exit(self, *, in_order: bool) -> NoReturn:
        """Other nodes end with an error unless this one was shut down in order."""
        if self._leader and in_order:
            self._leader.close()
        os._exit(0)

    def _fail(self, error: Exception) -> NoReturn:
        with suppress(OSError):
            self._link.send_last(wire.Failed.of(error))
        os._exit(1)


def main() -> NoReturn:
    ignore_stop_signals()
    Worker(Link(socket.socket(fileno=int(sys.argv[1])))).run()


if __name__ == "__main__":
    main()
