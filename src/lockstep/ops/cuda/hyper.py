"""Hyper-connections: reading a sublayer's input from the four streams, and writing its output back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.copies import hyper_mean
from lockstep.ops.cuda.hopper import hyper as hopper
from lockstep.ops.cuda.hopper.update import takes
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.cuda.rowwise import rms_norm
from lockstep.ops.types import HyperWeights, Norm
from lockstep.ops.update import Update, summed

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
def _projected(partials, row, norm_eps, HIDDEN: tl.constexpr, NUM_SLICES: tl.constexpr, SLICES: tl.constexpr):
    """The products of `fn` with a row's normalised streams."""
    slices = tl.arange(0, SLICES)[:, None]
    cells = partials + (row * NUM_SLICES + slices) * _SUMS + tl.arange(0, _SUMS)[None, :]
    sums = tl.sum(tl.load(cells, slices < NUM_SLICES, 0.0), 0)
    return sums * tl.rsqrt(tl.sum(tl.where(tl.arange(0, _SUMS) == _SUMS - 1, sums, 0.0)) / (4 * HIDDEN) + norm_eps)


@triton.jit
def _gate(m, base, scale, PART: tl.constexpr):
    """The sigmoids behind `pre`, which is part 0, or behind `post`."""
    outputs = 4 * PART + tl.arange(0, 4)
    return tl.sigmoid(tl.load(scale + PART) * tl.gather(m, outputs, 0) + tl.load(base + outputs))


@triton.jit
def _read(
    streams, strides, partials, base, scale, norm_eps, eps, out, out_stride,
    HIDDEN: tl.constexpr, NUM_SLICES: tl.constexpr, SLICES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of channels, rows)."""
    await_inputs()
    row = tl.program_id(1).to(tl.int64)
    four = tl.arange(0, 4)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(streams + row * strides[0] + four[:, None] * strides[1] + channels, (channels < HIDDEN)[None, :], 0.0)
    pre = _gate(_projected(partials, row, norm_eps, HIDDEN, NUM_SLICES, SLICES), base, scale, 0) + eps
    tl.store(out + row * out_stride + channels, tl.sum(pre[:, None] * x, 0), channels < HIDDEN)


@triton.jit
def _mix(
    partials, base, scale, norm_eps, eps, mix, mix_stride, pre,
    HIDDEN: tl.constexpr, ITERATIONS: tl.constexpr, NUM_SLICES: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Grid: (rows,)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    m = _projected(partials, row, norm_eps, HIDDEN, NUM_SLICES, SLICES)
    four = tl.arange(0, 4)
    sixteen = tl.arange(0, 16)
    if pre is not None:
        tl.store(pre + 4 * row + four, _gate(m, base, scale, 0) + eps)
    tl.store(mix + row * mix_stride + four, 2.0 * _gate(m, base, scale, 1))
    c = (tl.load(scale + 2) * tl.gather(m, 8 + sixteen, 0) + tl.load(base + 8 + sixteen)).reshape(4, 4)
    c = tl.exp(c - tl.max(c, 1)[:, None])
    c = c / tl.sum(c, 1)[:, None] + eps
    c /= tl.sum(c, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        c /= tl.sum(c, 1)[:, None] + eps
        c /= tl.sum(c, 0)[None, :] + eps
    tl.store(mix + row * mix_stride + 4 + sixteen, c.reshape(16))


def _slice_sums(workspace: Workspace, streams: Tensor, fn: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, slices, 32], beside what the op has taken from `workspace`."""
    if _has_hopper_kernels(dtype, streams) and len(fn) > 4:
        return hopper.slice_sums(workspace, streams, fn)
    num_rows, _, hidden = streams.shape
    num_slices = ceil_div(4 * hidden, _SLICE)
    partials = workspace.take_more(torch.float32, (num_rows, num_slices, _SUMS.value))
    launch(
        _project, (num_slices, ceil_div(num_rows, _ROWS)), streams, streams.stride()[:2], fn, partials, num_rows,
        HIDDEN=hidden, OUTPUTS=len(fn), ROWS=_ROWS, SLICE=_SLICE,
        PRECISION="tf32x3" if card.current().is_nvidia and dtype != torch.float32 else "ieee",
    )  # fmt: skip
    return partials


def _has_hopper_kernels(dtype: torch.dtype, *tensors: Update | None) -> bool:
    return card.current().is_hopper and dtype == torch.bfloat16 and takes(*tensors)


def _launch_read(workspace: Workspace, streams: Tensor, weights: HyperWeights, out: Tensor, dtype: torch.dtype) -> None:
    num_rows, _, hidden = streams.shape
    partials = _slice_sums(workspace, streams, weights.fn[:4], dtype)
    num_slices = partials.shape[1]
    launch(
        _read, (ceil_div(hidden, _BLOCK), num_rows),
        streams, streams.stride()[:2], partials, weights.base, weights.scale, float(weights.norm_eps),
        float(weights.eps), out, out.stride(0),
        HIDDEN=hidden, NUM_SLICES=num_slices, SLICES=padded(num_slices), BLOCK=_BLOCK,
    )  # fmt: skip


def hyper_read(workspace: Workspace, streams: Tensor, weights: HyperWeights, out: Tensor, dtype: torch.dtype) -> None:
    workspace.take()
    _launch_read(workspace, streams, weights, out, dtype)


def hyper_mix(
    workspace: Workspace, streams: Tensor, weights: HyperWeights, mix: Tensor, pre: Tensor | None, dtype: torch.dtype
) -> None:
    num_rows, _, hidden = streams.shape
    workspace.take()
    partials = _slice_sums(workspace, streams, weights.fn, dtype)
    num_slices = partials.shape[1]
    launch(
        _mix, (num_rows,),
        partials, weights.base, weights.scale, float(weights.norm_eps), float(weights.eps), mix, mix.stride(0), pre,
        HIDDEN=hidden, ITERATIONS=weights.iterations, NUM_SLICES=num_slices, SLICES=padded(num_slices),
        num_warps=ceil_div(padded(num_slices), 64),
    )  # fmt: skip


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
    update: Update | None,
    mix: Tensor,
    pre: HyperWeights | Tensor,
    norm: Norm,
    out: Tensor,
) -> None:
    if _has_hopper_kernels(out.dtype, streams, update, out):
        hopper.hyper_step(streams, update, mix, pre, norm, out)
        return
    if update is not None:
        hyper_write(streams, summed(update), mix)
    (mixed,) = workspace.take((torch.float32, tuple(out.shape)))
    if isinstance(pre, HyperWeights):
        _launch_read(workspace, streams, pre, mixed, out.dtype)
    else:
        hyper_mean(streams, mixed, pre)
    rms_norm(mixed, norm, out)
