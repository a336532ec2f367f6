import asyncio
import time
from functools import partial

import pytest

from lockstep.frontend.turns import SLICE_SECONDS, Backlog, Turns


def burn():
    """A whole slice of processor time."""
    deadline = time.thread_time() + SLICE_SECONDS
    while time.thread_time() <= deadline:
        pass


def test_requests_take_turns_and_the_event_loop_runs_between_them():
    order = []

    def work(name):
        burn()
        order.append(name)
        asyncio.get_running_loop().call_soon(order.append, "-")

    async def check():
        turns = Turns()
        for name in "ab":
            backlog = Backlog(turns, on_error=order.append)
            for _ in range(3):
                backlog.add(partial(work, name))
        await turns.call(partial(work, "c"))
        while len(order) < 14:
            await asyncio.sleep(0.001)

    asyncio.run(check())
    assert "".join(order) == "a-b-c-a-b-a-b-"


def test_an_error_reaches_its_own_request_and_abandoned_work_does_not_run():
    async def check():
        turns = Turns()
        seen = []
        failing = Backlog(turns, on_error=lambda error: seen.append(type(error)))
        failing.add(partial(int, "x"))
        closed = Backlog(turns, on_error=seen.append)
        closed.add(partial(seen.append, "closed"))
        closed.close()
        turns.post(burn)
        cancelled = asyncio.create_task(turns.call(partial(seen.append, "cancelled")))
        await asyncio.sleep(0)
        cancelled.cancel()
        with pytest.raises(ZeroDivisionError):
            await turns.call(lambda: 1 // 0)
        assert seen == [ValueError]

    asyncio.run(check())
