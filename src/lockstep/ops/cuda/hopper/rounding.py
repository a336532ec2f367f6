"""Rounding a product's inputs to FP8, as DeepSeek's models were trained: each 128 share a power of two as a scale."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.fp8 import covering_exponent, encode
from lockstep.ops.cuda.launch import ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs, power_of_two

_BLOCK = tl.constexpr(16)


@triton.jit(do_not_specialize=["count"])
def _round(x, strides, codes, scales, count, K: tl.constexpr, GROUPS: tl.constexpr, EARLY: tl.constexpr):
    await_inputs(early=EARLY)
    UNITS: tl.constexpr = (K + 127) // 128
    units, lanes = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None], tl.arange(0, 128)[None, :]
    starts = x + (units // (GROUPS * UNITS)).to(tl.int64) * strides[0] + units // UNITS % GROUPS * strides[1]
    inputs = units % UNITS * 128 + lanes
    values = tl.load(starts + inputs, (units < count) & (inputs < K), 0.0).to(tl.float32)
    exponents = covering_exponent(tl.max(tl.abs(values), 1)[:, None])
    cells = scales + units % (GROUPS * UNITS) * (count // (GROUPS * UNITS)) + units // (GROUPS * UNITS)
    tl.store(cells, power_of_two(exponents), units < count)
    rounded = encode(values * power_of_two(254 - exponents), codes.dtype.element_ty)
    tl.store(codes + units.to(tl.int64) * 128 + lanes, rounded, units < count)


def round_inputs(x: Tensor, codes: Tensor, scales: Tensor, *, after_sort: bool) -> None:
    """From [rows, groups, k] to contiguous [rows, groups, units * 128] and [groups, units, rows]."""
    count, (_, num_groups, k) = scales.numel(), x.shape
    launch(
        _round, (ceil_div(count, _BLOCK.value),), x, x.stride()[:2], codes, scales, count, k, num_groups, not after_sort
    )
