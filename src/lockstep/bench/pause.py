"""`--pause`, which lets a benchmark compile and load while the machine is still busy."""

import sys

PAUSE_HELP = "Once all is compiled and loaded, wait for a line on standard input before timing."


def pause() -> None:
    print("Ready. Press Enter when the machine is quiet.", file=sys.stderr, flush=True)
    sys.stdin.readline()
