"""Rank 0's hold on the other ranks: gather them, send them each plan, and notice when one is lost."""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import msgspec

from lockstep import __version__
from lockstep.cluster.channel import Channel, Hello, Message, Stop, Welcome
from lockstep.cluster.spawn import describe_exit, end_all, spawn
from lockstep.parallel.transport import serve_store
from lockstep.protocol.errors import EngineError, LockstepError, SettingsError
from lockstep.protocol.settings import Settings, flag
from lockstep.protocol.wire import Failed, pack
from lockstep.startup.rendezvous import Rendezvous
from lockstep.system import sockets

_HELLO_BYTES = 1 << 20
_HELLO_SECONDS = 5
_PER_NODE = (
    *("model_path", "tokenizer_path", "speculative_draft_model_path"),  # The checkpoints are compared once loaded.
    *("node_rank", "dist_init_addr", "dist_timeout", "base_gpu_id", "cpu_threads", "mem_fraction_static"),
)

logger = logging.getLogger(__name__)


def common_settings(settings: Settings) -> dict[str, Any]:
    """What every node must have been started with."""
    fields = msgspec.to_builtins(settings) | {"version": __version__}
    return {name: value for name, value in fields.items() if name not in _PER_NODE}


def _refuse(channel: Channel, reason: str) -> NoReturn:
    """Both machines' logs give the reason."""
    error = SettingsError(reason)
    with suppress(OSError):
        channel.send(Failed.of(error))
    raise error


class Leader:
    """`on_loss` is called from another thread, since the main one may then be stuck in a collective."""

    def __init__(self, settings: Settings, on_loss: Callable[[LockstepError], None]) -> None:
        host, port = settings.first_node
        try:
            listener = sockets.listening(host, port)
        except OSError as error:
            raise SettingsError(f"cannot listen on --dist-init-addr {settings.dist_init_addr}: {error}") from error
        self._channels: dict[int, Channel] = {}
        self._sending = threading.Lock()
        self._closed = False
        with listener:
            address = host, listener.getsockname()[1]
            self._processes = {rank: spawn(settings, rank, address) for rank in range(1, settings.ranks_per_node)}
            try:
                self._gather(listener, settings)
            except BaseException:
                end_all(self._processes.values())
                raise
        store, store_port = serve_store(host)
        self.rendezvous = Rendezvous(0, store, self._channels[1].socket.getsockname()[0] if self._channels else host)
        self.send(Welcome(store_port))
        threading.Thread(target=self._watch, args=(on_loss,), name="ranks", daemon=True).start()

    def send(self, message: Message) -> None:
        data = pack(message)
        with self._sending:
            for channel in self._channels.values():
                channel.socket.sendall(data)

    def close(self) -> None:
        """Tell other machines' ranks that all is well, and end this one's."""
        self._closed = True
        if self._sending.acquire(timeout=1):
            for channel in self._channels.values():
                with suppress(OSError):
                    channel.socket.send(pack(Stop()), socket.MSG_DONTWAIT)
            self._sending.release()
        end_all(self._processes.values())

    def _gather(self, listener: socket.socket, settings: Settings) -> None:
        listener.settimeout(0.1)
        deadline, ours = time.monotonic() + settings.dist_timeout, common_settings(settings)
        while absent := [rank for rank in range(1, settings.tp_size) if rank not in self._channels]:
            for rank, process in self._processes.items():
                if (status := process.poll()) is not None:
                    raise EngineError(f"rank {rank} {describe_exit(status)}")
            if time.monotonic() > deadline:
                raise EngineError(f"ranks {absent} did not join within --dist-timeout {settings.dist_timeout} s")
            try:
                connection, peer = listener.accept()
            except TimeoutError:
                continue
            connection.settimeout(_HELLO_SECONDS)
            channel = Channel(connection)
            hello = channel.receive(_HELLO_BYTES)
            if not isinstance(hello, Hello):
                logger.warning("dropped a connection from %s, which is not a rank", peer[0])
                connection.close()
                continue
            if differing := [flag(name) for name, value in ours.items() if hello.settings.get(name) != value]:
                _refuse(channel, f"the node at {peer[0]} differs from node 0 in {', '.join(differing)}")
            if hello.rank not in absent:
                _refuse(channel, f"rank {hello.rank} joined twice: give each machine its own --node-rank")
            connection.settimeout(None)
            self._channels[hello.rank] = channel

    def _watch(self, on_loss: Callable[[LockstepError], None]) -> None:
        """A rank sends nothing but its last words."""
        with selectors.DefaultSelector() as selector:
            for rank, channel in self._channels.items():
                selector.register(channel.socket, selectors.EVENT_READ, rank)
            rank = selector.select()[0][0].data
        words = self._channels[rank].receive()
        if self._closed:
            return
        self._closed = True
        end_all(self._processes.values())
        for channel in self._channels.values():
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
        if isinstance(words, Failed):
            on_loss(Failed(words.kind, f"rank {rank}: {words.message}").error())
        else:
            process = self._processes.get(rank)
            on_loss(EngineError(f"rank {rank} {describe_exit(process.wait()) if process else 'was lost'}"))
