"""Where a GPU's time goes, kernel by kernel; and whether anything is compiled or recorded meanwhile."""

import json
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lockstep.runner.runner import Runner
from lockstep.system.processes import frozen_heap

_NUM_SHOWN = 32


class Span(NamedTuple):
    start: float  # Microseconds.
    end: float
    name: str


@dataclass(frozen=True)
class Profile:
    """Kernels overlap, so each is charged only for the time by which it outlasts those that began before it."""

    num_steps: int
    microseconds: dict[str, float]
    calls: Counter[str]
    idle_share: float  # Of the time, without its first quarter, in which the host is not yet ahead of the GPU.

    @classmethod
    def of(cls, spans: Iterable[Span], num_steps: int) -> "Profile":
        ordered = sorted(spans)
        now = ordered[0].start
        last = max(span.end for span in ordered)
        settled = now + (last - now) / 4
        idle = 0.0
        microseconds = dict.fromkeys((span.name for span in ordered), 0.0)
        for start, end, name in ordered:
            idle += max(start - max(now, settled), 0)
            microseconds[name] += max(end - max(start, now), 0)
            now = max(now, end)
        return cls(num_steps, microseconds, Counter(span.name for span in ordered), idle / (last - settled))

    def table(self) -> Iterator[str]:
        def row(calls: int, time: float, name: str) -> str:
            steps = self.num_steps
            return f"{calls / steps:7.1f}{time / calls:10.1f}{time / steps:11.1f}{time / total:7.1%}  {name}"

        total = sum(self.microseconds.values())
        names = sorted(self.microseconds, key=lambda name: self.microseconds[name], reverse=True)
        yield "  calls   us each  us in all  share  kernel, grid and shared memory"
        yield from (row(self.calls[name], self.microseconds[name], name) for name in names[:_NUM_SHOWN])
        rest = names[_NUM_SHOWN:]
        if rest:
            num_calls = sum(self.calls[name] for name in rest)
            yield row(num_calls, sum(self.microseconds[name] for name in rest), "others")
        yield row(self.calls.total(), total, f"all; the GPU is idle for {self.idle_share:.1%} of the time")


def profile(step: Callable[[], object], num_steps: int) -> Profile:
    torch.cuda.synchronize()
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # Between cycles, and there is only one.
    # The profiler imports so much that one collection of it would leave the GPU idle for 50 ms.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler, frozen_heap():
        for _ in range(num_steps):
            step()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:  # Only the exported trace has the grids.
        profiler.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json", encoding="utf-8") as file:
            events = json.load(file)["traceEvents"]
    spans = (
        Span(event["ts"], event["ts"] + event["dur"], _label(event["name"], event["args"]))
        for event in events
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    )
    return Profile.of(spans, num_steps)


def _label(name: str, launch: dict[str, Any]) -> str:
    if "at::" in name or "cub::" in name:
        return "PyTorch's kernels"
    if "grid" not in launch:
        return name
    return f"{name.removeprefix('void ')[:60]} {launch['grid']} {launch.get('shared memory', 0) >> 10} KB"


@contextmanager
def late_work(runner: Runner) -> Iterator[list[str]]:
    """Lists the kernels that are compiled or loaded, and the graphs recorded, inside it."""
    late: list[str] = []
    counts: dict[str, Callable[[], int]] = {"a graph": lambda: sum(phase.num_recorded for phase in runner.phases)}
    with ExitStack() as stack:
        if runner.ops.name == "cuda":
            from triton import knobs

            from lockstep.ops.cuda.hopper import driver

            stack.enter_context(knobs.runtime.scope())
            knobs.runtime.jit_cache_hook = lambda fn, **details: late.append(fn.name)
            counts["a CUDA C++ kernel"] = driver.num_loaded
        before = {name: count() for name, count in counts.items()}
        yield late
    for name, count in counts.items():
        late += [name] * (count() - before[name])
