"""Rank 0's hold on the other ranks: start them, send them each plan, and notice when one is lost."""

import queue
import selectors
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lockstep.cluster.channel import Channel, FromLeader, ProcessState, Started, Stop, Welcome
from lockstep.cluster.joining import Reception
from lockstep.cluster.process import Assignment, Process, describe_exit, end_all, socket_pair, spawn_follower
from lockstep.cluster.watchdog import StartWatchdog
from lockstep.parallel.transport import serve_store
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError, LockstepError, SettingsError
from lockstep.protocol.settings import Settings
from lockstep.protocol.step_plan import StepDrafts, StepOutcomes
from lockstep.protocol.transfers import Transferred
from lockstep.startup.rendezvous import Rendezvous
from lockstep.system import sockets
from lockstep.tiers.ranks import AllRanks

_CLOSE_SECONDS = 1


class Leader:
    """`on_loss` is called from another thread, since the main one may then be stuck in a collective."""

    def __init__(self, settings: Settings, on_loss: Callable[[LockstepError], None], watchdog: StartWatchdog) -> None:
        self._on_loss = on_loss
        self._watchdog = watchdog
        self._channels: dict[int, Channel] = {}
        self._processes: dict[int, Process] = {}  # Of this machine's ranks.
        self._replies: queue.SimpleQueue[wire.Reply] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._is_closed = False
        self._transfers: Sequence[AllRanks] = ()  # By DP rank, like the next two.
        self._drafts: list[queue.SimpleQueue[StepDrafts]] = [queue.SimpleQueue() for _ in range(settings.attn_dp_size)]
        self._outcomes: list[queue.SimpleQueue[StepOutcomes]] = [queue.SimpleQueue() for _ in self._drafts]
        self._ranks_per_dp_rank = settings.ranks_per_dp_rank

        host, port = settings.first_node
        try:
            listener = sockets.listening(host, port, socket.SOMAXCONN)
        except OSError as error:
            raise SettingsError(f"cannot listen on --dist-init-addr {settings.dist_init_addr}: {error}") from error
        with listener:
            store, store_port = serve_store(host)
            self._channels = Reception(settings, listener, Welcome(store_port)).gather()
        for rank, channel in self._channels.items():
            host = channel.socket.getsockname()[0]  # --dist-init-addr may be a name, or stand for every interface.
            watchdog.watch(rank)
        for rank in range(1, settings.ranks_per_node):
            self._start_rank(Assignment(settings=settings, rank=rank, host=host, store_address=(host, store_port)))
        self.rendezvous = Rendezvous(0, store, host, watchdog.collectives)
        threading.Thread(target=self._listen, name="ranks", daemon=True).start()

    def send(self, message: FromLeader) -> None:
        data = wire.pack(message)
        with self._sending:
            for channel in self._channels.values():
                channel.socket.sendall(data)

    def send_to(self, dp_rank: int, message: FromLeader) -> None:
        channels = self._channels_of(dp_rank)
        data = wire.pack(message) if channels else b""
        with self._sending:
            for channel in channels:
                channel.socket.sendall(data)

    def wait_for_drafts(self, dp_rank: int) -> StepDrafts:
        return self._drafts[dp_rank].get()

    def wait_for_outcomes(self, dp_rank: int) -> StepOutcomes:
        """Of the oldest step that another DP rank has not been heard on."""
        return self._outcomes[dp_rank].get()

    def call(self, call: wire.Call) -> bool:
        """Whether the operation succeeded on every other rank. It waits for them all."""
        self.send(call)
        replies = self.wait_for_replies()
        assert all(reply.id == call.id for reply in replies)
        return all(reply.ok for reply in replies)

    def wait_for_replies(self) -> list[wire.Reply]:
        """Every other rank's, to the call that was last sent."""
        return [self._replies.get() for _ in self._channels]

    def carry_transfers(self, by_dp_rank: Sequence[AllRanks]) -> None:
        """Pass the cache's transfers to the other ranks, and their answers back."""
        self._transfers = by_dp_rank
        for dp_rank, ranks in enumerate(by_dp_rank):
            ranks.connect(len(self._channels_of(dp_rank)), partial(self.send_to, dp_rank))

    def finish_start(self) -> None:
        """Wait until every rank has started, which without the decoding check nothing else shows."""
        self.send(Started())
        self.call(wire.Call(0, wire.Ping()))

    def close(self) -> None:
        """Tell other machines' ranks that all is well, and end this machine's."""
        self._is_closed = True
        if self._sending.acquire(timeout=_CLOSE_SECONDS):
            for channel in self._channels.values():
                with suppress(OSError):
                    channel.socket.send(wire.pack(Stop()), socket.MSG_DONTWAIT)
            self._sending.release()
        end_all(self._processes.values())

    def _channels_of(self, dp_rank: int) -> list[Channel]:
        return [channel for rank, channel in self._channels.items() if rank // self._ranks_per_dp_rank == dp_rank]

    def _start_rank(self, assignment: Assignment) -> None:
        ours, theirs = socket_pair()
        with theirs:
            process = spawn_follower(assignment, theirs)
        self._channels[assignment.rank] = Channel(ours)
        self._processes[assignment.rank] = process
        self._watchdog.watch(assignment.rank, process.pid)

    def _listen(self) -> None:
        rank, failure = self._read_until_loss()
        if self._is_closed:
            return
        self._is_closed = True
        end_all(self._processes.values())
        for channel in self._channels.values():
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
        if failure:
            self._on_loss(wire.Failed(failure.kind, f"rank {rank}: {failure.message}").error())
        elif rank in self._processes:
            self._on_loss(EngineError(f"rank {rank} {describe_exit(self._processes[rank].wait())}"))
        else:
            self._on_loss(EngineError(f"rank {rank} was lost"))

    def _read_until_loss(self) -> tuple[int, wire.Failed | None]:
        """The first rank to end, and its error if it sent one."""
        with selectors.DefaultSelector() as selector:
            for rank, channel in self._channels.items():
                selector.register(channel.socket, selectors.EVENT_READ, rank)
            while True:
                for key, _ in selector.select():
                    rank = key.data
                    try:
                        messages = self._channels[rank].receive_available()
                    except ConnectionError:
                        return rank, None
                    dp_rank = rank // self._ranks_per_dp_rank
                    for message in messages:
                        match message:
                            case wire.Failed():
                                return rank, message
                            case wire.Reply():
                                self._replies.put(message)
                            case Transferred() if self._transfers:
                                self._transfers[dp_rank].deliver(message)
                            case StepDrafts():
                                self._drafts[dp_rank].put(message)
                            case StepOutcomes():
                                self._outcomes[dp_rank].put(message)
                            case wire.Heartbeat() | ProcessState():
                                self._watchdog.note(rank, message)
