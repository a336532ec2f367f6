"""`lockstep bench launch`."""

import argparse
import asyncio
import shlex
import socket
import sys
import tempfile
import time
from pathlib import Path

from lockstep.bench.launched import Launched
from lockstep.bench.shapes import SHAPES, write_config
from lockstep.client.connection import Address, connect
from lockstep.client.errors import ServerError
from lockstep.client.generation import GENERATE, generate

_POLL_SECONDS = 0.05


def run(name: str, summary: str, arguments: list[str]) -> int:
    usage = "%(prog)s (--model-path MODEL | --shape NAME) [the flags of lockstep serve]"
    parser = argparse.ArgumentParser(f"lockstep bench {name}", usage, summary, allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, help="A published model's dimensions, with dummy weights.")
    parser.add_argument("--api-key", help=argparse.SUPPRESS)
    given, flags = parser.parse_known_args(arguments)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    with tempfile.TemporaryDirectory() as folder:
        flags += ["--host", host, "--port", str(port), *(["--api-key", given.api_key] if given.api_key else [])]
        if given.shape:
            flags += ["--model-path", str(write_config(given.shape, Path(folder))), "--load-format", "dummy"]
        with Launched(shlex.join([sys.executable, "-m", "lockstep", "serve", *flags])) as server:
            seconds = asyncio.run(_first_token(server, Address(url=f"http://{host}:{port}", api_key=given.api_key)))
            print(f"{server.output()}launch to first token: {seconds:.1f} s")
    return 0


async def _first_token(server: Launched, address: Address) -> float:
    while True:
        try:
            async with connect(address, num_retries=0) as connection:
                await generate(connection, GENERATE, list(range(16)), {"max_tokens": 1})
            return time.perf_counter() - server.began
        except ServerError as error:
            if not error.is_transient:
                raise
            server.check()
            await asyncio.sleep(_POLL_SECONDS)
