"""How the attention kernels are told about their two sources of entries: a window, and the whole context's keys."""

import torch
from torch import Tensor

from lockstep.ops.cuda.paged import page_bytes
from lockstep.ops.types import FP8_CACHE_GROUP, Paged, Window


def are_readable(q: Tensor, out: Tensor, keys: Paged | None, window: Window | None) -> bool:
    """Whether the CUDA C++ kernels know these widths and formats."""
    if (q.shape[2], out.shape[2]) not in ((512, 512), (576, 512)):
        return False
    dtypes = {q.dtype, *(cache.data.dtype for cache in _caches(keys, window))}
    return dtypes == {torch.bfloat16} and _coding(keys, window) is not None


def check_alignment(q: Tensor, out: Tensor) -> None:
    for tensor in (q, out):
        if any(size % 8 for size in (tensor.storage_offset(), *tensor.stride()[:2])):
            raise ValueError("each head's query and output must start at a multiple of 16 bytes")


def extent(keys: Paged | None, window: Window | None, selected: Tensor | None) -> dict[str, int]:
    """The constants that say which entries a row attends to."""
    return {
        "WINDOW": 0 if window is None else window.size,
        "WINDOW_RUN": 0 if window is None else window.block,
        "STRIDE": 0 if keys is None else keys.stride,  # 0 if there is only the window.
        "SELECTED": 0 if selected is None else selected.shape[1],  # 0 if a row reads all that it sees.
    }


def constants(keys: Paged | None, window: Window | None) -> dict[str, int]:
    """Those of cells.cuh."""
    coding = _coding(keys, window)
    assert coding is not None
    return coding | {
        "PAGE": 1 if keys is None else keys.page_entries,
        "WINDOW_PAGE": 1 if window is None else window.cache.page_entries,
        "PAGE_BYTES": page_bytes(*_caches(keys, window)),
    }


def arguments(keys: Paged | None, window: Window | None) -> tuple[Tensor | int | None, ...]:
    """Two of cells.cuh's `Source`: the window's, then that of the keys."""
    return *_source(None if window is None else window.cache), *_source(keys)


def _source(cache: Paged | None) -> tuple[Tensor | int | None, ...]:
    if cache is None:
        return None, None, None, None, 0
    return cache.data, cache.codes, cache.scales, cache.table, cache.table.stride(0)


def _caches(keys: Paged | None, window: Window | None) -> list[Paged]:
    return [cache for cache in (keys, None if window is None else window.cache) if cache is not None]


def _coding(keys: Paged | None, window: Window | None) -> dict[str, int] | None:
    """The constants for the caches' formats, or None if the kernels cannot read them."""
    caches = _caches(keys, window)
    num_coded = caches[0].num_coded
    if any(cache.num_coded != num_coded for cache in caches) or num_coded not in range(0, 513, FP8_CACHE_GROUP):
        return None
    fp8_groups = {cache.group for cache in caches if num_coded and not cache.is_fp4}
    has_fp4 = any(cache.is_fp4 for cache in caches)
    if not has_fp4 and fp8_groups <= {FP8_CACHE_GROUP}:
        return {"CODED": num_coded, "GROUP": FP8_CACHE_GROUP, "FP4": False}

    # V4.1's formats.
    if num_coded != 512 or fp8_groups != {32} or (window is not None and window.cache.is_fp4):
        return None
    if has_fp4 and keys is not None and not (keys.group == 16 and keys.has_fp8_scales):
        return None
    return {"CODED": num_coded, "GROUP": 32, "FP4": has_fp4}
