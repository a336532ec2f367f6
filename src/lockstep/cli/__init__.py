"""The `lockstep` command."""

import argparse
import errno
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module

import lockstep
from lockstep.protocol.errors import LockstepError, SettingsError

# A command is a module of this package with `run(arguments: list[str]) -> int`. Only the chosen one is imported.
COMMANDS = {
    "serve": "Serve a model over HTTP, with SGLang's flags and routes.",
    "plan": "Show how a model and its cache would fit in memory, from its config alone.",
    "generate": "Complete one prompt without a server.",
    "verify": "Check that speculation, batching and caching change no reply; or compare two servers.",
    "eval": "Score a server on GSM8K, MMLU, GPQA, LongBench v2 or AIME, or compare two runs.",
    "bench": "Measure a server's speed, or the engine's against the hardware's floor.",
}
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="lockstep", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"lockstep {lockstep.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command

    def import_and_run(rest: list[str]) -> int:
        status: int = import_module(f"lockstep.cli.{command}").run(rest)
        return status

    return run_command(f"lockstep {command}", import_and_run, arguments[1:])


def run_command(prog: str, run: Callable[[list[str]], int], arguments: list[str]) -> int:
    """Prints an error as one line. Returns the exit status: 2 for a bad flag, 1 for any other failure."""
    try:
        status = run(arguments)
        print(end="", flush=True)
        return status
    except LockstepError as error:
        print(f"{prog}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except OSError as error:
        if error.errno not in _WRITE_ERRORS:
            raise
        print(f"{prog}: error: cannot write {error.filename or 'its output'}: {error.strerror}", file=sys.stderr)
        with suppress(OSError):
            sys.stdout.close()  # Or Python would try again as it exits.
        return 1
    except KeyboardInterrupt:
        return 130
