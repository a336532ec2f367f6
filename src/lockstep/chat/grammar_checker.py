"""Compiling clients' grammars in child processes that can be lost: `python -m lockstep.chat.grammar_checker EOS_ID...`.

llguidance recurses and allocates without bound on some grammars, such as a chain of 10,000 rules, and takes its process
with it. Only a grammar that has compiled here, on a smaller stack, reaches the step loop.

A child reads a line with the size of tokenizer.json, then the file's bytes, and answers "ready". From then on it reads
JSON lines `[kind, text, seconds]`, and compiles each in a fork of itself, which costs nothing to lose. It answers with
two lines: the fork's JSON `[grammar, problem]`, and the fork's exit status.
"""

import asyncio
import heapq
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from lockstep.chat.grammar import GrammarCompiler
from lockstep.protocol.errors import EngineError, RequestError
from lockstep.system.processes import child_environment, ignore_stop_signals

MAX_COMPILE_SECONDS = 3  # Of processor time.

_QUICK_SECONDS = 0.2
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # A quarter of the usual.
_PROCESSES_PER_LANE = 2
_CACHED_GRAMMARS = 64
_CANCEL_SIGNAL = signal.SIGUSR1  # It ends a fork, and the child itself ignores it.


class _Verdict(NamedTuple):
    source: str = ""
    problem: str = ""
    timed_out: bool = False


class _Order(NamedTuple):
    num_chars: int
    arrival: int
    kind: str
    text: str
    verdict: asyncio.Future[_Verdict]


@dataclass
class _Check:
    task: asyncio.Task[_Verdict]
    num_waiting: int = 0


class GrammarChecker:
    """Belongs to one event loop.

    Every grammar is first tried briefly, and only one that needs longer moves on to the slow lane. Costly grammars
    therefore wait for each other, and each holds the others up for a moment at most.
    """

    def __init__(self, tokenizer_json: bytes, eos_ids: Sequence[int]) -> None:
        self._quick_lane = _Lane(tokenizer_json, eos_ids, _QUICK_SECONDS)
        self._slow_lane = _Lane(tokenizer_json, eos_ids, MAX_COMPILE_SECONDS)
        self._checks: dict[tuple[str, str], _Check] = {}
        self._verdicts: OrderedDict[tuple[str, str], _Verdict] = OrderedDict()

    async def compile(self, kind: str, text: str) -> str:
        """`GrammarCompiler.compile`, at no risk to this process.

        Callers with the same grammar share one check, which stops when the last of them is cancelled.
        """
        key = (kind, text)
        verdict = self._verdicts.pop(key, None) or await self._join_check(kind, text)
        self._verdicts[key] = verdict
        if len(self._verdicts) > _CACHED_GRAMMARS:
            self._verdicts.popitem(last=False)
        if verdict.problem:
            raise RequestError(verdict.problem)
        return verdict.source

    def close(self) -> None:
        self._quick_lane.close()
        self._slow_lane.close()

    async def _join_check(self, kind: str, text: str) -> _Verdict:
        key = (kind, text)
        if key not in self._checks:
            self._checks[key] = _Check(asyncio.create_task(self._check(kind, text)))
        check = self._checks[key]
        check.num_waiting += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.num_waiting -= 1
            if not check.num_waiting:
                check.task.cancel()
                del self._checks[key]

    async def _check(self, kind: str, text: str) -> _Verdict:
        verdict = await self._quick_lane.check(kind, text)
        if verdict.timed_out:
            return await self._slow_lane.check(kind, text)
        return verdict


