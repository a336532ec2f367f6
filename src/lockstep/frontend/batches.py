"""Running a batch of any length for `lockstep.Engine`: some prompts at a time, with the results in their order."""

import uuid
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tqdm.auto import tqdm

from lockstep.frontend.arguments import Batch
from lockstep.frontend.calls import Call
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.loop_thread import LoopThread
from lockstep.protocol.errors import LockstepError, RequestError

T = TypeVar("T")

# Results leave in order, so a long reply holds back those after it. Meanwhile the rest of the window fills the slots.
_WINDOW_SEQUENCES_PER_SLOT = 16
_MIN_WINDOW_SEQUENCES = 256
_NUM_NAMED_ERRORS = 5


class BatchError(RequestError):
    """Some prompts of a batch failed. The others have run to their end."""

    def __init__(self, results: list[Any]) -> None:
        self.results = results  # One for each prompt: its result, or its error.
        self.errors = {index: entry for index, entry in enumerate(results) if isinstance(entry, LockstepError)}
        named = "; ".join(map(str, list(self.errors.values())[:_NUM_NAMED_ERRORS]))
        super().__init__(f"{len(self.errors)} of {len(results)} prompts failed (the rest are in .results): {named}")

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        """So that it can leave a process pool."""
        return BatchError, (self.results,)


class BatchRun(Generic[T]):
    """The batch is read, and each entry made a `Call`, on the caller's thread."""

    def __init__(
        self,
        frontend: Frontend,
        loop: LoopThread,
        batch: Batch[tuple[Any, Any]],
        make_call: Callable[[Any, Any], Call],
        run_call: Callable[[Call], Coroutine[Any, Any, T]],
        use_tqdm: bool | None,
    ) -> None:
        self._frontend = frontend
        self._loop = loop
        self._batch = batch
        self._make_call = make_call
        self._run_call = run_call
        self._use_tqdm = use_tqdm
        self._id = uuid.uuid4().hex

    def blocking(self, return_exceptions: bool) -> Any:
        """A result, a list or an iterator, after the form of the batch."""
        if self._batch.form == "iterator":
            return self._outcomes(raises=not return_exceptions)
        return self._gathered(list(self._outcomes(raises=False)), return_exceptions)

    async def awaited(self, return_exceptions: bool) -> Any:
        """A result or a list, on any event loop."""
        outcomes = []
        with closing(self._futures()) as futures:
            for index, future in enumerate(futures):
                with suppress(LockstepError):
                    await self._loop.async_result(future)
                outcomes.append(self._outcome(index, future))
        return self._gathered(outcomes, return_exceptions)

    def _outcomes(self, *, raises: bool) -> Generator[T | LockstepError, None, None]:
        with closing(self._futures()) as futures:
            for index, future in enumerate(futures):
                outcome = self._outcome(index, future)
                if raises and isinstance(outcome, LockstepError):
                    raise outcome
                yield outcome

    def _outcome(self, index: int, future: Future[T]) -> T | LockstepError:
        """The error of one prompt is returned. That of an engine which has stopped is raised."""
        try:
            return self._loop.result(future)
        except LockstepError as error:
            if self._frontend.has_stopped or future.cancelled():
                raise
            if self._batch.form != "single":
                error.args = (f"prompt {index}: {error}",)
            return error.with_traceback(None)

    def _gathered(self, outcomes: list[T | LockstepError], return_exceptions: bool) -> Any:
        has_failed = not return_exceptions and any(isinstance(outcome, LockstepError) for outcome in outcomes)
        if self._batch.form != "single":
            if has_failed:
                raise BatchError(outcomes)
            return outcomes
        (outcome,) = outcomes
        if has_failed and isinstance(outcome, LockstepError):
            raise outcome
        return outcome

    def _futures(self) -> Generator[Future[T], None, None]:
        """One for each prompt. Wait for each before taking the next. Closing this aborts all that have begun."""
        num_slots = self._frontend.info.settings.max_running_requests or 0
        max_sequences = max(_WINDOW_SEQUENCES_PER_SLOT * num_slots, _MIN_WINDOW_SEQUENCES)
        window: deque[tuple[Future[T], int]] = deque()  # With the number of sequences of each.
        num_sequences = 0
        with self._progress() as count_one:
            try:
                for entry in self._batch.entries:
                    future, num_choices = self._start(entry, count_one)
                    window.append((future, num_choices))
                    num_sequences += num_choices
                    while window and (num_sequences >= max_sequences or window[0][0].done()):
                        yield window[0][0]
                        num_sequences -= window.popleft()[1]
                while window:
                    yield window[0][0]
                    window.popleft()
            finally:
                for future, _ in reversed(window):
                    future.cancel()

    def _start(self, entry: tuple[Any, Any], count_one: Callable[[], object]) -> tuple[Future[T], int]:
        try:
            call = replace(self._make_call(*entry), batch_id=self._id)
        except RequestError as error:
            count_one()
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed, 1
        return self._loop.start(self._run_and_count(call, count_one)), max(call.num_choices, 1)

    async def _run_and_count(self, call: Call, count_one: Callable[[], object]) -> T:
        try:
            result = await self._run_call(call)
        except LockstepError:
            count_one()
            raise
        count_one()
        return result

    @contextmanager
    def _progress(self) -> Iterator[Callable[[], object]]:
        """Gives the function that counts a prompt as done."""
        if self._batch.form == "single" or self._use_tqdm is False:
            yield lambda: None
            return
        with tqdm(total=self._batch.length, unit=" prompts", disable=False if self._use_tqdm else None) as bar:
            yield bar.update
