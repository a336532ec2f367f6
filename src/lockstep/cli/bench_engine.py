"""`lockstep bench decode`, `prefill` and `cache`, which run the engine in this process."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lockstep.bench.pause import PAUSE_HELP, pause
from lockstep.bench.shapes import SHAPES, write_config
from lockstep.cli.arguments import Parser
from lockstep.cli.flags import ENGINE_FLAGS, count
from lockstep.cli.resolve import build, resolve
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.system.processes import frozen_heap


def run(name: str, summary: str, arguments: list[str]) -> int:
    usage = "%(prog)s (--model-path MODEL | --shape NAME) [flags]"
    parser = Parser(f"lockstep bench {name}", usage, summary, ENGINE_FLAGS)
    parser.add_argument("--shape", choices=SHAPES, help="A published model's dimensions, with dummy weights.")
    parser.add_argument("--rounds", type=positive_count, default=3, help="The median round is reported. Default: 3.")
    parser.add_argument("--profile", action="store_true", default=False, help="List a GPU's kernels and its idle time.")
    parser.add_argument("--pause", action="store_true", default=False, help=PAUSE_HELP)
    with tempfile.TemporaryDirectory() as folder:
        _BENCHMARKS[name](parser, arguments, Path(folder))
    return 0


def positive_count(text: str) -> int:
    if count(text) < 1:
        raise ValueError(text)
    return count(text)


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise ValueError(text)
    return float(text)


def size_and_depth(text: str) -> tuple[int, int | None]:
    size, colon, depth = text.partition(":")
    if not colon:
        return positive_count(size), None
    if not depth.isdecimal():
        raise ValueError(text)
    return positive_count(size), int(depth)


def _read(parser: Parser, arguments: list[str], folder: Path) -> tuple[dict[str, Any], Settings]:
    given = parser.read(arguments)
    if "speculative_config" not in given:
        given.setdefault("speculative_algorithm", "NONE")
        given.setdefault("speculative_ngram_min_match", 1)  # So that every step has its drafts.
    if "shape" in given:
        given |= {"model_path": str(write_config(given["shape"], folder)), "load_format": "dummy"}
    fields = resolve(given, os.environ)

    from lockstep.startup.device import resolve_device  # Imports PyTorch, which `--help` does not need.

    settings = build(Settings, fields)
    if fields["profile"] and resolve_device(settings).device != "cuda":
        raise SettingsError("--profile lists the kernels of a GPU, and this run is on the CPU")
    return fields, settings


def _decode(parser: Parser, arguments: list[str], folder: Path) -> None:
    batches = "Each SIZE, or SIZE:DEPTH to fix the number of drafts in a step. Default: 1."
    parser.add_argument("--batch-sizes", type=size_and_depth, nargs="+", default=[(1, None)], help=batches)
    parser.add_argument("--prompt-tokens", type=positive_count, default=256, help="Default: 256.")
    parser.add_argument("--steps", type=positive_count, default=64, help="Timed steps in a round. Default: 64.")
    parser.add_argument("--http", action="store_true", default=False, help="Time streaming clients of the server.")
    parser.add_argument(
        "--prefill-tokens", type=positive_count, nargs="+", default=[], help="Then `bench prefill` these sizes."
    )
    sharing = "Then put this share of each batch under a JSON schema, and give the speed that the others keep."
    parser.add_argument("--schema-share", type=share, default=None, help=sharing)
    fields, settings = _read(parser, arguments, folder)

    from lockstep.bench import schemas, step_tables, steps
    from lockstep.bench.http_driver import HttpDriver

    core, echo = steps.start(settings)
    deepest = core.info.settings.speculative_num_steps or 0
    if any((depth or 0) > deepest for _, depth in fields["batch_sizes"]):
        raise SettingsError(f"--batch-sizes: the depth goes up to {deepest}; see --speculative-num-steps")
    loads = [steps.Load(size, fields["prompt_tokens"], fields["steps"], depth) for size, depth in fields["batch_sizes"]]
    with ExitStack() as stack:
        front_end = ["-m", "lockstep.cli.bench_front_end", msgspec.json.encode(settings).decode()]
        driver = HttpDriver(stack, core, front_end) if fields["http"] else steps.DirectDriver(core)
        stack.enter_context(frozen_heap())  # As in a server.
        if fields["pause"]:
            pause()
        step_tables.decoding(core, driver, loads, fields["rounds"], echo)
        if fields["schema_share"]:
            schemas.print_table(core, loads, fields["schema_share"], fields["rounds"])
        if fields["prefill_tokens"]:
            step_tables.prefill(core, fields["prefill_tokens"], fields["rounds"])
        if fields["profile"]:
            step_tables.profiles(core, driver, loads, fields["prefill_tokens"])


def _prefill(parser: Parser, arguments: list[str], folder: Path) -> None:
    parser.add_argument("--prompt-tokens", type=positive_count, nargs="+", default=[2048], help="Default: 2048.")
    fields, settings = _read(parser, arguments, folder)

    from lockstep.bench import step_tables, steps

    core, _ = steps.start(settings)
    if fields["pause"]:
        pause()
    step_tables.prefill(core, fields["prompt_tokens"], fields["rounds"])
    if fields["profile"]:
        step_tables.profiles(core, steps.DirectDriver(core), [], fields["prompt_tokens"])


def _cache(parser: Parser, arguments: list[str], folder: Path) -> None:
    parser.add_argument("--prompt-tokens", type=positive_count, nargs="+", default=[131072], help="Default: 128Ki.")
    fields, settings = _read(parser, [*arguments, "--enable-hierarchical-cache"], folder)
    if fields["profile"]:
        raise SettingsError("--profile is for `bench decode` and `bench prefill`")
    if settings.max_total_tokens is None:  # Or the host tier would be a multiple of all the device's memory.
        settings = replace(settings, max_total_tokens=2 * max(fields["prompt_tokens"]))
    settings = replace(settings, max_running_requests=settings.max_running_requests or 1)

    from lockstep.bench import cache, steps

    core, _ = steps.start(settings)
    if fields["pause"]:
        pause()
    with frozen_heap():  # As in a server.
        cache.print_table(core, fields["prompt_tokens"], fields["rounds"])


_BENCHMARKS: dict[str, Callable[[Parser, list[str], Path], None]] = {
    "decode": _decode,
    "prefill": _prefill,
    "cache": _cache,
}
