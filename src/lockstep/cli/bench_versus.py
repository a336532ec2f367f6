"""`lockstep bench versus`."""

import asyncio
import statistics
from collections.abc import Callable, Iterator, Sequence

from lockstep.bench.versus import Figures, Server, Sizes, compare
from lockstep.cli.command_parser import CommandParser, positive
from lockstep.client.connection import Address
from lockstep.client.reports import printable

_SERVERS = {
    "": "Lockstep, without speculation.",
    "peer-": "The peer: llama.cpp, Lockstep or SGLang.",
    "float32-": "Lockstep with --dtype float32, as the reference for the KL divergence.",
    "verify-": "Lockstep with NGRAM speculation, for the cost of a verify step.",
}


def run(name: str, summary: str, arguments: list[str]) -> int:
    parser = CommandParser(f"lockstep bench {name}", summary)
    add = parser.flag_group("servers")
    for prefix, role in _SERVERS.items():
        add(f"--{prefix}url", required=prefix in ("", "peer-"), metavar="URL", help=role)
        add(f"--{prefix}command", metavar="COMMAND", help="Starts that server, which is stopped afterwards.")
    add = parser.flag_group("sizes")
    add("--rounds", type=positive, default=5, help="For each server.")
    add("--prompt-tokens", type=positive, default=256, help="Of the single request.")
    add("--output-tokens", type=positive, default=32, help="Of the single request.")
    add("--scored-tokens", type=positive, default=512, help="Positions that the KL divergence is averaged over.")
    flags = parser.parse(arguments)

    def server(prefix: str) -> Server | None:
        url, command = (getattr(flags, prefix.replace("-", "_") + part) for part in ("url", "command"))
        if (url is not None or command is not None) and not (url or "").startswith(("http://", "https://")):
            parser.error(f"--{prefix}url must be given, with http:// or https://")
        # llama.cpp may close a connection after a stream, just as the next request is sent down it.
        return Server(Address(url=url.rstrip("/").removesuffix("/v1"), keep_alive=False), command) if url else None

    ours, peer, float32, speculating = map(server, _SERVERS)
    assert ours and peer
    sizes = Sizes(
        num_rounds=flags.rounds,
        prompt_tokens=flags.prompt_tokens,
        output_tokens=flags.output_tokens,
        num_scored_tokens=flags.scored_tokens,
    )
    results = asyncio.run(compare(ours, peer, sizes, float32, speculating))
    print(printable(f"Lockstep: {results[0].name}\nPeer: {results[1].name}"))
    print(f"Best (median) of {sizes.num_rounds} rounds\n{'':28}{'Lockstep':>18}{'Peer':>18}{'Ratio':>18}")
    for label, *cells in _rows(results, sizes):
        print(f"{label:28}" + "".join(f"{cell:>18}" for cell in cells))
    return 0


def _rows(results: Sequence[Figures], sizes: Sizes) -> Iterator[tuple[str, ...]]:
    ours, peer = results
    for label, own, other in (
        ("Decode, tokens/s", ours.decode, peer.decode),
        (f"Prefill of {sizes.prompt_tokens}, tokens/s", ours.prefill, peer.prefill),
        ("8 at once, tokens/s", ours.batch, peer.batch),
    ):
        best, median = ((pick(own), pick(other)) for pick in (max, statistics.median))
        rates = (f"{top:.1f} ({middle:.1f})" for top, middle in zip(best, median, strict=True))
        yield label, *rates, f"{best[0] / best[1]:.2f} ({median[0] / median[1]:.2f})"
    if ours.bandwidth:
        yield "Memory reads, GB/s", f"{max(ours.bandwidth) / 1e9:.1f} ({statistics.median(ours.bandwidth) / 1e9:.1f})"
    if ours.verify_steps:
        yield "Verify step, median steps", f"{statistics.median(ours.verify_steps):.2f}"
        yield "Tokens from a verify step", f"{ours.verify_rows:.1f}"
    singles: dict[str, tuple[Callable[[Figures], float | None], str]] = {
        "Launch to first token, s": (lambda figures: figures.launch_seconds, ".2f"),
        "Peak memory, MB": (lambda figures: figures.peak_bytes and figures.peak_bytes / 1e6, ".0f"),
        "KL from float32, nats": (lambda figures: figures.divergence, ".2e"),
    }
    for label, (read, style) in singles.items():
        values = [read(figures) for figures in results]
        if values != [None, None]:
            yield label, *("-" if value is None else format(value, style) for value in values)
