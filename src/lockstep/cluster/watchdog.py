"""Ending a start or a weight update that hangs, with an error that names the rank. A slow one may take any time."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockstep.cluster.channel import ProcessState
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings
from lockstep.protocol.wire import Heartbeat
from lockstep.system.progress import CollectiveTally, ProcessSampler, ThreadSampler

TICK_SECONDS = 1.0
MIN_DEADLINE_SECONDS = 20  # A --watchdog-timeout that suits a step can be too short for one call into a driver.
_SHORT_DEADLINE_SHARE = 0.2
_SILENT_SECONDS = 10

_REMEDY = (
    "If a collective hangs, the usual remedy on PCIe cards is NCCL_P2P_DISABLE=1. Between machines, check the "
    "firewall and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO says more."
)


@dataclass
class _Rank:
    process: ProcessSampler | None  # Another node samples its own ranks.
    heartbeat: Heartbeat
    silent_seconds: float = 0
    stopped_seconds: float = 0
    is_stopped: bool = False


class StartWatchdog:
    """Fails a start in which no rank progresses, or in which one is stopped. Any thread may report to it.

    Time is counted in ticks, so that it stands still while the watchdog's own process does.
    """

    def __init__(self, settings: Settings, watchdog_seconds: float) -> None:
        self._has_peers = settings.world_size > 1
        asked_seconds = min(watchdog_seconds, settings.dist_timeout) if self._has_peers else watchdog_seconds
        self._long_deadline = max(asked_seconds, MIN_DEADLINE_SECONDS)
        self._short_deadline = max(asked_seconds * _SHORT_DEADLINE_SHARE, MIN_DEADLINE_SECONDS)
        self._ranks: dict[int, _Rank] = {}
        self._idle_seconds = 0.0
        self._activity = "start-up"
        self._lock = threading.RLock()
        self.collectives = CollectiveTally()  # Rank 0's own.

    def watch(self, rank: int, pid: int | None = None) -> None:
        """`pid` is given for a rank on this machine."""
        with self._lock:
            process = ProcessSampler(pid) if pid else None
            self._ranks[rank] = _Rank(process, Heartbeat(has_progressed=False))

    def note(self, rank: int, report: Heartbeat | ProcessState) -> None:
        with self._lock:
            state = self._ranks[rank]
            if isinstance(report, Heartbeat):
                state.heartbeat = report
                state.silent_seconds = 0
            else:
                state.is_stopped = report.is_stopped
            if report.has_progressed:
                self._idle_seconds = 0

    def tick(self) -> EngineError | None:
        """To be called every `TICK_SECONDS`. Returns the error if the start has hung."""
        with self._lock:
            self._idle_seconds += TICK_SECONDS
            for rank, state in self._ranks.items():
                if state.process:
                    self.note(rank, ProcessState.of(state.process))
                state.silent_seconds += TICK_SECONDS
                state.stopped_seconds = state.stopped_seconds + TICK_SECONDS if state.is_stopped else 0
            longest_stop = max(state.stopped_seconds for state in self._ranks.values())
            if longest_stop < self._short_deadline and self._idle_seconds < self._deadline():
                return None
            message = f"{self._activity} hung: {self._blame()} (--watchdog-timeout)."
            return EngineError(f"{message} {_REMEDY}" if self._has_peers else message)

    @contextmanager
    def running(
        self, on_hang: Callable[[EngineError], None], on_tick: Callable[[], None], activity: str = "start-up"
    ) -> Iterator[None]:
        """Watch the calling thread as rank 0. The callbacks run on another thread."""
        self._activity = activity
        self._idle_seconds = 0
        self.watch(0, os.getpid())

        def on_heartbeat(heartbeat: Heartbeat) -> None:
            self.note(0, heartbeat)
            on_tick()
            if error := self.tick():
                on_hang(error)

        with heartbeats(self.collectives, on_heartbeat):
            yield

    def _deadline(self) -> float:
        """Short once every rank has arrived at the first collectives, until they all are through."""
        latest = [state.heartbeat for state in self._ranks.values()]
        have_all_arrived = all(heartbeat.num_collectives for heartbeat in latest)
        if have_all_arrived and any(heartbeat.is_connecting for heartbeat in latest):
            return self._short_deadline
        return self._long_deadline

    def _blame(self) -> str:
        ranks = dict(sorted(self._ranks.items()))
        if stopped := [rank for rank, state in ranks.items() if state.is_stopped]:
            seconds = max(ranks[rank].stopped_seconds for rank in stopped)
            return f"{self._list(stopped)} stayed stopped for {seconds:g} s, as by SIGSTOP"
        waited = f"for {self._idle_seconds:g} s"
        if silent := [rank for rank, state in ranks.items() if state.silent_seconds > _SILENT_SECONDS]:
            return f"{self._list(silent)} gave no sign of life {waited}"
        fewest = min(state.heartbeat.num_collectives for state in ranks.values())
        hindmost = [rank for rank, state in ranks.items() if state.heartbeat.num_collectives == fewest]
        others = ", while the others waited in a later collective" if len(hindmost) < len(ranks) else ""
        return f"{self._list(hindmost)} made no progress {waited}{others}"

    def _list(self, ranks: list[int]) -> str:
        """The ranks, grouped by where they were last seen."""
        by_location: dict[str, list[str]] = {}
        for rank in ranks:
            by_location.setdefault(self._ranks[rank].heartbeat.location, []).append(f"rank {rank}")
        groups = [
            ", ".join(names) + (f" (in {location})" if location else "") for location, names in by_location.items()
        ]
        return " and ".join(groups)


@contextmanager
def heartbeats(collectives: CollectiveTally, send: Callable[[Heartbeat], None]) -> Iterator[None]:
    """Report on the calling thread at every tick, from another thread."""
    sampler = ThreadSampler()
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(TICK_SECONDS):
            heartbeat = Heartbeat(
                has_progressed=sampler.has_progressed(),
                location=sampler.location(),
                num_collectives=collectives.num_entered,
                is_connecting=collectives.is_connecting,
            )
            try:
                send(heartbeat)
            except ConnectionError:
                return  # The watched thread finds that out for itself.

    thread = threading.Thread(target=beat, name="heartbeats", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
