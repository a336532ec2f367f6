"""The float steps around an integer product, with the bits of ops/reference/integer.py.

Triton's `/` and `exp` are approximate, so they do not appear here.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, int8, int32

from lockstep.ops.cuda.launch import Workspace, ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs, power_of_two

PART = tl.constexpr(32)  # Inputs that share a scale.
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it rounds to an integer, with ties to even.
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LEAST_NORMAL_BITS = tl.constexpr(0x00800000)
_PARTS_PER_PROGRAM = 32


class Operand(NamedTuple):
    """The inputs of a product: floats, or contiguous int8 codes with their `factors`."""

    values: Tensor  # [rows, groups, k]
    factors: Tensor | None = None  # int32 [rows, groups, k / 32, 2], which `load_factors` reads.


@triton.jit
def _round(x, x_strides, codes, factors, num_groups, num_parts, PARTS: tl.constexpr):
    """Grid: (rows * groups, tiles of parts)."""
    await_inputs()
    vector = tl.program_id(0).to(tl.int64)
    parts = tl.program_id(1) * PARTS + tl.arange(0, PARTS)
    inside = parts < num_parts
    places = tl.arange(0, PART)[None, :]
    start = x + vector // num_groups * x_strides[0] + vector % num_groups * x_strides[1]
    values = tl.load(start + parts[:, None] * PART + places, inside[:, None], 0.0).to(tl.float32)

    # As integers, magnitudes keep their order, and NaN is above them all.
    peak_bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    is_finite = peak_bits < _INFINITY_BITS
    scale_bits = tl.div_rn(peak_bits.to(tl.float32, bitcast=True), 127.0).to(tl.int32, bitcast=True)
    scale_bits = tl.where(is_finite, tl.maximum(scale_bits, _LEAST_NORMAL_BITS), 0x7FC00000)
    ratios = tl.div_rn(values, scale_bits.to(tl.float32, bitcast=True)[:, None])
    rounded = tl.where(is_finite[:, None], ratios + _ROUNDER - _ROUNDER, 0.0).to(tl.int32)
    first_sum = tl.sum(tl.where(places < PART // 2, rounded, 0), 1)
    second_sum = tl.sum(rounded, 1) - first_sum

    cells = vector * num_parts + parts
    tl.store(codes + cells[:, None] * PART + places, rounded.to(tl.int8), inside[:, None])
    tl.store(factors + 2 * cells, scale_bits, inside)
    tl.store(factors + 2 * cells + 1, second_sum << 16 | first_sum & 0xFFFF, inside)


def round_inputs(workspace: Workspace, x: Tensor) -> Operand:
    """Each 32 inputs of `x`, which is [rows, groups, k], as int8 codes under one scale."""
    num_rows, num_groups, width = x.shape
    num_parts = width // PART.value
    codes = workspace.take_more(int8, tuple(x.shape))
    factors = workspace.take_more(int32, (num_rows, num_groups, num_parts, 2))
    grid = num_rows * num_groups, ceil_div(num_parts, _PARTS_PER_PROGRAM)
    launch(_round, grid, x, x.stride()[:2], codes, factors, num_groups, num_parts, _PARTS_PER_PROGRAM)
    return Operand(codes, factors)


@triton.jit
def load_factors(factors, parts):
    """For parts of rounded inputs: the scale, and the sums of the codes in the first half and in the second."""
    sums = tl.load(factors + 2 * parts + 1)
    return tl.load(factors + 2 * parts).to(tl.float32, bitcast=True), sums << 16 >> 16, sums >> 16


@triton.jit
def _fma(a, b, c):
    """Any of them may be a Python float."""
    return tl.fma(tl.cast(a, tl.float32), tl.cast(b, tl.float32), tl.cast(c, tl.float32))


@triton.jit
def _exp(x):
    n = _fma(x, 1.44269504, _ROUNDER) - _ROUNDER
    rest = _fma(n, 2.12194440e-4, _fma(n, -0.693359375, x))
    series = _fma(1 / 5040, rest, 1 / 720)
    series = _fma(series, rest, 1 / 120)
    series = _fma(series, rest, 1 / 24)
    series = _fma(series, rest, 1 / 6)
    series = _fma(series, rest, 1 / 2)
    series = _fma(series, rest, 1.0)
    series = _fma(series, rest, 1.0)
    exponent = tl.where(tl.abs(x) <= 88.0, n, 0.0).to(tl.int32)  # Converting NaN or a huge float is undefined.
    return tl.where(x < -87.0, 0.0, tl.where(x > 88.0, float("inf"), series * power_of_two(exponent + 127)))


@triton.jit
def swiglu(gate, up, limit):
    if limit is not None:
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return tl.div_rn(gate, 1.0 + _exp(-gate)) * up
