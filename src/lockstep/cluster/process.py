"""Starting and ending the ranks' processes. This imports little, so that a server can start its worker early."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from lockstep.protocol.settings import Settings
from lockstep.system.processes import child_environment

_SOCKET_BUFFER_BYTES = 1 << 22  # The worker reads once a step, so this bounds how many prompts arrive per step.

Process: TypeAlias = "subprocess.Popen[bytes]"


@dataclass(frozen=True)
class WorkerHandle:
    connection: socket.socket
    process: "Process | None" = None  # A worker that is not our child has its settings already.


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    """What a rank other than 0 needs in order to start."""

    settings: Settings
    rank: int
    host: str  # This machine's address, as the other nodes reach it.
    store_address: tuple[str, int]


class FollowerInput(msgspec.Struct, frozen=True):
    """What such a rank reads from its standard input."""

    assignment: Assignment
    log_level: int
    parent_pid: int


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
    return ends


def _spawn(module: str, connection: socket.socket, rank: int) -> Process:
    """The child inherits `connection`. Its rank is on the command line so that `ps` shows it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(connection.fileno()), str(rank)],
        stdin=subprocess.PIPE,
        stdout=2,  # Standard output is the caller's.
        pass_fds=[connection.fileno()],
        env=child_environment(),
    )


def spawn_worker() -> WorkerHandle:
    """Start rank 0. It imports PyTorch, and then waits for its settings."""
    ours, theirs = socket_pair()
    with theirs:
        return WorkerHandle(ours, _spawn("lockstep.engine.worker", theirs, rank=0))


def spawn_follower(assignment: Assignment, connection: socket.socket) -> Process:
    """Start another rank, with its end of a connection to rank 0."""
    process = _spawn("lockstep.cluster.follower", connection, assignment.rank)
    log_level = max(logging.getLogger("lockstep").getEffectiveLevel(), logging.ERROR)  # Rank 0 speaks for all.
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:  # If it has died already, its exit status says more.
        process.stdin.write(msgspec.msgpack.encode(FollowerInput(assignment, log_level, os.getpid())))
    return process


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


def end_all(processes: Collection[Process]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with {status}"
