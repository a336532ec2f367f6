import asyncio
from pathlib import Path
from unittest import mock

import psutil
import pytest

from lockstep.chat import grammar_checker
from lockstep.chat.grammar_checker import GrammarChecker
from lockstep.protocol.errors import RequestError
from tests.server.process import V3

COSTLY = "a?" * 100_000


@pytest.fixture(scope="module")
def checker():
    started = GrammarChecker((Path(V3) / "tokenizer.json").read_bytes(), [1])
    yield started
    started.close()


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as running:
        yield running


@pytest.fixture
def checks():
    """Each check that has reached a process, as its text and its seconds."""
    check = grammar_checker._Child.check
    seen = []

    def record_and_check(child, kind, text, seconds):
        seen.append((text, seconds))
        return check(child, kind, text, seconds)

    with mock.patch.object(grammar_checker._Child, "check", record_and_check):
        yield seen


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


def checking_processes():
    children = psutil.Process().children()
    return [c for c in children if c.status() != psutil.STATUS_ZOMBIE and grammar_checker.__name__ in c.cmdline()]


def test_a_grammar_is_checked_once_even_if_it_is_invalid_or_its_first_caller_leaves(checker, runner, checks):
    async def check():
        first, *others = [asyncio.create_task(checker.compile("regex", "[0-9]+")) for _ in range(512)]
        await asyncio.sleep(0)
        first.cancel()
        assert set(await asyncio.gather(*others)) == {await checker.compile("regex", "[0-9]+")}
        for _ in range(2):
            with pytest.raises(RequestError, match="regex is invalid"):
                await checker.compile("regex", "(")

    runner.run(check())
    assert [text for text, _ in checks] == ["[0-9]+", "("]


def test_a_small_grammar_passes_costly_ones_and_a_hang_up_stops_them(checker, runner, checks):
    async def check():
        costly = [asyncio.create_task(checker.compile("regex", COSTLY + str(number))) for number in range(40)]
        await until(lambda: checks)
        await checker.compile("regex", "yes|no")
        assert [text for text, _ in checks].index("yes|no") < 8

        await until(lambda: any(seconds == grammar_checker.MAX_COMPILE_SECONDS for _, seconds in checks))
        await until(lambda: sum(bool(process.children()) for process in checking_processes()) > 2)
        for task in costly:
            task.cancel()
        await asyncio.gather(*costly, return_exceptions=True)
        await asyncio.sleep(0.1)
        num_begun = len(checks)
        await until(lambda: not any(process.children() for process in checking_processes()))
        assert len(checks) == num_begun < 40

    runner.run(check())
    assert max(process.cpu_times().children_user for process in checking_processes()) < 2.5
