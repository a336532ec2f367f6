"""Reference reads and writes of a stream's entries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.ops.types import FP8_CACHE_GROUP, Paged


def _cells(cache: Paged, slots: Tensor | int, entries: Tensor) -> tuple[Tensor, Tensor]:
    return cache.table[slots, entries // cache.page_entries].long(), entries.long() % cache.page_entries


def _spread(exponents: Tensor, width: int) -> Tensor:
    return torch.exp2(exponents.float()).repeat_interleave(FP8_CACHE_GROUP, dim=1)[:, :width]


def read(cache: Paged, slots: Tensor | int, entries: Tensor) -> Tensor:
    """The float32 [len(entries), width] values of the given entries."""
    cells = _cells(cache, slots, entries)
    if cache.codes is None or cache.scales is None:
        return cache.data[cells].float()
    codes = cache.codes.view(torch.uint8)[cells].view(cache.codes.dtype).float()
    return torch.cat([codes * _spread(cache.scales[cells].int() - 127, codes.shape[1]), cache.data[cells].float()], 1)


def fp8_exponents(values: Tensor, group: int) -> Tensor:
    """For each `group` along the last axis, ceil(log2(max(amax, 1e-4) / 448)), without rounding."""
    groups = F.pad(values.abs(), (0, -values.shape[-1] % group)).unflatten(-1, (-1, group))
    mantissas, exponents = torch.frexp(groups.amax(dim=-1).clamp(min=1e-4))
    return exponents - 9 + (mantissas > 448 / 512)


def write(cache: Paged, slots: Tensor | int, entries: Tensor, values: Tensor) -> None:
    """Write float32 [len(entries), width] values."""
    cells = _cells(cache, slots, entries)
    if cache.codes is not None and cache.scales is not None:
        width = cache.num_coded
        leading = values[:, :width]
        values = values[:, width:]
        exponents = fp8_exponents(leading, FP8_CACHE_GROUP)
        cache.scales[cells] = (exponents + 127).to(torch.uint8)
        codes = (leading / _spread(exponents, width)).to(cache.codes.dtype)
        cache.codes.view(torch.uint8)[cells] = codes.view(torch.uint8)
    cache.data[cells] = values.to(cache.data.dtype)
