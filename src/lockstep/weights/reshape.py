"""Exact rearrangements of matrices in the "rows" layout. Where a cut falls inside an FP8 block, the grid is refined."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.ops.types import Matrix


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)


def _refined(matrix: Matrix, block: tuple[int, int]) -> Tensor:
    """The same scales on a grid whose blocks divide the matrix's own."""
    assert matrix.scales is not None
    scales = matrix.scales.repeat_interleave(matrix.block[0] // block[0], dim=0)
    scales = scales.repeat_interleave(matrix.block[1] // block[1], dim=1)
    return scales[: -(-matrix.groups * matrix.n // block[0]), : -(-matrix.k // block[1])]


def stack(parts: Sequence[Matrix], groups: int = 1) -> Matrix:
    """`parts`, of one format and width, above one another, then read as `groups` equal groups."""
    first, n = parts[0], sum(part.n for part in parts) // groups
    if len(parts) == 1:
        return replace(first, n=n, groups=groups)
    block = math.gcd(first.block[0], *(part.n for part in parts[:-1])), first.block[1]
    scales = None if first.scales is None else torch.cat([_refined(part, block) for part in parts])
    return replace(first, n=n, groups=groups, data=_join([part.data for part in parts]), scales=scales, block=block)


def as_gated(matrix: Matrix) -> Matrix:
    return replace(matrix, gated=True)


def slice_groups(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Rows `start:stop` of each group."""

    def cut(tensor: Tensor, unit: int) -> Tensor:
        return (
            tensor.reshape(matrix.groups, -1, tensor.shape[1])[:, start // unit : stop // unit]
            .flatten(0, 1)
            .contiguous()
        )

    block = math.gcd(matrix.block[0], matrix.n, start, stop), matrix.block[1]
    scales = None if matrix.scales is None else cut(_refined(matrix, block), block[0])
    return replace(matrix, n=stop - start, data=cut(matrix.data, 1), scales=scales, block=block)


def transpose_groups(matrix: Matrix) -> Matrix:
    """Each group of a dense or FP8 matrix, transposed."""

    def turn(tensor: Tensor) -> Tensor:
        return tensor.reshape(matrix.groups, -1, tensor.shape[1]).transpose(1, 2).flatten(0, 1).contiguous()

    assert matrix.format != "mxfp4"
    block = math.gcd(matrix.block[0], matrix.n), math.gcd(matrix.block[1], matrix.k)
    scales = None if matrix.scales is None else turn(_refined(matrix, block))
    return replace(matrix, n=matrix.k, k=matrix.n, data=turn(matrix.data), scales=scales, block=block[::-1])


def to_fnuz(matrix: Matrix) -> Matrix:
    """The same FP8 weights for AMD's e4m3fnuz, where each code is worth half, and that of -0 is NaN."""
    assert matrix.scales is not None
    codes = matrix.data.view(torch.uint8)
    data = codes.masked_fill(codes == 0x80, 0).view(torch.float8_e4m3fnuz)
    return replace(matrix, data=data, scales=matrix.scales * 2, fnuz=True)
