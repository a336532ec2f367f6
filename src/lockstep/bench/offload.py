"""A server with experts in host memory, and the rates at which the cores and the bus can read that memory."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct

from lockstep.bench import floor
from lockstep.client.connection import Connection
from lockstep.client.errors import ServerError
from lockstep.client.generation import GENERATE, generate
from lockstep.experts.pinned import pinned
from lockstep.protocol.messages import MAX_BIASES, OffloadStats

_PROBE_BYTES = 1 << 30
_TEMPERATURE = 1000.0  # So high that the model's logits have no say in what is drawn.
_LAG_STEPS = 2  # The server's counts are this many steps behind.


@dataclass(frozen=True, kw_only=True)
class Sizes:
    vocab_size: int
    output_tokens: int
    batch_size: int
    prompt_tokens: int
    skew: float
    num_skewed_rounds: int


@dataclass(frozen=True)
class Round:
    name: str
    tokens_per_second: float
    host_share: float  # Of the experts that were read.
    cpu_share: float  # Of those that were read from the host.
    host_bytes_per_second: float
    num_swaps: int


class _State(Struct):
    offload: OffloadStats | None = None


class _Info(Struct):
    internal_states: list[_State]
    device: str
    base_gpu_id: int


async def first_device(server: Connection) -> torch.device:
    info = await server.fetch("/get_server_info", _Info)
    return torch.device("cuda", info.base_gpu_id) if info.device == "cuda" else torch.device("cpu")


def host_bandwidths(device: torch.device) -> dict[str, float]:
    """Bytes per second from host memory, by each way of reading it. A server leaves no room for this on its GPU."""
    ways = {"the cores": floor.read_bandwidth(torch.device("cpu"))}
    if device.type != "cuda":
        return ways
    from lockstep.bench import ceilings  # Needs Triton.

    with torch.cuda.device(device):
        return ways | ceilings.bus_bandwidths(pinned(_PROBE_BYTES, device))


async def read_stats(server: Connection) -> OffloadStats:
    info = await server.fetch("/get_server_info", _Info)
    stats = info.internal_states[0].offload
    if not stats:
        raise ServerError("every expert is on the device: give a larger model, or --cpu-offload-gb")
    return stats


async def measure(server: Connection, sizes: Sizes) -> AsyncIterator[Round]:
    """The token chooses the experts, so evenly drawn tokens route uniformly and tokens drawn by Zipf's law do not."""
    rng = random.Random(0)
    vocabulary = range(sizes.vocab_size)

    async def ask(prompt_tokens: int, output_tokens: int, **params: Any) -> None:
        params |= {"max_tokens": output_tokens, "temperature": _TEMPERATURE, "seed": rng.getrandbits(32)}
        await generate(server, GENERATE, rng.choices(vocabulary, k=prompt_tokens), params | {"ignore_eos": True})

    async def timed(name: str, requests: Sequence[tuple[int, int]], **params: Any) -> Round:
        before = await read_stats(server)
        began = time.perf_counter()
        await asyncio.gather(*(ask(*request, **params) for request in requests))
        seconds = time.perf_counter() - began
        await ask(1, _LAG_STEPS, **params)  # Brings the counts up to date. It is in them, and so in their time.
        counted_seconds = time.perf_counter() - began
        after = await read_stats(server)
        num_tokens = sum(max(prompt_tokens, output_tokens) for prompt_tokens, output_tokens in requests)
        num_host_reads = after.num_host_reads - before.num_host_reads
        return Round(
            name=name,
            tokens_per_second=num_tokens / seconds,
            host_share=num_host_reads / (after.num_reads - before.num_reads),
            cpu_share=(after.num_cpu_reads - before.num_cpu_reads) / max(num_host_reads, 1),
            host_bytes_per_second=(after.host_read_bytes - before.host_read_bytes) / counted_seconds,
            num_swaps=after.num_swaps - before.num_swaps,
        )

    await ask(1, 4 * _LAG_STEPS)
    yield await timed("decode, uniform", [(1, sizes.output_tokens)])
    each = max(sizes.output_tokens // sizes.batch_size, 2)
    yield await timed(f"{sizes.batch_size} at once, uniform", [(1, each)] * sizes.batch_size)
    yield await timed(f"prefill of {sizes.prompt_tokens}", [(sizes.prompt_tokens, 1)])
    favourites = rng.sample(vocabulary, min(MAX_BIASES, sizes.vocab_size))
    bias = {token: _TEMPERATURE * (50 - sizes.skew * math.log(rank)) for rank, token in enumerate(favourites, 1)}
    for index in range(sizes.num_skewed_rounds):
        yield await timed(f"decode, skewed, round {index + 1}", [(1, sizes.output_tokens)], logit_bias=bias)
