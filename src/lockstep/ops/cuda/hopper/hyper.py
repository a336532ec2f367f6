"""Launching the two kernels of `hyper_step`."""

from torch import Tensor, float32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import Workspace, ceil_div
from lockstep.ops.types import HyperShift, HyperWeights, Norm

_WARPS = 16
_RESIDENTS = 12  # Of hyper_project.cu, on an SM.


def takes(streams: Tensor, out: Tensor) -> bool:
    """Whether channels can be moved four at a time."""
    sizes = streams.storage_offset(), *streams.stride()[:2], streams.shape[2], out.storage_offset(), out.stride(0)
    return all(size % 4 == 0 for size in sizes)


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
    num_rows, _, hidden = streams.shape
    strides = streams.stride()[:2]
    num_slices = ceil_div(hidden, 32)
    row_step = min(num_rows, max(card.current().num_sms * _RESIDENTS // num_slices, 1))
    pre_buffers = (shift.earlier, shift.own) if shift else (None, None)
    (partials,) = workspace.take((float32, (num_rows, num_slices, 32)))
    driver.launch(
        "hyper_project", num_slices * row_step, 32, 0,
        (streams, update, mix, weights.fn, partials, *strides, 0 if update is None else update.stride(0),
         mix.stride(0), num_rows, row_step, hidden),
        UPDATES=update is not None,
    )  # fmt: skip
    driver.launch(
        "hyper_mix", num_rows, 32 * _WARPS + 32, 4 * 33 * _WARPS,
        (streams, partials, weights.base, weights.scale, norm.weight, out, mix, *strides, out.stride(0), mix.stride(0),
         weights.iterations, float(weights.norm_eps), float(weights.eps), float(norm.eps),
         *pre_buffers),
        HIDDEN=hidden, WARPS=_WARPS, SHIFTED=shift is not None,
    )  # fmt: skip
