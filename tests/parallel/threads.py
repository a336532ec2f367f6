"""Ranks as threads of this process, over real sockets and Gloo, which spares each one an import of PyTorch."""

import threading
from contextlib import contextmanager
from unittest import mock

from lockstep.cluster import follower, leader
from lockstep.engine.core import Core
from tests.engine.driving import poison, small


class Rank(threading.Thread):
    """What `Leader` needs of a process."""

    def __init__(self, settings, rank, address):
        super().__init__(target=lambda: follower.follow(settings, rank, follower.join(settings, rank, address)))
        self.daemon = True
        self.start()

    def poll(self):
        return None if self.is_alive() else 1

    def kill(self):
        pass

    def wait(self):
        self.join(10)
        return 1


@contextmanager
def ranks(model, **settings):
    settings, losses = small(model, cpu_threads=1, **settings), []
    with mock.patch.object(leader, "spawn", Rank):
        others = leader.Leader(settings, losses.append) if settings.tp_size > 1 else None
    try:
        core = Core(settings, others)
        poison(core)
        yield core
    finally:
        if others:
            others.close()
    assert not losses
