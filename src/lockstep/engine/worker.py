"""The child process that runs the step loop: `python -m lockstep.engine.worker SOCKET_FD`."""

import gc
import logging
import os
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from lockstep.protocol import wire
from lockstep.protocol.errors import LockstepError, RequestError
from lockstep.protocol.messages import Finish, Update
from lockstep.system.logs import start_logging
from lockstep.system.processes import frozen_heap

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

    def receive(self, *, block: bool) -> list[wire.Command]:
        """Every command that has arrived. Raises `ConnectionError` once the front end has hung up."""
        commands = self._read()
        while block and not commands:
            self._selector.modify(self._socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0))
            self._selector.select()
            self._write()
            commands = self._read()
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
                del self._unsent[: self._socket.send(self._unsent)]


def obey(command: wire.Command, core: "Core", link: Link) -> None:
    match command:
        case wire.Submit(request):
            try:
                core.submit(request)
            except RequestError as error:
                link.send(wire.Stepped([Update(id=request.id, finish=Finish("error", str(error)))], core.stats()))
        case wire.Abort(id):
            core.abort(id)
        case wire.FlushCache():
            link.send(wire.Answer(core.flush_cache(), core.stats()))
        case wire.Ping():
            link.send(wire.Answer(True, core.stats()))


def step(core: "Core", link: Link) -> list[Update]:
    began_at, updates = time.monotonic(), core.step()
    link.send(wire.Stepped(updates, core.stats(), time.monotonic() - began_at))
    return updates


class Worker:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._leader: Leader | None = None

    def run(self) -> NoReturn:
        threading.Thread(target=self._exit_with_parent, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            if self._leader and not isinstance(error, LockstepError):
                time.sleep(wire.CAUSE_SECONDS)
            if isinstance(error, BrokenPipeError | ConnectionResetError):
                self._exit(in_order=False)
            if not isinstance(error, LockstepError):
                logger.exception("the engine failed")
            self._fail(error)

    def _serve(self) -> NoReturn:
        gc.disable()  # Collections take a tenth of the time of importing torch, and find almost nothing.
        from lockstep.cluster.leader import Leader
        from lockstep.engine.core import Core  # Imports torch, which must never reach the front end's process.
        from lockstep.self_check.decoding import check_decoding
        from lockstep.startup.device import check_gpu_count, limit_torch_threads, resolve_device

        gc.freeze()
        gc.enable()
        link = self._link
        (start,) = link.receive(block=True)
        assert isinstance(start, wire.Start)
        start_logging(start.log_level)
        limit_torch_threads(start.settings)
        if start.settings.tp_size > 1:
            check_gpu_count(resolve_device(start.settings))
            self._leader = Leader(start.settings, self._fail)
        core = Core(start.settings, self._leader)
        check_decoding(core)
        with frozen_heap():
            link.send(wire.Ready(core.info, core.stats()))
            while True:
                for command in link.receive(block=not core.busy):
                    obey(command, core, link)
                if core.busy:
                    step(core, link)

    def _exit_with_parent(self) -> None:
        """Standard input is a pipe that only the parent holds. This ends a load or a hung step too."""
        self._exit(in_order=bool(os.read(0, 1)))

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
    # A terminal or a service manager signals the whole group, and the front end needs the worker in order to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Worker(Link(socket.socket(fileno=int(sys.argv[1])))).run()


if __name__ == "__main__":
    main()
