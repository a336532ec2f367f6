"""Ranks as threads of this process, over real sockets and Gloo, which spares each one an import of PyTorch."""

import threading
from contextlib import contextmanager
from unittest import mock

from lockstep.cluster import follower, leader
from lockstep.cluster.channel import Channel
from lockstep.cluster.watchdog import StartWatchdog
from lockstep.engine.core import Core
from tests.engine.driving import poison, small


class Rank(threading.Thread):
    """What `Leader` needs of a process."""

    pid = None

    def __init__(self, assignment, connection):
        super().__init__(target=follower.follow, args=(assignment, Channel(connection.dup())), daemon=True)
        self.start()

    def kill(self):
        pass

    def wait(self):
        self.join(10)
        return 1


@contextmanager
def ranks(model, **settings):
    settings = small(model, cpu_threads=1, **settings)
    losses = []
    others = None
    if settings.tp_size > 1:
        with mock.patch.object(leader, "spawn_follower", Rank):
            others = leader.Leader(settings, losses.append, StartWatchdog(settings, 300))
    try:
        core = Core(settings, others)
        if others:
            others.finish_start()
        poison(core)
        yield core
    finally:
        if others:
            others.close()
    assert not losses
