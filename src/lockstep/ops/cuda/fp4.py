"""FP4 codes of a cache, for use inside kernels. `Paged` gives the rules."""

import triton
import triton.language as tl

from lockstep.ops.cuda import fp8
from lockstep.ops.cuda.primitives import power_of_two, repeat


@triton.jit
def decode(codes):
    """The float32 values of int32 `codes`, each below 16."""
    # A float16 with the same fields has 2^-14 of the value, subnormals included.
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * 16384.0


@triton.jit
def scale_values(scales, FP8_SCALES: tl.constexpr):
    return fp8.decode(scales) if FP8_SCALES else power_of_two(scales)


@triton.jit
def encode(values, GROUP: tl.constexpr, FP8_SCALES: tl.constexpr, SCALE_DTYPE: tl.constexpr):
    """The int32 codes of float32 [count, width] values, and the scale of each group."""
    groups = tl.abs(values).reshape(values.shape[0], values.shape[1] // GROUP, GROUP)
    largest = tl.max(tl.where(groups < float("inf"), groups, float("inf")), 2)  # NaN becomes infinity.
    is_finite = largest < float("inf")
    if FP8_SCALES:
        wanted = tl.minimum(tl.maximum(tl.div_rn(largest, 6.0), 2.0**-9), 448.0)
        scales = fp8.encode(tl.where(is_finite, wanted, float("nan")), SCALE_DTYPE)
    else:
        # 6 is 1.5 * 2^2, and the addend carries into the exponent just when the significand is above 1.5.
        exponents = tl.maximum(((largest.to(tl.int32, bitcast=True) + 0x3FFFFF) >> 23) - 2, 1)
        scales = tl.where(is_finite, exponents, 255).to(SCALE_DTYPE)

    # A code counts the midpoints that its value has passed. Their products with a scale are exact.
    units = repeat(scale_values(scales, FP8_SCALES), GROUP)
    sizes = tl.abs(values)
    codes = values.to(tl.int32, bitcast=True) >> 28 & 8
    codes += (sizes > 0.25 * units).to(tl.int32) + (sizes >= 0.75 * units).to(tl.int32)
    codes += (sizes > 1.25 * units).to(tl.int32) + (sizes >= 1.75 * units).to(tl.int32)
    codes += (sizes > 2.5 * units).to(tl.int32) + (sizes >= 3.5 * units).to(tl.int32)
    codes += (sizes > 5.0 * units).to(tl.int32)
    return codes, scales
