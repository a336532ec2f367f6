"""Conversions of FP8 codes: by the card where it has their type, and otherwise on their bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card


def readable(tensor: Tensor) -> Tensor:
    """`tensor` as a kernel argument."""
    as_bytes = tensor.dtype == torch.float8_e4m3fn and not card.current().has_e4m3fn
    return tensor.view(torch.uint8) if as_bytes else tensor


@triton.jit
def decode(codes):
    """The float32 values of `codes`. Bytes hold e4m3fn."""
    if codes.dtype.is_uint8():
        bits = codes.to(tl.int32)
        # A float16 with the same fields has 2^-8 of the value, subnormals included.
        halves = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        values = tl.where(bits & 0x7F == 0x7F, float("nan"), halves.to(tl.float32) * 256.0)
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def encode(values, DTYPE: tl.constexpr):
    """Float32 `values` as e4m3fn, rounded to nearest even and saturated."""
    if DTYPE.is_uint8():
        signed = values.to(tl.int32, bitcast=True)
        size = tl.minimum(signed & 0x7FFFFFFF, 0x43E00000)  # 448.
        normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
        # Floats near 2^14 are as far apart as subnormal codes, so the addition does the rounding.
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
        bits = tl.where(values != values, 0x7F, tl.where(size < 121 << 23, subnormal, normal))
        codes = (bits | signed >> 24 & 0x80).to(tl.uint8)
    else:
        codes = values.to(DTYPE)
    return codes


@triton.jit
def covering_exponent(largest):
    """The biased exponent of the least power of two that scales max(`largest`, 1e-4) to within 448."""
    # 448 is 1.75 * 2^8, and the addend carries into the exponent just when the significand is above 1.75.
    return ((tl.maximum(largest, 1e-4).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
