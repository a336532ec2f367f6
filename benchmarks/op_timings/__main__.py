"""`python -m benchmarks.op_timings`."""

import re
import statistics
import sys

import torch

from benchmarks.op_timings.blocks import BLOCK_WORKLOADS
from benchmarks.op_timings.workloads import NUM_CALLS, PREFILL_ROWS, WORKLOADS, Inputs, Workload
from lockstep.cli import run_command
from lockstep.cli.command_parser import CommandParser, positive
from lockstep.ops import load_ops
from lockstep.ops.interface import Ops

PROG = "python -m benchmarks.op_timings"


def microseconds(ops: Ops, workload: Workload, num_calls: int) -> float:
    """The time of one call, in the median of five replays."""

    def work() -> None:
        for index in range(num_calls):
            workload.call(index)

    workload.call(0)
    replay = ops.record(work)
    events = [torch.Event(ops.device, enable_timing=True) for _ in range(6)]
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.Event.elapsed_time, events, events[1:])) * 1e3 / num_calls


def run(arguments: list[str]) -> int:
    parser = CommandParser(PROG, "Time each of Lockstep's GPU ops alone, at published dimensions.")
    parser.add_argument("pattern", nargs="?", default="", help="A regular expression for the names to run.")
    parser.add_argument("--rows", type=positive, nargs="+", default=[1, 4, 32, 4096], help="Default: 1 4 32 4096.")
    flags = parser.parse(arguments)
    workloads = WORKLOADS | BLOCK_WORKLOADS
    try:
        names = [name for name in workloads if re.search(flags.pattern, name)]
    except re.error as error:
        parser.error(f"{flags.pattern!r} is not a regular expression: {error}")
    if not names:
        parser.error(f"{flags.pattern!r} matches none of {', '.join(workloads)}")
    if not torch.cuda.is_available():
        parser.error("the ops are timed on a GPU, and PyTorch finds none")

    ops = load_ops("cuda", torch.device("cuda"), torch.bfloat16)
    print(f"{ops.hardware}\n{'':24}{'rows':>6}{'us':>10}{'TB/s':>7}{'TFLOP/s':>9}")
    for name in names:
        for num_rows in flags.rows:
            workload = workloads[name](Inputs(ops, num_rows))
            time = microseconds(ops, workload, NUM_CALLS if num_rows < PREFILL_ROWS else 2)
            rates = f"{workload.num_bytes / time / 1e6:7.2f}{workload.flops / time / 1e6:9.0f}"
            print(f"{name:24}{num_rows:6}{time:10.1f}{rates}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(PROG, run, sys.argv[1:]))
