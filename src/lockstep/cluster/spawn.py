"""Starting this machine's ranks."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterable

import msgspec

from lockstep.protocol.settings import Settings
from lockstep.system.processes import child_environment


class Orders(msgspec.Struct, frozen=True):
    """What a rank reads from its standard input."""

    settings: Settings
    rank: int
    address: tuple[str, int]
    log_level: int
    parent: int


def spawn(settings: Settings, rank: int, address: tuple[str, int]) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "lockstep.cluster.follower", str(rank)],
        stdin=subprocess.PIPE,
        stdout=2,
        env=child_environment(),
    )
    level = max(logging.getLogger("lockstep").getEffectiveLevel(), logging.ERROR)  # Rank 0 speaks for all.
    assert process.stdin
    with process.stdin:
        process.stdin.write(msgspec.msgpack.encode(Orders(settings, rank, address, level, os.getpid())))
    return process


def end_all(processes: Iterable["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
