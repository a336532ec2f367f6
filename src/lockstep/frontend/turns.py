"""Long work on the event loop, done as short calls that take turns with each other and with everything else."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.005
_TURN_SECONDS = 0.002


class Turns:
    """Each pass of the event loop gives one slice of time to the calls, however many of them wait.

    A request has one call waiting at a time, so requests are served in rotation.
    """

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_scheduled = False

    def post(self, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        self._waiting.append(work)
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_slice)

    async def call(self, work: Callable[[], T]) -> T:
        """Work that is cancelled before its turn does not run."""
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def run() -> None:
            if result.cancelled():
                return
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        self.post(run)
        return await result

    def _run_slice(self) -> None:
        if not self._waiting:
            self._is_scheduled = False
            return
        deadline = time.thread_time() + SLICE_SECONDS
        while self._waiting and time.thread_time() < deadline:
            self._waiting.popleft()()
        # A call that overran the slice owes that time to the rest of the loop.
        overrun_seconds = time.thread_time() - deadline
        asyncio.get_running_loop().call_later(max(overrun_seconds, 0), self._run_slice)


class Backlog:
    """One request's calls, which are made in order and in its turns. `on_error` is told what one of them raises."""

    def __init__(self, turns: Turns, on_error: Callable[[Exception], None]) -> None:
        self._turns = turns
        self._on_error: Callable[[Exception], None] | None = on_error
        self._calls: deque[Callable[[], None]] = deque()

    def add(self, work: Callable[[], None]) -> None:
        if self._on_error is None:
            return
        if not self._calls:
            self._turns.post(self._take_turn)
        self._calls.append(work)

    def close(self) -> None:
        """Drop the calls that are left, and any later ones. Nothing here then keeps the request's memory."""
        self._on_error = None
        self._calls.clear()

    def _take_turn(self) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while self._calls and self._on_error:
            try:
                self._calls.popleft()()
            except Exception as error:
                self._on_error(error)
            if time.monotonic() >= deadline:
                break
        if self._calls:
            self._turns.post(self._take_turn)
