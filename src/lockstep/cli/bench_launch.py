"""`lockstep bench launch`."""

import argparse
import asyncio
import os
import tempfile
import time
from pathlib import Path

from lockstep.bench.server_process import ServerProcess, own_server, wait_until_serving
from lockstep.bench.shapes import SHAPES, write_config
from lockstep.cli.command_parser import CommandParser
from lockstep.cli.resolve import keys_from
from lockstep.client.connection import Address, connect
from lockstep.client.generation import GENERATE, generate


def run(name: str, summary: str, arguments: list[str]) -> int:
    usage = "%(prog)s (--model-path MODEL | --shape NAME) [the flags of lockstep serve]"
    parser = CommandParser(f"lockstep bench {name}", summary, usage)
    parser.add_argument("--shape", choices=SHAPES, help="A published model's dimensions, with dummy weights.")
    parser.add_argument("--api-key", help=argparse.SUPPRESS)
    given, flags = parser.parse_known_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if given.api_key:
            flags += ["--api-key", given.api_key]
        if given.shape:
            flags += ["--model-path", str(write_config(given.shape, Path(folder))), "--load-format", "dummy"]
        with own_server(flags) as (server, url):
            key = given.api_key or keys_from(os.environ).get("api_key")
            seconds = asyncio.run(_first_token(server, Address(url=url, api_key=key)))
            print(f"launch to first token: {seconds:.1f} s")
    return 0


async def _first_token(server: ServerProcess, address: Address) -> float:
    await wait_until_serving(server, address)
    async with connect(address, num_retries=0) as connection:
        await generate(connection, GENERATE, list(range(16)), {"max_tokens": 1})
    return time.perf_counter() - server.began
