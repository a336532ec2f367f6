"""`python -m benchmarks.versus`."""

import asyncio
import shlex
import socket
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from benchmarks.versus.rounds import Figures, Server, Sizes, address_of, compare
from lockstep.cli.command_parser import CommandParser, positive
from lockstep.client.reports import printable
from lockstep.ops.cores import available_cores
from lockstep.protocol.errors import SettingsError

PROG = "python -m benchmarks.versus"
_SUMMARY = "Compare a server with llama.cpp's in alternating rounds: speed, memory and error."
# By the prefix of their flags.
_SERVERS = {
    "": "Lockstep, without speculation.",
    "peer-": "The peer: llama.cpp, Lockstep or SGLang.",
    "float32-": "Lockstep with --dtype float32, as the reference for the KL divergence.",
    "verify-": "Lockstep with NGRAM speculation, for the cost of a verify step.",
}


def run(arguments: list[str]) -> int:
    flags = _parser().parse(arguments)
    servers = _gguf_servers(flags.gguf, flags.llama_server, flags.threads) if flags.gguf else {}
    for prefix in _SERVERS:
        name = prefix.replace("-", "_")
        if given := _server(f"--{prefix}url", getattr(flags, f"{name}url"), getattr(flags, f"{name}command")):
            servers[prefix] = given
    if "" not in servers or "peer-" not in servers:
        raise SettingsError("give --gguf, or both --url and --peer-url")
    sizes = Sizes(
        num_rounds=flags.rounds,
        prompt_tokens=flags.prompt_tokens,
        output_tokens=flags.output_tokens,
        num_scored_tokens=flags.scored_tokens,
    )
    our_figures, peer_figures = asyncio.run(
        compare(servers[""], servers["peer-"], sizes, servers.get("float32-"), servers.get("verify-"))
    )
    print(printable(f"Lockstep: {our_figures.name}\nPeer: {peer_figures.name}"))
    print(f"Best (median) of {sizes.num_rounds} rounds\n{'':28}{'Lockstep':>18}{'Peer':>18}{'Ratio':>18}")
    for label, *cells in _rows(our_figures, peer_figures, sizes):
        print(f"{label:28}" + "".join(f"{cell:>18}" for cell in cells))
    return 0


def _parser() -> CommandParser:
    parser = CommandParser(PROG, _SUMMARY)
    add = parser.flag_group("one GGUF file")
    add(
        "--gguf", metavar="FILE", help="Starts both engines on this file, on the CPU. Its float32 run is the reference."
    )
    add(
        "--llama-server", default="llama-server", metavar="COMMAND", help="llama.cpp's server, with any flags of yours."
    )
    add("--threads", type=positive, default=available_cores(), help="Of each engine.")
    add = parser.flag_group("servers")
    for prefix, role in _SERVERS.items():
        add(f"--{prefix}url", metavar="URL", help=role)
        add(f"--{prefix}command", metavar="COMMAND", help="Starts that server, which is stopped afterwards.")
    add = parser.flag_group("sizes")
    add("--rounds", type=positive, default=5, help="For each server.")
    add("--prompt-tokens", type=positive, default=256, help="Of the single request.")
    add("--output-tokens", type=positive, default=32, help="Of the single request.")
    add("--scored-tokens", type=positive, default=512, help="Positions that the KL divergence is averaged over.")
    return parser


def _gguf_servers(path: str, llama_server: str, num_threads: int) -> dict[str, Server]:
    """By the prefix of the flags that would replace them."""
    lockstep = [sys.executable, "-m", "lockstep", "serve", path, "--device", "cpu", "--cpu-threads", str(num_threads)]
    lockstep += ["--speculative-algorithm", "NONE"]
    llama_flags = ["-m", path, "-ngl", "0", "-t", str(num_threads), "-np", "8", "-c", "8192"]
    commands = {
        "": shlex.join(lockstep),
        "peer-": f"{llama_server} {shlex.join(llama_flags)}",
        "float32-": shlex.join([*lockstep, "--dtype", "float32"]),
    }
    servers = {}
    with ExitStack() as listeners:  # All stay open until the end, so that their ports differ.
        for prefix, command in commands.items():
            port = listeners.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            servers[prefix] = Server(address_of(f"http://127.0.0.1:{port}"), f"{command} --port {port}")
    return servers


def _server(flag: str, url: str | None, command: str | None) -> Server | None:
    if url is None and command is None:
        return None
    if url is None or not url.startswith(("http://", "https://")):
        raise SettingsError(f"{flag} must be given, with http:// or https://")
    return Server(address_of(url), command)


def _rows(ours: Figures, peer: Figures, sizes: Sizes) -> Iterator[tuple[str, ...]]:
    yield "Decode, tokens/s", *_rate_cells(ours.decode, peer.decode)
    yield f"Prefill of {sizes.prompt_tokens}, tokens/s", *_rate_cells(ours.prefill, peer.prefill)
    yield "8 at once, tokens/s", *_rate_cells(ours.batch, peer.batch)
    if ours.bandwidth:
        yield "Memory reads, GB/s", _best_and_median([rate / 1e9 for rate in ours.bandwidth])
    if ours.verify_steps:
        yield "Verify step, median steps", f"{statistics.median(ours.verify_steps):.2f}"
        yield "Tokens from a verify step", f"{ours.verify_rows:.1f}"
    peak_megabytes = [side.peak_bytes / 1e6 if side.peak_bytes else None for side in (ours, peer)]
    for label, values, style in (
        ("Launch to first token, s", [ours.launch_seconds, peer.launch_seconds], ".2f"),
        ("Peak memory, MB", peak_megabytes, ".0f"),
        ("KL from float32, nats", [ours.divergence, peer.divergence], ".2e"),
    ):
        if values != [None, None]:
            yield label, *("-" if value is None else format(value, style) for value in values)


def _rate_cells(ours: Sequence[float], peer: Sequence[float]) -> tuple[str, str, str]:
    best_ratio = max(ours) / max(peer)
    median_ratio = statistics.median(ours) / statistics.median(peer)
    return _best_and_median(ours), _best_and_median(peer), f"{best_ratio:.2f} ({median_ratio:.2f})"


def _best_and_median(rates: Sequence[float]) -> str:
    return f"{max(rates):.1f} ({statistics.median(rates):.1f})"
