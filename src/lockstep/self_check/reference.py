"""Weights decoded afresh from the checkpoint's bytes, and the measure of how far a result is from its reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.ops.reference.blocks import decode_blocks
from lockstep.ops.types import Matrix
from lockstep.weights.loader import Loader
from lockstep.weights.stored import StoredMatrix


@dataclass(frozen=True)
class DecodingLoader(Loader):
    """Reads every quantised matrix as float32 values, so that no later stage handles a code or a scale."""

    def matrix(self, stored: StoredMatrix) -> Matrix:
        if stored.has_blocks:
            blocks = self.read(stored.weight, *stored.weight_index())
            return Matrix(format="dense", n=stored.n, k=stored.k, data=decode_blocks(blocks, stored.format))
        if stored.scales is None:
            return super().matrix(stored)
        values, scales = _DECODERS[stored.format](self, stored, self.read(stored.scales))
        top, left = stored.origin
        rows = torch.arange(top, top + stored.n, device=values.device)
        columns = torch.arange(left, left + stored.k, device=values.device)
        values *= scales[rows // stored.block[0]][:, columns // stored.block[1]]
        return Matrix(format="dense", n=stored.n, k=stored.k, data=values)


def _decode_fp8(loader: Loader, stored: StoredMatrix, scales: Tensor) -> tuple[Tensor, Tensor]:
    top, left = stored.origin
    codes = loader.read(stored.weight, slice(top, top + stored.n), slice(left, left + stored.k))
    return codes.float(), scales.float()


def _decode_mxfp4(loader: Loader, stored: StoredMatrix, scales: Tensor) -> tuple[Tensor, Tensor]:
    top, left = stored.origin
    pairs = loader.read(stored.weight, slice(top, top + stored.n), slice(left // 2, (left + stored.k) // 2))
    pairs = pairs.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)  # A sign, two bits of exponent, one of mantissa.
    exponents = (codes >> 1 & 3).float()
    fractions = (codes & 1) / 2
    sizes = torch.where(exponents > 0, (1 + fractions) * torch.exp2(exponents - 1), fractions)
    return torch.where(codes > 7, -sizes, sizes), torch.exp2(scales.view(torch.uint8).float() - 127)


# Each gives a part's unscaled values and the whole tensor's scales. They share no code with the loader's own formats.
_DECODERS = {"fp8": _decode_fp8, "mxfp4": _decode_mxfp4}


def relative_errors(got: Tensor, expected: Tensor) -> Tensor:
    """For each row, the length of the difference over that of `expected`. Infinite if either is not finite."""
    got = got.flatten(1).float()
    expected = expected.flatten(1).float()
    errors: Tensor = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return errors.nan_to_num(torch.inf, torch.inf)
