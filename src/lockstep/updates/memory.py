"""Giving memory back to the system while its addresses stay valid, so that recordings do too."""

import ctypes
import mmap
import os
from collections.abc import Iterable

from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.ops.types import Matrix
from lockstep.updates.parts import LoadedWeights


def release_weights(weights: LoadedWeights) -> None:
    """The matrices and the experts on the device. Small tensors stay, and so does what is read in its file."""
    parts = [part for part in weights.parts if part.matrices and not part.mapped_bytes]
    weights.spoiled.update(parts)
    for weight in {part.weight for part in parts}:
        if isinstance(weight.value, HousedExperts):
            discard([weight.value.device])
        elif isinstance(weight.value, Matrix):
            discard(tensor for tensor in weight.value.tensors if tensor is not None)


def discard(tensors: Iterable[Tensor]) -> None:
    """Free the whole pages of host tensors. A page takes memory again when it is next written."""
    libc = ctypes.CDLL(None, use_errno=True)
    for tensor in tensors:
        address = tensor.data_ptr()
        start = address + -address % mmap.PAGESIZE
        end = (address + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start >= end or not tensor.is_contiguous():
            continue
        if libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
