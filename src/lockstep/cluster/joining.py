"""How other nodes join node 0 at `--dist-init-addr`, with one connection for each of their ranks."""

import logging
import select
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from lockstep import __version__
from lockstep.cluster.channel import Channel, Welcome
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, SettingsError
from lockstep.protocol.settings import Settings, flag
from lockstep.system import sockets
from lockstep.system.clock import RunningClock

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 5
_MAX_HELLO_BYTES = 1 << 18
_MAX_CALLERS = 256  # Beyond that the oldest is dropped. A real node speaks at once, and calls again if it is dropped.
# A node that fits the layout but differs in a flag is most likely the operator's mistake, which should end the start.
# But it may be left over from an earlier launch, so the right node has this long to take its place.
MISMATCH_GRACE_SECONDS = 30

_PATHS = ("model_path", "tokenizer_path", "speculative_draft_model_path")  # The checkpoints are compared once loaded.
_PER_NODE = (
    *_PATHS,
    "node_rank",
    "dist_init_addr",
    "dist_timeout",
    "base_gpu_id",
    "cpu_threads",
    "mem_fraction_static",
    "hicache_storage_path",
    "hicache_storage_size",
)

logger = logging.getLogger(__name__)


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Answered by `Welcome` or `Failed`."""

    rank: int
    settings: dict[str, str]  # What every node must have been started with, each value in JSON.

    @classmethod
    def of(cls, rank: int, settings: Settings) -> "Hello":
        fields = msgspec.to_builtins(settings) | {"version": __version__}
        common = {name: value for name, value in fields.items() if name not in _PER_NODE}
        return cls(rank, {name: msgspec.json.encode(value, order="sorted").decode() for name, value in common.items()})


def join(settings: Settings, rank: int, check_signals: Callable[[], None]) -> tuple[Channel, Welcome]:
    """Call node 0 until it answers, since it may start later than this node. `check_signals` raises to give up."""
    clock = RunningClock(_CONNECT_SECONDS + _POLL_SECONDS)

    def check_time() -> None:
        check_signals()
        if clock.read() > settings.dist_timeout:
            raise TimeoutError("it does not answer")

    while True:
        try:
            return _call(settings, rank, check_time)
        except OSError as error:
            if clock.read() > settings.dist_timeout:
                raise EngineError(
                    f"rank {rank} cannot reach rank 0 at --dist-init-addr {settings.dist_init_addr} within "
                    f"--dist-timeout {settings.dist_timeout} s: {error}"
                ) from error
        check_signals()
        time.sleep(_POLL_SECONDS)


def _call(settings: Settings, rank: int, check_time: Callable[[], None]) -> tuple[Channel, Welcome]:
    connection = socket.create_connection(settings.first_node, timeout=_CONNECT_SECONDS)
    try:
        sockets.keep_alive(connection)
        connection.sendall(wire.pack(Hello.of(rank, settings)))
        while not select.select([connection], [], [], _POLL_SECONDS)[0]:
            check_time()
        channel = Channel(connection)
        answer = channel.receive()
        if isinstance(answer, wire.Failed):
            raise EngineError(answer.message)
        if not isinstance(answer, Welcome):
            raise wire.FrameError("what listens there is not Lockstep's node 0")
    except BaseException:
        connection.close()
        raise
    connection.settimeout(None)
    return channel, answer


@dataclass(frozen=True)
class _Caller:
    """A connection that has not said who it is."""

    host: str
    unpacker: wire.Unpacker[Hello]


@dataclass(frozen=True)
class _Mismatch:
    reason: str
    deadline: float


class Reception:
    """Node 0's side. It never waits for one connection, so port scans and health probes delay nothing."""

    def __init__(self, settings: Settings, listener: socket.socket, welcome: Welcome) -> None:
        self._settings = settings
        self._listener = listener
        self._welcome = welcome
        self._expected = range(settings.ranks_per_node, settings.world_size)
        self._selector = selectors.DefaultSelector()
        self._callers: dict[socket.socket, _Caller] = {}  # The oldest first.
        self._joined: dict[int, Channel] = {}
        self._mismatches: dict[int, _Mismatch] = {}
        self._warnings: set[str] = set()
        self._clock = RunningClock(2 * _POLL_SECONDS)

    def gather(self) -> dict[int, Channel]:
        """The channels to all ranks of the other nodes."""
        deadline = self._clock.read() + self._settings.dist_timeout
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        try:
            while len(self._joined) < len(self._expected):
                self._check_time(deadline)
                ready = {key.fileobj for key, _ in self._selector.select(_POLL_SECONDS)}
                for connection in [connection for connection in self._callers if connection in ready]:
                    self._read(connection)
                if self._listener in ready:
                    self._accept()
        except BaseException:
            for channel in self._joined.values():
                channel.socket.close()
            raise
        finally:
            for connection in self._callers:
                connection.close()
            self._selector.close()
        return self._joined

    def _check_time(self, deadline: float) -> None:
        for mismatch in self._mismatches.values():
            if self._clock.read() > min(mismatch.deadline, deadline):
                raise SettingsError(mismatch.reason)
        if self._clock.read() > deadline:
            absent = ", ".join(f"rank {rank}" for rank in self._expected if rank not in self._joined)
            raise EngineError(f"{absent} did not join within --dist-timeout {self._settings.dist_timeout} s")

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return  # The caller has already gone.
        if len(self._callers) == _MAX_CALLERS:
            oldest = next(iter(self._callers))
            self._forget(oldest)
            oldest.close()
        connection.setblocking(False)
        self._callers[connection] = _Caller(address[0], wire.Unpacker(Hello, _MAX_HELLO_BYTES))
        self._selector.register(connection, selectors.EVENT_READ)

    def _read(self, connection: socket.socket) -> None:
        caller = self._callers[connection]
        try:
            data = connection.recv(_MAX_HELLO_BYTES)
            if not data:
                raise ConnectionResetError
            hello = next(caller.unpacker.feed(data), None)
        except OSError:
            self._warn(f"dropped a connection from {caller.host}, which is not a rank")
            self._forget(connection)
            connection.close()
            return
        if hello:
            self._forget(connection)
            self._answer(Channel(connection), caller.host, hello)

    def _answer(self, channel: Channel, host: str, hello: Hello) -> None:
        if reason := self._refusal(host, hello):
            self._warn(f"refused a connection: {reason}")
            with channel.socket, suppress(OSError):
                channel.send(wire.Failed.of(SettingsError(reason)))
            return
        try:
            channel.socket.setblocking(True)
            sockets.keep_alive(channel.socket)
            channel.send(self._welcome)
        except OSError:
            channel.socket.close()
            return
        if hello.rank in self._joined:  # Its node has been restarted.
            self._joined[hello.rank].socket.close()
        self._joined[hello.rank] = channel
        self._mismatches.pop(hello.rank, None)

    def _refusal(self, host: str, hello: Hello) -> str | None:
        ours = Hello.of(0, self._settings).settings
        differing = [name for name, value in ours.items() if hello.settings.get(name) != value]
        holder = self._joined.get(hello.rank)
        is_taken = holder is not None and not holder.hangs_up(within_seconds=0)
        if differing:
            reason = f"the node at {host} differs from node 0 in {', '.join(map(flag, differing))}"
            fits_layout = hello.rank in self._expected and not {"tp_size", "nnodes"}.intersection(differing)
            if fits_layout and not is_taken:
                deadline = self._clock.read() + MISMATCH_GRACE_SECONDS
                self._mismatches.setdefault(hello.rank, _Mismatch(reason, deadline))
            return reason
        if hello.rank not in self._expected:
            return f"the node at {host} claims rank {hello.rank}, which no other node has"
        if is_taken:
            return f"rank {hello.rank} joined twice: give each machine its own --node-rank"
        return None

    def _forget(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._callers[connection]

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)
