"""A rank other than 0: it loads its shard, then runs the plans that it is sent."""

import ctypes
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec
import numpy as np
import torch

from lockstep.cluster.channel import Channel, GrammarMasks, Hello, Stop, Welcome
from lockstep.cluster.leader import common_settings
from lockstep.cluster.spawn import Orders
from lockstep.parallel.transport import join_store
from lockstep.protocol.errors import EngineError, LockstepError
from lockstep.protocol.settings import Settings
from lockstep.protocol.step_plan import Run, StepPlan
from lockstep.protocol.wire import CAUSE_SECONDS, Failed
from lockstep.sampling.grammar import Masks
from lockstep.startup.device import check_gpu_count, limit_torch_threads, resolve_device
from lockstep.startup.rendezvous import Rendezvous
from lockstep.startup.start import start
from lockstep.system.logs import start_logging
from lockstep.system.processes import frozen_heap

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3
_LOST = "the connection to rank 0 was lost; see node 0's log"

logger = logging.getLogger("lockstep.cluster.follower")


def join(settings: Settings, rank: int, address: tuple[str, int]) -> Channel:
    """Node 0 may start later than this one."""
    deadline = time.monotonic() + settings.dist_timeout
    while True:
        try:
            connection = socket.create_connection(address, timeout=5)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise EngineError(f"cannot reach --dist-init-addr {settings.dist_init_addr}: {error}") from error
            time.sleep(0.2)
    connection.settimeout(None)
    channel = Channel(connection)
    channel.send(Hello(rank, common_settings(settings)))
    return channel


def follow(settings: Settings, rank: int, channel: Channel) -> None:
    """Returns when rank 0 says to stop."""
    check_gpu_count(resolve_device(settings))
    limit_torch_threads(settings)
    welcome = channel.receive()
    if not isinstance(welcome, Welcome):
        raise welcome.error() if isinstance(welcome, Failed) else EngineError(_LOST)
    store = join_store(channel.socket.getpeername()[0], welcome.store_port)
    runner = start(settings, Rendezvous(rank, store, channel.socket.getsockname()[0])).runner

    def receive_masks(runs: Sequence[Run], drafts: list[list[int]]) -> Masks:
        if not isinstance(masks := channel.receive(), GrammarMasks):
            raise EngineError(_LOST)
        num_picks = sum(run.samples for run in runs) + sum(map(len, drafts))
        return np.frombuffer(masks.words, np.int32).reshape(num_picks, -1).copy()

    with torch.inference_mode(), frozen_heap():
        while isinstance(message := channel.receive(), StepPlan):
            runner.launch(message, receive_masks)
    if not isinstance(message, Stop):
        raise EngineError(_LOST)


def _exit_after_hang_up(channel: Channel) -> None:
    """A collective whose peer is gone may never return."""
    channel.hangs_up(within_seconds=None)
    time.sleep(_GRACE_SECONDS)
    logger.error(_LOST)
    os._exit(1)


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # The whole group may be signalled, and draining needs every rank.
        signal.signal(number, signal.SIG_IGN)
    orders = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Orders)
    start_logging(orders.log_level)
    if sys.platform == "linux":  # Even a rank that is stuck then goes with its parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != orders.parent:
        return 1
    channel = None
    try:
        channel = join(orders.settings, orders.rank, orders.address)
        threading.Thread(target=_exit_after_hang_up, args=(channel,), daemon=True).start()
        follow(orders.settings, orders.rank, channel)
    except Exception as error:
        if not isinstance(error, LockstepError):
            if channel and channel.hangs_up(within_seconds=CAUSE_SECONDS):  # A collective failed for lack of a peer.
                logger.error("rank %d: %s", orders.rank, _LOST)
            else:
                logger.exception("rank %d failed", orders.rank)
        elif orders.settings.node_rank:
            logger.error("rank %d: %s", orders.rank, error)
        if channel:
            with suppress(OSError):
                channel.send(Failed.of(error))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # A communicator's destructor may wait for peers that are gone.
