"""`lockstep bench kernels`."""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec

from lockstep.bench.peers.contest import Running
from lockstep.bench.peers.results import table
from lockstep.bench.peers.roster import CONTESTS
from lockstep.protocol.errors import SettingsError

PAUSE_HELP = "Once all is compiled and loaded, wait for a line on standard input before timing."


def pause() -> None:
    print("Ready. Press Enter when the machine is quiet.", file=sys.stderr, flush=True)
    sys.stdin.readline()


def run(name: str, summary: str, arguments: list[str]) -> int:
    """Returns 1 if an entrant fails or is wrong, or if Lockstep's bits depend on the batch."""
    parser = argparse.ArgumentParser(f"lockstep bench {name}", description=summary, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS), help="Default: all.")
    parser.add_argument("--passes", type=int, default=2, help="Their mean is reported. Default: 2.")
    parser.add_argument("--rest", type=float, default=0.12, help="Seconds before each burst. Default: 0.12.")
    parser.add_argument("--timeout", type=int, default=900, help="Seconds for an entrant to get ready. Default: 900.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Also write the results here.")
    parser.add_argument("--pause", action="store_true", help=PAUSE_HELP)
    given = parser.parse_args(arguments)
    if given.passes < 1 or not 0 < given.timeout < 1 << 20 or not 0 <= given.rest <= 60:
        parser.error("--passes and --timeout must be at least 1, and --rest from 0 to 60")
    if given.json and (given.json.is_dir() or not given.json.parent.is_dir()):
        parser.error(f"--json: cannot write a file at {given.json}")

    with ExitStack() as stack:
        deadline = time.monotonic() + given.timeout
        contests = [Running(stack, contest) for contest in dict.fromkeys(given.only)]

        import torch  # While the entrants do the same.

        if not torch.cuda.is_available():
            raise SettingsError("the kernels are timed on a GPU, and PyTorch finds none")
        from lockstep.bench import ceilings

        for contest in contests:
            contest.wait_prepared(deadline)
        if given.pause:
            pause()
        card, rates, outcomes = torch.cuda.get_device_name(), ceilings.measure(), []
        print(f"{card} {rates}. A ratio is the peer's time over Lockstep's.")
        for contest in contests:
            outcomes.append(contest.time(rates, given.passes, given.rest))
            print("", *table(outcomes[-1]), sep="\n", flush=True)
            if given.json:
                report = {"card": card, "torch": str(torch.__version__), "ceilings": rates, "contests": outcomes}
                given.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    return int(not all(outcome.passed for outcome in outcomes))
