"""Reference reads and writes of a stream's entries."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.ops.types import Paged

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _cells(cache: Paged, slots: Tensor | int, entries: Tensor) -> tuple[Tensor, Tensor]:
    return cache.table[slots, entries // cache.page_entries].long(), entries.long() % cache.page_entries


def read(cache: Paged, slots: Tensor | int, entries: Tensor) -> Tensor:
    """The float32 [len(entries), width] values of the given entries."""
    cells = _cells(cache, slots, entries)
    if cache.codes is None or cache.scales is None:
        return cache.data[cells].float()
    coded = _decode(cache, cache.codes.view(torch.uint8)[cells], cache.scales.view(torch.uint8)[cells])
    return torch.cat([coded, cache.data[cells].float()], dim=1)


def write(cache: Paged, slots: Tensor | int, entries: Tensor, values: Tensor) -> None:
    """Write float32 [len(entries), width] values."""
    cells = _cells(cache, slots, entries)
    values = hadamard(values) if cache.hadamard else values
    if cache.codes is not None and cache.scales is not None:
        codes, scales = _encode(cache, values[:, : cache.num_coded])
        cache.codes.view(torch.uint8)[cells] = codes
        cache.scales.view(torch.uint8)[cells] = scales
    cache.data[cells] = values[:, cache.num_coded :].to(cache.data.dtype)


def rounded_like(cache: Paged, values: Tensor) -> Tensor:
    """Float32 [count, width] values as they would come back from a cache whose channels are all rounded."""
    return _decode(cache, *_encode(cache, hadamard(values) if cache.hadamard else values))


def hadamard(values: Tensor) -> Tensor:
    """Float32 [count, width] values times the orthonormal Hadamard matrix, by butterflies of rising distance."""
    width = values.shape[1]
    for level in range(width.bit_length() - 1):
        first, second = values.unflatten(1, (-1, 2, 1 << level)).unbind(2)
        values = torch.stack([first + second, first - second], dim=2).flatten(1)
    scale: float = width**-0.5
    return values * scale


def powers_of_two(biased: Tensor) -> Tensor:
    return torch.exp2(biased.float() - 127)


def decode_fp4(pairs: Tensor) -> Tensor:
    """The float32 [count, 2 * width] values of uint8 [count, width]."""
    values = torch.tensor(_E2M1 + tuple(-value for value in _E2M1), device=pairs.device)
    return values[torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).long()]


def fp8_exponents(values: Tensor, group: int) -> Tensor:
    """For each `group` along the last axis, ceil(log2(max(amax, 1e-4) / 448)), without rounding."""
    mantissas, exponents = torch.frexp(_peaks(values, group).clamp(min=1e-4))
    return exponents - 9 + (mantissas > 448 / 512)


def _peaks(values: Tensor, group: int) -> Tensor:
    groups: Tensor = F.pad(values.abs(), (0, -values.shape[-1] % group)).unflatten(-1, (-1, group))
    return groups.amax(dim=-1)


def _channel_scales(cache: Paged, scale_bytes: Tensor) -> Tensor:
    scales = scale_bytes.view(torch.float8_e4m3fn).float() if cache.has_fp8_scales else powers_of_two(scale_bytes)
    return scales.repeat_interleave(cache.group, dim=1)[:, : cache.num_coded]


def _decode(cache: Paged, code_bytes: Tensor, scale_bytes: Tensor) -> Tensor:
    values = decode_fp4(code_bytes) if cache.is_fp4 else code_bytes.view(torch.float8_e4m3fn).float()
    return values * _channel_scales(cache, scale_bytes)


def _encode(cache: Paged, values: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of the codes, and of the scales."""
    if cache.is_fp4:
        scale_bytes = _fp4_scale_bytes(cache, _peaks(values, cache.group))
        return _fp4_code_bytes(values, _channel_scales(cache, scale_bytes)), scale_bytes
    scale_bytes = (fp8_exponents(values, cache.group) + 127).to(torch.uint8)
    codes = (values / _channel_scales(cache, scale_bytes)).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scale_bytes


def _fp4_scale_bytes(cache: Paged, peaks: Tensor) -> Tensor:
    if cache.has_fp8_scales:
        scales = (peaks.double() / 6).float().clamp(2.0**-9, 448).to(torch.float8_e4m3fn)
        return scales.view(torch.uint8).masked_fill(~peaks.isfinite(), 0x7F)
    mantissas, exponents = torch.frexp(peaks.clamp(min=6 * 2.0**-126))
    biased = exponents - 3 + (mantissas > 6 / 8) + 127
    return biased.to(torch.uint8).masked_fill(~peaks.isfinite(), 255)


def _fp4_code_bytes(values: Tensor, scales: Tensor) -> Tensor:
    """A code counts the midpoints that its value has passed. Their products with a scale are exact."""
    sizes = values.abs()
    codes = values.signbit().to(torch.uint8) * 8
    for code, (lower, upper) in enumerate(pairwise(_E2M1), start=1):
        midpoint = (lower + upper) / 2 * scales
        codes += sizes > midpoint if code % 2 else sizes >= midpoint
    return codes[:, 0::2] | codes[:, 1::2] << 4
