"""Launching product.cu, on a matrix or on experts. One matrix may go to few_rows.cu or wide.cu instead."""

import math
from typing import NamedTuple

from torch import Tensor, float32, int32

from lockstep.ops.cuda import card
from lockstep.ops.cuda.hopper import driver, few_rows, layout, schedules, wide
from lockstep.ops.cuda.hopper.rounding import Operand, aligned, operand
from lockstep.ops.cuda.hopper.schedules import Schedule
from lockstep.ops.cuda.launch import Workspace, ceil_div, padded
from lockstep.ops.types import Experts, Matrix
from lockstep.protocol.errors import EngineError

_TILE_WORDS = 10  # sizeof(Tile) / 4
_SORT_THREADS = 1024
SORTED_ALONE_ROWS = 512  # More rows are sorted by a cluster.
_EARLY_BYTES = 6 << 20  # About what the memory bus moves while pairs are sorted.
_JOB_UNITS = 16  # A job takes several tiles of features if one has fewer units than this.


class SortedPairs(NamedTuple):
    """A step's pairs, sorted by expert: see tile.cuh."""

    tiles: Tensor
    sources: Tensor  # Each place's row.
    places: Tensor  # Each pair's place.
    num_places: Tensor  # One number. A pair whose expert is on another rank has no place.
    num_rows: int
    num_chosen: int
    num_experts: int


def linear(
    workspace: Workspace,
    x: Tensor,
    weight: Matrix,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    limit: float | None = None,
) -> None:
    num_groups = layout.num_groups(weight)
    x = x if x.ndim == 3 else x[:, None].expand(-1, num_groups, -1)
    out = out if out.ndim == 3 else out.unflatten(1, (num_groups, -1))
    schedule = schedules.for_linear(weight, len(x), may_be_wide=bias is None and scale == 1 and wide.suits(weight, out))
    workspace.take()
    if isinstance(schedule, few_rows.Split):
        few_rows.launch(schedule, aligned(workspace, x), weight, out, bias=bias, scale=scale, limit=limit)
    elif isinstance(schedule, wide.Tiling):
        wide.launch(workspace, schedule, operand(workspace, x, weight), weight, out, limit)
    else:
        _launch(schedule, operand(workspace, x, weight), weight, out, bias=bias, scale=scale, limit=limit)


def sort(workspace: Workspace, experts: Experts, ids: Tensor) -> SortedPairs:
    num_rows, num_chosen = ids.shape
    num_pairs = ids.numel()
    num_experts = len(experts.down)
    if num_experts > _SORT_THREADS:
        raise EngineError(f"the GPU kernels take {_SORT_THREADS} experts on a rank, not {num_experts}: raise --ep-size")
    tile_rows = schedules.for_experts(experts.down[0], num_rows, num_chosen, experts.num_in_layer).rows
    max_tiles = min(num_pairs, num_experts + num_pairs // tile_rows)
    tiles = workspace.take_more(int32, (max_tiles, _TILE_WORDS))
    sources = workspace.take_more(int32, (num_pairs,))
    places = workspace.take_more(int32, (num_pairs,))
    num_places = workspace.take_more(int32, (1,))
    threads = _SORT_THREADS if num_rows > 64 else padded(num_experts, 32)
    cluster = 8 if num_rows > SORTED_ALONE_ROWS else 1
    results = tiles, sources, places, num_places
    sorting = ids, experts.addresses, *results, num_pairs, num_chosen, num_experts, tile_rows, max_tiles

    # While one CUDA block sorts, others prefetch the start of the weights that the first pairs have chosen.
    gate_up = experts.gate_up[0]
    num_early_pairs = min(num_pairs, 8)
    num_blocks = layout.num_blocks(gate_up)
    block_bytes = gate_up.data.nbytes // num_blocks
    early_block_bytes = min(_EARLY_BYTES // (num_early_pairs * num_blocks), block_bytes)
    prefetching = num_early_pairs, num_blocks, block_bytes, early_block_bytes
    num_readers = 8 * num_early_pairs if experts.resident and gate_up.tiled and num_rows <= 32 else 0

    shared_bytes = (2 + cluster) * threads * 4 + 512
    fields = *sorting, *prefetching
    driver.launch("sort", cluster + num_readers, threads, shared_bytes, fields, THREADS=threads, CLUSTER=cluster)
    return SortedPairs(*results, num_rows, num_chosen, experts.num_in_layer)


def project(
    workspace: Workspace, x: Tensor, like: Matrix, pairs: SortedPairs, out: Tensor, limit: float | None
) -> None:
    """One of the experts' two products. `out`, and `x` for the second, have a row for each place."""
    if like.gated:
        inputs = operand(workspace, x[:, None], like, after_sort=True)
    else:
        inputs = operand(workspace, x[:, None], like, num_used_rows=pairs.num_places)
    schedule = schedules.for_experts(like, pairs.num_rows, pairs.num_chosen, pairs.num_experts)
    _launch(schedule, inputs, like, out[:, None], pairs=pairs, limit=limit)


def _launch(
    schedule: Schedule,
    x: Operand,
    weight: Matrix,
    out: Tensor,
    *,
    pairs: SortedPairs | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    limit: float | None = None,
) -> None:
    num_rows, num_groups, width = x.values.shape
    num_blocks = layout.num_blocks(weight)
    num_units = layout.num_units(weight)
    tiles = pairs.tiles if pairs else None
    sources = pairs.sources if pairs else None
    num_row_tiles = len(pairs.tiles) if pairs else ceil_div(num_rows, schedule.rows)
    num_parts = 1 if pairs else layout.num_parts(weight)
    schedule = schedule.fitted(weight, num_parts)
    stages = schedule.stages(weight)
    job_blocks = schedule.tile_blocks
    tiles_per_sm = num_row_tiles * num_groups * num_blocks // job_blocks // card.current().num_sms
    job_blocks *= max(min(_JOB_UNITS // num_units, tiles_per_sm // 8), 1)
    jobs_per_group = ceil_div(num_blocks, job_blocks)
    num_jobs = num_row_tiles * num_groups * jobs_per_group
    per_chunk = 16 // x.values.element_size()
    fields = (
        x.values, x.scales, weight.data, weight.scales, tiles, sources, bias, out,
        x.values.stride(0) // per_chunk, x.values.stride(1) // per_chunk, width // per_chunk, *out.stride()[:2],
        num_rows, num_groups, weight.n, num_blocks, num_units, num_jobs, jobs_per_group, job_blocks,
        schedule.rows <= 32, float(scale), float(math.inf if limit is None else limit),
    )  # fmt: skip
    driver.launch(
        "product", min(num_jobs, card.current().num_sms),
        128 * schedule.teams + 32 + 32 * schedule.loaders, stages * schedule.stage_bytes(weight), fields,
        FORMAT=layout.FORMATS.index(layout.format_of(weight)), GATED=weight.gated, ROUTED=tiles is not None,
        FLOAT32=out.dtype == float32, PAIRED=layout.alignment(out, weight) % 2 == 0, RAGGED=width % 128 != 0,
        AFFINE=bias is not None or scale != 1, PARTS=num_parts,
        ROWS=schedule.rows, WIDTHS=schedule.widths, NARROWING=schedule.narrowing, UNITS=schedule.units, STAGES=stages,
        TEAMS=schedule.teams, BLOCKS=schedule.blocks, LOADERS=schedule.loaders, ORDERED=schedule.ordered,
    )  # fmt: skip
