"""Launching a kernel that is built on pipeline.cuh."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.ops.cuda import card
from lockstep.ops.cuda.ampere import schedules
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.hopper.compiler import HOPPER, Variant
from lockstep.ops.cuda.launch import ceil_div, padded
from lockstep.ops.types import Matrix

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)  # As ampere.cuh numbers them.
_UNGATED, _PAIRED, _AFTER_GATE = range(3)
_DENSE, _SORTED, _UNSORTED = range(3)
_DOWN_FIELD = 2
_EXPERT_ALIGNMENT = 16  # Of the addresses of experts.


class Routes(NamedTuple):
    """Which rows go to which experts, and where those lie."""

    addresses: Tensor
    ids: Tensor
    tile_rows: int
    members: Tensor | None  # [tiles, tile_rows]: pairs that chose one expert, and then -1s. None if not sorted.
    places: Tensor | None  # Each pair's row in the intermediate results, if that is not the pair's own number.


class Product(NamedTuple):
    """One launch. A gated matrix is multiplied whole, so its gate and its up projection have one format."""

    matrix: Matrix
    out: Tensor  # [rows, groups, n]
    gates: Tensor | None = None  # The gate's contiguous float32 results, if the matrix is its up projection.
    limit: float | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    routes: Routes | None = None
    field: int = 0  # The matrix's column in the routes' table of addresses.


def variant_of(name: str, constants: dict[str, int]) -> Variant:
    overlaps = card.current().is_hopper
    return Variant(name, (*constants.items(), ("OVERLAPS", overlaps)), HOPPER if overlaps else card.current().arch)


def multiply(
    name: str,
    x: Tensor,
    product: Product,
    segments: schedules.Segments,
    constants: dict[str, int],
    table: Tensor | None = None,
) -> None:
    """`x` is [rows, groups, what the kernel reads], and each of its rows starts at a multiple of 16 bytes."""
    matrix, out, routes = product.matrix, product.out, product.routes
    num_groups, n = out.shape[1:]
    weight_tiles = ceil_div(2 * n if matrix.gated else n, 16)
    row_bytes = matrix.data.shape[1] * matrix.data.element_size()
    if routes:
        tile_rows = routes.tile_rows
        num_row_tiles = routes.ids.numel() if routes.members is None else len(routes.members)
        busy_row_tiles = ceil_div(padded(len(routes.ids)) * routes.ids.shape[1], 1 if tile_rows <= 8 else tile_rows)
        alignment = _EXPERT_ALIGNMENT
        routing = _UNSORTED if routes.members is None else _SORTED
        tensors: tuple[Tensor | None, ...] = (None, None)
        route_args = [routes.members, routes.ids, routes.places, routes.addresses[:, product.field]]
    else:
        tile_rows = schedules.linear_rows(len(x), 16 * num_groups * weight_tiles)
        num_row_tiles = ceil_div(len(x), tile_rows)
        busy_row_tiles = ceil_div(padded(len(x)), tile_rows)
        alignment = math.gcd(matrix.data.data_ptr(), 0 if matrix.up is None else matrix.up.data.data_ptr())
        routing = _DENSE
        tensors = matrix.tensors
        route_args = [None] * 4

    schedule = schedules.schedule_for(segments, tile_rows, busy_row_tiles * num_groups * weight_tiles, matrix.k)
    layout = schedules.shared_layout(schedule, segments, math.gcd(alignment, row_bytes))
    gating = _UNGATED if product.gates is None else _AFTER_GATE
    shape = {
        "N": n,
        "K": matrix.k,
        "GROUPS": num_groups,
        "GATING": _PAIRED if matrix.gated else gating,
        "OUTPUT_TYPE": FLOAT_TYPES.index(out.dtype),
        "ROUTING": routing,
        "PAIRS_PER_INPUT": routes.ids.shape[1] if routes and product.field != _DOWN_FIELD else 0,
        "SEGMENT": segments.inputs,
        "SEGMENT_BYTES": segments.weight_bytes,
        "ROW_BYTES": row_bytes,
        "INPUT_SEGMENT_BYTES": segments.input_bytes,
        "INPUT_ROW_BYTES": x.shape[2] * x.element_size(),
        "TABLE_WORDS": segments.table_words,
    }
    tile = {field.upper(): value for field, value in schedule._asdict().items()}
    args = [
        x, *tensors, table, product.bias, product.gates, out, *route_args,
        len(out), *(stride * x.element_size() for stride in x.stride()[:2]), *out.stride()[:2],
        float(product.scale), math.inf if product.limit is None else float(product.limit),
    ]  # fmt: skip
    grid = num_row_tiles * num_groups * ceil_div(weight_tiles, schedule.feature_warps)
    variant = variant_of(name, constants | shape | tile | layout)
    driver.launch_variant(variant, grid, schedule.threads, layout["SHARED_BYTES"], args)
