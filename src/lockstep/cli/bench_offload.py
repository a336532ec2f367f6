"""`lockstep bench offload`."""

import asyncio
import sys
import tempfile
from pathlib import Path

import torch

from lockstep.bench import offload
from lockstep.bench.server_process import ServerProcess, own_server, wait_until_serving
from lockstep.bench.shapes import SHAPES, write_config
from lockstep.cli.command_parser import CommandParser, json_object, number, positive
from lockstep.client.connection import Address, connect


def run(name: str, summary: str, arguments: list[str]) -> int:
    parser = CommandParser(f"lockstep bench {name}", f"{summary} Other flags go to `lockstep serve`.")
    add = parser.flag_group("load")
    add("--shape", choices=SHAPES, default="v4-flash", help="With dummy weights. V4's layers all route by token.")
    add("--json-model-override-args", type=json_object, default={}, metavar="JSON", help="Laid over the shape.")
    add("--output-tokens", type=positive, default=128, help="In each round of decoding.")
    add("--batch-size", type=positive, default=8, help="Of the round with several requests.")
    add("--prompt-tokens", type=positive, default=16384, help="Of the round of prefill.")
    add("--skew", type=number(float, 0, 5), default=1.2, help="The exponent of Zipf's law, over 1,024 tokens.")
    add("--skewed-rounds", type=number(int, 0), default=6, help="Experts move as they go.")
    given, flags = parser.parse_known_args(arguments)
    changes = {"num_hash_layers": sys.maxsize} | given.json_model_override_args
    sizes = offload.Sizes(
        vocab_size=(SHAPES[given.shape] | changes)["vocab_size"],
        output_tokens=given.output_tokens,
        batch_size=given.batch_size,
        prompt_tokens=given.prompt_tokens,
        skew=given.skew,
        num_skewed_rounds=given.skewed_rounds,
    )
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--skip-tokenizer-init", "--speculative-algorithm", "NONE", *flags, "--load-format", "dummy"]
        flags += ["--model-path", str(write_config(given.shape, Path(folder), **changes))]
        with own_server(flags) as (process, url):
            device = asyncio.run(_report(process, Address(url=url), sizes))
    rates = ", ".join(f"{rate / 1e9:.1f} by {way}" for way, rate in offload.host_bandwidths(device).items())
    print(f"GB/s from host memory, each alone: {rates}")
    return 0


async def _report(process: ServerProcess, address: Address, sizes: offload.Sizes) -> torch.device:
    """Returns the server's first device."""
    await wait_until_serving(process, address)
    async with connect(address) as server:
        stats = await offload.read_stats(server)
        print(
            f"{server.served.fingerprint}\n{stats.num_host_experts} of {stats.num_experts} experts on the host "
            f"({stats.host_bytes / 1e9:.1f} GB)\n{'':26}tokens/s  reads from host  by the CPU    GB/s  swaps"
        )
        async for result in offload.measure(server, sizes):
            print(
                f"{result.name:26}{result.tokens_per_second:8.1f} {result.host_share:16.1%} "
                f"{result.cpu_share:11.1%} {result.host_bytes_per_second / 1e9:7.1f} {result.num_swaps:6}",
                flush=True,
            )
        return await offload.first_device(server)
