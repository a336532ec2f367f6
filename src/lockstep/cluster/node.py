"""A machine other than the first: it starts its ranks, and ends when any of them does."""

import logging
import signal
import time

from lockstep.cluster.spawn import describe_exit, end_all, spawn
from lockstep.protocol.errors import EngineError
from lockstep.protocol.settings import Settings

logger = logging.getLogger(__name__)


def run_node(settings: Settings, drain_seconds: float) -> None:
    """Returns once node 0 has shut down in order. A signal gives it `drain_seconds` to do so."""
    deadlines: list[float] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: deadlines.append(time.monotonic() + (0 if deadlines else drain_seconds)))
    first = settings.node_rank * settings.ranks_per_node
    ranks = {rank: spawn(settings, rank, settings.first_node) for rank in range(first, first + settings.ranks_per_node)}
    logger.info("ranks %d to %d are joining %s", first, max(ranks), settings.dist_init_addr)
    try:
        while None in (statuses := [process.poll() for process in ranks.values()]) or any(statuses):
            for rank, status in zip(ranks, statuses, strict=True):
                if status:
                    raise EngineError(f"rank {rank} {describe_exit(status)}")
            if deadlines and time.monotonic() > min(deadlines):
                raise EngineError("stopped by a signal while node 0 was still serving")
            time.sleep(0.05)
    finally:
        end_all(ranks.values())
