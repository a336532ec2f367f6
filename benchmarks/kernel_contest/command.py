"""`python -m benchmarks.kernel_contest`."""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.kernel_contest.contest import ContestRun
from benchmarks.kernel_contest.results import table
from benchmarks.kernel_contest.roster import CONTESTS
from lockstep.bench.pause import PAUSE_HELP, pause
from lockstep.cli.command_parser import CommandParser, number, positive
from lockstep.client.reports import write_json
from lockstep.protocol.errors import SettingsError

PROG = "python -m benchmarks.kernel_contest"
_SUMMARY = "Check and time the GPU kernels beside other engines', against the card's floor."


def run(arguments: list[str]) -> int:
    """Returns 1 if an entrant fails or is wrong, or if Lockstep's bits depend on the batch."""
    flags = _read_flags(arguments)
    with ExitStack() as stack:
        deadline = time.monotonic() + flags.timeout
        contests = [ContestRun(stack, name) for name in dict.fromkeys(flags.only)]

        import torch  # While the entrants do the same.

        if not torch.cuda.is_available():
            raise SettingsError("the kernels are timed on a GPU, and PyTorch finds none")
        from lockstep.bench import ceilings

        for contest in contests:
            contest.wait_prepared(deadline)
        if flags.pause:
            pause()
        card = torch.cuda.get_device_name()
        rates = ceilings.measure()
        print(f"{card} {rates}. A ratio is the peer's time over Lockstep's.")
        outcomes = []
        for contest in contests:
            outcome = contest.time(rates, flags.passes, flags.rest)
            outcomes.append(outcome)
            print("", *table(outcome), sep="\n", flush=True)
            if flags.json:
                report = {"card": card, "torch": str(torch.__version__), "ceilings": rates, "contests": outcomes}
                write_json(flags.json, report)
    return 0 if all(outcome.passed for outcome in outcomes) else 1


def _read_flags(arguments: list[str]) -> argparse.Namespace:
    parser = CommandParser(PROG, _SUMMARY)
    add = parser.flag_group("contests")
    add("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS), help="The contests to run.")
    add("--passes", type=positive, default=2, help="Their mean is reported.")
    add("--rest", type=number(float, 0, 60), default=0.12, help="Seconds before each burst.")
    add("--timeout", type=number(int, 1, 10**6), default=900, help="Seconds for an entrant to get ready.")
    add("--json", type=Path, metavar="FILE", help="Also write the results here.")
    add("--pause", action="store_true", help=PAUSE_HELP)
    flags = parser.parse(arguments)
    if flags.json and (flags.json.is_dir() or not flags.json.parent.is_dir()):
        parser.error(f"--json: cannot write a file at {flags.json}")
    return flags
