"""The front end's threads, in lanes by the size of the request that gives them work.

`Lanes` is the event loop's default executor, so every `asyncio.to_thread` goes through it. Large requests then wait for
each other alone, and only a few of them at a time hold scratch memory or compete with the event loop for the GIL.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from lockstep.frontend.turns import SLICE_SECONDS

P = ParamSpec("P")
T = TypeVar("T")

SMALL_REQUEST_BYTES = 1 << 16
LONG_CALL = math.inf  # The size to give work that keeps a thread for many seconds. It has a lane to itself.

# The number of threads in each lane, by the largest request that it takes.
_NUM_THREADS = {SMALL_REQUEST_BYTES: 4, 1 << 20: 2, 1 << 40: 1, LONG_CALL: 1}
_THREAD_NAME = "lockstep-lane"

_request_bytes = ContextVar[float]("request_bytes", default=0)


@contextmanager
def working_on(num_bytes: float) -> Iterator[None]:
    """The current task, and those that it starts meanwhile, work for a request of this size."""
    previous = _request_bytes.set(num_bytes)
    try:
        yield
    finally:
        _request_bytes.reset(previous)


@contextmanager
def giving_way() -> Iterator[None]:
    """For a native call that holds the GIL throughout. If it was long, its thread then rests for as long.

    The event loop needs the GIL many times for one request. Without the rest it would wait for a whole call each time.
    """
    began = time.thread_time()
    try:
        yield
    finally:
        seconds = time.thread_time() - began
        if seconds > SLICE_SECONDS and threading.current_thread().name.startswith(_THREAD_NAME):
            time.sleep(seconds)


class Lanes(ThreadPoolExecutor):
    """asyncio accepts no other base class. Its own threads are never started."""

    def __init__(self) -> None:
        super().__init__()
        self._lanes = {size: ThreadPoolExecutor(count, _THREAD_NAME) for size, count in _NUM_THREADS.items()}

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        lane = next(lane for size, lane in self._lanes.items() if _request_bytes.get() <= size)
        return lane.submit(work, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for lane in self._lanes.values():
            lane.shutdown(wait, cancel_futures=cancel_futures)
