"""The routed experts. A *pair* is a row and one of its choices; a tile holds pairs that chose the same expert."""

import triton
import triton.language as tl
from torch import Tensor, float32, int32

from lockstep.ops.cuda import tiles
from lockstep.ops.cuda.ampere import floats
from lockstep.ops.cuda.ampere.pipeline import Routes
from lockstep.ops.cuda.blocks import matrices as block_matrices
from lockstep.ops.cuda.blocks import tiles as block_tiles
from lockstep.ops.cuda.fp8 import readable
from lockstep.ops.cuda.hopper import few_experts
from lockstep.ops.cuda.hopper import product as hopper
from lockstep.ops.cuda.launch import Workspace, ceil_div, launch, padded
from lockstep.ops.cuda.primitives import await_inputs
from lockstep.ops.cuda.product import Form, product, store_tile, tile_features
from lockstep.ops.types import Experts, Matrix

_UNSORTED_PAIRS = tl.constexpr(block_matrices.UNSORTED_PAIRS)  # So few are found faster than they are sorted.


@triton.jit(do_not_specialize=["num_pairs"])
def _sort(ids, members, num_pairs, M: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (experts). List each expert's pairs in whole tiles of `members`, filled up with -1.

    Expert e starts at tile e + (pairs of lower experts) // M, which leaves room for all without a prefix sum.
    """
    await_inputs()
    expert = tl.program_id(0)
    lower = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        chosen = tl.load(ids + pairs, pairs < num_pairs, -1)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    before = tl.sum(lower)
    first = (expert + before // M) * M
    count = 0
    for start in range(0, num_pairs, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        mine = (tl.load(ids + pairs, pairs < num_pairs, -1) == expert).to(tl.int32)
        tl.store(members + first + count + tl.cumsum(mine, 0) - 1, pairs, mine != 0)
        count += tl.sum(mine)
    stop = (expert + 1 + tl.where(expert == tl.num_programs(0) - 1, num_pairs, before + count) // M) * M
    for start in range(first + count, stop, BLOCK):
        cells = start + tl.arange(0, BLOCK)
        tl.store(members + cells, -1, cells < stop)


@triton.jit
def _aligned(address, like):
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit(do_not_specialize=["num_pairs"])
def _project(
    x, x_stride, addresses, data_like, scales_like, form, ids, members, places, num_pairs, limit, out,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr, GATED: tl.constexpr, CHOSEN: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of pairs * tiles of features). Without `members`, every M-th pair of an expert leads a tile."""
    await_inputs(early=False)  # The second product, if it is product.cu's, reads the sorted pairs as it starts.
    feature_tiles = (form.num_features + N - 1) // N
    index = tl.program_id(0) // feature_tiles
    tile = tl.program_id(0) % feature_tiles
    if members is None:
        everyone = tl.arange(0, _UNSORTED_PAIRS)
        expert = tl.load(ids + index)
        same = tl.load(ids + everyone, everyone < num_pairs, -1) == expert
        rank = tl.sum((same & (everyone < index)).to(tl.int32))
        if (expert < 0) | (rank % M != 0):
            return
        lanes = tl.cumsum(same.to(tl.int32), 0) - 1 - rank
        pairs = tl.max(tl.where(same[None, :] & (lanes[None, :] == tl.arange(0, M)[:, None]), everyone[None, :], -1), 1)
    else:
        leader = tl.load(members + index * M)
        if leader < 0:
            return
        expert = tl.load(ids + leader)
        pairs = tl.load(members + index * M + tl.arange(0, M))

    entry = addresses + expert * 4 + (0 if GATED else 2)
    data = _aligned(entry, data_like)
    scales = data if scales_like is None else _aligned(entry + 1, scales_like)
    targets = (pairs if places is None else tl.load(places + pairs, pairs >= 0, 0)).to(tl.int64)
    x_rows = x + ((pairs // CHOSEN).to(tl.int64) if GATED else targets) * x_stride
    values = product(data, scales, form, tile_features(form, tile, N, GATED), x_rows, pairs >= 0, 0, form.k, K, STAGES)
    store_tile(out + targets * form.n, pairs >= 0, form, tile, values, limit, GATED)


@triton.jit
def _combine(
    terms, ids, places, weights, weights_stride, add, add_stride, out, out_stride, width,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(CHOSEN):
        pair = row * CHOSEN + j
        place = tl.where(tl.load(ids + pair) < 0, -1, pair) if places is None else tl.load(places + pair).to(tl.int64)
        term = tl.load(terms + place * width + columns, (place >= 0) & (columns < width)).to(tl.float32)
        total = tl.where(place >= 0, tl.fma(term, tl.load(weights + row * weights_stride + j), total), total)
    if add is not None:
        total += tl.load(add + row * add_stride + columns, columns < width).to(tl.float32)
    tl.store(out + row * out_stride + columns, total, columns < width)


@triton.jit
def _unsort(terms, places, out, width, CHOSEN: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (rows, blocks of columns). A program takes all pairs of a row, since most may have no term."""
    await_inputs()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for j in tl.static_range(CHOSEN):
        pair = tl.program_id(0).to(tl.int64) * CHOSEN + j
        place = tl.load(places + pair).to(tl.int64)
        is_wanted = (place >= 0) & (columns < width)
        tl.store(out + pair * width + columns, tl.load(terms + place * width + columns, is_wanted), is_wanted)


def experts(
    workspace: Workspace,
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    out: Tensor,
    add: Tensor | None,
    limit: float | None,
) -> None:
    if few_experts.suits(experts, ids):
        few_experts.experts(workspace, x, experts, ids, weights, out, add, limit)
        return
    terms, places = _find_terms(workspace, x, experts, ids, limit)
    add_terms(terms, ids, weights, out, add, places)


def expert_terms(
    workspace: Workspace, x: Tensor, experts: Experts, ids: Tensor, terms: Tensor, limit: float | None
) -> None:
    by_pair = terms.view(ids.numel(), -1)
    found, places = _find_terms(workspace, x, experts, ids, limit, by_pair)
    if places is not None:
        width = by_pair.shape[1]
        launch(_unsort, (len(ids), ceil_div(width, 4096)), found, places, by_pair, width, ids.shape[1], BLOCK=4096)


def add_terms(
    terms: Tensor, ids: Tensor, weights: Tensor, out: Tensor, add: Tensor | None = None, places: Tensor | None = None
) -> None:
    """`places` gives each pair's row in `terms`, if that is not the pair's own number."""
    num_rows, width = out.shape
    launch(
        _combine, (num_rows, ceil_div(width, 1024)),
        terms, ids, places, weights, weights.stride(0), add, 0 if add is None else add.stride(0), out, out.stride(0),
        width, CHOSEN=ids.shape[1], BLOCK=1024,
    )  # fmt: skip


def _find_terms(
    workspace: Workspace, x: Tensor, experts: Experts, ids: Tensor, limit: float | None, by_pair: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Each pair's term, and the `places` of `add_terms`. Terms that lie in the pairs' own order go to `by_pair`."""
    gate_up = experts.gate_up[0]
    down = experts.down[0]
    if not gate_up.gated:
        raise ValueError("an expert's first matrix must be marked as gated before it is packed")
    num_rows, num_chosen = ids.shape
    num_pairs = ids.numel()
    share = num_chosen / experts.num_in_layer
    is_sorted = padded(num_rows) * num_chosen > _UNSORTED_PAIRS.value
    # Integer experts keep float32 between their products, as they do on the CPU.
    inner_dtype = float32 if gate_up.has_blocks and block_tiles.is_integer(down) else x.dtype
    terms_dtype = float32 if down.has_blocks else x.dtype
    inner, terms = workspace.take((inner_dtype, (num_pairs, gate_up.n)), (terms_dtype, (num_pairs, down.n)))

    # A shard that cuts FP8 blocks can leave one product to product.cu and the other to Triton. Each has its own sort.
    pairs = hopper.sort(workspace, experts, ids) if gate_up.tiled or down.tiled else None
    places = pairs.places if pairs else None
    if by_pair is not None and by_pair.dtype != terms_dtype:
        raise ValueError(f"these experts' terms are {terms_dtype}, not {by_pair.dtype}")
    if by_pair is not None and places is None:
        terms = by_pair
    tile = members = routes = None
    takes_routes = [matrix.has_blocks or floats.takes(matrix, x.dtype) for matrix in (gate_up, down)]
    others = [matrix for matrix, is_taken in zip((gate_up, down), takes_routes, strict=True) if not is_taken]
    if for_triton := [matrix for matrix in others if not matrix.tiled]:
        tile = tiles.expert_tile(for_triton[0], x.dtype, num_rows, share)
        members = _sorted_members(workspace, ids, len(experts.down), tile.rows) if is_sorted else None
    if any(takes_routes):
        tile_rows = block_tiles.expert_rows(num_rows, share)
        sorted_pairs = _sorted_members(workspace, ids, len(experts.down), tile_rows) if is_sorted else None
        routes = Routes(experts.addresses, ids, tile_rows, sorted_pairs, places)

    def project(source: Tensor, matrix: Matrix, target: Tensor) -> None:
        if pairs and matrix.tiled:
            hopper.project(workspace, source, matrix, pairs, target, limit)
            return
        if routes and matrix.has_blocks:
            block_matrices.project(workspace, source, matrix, routes, target, limit)
            return
        if routes and floats.takes(matrix, x.dtype):
            floats.project(workspace, source, matrix, routes, target, limit)
            return
        assert tile
        form = Form.of(matrix, tile.inputs)
        num_pair_tiles = num_pairs if members is None else len(members)
        # The kernel finds each expert through its address, and takes only the types from these.
        data_like = x.new_empty(0, dtype=readable(matrix.data).dtype)
        scales_like = None if matrix.scales is None else x.new_empty(0, dtype=matrix.scales.dtype)
        launch(
            _project, (num_pair_tiles * ceil_div(form.num_features, tile.features),),
            source, source.stride(0), experts.addresses, data_like, scales_like, form, ids, members, places, num_pairs,
            None if limit is None else float(limit), target,
            M=tile.rows, N=tile.features, K=tile.inputs, STAGES=tile.stages, GATED=matrix.gated,
            CHOSEN=num_chosen, num_warps=tile.warps,
        )  # fmt: skip

    project(x, gate_up, inner)
    project(inner, down, terms)
    return terms, places


def _sorted_members(workspace: Workspace, ids: Tensor, num_experts: int, tile_rows: int) -> Tensor:
    """[tiles, tile_rows]: the pairs of each tile."""
    members = workspace.take_more(int32, (num_experts + ids.numel() // tile_rows, tile_rows))
    launch(_sort, (num_experts,), ids, members, ids.numel(), M=tile_rows, BLOCK=2048, num_warps=8)
    return members
