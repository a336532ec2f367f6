"""The layout of weights, and the product of one tile of them with a tile of rows.

Weights are the left operand, which a tensor core takes from registers: quantised ones are unpacked there, and a few
rows fill the narrow side of the instruction. Of each 8 consecutive inputs, thread t of a quad needs the t-th pair. So
`pack` reorders every 64 bytes of a quantised row to make each thread's share 16 consecutive bytes.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from lockstep.ops.cuda.fp8 import decode
from lockstep.ops.cuda.primitives import dot, on_hopper, power_of_two, repeat
from lockstep.ops.types import Matrix

LAYOUT = "fragments"
_E2M1_BITS = tl.constexpr(0x81C081C0 - 2**32)


def pack(matrix: Matrix) -> Matrix:
    """Dense data is unchanged. Quantised rows are padded with zeros to a multiple of 128 inputs, then reordered."""
    if matrix.scales is None:
        return replace(matrix, data=matrix.data.contiguous(), layout=LAYOUT)
    data = matrix.data.view(torch.uint8)
    scales = matrix.scales
    num_features = len(data)
    padding = -matrix.k % 128
    if matrix.format != "mxfp4":
        data = F.pad(data, (0, padding)).view(num_features, -1, 8, 4, 2).transpose(2, 3)
    else:
        # A word holds 4 pairs under one scale: their first values in its low half, their second in its high half.
        pairs = F.pad(data, (0, padding // 2)).view(num_features, -1, 16, 4).transpose(2, 3).unflatten(3, (4, 2, 2))
        even = pairs[..., 0]
        odd = pairs[..., 1]
        data = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 240], dim=-1)
        scales = F.pad(scales, (0, padding // 32)).view(num_features, -1, 4).transpose(0, 1)  # [k / 128, N, 4]
    data = data.reshape(num_features, -1).view(matrix.data.dtype)
    return replace(matrix, data=data, scales=scales.contiguous(), layout=LAYOUT)


def check_packed(matrix: Matrix) -> None:
    if matrix.layout != LAYOUT:
        raise ValueError(f"the cuda back end reads the {LAYOUT!r} layout, not {matrix.layout!r}: pack the matrix")


class Form(NamedTuple):
    """What a kernel knows of a matrix besides its address."""

    n: int
    k: int
    num_features: int  # groups * n
    format: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr
    ragged: tl.constexpr  # The last step along k is short.

    @classmethod
    def of(cls, matrix: Matrix, step: int) -> "Form":
        check_packed(matrix)
        constants = matrix.format, *matrix.block, matrix.k % step != 0
        return cls(matrix.n, matrix.k, matrix.groups * matrix.n, *map(tl.constexpr, constants))


@triton.jit
def row_elements(form):
    """The length of a stored row, in elements of `Matrix.data`."""
    if form.format == "dense":
        length = form.k
    elif form.format != "mxfp4":
        length = (form.k + 127) // 128 * 128
    else:
        length = (form.k + 127) // 128 * 64
    return length


@triton.jit
def _load_columns(starts, columns, width, RAGGED: tl.constexpr):
    pointers = starts[:, None] + columns[None, :]
    return tl.load(pointers, (columns < width)[None, :], 0.0) if RAGGED else tl.load(pointers)


@triton.jit
def _fp8_tile(starts, scales, form, features, k, K: tl.constexpr):
    N: tl.constexpr = features.shape[0]
    SPAN: tl.constexpr = min(K, form.block_k)
    codes = _load_columns(starts, k + tl.arange(0, K), row_elements(form), form.ragged)
    codes = codes.reshape(N, K // 64, 4, 8, 2).permute(0, 1, 3, 2, 4).reshape(N, K)
    num_blocks = (form.k + form.block_k - 1) // form.block_k
    blocks = k // form.block_k + tl.arange(0, K // SPAN)
    factors = _load_columns(scales + features // form.block_n * num_blocks, blocks, num_blocks, form.ragged)
    return decode(codes) * repeat(factors, SPAN)


@triton.jit
def _join4(a, b, c, d):
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _times(a, b):
    """A product of bfloat16s, two to an instruction."""
    return tl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.bfloat16, True, 2)


@triton.jit
def _mxfp4_tile(starts, scales, form, features, k, K: tl.constexpr, DTYPE: tl.constexpr):
    N: tl.constexpr = features.shape[0]
    WORDS: tl.constexpr = tl.pointer_type(tl.int32)
    num_spans = row_elements(form) // 64  # Of 128 inputs: 16 words of codes, and one of scales.
    words = _load_columns(starts.to(WORDS), k // 128 * 16 + tl.arange(0, K // 8), num_spans * 16, form.ragged)
    spans = (k // 128 + tl.arange(0, K // 128)) * form.num_features
    fours = _load_columns(scales.to(WORDS) + features, spans, num_spans * form.num_features, form.ragged)
    exponents = (_join4(fours, fours >> 8, fours >> 16, fours >> 24) & 255).reshape(N, K // 32)

    # Each product copies a pair's codes to bits 12-15 and 6-9 of their halves, and the mask leaves the bfloat16s of
    # 2^-126 of their values. Joins keep this in the registers that the tensor core reads; an `arange` would not.
    LOW: tl.constexpr = 0x000F000F
    HIGH: tl.constexpr = 0x00F000F0
    upper = words >> 8
    bits = _join4((words & LOW) * 0x1040, (words & HIGH) * 0x104, (upper & LOW) * 0x1040, (upper & HIGH) * 0x104)
    bits &= _E2M1_BITS
    # From (span, thread, word, pair, half) to (span, word, pair, thread, half).
    halves = tl.join(bits, bits >> 16).reshape(N, K // 128, 4, 16, 2).permute(0, 1, 3, 2, 4).reshape(N, K)
    if DTYPE.is_bf16() and on_hopper():
        tiny = halves.to(tl.int16)
        factors = repeat((exponents << 7).to(tl.int16), 32)
        values = _times(tiny.to(DTYPE, bitcast=True), tl.full((N, K), 2.0**126, DTYPE))
        values = _times(values, factors.to(DTYPE, bitcast=True))
    else:
        values = (halves << 16).to(tl.float32, bitcast=True) * 2.0**126 * repeat(power_of_two(exponents), 32)
    return values


@triton.jit
def tile_features(form, tile, N: tl.constexpr, GATED: tl.constexpr):
    """The weight rows of a tile, clamped at the edge. A gated tile alternates between the gate's and the up's."""
    index = tile * N + tl.arange(0, N)
    return tl.minimum(index // 2, form.n - 1) + index % 2 * form.n if GATED else tl.minimum(index, form.n - 1)


@triton.jit
def product(data, scales, form, features, x_rows, live, start, stop, K: tl.constexpr, STAGES: tl.constexpr):
    """Float32 [features, rows]: the sum over inputs start ... stop - 1, as one chain in rising order."""
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    starts = data + features.to(tl.int64) * row_elements(form)
    acc = tl.zeros((features.shape[0], live.shape[0]), tl.float32)
    # Unless the loop is seen to run at least once, ptxas waits after every tensor-core instruction.
    for step in tl.range(tl.maximum((stop - start + K - 1) // K, 1), num_stages=STAGES):
        k = (start // K + step) * K
        inputs = k + tl.arange(0, K)
        mask = live[None, :] & (inputs < form.k)[:, None] if form.ragged else live[None, :]
        x = tl.load(x_rows[None, :] + inputs[:, None], mask, 0.0)
        if form.format == "dense":
            weights = _load_columns(starts, inputs, form.k, form.ragged)
        elif form.format != "mxfp4":  # An int8 code converts as an FP8 one does.
            weights = _fp8_tile(starts, scales, form, features, k, K)
        else:
            weights = _mxfp4_tile(starts, scales, form, features, k, K, DTYPE)
        acc = dot(weights.to(DTYPE), x, acc)
    return acc


@triton.jit
def store_tile(out_rows, live, form, tile, values, limit, GATED: tl.constexpr):
    """Write a [features, rows] tile, through the gate if it has one."""
    y = values.trans()
    if GATED:
        gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        if limit is not None:
            gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
            up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
        y = gate / (1.0 + tl.exp(-gate)) * up
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])
    tl.store(out_rows[:, None] + columns[None, :], y, live[:, None] & (columns < form.n)[None, :])
