import sys

from benchmarks.versus.command import PROG, run
from lockstep.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command(PROG, run, sys.argv[1:]))
