"""Two servers of one model, measured in alternating rounds so that a change in the machine's load meets both."""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from benchmarks.versus import divergence
from lockstep.bench.bandwidth import ReadProbe
from lockstep.bench.server_process import ServerProcess
from lockstep.client.connection import Address, Connection, connect
from lockstep.client.errors import ServerError
from lockstep.client.generation import COMPLETIONS, Generation, generate

_OPENINGS = (
    "The history of the printing press begins in",
    'def merge_sorted(left, right):\n    """Merge two sorted lists into one."""\n',
    "Question: A train travels 120 km in 1.5 hours, then 80 km in one hour. What is its average speed?\nAnswer:",
    "Once upon a time, in a village at the edge of a great forest,",
    "Photosynthesis is the process by which",
    "Dear hiring manager,\n\nI am writing to apply for",
    "To make a simple tomato soup, you will need",
    "The main difference between TCP and UDP is",
)
_POLL_SECONDS = 0.05
_LAUNCH_SECONDS = 600
_SETTLE_SECONDS = 0.1  # For the other server's threads to stop spinning.
_BATCH_SIZE = 8
_BATCH_PROMPT_TOKENS = 8
_BATCH_OUTPUT_TOKENS = 32


@dataclass(frozen=True)
class Server:
    address: Address
    command: str | None = None  # Starts it. Without one it must be running.


@dataclass(frozen=True, kw_only=True)
class Sizes:
    num_rounds: int
    prompt_tokens: int
    output_tokens: int
    num_scored_tokens: int


@dataclass
class Figures:
    """Rates are in tokens per second, one for each round."""

    name: str
    decode: list[float] = field(default_factory=list)
    prefill: list[float] = field(default_factory=list)
    batch: list[float] = field(default_factory=list)
    bandwidth: list[float] = field(default_factory=list)  # Of this machine, in bytes per second, if it runs here.
    verify_steps: list[float] = field(default_factory=list)  # The cost of a verify step, in single steps.
    verify_rows: float = 0
    launch_seconds: float | None = None
    peak_bytes: int | None = None
    divergence: float | None = None


class _Tokens(Struct):
    tokens: list[int]


@dataclass(frozen=True)
class _OpenServer:
    connection: Connection
    process: ServerProcess | None
    figures: Figures


def address_of(url: str) -> Address:
    # llama.cpp may close a connection after a stream, just as the next request is sent down it.
    return Address(url=url.rstrip("/").removesuffix("/v1"), keep_alive=False)


async def compare(
    ours: Server, peer: Server, sizes: Sizes, float32: Server | None = None, speculating: Server | None = None
) -> tuple[Figures, Figures]:
    async with AsyncExitStack() as stack:
        our_side = await _open(stack, ours)
        peer_side = await _open(stack, peer)
        sides = (our_side, peer_side)
        verifier = await _open(stack, speculating) if speculating else None
        openings = [await _tokenize(our_side.connection, text) for text in _OPENINGS]
        words = [token for opening in openings for token in opening]
        rng = random.Random()
        probe = ReadProbe() if ours.command else None
        for _ in range(sizes.num_rounds):
            if probe:
                our_side.figures.bandwidth.append(probe.bytes_per_second())
            # Fresh prompts, which no prefix cache holds from an earlier round or run.
            prompt = rng.choices(words, k=sizes.prompt_tokens)
            batch = [rng.choices(words, k=_BATCH_PROMPT_TOKENS) for _ in range(_BATCH_SIZE)]
            for side in sides:
                await _time_round(side.connection, side.figures, prompt, batch, sizes.output_tokens)
            if verifier:
                await _time_verifying(
                    our_side.connection, verifier.connection, our_side.figures, prompt, sizes.output_tokens
                )
        for side in sides:
            if side.process:
                side.figures.peak_bytes = side.process.peak_bytes()
        if float32:
            reference = await _open(stack, float32)
            await _score(reference.connection, sides, openings, math.ceil(sizes.num_scored_tokens / len(openings)))
        return our_side.figures, peer_side.figures


async def _tokenize(server: Connection, text: str) -> list[int]:
    reply = await server.fetch("/tokenize", _Tokens, {"prompt": text})
    return reply.tokens


