"""A machine other than the first: it joins node 0, starts its ranks, and ends when any of them does."""

import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from lockstep.cluster.channel import LOST_RANK_0, Channel, ProcessState, Welcome
from lockstep.cluster.joining import join
from lockstep.cluster.process import Assignment, describe_exit, end_all, spawn_follower
from lockstep.cluster.watchdog import TICK_SECONDS
from lockstep.protocol import wire
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings
from lockstep.system.progress import ProcessSampler

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3  # For the ranks to end by themselves once node 0 has gone.

logger = logging.getLogger(__name__)


class _StopSignals:
    """The first SIGINT or SIGTERM gives node 0 time to drain, and a second gives it none."""

    def __init__(self, drain_seconds: float) -> None:
        self._drain_seconds = drain_seconds
        self._deadline = math.inf
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        is_first = self._deadline == math.inf
        self._deadline = time.monotonic() + (self._drain_seconds if is_first else 0)

    def check_while_joining(self) -> None:
        if self._deadline != math.inf:
            raise EngineError("stopped by a signal before node 0 answered")

    def check_while_serving(self) -> None:
        if time.monotonic() > self._deadline:
            raise EngineError("stopped by a signal while node 0 was still serving")


class _Rank:
    """A child process. The node shares its connection to rank 0, to speak for it when it cannot."""

    def __init__(self, settings: Settings, rank: int, channel: Channel, welcome: Welcome) -> None:
        self.rank = rank
        self.channel = channel
        assignment = Assignment(
            settings=settings,
            rank=rank,
            host=channel.socket.getsockname()[0],
            store_address=(channel.socket.getpeername()[0], welcome.store_port),
        )
        self.process = spawn_follower(assignment, channel.socket)
        self._sampler = ProcessSampler(self.process.pid)
        self._reported = ProcessState(has_progressed=False, is_stopped=False)

    def report_state(self) -> None:
        state = ProcessState.of(self._sampler)
        if state.has_progressed or state != self._reported:
            self._reported = state
            with suppress(OSError):
                self.channel.send(state)

    def check_exit(self) -> None:
        if status := self.process.poll():
            with suppress(OSError):
                self.channel.send(wire.Failed.of(EngineError(f"its process {describe_exit(status)}")))
            raise EngineError(f"rank {self.rank} {describe_exit(status)}")


def run_node(settings: Settings, drain_seconds: float) -> None:
    """Returns once node 0 has shut down in order. A signal gives it `drain_seconds` to do so."""
    signals = _StopSignals(drain_seconds)
    first = settings.node_rank * settings.ranks_per_node
    numbers = range(first, first + settings.ranks_per_node)
    logger.info("ranks %d to %d are joining %s", first, numbers[-1], settings.dist_init_addr)
    with ExitStack() as stack:
        ranks = []
        for number in numbers:
            channel, welcome = join(settings, number, signals.check_while_joining)
            stack.enter_context(channel.socket)
            ranks.append(_Rank(settings, number, channel, welcome))
            stack.callback(end_all, [ranks[-1].process])
        _supervise(ranks, signals.check_while_serving)
    for rank in ranks:
        if rank.process.returncode:  # It had to be killed: a collective whose peer is gone may never return.
            raise EngineError(f"rank {rank.rank}: {LOST_RANK_0}")


def _supervise(ranks: list[_Rank], check_signals: Callable[[], None]) -> None:
    """Returns when every rank has ended in order, or soon after node 0 has hung up."""
    next_report = 0.0
    deadline = math.inf
    while time.monotonic() < deadline:
        for rank in ranks:
            rank.check_exit()
        if all(rank.process.returncode == 0 for rank in ranks):
            return
        check_signals()
        if time.monotonic() > next_report:
            next_report = time.monotonic() + TICK_SECONDS
            for rank in ranks:
                rank.report_state()
        if any(rank.channel.hangs_up(within_seconds=0) for rank in ranks):
            deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
        time.sleep(_POLL_SECONDS)
