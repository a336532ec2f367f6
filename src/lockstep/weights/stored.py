"""A matrix as a checkpoint holds it, and the part of it that a rank takes."""

import math
from dataclasses import dataclass, replace

from lockstep.ops.types import Format
from lockstep.weights.checkpoint import Source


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

    def cut(self, rows: range | None = None, columns: range | None = None) -> "StoredMatrix":
        rows, columns = rows or range(self.n), columns or range(self.k)
        origin = self.origin[0] + rows.start, self.origin[1] + columns.start
        return replace(self, n=len(rows), k=len(columns), origin=origin)

    @property
    def cut_block(self) -> tuple[int, int]:
        """The grid of this part's scales. A cut inside a block refines the checkpoint's grid."""
        return math.gcd(self.block[0], self.origin[0]), math.gcd(self.block[1], self.origin[1])
