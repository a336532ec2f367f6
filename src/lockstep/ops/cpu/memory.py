"""Memory for weights, in huge pages where the system grants them on request.

Decoding streams through every weight, and a walk of the page tables for each 4 KiB costs it about a fifth of its speed.
"""

import contextlib
import mmap
import threading
import weakref

import torch
from torch import Tensor

_CHUNK_BYTES = 256 << 20  # Of addresses: a page takes memory only once it is written.


class Arena:
    """Lays tensors end to end, since most matrices are too small to fill huge pages by themselves."""

    def __init__(self) -> None:
        self._chunk: mmap.mmap | None = None
        self._used_bytes = 0
        self._lock = threading.Lock()

    def empty(self, num_bytes: int) -> Tensor:
        """Uint8 [num_bytes], aligned to a page. Its pages go back to the system when it is freed."""
        size = num_bytes + -num_bytes % mmap.PAGESIZE
        with self._lock:
            if self._chunk is None or self._used_bytes + size > len(self._chunk):
                self._chunk = _map(max(size, _CHUNK_BYTES))
                self._used_bytes = 0
            chunk = self._chunk
            start = self._used_bytes
            self._used_bytes += size
        buffer = memoryview(chunk)[start : start + num_bytes]
        weakref.finalize(buffer, chunk.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        return torch.frombuffer(buffer, dtype=torch.uint8)


def _map(num_bytes: int) -> mmap.mmap:
    chunk = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # A kernel built without huge pages
            chunk.madvise(mmap.MADV_HUGEPAGE)
    return chunk
