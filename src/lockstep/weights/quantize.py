"""Rounding a dense matrix to a narrower format at load. Each output has its own scales, one per block of inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.ops.types import MAX_MXFP4_SCALE, Format, Matrix
from lockstep.protocol.errors import SettingsError

Role = Literal["projection", "expert", "vocabulary", "exact"]

# What each --quantization makes of a matrix in each role. Routers and their like are "exact", and are never rounded.
QUANTIZATIONS: dict[str, dict[Role, Format]] = {
    "none": {},
    "int8": {"projection": "int8", "expert": "int8", "vocabulary": "int8"},
    "fp8": {"projection": "fp8", "expert": "fp8", "vocabulary": "int8"},
    "mxfp4": {"projection": "int8", "expert": "mxfp4", "vocabulary": "int8"},
}

_SMALLEST_PEAK = 2.0**-64  # So that a block of zeros has a scale too.
_CHUNK_VALUES = {"cpu": 1 << 18, "cuda": 1 << 26}  # Rounded at a time: on a CPU the temporaries then stay in cache.


def _int8(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    # Codes are chosen for the scale as it is stored. That is at most 2^-8 too small, so none rounds to 128.
    scales = (peaks / 127).to(torch.bfloat16)
    return blocks.div_(scales.float()).round_().to(torch.int8), scales


def _fp8(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    scales = peaks / 448
    return blocks.div_(scales).to(torch.float8_e4m3fn), scales


def _mxfp4(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    # A peak is scaled into [3.5, 7). Above 7, clipping it to 6 would cost more than rounding it at the next scale.
    exponents = torch.frexp(peaks / 7).exponent
    signs = (blocks.view(torch.int32) >> 31).to(torch.int8)  # -1 or 0
    sizes = blocks.abs_().mul_(torch.exp2(-exponents.float()))
    # Codes lie 0.5 apart up to 2, 1 apart up to 4, then 2 apart.
    codes = torch.minimum(sizes * 2, sizes + 2)
    codes = torch.minimum(codes, sizes.mul_(0.5).add_(4)).round_().clamp_(max=7)
    pairs = codes.to(torch.int8).sub_(signs, alpha=8).view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8), (exponents + 127).to(torch.uint8)


@dataclass(frozen=True)
class Scheme:
    round: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # Blocks and their peaks to codes and scales, in place.
    block: int
    unit: int  # The kernels need the number of inputs to be a multiple of this.
    largest_value: float = math.inf


SCHEMES: dict[Format, Scheme] = {
    "int8": Scheme(_int8, block=32, unit=4),
    "fp8": Scheme(_fp8, block=128, unit=1),
    "mxfp4": Scheme(_mxfp4, block=32, unit=32, largest_value=6 * MAX_MXFP4_SCALE),
}


def quantize(matrix: Matrix, target: Format, name: str, dtype: torch.dtype) -> Matrix:
    """`matrix`, which is in the "rows" layout, in the format `target`. One that is quantised already stays as it is.

    Unless the model's `dtype` is float32, kernels may then multiply by it in integers.
    """
    if matrix.format != "dense" or target == "dense":
        return matrix
    scheme = SCHEMES[target]
    k = matrix.k
    if k % scheme.unit:
        raise SettingsError(f"--quantization: {name} has {k} inputs, and {target} needs a multiple of {scheme.unit}")

    num_rows = len(matrix.data)
    chunk_rows = max(_CHUNK_VALUES[matrix.data.device.type] // k, 1)
    for start in range(0, num_rows, chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk_codes, chunk_scales = _round_rows(matrix.data[rows], target, name)
        if start == 0:
            codes = chunk_codes.new_empty(num_rows, chunk_codes.shape[1])
            scales = chunk_scales.new_empty(num_rows, chunk_scales.shape[1])
        codes[rows] = chunk_codes
        scales[rows] = chunk_scales
    in_integers = target != "fp8" and dtype != torch.float32 and k % 32 == 0
    return replace(matrix, format=target, data=codes, scales=scales, block=(1, scheme.block), rounds_inputs=in_integers)


def _round_rows(rows: Tensor, target: Format, name: str) -> tuple[Tensor, Tensor]:
    scheme = SCHEMES[target]
    k = rows.shape[1]
    if k % scheme.block:
        rows = F.pad(rows, (0, -k % scheme.block))
    blocks = rows.to(torch.float32, copy=True).unflatten(1, (-1, scheme.block))
    peaks = blocks.abs().amax(dim=2, keepdim=True).clamp_(min=_SMALLEST_PEAK)
    largest = float(peaks.max())
    if not math.isfinite(largest):  # Integer codes would hide it.
        raise SettingsError(f"--quantization: {name} holds a value that is not finite")
    if largest > scheme.largest_value:
        raise SettingsError(f"--quantization: {name} holds a value of size {largest:.4g}, too large for {target}")
    codes, scales = scheme.round(blocks, peaks)
    return codes.flatten(1)[:, :k], scales.flatten(1)
