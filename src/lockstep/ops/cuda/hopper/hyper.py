"""Launching the kernels of `hyper_step` and `hyper_mix`."""

from torch import Tensor, float32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.hopper.update import PIECES, block_warps, operand, summed_piece_bytes
from lockstep.ops.cuda.launch import Workspace, ceil_div
from lockstep.ops.types import HyperWeights, Norm
from lockstep.ops.update import Update

_RESIDENT_WARPS = 16  # This and the next two are of hyper_step.cu. An SM holds so many, with 128 registers a thread.
_BUSY_CLUSTERS = 32
_MAX_CLUSTER_ROWS = 8

_SLICE = 512  # This and the next three are of hyper_project.cu.
_TILE_ROWS = 8
_PROJECT_WARPS = 8
_PROJECT_RESIDENTS = 2


def hyper_step(
    streams: Tensor, update: Update | None, mix: Tensor, pre: HyperWeights | Tensor, norm: Norm, out: Tensor
) -> None:
    num_rows, _, hidden = streams.shape
    warps = block_warps(hidden)
    given = operand(update)
    cluster_rows = 1 if given.num_ranks > 1 else min(ceil_div(num_rows, _BUSY_CLUSTERS), _MAX_CLUSTER_ROWS)
    weighting: tuple[Tensor | float | None, ...]
    if isinstance(pre, HyperWeights):
        weighting = pre.fn, pre.base, pre.scale, None, float(pre.norm_eps), float(pre.eps)
    else:
        weighting = None, None, None, pre, 0.0, 0.0
    driver.launch(
        "hyper_step", PIECES * ceil_div(num_rows, cluster_rows), 32 * warps,
        2 * 64 * PIECES * warps + summed_piece_bytes(hidden) + 16,
        (streams, mix, norm.weight, out, *weighting, float(norm.eps), *streams.stride()[:2], mix.stride(0),
         out.stride(0), num_rows, cluster_rows, *given.arguments),
        HIDDEN=hidden, UPDATES=update is not None, RANKS=given.num_ranks, SHIFTED=isinstance(pre, Tensor),
        RESIDENTS=1 if given.num_ranks > 1 else _RESIDENT_WARPS // warps,
    )  # fmt: skip


def slice_sums(workspace: Workspace, streams: Tensor, fn: Tensor) -> Tensor:
    """[rows, slices, 32]: a slice's 24 products with `fn`, and last its squares."""
    num_rows, _, hidden = streams.shape
    num_slices = 4 * ceil_div(hidden, _SLICE)
    resident_blocks = max(card.current().num_sms * _PROJECT_RESIDENTS // num_slices, 1)
    blocks_per_slice = min(resident_blocks, ceil_div(num_rows, _TILE_ROWS))
    partials = workspace.take_more(float32, (num_rows, num_slices, 32))
    driver.launch(
        "hyper_project", num_slices * blocks_per_slice, 32 * _PROJECT_WARPS,
        2 * _PROJECT_WARPS * _TILE_ROWS * 36 * 4,
        (streams, fn, partials, *streams.stride()[:2], num_rows, _TILE_ROWS * blocks_per_slice),
        HIDDEN=hidden,
    )  # fmt: skip
    return partials
