"""A matrix as a checkpoint holds it, and the part of it that a rank takes."""

import math
from dataclasses import dataclass, replace

import torch

from lockstep.ops.types import MICROSCALED_INPUTS, Format
from lockstep.weights.checkpoint import Index, Source


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """[n, k] values from `origin` on. With `index`, of that one of a stack of matrices."""

    format: Format
    n: int
    k: int
    weight: Source
    scales: Source | None = None
    block: tuple[int, int] = (1, 1)
    index: int | None = None
    origin: tuple[int, int] = (0, 0)

    @property
    def sources(self) -> list[Source]:
        return [self.weight] if self.scales is None else [self.weight, self.scales]

    @property
    def is_microscaled(self) -> bool:
        """Whether it is FP8 with a power of two as the scale of each 32 inputs."""
        if self.format != "fp8" or self.scales is None:
            return False
        return self.scales.dtype == torch.float8_e8m0fnu and self.block[1] == self.cut_block[1] == MICROSCALED_INPUTS

    def cut(self, rows: range | None = None, columns: range | None = None) -> "StoredMatrix":
        rows = rows or range(self.n)
        columns = columns or range(self.k)
        top, left = self.origin
        return replace(self, n=len(rows), k=len(columns), origin=(top + rows.start, left + columns.start))

    @property
    def cut_block(self) -> tuple[int, int]:
        """The grid of this part's scales. A cut inside a block refines the checkpoint's grid."""
        top, left = self.origin
        return math.gcd(self.block[0], top), math.gcd(self.block[1], left)

    def weight_index(self, values_per_element: int = 1) -> Index:
        """Where this part lies in `weight`."""
        top, left = self.origin
        rows = slice(top, top + self.n)
        columns = slice(left // values_per_element, (left + self.k) // values_per_element)
        return (rows, columns) if self.index is None else (self.index, rows, columns)

    @property
    def scales_index(self) -> Index:
        """Where the blocks that this part touches lie in `scales`."""
        top, left = self.origin
        height, width = self.block
        rows = slice(top // height, math.ceil((top + self.n) / height))
        columns = slice(left // width, math.ceil((left + self.k) / width))
        return rows, columns
