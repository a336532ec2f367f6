"""Long work on the event loop, done as short calls that take turns with each other and with everything else."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.005


class Turns:
    """Each pass of the event loop gives one slice of time to the calls, however many of them wait.

    A request waits for its call before it makes the next, so requests are served in rotation.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()
        self._is_scheduled = False

    async def call(self, work: Callable[[], T]) -> T:
        """Work that is cancelled before its turn does not run."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[T] = loop.create_future()
        self._waiting.append((work, result))
        if not self._is_scheduled:
            self._is_scheduled = True
            loop.call_soon(self._run_slice)
        return await result

    def _run_slice(self) -> None:
        if not self._waiting:
            self._is_scheduled = False
            return
        deadline = time.thread_time() + SLICE_SECONDS
        while self._waiting and time.thread_time() < deadline:
            work, result = self._waiting.popleft()
            if result.cancelled():
                continue
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
        # A call that overran the slice owes that time to the rest of the loop.
        overrun_seconds = time.thread_time() - deadline
        asyncio.get_running_loop().call_later(max(overrun_seconds, 0), self._run_slice)
