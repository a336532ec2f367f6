"""What this GPU can do, measured in short bursts: every floor is taken from these rates."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl

REST_SECONDS = 0.12  # Before each burst. Under steady load the power limit lowers the clock, by a third in a matmul.
_BURST_MILLISECONDS = 10
_SIDE = 8192


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    bf16_flops: float  # Per second.
    fp8_flops: float

    def __str__(self) -> str:
        return (
            f"reads {self.bytes_per_second / 1e12:.2f} TB/s, multiplies at {self.bf16_flops / 1e12:.0f} TFLOP/s "
            f"in BF16 and {self.fp8_flops / 1e12:.0f} in FP8"
        )

    def seconds(self, num_bytes: float, flops: float, *, fp8: bool = False) -> float:
        return max(num_bytes / self.bytes_per_second, flops / (self.fp8_flops if fp8 else self.bf16_flops))


class Burst:
    """Calls recorded back to back in one CUDA graph."""

    def __init__(self, calls: Sequence[Callable[[], object]]) -> None:
        self._calls = calls  # The calls own what the graph points to.
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for call in calls:
                call()
        with torch.cuda.graph(self._graph, stream=stream):
            for call in calls:
                call()
        self._num_replays = max(3, min(15, int(_BURST_MILLISECONDS / self._milliseconds(1))))

    def seconds(self, rest_seconds: float = REST_SECONDS) -> float:
        """Of one call, in the median replay."""
        time.sleep(rest_seconds)
        return self._milliseconds(self._num_replays) / 1e3 / len(self._calls)

    def _milliseconds(self, num_replays: int) -> float:
        events = [torch.Event("cuda", enable_timing=True) for _ in range(num_replays + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        return statistics.median(map(torch.Event.elapsed_time, events, events[1:]))


@triton.jit
def _read(values, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(values + block * BLOCK + tl.arange(0, BLOCK))))


def _fastest(calls: Sequence[Callable[[], object]]) -> float:
    return min(Burst([call] * 2).seconds() for call in calls)


def read_bandwidth() -> float:
    """Bytes per second, over 2 GiB."""
    values = torch.randint(1 << 30, (1 << 29,), dtype=torch.int32, device="cuda")
    sums = values.new_empty(len(values) // 4096)
    return values.nbytes / _fastest(
        [partial(_read[(len(values) // block,)], values, sums, block, num_warps=8) for block in (4096, 16384)]
    )


def bus_bandwidths(host: torch.Tensor) -> dict[str, float]:
    """Bytes per second from a pinned uint8 buffer, by each of the two ways in which a GPU can take them."""
    values = host.view(torch.int32)
    part = torch.empty_like(host[: len(host) // 4], device="cuda")
    sums = torch.empty(len(values) // 4096, dtype=torch.int32, device="cuda")
    return {
        "copy": part.nbytes / _fastest([partial(part.copy_, host[: len(part)], non_blocking=True)]),
        "kernel": host.nbytes / _fastest([partial(_read[(len(sums),)], values, sums, 4096, num_warps=8)]),
    }


def matmul_rate(dtype: torch.dtype) -> float:
    """cuBLAS's FLOPs per second on random square matrices."""
    a, b = torch.randn(2, _SIDE, _SIDE, dtype=torch.bfloat16, device="cuda").to(dtype)
    calls = [partial(torch.mm, a, b.T)]
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device="cuda")
        scaled = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
        calls = [partial(scaled, use_fast_accum=fast) for fast in (False, True)]
    return 2 * _SIDE**3 / _fastest(calls)


def measure() -> Ceilings:
    return Ceilings(read_bandwidth(), matmul_rate(torch.bfloat16), matmul_rate(torch.float8_e4m3fn))
