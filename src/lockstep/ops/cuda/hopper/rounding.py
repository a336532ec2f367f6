"""A product's inputs. They are rounded to FP8 as DeepSeek trained: each 128 share a power of two as a scale."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, float8_e4m3fn, float32

from lockstep.ops.cuda.fp8 import covering_exponent, encode
from lockstep.ops.cuda.hopper import layout
from lockstep.ops.cuda.launch import Workspace, ceil_div, compilers, launch
from lockstep.ops.cuda.primitives import await_inputs, power_of_two
from lockstep.ops.types import Matrix

_BLOCK = tl.constexpr(16)


class Operand(NamedTuple):
    """Inputs as the kernels read them."""

    values: Tensor  # [rows, groups, inputs]
    scales: Tensor | None = None  # Laid out as [groups, units, rows].


@triton.jit(do_not_specialize=["count"])
def _round(
    x, strides, codes, scales, count, num_used_rows, K: tl.constexpr, GROUPS: tl.constexpr, EARLY: tl.constexpr
):  # fmt: skip
    await_inputs(early=EARLY)
    UNITS: tl.constexpr = (K + 127) // 128
    if num_used_rows is not None:  # noqa: SIM102 - the first test is the compiler's
        if tl.program_id(0) * _BLOCK >= tl.load(num_used_rows) * (GROUPS * UNITS):
            return
    units = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[:, None]
    lanes = tl.arange(0, 128)[None, :]
    starts = x + (units // (GROUPS * UNITS)).to(tl.int64) * strides[0] + units // UNITS % GROUPS * strides[1]
    inputs = units % UNITS * 128 + lanes
    values = tl.load(starts + inputs, (units < count) & (inputs < K), 0.0).to(tl.float32)
    exponents = covering_exponent(tl.max(tl.abs(values), 1)[:, None])
    cells = scales + units % (GROUPS * UNITS) * (count // (GROUPS * UNITS)) + units // (GROUPS * UNITS)
    tl.store(cells, power_of_two(exponents), units < count)
    rounded = encode(values * power_of_two(254 - exponents), codes.dtype.element_ty)
    tl.store(codes + units.to(tl.int64) * 128 + lanes, rounded, units < count)


def operand(
    workspace: Workspace, x: Tensor, weight: Matrix, *, after_sort: bool = False, num_used_rows: Tensor | None = None
) -> Operand:
    """With `num_used_rows`, which is on the device, the later rows may be left unrounded."""
    if weight.rounds_inputs:
        shape = *x.shape[:2], layout.num_units(weight)
        codes = workspace.take_more(float8_e4m3fn, (*shape, 128)).flatten(2)
        scales = workspace.take_more(float32, shape)
        _, num_groups, k = x.shape
        count = scales.numel()
        grid = (ceil_div(count, _BLOCK.value),)
        launch(_round, grid, x, x.stride()[:2], codes, scales, count, num_used_rows, k, num_groups, not after_sort)
        return Operand(codes, scales)
    return Operand(aligned(workspace, x))


def aligned(workspace: Workspace, x: Tensor) -> Tensor:
    """`x`, which is [rows, groups, inputs], with each row starting at a multiple of 16 bytes."""
    if x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0 and x.stride(1) % 8 == 0:
        return x
    copy = workspace.take_more(x.dtype, x.shape)
    return copy if compilers.get() else copy.copy_(x)