async def _answers(address: Address) -> bool:
    try:
        async with connect(address, num_retries=0):
            return True
    except ServerError:
        return False


async def _open(stack: AsyncExitStack, server: Server) -> _OpenServer:
    """Starts the server if it has a command, and waits for its first token."""
    if server.command and await _answers(server.address):
        raise ServerError(f"{server.address.url} answers already, so the server that is launched would not be measured")
    process = stack.enter_context(ServerProcess(server.command)) if server.command else None
    while True:
        try:
            connection = await stack.enter_async_context(connect(server.address, num_retries=0))
            await generate(connection, COMPLETIONS, _OPENINGS[0], {"max_tokens": 1})
            break
        except ServerError as error:
            if not process or not error.is_transient or time.perf_counter() > process.began + _LAUNCH_SECONDS:
                raise
            process.check()
            await asyncio.sleep(_POLL_SECONDS)
    figures = Figures(connection.served.fingerprint or connection.served.owner or server.address.url)
    if process:
        figures.launch_seconds = time.perf_counter() - process.began
    return _OpenServer(connection, process, figures)


async def stream_tokens(server: Connection, prompt: list[int], num_tokens: int, **params: Any) -> Generation:
    """Exactly so many tokens, which are greedy unless `params` has a temperature."""
    params.setdefault("temperature", 0)
    params |= {"max_tokens": num_tokens, "ignore_eos": True}
    reply = await generate(server, COMPLETIONS, prompt, params, stream=True)
    if reply.output_tokens != num_tokens or not reply.arrivals:
        raise ServerError(f"{server.address.url} streamed {reply.output_tokens} tokens, not {num_tokens}")
    return reply


def decoding_seconds(reply: Generation) -> float:
    return reply.seconds - reply.first_token_seconds


async def _time_round(
    server: Connection, figures: Figures, prompt: list[int], batch: Sequence[list[int]], output_tokens: int
) -> None:
    await asyncio.sleep(_SETTLE_SECONDS)
    reply = await stream_tokens(server, prompt, output_tokens + 1)
    figures.prefill.append(len(prompt) / reply.first_token_seconds)
    figures.decode.append(output_tokens / decoding_seconds(reply))
    began = time.perf_counter()
    await asyncio.gather(*(stream_tokens(server, short, _BATCH_OUTPUT_TOKENS) for short in batch))
    figures.batch.append(len(batch) * _BATCH_OUTPUT_TOKENS / (time.perf_counter() - began))


async def _time_verifying(
    plain: Connection, verifier: Connection, figures: Figures, prompt: list[int], output_tokens: int
) -> None:
    """Both are steered to repeat one token, so that n-gram lookup has its full draft in every step."""
    await asyncio.sleep(_SETTLE_SECONDS)
    repeating = prompt[:-16] + prompt[-1:] * 16
    bias = {str(prompt[-1]): 100}
    single = await stream_tokens(plain, repeating, output_tokens + 1, logit_bias=bias)
    verified = await stream_tokens(verifier, repeating, 2 * output_tokens + 1, logit_bias=bias)
    if not verified.verify_passes:
        raise ServerError(f"{verifier.address.url} does not speculate")
    step_seconds = decoding_seconds(single) / output_tokens
    figures.verify_steps.append(decoding_seconds(verified) / verified.verify_passes / step_seconds)
    figures.verify_rows = 2 * output_tokens / verified.verify_passes


async def _score(
    reference: Connection,
    sides: Sequence[_OpenServer],
    openings: Sequence[list[int]],
    num_tokens: int,
) -> None:
    passages = await asyncio.gather(*(divergence.sample(reference, opening, num_tokens) for opening in openings))
    expected = await divergence.distributions(reference, passages)
    measured = [await divergence.distributions(side.connection, passages) for side in sides]
    # Both sides are judged on the same positions.
    positions = [at for at, tops in enumerate(zip(expected, *measured, strict=True)) if all(tops)]
    if not positions:
        raise ServerError("a server gave no logprobs")
    for side, tops in zip(sides, measured, strict=True):
        side.figures.divergence = statistics.fmean(divergence.divergence(expected[at], tops[at]) for at in positions)
