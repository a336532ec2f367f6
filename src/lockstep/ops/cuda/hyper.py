"""Hyper-connections: reading a sublayer's input from the four streams, and writing its output back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs, reciprocal
from lockstep.ops.types import HyperWeights, Norm

_SUMS = tl.constexpr(32)  # A row's sums over one slice: its products with `fn`, and last its squares.
_CHANNELS = tl.constexpr(32)  # Of each stream, in a slice.
_ROWS = tl.constexpr(16)
_ROW_PROGRAMS = 16


@triton.jit
def _current(streams, strides, update, update_stride, mix, mix_stride, rows, live, channels, inside):
    """These cells of each of the four streams, once any `update` has been written to them."""
    cells, old = streams + rows * strides[0] + channels, ()
    for j in tl.static_range(4):
        old += (tl.load(cells + j * strides[1], live & inside, 0.0),)  # type: ignore[assignment]
    new = old
    if update is not None:
        x, new = tl.load(update + rows * update_stride + channels, live & inside, 0.0).to(tl.float32), ()
        for k in tl.static_range(4):
            total = tl.load(mix + rows * mix_stride + k, live, 0.0) * x
            for j in tl.static_range(4):
                total = tl.fma(tl.load(mix + rows * mix_stride + 4 + 4 * j + k, live, 0.0), old[j], total)
            new += (total,)  # type: ignore[assignment]
        for k in tl.static_range(4):
            tl.store(cells + k * strides[1], new[k], live & inside)
    return new


@triton.jit
def _write(streams, strides, update, update_stride, mix, mix_stride, hidden, BLOCK: tl.constexpr):
    await_inputs()
    row, channels = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _current(streams, strides, update, update_stride, mix, mix_stride, row, row >= 0, channels, channels < hidden)


@triton.jit(do_not_specialize=["num_rows"])
def _project(
    streams, strides, update, update_stride, mix, mix_stride, fn, partials, num_rows,
    HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (slices, programs that take turns at tiles of rows)."""
    channels, outputs, weights = (
        tl.program_id(0) * _CHANNELS + tl.arange(0, _CHANNELS),
        tl.arange(0, _SUMS)[None, :],
        (),
    )
    for j in tl.static_range(4):
        cells, mask = fn + (outputs * 4 + j) * HIDDEN + channels[:, None], (channels < HIDDEN)[:, None]
        weights += (tl.load(cells, mask & (outputs < OUTPUTS), 0.0),)  # type: ignore[assignment]
    await_inputs()
    for start in range(tl.program_id(1) * _ROWS, num_rows, tl.num_programs(1) * _ROWS):
        rows = (start + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
        live, inside = rows < num_rows, (channels < HIDDEN)[None, :]
        x = _current(streams, strides, update, update_stride, mix, mix_stride, rows, live, channels[None, :], inside)
        sums, squares = tl.zeros((_ROWS, _SUMS), tl.float32), tl.zeros((_ROWS, _CHANNELS), tl.float32)
        for j in tl.static_range(4):
            sums += tl.dot(x[j], weights[j], input_precision=PRECISION)
            squares = tl.fma(x[j], x[j], squares)
        sums = tl.where(outputs < _SUMS - 1, sums, tl.sum(squares, 1)[:, None])
        tl.store(partials + (rows * tl.num_programs(0) + tl.program_id(0)) * _SUMS + outputs, sums, live)


@triton.jit
def _balanced(c, eps, LINE: tl.constexpr, STEP: tl.constexpr):
    """A 4x4 matrix of scalars with each line divided by its sum + eps: rows (4, 1) or columns (1, 4)."""
    factors, result = (), ()
    for i in tl.static_range(4):
        total = (c[i * LINE] + c[i * LINE + STEP]) + (c[i * LINE + 2 * STEP] + c[i * LINE + 3 * STEP])
        factors += (reciprocal(total + eps),)  # type: ignore[assignment]
    for i in tl.static_range(16):
        result += (c[i] * factors[i // LINE % 4],)  # type: ignore[assignment]
    return result


@triton.jit
def _sinkhorn(cells, eps, ITERATIONS: tl.constexpr):
    """In place. Every thread holds the whole matrix, since exchanging sums would take longer than the arithmetic."""
    c = ()
    for i in tl.static_range(16):
        c += (tl.load(cells + i),)  # type: ignore[assignment]
    c = _balanced(c, eps, 1, 4)
    for _ in range(ITERATIONS - 1):
        c = _balanced(_balanced(c, eps, 4, 1), eps, 1, 4)
    tl.debug_barrier()
    for i in tl.static_range(16):
        tl.store(cells + i, c[i])


@triton.jit
def _read(
    streams, strides, partials, base, scale, norm_eps, eps, gains, gains_eps, out, out_stride, mix, mix_stride,
    HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr, SLICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, 1), or with `mix` (rows, 2) so that it is worked out beside `out`. `gains` are a norm's weights."""
    NUM_SLICES: tl.constexpr = (HIDDEN + _CHANNELS - 1) // _CHANNELS
    row, outputs, channels = tl.program_id(0).to(tl.int64), tl.arange(0, _SUMS), tl.arange(0, BLOCK)
    reads = (channels < HIDDEN) & (tl.program_id(1) == 0)
    scales = tl.load(scale + tl.minimum(outputs // 4, 2), outputs < OUTPUTS, 0.0)
    bases = tl.load(base + outputs, outputs < OUTPUTS, 0.0)
    if gains is not None:
        factors = tl.load(gains + channels, reads, 0.0)
    await_inputs()
    slices, four = tl.arange(0, SLICES)[:, None], tl.arange(0, 4)
    x = tl.load(streams + row * strides[0] + four[:, None] * strides[1] + channels, reads[None, :], 0.0)
    sums = tl.sum(tl.load(partials + (row * NUM_SLICES + slices) * _SUMS + outputs, slices < NUM_SLICES, 0.0), 0)
    m = sums * tl.rsqrt(tl.sum(tl.where(outputs == _SUMS - 1, sums, 0.0)) / (4 * HIDDEN) + norm_eps) * scales + bases
    if tl.program_id(1) == 0:
        y = tl.sum((tl.sigmoid(tl.gather(m, four, 0)) + eps)[:, None] * x, 0)
        if gains is not None:
            y = y * tl.rsqrt(tl.sum(y * y) / HIDDEN + gains_eps) * factors
        tl.store(out + row * out_stride + channels, y, reads)
    elif mix is not None:
        mix += row * mix_stride
        tl.store(mix + four, 2.0 * tl.sigmoid(tl.gather(m, 4 + four, 0)))
        c = tl.gather(m, 8 + tl.arange(0, 16), 0).reshape(4, 4)
        c = tl.exp(c - tl.max(c, 1)[:, None])
        tl.store(mix + 4 + tl.arange(0, 16), (c / tl.sum(c, 1)[:, None] + eps).reshape(16))
        tl.debug_barrier()
        _sinkhorn(mix + 4, eps, ITERATIONS)


def hyper_read(
    workspace: Workspace,
    streams: Tensor,
    weights: HyperWeights,
    out: Tensor,
    mix: Tensor | None,
    dtype: torch.dtype,
    update: Tensor | None = None,
    norm: Norm | None = None,
) -> None:
    (num_rows, _, hidden), strides = streams.shape, streams.stride()[:2]
    num_slices, mix_stride = ceil_div(hidden, _CHANNELS.value), 0 if mix is None else mix.stride(0)
    (partials,) = workspace.take((torch.float32, (num_rows, num_slices, _SUMS.value)))
    launch(
        _project, (num_slices, min(ceil_div(num_rows, _ROWS.value), _ROW_PROGRAMS)),
        streams, strides, update, 0 if update is None else update.stride(0), mix, mix_stride, weights.fn, partials,
        num_rows, HIDDEN=hidden, OUTPUTS=len(weights.fn),
        PRECISION="tf32x3" if card.current().is_hopper and dtype != torch.float32 else "ieee",
    )  # fmt: skip
    launch(
        _read, (num_rows, 1 if mix is None else 2),
        streams, strides, partials, weights.base, weights.scale, float(weights.norm_eps), float(weights.eps),
        norm and norm.weight, float(norm.eps if norm else 0), out, out.stride(0), mix, mix_stride,
        HIDDEN=hidden, OUTPUTS=len(weights.fn), ITERATIONS=weights.iterations, SLICES=padded(num_slices),
        BLOCK=padded(hidden), num_warps=8,
    )  # fmt: skip


def hyper_write(streams: Tensor, update: Tensor, mix: Tensor) -> None:
    num_rows, _, hidden = streams.shape
    launch(
        _write, (ceil_div(hidden, 512), num_rows),
        streams, streams.stride()[:2], update, update.stride(0), mix, mix.stride(0), hidden, BLOCK=512,
    )  # fmt: skip
