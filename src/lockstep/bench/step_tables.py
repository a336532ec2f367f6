"""The tables of `lockstep bench decode` and `prefill`, printed row by row as they are measured."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lockstep.bench import floor, steps, trace
from lockstep.bench.http_driver import HttpDriver
from lockstep.bench.shard import Echo
from lockstep.bench.steps import DirectDriver, Load
from lockstep.engine.core import Core

_NUM_PROFILED_STEPS = 16


def decoding(core: Core, driver: DirectDriver | HttpDriver, loads: Sequence[Load], num_rounds: int, echo: Echo) -> None:
    device = core.runner.ops.device
    bandwidth = floor.read_bandwidth(device)
    print(f"{core.info.fingerprint}, reading {bandwidth / 1e9:.1f} GB/s")
    print("batch  rows  step ms  weights GB  experts  floor ms  of floor")
    late = []
    for load in loads:
        with trace.late_work(core.runner) as seen:
            timings = [driver.time(load) for _ in range(num_rounds)]
        late += seen
        seconds = statistics.median(timing.seconds for timing in timings)
        step = steps.count_decoding(core, load, echo)
        floor_seconds = step.weight_bytes / bandwidth
        line = (
            f"{load.batch_size:5} {timings[0].rows:5.1f} {seconds * 1e3:8.3f} {step.weight_bytes / 1e9:11.3f} "
            f"{step.experts_per_layer:8.1f} {floor_seconds * 1e3:9.3f} {floor_seconds / seconds:9.1%}"
        )
        if step.num_messages:
            line += f"  one rank, without its {step.num_messages:.0f} messages of {step.message_bytes / 1e6:.2f} MB"
        if core.info.settings.attn_dp_size > 1:  # Each rank reads a cache of its own.
            with_cache = (step.weight_bytes + step.cache_bytes) / bandwidth / seconds
            line += f"; with {step.cache_bytes / 1e9:.3f} GB of cache, {with_cache:.1%} of the floor"
        print(line, flush=True)
    if device.type == "cuda":
        print(f"compiled or recorded while serving: {', '.join(late) or 'nothing'}")


def prefill(core: Core, sizes: Sequence[int], num_rounds: int) -> None:
    title = core.info.fingerprint
    header = " tokens  seconds  tokens/s  weight TFLOP  attention TFLOP"
    if core.runner.ops.device.type == "cuda":
        from lockstep.bench.ceilings import matmul_rate  # Needs Triton.

        rate = matmul_rate(torch.bfloat16)
        title += f", multiplying at {rate / 1e12:.0f} TFLOP/s"
        header += "  of that rate  scratch GB"
    print(title, header, sep="\n")
    for num_tokens in sizes:
        tally = steps.count_prefill(core, num_tokens)
        rounds = sorted(steps.time_prefill(core, num_tokens) for _ in range(num_rounds))
        seconds, scratch = rounds[num_rounds // 2]
        line = (
            f"{num_tokens:7} {seconds:8.3f} {num_tokens / seconds:9.0f} {tally.weight_flops / 1e12:13.3f} "
            f"{tally.attention_flops / 1e12:16.3f}"
        )
        if scratch is not None:
            line += f" {(tally.weight_flops + tally.attention_flops) / seconds / rate:13.1%} {scratch / 1e9:11.2f}"
        print(line, flush=True)


def profiles(
    core: Core, driver: DirectDriver | HttpDriver, loads: Sequence[Load], prefill_sizes: Sequence[int]
) -> None:
    """After all timing: the profiler slows launches for the rest of the process's life."""
    for load in loads:
        with driver.decoding(replace(load, num_steps=_NUM_PROFILED_STEPS)) as step:
            profile = trace.profile(step, _NUM_PROFILED_STEPS)
        depth = "auto" if load.depth is None else load.depth
        print(f"\nA step at batch {load.batch_size}, depth {depth}", *profile.table(), sep="\n", flush=True)
    for num_tokens in prefill_sizes:
        profile = trace.profile(partial(steps.time_prefill, core, num_tokens), 1)
        print(f"\nPrefill of {num_tokens} tokens", *profile.table(), sep="\n", flush=True)
