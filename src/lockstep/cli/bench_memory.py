"""`lockstep bench memory`."""

import os
import tempfile
import time
from pathlib import Path

from lockstep.bench.shapes import SHAPES, write_config
from lockstep.cli.resolve import build
from lockstep.cli.serve import make_parser, read_fields
from lockstep.protocol.errors import SettingsError
from lockstep.protocol.settings import Settings
from lockstep.system.memory import gigabytes

_TOLERANCE = 0.03  # Of the GPU's memory.


def run(name: str, summary: str, arguments: list[str]) -> int:
    """The exit status is 1 if the measured peak is far from the plan's."""
    parser = make_parser(f"lockstep bench {name}", summary)
    parser.add_argument("--shape", choices=SHAPES, help="A published model's dimensions, with dummy weights.")
    with tempfile.TemporaryDirectory() as folder:
        if shape := getattr(parser.parse(arguments), "shape", None):
            arguments = [str(write_config(shape, Path(folder))), *arguments, "--load-format", "dummy"]
        return _compare(build(Settings, read_fields(parser, arguments, os.environ)))


def _compare(settings: Settings) -> int:
    from lockstep.bench import steps  # These import PyTorch, which `--help` does not need.
    from lockstep.bench.memory import run_worst_step, watch_peak
    from lockstep.startup.device import place_rank, resolve_device
    from lockstep.startup.memory.forecast import forecast

    device, _ = place_rank(resolve_device(settings), 0)
    if device.type != "cuda":
        raise SettingsError("this measures the memory of a GPU, and the run would be on the CPU")
    with watch_peak(device) as peak:
        began = time.monotonic()
        core, _ = steps.start(settings)
        launch_seconds = time.monotonic() - began
        step = run_worst_step(core)
    planned = forecast(settings, peak.total_bytes)
    assert planned.plan is not None
    error = (peak.used_bytes - planned.plan.peak_bytes) / peak.total_bytes
    print(f"Started in {launch_seconds:.0f} s, with {core.info.settings.max_total_tokens:,} tokens of cache.")
    print(
        f"Worst step: {step.prompt_rows:,} prompt rows beside {step.num_verifying} requests with {step.depth} drafts."
    )
    print(f"Peak: {gigabytes(peak.used_bytes)} measured, {gigabytes(planned.plan.peak_bytes)} planned.")
    print(f"The difference is {error:+.1%} of the GPU's {gigabytes(peak.total_bytes)}.")
    return 0 if abs(error) <= _TOLERANCE else 1
