"""One entrant's process: `python -m benchmarks.kernel_contest.entrant CONTEST NAME`.

It prints its checked results on one line. Then for each line "INDEX REST" that it reads, it times that result's graph.
"""

import faulthandler
import os
import signal
import sys
from importlib import import_module

import msgspec
import torch

from benchmarks.kernel_contest import ours, problems
from benchmarks.kernel_contest.checks import check
from benchmarks.kernel_contest.roster import CONTESTS, OURS
from lockstep.bench.ceilings import Burst


def _run(calls: list[problems.Call]) -> None:
    for call in calls:
        call()


def main(contest_name: str, name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Peers and their compilers print.
    faulthandler.register(signal.SIGTERM, chain=True)  # Shows what it was doing, if it is stopped.
    contest = CONTESTS[contest_name]
    entrant = next(entrant for entrant in contest.entrants if entrant.name == name)
    module, function = entrant.entry.split(".")
    problem_module, _, problem_class = contest.problem.rpartition(".")
    problem_module = f"benchmarks.kernel_contest.{problem_module or 'problems'}"
    problem = getattr(import_module(problem_module), problem_class)(**contest.arguments)
    modes = getattr(import_module(f"benchmarks.kernel_contest.{module}"), function)(problem)
    torch.cuda.empty_cache()
    entries = [(mode, bind, case) for case in problem.cases() for mode, bind in modes.items()]
    if name == OURS:
        calls = [bind(*case.inputs[0]) for _, bind, case in entries]
        ours.ops_on("cuda").compile(lambda: _run(calls))
    results = [check(*entry) for entry in entries]  # All of them first: scratch must not move once a graph holds it.
    bursts = [Burst([bind(*inputs) for inputs in case.inputs]) for _, bind, case in entries]
    torch.cuda.empty_cache()
    print(msgspec.json.encode(results).decode(), file=answers)
    for index, rest_seconds in map(str.split, sys.stdin):
        print(bursts[int(index)].seconds(float(rest_seconds)), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
