"""Setting up Lockstep's own Python processes."""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def child_environment() -> dict[str, str]:
    """The environment in which a child imports the same Lockstep as this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def ignore_stop_signals() -> None:
    """For a rank. A terminal or a service manager signals the whole group, and draining needs every rank."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def die_with_parent(parent_pid: int) -> None:
    """On Linux the kernel then kills this process when its parent ends, even if it is stuck or stopped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        sys.exit(1)


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Keeps the garbage collector off all that exists so far. Walking a loaded engine would stall a step for 0.2 s."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
