"""The ops on matrices with block types: dense and per-head products, the experts' products, and the embedding.

On NVIDIA's cards, integer products go to ampere/. Triton takes them on AMD's, and products in floats everywhere.
A gate and its up projection may differ in type. Each then has a launch of its own, and the second applies the gate.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor, float32, int32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.ampere import blocks as cuda_kernels
from lockstep.ops.cuda.ampere import formats
from lockstep.ops.cuda.ampere.pipeline import Product, Routes
from lockstep.ops.cuda.blocks import tiles
from lockstep.ops.cuda.blocks.decoders import table_of
from lockstep.ops.cuda.blocks.exact import PART, Operand, round_inputs, swiglu
from lockstep.ops.cuda.blocks.product import BlockForm, float_weights, product
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.cuda.product import LAYOUT
from lockstep.ops.types import Matrix

UNSORTED_PAIRS = 128  # The most that `Routes` may have without `members`.
_EMBEDDED_PARTS = 32  # By one program.


def pack(matrix: Matrix) -> Matrix:
    """The bytes stay as they are, so that the CPU's kernels can read them too."""
    table_of(matrix.format, matrix.data.device)
    formats.table_of(matrix.format, matrix.data.device)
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


def _is_for_cuda_kernels(matrix: Matrix) -> bool:
    return card.current().is_nvidia and tiles.is_integer(matrix)


def _products(workspace: Workspace, weight: Matrix, out: Tensor, limit: float | None) -> list[Product]:
    limit = None if limit is None else float(limit)
    if weight.up is None or (_is_for_cuda_kernels(weight) and weight.format == weight.up.format):
        return [Product(weight, out, None, limit)]
    # A program reads only the gates that it then overwrites, so they can wait in `out`.
    fits_in_out = out.dtype == float32 and out.is_contiguous()
    gates = out if fits_in_out else workspace.take_more(float32, (len(out), 1, weight.n))
    return [
        Product(replace(weight, up=None, gated=False), gates),
        Product(replace(weight.up, gated=False), out, gates, limit),
    ]


def _prepare_inputs(workspace: Workspace, x: Tensor, products: list[Product]) -> list[Operand | Tensor]:
    """For each product of `x` [rows, groups, k], a Triton kernel's inputs, or room for the CUDA C++ one."""
    are_integer = [tiles.is_integer(product.matrix) for product in products]
    if not any(are_integer):
        return [Operand(x) for _ in products]
    rounded = cuda_kernels.take_room(workspace, x) if card.current().is_nvidia else round_inputs(workspace, x)
    return [rounded if is_integer else Operand(x) for is_integer in are_integer]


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
    products = _products(workspace, weight, out, limit)
    for part, inputs in zip(products, _prepare_inputs(workspace, x, products), strict=True):
        if isinstance(inputs, Tensor):
            cuda_kernels.multiply(x, inputs, part._replace(bias=bias, scale=scale))
            continue
        matrix, target, gates, gate_limit, *_ = part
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


def _members_of_few(workspace: Workspace, ids: Tensor, tile_rows: int) -> Tensor:
    """`Routes.members` for a step of few pairs, in which most experts need no tile."""
    members = workspace.take_more(int32, (ids.numel(), tile_rows))
    launch(_sort_few, (ids.numel(),), ids, members, ids.numel(), tile_rows, UNSORTED_PAIRS)
    return members


def project(workspace: Workspace, x: Tensor, like: Matrix, routes: Routes, out: Tensor, limit: float | None) -> None:
    """The experts' gated product, or their down projection. `out` is contiguous, with a row for each pair."""
    members = routes.members
    products = _products(workspace, like, out[:, None], limit)
    all_inputs = _prepare_inputs(workspace, x[:, None], products)
    for field, (part, inputs) in enumerate(zip(products, all_inputs, strict=True), start=0 if like.gated else 2):
        if isinstance(inputs, Tensor):
            cuda_kernels.multiply(x[:, None], inputs, part._replace(routes=routes, field=field))
            continue
        matrix, target, gates, gate_limit, *_ = part
        tile = tiles.tile_for(matrix, routes.tile_rows)
        if members is None:
            members = _members_of_few(workspace, routes.ids, routes.tile_rows)
        data_like = x.new_empty(0, dtype=matrix.data.dtype)  # The kernel takes only the type from this.
        launch(
            _project, (len(members) * ceil_div(matrix.n, tile.features),),
            inputs.values, inputs.values.stride(0), inputs.factors, routes.addresses, data_like,
            table_of(matrix.format, x.device), BlockForm.of(matrix), routes.ids, members, routes.places, gates,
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
