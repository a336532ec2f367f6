"""Which matrices product.cu takes, and the order in which it reads their bytes.

Each group is padded with zeros to blocks of 64 features and to a multiple of 128 inputs. A block's units follow one
another, so that a stage is one copy. A thread of the tensor cores holds rows g and g + 8 of its warp's 16, and those
are given adjacent features, or a gate and its up, so that it can finish and store them by itself.
"""

import math
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.ops.cuda.launch import ceil_div
from lockstep.ops.types import Matrix

FORMATS = "dense", "fp8", "mxfp4"  # In product.cu's order.

# MXFP4 codes are decoded to 2^-126 of their values. Scales make up for all of that but 2^32, which is left to the sums
# so that a scale up to `MAX_MXFP4_SCALE` still is a bfloat16. A larger one becomes infinite.
_EXPONENT_GAIN = 126 - 32


def takes(matrix: Matrix, *, fp8_inputs: bool) -> bool:
    if matrix.k % 8:
        return False
    if matrix.format == "fp8":
        if matrix.needs_wide_inputs or not fp8_inputs:  # product.cu multiplies FP8 weights by FP8 inputs only.
            return False
        return matrix.block[1] == 128 and scale_height(matrix) % 16 == 0  # A warp's features share a scale.
    # A router would occupy too few SMs, where Triton's kernel splits the inputs.
    return matrix.format in FORMATS and (matrix.groups * matrix.n > 512 or matrix.k < 2048 or matrix.gated)


def scale_height(matrix: Matrix) -> int:
    """So many features in a row share their FP8 scales, from the start of every group."""
    return math.gcd(matrix.block[0], matrix.n if matrix.groups > 1 else 0)


def alignment(out: Tensor, matrix: Matrix) -> int:
    """Has every power of two as a factor that the rows of `out` start and end on, in elements."""
    return out.data_ptr() // out.element_size() | out.stride(0) | out.stride(1) | matrix.n


def num_groups(matrix: Matrix) -> int:
    return 1 if matrix.gated else matrix.groups


def num_blocks(matrix: Matrix) -> int:
    """In each group."""
    return ceil_div(matrix.n, 32 if matrix.gated else 64)


def num_units(matrix: Matrix) -> int:
    return ceil_div(matrix.k, 128) * (2 if matrix.format == "dense" else 1)


def pack(matrix: Matrix) -> Matrix:
    units, data, scales = num_units(matrix), matrix.data.view(torch.uint8), matrix.scales
    if matrix.format == "mxfp4":
        assert scales is not None
        # To (block, line, warp, g, t, word), a word being the pairs (c, h) for 16 inputs, as ptx.cuh numbers them.
        pairs = _by_thread(matrix, data, units * 64).unflatten(4, (-1, 4, 2, 4)).permute(0, 4, 1, 2, 7, 5, 6, 3)
        indices = pairs.to(torch.int32, memory_format=torch.contiguous_format).view(-1, 4)
        table, starts = _mxfp4_bits(data.device)
        data = table.index_select(0, indices.add_(starts).flatten()).view(-1, 4).sum(1, dtype=torch.int32)
        exponents = _by_thread(matrix, scales.clamp(max=255 - _EXPONENT_GAIN) + _EXPONENT_GAIN, units * 4)
        scales = exponents.unflatten(4, (-1, 2)).permute(0, 4, 1, 2, 5, 3).flatten()
    else:
        # To (block, unit, warp, h, g, chunk), with chunks swizzled as common.cuh says.
        chunks = _by_thread(matrix, data, units * 128).view(torch.int64).unflatten(4, (-1, 8, 2))
        lines, index = chunks.permute(0, 4, 1, 3, 2, 5, 6), torch.arange(8, device=data.device)
        data = lines.gather(5, (index[:, None] ^ index)[:, :, None].expand(lines.shape)).contiguous()
        if scales is not None:
            of_rows = scales.repeat_interleave(matrix.block[0], dim=0)[: matrix.groups * matrix.n]
            scales = _by_thread(matrix, of_rows, units)[:, :, 0].permute(0, 3, 1, 2).flatten()
    data = data.flatten().view(matrix.data.dtype)
    return replace(matrix, data=data, scales=scales, tiled=True, rounds_inputs=matrix.format == "fp8")


def _by_thread(matrix: Matrix, rows: Tensor, width: int) -> Tensor:
    """One row for each feature, as (block, warp, g, h, width)."""
    rows = rows.reshape(matrix.groups, matrix.n, -1)
    if matrix.gated:
        rows = rows.transpose(0, 1).flatten(0, 1)[None]
    padding = 0, width - rows.shape[2], 0, -rows.shape[1] % 64
    return (F.pad(rows, padding) if any(padding) else rows).reshape(-1, 4, 8, 2, width)


@cache
def _mxfp4_bits(device: torch.device) -> tuple[Tensor, Tensor]:
    """Where `decode_mxfp4` looks for each of a word's four pairs, for each value of the pair's byte."""

    def placed(code: int, pair: int) -> int:
        sign, size = code >> 3, code & 7
        return (sign << 15 | size << 6) >> 3 * pair if pair < 3 else sign << 14 | size % 2 << 13 | size >> 1 << 10

    words = [placed(byte & 15, pair) | placed(byte >> 4, pair) << 16 for pair in range(4) for byte in range(256)]
    return torch.tensor(words).int().to(device), torch.arange(0, 1024, 256, dtype=torch.int32, device=device)
