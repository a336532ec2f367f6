"""Runs the CUDA C++ kernels on the CPU, as Triton's interpreter runs the others.

It checks their logic: indices, layouts and barriers. Copies land as late as their barriers allow, so a missing wait
shows, and a deadlock is reported. What the hardware really does is left to the `gpu` tests.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]


@cache
def _library(variant):
    from lockstep.ops.cuda.hopper import compiler  # Which needs Triton.

    # The emulator's ptx.cuh is found first.
    source = f'{variant.source}\n#include "{_HERE}/launch.h"\n'
    headers = sorted([*_HERE.glob("*h"), *(path for folder in compiler.FOLDERS for path in folder.glob("*.cuh"))])
    digest = hashlib.sha256((source + "".join(path.read_text() for path in headers)).encode()).hexdigest()[:24]
    path = Path(tempfile.gettempdir()) / f"lockstep-emulator-{os.getuid()}" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True, mode=0o700)
        partial = path.with_suffix(f".{os.getpid()}")
        includes = [f"-I{folder}" for folder in (_HERE, *compiler.FOLDERS)]
        command = [os.environ.get("CXX", "c++"), *_FLAGS, *includes, "-xc++", "-"]
        subprocess.run([*command, "-o", partial], input=source.encode(), check=True)
        partial.replace(path)
    library = ctypes.CDLL(str(path))
    library.emulate.restype = ctypes.c_char_p
    return library


def run(variant, grid, threads, shared_bytes, maps, packed):
    """Stands in for `driver.run`."""
    args = b"".join(struct.pack("7q72x", map.address, *map.sizes, *map.strides, map.box_rows) for map in maps) + packed
    fault = _library(variant).emulate(grid, threads, shared_bytes, args, len(args))
    assert fault is None, f"{variant}: {fault.decode()}"
