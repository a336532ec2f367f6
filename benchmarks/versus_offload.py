"""`python -m benchmarks.versus_offload`: running servers of one file of `synthetic_gguf`, timed in alternating rounds.

In such a file the token chooses the experts. So evenly drawn tokens route uniformly, and those of Zipf's law do not.
"""

import asyncio
import math
import random
import statistics
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from msgspec import Struct

from benchmarks.versus.rounds import address_of, decoding_seconds, stream_tokens
from lockstep.cli import run_command
from lockstep.cli.command_parser import CommandParser, positive
from lockstep.client.connection import Connection, connect
from lockstep.client.errors import ServerError
from lockstep.client.generation import Generation
from lockstep.client.reports import printable

PROG = "python -m benchmarks.versus_offload"
_SUMMARY = "Time decode and verify steps with experts in host memory, beside llama.cpp's."
_ORDINARY_TOKENS = range(2, 2944)  # A file of one layer has these, and the special ones are left out.
_SKEW = 1.2
_VERIFIED_ROWS = 4
_SETTLE_SECONDS = 0.05  # For the last server's threads to stop spinning.


class _Timings(Struct):
    prompt_n: int
    prompt_ms: float


class _Completion(Struct):
    timings: _Timings


@dataclass(frozen=True)
class _Text:
    """What one measurement draws its tokens from."""

    prompt: list[int]
    biases: dict[int, float]
    num_steps: int


_Timer = Callable[[Connection, _Text], Awaitable[float]]  # Gives the seconds of a step.


def run(arguments: list[str]) -> int:
    parser = CommandParser(PROG, _SUMMARY)
    add = parser.flag_group("servers")
    add("--url", required=True, help="Lockstep, without speculation.")
    add("--verify-url", required=True, metavar="URL", help="Lockstep with NGRAM, 3 drafts and a shortest match of 1.")
    add("--peer-urls", required=True, nargs="+", metavar="URL", help="llama.cpp, with each setting to try.")
    add = parser.flag_group("sizes")
    add(
        "--rounds", type=positive, default=3, help="The median is reported. One more round comes first, to fill caches."
    )
    add("--steps", type=positive, default=128, help="In a round of decoding. A round of verifying has a quarter.")
    flags = parser.parse(arguments)
    asyncio.run(_compare(flags.url, flags.verify_url, flags.peer_urls, flags.rounds, flags.steps))
    return 0


async def _compare(url: str, verify_url: str, peer_urls: list[str], num_rounds: int, num_steps: int) -> None:
    rng = random.Random()
    favourites = rng.sample(_ORDINARY_TOKENS, 1024)
    zipf = {token: 50 - _SKEW * math.log(rank) for rank, token in enumerate(favourites, 1)}

    def uniform() -> _Text:
        return _Text(rng.sample(_ORDINARY_TOKENS, 256), {}, num_steps)

    def skewed() -> _Text:
        return _Text(rng.choices(favourites, list(map(math.exp, zipf.values())), k=256), zipf, num_steps)

    def repeating() -> _Text:
        """Lookup finds each drawn token in the prompt, and drafts the random ones that follow it."""
        prompt = rng.sample(_ORDINARY_TOKENS, 512)
        return _Text(prompt, dict.fromkeys(prompt[:-_VERIFIED_ROWS], 50.0), math.ceil(num_steps / _VERIFIED_ROWS))

    async with AsyncExitStack() as stack:
        addresses = map(address_of, (url, verify_url, *peer_urls))
        ours, verifier, *peers = [await stack.enter_async_context(connect(address)) for address in addresses]
        decoders = [(server, _time_decoding) for server in (ours, *peers)]
        verifiers = [(verifier, _time_verifying), *((peer, _time_extending) for peer in peers)]
        columns = [
            await _time_rounds(decoders, uniform, num_rounds),
            await _time_rounds(verifiers, repeating, num_rounds),
            await _time_rounds(decoders, skewed, num_rounds),
        ]
    _print_table(["Lockstep", *peer_urls], columns)


async def _time_rounds(
    servers: Sequence[tuple[Connection, _Timer]], make_text: Callable[[], _Text], num_rounds: int
) -> list[float]:
    """Each server's median."""
    seconds: list[list[float]] = [[] for _ in servers]
    for _ in range(1 + num_rounds):
        text = make_text()
        for own_seconds, (server, time_step) in zip(seconds, servers, strict=True):
            await asyncio.sleep(_SETTLE_SECONDS)
            own_seconds.append(await time_step(server, text))
    return [statistics.median(own_seconds[1:]) for own_seconds in seconds]


def _print_table(names: list[str], columns: list[list[float]]) -> None:
    print(f"{'Step, ms':32}{'Decode, uniform':>18}{'4 rows, uniform':>18}{'Decode, skewed':>18}")
    for name, *seconds in zip(names, *columns, strict=True):
        print(f"{printable(name):32}" + "".join(f"{value * 1e3:18.2f}" for value in seconds))
    print(f"{'The best peer over Lockstep':32}" + "".join(f"{min(peers) / ours:18.2f}" for ours, *peers in columns))


async def _stream(server: Connection, text: _Text) -> Generation:
    # Only the biases should limit the draw, but llama.cpp is slow to sample from all tokens.
    top_k = len(text.biases) or 40
    biases = {str(token): bias for token, bias in text.biases.items()}
    return await stream_tokens(
        server, text.prompt, text.num_steps + 1, temperature=1, top_k=top_k, top_p=1, min_p=0, logit_bias=biases
    )


async def _time_decoding(server: Connection, text: _Text) -> float:
    reply = await _stream(server, text)
    return decoding_seconds(reply) / text.num_steps


async def _time_verifying(server: Connection, text: _Text) -> float:
    reply = await _stream(server, text)
    if reply.verify_passes < text.num_steps / _VERIFIED_ROWS:
        raise ServerError(f"{server.address.url} does not speculate")
    return decoding_seconds(reply) / reply.verify_passes


async def _time_extending(peer: Connection, text: _Text) -> float:
    """llama.cpp's own time for four more tokens of a cached prompt. Its lookup would add the cost of checkpoints."""
    prompt = list(text.prompt)
    seconds = []
    for step in range(text.num_steps + 1):
        prompt += random.choices(text.prompt, k=_VERIFIED_ROWS)
        reply = await peer.fetch("/completion", _Completion, {"prompt": prompt, "n_predict": 1})
        if step and reply.timings.prompt_n != _VERIFIED_ROWS:
            raise ServerError(f"{peer.address.url} computed {reply.timings.prompt_n} rows, not {_VERIFIED_ROWS}")
        seconds.append(reply.timings.prompt_ms / 1e3)
    return statistics.fmean(seconds[1:])


if __name__ == "__main__":
    sys.exit(run_command(PROG, run, sys.argv[1:]))
