"""An event loop on a thread of its own, so that blocking code can call the front end's coroutines."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from lockstep.protocol.errors import EngineError

T = TypeVar("T")


class LoopThread:
    """The loop runs `on_stop` as its last task."""

    def __init__(self, on_stop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.RLock()  # Re-entrant, because the garbage collector may call `stop` or `start`.
        self._thread = threading.Thread(target=self._main, args=(on_stop,), name="lockstep-engine", daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        with self._lock:
            if self._stopped:
                coroutine.close()
                raise EngineError("the engine has been shut down")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.result(self.start(coroutine))

    def result(self, future: concurrent.futures.Future[T]) -> T:
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise EngineError("the engine has been shut down") from None
        finally:
            future.cancel()  # After Ctrl-C, this aborts the request.

    async def async_result(self, future: concurrent.futures.Future[T]) -> T:
        """`result`, for a task of another event loop. Cancelling that task aborts the request."""
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._stopped and task and not task.cancelling():
                raise EngineError("the engine has been shut down") from None
            raise

    def stop(self) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        self._thread.join()

    def _main(self, on_stop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
            runner.run(on_stop())
