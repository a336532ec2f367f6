"""Weights decoded afresh from the checkpoint's bytes, and the measure of how far a result is from its reference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.ops.types import Matrix
from lockstep.weights.loader import Loader
from lockstep.weights.stored import StoredMatrix


@dataclass(frozen=True)
class DecodingLoader(Loader):
    """Reads every quantised matrix as float32 values, so that no later stage handles a code or a scale."""

    def matrix(self, stored: StoredMatrix) -> Matrix:
        if stored.scales is None:
            return super().matrix(stored)
        (top, left), n, k = stored.origin, stored.n, stored.k
        if stored.format == "mxfp4":
            pairs = self.read(stored.weight, slice(top, top + n), slice(left // 2, (left + k) // 2)).view(torch.uint8)
            codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
            exponents, halves = (codes >> 1 & 3).float(), (codes & 1) / 2
            sizes = torch.where(exponents > 0, (1 + halves) * torch.exp2(exponents - 1), halves)
            values = torch.where(codes > 7, -sizes, sizes)
            scales = torch.exp2(self.read(stored.scales).view(torch.uint8).float() - 127)
        else:
            values = self.read(stored.weight, slice(top, top + n), slice(left, left + k)).float()
            scales = self.read(stored.scales).float()
        rows, columns = (
            torch.arange(start, start + size, device=values.device) for start, size in ((top, n), (left, k))
        )
        values *= scales[rows // stored.block[0]][:, columns // stored.block[1]]
        return Matrix(format="dense", n=n, k=k, data=values)


def relative_errors(got: Tensor, expected: Tensor) -> Tensor:
    """For each row, the length of the difference over that of `expected`. Infinite if either is not finite."""
    got, expected = (tensor.flatten(1).float() for tensor in (got, expected))
    errors: Tensor = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    return errors.nan_to_num(torch.inf, torch.inf)
