"""Copying and adding rows."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs

_BLOCK = 1024
# The strides and the alignment of some callers' views change with the number of rows.
_UNSPECIALIZED = ["x", "x_row_stride", "x_group_stride", "out", "out_row_stride", "out_group_stride", "width"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _copy(
    x, x_row_stride, x_group_stride, out, out_row_stride, out_group_stride, sources, targets, width,
    ADDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, groups, blocks of columns)."""
    await_inputs(early=False)  # It stands between `split_rows` and attention, which reads the rows as it starts.
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    source = row
    if sources is not None:
        source = tl.load(sources + row).to(tl.int64)
    target = row
    if targets is not None:
        target = tl.load(targets + row).to(tl.int64)
    inside = (columns < width) & (source >= 0) & (target >= 0)
    values = tl.load(x + source * x_row_stride + group * x_group_stride + columns, inside).to(tl.float32)
    cells = out + target * out_row_stride + group * out_group_stride + columns
    if ADDS:
        values += tl.load(cells, inside).to(tl.float32)
    tl.store(cells, values, inside)


def copy(x: Tensor, out: Tensor, sources: Tensor | None = None, targets: Tensor | None = None) -> None:
    _launch_copy(x, out, sources, targets, adds=False)


def add(x: Tensor, out: Tensor) -> None:
    _launch_copy(x, out, None, None, adds=True)


def _launch_copy(x: Tensor, out: Tensor, sources: Tensor | None, targets: Tensor | None, *, adds: bool) -> None:
    if x.ndim == 2:
        x = x[:, None]
        out = out[:, None]
    num_rows = len(x) if sources is None else len(sources)
    _, num_groups, width = out.shape
    launch(
        _copy, (num_rows, num_groups, ceil_div(width, _BLOCK)), x, x.stride(0), x.stride(1), out, out.stride(0),
        out.stride(1), sources, targets, width, ADDS=adds, BLOCK=_BLOCK,
    )  # fmt: skip


@triton.jit
def _hyper_mean(streams, row_stride, stream_stride, out, out_stride, width, pre, BLOCK: tl.constexpr):
    """Grid: (rows, blocks of columns)."""
    await_inputs(early=False)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    first = streams + row * row_stride + columns
    total = tl.load(first, inside)
    if pre is None:
        for stream in tl.static_range(1, 4):
            total += tl.load(first + stream * stream_stride, inside)
        tl.store(out + row * out_stride + columns, total * 0.25, inside)
    else:
        total *= tl.load(pre + 4 * row)
        for stream in tl.static_range(1, 4):
            total = tl.fma(tl.load(first + stream * stream_stride, inside), tl.load(pre + 4 * row + stream), total)
        tl.store(out + row * out_stride + columns, total, inside)


def hyper_mean(streams: Tensor, out: Tensor, pre: Tensor | None = None) -> None:
    num_rows, width = out.shape
    launch(
        _hyper_mean, (num_rows, ceil_div(width, _BLOCK)), streams, streams.stride(0), streams.stride(1), out,
        out.stride(0), width, pre, BLOCK=_BLOCK,
    )  # fmt: skip
