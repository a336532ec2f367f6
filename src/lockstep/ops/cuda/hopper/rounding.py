"""Rounding a product's inputs to FP8, as DeepSeek's models were trained: each 128 share a power of two as a scale."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.fp8 import covering_exponent, encode
from lockstep.ops.cuda.launch import ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs, power_of_two


@triton.jit(do_not_specialize=["count"])
def _round(x, strides, codes, scales, count, K: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    await_inputs()
    UNITS: tl.constexpr = (K + 127) // 128
    units, lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 128)[None, :]
    starts = x + (units // (GROUPS * UNITS)).to(tl.int64) * strides[0] + units // UNITS % GROUPS * strides[1]
    inputs = units % UNITS * 128 + lanes
    values = tl.load(starts + inputs, (units < count) & (inputs < K), 0.0).to(tl.float32)
    exponents = covering_exponent(tl.max(tl.abs(values), 1)[:, None])
    tl.store(scales + units, power_of_two(exponents), units < count)
    rounded = encode(values * power_of_two(254 - exponents), codes.dtype.element_ty)
    tl.store(codes + units.to(tl.int64) * 128 + lanes, rounded, units < count)


def round_inputs(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    """From [rows, groups, k] to contiguous [rows, groups, units * 128] and [rows, groups, units]."""
    count, (_, num_groups, k) = scales.numel(), x.shape
    launch(_round, (ceil_div(count, 16),), x, x.stride()[:2], codes, scales, count, K=k, GROUPS=num_groups, BLOCK=16)
