"""Products of a step's rows with one matrix, and the embedding lookup."""

import triton
import triton.language as tl
from torch import Tensor, float32

from lockstep.ops.cuda import card, rowwise, tiles
from lockstep.ops.cuda.ampere import floats
from lockstep.ops.cuda.blocks import matrices as block_matrices
from lockstep.ops.cuda.fp8 import readable
from lockstep.ops.cuda.hopper import few_rows, schedules
from lockstep.ops.cuda.hopper import norm as hopper_norm
from lockstep.ops.cuda.hopper import product as hopper
from lockstep.ops.cuda.hopper.rounding import aligned
from lockstep.ops.cuda.hopper.update import residual_norm, takes_residual
from lockstep.ops.cuda.launch import MAX_SPLIT_TILES, Workspace, ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs, prefetch
from lockstep.ops.cuda.product import Form, product, row_elements, store_tile, tile_features
from lockstep.ops.types import Matrix, Norm
from lockstep.ops.update import Update, summed

_BAND = tl.constexpr(8)  # Tiles of rows that sweep the weights together, sharing them through L2.
_PREFETCH_BYTES = 512  # For each thread.


@triton.jit
def _prefetch_weights(data, form, features, start, stop, THREADS: tl.constexpr, BYTES: tl.constexpr):
    """Weights do not depend on the kernel before, so they can be on their way while it ends."""
    SIZE: tl.constexpr = data.dtype.element_ty.primitive_bitwidth // 8
    PACKED: tl.constexpr = 2 if form.format == "mxfp4" else 1
    starts = (data + features.to(tl.int64) * row_elements(form)).to(tl.pointer_type(tl.uint8))
    offsets = start * SIZE // PACKED + tl.arange(0, THREADS // features.shape[0])[None, :] * BYTES
    prefetch(starts[:, None] + offsets, tl.minimum(stop * SIZE // PACKED - offsets, BYTES))


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x, x_strides, data, scales, form, bias, scale, limit, out, out_strides, partials, arrivals, num_rows, part_inputs,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr, THREADS: tl.constexpr,
    GATED: tl.constexpr, PARTS: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles, groups, parts). With `partials` a program sums one part, and the last to end adds them up."""
    row_tiles = (num_rows + M - 1) // M
    band_tiles = tl.num_programs(0) // row_tiles * _BAND
    band = tl.program_id(0) // band_tiles * _BAND
    within = tl.program_id(0) % band_tiles
    height = tl.minimum(row_tiles - band, _BAND)
    tile = within // height
    group = tl.program_id(1)
    rows = ((band + within % height) * M + tl.arange(0, M)).to(tl.int64)
    live = rows < num_rows
    features = group * form.n + tile_features(form, tile, N, GATED)
    x_rows = x + rows * x_strides[0] + group * x_strides[1]
    start = tl.program_id(2) * part_inputs
    stop = tl.minimum(start + part_inputs, form.k)
    if PREFETCH:
        _prefetch_weights(data, form, features, start, stop, THREADS, PREFETCH)
    await_inputs()

    total = tl.zeros((N, M), tl.float32)
    if PARTS == 1:
        total = product(data, scales, form, features, x_rows, live, 0, form.k, K, STAGES)
    elif partials is None:
        for start in range(0, form.k, part_inputs):
            stop = tl.minimum(start + part_inputs, form.k)
            total += product(data, scales, form, features, x_rows, live, start, stop, K, STAGES)
    else:
        part = product(data, scales, form, features, x_rows, live, start, stop, K, STAGES)
        index = group * tl.num_programs(0) + tl.program_id(0)
        cells = partials + index * (PARTS * M * N) + tl.arange(0, N)[:, None] + tl.arange(0, M)[None, :] * N
        tl.store(cells + tl.program_id(2) * (M * N), part, live[None, :])
        tl.debug_barrier()
        if tl.atomic_add(arrivals + index, 1, sem="acq_rel") < PARTS - 1:
            return
        tl.store(arrivals + index, 0)
        for i in tl.static_range(PARTS):
            total += tl.load(cells + i * (M * N), live[None, :], 0.0, cache_modifier=".cg")

    if bias is not None:
        total += tl.load(bias + features - group * form.n)[:, None]
    store_tile(out + rows * out_strides[0] + group * out_strides[1], live, form, tile, total * scale, limit, GATED)


def linear(
    workspace: Workspace,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    gated: bool = False,
    limit: float | None = None,
) -> None:
    if gated != weight.gated:
        raise ValueError("a matrix must be marked as gated, before it is packed, if and only if it is used so")
    if weight.has_blocks:
        block_matrices.linear(workspace, x, weight, out, bias, scale, limit)
        return
    if weight.tiled:
        hopper.linear(workspace, x, weight, out, bias=bias, scale=scale, limit=limit)
        return
    if floats.takes(weight, x.dtype):
        floats.linear(workspace, x, weight, out, bias, scale, limit)
        return
    num_rows = len(x)
    num_groups = weight.groups if x.ndim == 3 else 1
    tile = tiles.linear_tile(weight, x.dtype, num_rows)
    part_inputs = tiles.split_inputs(weight)
    form = Form.of(weight, tile.inputs)
    if x.ndim == 2 and not gated:
        form = form._replace(n=form.num_features)
    num_tiles = ceil_div(num_rows, tile.rows) * ceil_div(form.num_features // num_groups, tile.features)
    num_parts = ceil_div(weight.k, part_inputs)
    partials = None
    if num_parts > 1 and num_rows <= tiles.SPREAD_ROWS:
        assert num_groups * num_tiles <= MAX_SPLIT_TILES
        (partials,) = workspace.take((float32, (num_groups * num_tiles, num_parts, tile.rows, tile.features)))
    x_strides = _row_and_group_strides(x)
    out_strides = _row_and_group_strides(out)
    prefetches = card.current().is_hopper and num_rows <= 32 and weight.k % 32 == 0
    launch(
        _linear, (num_tiles, num_groups, 1 if partials is None else num_parts),
        x, x_strides, readable(weight.data), weight.scales, form, bias, float(scale),
        None if limit is None else float(limit), out, out_strides, partials, workspace.arrivals, num_rows, part_inputs,
        M=tile.rows, N=tile.features, K=tile.inputs, STAGES=tile.stages, THREADS=32 * tile.warps,
        GATED=gated, PARTS=min(num_parts, 2) if partials is None else num_parts,
        PREFETCH=_PREFETCH_BYTES if prefetches else 0, num_warps=tile.warps,
    )  # fmt: skip


def rms_norm(x: Tensor, norm: Norm, out: Tensor, add: Update | None = None, scale: float = 1.0) -> None:
    if add is None and hopper_norm.takes(x, out):
        hopper_norm.rms_norm(x, norm, out)
    elif add is not None and takes_residual(x, add, out):
        residual_norm(x, norm, out, add, scale)
    else:
        rowwise.rms_norm(x, norm, out, summed(add), scale)


def normed_linear(workspace: Workspace, x: Tensor, norm: Norm, normed: Tensor, weight: Matrix, out: Tensor) -> None:
    may_fuse = weight.tiled and weight.groups == 1 and hopper_norm.takes(x, normed)
    split = schedules.for_few_rows(weight, len(x), normed=True) if may_fuse else None
    if split:
        workspace.take()
        few_rows.launch(split, aligned(workspace, x[:, None]), weight, out[:, None], norm=norm)
    else:
        rms_norm(x, norm, normed)
        linear(workspace, normed, weight, out)


def _row_and_group_strides(tensor: Tensor) -> tuple[int, int]:
    return tensor.stride(0), tensor.stride(1) if tensor.ndim == 3 else 0


@triton.jit
def _embed(
    table, scales, form, tokens, first_token, num_tokens, out, out_stride, scale,
    TILED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs(early=False)  # So that attention, which reads the rows as it starts, cannot start before they exist.
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    inside = columns < form.k
    if first_token is not None:
        token -= first_token
        is_held = (token >= 0) & (token < num_tokens)
        token = tl.where(is_held, token, 0)
    if TILED:  # As hopper/layout.py has it.
        g = token % 16 // 2
        line = token // 64 * tl.cdiv(form.k, 128) * 128 + (token & 48 | token % 2 * 8 | g)
        places = line * 64 + columns // 64 * 4096 + (columns % 64 ^ g * 8)
    elif scales is None:
        places = token * form.k + columns
    else:  # Where `pack` has moved a quantised column.
        places = token * row_elements(form) + (columns & ~62 | (columns & 6) << 3 | (columns & 56) >> 2)
    values = tl.load(table + places, inside).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + token * tl.cdiv(form.k, form.block_k) + columns // form.block_k, inside)
    values *= scale
    if first_token is not None:
        values = tl.where(is_held, values, 0.0)
    tl.store(out + row * out_stride + columns, values, inside)


def embed(table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0, first_token: int | None = None) -> None:
    if table.has_blocks:
        block_matrices.embed(table, tokens, out, scale, first_token)
        return
    launch(
        _embed, (len(tokens), ceil_div(table.k, 1024)), table.data, table.scales, Form.of(table, 1), tokens,
        first_token, table.groups * table.n, out, out.stride(0), float(scale), table.tiled, 1024,
    )  # fmt: skip
