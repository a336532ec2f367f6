"""A server that a benchmark starts and stops, so that its launch and its memory can be measured."""

import os
import shlex
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from lockstep.client.errors import ServerError

_STOP_SECONDS = 10


class Launched:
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
        if (status := self._process.poll()) is not None:
            raise ServerError(f"{self._command!r} ended with status {status}: {self.output()[-500:]}")

    def output(self) -> str:
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def peak_bytes(self) -> int | None:
        """The sum of the peak resident sizes of the server's processes, on Linux."""
        return _peak_bytes(self._process.pid) if Path("/proc/self/status").exists() else None


def _peak_bytes(pid: int) -> int:
    folder = Path(f"/proc/{pid}")
    peaks = [line.split()[1] for line in (folder / "status").read_text().splitlines() if line.startswith("VmHWM")]
    children = [int(child) for path in folder.glob("task/*/children") for child in path.read_text().split()]
    return sum(int(peak) * 1024 for peak in peaks) + sum(map(_peak_bytes, children))
