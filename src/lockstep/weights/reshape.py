"""Exact rearrangements of matrices in the "rows" layout. Where a cut falls inside an FP8 block, the grid is refined."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.ops.types import Matrix


def stack(parts: Sequence[Matrix], groups: int = 1) -> Matrix:
    """`parts`, of one format and width, above one another, then read as `groups` equal groups."""
    first = parts[0]
    n = sum(part.n for part in parts) // groups
    if len(parts) == 1:
        return replace(first, n=n, groups=groups)
    block_height = math.gcd(first.block[0], *(part.n for part in parts[:-1]))
    block = block_height, first.block[1]
    scales = None if first.scales is None else torch.cat([_refined(part, block) for part in parts])
    data = torch.cat([part.data.view(torch.uint8) for part in parts]).view(first.data.dtype)
    return replace(first, n=n, groups=groups, data=data, scales=scales, block=block, is_mapped=False)


def as_gated(matrix: Matrix) -> Matrix:
    return replace(matrix, gated=True)


def join_gated(gate: Matrix, up: Matrix) -> Matrix:
    """Block types stay apart, so that they can differ and need not be copied."""
    if gate.has_blocks or up.has_blocks:
        return as_gated(replace(gate, up=up, is_mapped=gate.is_mapped and up.is_mapped))
    if gate.data.dtype != up.data.dtype:  # Two dense types, under --dtype float32.
        gate = replace(gate, data=gate.data.float())
        up = replace(up, data=up.data.float())
    return as_gated(stack([gate, up], groups=2))


def slice_groups(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Rows `start:stop` of each group."""

    def cut(tensor: Tensor, unit: int) -> Tensor:
        by_group = _by_group(tensor, matrix.groups)
        return by_group[:, start // unit : stop // unit].flatten(0, 1).contiguous()

    block_height = math.gcd(matrix.block[0], matrix.n, start, stop)
    block = block_height, matrix.block[1]
    scales = None if matrix.scales is None else cut(_refined(matrix, block), block_height)
    return replace(matrix, n=stop - start, data=cut(matrix.data, 1), scales=scales, block=block)


def transpose_groups(matrix: Matrix) -> Matrix:
    """Each group of a dense or FP8 matrix, transposed."""

    def transpose(tensor: Tensor) -> Tensor:
        return _by_group(tensor, matrix.groups).transpose(1, 2).flatten(0, 1).contiguous()

    assert matrix.format != "mxfp4"
    height = math.gcd(matrix.block[0], matrix.n)
    width = math.gcd(matrix.block[1], matrix.k)
    scales = None if matrix.scales is None else transpose(_refined(matrix, (height, width)))
    return replace(
        matrix,
        n=matrix.k,
        k=matrix.n,
        data=transpose(matrix.data),
        scales=scales,
        block=(width, height),
        microscaled=False,
    )


def to_fnuz(matrix: Matrix) -> Matrix:
    """The same FP8 weights for AMD's e4m3fnuz, where each code is worth half, and that of -0 is NaN."""
    assert matrix.scales is not None
    codes = matrix.data.view(torch.uint8)
    data = codes.masked_fill(codes == 0x80, 0).view(torch.float8_e4m3fnuz)
    return replace(matrix, data=data, scales=matrix.scales * 2, fnuz=True)


def to_mxfp4_blocks(matrix: Matrix) -> Matrix:
    """The same MXFP4 weights as ggml's blocks: a scale, and then 16 bytes that each hold values j and j + 16."""
    assert matrix.format == "mxfp4" and matrix.scales is not None
    first_half, second_half = matrix.data.view(-1, 2, 8).unbind(1)
    blocks = matrix.data.new_empty((len(first_half), 17))
    blocks[:, 0] = matrix.scales.flatten()
    torch.bitwise_or(first_half & 15, second_half << 4, out=blocks[:, 1::2])
    torch.bitwise_or(first_half >> 4, second_half & 0xF0, out=blocks[:, 2::2])
    data = blocks.view(len(matrix.data), -1)
    return Matrix(format="MXFP4", n=matrix.n, k=matrix.k, data=data, rounds_inputs=True)


def _by_group(rows: Tensor, num_groups: int) -> Tensor:
    return rows.reshape(num_groups, -1, rows.shape[1])


def _refined(matrix: Matrix, block: tuple[int, int]) -> Tensor:
    """The same scales on a grid whose blocks divide the matrix's own."""
    assert matrix.scales is not None
    if block == matrix.block:
        return matrix.scales
    scales = matrix.scales.repeat_interleave(matrix.block[0] // block[0], dim=0)
    scales = scales.repeat_interleave(matrix.block[1] // block[1], dim=1)
    return scales[: math.ceil(matrix.groups * matrix.n / block[0]), : math.ceil(matrix.k / block[1])]
