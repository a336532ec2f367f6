"""The integer products with ggml's block types, by block_round.cu and block_product.cu."""

import torch
from torch import Tensor

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.cuda.ampere import pipeline
from lockstep.ops.cuda.ampere.formats import format_of, table_of
from lockstep.ops.cuda.ampere.schedules import Segments
from lockstep.ops.cuda.hopper import driver
from lockstep.ops.cuda.launch import Workspace, ceil_div
from lockstep.ops.reference.integer import SEGMENT

_ROUNDING_WARPS = 4


def take_room(workspace: Workspace, x: Tensor) -> Tensor:
    """For `x` [rows, groups, k], rounded for any type."""
    num_rows, num_groups, width = x.shape
    most_bytes = format_of("Q2_K").rounded_bytes
    return workspace.take_more(torch.uint8, (num_rows * num_groups * ceil_div(width, SEGMENT) * most_bytes,))


def multiply(x: Tensor, room: Tensor, product: pipeline.Product) -> None:
    """Round `x` [rows, groups, k] into `room`, and multiply it."""
    block_type = BLOCK_TYPES[product.matrix.format]
    format = format_of(block_type.name)
    num_rows, num_groups, width = x.shape
    num_segments = num_rows * num_groups * ceil_div(width, SEGMENT)
    rounded = room[: num_segments * format.rounded_bytes].view(num_rows, num_groups, -1)

    threads = 32 * _ROUNDING_WARPS
    # A product of experts reads its routes as it starts.
    rounding = {
        "INPUT_TYPE": pipeline.FLOAT_TYPES.index(x.dtype),
        "THREADS": threads,
        "IS_BARRIER": bool(product.routes),
    }
    variant = pipeline.variant_of("block_round", format.input_constants | rounding)
    grid = ceil_div(num_segments, _ROUNDING_WARPS)
    driver.launch_variant(variant, grid, threads, 0, [x, rounded, *x.stride()[:2], *x.shape])

    segments = Segments(
        SEGMENT,
        block_type.bytes_of(SEGMENT),
        format.rounded_bytes,
        is_integer=True,
        has_short_spans=format.spans == 2,
        table_words=format.table_words,
    )
    decoding = {"TYPE": block_type.id, "BLOCK_BYTES": block_type.block_bytes, "TABLE_ENTRIES": format.grid_entries}
    table = table_of(block_type.name, x.device)
    pipeline.multiply("block_product", rounded, product, segments, format.input_constants | decoding, table)
