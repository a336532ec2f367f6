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

# In the order of weights.cuh. "w8a16" is FP8 in blocks of 128 inputs, multiplied by inputs in bfloat16.
FORMATS = "dense", "fp8", "mxfp4", "mxfp8", "w8a16"
DECODED_FORMATS = FORMATS[2:]  # Their codes become bfloat16s in registers, and their inputs are not rounded.

# For one unit: its codes, its scales, and one row's inputs.
UNIT_BYTES = {"dense": 8192, "fp8": 8192, "mxfp4": 4096, "mxfp8": 8192, "w8a16": 8192}
SCALE_BYTES = {"dense": 0, "fp8": 32, "mxfp4": 256, "mxfp8": 256, "w8a16": 32}
ROW_BYTES = {"dense": 128, "fp8": 128, "mxfp4": 256, "mxfp8": 256, "w8a16": 256}

# Two CUDA blocks with so much shared memory cannot share an SM. Smaller ones often do, while other SMs stay idle.
EXCLUSIVE_BYTES = 113 * 1024 + 128

# Codes are decoded to 2^-126 or 2^-120 of their values. Scales make up for all of that but 2^32, which is left to the
# sums so that a scale up to `MAX_MXFP4_SCALE` still is a bfloat16. A far larger one becomes infinite.
_EXPONENT_GAINS = {"mxfp4": 126 - 32, "mxfp8": 120 - 32, "w8a16": 120 - 32}


def format_of(matrix: Matrix) -> str:
    """One of `FORMATS`, for a matrix that `pack` has returned."""
    if matrix.microscaled:
        return "mxfp8"
    return "w8a16" if matrix.format == "fp8" and not matrix.rounds_inputs else matrix.format


def takes(matrix: Matrix) -> bool:
    if matrix.k % 8:
        return False
    if matrix.format == "fp8" and not matrix.microscaled:
        return matrix.block[1] == 128 and scale_height(matrix) % 16 == 0  # A warp's features share a scale.
    return matrix.format in FORMATS


def num_parts(matrix: Matrix) -> int:
    """The number of equal parts of the inputs that are summed apart, and then added in order. It affects the bits.

    Parts let a narrow matrix occupy every SM at few rows. They take twice the registers at many rows, so a matrix is
    cut only where few rows gain most. FP8 units are summed apart anyway, and experts are never cut.
    """
    format = format_of(matrix)
    width = num_groups(matrix) * num_blocks(matrix)
    if format == "dense":
        is_narrow = width <= 8 or (width <= 32 and matrix.k >= 4096)
    else:
        is_narrow = format in ("mxfp8", "w8a16") and width < 100
    if not is_narrow:
        return 1
    num_spans = ceil_div(matrix.k, 128)
    return next((count for count in (8, 4, 2) if num_spans % count == 0 and num_spans // count >= 4), 1)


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


def pack(matrix: Matrix, *, fp8_inputs: bool) -> Matrix:
    is_block_fp8 = matrix.format == "fp8" and not matrix.microscaled
    matrix = replace(matrix, rounds_inputs=is_block_fp8 and fp8_inputs and not matrix.needs_wide_inputs)
    scales: Tensor | None
    match format_of(matrix):
        case "mxfp4":
            data = _pack_mxfp4_codes(matrix)
            scales = _pack_exponents(matrix, matrix.scales)
        case "mxfp8":
            data = _pack_fp8_codes(matrix)
            scales = _pack_exponents(matrix, (_scales_of_features(matrix).view(torch.int32) >> 23).to(torch.uint8))
        case "w8a16":
            data = _pack_fp8_codes(matrix)
            scales = _as_two_bfloat16s(_pack_fp8_scales(matrix) * 2.0 ** _EXPONENT_GAINS["w8a16"])
        case "fp8":
            data = _pack_values(matrix)
            scales = _pack_fp8_scales(matrix)
        case _:
            data = _pack_values(matrix)
            scales = None
    return replace(matrix, data=data.flatten().view(matrix.data.dtype), scales=scales, tiled=True)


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


def _as_two_bfloat16s(values: Tensor) -> Tensor:
    """Each float32 as a small bfloat16 and a large one, whose sum has its first 16 bits."""
    large = values.to(torch.bfloat16)
    small = (values - large.float()).to(torch.bfloat16)
    return torch.stack([small, large], dim=1).flatten().view(torch.float32)


def _pack_fp8_codes(matrix: Matrix) -> Tensor:
    """To (block, 32 inputs, warp, g, t, 16 inputs, c, h), of pairs of codes, as ptx.cuh numbers them."""
    rows = _by_thread(matrix, matrix.data.view(torch.uint8), num_units(matrix) * 128)
    pairs: Tensor = rows.view(torch.int16).unflatten(4, (-1, 2, 2, 4))
    return pairs.permute(0, 4, 1, 2, 7, 5, 6, 3).contiguous()


def _pack_mxfp4_codes(matrix: Matrix) -> Tensor:
    """To (block, line, warp, g, t, word), a word being the pairs (c, h) for 16 inputs, as ptx.cuh numbers them."""
    rows = _by_thread(matrix, matrix.data.view(torch.uint8), num_units(matrix) * 64)
    pairs = rows.unflatten(4, (-1, 4, 2, 4)).permute(0, 4, 1, 2, 7, 5, 6, 3)
    indices = pairs.to(torch.int32, memory_format=torch.contiguous_format).view(-1, 8)
    table, starts = _mxfp4_bits(rows.device)
    return table.index_select(0, indices.add_(starts).flatten()).view(-1, 8).sum(1)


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


# Where each bit of `decode_fp4`'s third word lies in the two that it reads.
_THIRD_WORD = {3: 10, 4: 11, 6: 13, 7: 14, 5: 32 + 10, 12: 32 + 11, 8: 32 + 13, 15: 32 + 14}


@cache
def _mxfp4_bits(device: torch.device) -> tuple[Tensor, Tensor]:
    """Where `decode_fp4` looks for each of two words' eight pairs, for each value of the pair's byte."""

    def placed(code: int, pair: int) -> int:
        word, index = divmod(pair, 4)
        bits = ((code >> 3) << 15) | ((code & 7) << 6)
        if index < 3:
            return bits >> (3 * index) << (32 * word)
        third = bits >> (3 * word)
        return sum(1 << source for bit, source in _THIRD_WORD.items() if (third >> bit) & 1)

    words = [placed(byte & 15, pair) | (placed(byte >> 4, pair) << 16) for pair in range(8) for byte in range(256)]
    table = torch.tensor(words, dtype=torch.uint64).view(torch.int64)
    return table.to(device), torch.arange(0, 2048, 256, dtype=torch.int32, device=device)
