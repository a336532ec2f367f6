"""Telling a process that is slow from one that is stuck.

CPU time does not tell them apart, because a rank that waits for NCCL or for its GPU spins. So the signs of progress
are that Python code has run, that a compiler is at work, that files are read or written, and that memory grows.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

import psutil

# Modules and functions that may take minutes without another sign of life, and that wait for no other rank.
_COMPILERS = {
    ("triton.compiler.compiler", "compile"),
    ("triton.runtime.build", "_build"),
    ("lockstep.ops.cuda.hopper.compiler", "build"),
}
_TIMED_WAITS = {  # For a trainer. They have deadlines of their own, after which the engine goes on serving.
    ("lockstep.updates.trainer", "TrainerGroup._connect"),
    ("lockstep.updates.trainer", "TrainerGroup._broadcast_into"),
}
_NOISE_BYTES = 1 << 16  # Between two samples. Logging and sampling itself stay far below it.


@dataclass
class CollectiveTally:
    """How far a rank has come with its peers. When all are stuck, the one with the lowest count holds up the rest."""

    num_entered: int = 0
    is_connecting: bool = False

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Around the joining of a group and its first collectives, for which the deadline is short."""
        self.num_entered += 1
        self.is_connecting = True
        try:
            yield
        finally:
            self.is_connecting = False


class ThreadSampler:
    """Watches, from another thread, the thread that creates it and the pools that work for it."""

    def __init__(self) -> None:
        self._watched = threading.get_ident()
        self._instructions: dict[int, int] = {}

    def has_progressed(self) -> bool:
        """Since the last call. Daemon threads do not count: they wake up on timers."""
        working = {thread.ident for thread in threading.enumerate() if not thread.daemon} | {self._watched}
        frames = {ident: frame for ident, frame in sys._current_frames().items() if ident in working}
        instructions = {ident: frame.f_lasti for ident, frame in frames.items()}
        has_moved = instructions != self._instructions
        self._instructions = instructions
        new_frames = [frame for frame in frames.values() if _is_first_sight(frame)]
        return has_moved or bool(new_frames) or any(map(_may_take_long, frames.values()))

    def location(self) -> str:
        """The innermost function of Lockstep's that the watched thread is in."""
        for module, function in _stack(sys._current_frames()[self._watched]):
            if module.startswith("lockstep."):
                return f"{module}.{function}"
        return ""


def _is_first_sight(frame: FrameType) -> bool:
    """Tells the next call of a slow function from one call that never returns.

    The frame is marked, in a flag that only tracers read. Keeping it for comparison would keep its tensors alive.
    """
    was_seen = frame.f_trace_opcodes
    frame.f_trace_opcodes = True
    return not was_seen


def _may_take_long(frame: FrameType) -> bool:
    return not (_COMPILERS | _TIMED_WAITS).isdisjoint(_stack(frame))


def _stack(innermost: FrameType) -> Iterator[tuple[str, str]]:
    for frame, _ in traceback.walk_stack(innermost):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_qualname


class ProcessSampler:
    """Watches a process from outside, which works even while a native call holds its interpreter's lock."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._counters = self._read_counters()

    def has_progressed(self) -> bool:
        """Since the last call."""
        before = self._counters
        self._counters = self._read_counters()
        return any(new - old > _NOISE_BYTES for old, new in zip(before, self._counters, strict=False))

    def is_stopped(self) -> bool:
        try:
            return self._process.status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False

    def _read_counters(self) -> list[int]:
        """Resident bytes and, where the system counts them, bytes read and written. A mapped file's reads count."""
        counters = []
        try:
            counters.append(self._process.memory_info().rss)
            if hasattr(self._process, "io_counters"):
                io = self._process.io_counters()
                counters += [io.read_bytes, io.write_bytes, io.read_chars, io.write_chars]
        except psutil.Error:
            pass  # The process has ended, which its parent notices, or a sandbox hides its counters.
        return counters
