"""An update from the disk beside the start that loaded the same files: `python -m benchmarks.weight_update`."""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from lockstep.bench.shapes import SHAPES, write_config
from lockstep.cli import run_command
from lockstep.cli.arguments import Parser
from lockstep.cli.flags import ENGINE_FLAGS
from lockstep.cli.resolve import build, resolve
from lockstep.engine.core import Core
from lockstep.parallel.layout import Layout
from lockstep.protocol.errors import EngineError
from lockstep.protocol.rollouts import UpdateFromDisk
from lockstep.protocol.settings import Settings
from lockstep.startup.declare import declare_models
from lockstep.startup.device import resolve_device
from lockstep.updates.updater import Updater
from lockstep.weights.checkpoint import Source
from lockstep.weights.sources.dummy import make_up

PROG = "python -m benchmarks.weight_update"
_NUM_FILES = 8


def write_weights(settings: Settings, seed: int) -> int:
    """Random tensors into the model's folder, over those that are there. Returns their bytes."""
    models = declare_models(replace(settings, load_format="dummy"), Layout())
    sources = list({source.name: source for plan in models.weight_plans for source in plan.sources}.values())

    def values(source: Source) -> torch.Tensor:
        return make_up(replace(source, name=f"{source.name} {seed}"), torch.device(settings.device)).cpu().contiguous()

    def write(index: int) -> None:
        tensors = {source.name: values(source) for source in sources[index::_NUM_FILES]}
        save_file(tensors, Path(settings.model_path) / f"model-{index}.safetensors")

    with ThreadPoolExecutor(_NUM_FILES) as threads:
        list(threads.map(write, range(_NUM_FILES)))
    return sum(source.nbytes for source in sources)


def time_update(core: Core) -> float:
    updater = Updater(core.rank)
    began = time.perf_counter()
    if failure := updater.perform(UpdateFromDisk(core.info.settings.model_path)):
        raise EngineError(failure.message)
    if updater.fingerprint == core.info.fingerprint:
        raise EngineError("the update changed no weight")
    return time.perf_counter() - began


def count_recordings(core: Core) -> int:
    return sum(phase.num_recorded for phase in core.runner.phases)


def run(arguments: list[str]) -> int:
    summary = "Time a start from a random checkpoint in the temporary folder, and an update of all its matrices."
    parser = Parser(PROG, "%(prog)s [--shape NAME] [flags]", summary, ENGINE_FLAGS)
    parser.add_argument("--shape", choices=SHAPES, default="v2-lite", help="A published model's dimensions.")
    given = parser.read(arguments)
    with tempfile.TemporaryDirectory() as folder:
        given["model_path"] = str(write_config(given["shape"], Path(folder)))
        settings = resolve_device(build(Settings, resolve(given, os.environ)))
        num_bytes = write_weights(settings, seed=0)
        began = time.perf_counter()
        core = Core(settings)
        start_seconds = time.perf_counter() - began
        num_recorded = count_recordings(core)
        write_weights(settings, seed=1)
        update_seconds = time_update(core)
    print(f"{num_bytes / 1e9:.1f} GB: started in {start_seconds:.1f} s, updated in {update_seconds:.1f} s")
    print(f"recordings made by the update: {count_recordings(core) - num_recorded}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(PROG, run, sys.argv[1:]))
