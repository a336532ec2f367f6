"""A matrix as a checkpoint holds it, and the part of it that a rank takes."""

import math
from dataclasses import dataclass, replace

import torch

from lockstep.gguf.types import BLOCK_TYPES
from lockstep.ops.types import MICROSCALED_INPUTS, Format
from lockstep.protocol.errors import SettingsError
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
    def has_blocks(self) -> bool:
        """Whether it has one of ggml's block types."""
        return self.format in BLOCK_TYPES

    @property
    def stored_type(self) -> str | torch.dtype:
        return self.weight.block_type or self.weight.dtype

    @property
    def mixes_freely(self) -> bool:
        """Whether the other matrices of its MLP or fused projection may have other types, as in a GGUF file."""
        return self.scales is None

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
        if self.has_blocks and (columns.start % self.block[1] or columns.stop % self.block[1]):
            raise SettingsError(
                f"{self.weight.name} is {self.format}, whose blocks of {self.block[1]} inputs cannot be cut, but a "
                f"rank would take the inputs {columns.start} to {columns.stop - 1} of {self.k}: lower --tp-size"
            )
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
        if self.has_blocks:
            block_type = BLOCK_TYPES[self.format]
            columns = slice(block_type.bytes_of(left), block_type.bytes_of(left + self.k))
        else:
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
