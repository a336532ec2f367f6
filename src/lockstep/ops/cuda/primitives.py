"""Small device functions that the kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

from lockstep.ops.cuda.card import portable_forms_are_forced

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(-(2**31))  # Below every result of `ordered`.
NO_INDEX = tl.constexpr(2**31 - 1)


@triton.constexpr_function
def on_hopper():
    """Whether the kernel is being compiled for Hopper. The interpreter runs the portable forms."""
    return not INTERPRETED and current_target().arch == 90 and not portable_forms_are_forced()


@triton.jit
def await_inputs(early: tl.constexpr = True):
    """Wait for the kernel before this one to end. The next may start, and run up to its own wait, `early` or then."""
    if on_hopper():
        if early:
            gdc_launch_dependents()
        gdc_wait()
        if not early:
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers, num_bytes):
    """Ask L2 for `num_bytes` at each pointer, both multiples of 16. Being a hint, it may precede `await_inputs`."""
    if on_hopper():
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers.to(tl.int64), num_bytes],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def dot(a, b, acc):
    """acc + a @ b, in rising order of k. Float32 operands keep all their bits."""
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def power_of_two(biased):
    """2^(biased - 127) in float32."""
    return (biased.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def log1p(x):
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / tl.where(rounded == 1.0, 1.0, rounded - 1.0)))


@triton.jit
def cos_sin(angles):
    """For angles up to millions. On Hopper two fused steps take off whole turns, and the hardware does the rest."""
    if not on_hopper():
        cos = tl.cos(angles)
        sin = tl.sin(angles)
    else:
        turns = tl.floor(angles * 0.15915494309189535 + 0.5)
        rest = tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, angles))
        cos, sin = tl.inline_asm_elementwise(
            "cos.approx.f32 $0, $2; sin.approx.f32 $1, $2;", "=&r,=&r,r", [rest], (tl.float32, tl.float32), True, 1
        )
    return cos, sin


@triton.jit
def ordered(x):
    """Int32 keys that sort as float32 `x` does, with -0 equal to 0. Unlike NaN, they always have a maximum."""
    bits = (x + 0.0).to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1)


@triton.jit
def unordered(keys):
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def best(keys, indices):
    """The largest key, and the lowest of the indices that have it."""
    top = tl.max(keys)
    return top, tl.min(tl.where(keys == top, indices, NO_INDEX))


@triton.jit
def repeat(x, TIMES: tl.constexpr):
    """Each column of `x`, `TIMES` times over."""
    return tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES)).reshape(x.shape[0], x.shape[1] * TIMES)
