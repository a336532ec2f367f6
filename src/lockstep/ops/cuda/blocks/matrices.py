"""The ops on matrices with block types: dense and per-head products, the experts' products, and the embedding.

A gate and its up projection may differ in type, so each has a launch of its own. The second applies the gate.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, float32, int32

from lockstep.ops.cuda.blocks import tiles
from lockstep.ops.cuda.blocks.decoders import table_of
from lockstep.ops.cuda.blocks.exact import PART, Operand, round_inputs, swiglu
from lockstep.ops.cuda.blocks.product import BlockForm, float_weights, product
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.cuda.product import LAYOUT
from lockstep.ops.types import Matrix

_EMBEDDED_PARTS = 32  # By one program.


def pack(matrix: Matrix) -> Matrix:
    """The bytes stay as they are, so that the CPU's kernels can read them too."""
    table_of(matrix.format, matrix.data.device)
    data = matrix.data.contiguous()
    if data.data_ptr() % 2:  # Scales are loaded as float16s.
        data = data.clone()
    return replace(matrix, data=data, up=matrix.up and pack(matrix.up), layout=LAYOUT)


@triton.jit
def _store(values, form, features, live, out_rows, gate_rows, limit):
    """Write a [features, columns] tile. With `gate_rows`, the values are the up projection's."""
    mask = (features < form.n)[:, None] & live[None, :]
    if gate_rows is not None:
        values = swiglu(tl.load(gate_rows[None, :] + features[:, None], mask, 0.0), values, limit)
    tl.store(out_rows[None, :] + features[:, None], values, mask)


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x, x_strides, factors, data, table, form, bias, scale, gates, limit, out, out_strides, num_rows,
    METHOD: tl.constexpr, M: tl.constexpr, COLUMNS: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows * tiles of features, groups)."""
    await_inputs()
    feature_tiles = tl.cdiv(form.n, N)
    first_row = tl.program_id(0) // feature_tiles * M
    features = tl.program_id(0) % feature_tiles * N + tl.arange(0, N)
    group = tl.program_id(1)
    num_live = tl.minimum(num_rows - first_row, M)
    live = tl.arange(0, COLUMNS) < num_live
    rows = (first_row + tl.where(live, tl.arange(0, COLUMNS), 0)).to(tl.int64)
    held = tl.minimum(features, form.n - 1)

    starts = rows * x_strides[0] + group * x_strides[1]
    values = product(data, table, form, group * form.n + held, x, factors, starts, num_live, METHOD)
    if bias is not None:
        values += tl.load(bias + held)[:, None]
    out_rows = out + rows * out_strides[0] + group * out_strides[1]
    _store(values * scale, form, features, live, out_rows, None if gates is None else gates + rows * form.n, limit)


@triton.jit
def _project(
    x, x_stride, factors, addresses, data_like, table, form, ids, members, places, gates, limit, out,
    METHOD: tl.constexpr, M: tl.constexpr, COLUMNS: tl.constexpr, N: tl.constexpr, FIELD: tl.constexpr,
    CHOSEN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of pairs * tiles of features). `FIELD` is the matrix's column in the table of addresses."""
    await_inputs(early=False)  # A later product, if it is product.cu's, reads the sorted pairs as it starts.
    feature_tiles = tl.cdiv(form.n, N)
    tile_members = members + tl.program_id(0) // feature_tiles * M
    leader = tl.load(tile_members)
    if leader < 0:
        return
    pairs = tl.load(tile_members + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS) < M, -1)
    live = pairs >= 0
    pairs = tl.where(live, pairs, leader)
    targets = (pairs if places is None else tl.load(places + pairs)).to(tl.int64)
    sources = targets if FIELD == 2 else (pairs // CHOSEN).to(tl.int64)
    features = tl.program_id(0) % feature_tiles * N + tl.arange(0, N)

    data = tl.load(addresses + 4 * tl.load(ids + leader) + FIELD).to(data_like.dtype)
    held = tl.minimum(features, form.n - 1)
    values = product(data, table, form, held, x, factors, sources * x_stride, tl.sum(live.to(tl.int32)), METHOD)
    gate_rows = None if gates is None else gates + targets * form.n
    _store(values, form, features, live, out + targets * form.n, gate_rows, limit)


class _Pass(NamedTuple):
    """One launch of a product."""

    matrix: Matrix
    inputs: Operand
    out: Tensor
    gates: Tensor | None = None  # The gate's contiguous float32 results, if the matrix is its up projection.
    limit: float | None = None


def _passes(workspace: Workspace, x: Tensor, weight: Matrix, out: Tensor, limit: float | None) -> list[_Pass]:
    """For `x` [rows, groups, k]. This queues its rounding, if any pass needs that."""
    is_needed = any(matrix and tiles.is_integer(matrix) for matrix in (weight, weight.up))
    rounded = round_inputs(workspace, x) if is_needed else None

    def inputs_of(matrix: Matrix) -> Operand:
        return rounded if rounded and tiles.is_integer(matrix) else Operand(x)

    if weight.up is None:
        return [_Pass(weight, inputs_of(weight), out)]
    # A program reads only the gates that it then overwrites, so they can wait in `out`.
    fits_in_out = out.dtype == float32 and out.is_contiguous()
    gates = out if fits_in_out else workspace.take_more(float32, (len(out), 1, weight.n))
    limit = None if limit is None else float(limit)
    return [_Pass(weight, inputs_of(weight), gates), _Pass(weight.up, inputs_of(weight.up), out, gates, limit)]


def _tile_options(tile: tiles.BlockTile) -> dict[str, object]:
    return {"METHOD": tile.method, "M": tile.rows, "COLUMNS": tile.columns, "N": tile.features, "num_warps": tile.warps}


def linear(
    workspace: Workspace, x: Tensor, weight: Matrix, out: Tensor, bias: Tensor | None, scale: float, limit: float | None
) -> None:
    if x.ndim == 2:
        x = x[:, None]
        out = out[:, None]
        weight = replace(weight, n=weight.groups * weight.n, groups=1)
    workspace.take()
    for matrix, inputs, target, gates, gate_limit in _passes(workspace, x, weight, out, limit):
        tile = tiles.tile_for(matrix, tiles.linear_rows(len(x)))
        launch(
            _linear, (ceil_div(len(x), tile.rows) * ceil_div(matrix.n, tile.features), matrix.groups),
            inputs.values, inputs.values.stride()[:2], inputs.factors, matrix.data, table_of(matrix.format, x.device),
            BlockForm.of(matrix), bias, float(scale), gates, gate_limit, target, target.stride()[:2], len(x),
            **_tile_options(tile),
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_few(ids, members, num_pairs, M: tl.constexpr, MOST_PAIRS: tl.constexpr):
    """Grid: (pairs). Each pair has a tile. Every M-th pair of an expert fills its own, and the rest stay empty."""
    await_inputs()
    pair = tl.program_id(0)
    pairs = tl.arange(0, MOST_PAIRS)
    expert = tl.load(ids + pair)
    is_fellow = (tl.load(ids + pairs, pairs < num_pairs, -1) == expert) & (expert >= 0)
    num_earlier = tl.sum((is_fellow & (pairs < pair)).to(tl.int32))
    is_member = is_fellow & (pairs >= pair) & (num_earlier % M == 0)
    cells = tl.cumsum(is_member.to(tl.int32), 0) - 1
    tl.store(members + pair * M + cells, pairs, is_member & (cells < M))
    tl.store(members + pair * M + tl.arange(0, M), -1, tl.arange(0, M) >= tl.sum(is_member.to(tl.int32)))


def sort_few(workspace: Workspace, ids: Tensor, tile_rows: int, most_pairs: int) -> Tensor:
    """`Routes.members` for a step of few pairs, in which most experts need no tile."""
    members = workspace.take_more(int32, (ids.numel(), tile_rows))
    launch(_sort_few, (ids.numel(),), ids, members, ids.numel(), tile_rows, most_pairs)
    return members


class Routes(NamedTuple):
    """Which rows go to which experts, and where those lie."""

    addresses: Tensor
    ids: Tensor
    members: Tensor  # [tiles, rows of a tile]: pairs that chose one expert, and then -1s.
    places: Tensor | None  # Each pair's row in the intermediate results, if that is not the pair's own number.


def project(workspace: Workspace, x: Tensor, like: Matrix, routes: Routes, out: Tensor, limit: float | None) -> None:
    """The experts' gated product, or their down projection. `out` is contiguous, with a row for each pair."""
    num_tiles, tile_rows = routes.members.shape
    passes = _passes(workspace, x[:, None], like, out, limit)
    for field, (matrix, inputs, target, gates, gate_limit) in enumerate(passes, start=0 if like.gated else 2):
        tile = tiles.tile_for(matrix, tile_rows)
        data_like = x.new_empty(0, dtype=matrix.data.dtype)  # The kernel takes only the type from this.
        launch(
            _project, (num_tiles * ceil_div(matrix.n, tile.features),),
            inputs.values, inputs.values.stride(0), inputs.factors, routes.addresses, data_like,
            table_of(matrix.format, x.device), BlockForm.of(matrix), routes.ids, routes.members, routes.places, gates,
            gate_limit, target, FIELD=field, CHOSEN=routes.ids.shape[1], **_tile_options(tile),
        )  # fmt: skip


@triton.jit
def _embed(data, table, form, tokens, first_token, out, out_stride, scale, PARTS: tl.constexpr):
    """Grid: (rows, tiles of parts)."""
    await_inputs(early=False)  # As for a dense table.
    row = tl.program_id(0).to(tl.int64)
    parts = tl.program_id(1) * PARTS + tl.arange(0, PARTS)[:, None]
    wanted = tl.load(tokens + row).to(tl.int64) - first_token
    token = tl.minimum(tl.maximum(wanted, 0), form.n - 1)
    values = float_weights(form, table, data + token * form.row_elements, tl.minimum(parts, form.num_parts - 1))
    cells = out + row * out_stride + parts * PART + tl.arange(0, PART)[None, :]
    tl.store(cells, tl.where(token == wanted, values * scale, 0.0), parts < form.num_parts)


def embed(table: Matrix, tokens: Tensor, out: Tensor, scale: float, first_token: int | None) -> None:
    form = BlockForm.of(table)._replace(n=table.groups * table.n)
    launch(
        _embed, (len(tokens), ceil_div(form.num_parts, _EMBEDDED_PARTS)),
        table.data, table_of(table.format, out.device), form, tokens, first_token or 0, out, out.stride(0),
        float(scale), _EMBEDDED_PARTS,
    )  # fmt: skip