class _Lane:
    """Checking processes that give each grammar `seconds` of processor time. The shortest grammar goes first."""

    def __init__(self, tokenizer_json: bytes, eos_ids: Sequence[int], seconds: float) -> None:
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(_PROCESSES_PER_LANE, "lockstep-grammar")
        self._children = [_Child(tokenizer_json, eos_ids) for _ in range(_PROCESSES_PER_LANE)]
        self._idle = list(self._children)  # A stack, so that light use starts only one of them.
        self._waiting: list[_Order] = []  # A heap.
        self._arrivals = itertools.count()

    def check(self, kind: str, text: str) -> asyncio.Future[_Verdict]:
        """Cancelling the future stops the check."""
        verdict: asyncio.Future[_Verdict] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, _Order(len(text), next(self._arrivals), kind, text, verdict))
        self._start_checks()
        return verdict

    def close(self) -> None:
        self._waiting.clear()
        for child in self._children:
            child.signal(signal.SIGKILL)
        self._threads.shutdown()
        for child in self._children:
            child.dispose()

    def _start_checks(self) -> None:
        while self._idle and self._waiting:
            order = heapq.heappop(self._waiting)
            if not order.verdict.cancelled():
                self._start_check(order, self._idle.pop())

    def _start_check(self, order: _Order, child: "_Child") -> None:
        def stop_if_unwanted(_: object) -> None:
            if not answer.done():  # Or the child may be at another's grammar by now.
                child.signal(_CANCEL_SIGNAL)

        def pass_on(_: object) -> None:
            self._idle.append(child)
            self._start_checks()
            error = answer.exception()
            if order.verdict.cancelled():
                return
            if error:
                order.verdict.set_exception(error)
            else:
                order.verdict.set_result(answer.result())

        loop = asyncio.get_running_loop()
        answer = loop.run_in_executor(self._threads, child.check, order.kind, order.text, self._seconds)
        answer.add_done_callback(pass_on)
        order.verdict.add_done_callback(stop_if_unwanted)


class _Child:
    """One checking process. It starts when it is first needed, and again if it has died."""

    def __init__(self, tokenizer_json: bytes, eos_ids: Sequence[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._command = [sys.executable, "-P", "-m", __name__, *map(str, eos_ids)]
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False

    def check(self, kind: str, text: str, seconds: float) -> _Verdict:
        """Blocks until the process answers."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        answer, status_line = self._exchange(json.dumps([kind, text, seconds]).encode() + b"\n", num_lines=2)
        status = int(status_line) if status_line else -signal.SIGKILL
        if status == 0:
            return _Verdict(*json.loads(answer))
        if -status in (signal.SIGKILL, _CANCEL_SIGNAL):  # A grammar that exhausts the limits ends it in other ways.
            raise EngineError(f"the process that was compiling the {kind} was killed")
        timed_out = status == -signal.SIGPROF
        cost = f"{seconds} s" if timed_out else "the stack or memory allowed"
        return _Verdict(problem=f"{kind} is too complex: compiling it takes more than {cost}", timed_out=timed_out)

    def signal(self, number: int) -> None:
        """Signal the process and its fork. One that is still starting could not yet ignore a cancellation."""
        process = self._process
        if process and process.poll() is None and (self._is_ready or number != _CANCEL_SIGNAL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def dispose(self) -> None:
        self._is_ready = False
        if self._process:
            with suppress(BrokenPipeError), self._process:  # Closes the pipes and waits.
                self._process.kill()

    def _start(self) -> None:
        self.dispose()
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=child_environment(), process_group=0
        )
        (greeting,) = self._exchange(b"%d\n" % len(self._tokenizer_json) + self._tokenizer_json, num_lines=1)
        if not greeting:
            raise EngineError("the grammar checker could not start; the log has the cause")
        self._is_ready = True

    def _exchange(self, message: bytes, num_lines: int) -> list[bytes]:
        """The lines that the process answers, which are empty if it has died."""
        process = self._process
        assert process and process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(message)
            process.stdin.flush()
        return [process.stdout.readline() for _ in range(num_lines)]


def _compile_and_exit(compiler: GrammarCompiler, kind: str, text: str, seconds: float) -> NoReturn:
    """The life of a fork."""

    def compile_and_answer() -> None:
        try:
            answer = [compiler.compile(kind, text), ""]
        except RequestError as error:
            answer = ["", str(error)]
        print(json.dumps(answer), end="", flush=True)
        os._exit(0)

    signal.signal(_CANCEL_SIGNAL, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles it, so it ends the fork.
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=compile_and_answer)
    compiling.start()
    compiling.join()
    os._exit(1)


def main() -> None:
    ignore_stop_signals()  # As in the worker: the front end decides when to stop.
    signal.signal(_CANCEL_SIGNAL, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The limit is lower already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    num_bytes = int(sys.stdin.buffer.readline())
    tokenizer_json = sys.stdin.buffer.read(num_bytes).decode()
    compiler = GrammarCompiler(tokenizer_json, eos_ids=[int(argument) for argument in sys.argv[1:]])
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        fork = os.fork()
        if fork == 0:
            _compile_and_exit(compiler, *json.loads(line))
        _, status = os.waitpid(fork, 0)
        print(f"\n{os.waitstatus_to_exitcode(status)}", flush=True)


if __name__ == "__main__":
    main()
