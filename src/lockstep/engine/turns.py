"""Threads that take turns among owners, so that one owner's backlog never stands before another's job."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Turns:
    """An owner's jobs run one at a time, in order. A job that is cancelled before its turn never runs."""

    def __init__(self, num_threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._backlogs: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._lock = threading.Lock()

    def submit(self, owner: Hashable, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if owner not in self._backlogs:
                self._backlogs[owner] = deque()
                self._threads.submit(self._take_turn, owner)
            self._backlogs[owner].append((future, job))
        return future

    def _take_turn(self, owner: Hashable) -> None:
        with self._lock:
            future, job = self._backlogs[owner].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:  # A panic in llguidance is no `Exception`.
                future.set_exception(error)
        with self._lock:
            if self._backlogs[owner]:
                self._threads.submit(self._take_turn, owner)
            else:
                del self._backlogs[owner]
