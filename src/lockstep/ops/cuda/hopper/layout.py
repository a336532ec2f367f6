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

FORMATS = "dense", "fp8", "mxfp4", "mxfp8"  # In product.cu's order.
DECODED_FORMATS = "mxfp4", "mxfp8"  # Their codes become bfloat16s in registers, and their inputs are not rounded.

# Codes are decoded to 2^-126 or 2^-120 of their values. Scales make up for all of that but 2^32, which is left to the
# sums so that a scale up to `MAX_MXFP4_SCALE` still is a bfloat16. A far larger one becomes infinite.
_EXPONENT_GAINS = {"mxfp4": 126 - 32, "mxfp8": 120 - 32}


def format_of(matrix: Matrix) -> str:
    """One of `FORMATS`, if product.cu takes the matrix."""
    return "mxfp8" if matrix.microscaled else matrix.format


def takes(matrix: Matrix, *, fp8_inputs: bool) -> bool:
    if matrix.k % 8:
        return False
    if matrix.microscaled:
        return True
    if matrix.format == "fp8":
        if matrix.needs_wide_inputs or not fp8_inputs:  # product.cu multiplies these by FP8 inputs only.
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
    scales: Tensor | None
    if matrix.format == "mxfp4":
        data = _pack_mxfp4_codes(matrix)
        scales = _pack_exponents(matrix, matrix.scales)
    elif matrix.microscaled:
        data = _pack_mxfp8_codes(matrix)
        scales = _pack_exponents(matrix, (_scales_of_features(matrix).view(torch.int32) >> 23).to(torch.uint8))
    else:
        data = _pack_values(matrix)
        scales = _pack_fp8_scales(matrix) if matrix.format == "fp8" else None
    data = data.flatten().view(matrix.data.dtype)
    return replace(matrix, data=data, scales=scales, tiled=True, rounds_inputs=format_of(matrix) == "fp8")


def _pack_values(matrix: Matrix) -> Tensor:
    """To (block, unit, warp, h, g, chunk), with chunks swizzled as common.cuh says."""
    rows = _by_thread(matrix, matrix.data.view(torch.uint8), num_units(matrix) * 128)
    chunks: Tensor = rows.view(torch.int64).unflatten(4, (-1, 8, 2))
    lines = chunks.permute(0, 4, 1, 3, 2, 5, 6)
    index = torch.arange(8, device=rows.device)
    swizzle = index[:, None] ^ index
    return lines.gather(5, swizzle[:, :, None].expand(lines.shape)).contiguous()


def _scales_of_features(matrix: Matrix) -> Tensor:
    assert matrix.scales is not None
    return matrix.scales.repeat_interleave(matrix.block[0], dim=0)[: matrix.groups * matrix.n]


def _pack_fp8_scales(matrix: Matrix) -> Tensor:
    return _by_thread(matrix, _scales_of_features(matrix), num_units(matrix))[:, :, 0].permute(0, 3, 1, 2).flatten()


def _pack_mxfp8_codes(matrix: Matrix) -> Tensor:
    """To (block, 32 inputs, warp, g, t, 16 inputs, c, h), of pairs of codes, as ptx.cuh numbers them."""
    rows = _by_thread(matrix, matrix.data.view(torch.uint8), num_units(matrix) * 128)
    pairs: Tensor = rows.view(torch.int16).unflatten(4, (-1, 2, 2, 4))
    return pairs.permute(0, 4, 1, 2, 7, 5, 6, 3).contiguous()


def _pack_mxfp4_codes(matrix: Matrix) -> Tensor:
    """To (block, line, warp, g, t, word), a word being the pairs (c, h) for 16 inputs, as ptx.cuh numbers them."""
    rows = _by_thread(matrix, matrix.data.view(torch.uint8), num_units(matrix) * 64)
    pairs = rows.unflatten(4, (-1, 4, 2, 4)).permute(0, 4, 1, 2, 7, 5, 6, 3)
    indices = pairs.to(torch.int32, memory_format=torch.contiguous_format).view(-1, 4)
    table, starts = _mxfp4_bits(rows.device)
    return table.index_select(0, indices.add_(starts).flatten()).view(-1, 4).sum(1, dtype=torch.int32)


def _pack_exponents(matrix: Matrix, exponents: Tensor | None) -> Tensor:
    """`exponents` has a biased one for each feature and 32 inputs."""
    assert exponents is not None
    gain = _EXPONENT_GAINS[format_of(matrix)]
    rows = _by_thread(matrix, exponents.clamp(max=255 - gain) + gain, num_units(matrix) * 4)
    pairs: Tensor = rows.unflatten(4, (-1, 2))
    return pairs.permute(0, 4, 1, 2, 5, 3).flatten()


def _by_thread(matrix: Matrix, rows: Tensor, width: int) -> Tensor:
    """One row for each feature, as (block, warp, g, h, width)."""
    rows = rows.reshape(matrix.groups, matrix.n, -1)
    if matrix.gated:
        rows = rows.transpose(0, 1).flatten(0, 1)[None]
    missing_columns = width - rows.shape[2]
    missing_features = -rows.shape[1] % 64
    if missing_columns or missing_features:
        rows = F.pad(rows, (0, missing_columns, 0, missing_features))
    return rows.reshape(-1, 4, 8, 2, width)


@cache
def _mxfp4_bits(device: torch.device) -> tuple[Tensor, Tensor]:
    """Where `decode_mxfp4` looks for each of a word's four pairs, for each value of the pair's byte."""

    def placed(code: int, pair: int) -> int:
        sign = code >> 3
        size = code & 7
        if pair < 3:
            return ((sign << 15) | (size << 6)) >> (3 * pair)
        return (sign << 14) | ((size & 1) << 13) | ((size >> 1) << 10)

    words = [placed(byte & 15, pair) | (placed(byte >> 4, pair) << 16) for pair in range(4) for byte in range(256)]
    return torch.tensor(words).int().to(device), torch.arange(0, 1024, 256, dtype=torch.int32, device=device)
