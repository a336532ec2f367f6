"""`lockstep bench`."""

import argparse
from importlib import import_module

from lockstep.cli import COMMANDS

# A benchmark's module has `run(name, summary, arguments) -> int`. Only the chosen one is imported.
_BENCHMARKS = {
    "send-one": ("bench_send_one", "Send a server one prompt, and report its speed and accept length."),
    "serving": ("bench_serving", "Load a server at a request rate or a concurrency, or sweep either."),
    "offload": ("bench_offload", "Serve with experts in host memory, against the floor that reading them sets."),
    "speculation": ("bench_speculation", "Compare fixed depths and the automatic one, by kind of content."),
    "decode": (
        "bench_engine",
        "Time decoding steps, or with a drafter verify steps, against the floor that memory bandwidth sets.",
    ),
    "prefill": (
        "bench_engine",
        "Time one prompt to its first token: on a GPU, against the card's matmul rate and with its peak memory.",
    ),
    "cache": ("bench_engine", "Time one prompt to its first token: computed, and from each tier of the prefix cache."),
    "memory": ("bench_memory", "Run one rank's worst step on a GPU, and compare its peak memory with the plan."),
    "launch": ("bench_launch", "Start a server, and time it from launch to first token."),
}


def run(arguments: list[str]) -> int:
    chooser = argparse.ArgumentParser("lockstep bench", description=COMMANDS["bench"])
    names = chooser.add_subparsers(dest="name", required=True, metavar="BENCHMARK")
    for name, (_, summary) in _BENCHMARKS.items():
        names.add_parser(name, help=summary)
    name = chooser.parse_args(arguments[:1]).name
    module, summary = _BENCHMARKS[name]
    status: int = import_module(f"lockstep.cli.{module}").run(name, summary, arguments[1:])
    return status
