"""A server that a benchmark starts and stops, so that its launch and its memory can be measured."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from lockstep.client.connection import Address, connect
from lockstep.client.errors import ServerError

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10


class ServerProcess:
    def __init__(self, command: str) -> None:
        self._command = command

    def __enter__(self) -> Self:
        self._log = tempfile.TemporaryFile()
        self.began = time.perf_counter()
        try:
            self._process = subprocess.Popen(shlex.split(self._command), stdout=self._log, stderr=self._log)
        except (OSError, ValueError) as error:
            self._log.close()
            raise ServerError(f"cannot run {self._command!r}: {error}") from error
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
        self._log.close()

    def check(self) -> None:
        status = self._process.poll()
        if status is not None:
            raise ServerError(f"{self._command!r} ended with status {status}: {self.output()[-500:]}")

    def output(self) -> str:
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def peak_bytes(self) -> int | None:
        """The sum of the peak resident sizes of the server's processes, on Linux."""
        return _peak_bytes(self._process.pid) if Path("/proc/self/status").exists() else None


@contextmanager
def own_server(flags: Sequence[str]) -> Iterator[tuple[ServerProcess, str]]:
    """`lockstep serve` on a free loopback port, and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    command = [sys.executable, "-m", "lockstep", "serve", *flags, "--host", host, "--port", str(port)]
    with ServerProcess(shlex.join(command)) as server:
        yield server, f"http://{host}:{port}"


async def wait_until_serving(server: ServerProcess, address: Address) -> None:
    """Meanwhile its log goes to standard error."""
    num_shown = 0
    is_serving = False
    while not is_serving:
        try:
            async with connect(address, num_retries=0):
                is_serving = True
        except ServerError as error:
            if not error.is_transient:
                raise
            await asyncio.sleep(_POLL_SECONDS)
        news = server.output()[num_shown:]
        print(news, end="", file=sys.stderr, flush=True)
        num_shown += len(news)
        server.check()


def _peak_bytes(pid: int) -> int:
    folder = Path(f"/proc/{pid}")
    peaks = [line.split()[1] for line in (folder / "status").read_text().splitlines() if line.startswith("VmHWM")]
    children = [int(child) for path in folder.glob("task/*/children") for child in path.read_text().split()]
    return sum(int(peak) * 1024 for peak in peaks) + sum(map(_peak_bytes, children))
