"""Pinned host memory of an exact size. PyTorch's own pinned allocator rounds each size up to a power of two."""

import ctypes
import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from lockstep.experts.numa import NumaPlace
from lockstep.protocol.errors import CapacityError

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped


def pinned(
    num_bytes: int,
    device: torch.device,
    purpose: str = "experts",
    shared_file: int | None = None,
    place: NumaPlace | None = None,
) -> Tensor:
    """Zeroed uint8 [num_bytes] that `device` can read at its host address. Several threads can pin in parallel.

    With `shared_file`, the descriptor of a file in memory, other processes may map the same bytes.
    """
    try:
        if shared_file is None:
            pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        else:
            pages = mmap.mmap(shared_file, num_bytes, flags=mmap.MAP_SHARED)
    except OSError as error:
        raise CapacityError(f"the host refused {num_bytes / 1e9:.2f} GB of memory for {purpose}: {error}") from error
    with suppress(AttributeError, OSError):  # Not Linux, or one without huge pages
        pages.madvise(mmap.MADV_DONTFORK)  # A fork would copy every pinned page at once.
        pages.madvise(mmap.MADV_HUGEPAGE)
    buffer = memoryview(pages)
    tensor = torch.frombuffer(buffer, dtype=torch.uint8)
    if place:
        place.bind(tensor.data_ptr(), num_bytes)
    if device.type == "cuda":
        _pin(tensor.data_ptr(), num_bytes, device, purpose)
        finalizer = weakref.finalize(buffer, _unpin, tensor.data_ptr(), device, pages)
        finalizer.atexit = False
    return tensor


def _pin(address: int, num_bytes: int, device: torch.device, purpose: str) -> None:
    # The driver would fault the pages in too, but under a lock that makes the other threads wait.
    ctypes.memset(address, 0, num_bytes)
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(address, num_bytes, _PORTABLE_AND_MAPPED)
    if int(status):
        raise CapacityError(
            f"the driver cannot pin {num_bytes / 1e9:.2f} GB more of host memory for {purpose}: "
            f"{torch.cuda.cudart().cudaGetErrorString(status)}"
        )


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """`pages` is passed only to keep the memory mapped until the device has finished with it."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
