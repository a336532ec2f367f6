"""Starting the worker. This imports little, so that a server can start it before its own slow imports."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lockstep.system.processes import child_environment

_SOCKET_BUFFER_BYTES = 1 << 22  # The worker reads once a step, so this bounds how many prompts arrive per step.


@dataclass(frozen=True)
class WorkerHandle:
    connection: socket.socket
    process: "subprocess.Popen[bytes] | None" = None  # A worker that is not our child has its settings already.


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
    return ends


def spawn_worker() -> WorkerHandle:
    """It imports PyTorch, and then waits for its settings."""
    ours, theirs = socket_pair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "lockstep.engine.worker", str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=2,  # Standard output is the caller's.
            pass_fds=[theirs.fileno()],
            env=child_environment(),
        )
    return WorkerHandle(ours, process)


@contextmanager
def early_worker() -> Iterator[WorkerHandle]:
    """A worker that ends with the block, even if no front end got as far as taking it over."""
    worker = spawn_worker()
    assert worker.process
    with worker.connection, worker.process:
        try:
            yield worker
        finally:
            worker.process.kill()
