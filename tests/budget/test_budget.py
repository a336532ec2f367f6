import asyncio
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.frontend.budget import TINY_BYTES, Budget
from lockstep.protocol.errors import OverloadError

MB = 1 << 20


def test_large_requests_wait_in_order_while_small_ones_pass():
    async def check():
        budget = Budget(1024 * MB)
        with ExitStack() as first, ExitStack() as others:
            assert first.enter_context(budget.account()).reserve(500 * MB).done()
            second, third = (others.enter_context(budget.account()).reserve(500 * MB) for _ in range(2))
            assert others.enter_context(budget.account()).reserve(70 * MB).done()
            assert not second.done()
            first.close()
            assert (second.done(), third.done()) == (True, False)
        assert (budget.used_bytes, budget.num_waiting) == (0, 0)

    asyncio.run(check())


def test_requests_of_one_size_leave_room_for_smaller_ones():
    async def check():
        budget = Budget(1024 * MB)
        with ExitStack() as accounts:
            for size in (64 * MB, 8 * MB, MB):
                num_granted = sum(accounts.enter_context(budget.account()).reserve(size).done() for _ in range(200))
                assert 0 < num_granted < 200
            accounts.enter_context(budget.account()).overdraw(1024 * MB)
            assert accounts.enter_context(budget.account()).reserve(TINY_BYTES).done()

    asyncio.run(check())


def test_a_request_larger_than_the_budget_runs_alone():
    async def check():
        budget = Budget(64 * MB)
        with budget.account() as first, budget.account() as second:
            assert first.reserve(1000 * MB).done()
            assert first.reserve(1000 * MB).done()
            assert not second.reserve(1000 * MB).done()

    asyncio.run(check())


def test_a_request_is_refused_if_those_that_wait_hold_what_it_needs():
    async def check():
        budget = Budget(1024 * MB)
        with budget.account() as first, budget.account() as second:
            await first.reserve(300 * MB)
            await second.reserve(300 * MB)
            assert not first.reserve(200 * MB).done()
            with pytest.raises(OverloadError, match="--frontend-memory-gb"):
                second.reserve(200 * MB)

    asyncio.run(check())


@given(st.lists(st.tuples(st.lists(st.integers(1, 600), min_size=1, max_size=4), st.booleans()), max_size=12))
def test_any_requests_end_within_the_budget_and_return_every_byte(requests):
    budget = Budget(1024 * MB)

    async def request(sizes):
        with budget.account() as account:
            for size in sizes:
                await account.reserve(size * MB)
                assert budget.used_bytes <= budget.capacity_bytes
                await asyncio.sleep(0)

    async def run_all():
        tasks = [asyncio.create_task(request(sizes)) for sizes, _ in requests]
        for task, (_, hangs_up) in zip(tasks, requests, strict=True):
            await asyncio.sleep(0)
            if hangs_up:
                task.cancel()
        for _ in range(200):  # Passes of the event loop.
            await asyncio.sleep(0)
        assert all(task.done() for task in tasks)
        assert all(task.cancelled() or isinstance(task.exception(), OverloadError | None) for task in tasks)

    asyncio.run(run_all())
    assert (budget.used_bytes, budget.num_waiting) == (0, 0)
