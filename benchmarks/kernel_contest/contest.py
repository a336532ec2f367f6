"""ContestRun a contest. Each entrant has a process: they compile side by side, then take turns on the card."""

import select
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import msgspec

from benchmarks.kernel_contest.results import Outcome, Result
from benchmarks.kernel_contest.roster import CONTESTS
from lockstep.system.processes import child_environment

if TYPE_CHECKING:
    from lockstep.bench.ceilings import Ceilings

_SHOWN_BYTES = 3000
_BURST_SECONDS = 30


class _Process:
    def __init__(self, stack: ExitStack, contest: str, name: str) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.kernel_contest.entrant", contest, name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                env=child_environment() | {"OMP_NUM_THREADS": "1"},
            )
        )
        stack.callback(self._process.kill)

    def answer(self, question: str, seconds: float) -> bytes:
        """Raises `ChildProcessError`, with the end of its output, if it dies or takes longer than `seconds`."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(question.encode())
        readable, _, _ = select.select([self._process.stdout], [], [], max(seconds, 0))
        if not readable:
            self._process.terminate()
            self._process.wait()
            ending = "stopped for taking too long"
        elif line := self._process.stdout.readline():
            return line
        else:
            ending = f"ended with status {self._process.wait()}"
        self._log.seek(0)
        raise ChildProcessError(f"{self._log.read()[-_SHOWN_BYTES:].decode(errors='replace')}({ending})")


class ContestRun:
    """A contest whose entrants have been started. They end with `stack`."""

    def __init__(self, stack: ExitStack, name: str) -> None:
        self._outcome = Outcome(name)
        self._processes: dict[str, _Process] = {}
        for entrant in CONTESTS[name].entrants:
            if missing := entrant.lacks():
                self._outcome.absent[entrant.name] = ", ".join(missing)
            else:
                self._processes[entrant.name] = _Process(stack, name, entrant.name)
        self._turns: list[tuple[Result, int]] = []  # Each result, and its index in its process.

    def wait_prepared(self, deadline: float) -> None:
        """`deadline` is on the monotonic clock."""
        for name, process in self._processes.items():
            try:
                results = msgspec.json.decode(process.answer("", deadline - time.monotonic()), type=list[Result])
            except ChildProcessError as error:
                self._outcome.failed[name] = str(error)
                continue
            for index, result in enumerate(results):
                self._turns.append((msgspec.structs.replace(result, entrant=name), index))
        cases = [result.case for result, _ in self._turns]
        self._turns.sort(key=lambda turn: cases.index(turn[0].case))

    def time(self, ceilings: "Ceilings", num_passes: int, rest_seconds: float) -> Outcome:
        """All entrants run a case one after another, so that they meet the card in the same state."""
        outcome = self._outcome
        for result, index in self._turns * num_passes:
            if result.entrant in outcome.failed:
                continue
            process = self._processes[result.entrant]
            try:
                answer = process.answer(f"{index} {rest_seconds}\n", rest_seconds + _BURST_SECONDS)
                result.passes_us.append(float(answer) * 1e6)
            except ChildProcessError as error:
                outcome.failed[result.entrant] = str(error)
        outcome.results = [result for result, _ in self._turns if result.entrant not in outcome.failed]
        for result in outcome.results:
            result.us = statistics.mean(result.passes_us)
            result.floor_us = ceilings.seconds(result.num_bytes, result.flops, fp8=result.fp8) * 1e6
        return outcome
