"""Giving memory back to the system while its addresses stay valid, so that recordings do too."""

import ctypes
import mmap
import os
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from lockstep.experts.cells import HousedExperts
from lockstep.ops.types import Experts, Matrix
from lockstep.protocol.rollouts import MemoryTag
from lockstep.startup.start import LoadedRank
from lockstep.updates.parts import LoadedWeights, Part


def release_weights(rank: LoadedRank, models: Iterable[LoadedWeights]) -> None:
    """The matrices and the experts on the device. Small tensors stay, and so does what is read in its file."""
    parts = []
    for weights in models:
        own = [part for part in weights.parts if _is_releasable(part)]
        weights.spoiled.update(own)
        parts += own
    if rank.releasable:
        rank.releasable["weights"].release()
        torch.cuda.empty_cache()
        return
    for weight in {part.weight for part in parts}:
        if isinstance(weight.value, HousedExperts):
            _discard([weight.value.device])
        elif isinstance(weight.value, Matrix):
            _discard(tensor for tensor in weight.value.tensors if tensor is not None)


def release_cache(rank: LoadedRank) -> None:
    if rank.releasable:
        rank.releasable["kv_cache"].release()
    else:
        _discard(rank.runner.caches.page_parts())


def resume(rank: LoadedRank, tags: Collection[MemoryTag]) -> None:
    """Host memory needs nothing, since its pages come back when they are written."""
    for tag, memory in rank.releasable.items():
        if tag in tags:
            memory.resume()


def _is_releasable(part: Part) -> bool:
    return isinstance(part.weight.value, Matrix | Experts) and not part.mapped_bytes


def _discard(tensors: Iterable[Tensor]) -> None:
    """Free the whole pages of host tensors."""
    libc = ctypes.CDLL(None, use_errno=True)
    for tensor in tensors:
        address = tensor.data_ptr()
        start = address + -address % mmap.PAGESIZE
        end = (address + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if start >= end or not tensor.is_contiguous():
            continue
        if libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
