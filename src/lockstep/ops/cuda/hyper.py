"""Hyper-connections: reading a sublayer's input from the four streams, and writing its output back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import hyper as hopper
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.cuda.rowwise import rms_norm
from lockstep.ops.types import HyperShift, HyperWeights, Norm

_SUMS = tl.constexpr(32)  # A row's sums over one slice: its products with `fn`, and last its squares.
_SLICE = 128
_ROWS = 16
_BLOCK = 1024


@triton.jit(do_not_specialize=["num_rows"])
def _project(
    streams, strides, fn, partials, num_rows,
    HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, SLICE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Grid: (slices of the flattened streams, tiles of rows). One row keeps as many SMs busy as there are slices."""
    inputs = tl.program_id(0) * SLICE + tl.arange(0, SLICE)
    outputs = tl.arange(0, _SUMS)[None, :]
    inside = inputs < 4 * HIDDEN
    await_inputs()
    weights = tl.load(fn + outputs * (4 * HIDDEN) + inputs[:, None], (outputs < OUTPUTS) & inside[:, None], 0.0)
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (inputs // HIDDEN * strides[1] + inputs % HIDDEN)[None, :]
    x = tl.load(streams + rows * strides[0] + columns, (rows < num_rows) & inside[None, :], 0.0)
    sums = tl.dot(x, weights, input_precision=PRECISION)
    cells = partials + (rows * tl.num_programs(0) + tl.program_id(0)) * _SUMS
    tl.store(cells + outputs, sums, (rows < num_rows) & (outputs < _SUMS - 1))
    tl.store(cells + _SUMS - 1, tl.sum(x * x, 1)[:, None], rows < num_rows)


@triton.jit
def _read(
    streams, strides, partials, base, scale, norm_eps, eps, out, out_stride, mix, mix_stride, earlier_pre, own_pre,
    HIDDEN: tl.constexpr, ITERATIONS: tl.constexpr, NUM_SLICES: tl.constexpr, SLICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of channels, rows). With `mix`, one more program for each row runs the Sinkhorn iteration."""
    await_inputs()
    row = tl.program_id(1).to(tl.int64)
    slices = tl.arange(0, SLICES)[:, None]
    four = tl.arange(0, 4)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(streams + row * strides[0] + four[:, None] * strides[1] + channels, (channels < HIDDEN)[None, :], 0.0)
    cells = partials + (row * NUM_SLICES + slices) * _SUMS + tl.arange(0, _SUMS)[None, :]
    sums = tl.sum(tl.load(cells, slices < NUM_SLICES, 0.0), 0)
    m = sums * tl.rsqrt(tl.sum(tl.where(tl.arange(0, _SUMS) == _SUMS - 1, sums, 0.0)) / (4 * HIDDEN) + norm_eps)
    if tl.program_id(0) * BLOCK < HIDDEN:
        pre = tl.sigmoid(tl.load(scale) * tl.gather(m, four, 0) + tl.load(base + four)) + eps
        if own_pre is not None:
            tl.store(own_pre + 4 * row + four, pre, tl.program_id(0) == 0)
            pre = tl.load(earlier_pre + 4 * row + four)
        tl.store(out + row * out_stride + channels, tl.sum(pre[:, None] * x, 0), channels < HIDDEN)
    elif mix is not None:
        post = 2.0 * tl.sigmoid(tl.load(scale + 1) * tl.gather(m, 4 + four, 0) + tl.load(base + 4 + four))
        tl.store(mix + row * mix_stride + four, post)
        sixteen = tl.arange(0, 16)
        c = (tl.load(scale + 2) * tl.gather(m, 8 + sixteen, 0) + tl.load(base + 8 + sixteen)).reshape(4, 4)
        c = tl.exp(c - tl.max(c, 1)[:, None])
        c = c / tl.sum(c, 1)[:, None] + eps
        c /= tl.sum(c, 0)[None, :] + eps
        for _ in range(ITERATIONS - 1):
            c /= tl.sum(c, 1)[:, None] + eps
            c /= tl.sum(c, 0)[None, :] + eps
        tl.store(mix + row * mix_stride + 4 + sixteen, c.reshape(16))


def _launch_read(
    workspace: Workspace,
    streams: Tensor,
    weights: HyperWeights,
    out: Tensor,
    mix: Tensor | None,
    dtype: torch.dtype,
    shift: HyperShift | None = None,
) -> None:
    num_rows, _, hidden = streams.shape
    num_slices = ceil_div(4 * hidden, _SLICE)
    strides = streams.stride()[:2]
    partials = workspace.take_more(torch.float32, (num_rows, num_slices, _SUMS.value))
    launch(
        _project, (num_slices, ceil_div(num_rows, _ROWS)), streams, strides, weights.fn, partials, num_rows,
        HIDDEN=hidden, OUTPUTS=len(weights.fn), ROWS=_ROWS, SLICE=_SLICE,
        PRECISION="tf32x3" if card.current().is_hopper and dtype != torch.float32 else "ieee",
    )  # fmt: skip
    pre_buffers = (shift.earlier, shift.own) if shift else (None, None)
    num_programs = ceil_div(hidden, _BLOCK) + (0 if mix is None else 1)  # One more works out the mix.
    launch(
        _read, (num_programs, num_rows),
        streams, strides, partials, weights.base, weights.scale, float(weights.norm_eps), float(weights.eps),
        out, out.stride(0), mix, 0 if mix is None else mix.stride(0), *pre_buffers,
        HIDDEN=hidden, ITERATIONS=weights.iterations, NUM_SLICES=num_slices, SLICES=padded(num_slices), BLOCK=_BLOCK,
    )  # fmt: skip


def hyper_read(
    workspace: Workspace, streams: Tensor, weights: HyperWeights, out: Tensor, mix: Tensor | None, dtype: torch.dtype
) -> None:
    workspace.take()
    _launch_read(workspace, streams, weights, out, mix, dtype)


@triton.jit
def _write(streams, strides, update, update_stride, mix, mix_stride, hidden, BLOCK: tl.constexpr):
    await_inputs()
    row = tl.program_id(1).to(tl.int64)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    four = tl.arange(0, 4)[:, None]
    streams += row * strides[0] + channels
    mix += row * mix_stride + four
    total = tl.load(mix) * tl.load(update + row * update_stride + channels, channels < hidden).to(tl.float32)
    for j in tl.static_range(4):
        total = tl.fma(tl.load(mix + 4 + 4 * j), tl.load(streams + j * strides[1], channels < hidden), total)
    tl.debug_barrier()  # Every stream is read before any is overwritten.
    tl.store(streams + four * strides[1], total, channels < hidden)


def hyper_write(streams: Tensor, update: Tensor, mix: Tensor) -> None:
    num_rows, _, hidden = streams.shape
    launch(
        _write, (ceil_div(hidden, 512), num_rows),
        streams, streams.stride()[:2], update, update.stride(0), mix, mix.stride(0), hidden, BLOCK=512,
    )  # fmt: skip


def hyper_step(
    workspace: Workspace,
    streams: Tensor,
    update: Tensor | None,
    weights: HyperWeights,
    norm: Norm,
    out: Tensor,
    mix: Tensor,
    shift: HyperShift | None,
) -> None:
    if card.current().is_hopper and out.dtype == torch.bfloat16 and hopper.takes(streams, out):
        hopper.hyper_step(workspace, streams, update, weights, norm, out, mix, shift)
        return
    if update is not None:
        hyper_write(streams, update, mix)
    (mixed,) = workspace.take((torch.float32, tuple(out.shape)))
    _launch_read(workspace, streams, weights, mixed, mix, out.dtype, shift)
    rms_norm(mixed, norm, out)
